"""A task that tiny random models solve by chance about half the time: write more a than b."""

import json
from pathlib import Path

import yaml
from safetensors.torch import load_file

from prime_megatron.config import load_config
from tests.tiny import save_tiny, tiny_tokenizer

# The metrics that depend on timing.
TIMED = ("time/", "rollout/kv_cache_")
CHARACTERS = "ab\n=0123"
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str.count("a") > solution_str.count("b"))
"""


def make_toy(folder, prompts=40, **model_options):
    """Write a policy (`model/`), a step PRM (`prm/`), data and `config.yaml`, whose path is returned."""
    folder = Path(folder)
    tokenizer = tiny_tokenizer(CHARACTERS)
    save_tiny(folder / "model", tokenizer, **{"vocab_size": 13, "spread": 0.1} | model_options)
    # Another family, size and tokenizer than the policy's.
    save_tiny(folder / "prm", family="qwen2", task="TokenClassification", seed=1, hidden_size=16, spread=0.4)
    questions = [
        "".join(str(number // 4**place % 4) for place in range(3 + number % 3)) for number in range(prompts + 6)
    ]
    for name, part in {"train": questions[:prompts], "val": questions[prompts:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"question": q, "answer": "1"}) + "\n" for q in part))
    (folder / "reward.py").write_text(REWARD)
    config = {
        "run": {"dir": str(folder / "run"), "total_steps": 2},
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {
            "train_files": [str(folder / "train.jsonl")],
            "val_files": [str(folder / "val.jsonl")],
            "prompts_per_step": 4,
            "max_prompt_length": 16,
            "max_response_length": 24,
            "math_instruction": "",
        },
        "rollout": {"engine": "embedded", "n": 4},
        # A large epsilon keeps Adam from turning the rounding noise in a tiny gradient into a full step.
        "actor": {"lr": 1e-3, "adam_eps": 1e-3},
        "reward_model": {"lr": 3e-3, "adam_eps": 1e-4},
        "reward": {"function": f"{folder / 'reward.py'}:compute_score", "workers": 1},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def pure(config_path):
    """The overrides that make the toy run PURE."""
    return ["algorithm.name=pure", f"reward_model.path={Path(config_path).parent / 'prm'}"]


def train_toy(config_path, run_dir, *overrides):
    """Train in this process, which may be one of several ranks."""
    from prime_megatron.distributed.stopping import Supervision
    from prime_megatron.trainer.rl import train

    train(load_config(str(config_path), [f"run.dir={run_dir}", *overrides]), Supervision())
    return Path(run_dir)


def read_metrics(run_dir, times=False):
    records = [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in record.items() if times or not k.startswith(TIMED)} for record in records]


def read_weights(folder):
    paths = sorted(Path(folder).glob("model*.safetensors"))
    assert paths, f"{folder} has no weights"
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}
