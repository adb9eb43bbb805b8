"""The user's function that scores each step of a solution, in place of a PRM."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from prime_megatron.errors import UserError
from prime_megatron.settings.hooks import load_hook


def is_blank(steps: Sequence[str]) -> bool:
    """Return whether a response has no text. Such a one scores -1, whatever a PRM or a function would make of it."""
    return not "".join(steps).strip()


class StepCall(NamedTuple):
    """The arguments that the function is offered for one solution."""

    question: str
    steps: list[str]
    ground_truth: Any
    extra_info: Any


class StepFunction:
    """Calls `reward_model.function`, and checks that it gives each step a score in [-1, 1].

    Each rank makes up to `concurrency` calls at a time: in threads, or on one event loop if the function is async.
    """

    def __init__(self, reference: str, concurrency: int) -> None:
        self._function, self._concurrency = load_hook("reward_model.function", reference), concurrency
        # One loop serves the whole run, since an async client that the user's module keeps is bound to its first.
        self._runner = asyncio.Runner()

    def score_all(self, calls: Sequence[StepCall], beat: Callable[[], None]) -> list[list[float]]:
        """Return each solution's scores on every rank. The ranks share the calls out, and all raise any one's error."""
        import torch.distributed as dist

        from prime_megatron.distributed.world import gather

        ranks = dist.get_world_size()
        own: list[list[float]] | str
        try:
            own = self.score(calls[dist.get_rank() :: ranks], beat)
        except UserError as error:
            own = str(error)
        scores: list[list[float]] = [[] for _ in calls]
        for rank, share in enumerate(gather(own)):
            if isinstance(share, str):
                raise UserError(share)
            scores[rank::ranks] = share
        return scores

    def score(self, calls: Sequence[StepCall], beat: Callable[[], None]) -> list[list[float]]:
        """Return each solution's scores, computed in this process. `beat` is called after each."""
        if inspect.iscoroutinefunction(self._function.function):
            return self._runner.run(self._await_all(calls, beat))
        scores = []
        with ThreadPoolExecutor(self._concurrency, "step-function") as threads:
            # A single call at a time stays in the main thread, which a function that uses signals needs.
            for each in (threads.map if self._concurrency > 1 else map)(self._call, calls):
                scores.append(each)
                beat()
        return scores

    def _call(self, call: StepCall) -> list[float]:
        if is_blank(call.steps):
            return [-1.0] * len(call.steps)
        try:
            result = self._function(call._asdict() | {"steps": list(call.steps)})
        except UserError as error:
            if self._concurrency == 1:
                raise
            raise UserError(f"{error}\nIf it cannot run in threads, set its function_concurrency to 1.") from error
        return self._checked(result, len(call.steps))

    async def _await_all(self, calls: Sequence[StepCall], beat: Callable[[], None]) -> list[list[float]]:
        slots = asyncio.Semaphore(self._concurrency)

        async def score(call: StepCall) -> list[float]:
            if is_blank(call.steps):
                return [-1.0] * len(call.steps)
            async with slots:
                try:
                    result = await self._function(call._asdict() | {"steps": list(call.steps)})
                except Exception as error:  # the user's code can raise anything
                    raise UserError(f"{self._function.label} failed:\n{traceback.format_exc().rstrip()}") from error
            beat()
            return self._checked(result, len(call.steps))

        try:
            async with asyncio.TaskGroup() as group:  # the first failure cancels the other calls
                tasks = [group.create_task(score(call)) for call in calls]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def _checked(self, result: Any, steps: int) -> list[float]:
        try:
            scores = [float(score) for score in result]
        except (TypeError, ValueError):
            scores = [math.nan]
        if len(scores) != steps or not all(-1 <= score <= 1 for score in scores):
            raise UserError(
                f"{self._function.label} must return a finite score in [-1, 1] for each of the {steps} steps, "
                f"and gave {result!r:.200}"
            )
        return scores
