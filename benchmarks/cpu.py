"""`make bench`: us and TRL's GRPOTrainer in turn, on the same model, prompts, precision and generated tokens.

Each side is a process of its own. They take one step each in turn, because a shared machine's speed drifts within
minutes, and a ratio is the median over those pairs. A first step that warms up is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch

from benchmarks.workloads import MARK, MODEL, WORKLOADS, Workload
from prime_megatron.distributed.world import choose_dtype
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import dtype_name
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.tensors import tensor_specs

ROOT = Path(__file__).parent.parent
# Both sides take what the trainer picks for this processor. Emulated bfloat16 would take hours.
DTYPE = choose_dtype("auto", torch.device("cpu"))
PEER = [str(ROOT / ".cache/trl/bin/python"), "-m", "benchmarks.peer", "--dtype", dtype_name(DTYPE)]
OURS = [sys.executable, "-m", "benchmarks.ours"]
# TRL's `per_device_train_batch_size`. Its speed hardly depends on this, and its memory does: a whole step, and a part.
TRL_MICRO_BATCHES = {"short": [32, 8], "long": [8]}
PAIRS = {"short": 5, "long": 1}

Step = Callable[[], dict]


@contextmanager
def side(command: list[str], *arguments: object) -> Iterator[Step]:
    """Starts a side, and gives a function that has it take one step. In between, it is idle."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        def figures() -> dict:
            for line in process.stdout:
                if line.startswith(MARK):
                    return json.loads(line.removeprefix(MARK))
            errors.seek(0)
            sys.exit(f"{' '.join(process.args)} ended with status {process.wait()}:\n{errors.read()}")

        def step() -> dict:
            print(file=process.stdin, flush=True)
            return figures()

        figures()  # it is ready
        yield step
        process.communicate()


def spread(values: list[float], unit: str) -> str:
    return f"{median(values):.2f} {unit} ({min(values):.2f}-{max(values):.2f}, {len(values)} timed)"


def matmul_rate() -> float:
    """FLOP/s: the median of a few large products."""
    a, b = (torch.randn(2048, 2048, dtype=DTYPE) for _ in range(2))
    times = []
    for _ in range(20):
        started = time.perf_counter()
        torch.nn.functional.linear(a, b)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / median(times)


def step_flops(workload: Workload, prompt_tokens: float) -> float:
    """The linear layers and the head, once to generate and three times to train, with one copy of each prompt.

    A backward pass that is skipped counts as done.
    """
    model = Architecture.from_folder(fetch_model(MODEL))
    layers = sum(spec.size for spec in tensor_specs(model) if ".layers." in spec.name)
    generated = workload.prompts * workload.n * workload.response_tokens
    return 8 * (
        layers * (generated + workload.prompts * prompt_tokens) + model.vocab_size * model.hidden_size * generated
    )


def race(ours: Step, theirs: Step, pairs: int, clock: Callable[[dict], float]) -> tuple[list[dict], dict, str]:
    """Our steps, their last one, and the times in words."""
    own, other = zip(*((ours() | {"rate": matmul_rate()}, theirs()) for _ in range(pairs)), strict=True)
    assert {step["tokens"] for step in own} == {step["tokens"] for step in other}
    ratios = [peer["seconds"] / clock(step) for step, peer in zip(own, other, strict=True)]
    times = f"theirs {spread([step['seconds'] for step in other], 's')}, ours {spread(list(map(clock, own)), 's')}"
    return list(own), other[-1], f"{times}: {spread(ratios, '×')}"


def compare(name: str, pairs: int, micro_batches: list[int], trl_weights: str) -> None:
    workload, steps = WORKLOADS[name], []
    with side(OURS, name, "actor.skip_zero_advantages=true") as ours:
        prompt_tokens = ours()["prompt_tokens"]
        print(f"{name}: {workload.prompts} × {workload.n}, {prompt_tokens:.0f} + {workload.response_tokens} tokens")
        for micro_batch in micro_batches:
            with side(PEER, "train", name, "--micro-batch", micro_batch, "--weights", trl_weights) as trl:
                if pairs > 1:  # warming up is worth a second or two, which is lost in a step of minutes
                    trl()
                own, last, times = race(ours, trl, pairs, lambda step: step["seconds"])
            steps += own
            peak, their_peak = own[-1]["peak_bytes"], last["peak_bytes"]
            print(f"  TRL {last['version']}, {micro_batch} at a time: {times}")
            print(f"    memory: theirs {their_peak / 1e9:.2f} GB, ours {peak / 1e9:.2f} GB: {peak / their_peak:.2f}")
        with side(PEER, "generate", name) as generate:
            own, last, times = race(ours, generate, pairs, lambda step: step["time/sync"] + step["time/rollout"])
        steps += own
        print(f"  generation, transformers {last['version']}: {times}")
    phases = [f"{key[5:]} {median(step[key] for step in steps):.2f} s" for key in steps[0] if key.startswith("time/")]
    share = median(step_flops(workload, prompt_tokens) / step["seconds"] / step["rate"] for step in steps)
    print(f"  our phases: {', '.join(phases)}")
    print(f"  {share:.0%} of the machine's {spread([step['rate'] / 1e9 for step in steps], 'GFLOP/s')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="short|long")
    parser.add_argument(
        "--steps", type=int, choices=range(1, 11), metavar="1..10", help=f"timed pairs; default: {PAIRS}"
    )
    parser.add_argument("--trl-micro-batch", type=int, help=f"responses at a time; default: {TRL_MICRO_BATCHES}")
    parser.add_argument(
        "--trl-weights",
        choices=["float32", "bfloat16"],
        default="float32",
        help="float32 is the master copy, like ours; bfloat16 has no master weights",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if arguments.trl_weights == "bfloat16" and torch.bfloat16 != DTYPE:
        parser.error("--trl-weights bfloat16 needs a processor that is fast at bfloat16")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, {dtype_name(DTYPE)}")
    for name in arguments.workloads:
        sizes = [arguments.trl_micro_batch] if arguments.trl_micro_batch else TRL_MICRO_BATCHES[name]
        compare(name, arguments.steps or PAIRS[name], sizes, arguments.trl_weights)


if __name__ == "__main__":
    main()
