"""An estimate of the seconds that a step takes, and of the settings that would make it shorter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prime_megatron.config.conflicts import conflicts
from prime_megatron.credit.roles import POLICY
from prime_megatron.plan import assumptions as rates
from prime_megatron.plan.activations import Pass
from prime_megatron.plan.assumptions import Assumptions, link_rate
from prime_megatron.plan.decoding import completion_seconds, decoding_seconds, evaluation_decoding, rollout_decoding
from prime_megatron.plan.job import Job, PlannedModel
from prime_megatron.plan.memory import checkpoint_bytes, offloaded_bytes, shortfall
from prime_megatron.plan.state import parameter_count
from prime_megatron.plan.work import pack_traffic, pass_flops, update_bytes

Settings = dict[str, Any]

ADVISED_STALENESS = 2
ROLLOUT_RANKS_MEMORY_SHARE = 0.85
_SPLITS_TRIED = 16


@dataclass(frozen=True)
class StepTime:
    seconds: dict[str, float]
    """The time of each phase. Evaluations and checkpoints are spread over the steps between them."""
    hidden_seconds: float = 0.0
    """The time for which rollout ranks generate while the training ranks work. It is not among `seconds`."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def step_time(job: Job, assumed: Assumptions) -> StepTime:
    config = job.config
    training = _training_seconds(job, assumed)
    rollout, hidden = decoding_seconds(job, assumed, rollout_decoding(job, assumed)), 0.0
    if config.rollout.ranks and config.rollout.max_staleness:
        hidden = min(rollout, sum(training.values()))
    seconds = {"weight sync": _sync_seconds(job), "rollout": rollout - hidden}
    seconds["completions"] = sum(
        _sync_seconds(job) + completion_seconds(job, assumed, each) for each in job.monte_carlo
    )
    seconds |= training
    if config.data.val_files:
        each = _sync_seconds(job) + decoding_seconds(job, assumed, evaluation_decoding(job, assumed))
        steps, every = run_steps(job, assumed), config.run.eval_every_steps
        at_the_ends = (config.run.eval_before_training + (not every)) / steps if steps else 0
        seconds["evaluation"] = each * (at_the_ends + (1 / every if every else 0))
    seconds["checkpoints"] = _checkpoint_seconds(job, sum(seconds.values()))
    return StepTime({phase: value for phase, value in seconds.items() if value}, hidden)


def run_steps(job: Job, assumed: Assumptions) -> int | None:
    """Return the run's number of steps, or None for a run by epochs over a dataset of unknown size."""
    run = job.config.run
    if run.total_steps or not assumed.train_rows:
        return run.total_steps
    return math.ceil((run.total_epochs or 1) * assumed.train_rows / assumed.prompts_drawn(job.config))


def faster_settings(job: Job, assumed: Assumptions) -> Iterator[tuple[Settings, StepTime]]:
    """Staleness, an FP8 KV cache, and the best split into rollout ranks: each where it is valid and fits."""
    rollout = job.config.rollout
    stale: Settings = {} if rollout.max_staleness else {"rollout.max_staleness": ADVISED_STALENESS}
    has_wide_cache = job.engine == "vllm" and rollout.kv_cache_dtype != "fp8"
    eight_bits: Settings = {"rollout.kv_cache_dtype": "fp8"} if has_wide_cache else {}
    splits = [stale | split for split in _splits(job)]
    for choices in ([stale], [eight_bits], splits):
        timed = [
            (each, step_time(job.changed(each), assumed)) for each in choices if each and _works(job.changed(each))
        ]
        if timed:
            yield min(timed, key=lambda choice: choice[1].total)


def _splits(job: Job) -> Iterator[Settings]:
    """Other numbers of rollout ranks, in whole engines. An engine that has its GPUs to itself can take more of them."""
    rollout = job.config.rollout
    unit = math.lcm(job.engine_size, *(job.layout(model).least_ranks for model in job.models))
    stride = unit * math.ceil(job.ranks / unit / _SPLITS_TRIED)
    for ranks in range(0, job.ranks, stride):
        if ranks == rollout.ranks:
            continue
        split: Settings = {"rollout.ranks": ranks}
        if ranks and job.engine == "vllm" and rollout.gpu_memory_utilization < ROLLOUT_RANKS_MEMORY_SHARE:
            split["rollout.gpu_memory_utilization"] = ROLLOUT_RANKS_MEMORY_SHARE
        yield split


