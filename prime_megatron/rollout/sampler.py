"""Generates and grades groups, in draw order, until a step can end.

It goes in ticks: generate for a while, exchange outcomes, then every rank makes the same decision to submit, abort or
stop. The ranks of one engine would deadlock if they acted on a grade at different moments.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import StopRequested
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import Engine, Request, Response, Sampling
from prime_megatron.rollout.groups import VERDICTS, Draw, Outcome, Verdict
from prime_megatron.rollout.tokens import share_tokens
from prime_megatron.rollout.window import Quota, Window

IDLE_TICK_SECONDS = 0.05
STOP_POLL_SECONDS = 0.25

Judge = Callable[[Outcome], Verdict]


@dataclass(frozen=True)
class SamplingJob:
    """What to sample."""

    prompts: Iterator[tuple[int, Prompt]]
    """With their positions in the stream. There are enough for the quota."""
    quota: Quota
    n: int
    sampling: Sampling
    seed: str
    """With the position and the sample's number, this is a response's seed."""
    version: int = 0
    """Of the engine's weights."""
    carried: Sequence[Draw] = ()
    judge: Judge = lambda _: "passed"
    """Called on one rank for each group, so the ranks agree even on a filter that draws random numbers."""
    keeps_tokens_of: Collection[Verdict] = VERDICTS
    look_ahead: Callable[[int], int] = lambda _: 0
    """From the number of groups known to be needed, to how many more may be under way."""
    has_time: Callable[[], bool] | None = None
    """Whether to go on with the window's groups although the step could end."""
    progress: Callable[[int], None] = lambda _: None
    """Is told the number of graded groups."""


def window_of(draws: Sequence[Draw], quota: Quota, version: int) -> Window:
    window = Window(quota)
    for draw in draws:
        number = window.add(quota.slack - draw.age(version))
        if draw.verdict:
            window.settle(number, draw.verdict == "passed")
    return window


