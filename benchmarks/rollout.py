"""One rollout of `dapo_32b` on 32 engines of unequal speed, simulated, against that of an earlier commit.

The sampler and `VllmEngine` are the real ones of each version. vLLM, the network and the clock are stand-ins, so the
figures are estimates, and do not depend on the machine. The earlier version is read from this checkout's git history.
"""

import argparse
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.simulation.clock import Cluster
from benchmarks.simulation.vllm import Costs, SimulatedVllm
from prime_megatron.config import Config, load_config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout import sampler
from prime_megatron.rollout.engines.interface import Sampling
from prime_megatron.rollout.engines.vllm import engine
from prime_megatron.rollout.window import Window

BASELINE = "c21ff4e"
SIGMA, PASS_RATE, PROMPT_TOKENS = 1.0, 0.5, 150
EXCHANGE_SECONDS = 0.005

# Qwen2.5-32B in bfloat16 on four H100s, at 80% of 3.35 TB/s and 50% of 989 TFLOP/s.
_PARAMETERS, _GPUS, _BYTES_A_SECOND, _FLOPS = 32.8e9, 4, 0.8 * 3.35e12, 0.5 * 989e12
_TOKEN_BYTES = 2 * 64 * 8 * 128 * 2 / _GPUS  # keys and values, layers, KV heads, head size
COSTS = Costs(
    weights=2 * _PARAMETERS / _GPUS / _BYTES_A_SECOND,
    per_token=2 * _PARAMETERS / _GPUS / _FLOPS,
    per_cached_token=_TOKEN_BYTES / _BYTES_A_SECOND,
    fixed=128 * 20e-6 + 1e-3,  # two all-reduces a layer, and sampling
)
# Three quarters of the card, less the weights and 3 GiB of activations and graphs.
CACHE_TOKENS = int((0.75 * 79.6 * 2**30 - 2 * _PARAMETERS / _GPUS - 3 * 2**30) / _TOKEN_BYTES)


@dataclass(frozen=True)
class Scenario:
    config: Config
    engines: int
    median: float
    spread: float
    """The engines' step times lie evenly between 1 - spread and 1 + spread times the model's."""
    seed: int = 0
    cache_tokens: int = CACHE_TOKENS

    def length_of(self, seed: int) -> int:
        length = math.ceil(random.Random(seed).lognormvariate(math.log(self.median), SIGMA))
        return min(length, self.config.data.max_response_length)


@dataclass(frozen=True)
class Version:
    sampler: ModuleType
    engine: ModuleType
    sample: Callable[..., list[Any]]
    """Calls a sampler of this version, given the window's sizes, the filter, and the other options."""


@dataclass(frozen=True)
class Result:
    seconds: float
    tokens: int
    """Generated, including those of groups that turned out not to be needed."""
    preemptions: int
    passed: list[int]
    """The positions of the groups that the step would train on."""


def _sample_now(own: sampler.Sampler, sizes: tuple[int, int], filter: Callable, **options: Any) -> list[Any]:
    return own.sample(Window(*sizes), sampler.SampleOptions(filter=filter, **options))


CURRENT = Version(sampler, engine, _sample_now)


