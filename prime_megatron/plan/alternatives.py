"""The settings with which a job fits, and is likely to be fastest. None of them changes what the run learns."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from prime_megatron.plan.engines import engine_memory
from prime_megatron.plan.job import Job
from prime_megatron.plan.memory import peaks, shortfall

Settings = dict[str, Any]

MAX_ALTERNATIVES = 3
MAX_SUGGESTED_RANKS = 4096
SMALLEST_BUDGET_TOKENS = 512
LONG_SEQUENCE_TOKENS = 16384
# A rough order of what each change costs in speed. For a number, this is the cost of doubling or halving it.
COSTS = {
    "offload.gradients": 0.1,
    "offload.reference": 0.3,
    "offload.reward_model": 0.3,
    "offload.policy": 0.3,
    "offload.optimizer": 0.8,
    "parallel.sequence": 0.1,
    "parallel.tensor": 1.0,
    "parallel.pipeline": 1.5,
    "parallel.expert": 0.6,
    "parallel.context": 2.0,
    "model.recompute_activations": 2.5,
    "checkpoint.in_background": 0.05,
    "actor.max_tokens_per_micro_batch": 0.7,
    "reward_model.max_tokens_per_micro_batch": 0.3,
    "reward_model.micro_batch_size": 0.3,
    "rollout.max_sequences": 1.0,
    "rollout.tensor_parallel": 1.0,
    "rollout.gpu_memory_utilization": 2.0,
}
SELECTIVE_COST_SHARE = 0.6  # the MLPs' share of a layer's arithmetic
# Of halving the responses that generate at a time. Generation is most of a step, and takes as long for few as for many.
WAITING_COST = 4.0
ENGINE_KEYS = {key for key in COSTS if key.startswith("rollout.")}


def alternatives(job: Job) -> list[Settings]:
    """List settings that fit on the same ranks, cheapest first. None merely adds keys to an earlier one."""
    found: list[Settings] = []
    if any(job.model_layout_problem(model) for model in job.models if model.has_own_layout):
        return found
    for trainer in sorted(_trainer_choices(job), key=lambda settings: _cost(job, settings)):
        if any(earlier.keys() - ENGINE_KEYS <= trainer.keys() for earlier in found):
            continue
        if (engine := _nearest_engine(job.changed(trainer))) is not None:
            found.append(trainer | engine)
        if len(found) == MAX_ALTERNATIVES:
            break
    return sorted(found, key=lambda settings: _cost(job, settings) + _waiting_cost(job.changed(settings)))


def larger_job(job: Job) -> tuple[int, Settings] | None:
    """The smallest power of two of ranks, above the job's, on which it can fit; and the nearest settings there."""
    ranks = 1 << job.ranks.bit_length()
    while ranks <= MAX_SUGGESTED_RANKS:
        if found := alternatives(replace(job, ranks=ranks)):
            return ranks, found[0]
        ranks *= 2
    return None


def _trainer_choices(job: Job) -> Iterator[Settings]:
    weights = {f"offload.{model.role.offload_key}": True for model in job.models}
    idle = {key: True for key in weights if key != "offload.policy"}
    gradients, optimizer = {"offload.gradients": True}, {"offload.gradients": True, "offload.optimizer": True}
    offloads = [{}, gradients, gradients | idle, optimizer, optimizer | idle, optimizer | weights]
    options = [
        offloads if job.device.is_gpu else offloads[:2],
        _budgets(job),
        _recomputations(job),
        [{}] if job.device.is_gpu else [{}, {"checkpoint.in_background": False}],
    ]
    for layout in _layouts(job):
        leanest = {key: value for choices in options for key, value in choices[-1].items()}
        if _nearest_engine(job.changed(layout | leanest)) is not None:
            for choices in product(*options):
                yield _changes(job, layout | {key: value for choice in choices for key, value in choice.items()})


def _recomputations(job: Job) -> list[Settings]:
    """List the job's own recomputation, and then the kinds that keep fewer activations."""
    leaner: dict[str, list[bool | str]] = {"nothing": ["selective", True], "mlp": [True], "layer": []}
    return [{}, *({"model.recompute_activations": value} for value in leaner[job.recomputes])]


