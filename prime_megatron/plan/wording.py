"""A plan as lines of text."""

import math
from collections.abc import Iterator
from dataclasses import astuple

from prime_megatron.plan.activations import Pass
from prime_megatron.plan.alternatives import MAX_SUGGESTED_RANKS, alternatives, larger_job
from prime_megatron.plan.assumptions import Assumptions
from prime_megatron.plan.decoding import completion_count
from prime_megatron.plan.duration_wording import describe_duration
from prime_megatron.plan.engines import engine_memory
from prime_megatron.plan.job import GIB, Job, PlannedModel
from prime_megatron.plan.memory import (
    NAMES,
    background_save_bytes,
    checkpoint_bytes,
    offloaded_bytes,
    peak_bytes,
    peaks,
    shortfall,
)
from prime_megatron.plan.phrases import as_overrides, counted
from prime_megatron.plan.state import parameter_count, trained_count

COLUMNS = ("weights", "gradients", "optimizer", "activations", "KV cache", "total")
RECOMPUTED = {"nothing": "", "mlp": "; the MLPs' activations are recomputed", "layer": "; activations are recomputed"}
HEADS = {"language": "", "value": ", with a value head", "step": ", with a step head"}
# Every rank holds the step's token ids, log-probs, rewards and advantages.
HOST_BYTES_PER_TOKEN = 40
CARRIED_BYTES_PER_TOKEN = 16  # an id and a log-prob, twice while a step replaces them


def describe(job: Job, assumed: Assumptions) -> Iterator[str]:
    config, device = job.config, job.device
    hardware = f"{job.ranks} × {device.name} ({device.total_bytes / GIB:.4g} GiB)"
    yield f"{config.algorithm.title} on {config.model.path}, in {job.dtype}, on {hardware}"
    for title, lines in (("A step", _step(job)), ("Layout", _layout(job))):
        yield from ("", title, *(f"  {line}" for line in lines))
    yield from ("", *_memory(job), "", *_disk(job), "")
    if problem := shortfall(job):
        yield f"Does not fit: {problem}."
        yield from advice(job)
    else:
        yield from (*describe_duration(job, assumed), "")
        peak = peak_bytes(job)
        yield f"Fits: the peak is {peak / GIB:.1f} GiB, and {device.usable_bytes / GIB:.1f} GiB of a GPU are usable."


def advice(job: Job) -> Iterator[str]:
    """Yield the lines that say how a job that does not fit can be made to."""
    if any(job.model_layout_problem(model) for model in job.models if model.has_own_layout):
        return
    if found := alternatives(job):
        yield "Each of these lines of overrides fits, the likely fastest first:"
        yield from (f"  {as_overrides(settings)}" for settings in found)
    elif not job.device.is_gpu:
        yield "No layout fits in this memory. Use fewer ranks on a machine, a smaller model or shorter responses."
    elif larger := larger_job(job):
        ranks, settings = larger
        per_node = math.gcd(ranks, job.config.cluster.gpus_per_node)
        yield f"No layout fits on {counted(job.ranks, 'GPU')}. This does, on {ranks}:"
        yield f"  {as_overrides({'cluster.nodes': ranks // per_node, 'cluster.gpus_per_node': per_node} | settings)}"
    else:
        yield (
            f"No layout fits on up to {max(job.ranks, MAX_SUGGESTED_RANKS):,} such GPUs. "
            "Use larger GPUs, a smaller model or a lower data.max_response_length."
        )


def _step(job: Job) -> Iterator[str]:
    config, data, n = job.config, job.config.data, job.config.rollout.n
    prompts, responses = data.prompts_per_step, data.prompts_per_step * n
    yield f"Trains on {counted(prompts, 'prompt')} with {n} responses each: {responses:,} responses."
    if config.algorithm.filter != "none":
        drawn = config.algorithm.max_prompts_drawn(prompts)
        yield f"Draws up to {counted(drawn, 'prompt')} ({drawn * n:,} responses) to find those that pass the filter."
    yield (
        f"Has up to {responses * data.max_response_length:,} response tokens ({data.max_response_length:,} each), "
        f"and {responses * config.max_length:,} with the prompts ({data.max_prompt_length:,} each)."
    )
    for source in job.monte_carlo:
        most = completion_count(job, source, prompts, data.max_response_length - 1)
        tokens = most * data.max_response_length / 2
        yield (
            f"Generates up to {most:,.0f} completions for Monte Carlo values, {most / responses:,.1f} for each "
            f"response. From the middle of the longest responses, that is {tokens:,.0f} tokens."
        )
    if config.rollout.has_environment:
        turns, environment = config.rollout.max_turns, config.rollout.environment
        yield f"A response has up to {turns:,} turns. The replies of {environment} count among its tokens."
    if staleness := config.rollout.max_staleness:
        carried, age = counted(staleness * prompts, "group"), counted(staleness, "step")
        yield f"Carries up to {carried} into the next step, and trains on tokens up to {age} old."
    for model in job.models:
        if not model.trainable:
            continue
        size = min(model.role.prompts_per_update or prompts, prompts)
        updates, name = math.ceil(prompts / size) * model.role.epochs, _title(model)
        times = "once, on" if updates == 1 else f"{updates:,} times, each on"
        rest = f"; the last on {counted(prompts % size, 'prompt')}" if prompts % size else ""
        yield f"Updates the {name} {times} {counted(size, 'prompt')} ({size * n:,} responses){rest}."
    if config.run.total_steps:
        yield f"The run has {counted(config.run.total_steps, 'step')}."
    else:
        yield f"The run has {counted(config.run.total_epochs or 1, 'epoch')}; prompts that are filtered out count."


