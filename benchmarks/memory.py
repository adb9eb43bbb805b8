"""Compares `plan` with the measured peak memory of real training steps, on models with random weights.

    python benchmarks/memory.py

On a GPU the measure is `torch.cuda.max_memory_allocated`, on one rank. On a CPU (Linux with glibc) it is the peak
resident set above the idle process, on one and two ranks. Exits with 1 when a run's peak is more than 20% off.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from prime_megatron.architecture import Architecture
from prime_megatron.config import Config, load_config
from prime_megatron.config.residency import ModelName, Phase
from prime_megatron.controller import Controller
from prime_megatron.inputs import Inputs, open_grader
from prime_megatron.rewards.grading import Grader
from prime_megatron.run import Run
from prime_megatron.runs.plan.job import Device, Job
from prime_megatron.runs.plan.memory import NAMES, peaks
from prime_megatron.tensors import tensor_specs
from prime_megatron.workers.turns import Turns
from prime_megatron.world import join_world, leave_world

TOLERANCE = 0.2
ON_GPU = torch.cuda.is_available()
M_MMAP_THRESHOLD = -3

KEYS = "model_type num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
KEYS += " vocab_size tie_word_embeddings"
SHAPES = {
    "warm-up": ("qwen3", 2, 128, 256, 2, 2, 512, True),
    "7M": ("qwen3", 4, 256, 768, 4, 2, 12000, True),
    "17M": ("llama", 4, 384, 1024, 6, 2, 14000, False),
    "32M": ("qwen2", 6, 512, 1536, 8, 2, 27000, True),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 151936, True),
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True),
    "Qwen2.5-3B": ("qwen2", 36, 2048, 11008, 16, 2, 151936, True),
}
OPTIONS = {
    "prime": ["algorithm.name=prime", "algorithm.filter=none"],
    "grpo": ["algorithm.name=grpo"],
    "recompute": ["model.recompute_activations=true"],
    "offload": [f"offload.{part}=true" for part in ("optimizer", "policy", "reference", "reward_model")],
    "tensor=2": ["parallel.tensor=2"],
    "pipeline=2": ["parallel.pipeline=2"],
    "data=2": [],
}
# By the number of ranks: a shape and its options.
GPU_CASES = {
    1: [
        "Qwen3-0.6B prime",
        "Qwen3-0.6B prime recompute offload",
        "Qwen2.5-1.5B prime",
        "Qwen2.5-1.5B grpo recompute",
        "Qwen2.5-3B grpo",
        "Qwen2.5-3B grpo recompute",
    ]
}
CPU_CASES = {
    1: ["7M prime", "17M grpo", "32M grpo", "17M grpo recompute"],
    2: ["7M prime tensor=2", "17M grpo tensor=2", "32M grpo tensor=2", "17M grpo pipeline=2", "7M grpo data=2"],
}
# Every sequence has the greatest length, as the plan assumes.
PROMPTS, PROMPT_TOKENS, RESPONSE_TOKENS, BUDGET_TOKENS = (16, 128, 128, 4096) if ON_GPU else (2, 240, 16, 1024)


class MeteredTurns(Turns):
    """Notes the peak of each phase, above what the process held before the run."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.offload)
        self.peaks: dict[str, int] = defaultdict(int)
        self._idle = restart_peak()

    @contextmanager
    def __call__(self, phase: Phase, at_work: ModelName | None = None) -> Iterator[None]:
        with super().__call__(phase, at_work), self.measuring(phase):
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
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return read_peak()


def write_model(folder: Path, shape: str) -> None:
    values = dict(zip(KEYS.split(), SHAPES[shape], strict=True)) | {"eos_token_id": 0}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values))
    weights = {
        spec.name: torch.empty(spec.shape, dtype=torch.bfloat16, device="cuda" if ON_GPU else "cpu")
        .normal_(float("norm" in spec.name), 0.02)
        .cpu()
        for spec in tensor_specs(Architecture.from_config(values))
    }
    save_file(weights, folder / "model.safetensors")
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(["<eos>", *"0123456789\n"])}, []))
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)


