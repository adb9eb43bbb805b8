"""A task that a model from `random_model` solves by chance half the time: make the numbers add up to an even one."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from prime_megatron.config import Config, load_config
from prime_megatron.models.architecture import Architecture
from prime_megatron.testing.random_model import NAMED_TOKENS

# In a file of its own, so that the grading workers import nothing.
_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(sum(map(int, solution_str.split())) % 2 == 0)
"""


def write_task(
    folder: Path, model: Path, *, prompts: int, prompt_length: int, overrides: Sequence[str], shared_length: int = 0
) -> Config:
    """Put the prompts, the reward function and a config in `folder`. The first `shared_length` tokens are all alike."""
    draw, words = random.Random(0), range(len(NAMED_TOKENS), Architecture.from_folder(model).vocab_size)
    shared = draw.choices(words, k=shared_length)
    own = (draw.choices(words, k=prompt_length - shared_length) for _ in range(prompts))
    questions = (" ".join(map(str, shared + tokens)) for tokens in own)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"question": q, "answer": "0"}) + "\n" for q in questions))
    (folder / "reward.py").write_text(_REWARD)
    values = {
        "run": {"dir": str(folder / "run")},
        "model": {"path": str(model)},
        "data": {
            "train_files": [str(folder / "prompts.jsonl")],
            "max_prompt_length": prompt_length,
            "math_instruction": "",
        },
        "reward": {"function": f"{folder / 'reward.py'}:compute_score", "workers": 1},
    }
    (folder / "config.yaml").write_text(json.dumps(values, ensure_ascii=False), encoding="utf-8")
    return load_config(str(folder / "config.yaml"), overrides)