def load_baseline() -> Version:
    """Import the sampler and the vLLM engine of the earlier commit, beside today's."""

    def take_package() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "prime_megatron"}

    command = ["git", "archive", BASELINE, "prime_megatron"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    todays = take_package()
    with tempfile.TemporaryDirectory() as folder, patch.object(sys, "path", [folder, *sys.path]):
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old_sampler = import_module("prime_megatron.rollout.sampler")
        old_engine = import_module("prime_megatron.rollout.engines.vllm.engine")
    take_package()
    sys.modules.update(todays)

    def sample(own: Any, sizes: tuple[int, int], filter: Callable, **options: Any) -> list[Any]:
        return own.sample(old_sampler.SamplingJob(quota=old_sampler.Quota(*sizes), judge=filter, **options))

    return Version(old_sampler, old_engine, sample)


def simulate(version: Version, scenario: Scenario) -> Result:
    config, cluster, vllms = scenario.config, Cluster(scenario.engines, EXCHANGE_SECONDS), []

    def start_vllm(*_: object, **__: object) -> SimulatedVllm:
        replica, sequences = cluster.replica, config.rollout.max_sequences
        slowness = 1 + scenario.spread * (2 * replica / (scenario.engines - 1) - 1)

        def spend(seconds: float) -> None:
            cluster.times[replica] += slowness * seconds

        vllms.append(SimulatedVllm(COSTS, scenario.cache_tokens, sequences, scenario.length_of, spend))
        return vllms[-1]

    def on_a_replica() -> list[int]:
        """One rank stands for each engine, since its ranks do the same."""
        rollout, shape = (
            config.rollout.model_copy(update={"tensor_parallel": 1}),
            SimpleNamespace(layers=0, experts_per_token=0),
        )
        own = version.engine.VllmEngine(Path(), shape, rollout, dtype=torch.bfloat16, max_length=0, seed=0)
        grader = SimpleNamespace(submit=lambda prompt, *_: prompt.grade)
        tokenizer = SimpleNamespace(decode=lambda *_: "", stop_ids=frozenset())
        groups = _sample(version, version.sampler.Sampler(own, grader, tokenizer, Heartbeat(), lambda: False), scenario)
        return [group.position for group in groups if group.verdict == "passed"]

    ranks = SimpleNamespace(get_rank=lambda: cluster.replica, get_world_size=lambda: cluster.replicas)
    stand_ins = {
        version.sampler: {
            "gather": cluster.gather,
            "BackgroundGather": lambda _: cluster,
            "share_tokens": lambda *_: {},
        },
        version.engine: {"start_vllm": start_vllm, "dist": ranks},
    }
    vllm = SimpleNamespace(
        SamplingParams=SimpleNamespace, tokens_input=list, RequestOutputKind=SimpleNamespace(FINAL_ONLY=None)
    )
    vllm.MambaSpec = vllm.SlidingWindowSpec = type(None)  # the simulated cache has neither
    with ExitStack() as patched:
        for module, names in stand_ins.items():
            patched.enter_context(patch.dict(vars(module), names))
        modules = ("vllm", "vllm.inputs", "vllm.sampling_params", "vllm.v1.kv_cache_interface")
        patched.enter_context(patch.dict(sys.modules, dict.fromkeys(modules, vllm)))
        passed, *others = cluster.run(on_a_replica)
    assert all(other == passed for other in others)
    return Result(
        max(cluster.times), sum(each.tokens for each in vllms), sum(each.preemptions for each in vllms), passed
    )


def _sample(version: Version, own: sampler.Sampler, scenario: Scenario) -> list[Any]:
    """Whether a group passes the filter is drawn for its prompt, and grading takes no time."""
    config, chance, token_ids = scenario.config, random.Random(scenario.seed), [0] * PROMPT_TOKENS
    wanted, grades = config.data.prompts_per_step, [Future[Grade]() for _ in range(2)]
    for acc, grade in enumerate(grades):
        grade.set_result(Grade(acc, acc, "graded"))
    return version.sample(
        own,
        (wanted, config.algorithm.max_prompts_drawn(wanted)),
        lambda group: "passed" if group.grades[0].acc else "all_wrong",
        prompts=(
            (at, SimpleNamespace(token_ids=token_ids, text="", prefill="", grade=grades[chance.random() < PASS_RATE]))
            for at in count()
        ),
        n=config.rollout.n,
        sampling=Sampling(config.data.max_response_length, frozenset()),
        seed=str(scenario.seed),
        look_ahead=partial(config.rollout.look_ahead, prompts_per_step=wanted, on_gpu=True),
    )


def compare(baseline: Version, scenario: Scenario, seeds: range) -> None:
    pairs = [[simulate(each, replace(scenario, seed=seed)) for each in (baseline, CURRENT)] for seed in seeds]
    assert all(before.passed == now.passed for before, now in pairs), "the versions train on different groups"
    gains = [before.seconds / now.seconds for before, now in pairs]

    def change(field: str, unit: float = 1) -> str:
        before, now = (
            fmean(getattr(result, field) for result in results) / unit for results in zip(*pairs, strict=True)
        )
        return f"{before:,.0f} -> {now:,.0f}"

    print(
        f"median {scenario.median:,.0f}, speeds ±{scenario.spread:.0%}: {change('seconds')} s, "
        f"{fmean(gains):.2f} × ({min(gains):.2f} to {max(gains):.2f} over {len(gains)} seeds); "
        f"{change('tokens', 1e6)} M tokens; {change('preemptions')} preemptions",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of the preset, for both versions")
    parser.add_argument("--medians", type=float, nargs="+", default=[3000])
    parser.add_argument("--spreads", type=float, nargs="+", default=[0.05])
    parser.add_argument("--seeds", type=int, nargs=2, default=[1, 5], metavar=("FIRST", "LAST"))
    arguments = parser.parse_args()
    preset, earlier = load_config("dapo_32b", arguments.overrides), load_baseline()
    engines = preset.cluster.nodes * preset.cluster.gpus_per_node // _GPUS
    print(f"Simulated: {engines} engines that cache {CACHE_TOKENS:,} tokens each, from {BASELINE} to now.")
    for median in arguments.medians:
        for spread in arguments.spreads:
            compare(
                earlier, Scenario(preset, engines, median, spread), range(arguments.seeds[0], arguments.seeds[1] + 1)
            )
