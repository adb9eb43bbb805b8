"""Whole PRIME steps at real sizes on one GPU, with random weights: the parts of `gpu_check` that train."""

import json
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import MODELS, Workload, mfu, peak_memory, reset_memory
from prime_megatron.config import Config
from prime_megatron.distributed.world import device_bytes, join_world
from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.job import Device, Job
from prime_megatron.plan.memory import shortfall
from prime_megatron.plan.work import pass_flops
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.testing.random_model import model_config, small_config, write_random_model
from prime_megatron.testing.random_task import write_task
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.workers.engine_gap import MAX_LOGPROB_GAP

# The reward model scores before it learns, so in the first step it has to equal the reference.
_PRIME = ("algorithm.name=prime", "algorithm.filter=none", "reward_model.update=after", "rollout.ignore_eos=true")


@dataclass(frozen=True)
class Case:
    title: str
    model: dict[str, Any]
    workload: Workload
    settings: tuple[str, ...]
    engine: str = "auto"

    def tiny(self) -> "Case":
        model = small_config(self.model["model_type"])
        if "num_experts" in model:
            model |= {"num_experts": 8, "num_experts_per_tok": 4}
        return replace(self, title="a toy", model=model, workload=Workload(2, 4, 6, 4))

    def memory_problem(self, total_bytes: int, engine: str) -> str | None:
        """Why `plan` says that it does not fit a card of this size."""
        with tempfile.TemporaryDirectory() as scratch:
            (Path(scratch) / "config.json").write_text(json.dumps(self.model))
            config = self._config(Path(scratch), Path(scratch))
            return shortfall(Job.create(config, 1, Device("GPU", total_bytes), "bfloat16", engine))

    def run(self, folder: Path) -> Iterator[str]:
        """One step that compiles and allocates, and one that is timed. Raises RunError if either is wrong."""
        device, workload = join_world(), self.workload
        config = self._config(folder, write_random_model(folder / "model", self.model, device=device))
        engine = choose_engine(self.engine, device)
        with open_trainer(context := Context(config)) as trainer:
            kernels = context.runtime.kernels.describe(bool(Architecture.from_config(self.model).delta_net))
            yield f"{self.title}, {workload} tokens; {engine} engine, {kernels}"
            first = trainer.step(1, 0, total_steps=100)
            context.offloader.take_times()
            reset_memory(keep_cache=True)
            started = time.perf_counter()
            second = trainer.step(2, first.position, total_steps=100)
            seconds, phases, peak = time.perf_counter() - started, context.offloader.take_times(), peak_memory()

        generated = workload.prompts * workload.n * workload.response_length
        rates = f"{generated / seconds:,.0f} response tokens/s, MFU {mfu(self._flops(config), seconds)}"
        yield f"{seconds:.1f} s a step, {rates}, peak {peak}"
        yield ", ".join(f"{name.removeprefix('time/')} {value:.1f} s" for name, value in phases.items())
        yield "log-prob gap " + ", then ".join(f"{each.metrics['rollout/logprob_gap']:.1e}" for each in (first, second))
        if faults := list(_faults(first.metrics, second.metrics)):
            raise RunError("; ".join(faults))

    def _config(self, folder: Path, model: Path) -> Config:
        workload = self.workload
        sizes = [f"data.prompts_per_step={workload.prompts}", f"rollout.n={workload.n}"]
        sizes.append(f"data.max_response_length={workload.response_length}")
        overrides = [*_PRIME, "model.dtype=bfloat16", f"rollout.engine={self.engine}", *sizes, *self.settings]
        prompts = 2 * workload.prompts
        return write_task(folder, model, prompts=prompts, prompt_length=workload.prompt_length, overrides=overrides)

    def _flops(self, config: Config) -> float:
        """Two updates, and three forward passes: generation, the reference and the reward model. No recomputation."""
        job = Job.create(config, 1, Device("GPU", 0), "bfloat16", "embedded")
        job, model = job.changed({"model.recompute_activations": False}), job.models[0]
        forward, update = (
            pass_flops(job, model, self.workload.tokens, self.workload.pairs, each) for each in (False, True)
        )
        return 3 * forward + 2 * update


def this_machine(case: Case) -> tuple[int, str]:
    """The card's memory, and the engine that the case gets here."""
    device = join_world()
    return device_bytes(device), choose_engine(case.engine, device)


def _faults(first: dict[str, float], second: dict[str, float]) -> Iterator[str]:
    if first["rm/log_ratio"] != 0:
        yield f"equal models differ by {first['rm/log_ratio']:.2g} in their log-probs"
    for step, metrics in enumerate((first, second), 1):
        for learner in ("actor", "rm"):
            if not 0 < metrics[f"{learner}/grad_norm"] < math.inf:
                yield f"{learner}/grad_norm is {metrics[f'{learner}/grad_norm']} in step {step}"
        if metrics.get("moe/replayed_fraction", 1) < 1:
            yield f"only {metrics['moe/replayed_fraction']:.1%} of the tokens' experts were replayed in step {step}"
        if not metrics["rollout/logprob_gap"] <= MAX_LOGPROB_GAP[torch.bfloat16]:
            yield f"the engine's log-probs are {metrics['rollout/logprob_gap']:.2g} from the trainer's in step {step}"


_QWEN_7B = model_config(
    "qwen2", layers=28, hidden=3584, mlp=18944, heads=28, kv_heads=4, head_size=128, vocabulary=152064
)
_QWEN3_30B_LAYERS = model_config(
    "qwen3_moe", layers=2, hidden=2048, mlp=768, heads=32, kv_heads=4, head_size=128, vocabulary=151936
) | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_5_LAYERS = model_config(
    "qwen3_5_text", layers=4, hidden=2560, mlp=9216, heads=16, kv_heads=4, head_size=256, vocabulary=248320
) | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
CASES = {
    "prime": Case(
        "Qwen2.5-1.5B's shape",
        MODELS["qwen2.5-1.5b"],
        Workload(32, 8, 128, 512),
        ("actor.max_tokens_per_micro_batch=8192", "rollout.gpu_memory_utilization=0.2"),
    ),
    # With the settings of `dapo_30b_a3b`. Without CUDA graphs, vLLM starts sooner.
    "experts": Case(
        "two layers of Qwen3-30B-A3B",
        _QWEN3_30B_LAYERS,
        Workload(16, 8, 128, 256),
        (
            "model.recompute_activations=selective",
            "rollout={gpu_memory_utilization: 0.2, enforce_eager: true, kv_cache_dtype: fp8}",
        ),
    ),
    "lora": Case(
        "Qwen2.5-7B's shape with LoRA",
        _QWEN_7B,
        Workload(8, 8, 128, 128),
        ("lora.rank=32", "actor.max_tokens_per_micro_batch=4096"),
        engine="embedded",
    ),
    # Three Gated DeltaNet layers and one of attention. A prompt fills a block of vLLM's cache, so its state is shared.
    "qwen3.5": Case(
        "four layers of Qwen3.5-4B",
        _QWEN3_5_LAYERS,
        Workload(8, 8, 640, 256),
        ("model.recompute_activations=selective", "rollout={gpu_memory_utilization: 0.2, enforce_eager: true}"),
    ),
}
