"""How long the engines take to generate. Its decoding steps are set by the longest response, or else by their room."""

import math
from dataclasses import dataclass, replace

from prime_megatron.credit.monte_carlo import MonteCarlo
from prime_megatron.plan import assumptions as rates
from prime_megatron.plan.assumptions import Assumptions, link_rate
from prime_megatron.plan.engines import cache_bytes, engine_memory
from prime_megatron.plan.job import Job
from prime_megatron.plan.work import attention_weights, mlp_weights, pass_flops


@dataclass(frozen=True)
class Decoding:
    """One engine's share of a rollout, or of an evaluation."""

    steps: float
    responses: float
    """The responses that it generates, including those that the step does not need."""
    interrupted: bool = False
    """Whether the responses that are running at the end are read again in the next rollout."""


def rollout_decoding(job: Job, assumed: Assumptions) -> Decoding:
    """Estimate the decoding for one training step, once the run has settled."""
    config, rollout, lengths = job.config, job.config.rollout, assumed.lengths
    wanted, drawn = config.data.prompts_per_step, assumed.prompts_drawn(config)
    ahead = rollout.look_ahead(wanted, wanted, on_gpu=True)
    responses = drawn * rollout.n / job.engines
    busy = _busy_steps(job, assumed, responses, rollout.n)
    # A failed group is replaced only when its longest response has ended.
    started_at_once = (1 + rollout.max_staleness) * wanted + ahead
    steps_per_group = lengths.longest_of(rollout.n) / (started_at_once - wanted / 2)
    last_start = max(busy - lengths.mean, (drawn - started_at_once) * steps_per_group, 0)
    longest = lengths.longest_of(drawn * rollout.n)
    # The steps that a response may take. Rollout ranks use up one of them by working a step ahead.
    span = max(1 + rollout.max_staleness - (rollout.ranks > 0), 1)
    steps = max(busy, drawn * steps_per_group, (last_start + longest) / span)
    # Groups that are started in case others fail take whatever room is left, and are dropped half done on average.
    spare_groups = min(ahead, config.algorithm.max_prompts_drawn(wanted) - drawn)
    spare_share = min(spare_groups / drawn / 2, steps / busy - 1)
    return Decoding(steps, responses * (1 + spare_share), interrupted=rollout.max_staleness > 0)


def evaluation_decoding(job: Job, assumed: Assumptions) -> Decoding:
    settings, lengths = job.config.eval, assumed.lengths
    total = settings.max_prompts * settings.n if settings.max_prompts else rates.DEFAULT_EVAL_RESPONSES
    busy = _busy_steps(job, assumed, total / job.engines, settings.n)
    return Decoding(max(busy - lengths.mean, 0) + lengths.longest_of(total), total / job.engines)


def completion_count(job: Job, source: MonteCarlo, groups: float, cuts: float) -> float:
    """Count a step's completions: from each group's prompt, and from so many cuts of each of its responses."""
    return source.completions * groups * (1 + job.config.rollout.n * min(cuts, source.max_cuts))


def completion_seconds(job: Job, assumed: Assumptions, source: MonteCarlo) -> float:
    """Estimate the time of a step's Monte Carlo completions. On average one starts in the middle of a response."""
    lengths = assumed.lengths
    cuts = max(lengths.mean / rates.TOKENS_PER_REASONING_STEP - 1, 0)
    total = completion_count(job, source, assumed.prompts_trained(job.config), cuts)
    rest = replace(lengths, median=lengths.median / 2, limit=math.ceil(lengths.limit / 2))
    halfway = replace(assumed, lengths=rest, prompt_length=assumed.prompt_length + lengths.mean / 2)
    job = job.changed({"rollout.n": source.completions})  # those of one prefix share its cache
    busy = _busy_steps(job, halfway, total / job.engines, source.completions)
    steps = max(busy - rest.mean, 0) + lengths.longest_of(total)
    return decoding_seconds(job, halfway, Decoding(steps, total / job.engines))


def decoding_seconds(job: Job, assumed: Assumptions, decoding: Decoding) -> float:
    """Estimate the time. Each decoding step reads the weights and the KV cache, and has a fixed cost a layer."""
    shape, rollout, split, lengths = job.policy, job.config.rollout, job.engine_size, assumed.lengths
    bandwidth = job.device.card.memory_bytes_per_second * rates.DECODING_BANDWIDTH_SHARE
    generated = decoding.responses * lengths.mean
    context = decoding.responses * (assumed.prompt_length * lengths.mean + lengths.mean_square / 2)

    experts_read = 1.0
    if shape.experts:
        missed_by_one = 1 - shape.experts_per_token / shape.experts
        experts_read = shape.experts * (1 - missed_by_one ** max(generated / decoding.steps, 1))
    weights = attention_weights(shape) + mlp_weights(shape, experts_read) + shape.vocab_size * shape.hidden_size
    layer = rates.LAYER_SECONDS[job.engine]
    if split > 1:
        layer += 2 * (rates.CUSTOM_ALL_REDUCE_SECONDS if rollout.custom_all_reduce else rates.NCCL_ALL_REDUCE_SECONDS)
    seconds = decoding.steps * (shape.layers * layer + weights * job.itemsize / split / bandwidth)
    sampled = generated * shape.vocab_size * rates.SAMPLING_BYTES_PER_LOGIT  # on each of the engine's ranks
    written = cache_bytes(job, 0, generated)  # recurrent states are not only read
    seconds += (cache_bytes(job, context, generated) + written + sampled) / bandwidth

    read_again = context / decoding.steps if decoding.interrupted else 0
    tokens = generated + read_again + decoding.responses / rollout.n * assumed.prompt_length
    # Two all-reduces a layer, in each of which a rank sends nearly all of the hidden states twice.
    reduced = tokens * shape.layers * 4 * shape.hidden_size * job.itemsize * (split - 1) / split
    seconds += reduced / link_rate(job, split)
    flops = pass_flops(job, job.models[0], tokens, read_again * lengths.mean / 2, trains=False)
    return seconds + flops / (split * job.device.card.flops * assumed.mfu)


def _busy_steps(job: Job, assumed: Assumptions, responses: float, n: int) -> float:
    """The decoding steps for so many responses if the engine is always full. A group shares its prompt's cache."""
    lengths = assumed.lengths
    cached = assumed.prompt_length / n * lengths.mean + lengths.mean_square / 2  # summed over a response's steps
    room = math.inf
    if job.engine == "vllm":
        room = max(engine_memory(job).kv_cache, cache_bytes(job, job.config.max_length, 1))
    share_of_the_cache = cache_bytes(job, cached, lengths.mean) / room
    return responses * max(lengths.mean / job.config.rollout.max_sequences, share_of_the_cache)
