"""Turns scores for each step into PURE's process rewards for each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prime_megatron.algorithms.pure import min_form_weights
from prime_megatron.credit.step_function import StepCall, StepFunction
from prime_megatron.data.batch import Batch, ProcessRewards, StepRewards, row_mask

if TYPE_CHECKING:
    from prime_megatron.credit.batch import CreditBatch


def process_rewards(batch: Batch, scored: StepRewards) -> ProcessRewards:
    """Put each step's reward on its last token, and compute the `prm/` metrics."""
    count = sum(len(steps.ends) for steps in scored.steps)
    metrics = {
        "prm/steps_per_response": count / len(batch.lengths),
        "prm/tokens_per_step": len(batch.tokens) / count,
        "prm/unscored_steps": scored.unscored,
    }
    if scored.mask.any():
        metrics = {"prm/score": scored.scores[scored.mask].mean().item()} | metrics
    return ProcessRewards(on_step_ends(batch, scored, scored.rewards), scored, metrics)


def on_step_ends(batch: Batch, scored: StepRewards, values: Tensor) -> Tensor:
    """Move a value for each step, [rows, most steps], to the step's last token. Returns [tokens], 0 elsewhere."""
    ends = [steps.ends for steps in scored.steps]
    return torch.zeros(len(batch.tokens)).masked_scatter(batch.marks(ends), unpadded(values, [*map(len, ends)]))


def unpadded(values: Tensor, step_counts: Sequence[int]) -> Tensor:
    """Flatten [rows, most steps] to [steps], given each row's number of steps."""
    return values[torch.arange(values.shape[1]) < torch.tensor(step_counts)[:, None]]


def step_weights(scores: Tensor, mask: Tensor, temperature: float | None) -> Tensor:
    """Return each step's min-form weight, or 1 without a temperature. Steps outside `mask` get 0."""
    return mask.float() if temperature is None else min_form_weights(scores, mask, temperature)


def function_step_rewards(function: StepFunction, batch: "CreditBatch", temperature: float | None) -> StepRewards:
    """Score a batch's steps with the user's function. The ranks share the responses out."""
    rows = zip(batch.questions, batch.steps, batch.ground_truths, batch.extra_info, strict=True)
    calls = [StepCall(question, steps.texts, truth, extra_info) for question, steps, truth, extra_info in rows]
    values = function.score_all(calls, batch.beat)
    scores = pad_sequence([torch.tensor(row) for row in values], batch_first=True)
    mask = row_mask(torch.tensor([len(row) for row in values]))
    weights = step_weights(scores, mask, temperature)
    return StepRewards(batch.steps, 0, mask, scores, weights, scores * weights)
