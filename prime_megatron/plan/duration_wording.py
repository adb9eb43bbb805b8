"""The estimate of a run's hours as lines of text, with everything that it assumes."""

import textwrap
from collections.abc import Iterator

from prime_megatron.plan import assumptions as rates
from prime_megatron.plan.assumptions import Assumptions
from prime_megatron.plan.duration import faster_settings, run_steps, step_time
from prime_megatron.plan.job import CARDS, Job
from prime_megatron.plan.phrases import as_overrides, counted

STEPS_IF_UNKNOWN = 100
WIDTH = 118


def describe_duration(job: Job, assumed: Assumptions) -> Iterator[str]:
    time, steps = step_time(job, assumed), run_steps(job, assumed)
    shown = steps or STEPS_IF_UNKNOWN
    yield f"{'Time (an estimate)':<22}{'seconds a step':>16}{'share':>10}{'hours':>10}"
    for phase, seconds in (time.seconds | {"total": time.total}).items():
        in_hours = _figure(seconds * shown / 3600)
        yield f"  {phase:<20}{_figure(seconds):>16}{seconds / time.total:>10.0%}{in_hours:>10}"
    hours = time.total * shown / 3600
    summary = f"About {_figure(hours)} hours ({_figure(hours * job.ranks)} GPU-hours) for {counted(shown, 'step')}."
    if not steps:
        summary += " For the whole run's, give the number of prompts in an epoch with --train-rows."
    if time.hidden_seconds:
        summary += f" The rollout ranks generate for {_figure(time.hidden_seconds)} s more, while the others train."
    yield from _paragraph(summary)
    yield from _paragraph(_workload(job, assumed))
    yield from _paragraph(_rates(job, assumed))

    if faster := list(faster_settings(job, assumed)):
        yield from ("", "What other settings would save, by the same estimate")
    for settings, other in faster:
        share = 1 - other.total / time.total
        effect = f"Saves {share:.0%}" if share >= 0.005 else f"Saves nothing ({-share:+.0%})"
        yield f"  {effect}, for {_figure(other.total * shown / 3600)} hours: {as_overrides(settings)}"
    if any({"rollout.max_staleness", "rollout.kv_cache_dtype"} & settings.keys() for settings, _ in faster):
        yield "  With staleness or an FP8 cache, the tokens come from a slightly different policy than the one trained."


def _workload(job: Job, assumed: Assumptions) -> str:
    config, lengths = job.config, assumed.lengths
    responses = f"log-normal response lengths with a median of {lengths.median:,.0f} tokens (--response-length)"
    parts = [
        f"{responses} and a mean of {lengths.mean:,.0f}" if lengths.sigma else "responses of the full length",
        f"prompts of {assumed.prompt_length:,.0f} tokens",
    ]
    if config.algorithm.filter != "none":
        parts.append(f"that {100 * assumed.pass_rate:g}% of the groups pass the filter (--pass-rate)")
    if assumed.train_rows and not config.run.total_steps:
        parts.append(f"{assumed.train_rows:,} prompts in an epoch (--train-rows)")
    if config.data.val_files and not config.eval.max_prompts:
        parts.append(f"{rates.DEFAULT_EVAL_RESPONSES:,} responses in an evaluation")
    if job.monte_carlo:
        parts.append(f"reasoning steps of {rates.TOKENS_PER_REASONING_STEP} tokens, at whose ends responses are cut")
    if config.credit:
        parts.append(
            "that each source of credit makes one pass through each of its models, and updates those that train"
        )
    left_out = "Start-up, grading and the environment" if config.rollout.has_environment else "Start-up and grading"
    if any(entry.source == "judge" for entry in config.credit.values()):
        left_out = f"The judge, {left_out.lower()}"
    return f"It assumes {'; '.join(parts)}. {left_out} are not counted."


def _rates(job: Job, assumed: Assumptions) -> str:
    card = job.device.card
    whose = "" if job.device.name.lower() in CARDS else " (an H100's, since the card has no name)"
    return (
        f"The rates{whose}: {100 * assumed.mfu:g}% (--mfu) of {card.flops / 1e12:,.0f} TFLOP/s; for decoding, "
        f"{rates.DECODING_BANDWIDTH_SHARE:.0%} of {card.memory_bytes_per_second / 1e9:,.0f} GB/s and "
        f"{rates.LAYER_SECONDS[job.engine] * 1e6:.0f} microseconds a layer; "
        f"{card.link_bytes_per_second / 1e9:.0f} GB/s within a node, "
        f"{rates.NETWORK_BYTES_PER_SECOND / 1e9:.0f} between nodes, "
        f"{rates.HOST_BYTES_PER_SECOND / 1e9:.0f} to the host and {rates.DISK_BYTES_PER_SECOND / 1e9:.0f} to the disk. "
        "No run with vLLM or on several GPUs has been timed against it, and it may well be off by a factor of 2."
    )


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _figure(value: float) -> str:
    """Two significant digits, which is already more than the estimate knows."""
    return f"{float(f'{value:.2g}'):,.12g}" if value >= 0.01 else "<0.01"
