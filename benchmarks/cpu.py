"""`make bench`: us and TRL's GRPOTrainer in turn, on the same model, prompts, precision and generated tokens.

Each side runs in a process of its own, and a first step that warms up is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.workloads import MODEL, WORKLOADS, Workload
from prime_megatron.architecture import Architecture
from prime_megatron.hub import fetch_model
from prime_megatron.tensors import tensor_specs

ROOT = Path(__file__).parent.parent
PEER = [str(ROOT / ".cache/trl/bin/python"), "-m", "benchmarks.peer"]
OURS = [sys.executable, "-m", "benchmarks.ours"]
# TRL's `per_device_train_batch_size`. Its speed hardly depends on this, and its memory does: a whole step, and a part.
TRL_MICRO_BATCHES = {"short": [32, 8], "long": [8]}
STEPS = {"short": 3, "long": 1}


def measure(command: list[str], *arguments: object) -> dict:
    done = subprocess.run([*command, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f}, {len(seconds)} timed)"


def matmul_rate() -> float:
    """FLOP/s in bfloat16: the median of a few large products. On a shared host it drifts, so it is taken often."""
    a, b = (torch.randn(2048, 2048).bfloat16() for _ in range(2))
    times = []
    for _ in range(40):
        started = time.perf_counter()
        torch.nn.functional.linear(a, b)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / median(times)


def step_flops(workload: Workload, prompt_tokens: float) -> float:
    """The linear layers and the head, once to generate and three times to train, with one copy of each prompt."""
    model = Architecture.from_folder(fetch_model(MODEL))
    layers = sum(spec.size for spec in tensor_specs(model) if ".layers." in spec.name)
    generated = workload.prompts * workload.n * workload.response_tokens
    return 8 * (
        layers * (generated + workload.prompts * prompt_tokens) + model.vocab_size * model.hidden_size * generated
    )


def compare(name: str, steps: int, trl_weights: str) -> None:
    workload, rate = WORKLOADS[name], matmul_rate()
    ours = measure(OURS, name, steps + 1)
    own, phases = ours["seconds"][1:], ours["phases"][1:]
    by_phase = ", ".join(f"{key[5:]} {median(each[key] for each in phases):.2f} s" for key in phases[0])
    share = step_flops(workload, ours["prompt_tokens"]) / median(own) / rate
    print(
        f"{name}: {workload.prompts} × {workload.n}, {ours['prompt_tokens']:.0f} + {workload.response_tokens} tokens\n"
        f"  ours: {spread(own)}, {ours['peak_bytes'] / 1e9:.2f} GB; {by_phase}\n"
        f"        {share:.0%} of the machine's {rate / 1e9:.0f} GFLOP/s",
        flush=True,
    )
    for micro_batch in TRL_MICRO_BATCHES[name]:
        warm_up = int(steps > 1)  # it is worth a second or two, which is lost in a step of minutes
        trl = measure(PEER, "train", name, steps + warm_up, "--micro-batch", micro_batch, "--weights", trl_weights)
        assert ours["tokens"] == trl["tokens"], (ours["tokens"], trl["tokens"])
        theirs = trl["seconds"][warm_up:]
        print(
            f"  TRL {trl['version']}, {micro_batch} at a time: {spread(theirs)}, {trl['peak_bytes'] / 1e9:.2f} GB; "
            f"we are {median(theirs) / median(own):.1f} × as fast in {ours['peak_bytes'] / trl['peak_bytes']:.2f} of "
            f"the memory (machine now: {matmul_rate() / 1e9:.0f} GFLOP/s)",
            flush=True,
        )
    generate = measure(PEER, "generate", name, steps)
    generating = [each["time/sync"] + each["time/rollout"] for each in phases]
    print(
        f"  generation: ours {spread(generating)}, transformers {generate['version']} {spread(generate['seconds'])}; "
        f"{median(generate['seconds']) / median(generating):.1f} × (machine now: {matmul_rate() / 1e9:.0f} GFLOP/s)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="short|long")
    parser.add_argument("--steps", type=int, help=f"timed steps; default: {STEPS}")
    parser.add_argument(
        "--trl-weights",
        choices=["float32", "bfloat16"],
        default="float32",
        help="float32 computes in bfloat16 under autocast, like ours; bfloat16 has no master weights",
    )
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, bfloat16", flush=True)
    for name in arguments.workloads:
        compare(name, arguments.steps or STEPS[name], arguments.trl_weights)


if __name__ == "__main__":
    main()
