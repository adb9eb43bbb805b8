"""PURE's process rewards: a score for each step, from a PRM or from the user's function, and its credit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prime_megatron.algorithms.pure import min_form_weights
from prime_megatron.data.batch import Batch, ProcessRewards, StepRewards, row_mask
from prime_megatron.data.steps import Steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.world import share_out
from prime_megatron.errors import UserError
from prime_megatron.settings.hooks import load_hook
from prime_megatron.settings.reward_model import RewardModelConfig


def credit_temperature(config: RewardModelConfig, return_method: str) -> float | None:
    """0 for the strict min-form, and None for no weighting."""
    mode = config.credit_assignment
    if return_method == "min" or mode in ("sum", "gamma-decay"):
        return None
    return 0.0 if isinstance(mode, str) else mode


def on_tokens(batch: Batch, result: StepRewards) -> ProcessRewards:
    """Each step's reward, on its last token."""
    ends, counts = batch.marks([steps.ends for steps in result.steps]), [len(steps.ends) for steps in result.steps]
    metrics = {
        "prm/steps_per_response": sum(counts) / len(batch.lengths),
        "prm/tokens_per_step": len(batch.tokens) / sum(counts),
        "prm/unscored_steps": result.unscored,
    }
    if result.mask.any():
        metrics = {"prm/score": result.scores[result.mask].mean().item()} | metrics
    return ProcessRewards(
        torch.zeros(len(ends)).masked_scatter(ends, of_each_step(result.rewards, counts)), result, metrics
    )


def of_each_step(padded: Tensor, counts: Sequence[int]) -> Tensor:
    """[rows, most steps] -> [steps], given each row's number of steps."""
    return padded[torch.arange(padded.shape[1]) < torch.tensor(counts)[:, None]]


def is_blank(steps: Sequence[str]) -> bool:
    """A response without any text scores -1, whatever a PRM would make of it."""
    return not "".join(steps).strip()


class StepFunction:
    """`reward_model.function`, with its results checked."""

    def __init__(self, reference: str) -> None:
        self._function = load_hook("reward_model.function", reference)

    def __call__(self, question: str, steps: Sequence[str], ground_truth: Any, extra_info: Any) -> list[float]:
        if is_blank(steps):
            return [-1.0] * len(steps)
        given = {"question": question, "steps": list(steps), "ground_truth": ground_truth, "extra_info": extra_info}
        result = self._function(given)
        try:
            scores = [float(score) for score in result]
        except (TypeError, ValueError):
            scores = [math.nan]
        if len(scores) != len(steps) or not all(-1 <= score <= 1 for score in scores):
            raise UserError(
                f"{self._function.label} must return a finite score in [-1, 1] for each of the {len(steps)} steps, "
                f"and gave {result!r:.200}"
            )
        return scores


class StepFunctionWorker:
    """`reward_model.function`, in place of a PRM. The ranks share the responses out."""

    learner = None

    def __init__(
        self, reference: str, temperature: float | None, tokenizer: Tokenizer, beat: Callable[[], None]
    ) -> None:
        self._function = StepFunction(reference)
        self._temperature, self._tokenizer, self._beat = temperature, tokenizer, beat

    def process_rewards(self, batch: Batch, lr: float) -> ProcessRewards:
        def score(row: int) -> tuple[Steps, list[float]]:
            self._beat()
            steps, prompt = transcript_steps(batch.transcript(row), self._tokenizer), batch.prompts[row // batch.n]
            return steps, self._function(prompt.question, steps.texts, prompt.ground_truth, prompt.extra_info)

        steps, values = zip(*share_out(score, len(batch.lengths)), strict=True)
        scores = pad_sequence([torch.tensor(row) for row in values], batch_first=True)
        mask = row_mask(torch.tensor([len(row) for row in values]))
        weights = step_weights(scores, mask, self._temperature)
        return on_tokens(batch, StepRewards(list(steps), 0, mask, scores, weights, scores * weights))


def step_weights(scores: Tensor, mask: Tensor, temperature: float | None) -> Tensor:
    return mask.float() if temperature is None else min_form_weights(scores, mask, temperature)
