"""What a run will do, whether it fits and how long it takes, from configs alone. Imports no torch."""

import sys
from typing import TYPE_CHECKING

from prime_megatron.config import Config
from prime_megatron.config.sources import model_roles
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.errors import UserError
from prime_megatron.plan.assumptions import Assumptions
from prime_megatron.plan.job import Device, Job, PlannedModel, gpu_named
from prime_megatron.plan.memory import shortfall
from prime_megatron.plan.wording import advice, describe
from prime_megatron.support.text import printable

if TYPE_CHECKING:
    from prime_megatron.kernels.choice import Kernels

__all__ = ["context_warnings", "memory_problem", "memory_warning", "print_plan"]

MAX_GPUS = 1 << 16


def print_plan(config: Config, gpus: int | None, gpu: str, assumed: Assumptions) -> None:
    """Print the plan for a card's name or its memory in GiB. `auto` means bfloat16, TransformerEngine and vLLM."""
    job = _gpu_job(config, gpus or config.cluster.nodes * config.cluster.gpus_per_node, gpu)
    print(printable("\n".join(describe(job, assumed))))
    for warning in [
        *unused_key_warnings(config, job.engine, has_experts=bool(job.policy.experts)),
        *context_warnings(config),
    ]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def context_warnings(config: Config) -> list[str]:
    """Warn of each step PRM whose context is shorter than the longest responses."""
    warnings = []
    for role in model_roles(config):
        if role.reading is None:
            continue
        length = PlannedModel.of(role).architecture.usable_length(role.reading.max_length)
        if length < config.max_length:
            whose = "The PRM's context" if role.name == "reward_model" else f"The context of the PRM {role.name}"
            warnings.append(
                f"{whose} is {length:,} tokens, and a prompt with its response has up to {config.max_length:,}. "
                "Later steps are read in windows: the question, and the steps just before them."
            )
    return warnings


def memory_problem(config: Config, ranks: int, gpu: str) -> str | None:
    """Return what `plan` says of a job that does not fit, or None if it fits."""
    job = _gpu_job(config, ranks, gpu)
    problem = shortfall(job)
    return problem and "\n".join([f"This job does not fit {ranks} × {job.device.name}: {problem}.", *advice(job)])


def _gpu_job(config: Config, ranks: int, gpu: str) -> Job:
    if ranks > MAX_GPUS:
        raise UserError(f"`plan` takes up to {MAX_GPUS:,} GPUs, not {ranks:,}")
    job = Job.create(
        config,
        ranks,
        gpu_named(gpu),
        dtype="bfloat16" if config.model.dtype == "auto" else config.model.dtype,
        engine="vllm" if config.rollout.engine == "auto" else config.rollout.engine,
    )
    job.policy.check_length(config.max_length)
    if config.rollout.router_replay:
        job.policy.check_replay()
    if problem := job.layout_problem():
        raise UserError("\n".join([f"{problem}.", *advice(job)]))
    return job


def memory_warning(
    config: Config,
    ranks: int,
    device_bytes: int,
    *,
    on_gpu: bool,
    dtype: str,
    engine: str,
    kernels: "Kernels | None" = None,
) -> str | None:
    """Warn of a run that may not fit. `device_bytes` is one GPU's memory, or one rank's share of the host's."""
    job = Job.create(config, ranks, Device("GPU" if on_gpu else "CPU", device_bytes, on_gpu), dtype, engine)
    job = job.with_kernels(kernels) if kernels else job
    problem = job.layout_problem() or shortfall(job)
    return "\n".join([f"This run may not fit: {problem}.", *advice(job)]) if problem else None