def _works(job: Job) -> bool:
    return not (any(conflicts(job.config)) or job.layout_problem() or shortfall(job))


def _training_seconds(job: Job, assumed: Assumptions) -> dict[str, float]:
    prompts = assumed.prompts_trained(job.config)
    seconds = dict.fromkeys(["scoring", "reward-model update", "policy update"], 0.0)
    for model in job.models:
        if job.scores_with(model):
            seconds["scoring"] += _pass_seconds(job, assumed, model, prompts, trains=False)
        if model.trainable:
            updates = math.ceil(prompts / (model.role.prompts_per_update or prompts))
            each = _pass_seconds(job, assumed, model, prompts / updates, trains=True)
            each += update_bytes(job, model, 0) / link_rate(job, job.training_ranks // job.layout(model).pipeline)
            phase = "policy update" if model.name == POLICY else "reward-model update"
            seconds[phase] += model.role.epochs * updates * each
    seconds["offloading"] = 2 * offloaded_bytes(job) / rates.HOST_BYTES_PER_SECOND
    return seconds


def _pass_seconds(job: Job, assumed: Assumptions, model: PlannedModel, prompts: float, trains: bool) -> float:
    """Estimate one pass over so many groups. Its collectives are taken not to overlap with its arithmetic."""
    config, layout, lengths, prompt = job.config, job.layout(model), assumed.lengths, assumed.prompt_length
    shares_prompts = config.kernels.share_prompts and not job.has_fused_layers
    prompt_copies = prompts * (1 if shares_prompts else config.rollout.n)
    responses = prompts * config.rollout.n
    tokens = prompt_copies * prompt + responses * lengths.mean
    pairs = prompt_copies * prompt**2 / 2 + responses * (prompt * lengths.mean + lengths.mean_square / 2)
    flops = pass_flops(job, model, tokens, pairs, trains)
    seconds = flops / (job.training_ranks * job.device.card.flops * assumed.mfu)

    own_tokens = tokens / job.replicas_of(model)
    spans = {"tensor": layout.tensor, "context": layout.tensor * layout.context, "expert": layout.expert}
    for kind, traffic in pack_traffic(job, model, 0, own_tokens, trains).items():
        seconds += traffic.bytes / link_rate(job, spans.get(kind, job.training_ranks))
    packs = math.ceil(own_tokens / Pass(job, model, 0, math.ceil(prompts)).pack_tokens)
    return seconds * (1 + (layout.pipeline - 1) / packs)  # the stages wait while the pipeline fills and drains


def _sync_seconds(job: Job) -> float:
    """Estimate a weight sync, in which every engine rank gets all of the weights."""
    crossed = (
        job.ranks if job.config.rollout.ranks or job.config.parallel.pipeline > 1 else job.config.parallel.least_ranks
    )
    return parameter_count(job.policy) * job.itemsize / link_rate(job, crossed)


def _checkpoint_seconds(job: Job, step_seconds: float) -> float:
    """A step's share of the time for which saving holds training up."""
    config, size = job.config.checkpoint, checkpoint_bytes(job)
    intervals = (config.every_steps, config.keep_every_steps, math.ceil(60 * config.every_minutes / step_seconds))
    if not any(intervals):
        return 0.0
    steps = min(interval for interval in intervals if interval)
    copying = size / job.training_ranks / rates.HOST_BYTES_PER_SECOND
    writing = size / math.ceil(job.training_ranks / job.config.cluster.gpus_per_node) / rates.DISK_BYTES_PER_SECOND
    if config.in_background:  # the next save waits for the last
        writing = max(writing - steps * step_seconds, 0)
    return (copying + writing) / steps