def _layout(job: Job) -> Iterator[str]:
    config, parallel, rollout = job.config, job.config.parallel, job.config.rollout
    for model in job.models:
        count = parameter_count(model.architecture, model.head)
        name = _title(model)[0].upper() + _title(model)[1:]
        shape, state = model.architecture, "trained" if model.trainable else "frozen"
        experts = f" ({shape.experts_per_token} of {shape.experts} experts a token)" * bool(shape.experts)
        if model.lora_rank:
            base = f"the {model.role.base}'s weights" if model.role.base else f"{count:,} frozen ones"
            yield f"{name}: a LoRA adapter of {trained_count(model):,} parameters, {state}, on {base}{experts}."
        else:
            yield f"{name}: {count:,} parameters{experts}, {state}{HEADS[model.role.head]}."
    yield f"Trainer: {parallel.describe(job.training_ranks, ' × ')}."
    for model in job.models:
        if model.has_own_layout:
            yield f"{model.role.layout_key}: {model.role.layout.describe(job.training_ranks, ' × ')}."
    if key := config.needs_local_layers:
        yield f"Layers: the local ones, which {key} needs."
    prompts, budget = config.data.prompts_per_step, config.actor.max_tokens_per_micro_batch
    pack = Pass(job, job.models[0], 0, min(config.actor.prompts_per_update or prompts, prompts)).pack_tokens
    why = f" (one longest sequence, which exceeds the budget of {budget:,})" if pack > budget else ""
    yield f"Micro-batches: up to {pack:,} tokens{why}{RECOMPUTED[job.recomputes]}."
    if job.engine == "vllm":
        tokens, in_fp8 = engine_memory(job).cached_tokens, " in FP8" if rollout.kv_cache_dtype == "fp8" else ""
        yield (
            f"Rollout: {counted(job.engines, 'vLLM engine')} of "
            f"{counted(rollout.tensor_parallel, 'GPU')}, each caching {tokens:,} tokens{in_fp8} "
            f"({counted(tokens // config.max_length, 'longest sequence')})."
        )
    else:
        where = counted(rollout.ranks, "GPU") if rollout.ranks else "every GPU"
        yield f"Rollout: the embedded engine on {where}, up to {rollout.max_sequences:,} responses at a time."
    if rollout.ranks:
        turns = "at the same time" if rollout.max_staleness else "in turns, since rollout.max_staleness is 0"
        yield f"{counted(rollout.ranks, 'GPU')} for generating and {job.training_ranks:,} for training work {turns}."


def _title(model: PlannedModel) -> str:
    """Name a model in a sentence. One that a source in `credit` declares keeps the spelling of its folders."""
    return f"model {model.name}" if "." in model.name else model.name.replace("_", " ")


def _memory(job: Job) -> Iterator[str]:
    config = job.config
    yield f"{'GiB on the fullest GPU':<22}" + "".join(f"{name:>13}" for name in COLUMNS)
    for moment, usage in peaks(job).items():
        cells = (f"{size / GIB:.2f}" if size else "-" for size in (*astuple(usage), usage.total))
        yield f"  {NAMES[moment]:<20}" + "".join(f"{cell:>13}" for cell in cells)
    on_node, offloaded = min(job.ranks, config.cluster.gpus_per_node), offloaded_bytes(job) / GIB
    tokens = config.data.prompts_per_step * config.rollout.n * config.data.max_response_length
    token_bytes = HOST_BYTES_PER_TOKEN + CARRIED_BYTES_PER_TOKEN * config.rollout.max_staleness
    replayed = job.policy.layers * job.policy.experts_per_token * config.rollout.router_replay
    token_bytes += 2 * replayed * (1 + config.rollout.max_staleness)  # in the groups, and in the batch
    yield ""
    yield f"Host memory on a node of {counted(on_node, 'GPU')}"
    pinned = f"{on_node * offloaded:.1f} GiB ({offloaded:.1f} for each GPU), and up to twice that once pinned"
    yield f"  Offload: {pinned if offloaded else 'none'}."
    yield f"  The step's responses: up to about {on_node * tokens * token_bytes / GIB:.1f} GiB."
    if saving := background_save_bytes(job) * min(on_node, job.training_ranks):
        yield f"  While a checkpoint is written: {saving / GIB:.1f} GiB, or none with checkpoint.in_background=false."


def _disk(job: Job) -> Iterator[str]:
    config, size = job.config.checkpoint, checkpoint_bytes(job) / GIB
    keeps_best = config.keep_best and bool(job.config.data.val_files)
    kept = f"{config.keep} kept, the best one," if keeps_best else f"{config.keep} kept"
    most = (config.keep + keeps_best + 1) * size
    yield "Disk"
    yield f"  A checkpoint: {size:.1f} GiB. With {kept} and one being written: {most:.1f} GiB."
    if config.keep_every_steps:
        yield f"  One more stays for every {config.keep_every_steps:,} steps."
    export = parameter_count(job.policy) * job.itemsize / GIB
    yield f"  The policy's export: {export:.1f} GiB" + (", and as much again for best_model/." if keeps_best else ".")
