"""A judge as a source of credit: a model behind an OpenAI-compatible endpoint names each response's wrong steps."""

import importlib.util
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from prime_megatron.credit.judge_client import FORMAT, JudgeCall, JudgeClient, JudgeOptions, RateLimit, Verdict
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import CreditSource
from prime_megatron.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.credit.preview import GroupPreview

_PLACEHOLDER = re.compile(r"\{(question|steps|ground_truth)\}")
_TICK_SECONDS = 1.0


class Judge(CreditSource):
    """Penalises the tokens of the steps that a judge calls wrong. Rank 0 makes every call."""

    OPTIONS = tuple(JudgeOptions.model_fields)

    def __init__(self, **options: Any) -> None:
        self.settings = checked_options(JudgeOptions, options, self.OPTIONS)
        self._rate_limit = RateLimit(self.settings.requests_per_minute)
        self._client: JudgeClient | None = None
        self._previewed: dict[JudgeCall, deque[Future[Verdict]]] = defaultdict(deque)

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
        if not self.settings.read_key():
            yield f"it needs its key in the environment variable {self.settings.key_variable}, which is not set"

    def preview(self, group: "GroupPreview") -> None:
        """Start the group's calls, so that the judge works while the other groups are being generated."""
        for call in self._calls(group):
            self._previewed[call].append(self._start(call))

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        """Return minus the share of votes against each token's step, less its mean over the group's judged tokens."""
        import torch

        votes, rows = self.settings.votes, range(len(batch.steps))
        verdicts = self._verdicts_on_every_rank(self._calls(batch), batch.beat)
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

    def _calls(self, batch: "CreditBatch | GroupPreview") -> list[JudgeCall]:
        calls = [JudgeCall(self._message(batch, row), len(steps.ends)) for row, steps in enumerate(batch.steps)]
        return [call for call in calls for _ in range(self.settings.votes)]

    def _message(self, batch: "CreditBatch | GroupPreview", row: int) -> str:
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

    def _start(self, call: JudgeCall) -> Future[Verdict]:
        self._client = self._client or JudgeClient(self.settings, self._rate_limit)
        return self._client.start(call)

    def _take_or_start(self, call: JudgeCall) -> Future[Verdict]:
        """Return the call that a preview has started for this message, or else a new one."""
        if call not in self._previewed:
            return self._start(call)
        future = self._previewed[call].popleft()
        if not self._previewed[call]:
            del self._previewed[call]
        return future

    def _verdicts_on_every_rank(self, calls: Sequence[JudgeCall], beat: Callable[[], None]) -> list[Verdict]:
        """Wait for rank 0's calls. The ranks meet every second, so that none takes the wait for a hang."""
        import torch.distributed as dist

        from prime_megatron.distributed.world import gather

        futures = list(map(self._take_or_start, calls)) if dist.get_rank() == 0 else []
        while not gather(not wait(futures, _TICK_SECONDS).not_done)[0]:
            beat()
        verdicts = [future.result() for future in futures]
        if client := self._client:
            verdicts = client.first_failures if client.has_given_up else verdicts
            client.begin_step()
            if not self._previewed:  # otherwise it is working on groups that a later step trains on
                client.close()
                self._client = None
        verdicts = gather(verdicts)[0]
        failures = Counter(verdict.failure for verdict in verdicts if verdict.failure)
        if 2 * failures.total() > len(verdicts):
            raise RunError(
                f"The judge {self.settings.model} at {self.settings.base_url} gave no verdict in {failures.total()} of "
                f"{len(verdicts)} calls. The commonest cause: {failures.most_common(1)[0][0]}"
            )
        return verdicts
