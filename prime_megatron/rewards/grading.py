"""Grading for a run: in the background, while generation goes on."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Self

from prime_megatron.data.chat.thinking import opens_thinking
from prime_megatron.rewards.pool import Pool, available_cores
from prime_megatron.rewards.task import Grade, Status, Task
from prime_megatron.settings.reward import RewardConfig

if TYPE_CHECKING:
    from prime_megatron.data.prompt import Prompt


class Grader:
    """One rank's grading processes. Raises `UserError` for a bad `reward.function`, or code tasks with no sandbox."""

    def __init__(
        self, config: RewardConfig, *, needs_code: bool, ranks_on_node: int = 1, environment_grades: bool = False
    ) -> None:
        """With `environment_grades`, no process is started: only the environment's failures come here."""
        settings, self._wrong_score = config.model_dump(), config.wrong_score
        self._environment_grades = environment_grades
        if environment_grades:
            self._pool = Pool(settings, 1)
            return
        if config.function:
            self._verifier = config.function
            if needs_code:
                self._verifier += " (code that it runs by its own means is not isolated)"
        elif needs_code:
            from prime_megatron.rewards.sandbox import choose_tier, describe_tier

            tier = settings["sandbox"] = choose_tier(config.sandbox)
            self._verifier = f"the built-in verifiers; sandbox: {tier} ({describe_tier(tier)})"
        else:
            self._verifier = "the built-in math verifier"
        self._pool = Pool(settings, config.workers or max(1, available_cores() // ranks_on_node))
        starts = self._pool.warm()
        if config.function:
            try:
                starts[0].result()
            except BaseException:
                self.close()
                raise

    def describe(self) -> str:
        if self._environment_grades:
            return "by the environment's grade()"
        size = self._pool.size
        return f"{size} grading process{'es' if size > 1 else ''} a rank, running {self._verifier}"

    def submit(
        self, prompt: "Prompt", response: str, truncated: bool, thinking_opened: bool | None = None
    ) -> Future[Grade]:
        """A failure or a time-out comes back as the grade's `status`. Queued work can be cancelled.

        `thinking_opened` says whether the response starts inside thinking. By default the prompt decides.
        """
        if thinking_opened is None:
            thinking_opened = opens_thinking(prompt.text)
        row = prompt.ground_truth, prompt.extra_info, prompt.ability
        return self._pool.submit(Task(prompt.data_source, response, *row, truncated, thinking_opened))

    def failed(self, status: Status, error: str) -> Future[Grade]:
        """Return the grade of a response that never gets to a grading, because its environment failed."""
        future: Future[Grade] = Future()
        future.set_result(Grade.of(0.0, self._wrong_score, status, error=error))
        return future

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
