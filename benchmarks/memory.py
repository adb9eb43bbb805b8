"""Compares `plan` with the measured peak memory of real training steps, on models with random weights.

    python -m benchmarks.memory

On a GPU the measure is `torch.cuda.max_memory_allocated`, on one rank. On a CPU (Linux with glibc) it is the peak
resident set above the idle process, on two ranks: a single rank keeps freed memory for reuse, which the plan does not
model. Exits with 1 when a run's peak is more than 20% off.
"""

import argparse
import ctypes
import gc
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import MODELS as GPU_MODELS
from prime_megatron.config import Config
from prime_megatron.config.residency import Phase
from prime_megatron.distributed.world import gather, join_world, leave_world
from prime_megatron.models.files import dtype_name
from prime_megatron.plan.job import Device, Job
from prime_megatron.plan.memory import NAMES, peak_bytes, peaks
from prime_megatron.rewards.grading import Grader
from prime_megatron.testing.random_model import model_config, small_config, write_random_model
from prime_megatron.testing.random_task import write_task
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs, open_grader
from prime_megatron.trainer.rl import RlTrainer
from prime_megatron.trainer.rollout_setup import colocated_generation
from prime_megatron.workers.offloader import Offloader

TOLERANCE = 0.2
STEPS = 3
ON_GPU = torch.cuda.is_available()