class Sampler:
    def __init__(
        self,
        engine: Engine,
        grader: Grader,
        tokenizer: Tokenizer,
        heartbeat: Heartbeat,
        stop_requested: Callable[[], bool],
    ) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.groups_started = 0
        """Over the sampler's life, look-ahead included."""
        self._grader, self._heartbeat, self._stop_requested = grader, heartbeat, stop_requested
        # Groups go by their numbers in the window. All ranks know which replica has an ungraded one.
        self._replica_of: dict[int, int] = {}
        self._loads: Counter[int] = Counter()
        # This rank's own.
        self._generating: dict[int, Prompt] = {}
        self._grading: dict[int, list[Future[Grade]]] = {}
        self._responses: dict[int, list[Response]] = {}

    def sample(self, job: SamplingJob) -> list[Draw]:
        """The window's draws, the same on every rank. Those that were started beyond it go back into the stream."""
        draws, window = list(job.carried), window_of(job.carried, job.quota, job.version)
        self._replica_of, self._loads, self._responses, graded = {}, Counter(), {}, 0
        for number, draw in enumerate(draws):
            if not draw.verdict:
                self._start(number, draw, job)
        while not window.ready or (window.has_work and job.has_time and all(gather(job.has_time()))):
            self._drop(range(window.most_needed, len(draws)))
            while len(draws) < min(window.needed + job.look_ahead(window.needed), window.most_needed):
                draws.append(Draw(*next(job.prompts)))
                self._start(window.add(job.quota.slack), draws[-1], job)
                self.groups_started += 1
            outcomes = self._exchange(self._tick(), job.judge)
            if outcomes is None:
                self._drop(range(len(draws)))
                raise StopRequested
            for number, (outcome, verdict) in outcomes.items():
                draws[number] = replace(draws[number], outcome=outcome, verdict=verdict)
                window.settle(number, verdict == "passed")
                self._loads[self._replica_of.pop(number)] -= 1
            job.progress(graded := graded + len(outcomes))
        self._drop(range(window.needed, len(draws)))
        return self._with_tokens(draws[: window.needed], job)

    def _start(self, number: int, draw: Draw, job: SamplingJob) -> None:
        """On the replica with the fewest ungraded groups."""
        replica = self._replica_of[number] = min(range(self.engine.replicas), key=self._loads.__getitem__)
        self._loads[replica] += 1
        if replica != self.engine.replica:
            return
        begun = draw.tokens.responses() if draw.tokens else []
        if begun and all(response.finished for response in begun):
            self._grade(number, draw.prompt, begun)
            return
        seeds = [response_seed(job.seed, draw.position, sample) for sample in range(job.n)]
        may_pause = job.quota.slack > 0
        self.engine.submit(Request(number, draw.prompt.token_ids, seeds, job.sampling, begun, may_pause, draw.prompt))
        self._generating[number] = draw.prompt

    def _grade(self, number: int, prompt: Prompt, responses: list[Response]) -> None:
        if self.engine.leads:
            self._responses[number] = responses
            self._grading[number] = [self._submit_grading(prompt, response) for response in responses]

    def _submit_grading(self, prompt: Prompt, response: Response) -> Future[Grade]:
        """Of the last turn alone: what a program has printed earns nothing."""
        if failure := response.turns.failure:
            return self._grader.failed(failure[0], f"rollout.environment failed:\n{failure[1]}")
        last_turn = response.token_ids[response.transcript.last_turn_start :]
        return self._grader.submit(prompt, self.tokenizer.decode(last_turn), response.truncated)

    def _tick(self) -> list[int]:
        """Generate for a while. Returns the groups whose grades are to be reported now."""
        self._heartbeat.beat()
        earlier = list(self._grading)
        for number, responses in (self.engine.advance() if self._generating else {}).items():
            self._grade(number, self._generating.pop(number), responses)
        if self.engine.reproducible:
            # What is in the engine's batch sways its rounding, so it must not depend on how long a grading took.
            # A group is graded during the next tick, and reported at the end of that one.
            due = earlier if self._generating else list(self._grading)
        else:
            if not self._generating:
                wait([future for futures in self._grading.values() for future in futures], IDLE_TICK_SECONDS)
            due = [number for number, futures in self._grading.items() if all(f.done() for f in futures)]
        return due

    def _exchange(self, due: list[int], judge: Judge) -> dict[int, tuple[Outcome, Verdict]] | None:
        """Every rank's outcomes, once all have theirs. None if a rank is asked to stop, even during that wait."""
        pending, own = {future for number in due for future in self._grading[number]}, None
        while True:
            done, pending = wait(pending, STOP_POLL_SECONDS)
            if own is None and not pending:
                own = {number: (outcome := self._outcome(number), judge(outcome)) for number in due}
            shares, stops, beats = zip(*gather((own, self._stop_requested(), bool(done))), strict=True)
            if any(beats):
                self._heartbeat.beat()
            if any(stops):
                return None
            if None not in shares:
                return {number: outcome for share in shares for number, outcome in share.items()}

    def _outcome(self, number: int) -> Outcome:
        grades, responses = [future.result() for future in self._grading.pop(number)], self._responses[number]
        return Outcome.of(responses, grades)

    def _drop(self, numbers: range) -> None:
        """Stop what is left of the work on these groups."""
        if unfinished := [number for number in numbers if self._generating.pop(number, None)]:
            self.engine.abort(unfinished)
        for number in numbers:
            for future in self._grading.pop(number, ()):
                future.cancel()

    def _with_tokens(self, draws: list[Draw], job: SamplingJob) -> list[Draw]:
        """Ends the work on them. A group that is finished but not graded is graded when it is next carried in."""
        paused = self.engine.pause() if self._generating else {}
        self._generating = {}
        self._drop(range(len(draws)))
        held, self._responses = self._responses | (paused if self.engine.leads else {}), {}
        wanted = [number for number, draw in enumerate(draws) if draw.verdict in (None, *job.keeps_tokens_of)]
        own = {number: held[number] for number in wanted if any(each.token_ids for each in held.get(number, ()))}
        shared = share_tokens(own, job.version)
        for number, draw in enumerate(draws):
            if tokens := shared.get(number):
                earlier = draw.tokens.lengths_after if draw.tokens else {}
                draws[number] = replace(draw, tokens=replace(tokens, lengths_after=earlier | tokens.lengths_after))
            elif draw.verdict not in (None, *job.keeps_tokens_of):
                draws[number] = replace(draw, tokens=None)
        return draws


def response_seed(seed: str, position: int, sample: int) -> int:
    """Addressed, not drawn from a generator, so that neither layout nor scheduling nor a resume can change it."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{position}/{sample}".encode(), digest_size=8).digest()) >> 1
