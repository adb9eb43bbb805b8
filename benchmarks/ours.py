"""Our side of the CPU benchmark: real steps of the controller, without the checkpoint that ends a run."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from benchmarks import workloads
from benchmarks.workloads import LEARNING_RATE, MODEL, WORKLOADS, Workload, report
from prime_megatron.config import load_config
from prime_megatron.controller import Controller
from prime_megatron.inputs import Inputs, open_grader
from prime_megatron.run import Run


@contextmanager
def controller_for(workload: Workload, steps: int, overrides: list[str]) -> Iterator[Controller]:
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": [{"role": "user", "content": q}], "answer": "0"} for q in workload.questions(10 * steps)]
        Path(folder, "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "run": {"dir": f"{folder}/run"},
            "model": {"path": MODEL, "dtype": "bfloat16"},
            "algorithm": {"name": "grpo"},
            "data": {
                "train_files": [f"{folder}/prompts.jsonl"],
                "val_files": [],
                "shuffle": False,
                "prompts_per_step": workload.prompts,
                "max_prompt_length": 256,
                "max_response_length": workload.response_tokens,
            },
            "rollout": {"n": workload.n, "ignore_eos": True},
            "actor": {"lr": LEARNING_RATE},
            "reward": {"function": f"{workloads.__file__}:compute_score"},
        }
        config = load_config(
            "quickstart", [f"{key}={json.dumps(value)}" for key, value in settings.items()] + overrides
        )
        inputs = Inputs.load(config)
        with (
            Run(config, inputs.identity, len(inputs.train), workload.prompts) as run,
            open_grader(config, needs_code=False) as grader,
        ):
            run.log = None  # no samples, summary or report
            yield Controller(run, inputs, grader)


def train(workload: Workload, steps: int, overrides: list[str]) -> None:
    with controller_for(workload, steps, overrides) as controller:
        seconds, phases, position, needed = [], [], 0, 0
        for step in range(1, steps + 1):
            started = time.perf_counter()
            position, metrics = controller.step(step, position, steps)
            seconds.append(time.perf_counter() - started)
            phases.append(controller.run.turns.take_times())
            needed += metrics.get("filter/drawn", controller.config.data.prompts_per_step)
        report(
            seconds=seconds,
            phases=phases,
            tokens=metrics["rollout/tokens"],
            prompt_tokens=fmean(len(controller.inputs.train.at(index).token_ids) for index in range(position)),
            groups_started=controller.sampler.groups_started,
            groups_needed=needed,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("steps", type=int)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    train(WORKLOADS[arguments.workload], arguments.steps, arguments.overrides)
