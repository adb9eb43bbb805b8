"""A judge as a source of credit: a model behind an OpenAI-compatible endpoint names each response's wrong steps."""

import asyncio
import importlib.util
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import CreditSource
from prime_megatron.errors import RunError
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FREE
from prime_megatron.support.text import printable

if TYPE_CHECKING:
    from openai import AsyncOpenAI
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch

DEFAULT_PROMPT = "Check each step of this solution.\n\nProblem:\n{question}\n\nSolution:\n{steps}"
FORMAT = (
    'End with one line that gives the numbers of the wrong steps, as in "Wrong steps: 2, 5", or "Wrong steps: none".'
)
FAILURES_AT_START = 32
"""If this many of a step's calls fail before any succeeds, the others are not made."""

_PLACEHOLDER = re.compile(r"\{(question|steps|ground_truth)\}")
_VERDICT = re.compile(r"wrong steps?[*_ ]*:(.*)", re.IGNORECASE)
_NUMBERS = re.compile(r"(?:(?:steps? )?\d{1,6}(?:, and |, ?| and | |$))+", re.ASCII)
_TICK_SECONDS = 1.0


class JudgeOptions(Section):
    """The options of the source `judge`, which docs/credit.md describes."""

    base_url: Annotated[str, FREE]
    model: str
    prompt: str = DEFAULT_PROMPT
    api_key_env: Annotated[str | None, FREE] = None
    votes: PositiveInt = 1
    request: dict[str, JsonValue] = Field(default={})
    concurrency: Annotated[PositiveInt, FREE] = 32
    requests_per_minute: Annotated[PositiveFloat | None, FREE] = None
    timeout_seconds: Annotated[PositiveFloat, FREE] = 120.0
    retries: Annotated[NonNegativeInt, FREE] = 2


class Verdict(NamedTuple):
    """One reading of one response."""

    wrong_steps: frozenset[int] = frozenset()
    """Their indices, from 0."""
    failure: str = ""
    """Why there is no verdict, if there is none."""
    is_unreadable: bool = False
    """Whether the failure lies in what the judge wrote, and not in the call."""