def write_inputs(folder: Path, shapes: set[str]) -> None:
    for shape in shapes:
        write_model(folder / shape, shape)
    questions = ("".join(map(str, torch.randint(10, (PROMPT_TOKENS - 1,)).tolist())) for _ in range(PROMPTS))
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": q, "answer": "1"}) + "\n" for q in questions))
    (folder / "reward.py").write_text("import random\ndef score(*_, **__):\n    return random.randint(0, 1)\n")
    config = {
        "data": {
            "train_files": [str(folder / "train.jsonl")],
            "prompts_per_step": PROMPTS,
            "max_prompt_length": PROMPT_TOKENS,
            "max_response_length": RESPONSE_TOKENS,
            "math_instruction": "",
        },
        "rollout": {"engine": "embedded", "n": 4, "ignore_eos": True},
        "actor": {"max_tokens_per_micro_batch": BUDGET_TOKENS},
        "kernels": {"share_prompts": False},  # which would leave the packs less than full
        "reward": {"function": f"{folder / 'reward.py'}:score", "workers": 1},
        "tracking": {"sample_groups": 0},
    }
    (folder / "config.yaml").write_text(json.dumps(config))


def configure(folder: Path, case: str) -> Config:
    shape, *options = case.split()
    places = [f"model.path={folder / shape}", f"run.dir={folder / 'run'}"]
    return load_config(str(folder / "config.yaml"), places + [item for name in options for item in OPTIONS[name]])


def measure(config: Config, grader: Grader) -> tuple[dict[str, int], Job]:
    """The fullest rank's peak in each phase of one step. Optimizer state exists from the start."""
    gc.collect()
    inputs = Inputs.load(config)
    run = Run(config, inputs.identity, len(inputs.train), PROMPTS)
    run.turns = turns = MeteredTurns(config)
    with turns.measuring("loading"):
        controller = Controller(run, inputs, grader)
    controller.step(1, 0, 1)
    mesh, dtype = run.runtime.mesh, str(run.runtime.dtype).removeprefix("torch.")
    ranks = mesh.gather(dict(turns.peaks))
    job = Job.create(config, mesh.size, Device("", 0, ON_GPU), dtype, "embedded")
    return {phase: max(rank[phase] for rank in ranks) for phase in turns.peaks}, job


def compare(folder: Path, cases: list[str]) -> bool:
    if not ON_GPU:  # a freed tensor then leaves the resident set at once
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    join_world()
    within = True
    with open_grader(warm_up := configure(folder, "warm-up prime"), needs_code=False) as grader:
        measure(warm_up, grader)  # loads the libraries' code
        for case in cases:
            measured, job = measure(configure(folder, case), grader)
            planned: dict[str, int] = {phase: usage.total for phase, usage in peaks(job).items()}
            pairs = [(planned.get(phase), measured.get(phase)) for phase in NAMES]
            pairs.append((max(planned.values()), max(measured.values())))
            within &= abs(max(planned.values()) / max(measured.values()) - 1) <= TOLERANCE
            if os.environ.get("RANK", "0") == "0":
                cells = (f"{a / 2**20:,.0f} / {b / 2**20:,.0f} ({a / b - 1:+.0%})" if a and b else "" for a, b in pairs)
                print(f"| {case} | {' | '.join(cells)} |", flush=True)
    leave_world()
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # set for the ranks that this script starts
    parser.add_argument("--only", choices=(GPU_CASES if ON_GPU else CPU_CASES)[1], help="run just this case")
    arguments = parser.parse_args()
    cases = {1: [arguments.only]} if arguments.only else GPU_CASES if ON_GPU else CPU_CASES
    if arguments.folder:
        return not compare(arguments.folder, cases[int(os.environ.get("WORLD_SIZE", 1))])
    with tempfile.TemporaryDirectory() as name:
        torch.manual_seed(0)
        write_inputs(Path(name), {"warm-up", *(case.split()[0] for each in cases.values() for case in each)})
        print(f"MiB, planned / measured, on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}\n")
        print(f"| run | {' | '.join(NAMES.values())} | peak |\n{'| --- ' * (len(NAMES) + 2)}|", flush=True)
        failed = not compare(Path(name), cases[1])
        for ranks in cases.keys() - {1}:
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
            torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            failed |= subprocess.call([sys.executable, *torchrun, __file__, "--folder", name]) != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
