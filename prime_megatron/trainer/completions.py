"""Serves `self.policy.complete` to a step's sources of credit, and counts what that costs."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from prime_megatron.backend.learner import Learner
from prime_megatron.data.batch import Batch
from prime_megatron.rollout.generation import Generation, Weights
from prime_megatron.rollout.prefixes import Prefix


class Completer:
    """Completes responses with the policy's current weights. Every rank makes the same calls."""

    def __init__(self, generation: Generation, weights: Weights, learners: Sequence[Learner]) -> None:
        self._generation, self._weights, self._learners = generation, weights, learners
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        self._step, self._completions, self._tokens = step, 0, 0
        self._calls: Counter[str | None] = Counter()
        self._updates_before_step = self._updates()

    def complete(self, source: str | None, batch: Batch, rows: list[int], lengths: list[int], n: int) -> Tensor:
        """Return the `acc`, [len(rows), n], of completions whose seeds depend on the step, the source and its call."""
        transcript = cache(batch.transcript)
        prefixes = [
            Prefix(batch.prompts[row // batch.n], transcript(row), length, address)
            for address, (row, length) in enumerate(zip(rows, lengths, strict=True))
        ]
        self._calls[source] += 1
        self._generation.sync_weights(self._weights)
        # Until a model has changed, the step can be abandoned, and the run can still save the one before.
        may_stop = self._updates() == self._updates_before_step
        done = self._generation.complete(prefixes, n, f"{self._step}/{source}/{self._calls[source]}", may_stop)
        self._completions += done.acc.numel()
        self._tokens += done.tokens
        return done.acc

    def metrics(self) -> dict[str, float]:
        """Return the step's numbers of completions and of their tokens, if it had any."""
        if not self._completions:
            return {}
        return {"rollout/completions": self._completions, "rollout/completion_tokens": self._tokens}

    def _updates(self) -> list[tuple[int, int]]:
        return [(learner.updates, learner.skipped_in_a_row) for learner in self._learners]
