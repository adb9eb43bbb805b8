"""The calls to a judge: its options, the limits on time and rate, and reading its verdicts."""

import asyncio
import os
import re
import time
from concurrent.futures import Future
from threading import Thread
from typing import TYPE_CHECKING, Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FREE
from prime_megatron.support.text import printable

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

DEFAULT_PROMPT = "Check each step of this solution.\n\nProblem:\n{question}\n\nSolution:\n{steps}"
FORMAT = (
    'End with one line that gives the numbers of the wrong steps, as in "Wrong steps: 2, 5", or "Wrong steps: none".'
)
FAILURES_AT_START = 32
"""If this many of a step's calls fail before any succeeds, the others are not made."""
FIRST_RETRY_SECONDS = 0.5
"""The pause before a retry, unless the server asks for another. It doubles with each further one."""

_VERDICT = re.compile(r"wrong steps?[*_ ]*:(.*)", re.IGNORECASE)
_NUMBERS = re.compile(r"(?:(?:steps? )?\d{1,6}(?:, and |, ?| and | |$))+", re.ASCII)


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

    @property
    def key_variable(self) -> str | None:
        """The variable that holds the key. OpenAI's own goes to no other server unless the user names it."""
        is_openai = urlsplit(self.base_url).hostname == "api.openai.com"
        return self.api_key_env or ("OPENAI_API_KEY" if is_openai else None)

    def read_key(self) -> str:
        """Return the key, empty if it is missing. The client wants one even for a server that checks none."""
        return os.environ.get(self.key_variable, "").strip() if self.key_variable else "no-key"


class JudgeCall(NamedTuple):
    """What the judge is asked about one response."""

    message: str
    steps: int
    """The number of steps in the message."""


class Verdict(NamedTuple):
    """One reading of one response."""

    wrong_steps: frozenset[int] = frozenset()
    """Their indices, from 0."""
    failure: str = ""
    """Why there is no verdict, if there is none."""
    is_unreadable: bool = False
    """Whether the failure lies in what the judge wrote, and not in the call."""


class RateLimit:
    """Spaces the starts of calls evenly."""

    def __init__(self, per_minute: float | None) -> None:
        self._per_minute, self._next_start = per_minute, 0.0

    async def wait(self) -> None:
        if self._per_minute:
            start = max(time.monotonic(), self._next_start)
            self._next_start = start + 60 / self._per_minute
            await asyncio.sleep(start - time.monotonic())


class JudgeClient:
    """Makes calls in a thread of its own, in the order in which they were started, until it is closed."""

    def __init__(self, settings: JudgeOptions, rate_limit: RateLimit) -> None:
        from openai import AsyncOpenAI

        self._settings, self._rate_limit, self._key = settings, rate_limit, settings.read_key()
        # The library's own retries draw from `random`, which must stay alike on all ranks while a user's source runs.
        self._client = AsyncOpenAI(base_url=settings.base_url, api_key=self._key, max_retries=0, timeout=None)
        self._slots = asyncio.Semaphore(settings.concurrency)
        self.has_given_up = False
        self.begin_step()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="judge", daemon=True)
        self._thread.start()

    def begin_step(self) -> None:
        """Count the failures before the first success anew."""
        self.first_failures: list[Verdict] = []
        self._has_succeeded = False

    def start(self, call: JudgeCall) -> Future[Verdict]:
        return asyncio.run_coroutine_threadsafe(self._ask_in_turn(call), self._loop)

    def close(self) -> None:
        """Close the connections, and end the thread. No call may be under way."""
        asyncio.run_coroutine_threadsafe(self._client.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _ask_in_turn(self, call: JudgeCall) -> Verdict:
        async with self._slots:
            if self.has_given_up:
                return Verdict(failure="the call was not made")
            await self._rate_limit.wait()
            verdict = await self._ask(call)
            # A server may quote the key in an error.
            verdict = verdict._replace(failure=printable(verdict.failure.replace(self._key, "[key]")[:400]))
            self._has_succeeded |= not verdict.failure
            if not self._has_succeeded:
                self.first_failures.append(verdict)
                self.has_given_up = len(self.first_failures) >= FAILURES_AT_START
            return verdict

    async def _request(self, message: str) -> "ChatCompletion":
        """Send the message, and again after a lost connection, a refusal for too many requests or a server's error."""
        from openai import APIConnectionError, InternalServerError, RateLimitError

        settings, retries = self._settings, 0
        while True:
            try:
                return await self._client.chat.completions.create(
                    model=settings.model, messages=[{"role": "user", "content": message}], extra_body=settings.request
                )
            except (APIConnectionError, InternalServerError, RateLimitError) as error:
                if retries == settings.retries:
                    raise
                asked = "" if isinstance(error, APIConnectionError) else error.response.headers.get("retry-after", "")
                await asyncio.sleep(int(asked) if asked.isdecimal() else FIRST_RETRY_SECONDS * 2**retries)
                retries += 1

    async def _ask(self, call: JudgeCall) -> Verdict:
        from openai import APIStatusError, OpenAIError

        settings = self._settings
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                completion = await self._request(call.message)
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
        if (wrong_steps := read_verdict(str(text), call.steps)) is None:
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
