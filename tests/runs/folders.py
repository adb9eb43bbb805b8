"""Run folders for the tests of logging and of the report."""

import json
import math
import os
import random

from prime_megatron.config import load_config
from prime_megatron.runs.log import RunLog
from prime_megatron.runs.samples import SampledGroup, SampledResponse, SampledStep, sample_files, save_samples
from prime_megatron.runs.trackers import TrackedRun

HOSTILE = "</script><script>window.hacked=1</script><!-- <img src=x onerror='window.hacked=1'> [red]$data &amp; "
UNPRINTABLE = "\x1b[2J\x00\r\x9b\u202e\u2066\u2028\ud800"


def config_path(run_dir, **tracking):
    path = run_dir.with_suffix(".yaml")
    sections = {"run": {"dir": str(run_dir)}, "model": {"path": "a/b"}, "data": {"train_files": ["a.jsonl"]}}
    path.write_text(json.dumps(sections | {"algorithm": {"name": "prime"}, "tracking": tracking}))
    return str(path)


def make_config(run_dir, **tracking):
    return load_config(config_path(run_dir, **tracking))


def open_log(config, resume_step, total_steps):
    return RunLog(TrackedRun(config.run.dir, config.tracking, config.model_dump(mode="json"), resume_step), total_steps)


def read_jsonl(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def write_run(folder, records):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def small_group():
    right = SampledResponse(["2", " apples", ""], 1.0, 1.0, False, [0.5, 1.5, 0.0], [-0.25, 0.125, math.nan])
    wrong = SampledResponse(["3"], 0.0, 0.0, True, [-1.5], [0.25])
    return SampledGroup("How many?", "arithmetic", "2", [wrong, right])


def write_long_run(folder, *, responses, saves, steps=10_000, tokens=20_000):
    """Forty metrics a step, with one spike in the gradient norm, and samples of long many-step responses."""
    rng = random.Random(0)
    names = ["reward/acc", "val/acc", "actor/entropy", *(f"reward/acc/source{index}" for index in range(36))]
    write_run(
        folder,
        (
            {"step": step, "actor/grad_norm": 987.0 if step == 4321 else 1.0} | dict.fromkeys(names, rng.random())
            for step in range(1, steps + 1)
        ),
    )
    values = [rng.gauss(0, 1) for _ in range(tokens)]
    pieces = [f" w{index}" for index in range(tokens)]
    ends = [SampledStep(end, values[end] / 5, 0.01) for end in range(99, tokens, 100)]
    response = SampledResponse(pieces, 1.0, 1.0, False, values, values, ends)
    save_samples(folder, steps, [SampledGroup("Prove it.", "olympiad", "42", [response] * responses)])
    newest = sample_files(folder)[steps]
    for step in range(1, saves):
        os.link(newest, newest.with_name(f"step_{step * steps // saves:06d}.jsonl"))
    return folder


def write_seed(folder, seed, accuracies, responses=10, **settings):
    """A run with these held-out accuracies from step 0 on. A step takes 2 s and 5 tokens for each of its responses."""
    records = [{"step": step, "val/acc": accuracy, "time/eval": 99.0} for step, accuracy in enumerate(accuracies)]
    for record in records[1:]:
        record |= {"rollout/total_responses": responses * record["step"], "rollout/tokens": 5 * responses}
        record |= {"time/step": 2.0 * responses, "actor/entropy": 1.5}
    write_run(folder, records)
    (folder / "config.yaml").write_text(json.dumps({"run": {"seed": seed, "dir": str(folder)}, "actor": settings}))
    return folder
