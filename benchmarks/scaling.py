"""The figures that need no peer: work per PRIME step, scaling, the host's maths, packing and start-up."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.cpu import OURS, side
from benchmarks.ours import trainer_for
from benchmarks.workloads import Workload
from prime_megatron.backend.balance import PackRow, plan_packs, work
from prime_megatron.backend.model import Model
from prime_megatron.config import load_config
from prime_megatron.credit.implicit_rewards import implicit_rewards
from prime_megatron.data.batch import ProcessRewards
from prime_megatron.rewards.grading import Grade
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import Group, build_batch, rollout_metrics
from prime_megatron.rollout.tokens import ResponseArrays
from prime_megatron.trainer.advantages import Advantages


def trace_lengths(rng: np.random.Generator, groups: int, n: int) -> np.ndarray:
    """[groups, n]: log-normal between and within prompts, with a mean near 5,000, cut at 20,480."""
    return (rng.lognormal(8.2, 0.65, (groups, 1)) * rng.lognormal(0, 0.5, (groups, n))).clip(20, 20480).astype(int)


def prime() -> None:
    """Counts the tokens that go through the models, a backward pass as two forward ones."""
    passes, run = [], Model.run

    def counted(model: Model, module: object, sequences: object, *rest: object) -> torch.Tensor:
        passes.append(sequences.output_offsets[-1] * (1 if rest[-1] is None else 3))
        return run(model, module, sequences, *rest)

    Model.run = counted
    settings = ["algorithm={name: prime, oversample_factor: 4, filter_truncated: false}", "reward_model.update=before"]
    with trainer_for(Workload(8, 4, 1, 4), settings) as trainer:
        position = needed = 0
        for step in (1, 2, 3):
            position, metrics = trainer.step(step, position, 3)
            needed += metrics["filter/drawn"]
        print(f"PRIME: {sum(passes) / (3 * 8 * 4 * 4):.1f} forward-pass equivalents a step")
        print(f"PRIME: {trainer.generation.sampler.groups_started / needed:.2f} × the groups that the filter needed")


def prompts() -> None:
    """The engine's batch is held at one size, so that its cache does not hide the activations."""
    settings = ("short", "rollout.max_sequences=32")
    with side(OURS, *settings) as few, side(OURS, *settings, "data.prompts_per_step=80") as many:
        few(), many()  # to warm up
        before, large, after = [few() for _ in range(5)], many(), [few() for _ in range(5)]
    seconds = fmean(step["seconds"] for step in before + after)
    print(f"8 prompts a step: {seconds:.1f} s, {after[-1]['peak_bytes'] / 1e9:.2f} GB")
    print(f"80: {large['seconds']:.1f} s ({large['seconds'] / seconds:.1f} ×), {large['peak_bytes'] / 1e9:.2f} GB")


def host() -> None:
    """PRIME's, which is the most work."""
    config = load_config("dapo_32b", ["algorithm={name: prime, filter_truncated: false}"])
    rng = np.random.default_rng(0)
    lengths = trace_lengths(rng, 512, 16)
    grades = [[Grade(acc, acc, "graded") for acc in (rng.random(16) < 0.5).tolist()] for _ in lengths]
    tokens = [
        ResponseArrays(np.ones(sum(row), np.int32), -rng.random(sum(row), np.float32), [], [], {1: row})
        for row in lengths.tolist()
    ]
    q = torch.randn(lengths.sum())

    started = time.perf_counter()
    judge, limit = Filter(config.algorithm), config.data.max_response_length
    groups = [
        Group(at, SimpleNamespace(data_source=""), tokens[at], None, grades[at], row, [n == 20480 for n in row])
        for at, row in enumerate(lengths.tolist())
    ]
    groups = [replace(group, verdict=judge(group)) for group in groups]
    rollout_metrics(groups, config.algorithm, limit)
    kept = sorted(groups, key=lambda group: group.verdict != "passed")
    batch = build_batch(kept, 1, config.algorithm.overlong_buffer, limit)
    rewards = ProcessRewards(implicit_rewards(batch, q, config.reward_model))
    Advantages(config, None)(batch, rewards, 1)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{lengths.size} responses of {lengths.mean():.0f} tokens on average: {seconds:.1f} s, {peak:.1f} GB in all")


def packing() -> None:
    """`dapo_32b`'s shape at 64 data-parallel ranks: one update's responses, and a whole step's."""
    break_even = 95_000
    for groups, trials in ((32, 10), (512, 1)):
        excess = []
        for seed in range(trials):
            lengths = trace_lengths(np.random.default_rng(seed), groups, 16).flatten().tolist()
            rows = [PackRow(index, index, 200, length) for index, length in enumerate(lengths)]
            loads = [
                sum(work(pack, break_even) for pack in plan_packs(rows, 64, r, 22_528, break_even)) for r in range(64)
            ]
            excess.append(max(loads) / fmean(loads) - 1)
        print(f"packing {16 * groups} responses: the busiest rank is at most {max(excess):.2%} above the mean")


def startup() -> None:
    """Until the first evaluation, of one token for one prompt, is printed."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", "eval.max_prompts=1", "data.max_response_length=1"]
        started = time.perf_counter()
        command = [sys.executable, "-u", "-m", "prime_megatron", "train", "quickstart", *settings]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("step 0"))
            print(f"start-up: {time.perf_counter() - started:.1f} s to the first token")
            process.kill()


if __name__ == "__main__":
    # `host` reads the peak, so it leads.
    parts = {part.__name__: part for part in (host, packing, startup, prompts, prime)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