class Judge(CreditSource):
    """Penalises the tokens of the steps that a judge calls wrong. Rank 0 makes every call."""

    OPTIONS = tuple(JudgeOptions.model_fields)

    def __init__(self, **options: Any) -> None:
        self.settings = checked_options(JudgeOptions, options, self.OPTIONS)
        self._next_start = 0.0

    def conflicts(self) -> Iterable[str]:
        settings, url = self.settings, urlsplit(self.settings.base_url)
        if url.scheme not in ("http", "https") or not url.hostname:
            yield "base_url must be like http://HOST:8000/v1"
        if url.username or url.password or url.query:
            yield "base_url is saved with the run, so it may hold no password or query. Name a variable in api_key_env"
        if settings.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", settings.api_key_env):
            yield "api_key_env is the name of an environment variable, such as JUDGE_API_KEY, and not the key itself"
        if "{steps}" not in settings.prompt:
            yield "the prompt needs {steps}, and may have {question} and {ground_truth}"
        if taken := settings.request.keys() & {"model", "messages", "stream", "n"}:
            yield f"`request` cannot set {min(taken)}"

    def missing(self) -> Iterable[str]:
        if importlib.util.find_spec("openai") is None:
            yield "it needs an extra: `pip install -e '.[judge]'` in a clone"
        if not self._key():
            yield f"it needs its key in the environment variable {self._key_variable}, which is not set"

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        """Return minus the share of votes against each token's step, less its mean over the group's judged tokens."""
        import torch

        votes, rows = self.settings.votes, range(len(batch.steps))
        calls = [(self._message(batch, row), len(batch.steps[row].ends)) for row in rows for _ in range(votes)]
        verdicts = self._verdicts_on_every_rank(calls, batch.beat)
        penalties, is_judged = torch.zeros(batch.mask.shape), torch.zeros_like(batch.mask)
        for row in rows:
            read = [verdict for verdict in verdicts[row * votes : (row + 1) * votes] if not verdict.failure]
            is_judged[row] = batch.mask[row] & bool(read)
            starts = [0, *(end + 1 for end in batch.steps[row].ends)]
            for step, count in Counter(step for verdict in read for step in verdict.wrong_steps).items():
                penalties[row, starts[step] : starts[step + 1]] = count / len(read)
        # Without the mean, a response that has no verdict would rank with those that have no wrong step.
        sums, counts = (each.reshape(-1, batch.n * each.shape[1]).sum(1) for each in (penalties, is_judged))
        means = (sums / counts.clamp(min=1)).repeat_interleave(batch.n)
        unreadable = sum(verdict.is_unreadable for verdict in verdicts)
        self.log(
            calls=len(verdicts),
            failed_calls=sum(bool(verdict.failure) for verdict in verdicts) - unreadable,
            unreadable=unreadable,
            wrong_tokens=sums.sum() / counts.sum().clamp(min=1),
        )
        return (means[:, None] - penalties) * is_judged

    def _message(self, batch: "CreditBatch", row: int) -> str:
        steps, lines = batch.steps[row], []
        for index, text in enumerate(steps.texts):
            if index in steps.replies:
                lines.append(f"The environment replied: {steps.replies[index]}")
            lines.append(f"Step {index + 1}: {text}")
        values = {
            "question": batch.questions[row],
            "steps": "\n\n".join(lines),
            "ground_truth": batch.ground_truths[row],
        }
        return f"{_PLACEHOLDER.sub(lambda name: str(values[name[1]]), self.settings.prompt)}\n\n{FORMAT}"

    def _verdicts_on_every_rank(self, calls: Sequence[tuple[str, int]], beat: Callable[[], None]) -> list[Verdict]:
        """Make the calls on rank 0. The ranks meet every second, so that none takes the wait for a hang."""
        import torch.distributed as dist

        from prime_megatron.distributed.world import gather

        with asyncio.Runner() as runner:
            own_calls = calls if dist.get_rank() == 0 else []
            task = runner.get_loop().create_task(self._ask_all(own_calls))
            while not gather(bool(runner.run(asyncio.wait([task], timeout=_TICK_SECONDS))[0]))[0]:
                beat()
            verdicts = gather(task.result())[0]
        failures = Counter(verdict.failure for verdict in verdicts if verdict.failure)
        if 2 * failures.total() > len(verdicts):
            raise RunError(
                f"The judge {self.settings.model} at {self.settings.base_url} gave no verdict in {failures.total()} of "
                f"{len(verdicts)} calls. The commonest cause: {failures.most_common(1)[0][0]}"
            )
        return verdicts

    @property
    def _key_variable(self) -> str | None:
        """The variable that holds the key. OpenAI's own goes to no other server unless the user names it."""
        is_openai = urlsplit(self.settings.base_url).hostname == "api.openai.com"
        return self.settings.api_key_env or ("OPENAI_API_KEY" if is_openai else None)

    def _key(self) -> str:
        """Return the key, empty if it is missing. The client wants one even for a server that checks none."""
        return os.environ.get(self._key_variable, "").strip() if self._key_variable else "no-key"

    async def _ask_all(self, calls: Sequence[tuple[str, int]]) -> list[Verdict]:
        """Return a verdict for each call, or only the failures if the first calls all fail."""
        if not calls:
            return []
        from openai import AsyncOpenAI

        settings, key, verdicts = self.settings, self._key(), dict[int, Verdict]()
        waiting, has_given_up = iter(enumerate(calls)), asyncio.Event()

        async def work(client: "AsyncOpenAI") -> None:
            for index, (message, steps) in waiting:
                await self._wait_for_rate_limit()
                verdict = await self._ask(client, message, steps)
                # A server may quote the key in an error.
                verdicts[index] = verdict._replace(failure=printable(verdict.failure.replace(key, "[key]")[:400]))
                if len(verdicts) >= FAILURES_AT_START and all(each.failure for each in verdicts.values()):
                    has_given_up.set()
                if has_given_up.is_set():
                    return

        async with AsyncOpenAI(
            base_url=settings.base_url, api_key=key, max_retries=settings.retries, timeout=None
        ) as client:
            await asyncio.gather(*(work(client) for _ in range(settings.concurrency)))
        in_order = [verdicts[index] for index in sorted(verdicts)]
        return in_order if len(in_order) == len(calls) else [verdict for verdict in in_order if verdict.failure]

    async def _wait_for_rate_limit(self) -> None:
        if self.settings.requests_per_minute:
            start = max(time.monotonic(), self._next_start)
            self._next_start = start + 60 / self.settings.requests_per_minute
            await asyncio.sleep(start - time.monotonic())

    async def _ask(self, client: "AsyncOpenAI", message: str, steps: int) -> Verdict:
        from openai import APIStatusError, OpenAIError

        settings = self.settings
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                completion = await client.chat.completions.create(
                    model=settings.model, messages=[{"role": "user", "content": message}], extra_body=settings.request
                )
            choice = completion.choices[0]
            text, is_cut = choice.message.content or "", choice.finish_reason == "length"
        except TimeoutError:
            return Verdict(failure=f"a call took longer than timeout_seconds ({settings.timeout_seconds:g} s)")
        except APIStatusError as error:
            return Verdict(failure=f"the server answered {error.status_code}: {error.body}")
        except OpenAIError as error:
            return Verdict(failure=f"{type(error).__name__}: {error.__cause__ or error}")
        except (AttributeError, LookupError, TypeError, ValueError):  # the client does not check what it receives
            return Verdict(failure="the server's response is no chat completion; does base_url end with /v1?")
        if is_cut:
            return Verdict(failure="the judge ran out of tokens; raise its limit in `request`", is_unreadable=True)
        if (wrong_steps := read_verdict(str(text), steps)) is None:
            return Verdict(failure='the judge did not end with "Wrong steps:" and steps that exist', is_unreadable=True)
        return Verdict(wrong_steps)


def read_verdict(text: str, steps: int) -> frozenset[int] | None:
    """Return the indices of the steps that the judge's last verdict names, or None if it cannot be read."""
    from prime_megatron.data.chat.thinking import answer_text

    verdicts = _VERDICT.findall(answer_text(text, False))
    listed = verdicts[-1].strip(" \r*_`\"'.[]").lower() if verdicts else ""
    if listed == "none":
        return frozenset()
    numbers = list(map(int, re.findall(r"\d+", listed))) if _NUMBERS.fullmatch(listed) else []
    if not numbers or not all(1 <= number <= steps for number in numbers):
        return None
    return frozenset(number - 1 for number in numbers)
