"""The cluster presets with a tiny model and smaller sizes, and nothing else changed.

The model's tokens are whole answers and whole programs, so with the built-in verifiers it is right by chance.
"""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from tests.tiny import TEMPLATE, save_tiny
from tests.toy import read_metrics

RANKS = {"prime_7b": 8, "pure_7b": 8, "dapo_32b": 16}
ANSWERS = ("2", "3", "4")
PROGRAM = "\n```python\nprint({})\n```\n"
# Splits over tensor 8 and pipeline 2, with the smallest head that vLLM takes on a CPU.
SHAPE = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8}


def make_inputs(folder):
    """With PRIME_MEGATRON_TEST_DATA, real GSM8K and APPS rows. Without it, rows made up in their layouts."""
    words = ["<eos>", "<unk>", "=", ".\n\n", *(f" So \\boxed{{{answer}}}" for answer in ANSWERS)]
    words += [PROGRAM.format(0), PROGRAM.format(2), *"0123"]
    core = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, [], unk_token="<unk>", fuse_unk=True))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", unk_token="<unk>", chat_template=TEMPLATE
    )
    save_tiny(folder / "model", tokenizer, family="qwen2", vocab_size=len(words), spread=0.02, **SHAPE)
    experts = {"family": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 8, "head_dim": 32}
    save_tiny(folder / "experts", tokenizer, vocab_size=len(words), spread=0.02, **SHAPE | experts)
    hybrid = {"family": "qwen3_5", "tie_word_embeddings": True}
    save_tiny(folder / "hybrid", tokenizer, vocab_size=len(words), spread=0.02, **SHAPE | hybrid)
    save_tiny(folder / "prm", family="qwen2", task="TokenClassification", seed=1, spread=0.1, **SHAPE)

    if real := os.environ.get("PRIME_MEGATRON_TEST_DATA"):
        math = [row for row in _rows(f"{real}/gsm8k_train.jsonl") if row["answer"].split()[-1] in ANSWERS][:28]
        code = [row for row in _rows(f"{real}/apps.jsonl") if {"0\n", "2\n"} & set(map(str, _outputs(row)))][:3]
    else:
        math = [{"question": f"What is {n} + {2 + n % 3} - {n}?", "answer": f"#### {2 + n % 3}"} for n in range(28)]
        tests = json.dumps({"inputs": ["0\n", "1\n", "2\n"], "outputs": ["0\n", "2\n", "0\n"]})
        code = [{"question": f"Print twice the number, modulo 4. ({n})", "input_output": tests} for n in range(3)]
    for name, rows in {"gsm8k": math[4:], "held_out": math[:4], "apps": code}.items():
        assert len(rows) >= 3
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def smaller(preset, folder, prompts=6, n=4, length=32):
    files = [f"{folder}/gsm8k.jsonl", *[f"{folder}/apps.jsonl"] * (preset == "prime_7b")]
    own = {
        "prime_7b": ["actor.prompts_per_update=4", "reward_model.prompts_per_update=4"],
        "pure_7b": [f"reward_model.path={folder}/prm"],
        "dapo_32b": ["actor.prompts_per_update=4", "algorithm.overlong_buffer.len=8"],
    }
    own |= {"prime_7b_lora": own["prime_7b"], "dapo_30b_a3b": [*own["dapo_32b"], f"model.path={folder}/experts"]}
    own["prime_qwen3_5_4b"] = [*own["prime_7b"], f"model.path={folder}/hybrid"]
    return [
        f"model.path={folder}/model",
        f"data={json.dumps({'train_files': files, 'val_files': [f'{folder}/held_out.jsonl']})}",
        f"data={{prompts_per_step: {prompts}, max_response_length: {length}}}",
        f"rollout.n={n}",
        "eval.n=1",
        "run.total_steps=3",
        "reward.workers=1",
        *own[preset],
    ]


def assert_same_run(actual, expected):
    """In float32. At the presets' rates a weight hardly moves, so it is Adam's moments that would show a fault."""
    # PRIME's log-ratios are then about 1e-4, and dividing by their peak magnifies their rounding.
    tolerance = 1e-2 if (expected / "reward_model").exists() else 1e-4
    for ours, theirs in zip(read_metrics(actual), read_metrics(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=1e-5, nan_ok=True)
    assert sum(record.get("actor/grad_norm", 0) > 0 for record in read_metrics(expected)) >= 2

    for learner in (path.name for path in (expected / "checkpoints/step_000003").iterdir() if path.is_dir()):
        export = "model" if learner == "policy" else learner
        weights, moments = [load_file(run / export / "model.safetensors") for run in (actual, expected)], []
        torch.testing.assert_close(*weights, rtol=0, atol=5e-6)
        for run in (actual, expected):
            state = {name: torch.empty_like(tensor) for name, tensor in weights[0].items()}
            with warnings.catch_warnings(action="ignore"):  # that there is no process group
                dcp.load(state, checkpoint_id=run / "checkpoints/step_000003" / learner / "exp_avg", no_dist=True)
            moments.append(torch.cat([tensor.flatten() for tensor in state.values()]))
        assert (moments[0] - moments[1]).norm() < tolerance * moments[1].norm()


def _rows(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def _outputs(row):
    return json.loads(row["input_output"])["outputs"]
