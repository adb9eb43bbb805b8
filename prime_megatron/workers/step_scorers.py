"""Either kind of reward model, as a scorer of solutions that come in steps."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import torch

from prime_megatron.backend.packing import Sequences
from prime_megatron.config.reward_model import RewardModelConfig
from prime_megatron.data.steps import strip_separator
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.workers.language import LanguageWorker, Scoring
from prime_megatron.workers.process_reward import ProcessRewardModelWorker


class PrmScorer:
    """A step's score is P(correct) - P(wrong)."""

    def __init__(self, folder: Path, scoring: Scoring, settings: RewardModelConfig) -> None:
        tokens = scoring.budget.max_tokens
        worker = ProcessRewardModelWorker(folder, scoring.runtime, scoring.offloader, settings, None, tokens, None)
        self.tokenizer, self.read_steps = worker.tokenizer, worker.read_steps

    @staticmethod
    def chance(score: float) -> float:
        return min(max((1 + score) / 2, 0.0), 1.0)


class ImplicitScorer:
    """A step's score is β times its tokens' log-ratio: what PRIME gives it, before normalising."""

    def __init__(self, folder: Path, reference: Path, scoring: Scoring, settings: RewardModelConfig) -> None:
        self.tokenizer, self._beta = Tokenizer(folder), settings.beta_train
        self._workers = LanguageWorker("reward_model", folder, scoring), LanguageWorker("reference", reference, scoring)
        self._max_length = min(each.model.architecture.usable_length(settings.max_length) for each in self._workers)

    @staticmethod
    def chance(score: float) -> float:
        return (1 + math.tanh(score / 2)) / 2  # the sigmoid, without overflow

    def read_steps(self, prompts: Sequence[list[int]], solutions: Sequence[Sequence[str]]) -> list[list[float]]:
        rows = [self._encode(prompt, steps) for prompt, steps in zip(prompts, solutions, strict=True)]
        fed = [(prompt, torch.tensor(ids)) for prompt, (ids, _) in zip(prompts, rows, strict=True) if ids]
        if not fed:
            return [[] for _ in rows]
        sequences = Sequences([prompt for prompt, _ in fed], list(range(len(fed))), [ids[:-1] for _, ids in fed])
        own, reference = (each.log_probs_of(sequences, torch.cat([ids for _, ids in fed])) for each in self._workers)
        ratios = (own - reference).split([len(ids) for ids, _ in rows])
        return [
            [self._beta * step.sum().item() for step in q.split(counts)] if ids else []
            for q, (ids, counts) in zip(ratios, rows, strict=True)
        ]

    def _encode(self, prompt: list[int], steps: Sequence[str]) -> tuple[list[int], list[int]]:
        """The tokens of the steps that fit, and each step's count. As one text, which is how a policy writes it."""
        texts = [strip_separator(step) + "\n\n" * (index < len(steps) - 1) for index, step in enumerate(steps)]
        ids, starts = self.tokenizer.encode_with_starts("".join(texts))
        ends = [bisect_right(starts, end - 1) for end in accumulate(map(len, texts))]
        ends = [end for end in ends if len(prompt) + end <= self._max_length]
        return ids[: ends[-1] if ends else 0], [end - start for start, end in zip([0, *ends], ends, strict=False)]
