"""What the page, the figures and the table of arms call each metric, and how they write its values."""

import re

CHART_GROUPS = {
    "Learning": {
        "val/acc": "Held-out accuracy",
        "reward/acc": "Training accuracy",
        "val/score": "Held-out score",
        "rollout/response_length": "Response length (tokens)",
        "actor/entropy": "Entropy (nats)",
        "val/step_accuracy": "Held-out step accuracy",
        "val/first_error_accuracy": "Held-out first-error accuracy",
        "val/f1": "Held-out first-error F1",
        "val/loss": "Held-out loss",
        "sft/loss": "Training loss",
        "sft/grad_norm": "Gradient norm",
        "sft/lr": "Learning rate",
        "prm/loss": "PRM loss",
        "prm/grad_norm": "PRM gradient norm",
        "prm/lr": "PRM learning rate",
    },
    "Rewards": {
        "reward/score": "Outcome score",
        "reward/process": "Process reward",
        "rm/pair_accuracy": "Reward-model pair accuracy",
        "rm/loss": "Reward-model loss",
        "rm/grad_norm": "Reward-model gradient norm",
        "prm/score": "PRM score of a step",
        "prm/steps_per_response": "Steps per response",
        "prm/tokens_per_step": "Tokens per step",
        "reward/overlong_penalty": "Overlong penalty",
    },
    "Policy update": {
        "actor/loss": "Policy loss",
        "actor/grad_norm": "Gradient norm",
        "actor/kl": "KL from the reference",
        "actor/ppo_kl": "KL from the sampling policy",
        "actor/clip_fraction": "Clipped tokens",
        "actor/clip_fraction_lower": "Dual-clipped tokens",
        "rollout/logprob_gap": "Log-prob gap, engine to trainer",
        "actor/lr": "Learning rate",
    },
    "Turns": {
        "rollout/turns": "Turns per response",
        "val/turns": "Turns per held-out response",
        "rollout/turn_reward": "Turn rewards per response",
        "val/turn_reward": "Turn rewards per held-out response",
        "rollout/reply_tokens": "Reply tokens per response",
        "rollout/environment_failures": "Environment failures",
    },
    "Experts": {
        "moe/max_load": "Busiest expert against an even share",
        "moe/worst_layer_load": "The same in the worst layer",
        "moe/idle_fraction": "Experts without a token",
        "moe/replayed_fraction": "Tokens with replayed experts",
    },
    "Sampling and filter": {
        "filter/drawn": "Groups drawn",
        "filter/passed": "Groups passed",
        "filter/all_wrong": "Groups all wrong",
        "filter/all_right": "Groups all right",
        "filter/truncated": "Groups truncated",
        "filter/out_of_bounds": "Groups outside the accuracy bounds",
        "rollout/truncated_fraction": "Truncated responses",
        "rollout/staleness": "Age of the oldest token, in steps",
        "rollout/stale_fraction": "Stale tokens",
        "rollout/carried_groups": "Groups carried over",
        "rollout/capped_fraction": "Tokens at the ratio cap",
        "rollout/effective_sample_fraction": "Effective sample size, as a share",
        "rollout/tokens": "Tokens generated",
        "rollout/total_responses": "Responses sampled so far",
        "time/step": "Seconds per step",
    },
}
"""The metrics that have a title, under the page's headings."""
IS_SHARE = re.compile(r"^(reward|val)/acc(/|$)|^[^/]+/[^/]*(accuracy|fraction)[^/]*$|^val/f1$")
"""Matches the metrics that lie between 0 and 1, which are written in percent."""


def title_of(metric: str) -> str:
    return next((titles[metric] for titles in CHART_GROUPS.values() if metric in titles), metric)


def format_value(metric: str, value: float) -> str:
    return f"{value:.1%}" if IS_SHARE.search(metric) else f"{value:.4g}"


def format_change(metric: str, change: float) -> str:
    """Write a difference with its sign, and that of two shares in percentage points."""
    return f"{100 * change:+.1f}" if IS_SHARE.search(metric) else f"{change:+.4g}"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" if amount == 1 else f"{amount:,} {noun}s"