def _layouts(job: Job) -> Iterator[Settings]:
    """Yield values for `parallel`, with tensor and context parallelism within a node. Own layouts stay as they are."""
    own, node = job.config.parallel, job.config.cluster.gpus_per_node
    shapes = [model.architecture for model in job.models if not model.has_own_layout]
    tensors = set.intersection(*(set(shape.tensor_sizes()) for shape in shapes))
    heads, experts = (math.gcd(*(getattr(shape, name) for shape in shapes)) for name in ("heads", "experts"))
    splits_tokens = job.config.max_length >= LONG_SEQUENCE_TOKENS and job.config.kernels.layers != "transformer_engine"
    for tensor, pipeline in product(sorted(tensors), range(1, min(shape.layers for shape in shapes) + 1)):
        if tensor > max(node, own.tensor) or job.training_ranks % (tensor * pipeline):
            continue
        stage = job.training_ranks // pipeline
        widest = math.gcd(heads // tensor, stage // tensor, max(node // tensor, 1)) if splits_tokens else 1
        shares = {own.expert, math.gcd(experts, stage, node), math.gcd(experts, stage)} if experts else {1}
        for context, expert in product(sorted({1, own.context, widest}), sorted(shares)):
            settings = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert}
            if tensor > 1:
                settings["sequence"] = True
            layout = own.model_copy(update=settings)
            if layout.fits(job.training_ranks) and not any(shape.layout_error(layout) for shape in shapes):
                yield {f"parallel.{key}": value for key, value in settings.items()}


def _budgets(job: Job) -> list[Settings]:
    """List ever smaller token budgets, down to one sequence a pack."""
    config = job.config
    floors = {"actor.max_tokens_per_micro_batch": max(config.max_length, SMALLEST_BUDGET_TOKENS)}
    if any(model.name == "reward_model" and model.role.reading for model in job.models):
        floors["reward_model.max_tokens_per_micro_batch"] = floors["actor.max_tokens_per_micro_batch"]
        floors["reward_model.micro_batch_size"] = 1
    budgets: list[Settings] = [{}]
    sizes = {key: job.setting(key) for key, floor in floors.items() if (job.setting(key) or 0) > floor}
    while any(size > floors[key] for key, size in sizes.items()):
        sizes = {key: max(size // 2, floors[key]) for key, size in sizes.items()}
        budgets.append(sizes)
    return budgets


def _nearest_engine(job: Job) -> Settings | None:
    """The cheapest change to the engine with which the job fits, if the trainer's own phases do."""
    if any(usage.total > job.device.usable_bytes for at, usage in peaks(job).items() if at not in ("sync", "rollout")):
        return None
    rollout = job.config.rollout
    if job.engine == "vllm":
        sizes = [size for size in job.policy.engine_sizes(job.engine_ranks) if size <= job.config.cluster.gpus_per_node]
        shares = sorted({rollout.gpu_memory_utilization, *(tenths / 10 for tenths in range(2, 9))})
        choices: list[Settings] = [
            {"rollout.tensor_parallel": size, "rollout.gpu_memory_utilization": share}
            for size, share in product(sizes, shares)
        ]
    else:
        halvings = range(rollout.max_sequences.bit_length())
        choices = [{"rollout.max_sequences": rollout.max_sequences >> times} for times in halvings]
    choices.sort(key=lambda settings: _cost(job, settings) + _waiting_cost(job.changed(settings)))
    return next((_changes(job, choice) for choice in choices if not shortfall(job.changed(choice))), None)


def running_responses(job: Job) -> int:
    """How many of the longest responses vLLM's engines generate at a time."""
    rollout = job.config.rollout
    each = min(engine_memory(job).cached_tokens // job.config.max_length, rollout.max_sequences)
    return job.engines * each


def _waiting_cost(job: Job) -> float:
    if job.engine != "vllm":
        return 0.0
    wanted = job.config.data.prompts_per_step * job.config.rollout.n
    return WAITING_COST * max(math.log2(wanted / max(running_responses(job), 1)), 0)


def _changes(job: Job, settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value != job.setting(key)}


def _cost(job: Job, settings: Settings) -> float:
    def size(key: str, value: Any) -> float:
        if value == "selective":
            return SELECTIVE_COST_SHARE
        return 1 if isinstance(value, bool) else abs(math.log2(value / job.setting(key)))

    return sum(COSTS[key] * size(key, value) for key, value in settings.items())