_small = partial(model_config, head_size=64)
SHAPES = GPU_MODELS | {
    "warm-up": small_config(tensor=2),
    "7M": _small("qwen3", layers=4, hidden=256, mlp=768, heads=4, kv_heads=2, head_size=128, vocabulary=12000),
    "17M": _small("llama", layers=4, hidden=384, mlp=1024, heads=6, kv_heads=2, vocabulary=14000)
    | {"tie_word_embeddings": False},
    "32M": _small("qwen2", layers=6, hidden=512, mlp=1536, heads=8, kv_heads=2, vocabulary=27000),
    "110M": _small("llama", layers=12, hidden=768, mlp=2048, heads=12, kv_heads=4, vocabulary=48000),
    "60M-experts": _small("qwen3_moe", layers=4, hidden=384, mlp=0, heads=6, kv_heads=2, vocabulary=14000)
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    "qwen2.5-3b": GPU_MODELS["qwen2.5-1.5b"]
    | {"num_hidden_layers": 36, "hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16},
}
OPTIONS = {
    "prime": ["algorithm.name=prime", "algorithm.filter=none"],
    "grpo": ["algorithm.name=grpo"],
    "recompute": ["model.recompute_activations=true"],
    "offload": [f"offload.{part}=true" for part in ("optimizer", "policy", "reference", "reward_model")],
    "tensor=2": ["parallel.tensor=2"],
    "pipeline=2": ["parallel.pipeline=2"],
    "data=2": [],
    "context=2": ["parallel.context=2"],
    "expert=2": ["parallel.expert=2"],
    "lora": ["lora.rank=16"],
    "long": ["data={prompts_per_step: 1, max_response_length: 3856}", "rollout.n=2"],
    "prm-pipeline=2": ["algorithm.name=pure", "reward_model.path={folder}-prm", "reward_model.parallel.pipeline=2"],
}
# By the number of ranks: a shape and its options.
GPU_CASES = {
    1: [
        "qwen3-0.6b prime",
        "qwen3-0.6b prime recompute offload",
        "qwen2.5-1.5b prime",
        "qwen2.5-1.5b grpo recompute",
        "qwen2.5-3b grpo",
        "qwen2.5-3b grpo recompute",
    ]
}
CPU_CASES = {
    2: [
        "7M prime tensor=2",
        "17M grpo tensor=2",
        "32M grpo tensor=2",
        "17M grpo pipeline=2",
        "7M grpo data=2",
        "110M grpo tensor=2",
        "110M grpo pipeline=2",
        "110M grpo data=2",
        "110M prime lora tensor=2",
        "60M-experts grpo expert=2",
        "60M-experts grpo tensor=2",
        "32M prm-pipeline=2 tensor=2",
        "17M grpo long data=2",
        "17M grpo long context=2",
    ],
}
# Every sequence has the greatest length, as the plan assumes.
PROMPTS, PROMPT_TOKENS, RESPONSE_TOKENS, BUDGET_TOKENS = (16, 128, 128, 4096) if ON_GPU else (2, 240, 16, 1024)


class MeteredOffloader(Offloader):
    """Notes the peak of each phase, above what the process held before the run."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.offload)
        self.peaks: dict[str, int] = defaultdict(int)
        if not ON_GPU:  # what earlier cases freed. Within a case nothing is trimmed, as in a real run.
            ctypes.CDLL(None).malloc_trim(0)
        self._idle = restart_peak()

    @contextmanager
    def phase(self, phase: Phase, at_work: str | None = None) -> Iterator[None]:
        with super().phase(phase, at_work), self.measuring(phase):
            yield

    @contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        restart_peak()
        yield
        self.peaks[name] = max(self.peaks[name], read_peak() - self._idle)


def read_peak() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def restart_peak() -> int:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return read_peak()


def configure(folder: Path, case: str) -> Config:
    shape, *options = case.split()
    settings = [
        f"data={{prompts_per_step: {PROMPTS}, max_response_length: {RESPONSE_TOKENS}}}",
        "rollout={engine: embedded, n: 4, ignore_eos: true}",
        f"actor.max_tokens_per_micro_batch={BUDGET_TOKENS}",
        "kernels.share_prompts=false",  # which would leave the packs less than full
        *(item.replace("{folder}", str(folder / shape)) for name in options for item in OPTIONS[name]),
    ]
    own = folder / f"rank-{os.environ.get('RANK', 0)}"
    own.mkdir(exist_ok=True)
    return write_task(
        own,
        folder / shape,
        prompts=PROMPTS,
        prompt_length=PROMPT_TOKENS,
        overrides=settings,
    )


def measure(config: Config, grader: Grader) -> tuple[dict[str, int], Job]:
    """The fullest rank's peak in each phase of a few steps. Optimizer state exists from the start."""
    gc.collect()
    inputs = Inputs.load(config)
    context = Context(config)
    context.offloader = offloader = MeteredOffloader(config)
    with offloader.measuring("loading"):
        trainer = RlTrainer(context, inputs, colocated_generation(context, inputs, grader))
    for step in range(1, STEPS + 1):
        trainer.step(step, 0, STEPS)
    mesh, dtype = context.runtime.mesh, dtype_name(context.runtime.dtype)
    ranks = gather(dict(offloader.peaks))
    job = Job.create(config, mesh.size, Device("", 0, ON_GPU), dtype, "embedded").with_kernels(context.runtime.kernels)
    return {phase: max(rank[phase] for rank in ranks) for phase in offloader.peaks}, job


def compare(folder: Path, cases: list[str]) -> bool:
    join_world()
    within = True
    with open_grader(warm_up := configure(folder, "warm-up prime"), needs_code=False) as grader:
        measure(warm_up, grader)  # loads the libraries' code
        for case in cases:
            measured, job = measure(configure(folder, case), grader)
            planned: dict[str, int] = {phase: usage.total for phase, usage in peaks(job).items()}
            pairs = [(planned.get(phase), measured.get(phase)) for phase in NAMES]
            pairs.append((peak_bytes(job), max(measured.values())))
            within &= abs(peak_bytes(job) / max(measured.values()) - 1) <= TOLERANCE
            if os.environ.get("RANK", "0") == "0":
                cells = (f"{a / 2**20:,.0f} / {b / 2**20:,.0f} ({a / b - 1:+.0%})" if a and b else "" for a, b in pairs)
                print(f"| {case} | {' | '.join(cells)} |", flush=True)
    leave_world()
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # set for the ranks that this script starts
    every = GPU_CASES if ON_GPU else CPU_CASES
    parser.add_argument(
        "--only", nargs="+", choices=[case for each in every.values() for case in each], help="just these"
    )
    arguments = parser.parse_args()
    cases = {ranks: [case for case in each if case in (arguments.only or each)] for ranks, each in every.items()}
    cases = {ranks: each for ranks, each in cases.items() if each}
    if arguments.folder:
        return not compare(arguments.folder, cases[int(os.environ.get("WORLD_SIZE", 1))])
    with tempfile.TemporaryDirectory() as name:
        for shape in {"warm-up", *(case.split()[0] for each in cases.values() for case in each)}:
            write_random_model(Path(name) / shape, SHAPES[shape], device="cuda" if ON_GPU else "cpu")
        for shape in {case.split()[0] for each in cases.values() for case in each if "prm" in case}:
            write_random_model(Path(name) / f"{shape}-prm", SHAPES[shape], head="classifier")
        print(f"MiB, planned / measured, on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}\n")
        print(f"| run | {' | '.join(NAMES.values())} | peak |\n{'| --- ' * (len(NAMES) + 2)}|", flush=True)
        failed = 1 in cases and not compare(Path(name), cases[1])
        for ranks in cases.keys() - {1}:
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
            torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            script = ["-m", "benchmarks.memory", "--folder", name, *sys.argv[1:]]
            failed |= subprocess.call([sys.executable, *torchrun, *script]) != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
