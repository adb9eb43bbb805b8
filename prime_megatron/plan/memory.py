"""One rank's peak memory in each phase of a step. What is resident comes from config/residency.py."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from prime_megatron.config.residency import Phase, is_resident
from prime_megatron.credit.roles import POLICY, Role
from prime_megatron.plan.activations import Pass
from prime_megatron.plan.engines import engine_memory
from prime_megatron.plan.job import GIB, Job, PlannedModel
from prime_megatron.plan.state import state_bytes, trained_count

Moment = Literal["loading"] | Phase
NAMES: dict[Moment, str] = {
    "loading": "loading",
    "sync": "weight sync",
    "rollout": "rollout",
    "scoring": "scoring",
    "reward_update": "reward-model update",
    "policy_update": "policy update",
}
MERGED_AT_A_TIME = 1 << 22


@dataclass(frozen=True)
class Usage:
    """What a rank holds at one moment, in bytes. `activations` includes every short-lived tensor."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    kv_cache: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.kv_cache


def peaks(job: Job) -> dict[Moment, Usage]:
    """Return each phase's usage on the fullest rank, while the most demanding model is at work."""
    found: dict[Moment, Usage] = {}
    for stages in _ends(job):
        for moment, usage in _moments(job, stages):
            found[moment] = max(found.get(moment, usage), usage, key=lambda each: each.total)
    return {moment: found[moment] for moment in NAMES if moment in found}


def peak_bytes(job: Job) -> int:
    """Return the fullest rank's peak over the whole run."""
    return max(usage.total for usage in peaks(job).values())


def offloaded_bytes(job: Job) -> int:
    """The most that one rank keeps in host memory. Gradients are dropped, not copied."""
    return max(
        sum(
            size
            for model in job.models
            for part, size in state_bytes(job, model, stages[model.name]).items()
            if part != "gradients" and not is_resident(job.config.offload, "rollout", None, model.role, part)
        )
        for stages in _ends(job)
    )


def checkpoint_bytes(job: Job) -> int:
    """Return a checkpoint's size: float32 weights and Adam's two moments, for every model that trains."""
    return sum(12 * trained_count(model) for model in job.models if model.trainable)


def background_save_bytes(job: Job) -> int:
    """A training rank's share of the copy in host memory from which a checkpoint is written while training goes on."""
    config, steps = job.config.checkpoint, job.config.run.total_steps or math.inf
    by_steps = any(0 < every < steps for every in (config.every_steps, config.keep_every_steps))
    saves_on_the_way = config.in_background and (by_steps or config.every_minutes > 0)
    return checkpoint_bytes(job) // job.training_ranks if saves_on_the_way else 0


def shortfall(job: Job) -> str | None:
    """Why the job does not fit, if it does not."""
    device, rollout = job.device, job.config.rollout
    moment, _ = max(peaks(job).items(), key=lambda item: item[1].total)
    needed = peak_bytes(job) + (0 if device.is_gpu else offloaded_bytes(job))
    if needed > device.usable_bytes:
        return (
            f"{NAMES[moment]} needs {needed / GIB:.1f} GiB on a rank, and {device.usable_bytes / GIB:.1f} of "
            f"{device.total_bytes / GIB:.1f} GiB are usable"
        )
    if not device.is_gpu and needed + background_save_bytes(job) > device.usable_bytes:
        return (
            f"{NAMES[moment]} needs {(needed + background_save_bytes(job)) / GIB:.1f} GiB on a rank while a checkpoint "
            f"is written in the background, and {device.usable_bytes / GIB:.1f} GiB are usable"
        )
    if (tokens := engine_memory(job).cached_tokens) < job.config.max_length:
        return (
            f"at rollout.gpu_memory_utilization={rollout.gpu_memory_utilization}, vLLM has room to cache {tokens:,} "
            f"tokens, and one sequence has up to {job.config.max_length:,}"
        )
    return None


def _ends(job: Job) -> list[dict[str, int]]:
    """Each model's stage on the first rank and on the last. A middle stage has no more layers, and no vocabulary."""
    last = {model.name: job.layout(model).pipeline - 1 for model in job.models}
    return [last, *[dict.fromkeys(last, 0)] * any(last.values())]


def _moments(job: Job, stages: dict[str, int]) -> Iterator[tuple[Moment, Usage]]:
    config, engine = job.config, engine_memory(job)
    states = {model.name: state_bytes(job, model, stages[model.name]) for model in job.models}

    def resident(phase: Phase, at_work: Role | None, models: tuple[PlannedModel, ...] = job.models) -> Usage:
        held: Counter[str] = Counter()
        for model in models:
            for part, size in states[model.name].items():
                held[part] += size * is_resident(config.offload, phase, at_work, model.role, part)
        return Usage(**held)

    sync, rollout = resident("sync", job.models[0].role), resident("rollout", None)
    if config.rollout.ranks:  # each side has its own memory, and a bucket on its way
        yield "sync", replace(sync, activations=_assembled_bytes(job) + 2 * _bucket_bytes(job))
        kept_cache = engine.kv_cache if job.engine == "vllm" else 0  # vLLM does not sleep on rollout ranks
        yield "sync", Usage(engine.weights, activations=2 * _bucket_bytes(job), kv_cache=kept_cache)
        rollout = Usage()
    else:
        yield "sync", replace(sync, weights=sync.weights + engine.weights, activations=_assembled_bytes(job))
    rollout = replace(rollout, weights=rollout.weights + engine.weights)
    yield "rollout", replace(rollout, activations=engine.activations, kv_cache=engine.kv_cache)

    prompts = config.data.prompts_per_step
    for number, model in enumerate(job.models):
        # Megatron copies the weights into its flat buffer before there is any optimizer state.
        stage = stages[model.name]
        own, others = states[model.name], resident("rollout", None, job.models[:number])
        others = replace(others, weights=others.weights + own["weights"], gradients=others.gradients + own["gradients"])
        yield "loading", replace(others, activations=own["gradients"] // 4 * job.itemsize)
        yield "loading", replace(others, optimizer=others.optimizer + own["optimizer"])

        if job.scores_with(model):
            working = Pass(job, model, stage, prompts).inference_bytes()
            yield "scoring", replace(resident("scoring", model.role), activations=working)
        if model.trainable:
            phase: Phase = "policy_update" if model.name == POLICY else "reward_update"
            working = Pass(job, model, stage, min(model.role.prompts_per_update or prompts, prompts)).training_bytes()
            is_replicated = job.replicas_of(model) * job.layout(model).context > 1
            if is_replicated and not job.device.is_gpu:  # gloo reduces a copy of the buffer
                working = max(working, own["gradients"])
            yield phase, replace(resident(phase, model.role), activations=working)


def _assembled_bytes(job: Job) -> int:
    """Each rank puts whole tensors together for its engine, a bucket at a time, while the engine reads the last."""
    parallel = job.config.parallel
    assembled = 3 * _bucket_bytes(job) if parallel.tensor * parallel.pipeline * parallel.expert > 1 else 0
    # An adapter is merged into one fused weight at a time. In 16 bits, float32 copies of a piece of it lie beside that.
    widest = max(2 * job.policy.mlp_size, job.policy.hidden_size) * job.policy.hidden_size // parallel.tensor
    merging = widest * job.itemsize + 20 * min(widest, MERGED_AT_A_TIME) * (job.itemsize == 2)
    return assembled + merging * bool(job.config.lora.rank)


def _bucket_bytes(job: Job) -> int:
    return max(job.policy.vocab_size, job.policy.mlp_size) * job.policy.hidden_size * job.itemsize
