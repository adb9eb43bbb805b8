"""Our side of the CPU benchmark: real steps of the trainer, without the checkpoint that ends a run."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from benchmarks import workloads
from benchmarks.workloads import LEARNING_RATE, MAX_STEPS, MODEL, WORKLOADS, Workload, wait_for_turn
from prime_megatron.config import load_config
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import RlTrainer, open_trainer


@contextmanager
def trainer_for(workload: Workload, overrides: list[str]) -> Iterator[RlTrainer]:
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": [{"role": "user", "content": q}], "answer": "0"} for q in workload.questions()]
        Path(folder, "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "run": {"dir": f"{folder}/run"},
            "model": {"path": MODEL},
            "algorithm": {"name": "grpo"},
            "data": {
                "train_files": [f"{folder}/prompts.jsonl"],
                "val_files": [],
                "shuffle": False,
                "prompts_per_step": workload.prompts,
                "max_prompt_length": 256,
                "max_response_length": workload.response_tokens,
            },
            "rollout": {"n": workload.n, "temperature": 1.0, "ignore_eos": True},
            "actor": {"lr": LEARNING_RATE},
            "reward": {"function": f"{workloads.__file__}:compute_score"},
        }
        sections = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        with open_trainer(Context(load_config("quickstart", sections + overrides))) as trainer:
            yield trainer


def train(workload: Workload, overrides: list[str]) -> None:
    with trainer_for(workload, overrides) as trainer:
        prompt_tokens = fmean(len(trainer.inputs.train.at(row).token_ids) for row in range(workload.prompts))
        step, position, figures = 0, 0, {}
        while wait_for_turn(**figures):
            step, started = step + 1, time.perf_counter()
            position, metrics = trainer.step(step, position, MAX_STEPS)
            figures = {"seconds": time.perf_counter() - started, **trainer.context.offloader.take_times()}
            figures |= {"tokens": metrics["rollout/tokens"], "prompt_tokens": prompt_tokens}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    train(WORKLOADS[arguments.workload], arguments.overrides)
