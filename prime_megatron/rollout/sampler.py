"""Generates and grades groups, in draw order, until a step can end.

It goes in ticks: generate for a while, exchange reports, then every rank makes the same decision to submit, abort or
stop. The ranks of one engine would deadlock if they acted on a grade at different moments. Reproducible engines wait
for each exchange, so that timing changes nothing. The others go on generating until every rank's report is in.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from prime_megatron.data.chat.turns import read_turns
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import StopRequested
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import CacheUse, Engine, Request, Response, Sampling
from prime_megatron.rollout.exchange import BackgroundGather
from prime_megatron.rollout.groups import VERDICTS, Draw, Outcome, Verdict
from prime_megatron.rollout.placement import ByLoad, ByRoom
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


class Report(NamedTuple):
    """What a rank tells the others in a tick."""

    outcomes: dict[int, tuple[Outcome, Verdict]] | None
    """None while it waits for grades that belong to this tick."""
    stop_requested: bool
    has_time: bool
    replica: int
    room: int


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
        self.cache_use = CacheUse()
        """Of all engines, during the last `sample`."""
        self._grader, self._heartbeat, self._stop_requested = grader, heartbeat, stop_requested
        self._exchange: BackgroundGather[Report] | None = None
        if not engine.reproducible and engine.replicas > 1:
            self._exchange = BackgroundGather(engine.replicas)
        # Groups go by their numbers in the window. These are the ones that no replica has been given yet.
        self._unplaced: deque[int] = deque()
        # This rank's own.
        self._generating: dict[int, Prompt] = {}
        self._grading: dict[int, list[Future[Grade]]] = {}
        self._responses: dict[int, list[Response]] = {}

    def sample(self, job: SamplingJob) -> list[Draw]:
        """The window's draws, the same on every rank. Those that were started beyond it go back into the stream."""
        draws, window = list(job.carried), window_of(job.carried, job.quota, job.version)
        placement = ByLoad(self.engine.replicas) if self.engine.reproducible else ByRoom()
        self._unplaced = deque(number for number, draw in enumerate(draws) if not draw.verdict)
        self._responses, graded = {}, 0
        self._place(placement, draws, job)
        has_time = job.has_time is not None and all(gather(job.has_time()))
        while not window.ready or (window.has_work and has_time):
            self._drop(range(window.most_needed, len(draws)))
            while len(draws) < min(window.needed + job.look_ahead(window.needed), window.most_needed):
                draws.append(Draw(*next(job.prompts)))
                self._unplaced.append(window.add(job.quota.slack))
                self.groups_started += 1
            self._place(placement, draws, job)
            reports = self._fixed_tick(job) if self.engine.reproducible else self._free_tick(job)
            if any(report.stop_requested for report in reports):
                self._drop(range(len(draws)))
                raise StopRequested
            outcomes = {number: each for report in reports for number, each in (report.outcomes or {}).items()}
            for number, (outcome, verdict) in outcomes.items():
                draws[number] = replace(draws[number], outcome=outcome, verdict=verdict)
                window.settle(number, verdict == "passed")
            placement.update(list(outcomes), {report.replica: report.room for report in reports})
            has_time = all(report.has_time for report in reports)
            job.progress(graded := graded + len(outcomes))
        self._drop(range(window.needed, len(draws)))
        draws = self._with_tokens(draws[: window.needed], job)
        use = self.engine.take_cache_use()
        self.cache_use = reduce(CacheUse.joined, gather(use if self.engine.leads else CacheUse()))
        return draws

    def _place(self, placement: ByLoad | ByRoom, draws: list[Draw], job: SamplingJob) -> None:
        """Hand out groups in draw order, for as long as a replica takes them."""
        while self._unplaced:
            draw = draws[number := self._unplaced[0]]
            replica = placement.place(number, draw.tokens.finished.count(False) if draw.tokens else job.n)
            if replica is None:
                return
            self._unplaced.popleft()
            if replica == self.engine.replica:
                self._start(number, draw, job)

    def _start(self, number: int, draw: Draw, job: SamplingJob) -> None:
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
        last_turn = read_turns(prompt.text, response.transcript, self.tokenizer)[-1]
        return self._grader.submit(prompt, last_turn.text, response.truncated, last_turn.in_thinking)

    def _advance(self) -> None:
        self._heartbeat.beat()
        for number, responses in (self.engine.advance() if self._generating else {}).items():
            self._grade(number, self._generating.pop(number), responses)

    def _fixed_tick(self, job: SamplingJob) -> list[Report]:
        """One advance, and then a wait for every rank's grades. A request to stop ends that wait."""
        # What is in the engine's batch sways its rounding, so it must not depend on how long a grading took.
        # A group is graded during the next tick, and reported at the end of that one.
        earlier = list(self._grading)
        self._advance()
        due = earlier if self._generating else list(self._grading)
        pending, own = {future for number in due for future in self._grading[number]}, None
        while True:
            done, pending = wait(pending, STOP_POLL_SECONDS)
            if own is None and not pending:
                own = self._judge(due, job.judge)
            reports, beats = zip(*gather((self._report(own, job), bool(done))), strict=True)
            if any(beats):
                self._heartbeat.beat()
            if any(each.stop_requested for each in reports) or all(each.outcomes is not None for each in reports):
                return list(reports)

    def _free_tick(self, job: SamplingJob) -> list[Report]:
        """Report the grades that are in, and generate until every other rank has reported too."""
        if self._exchange is None:  # there is no other engine to wait for
            self._advance()
            return gather(self._report_graded(job))
        self._heartbeat.beat()
        self._exchange.start(self._report_graded(job))
        while self._generating:
            self._advance()
            if self._exchange.is_done():
                break
        return self._exchange.result()

    def _report_graded(self, job: SamplingJob) -> Report:
        if not self._generating:
            wait([future for futures in self._grading.values() for future in futures], IDLE_TICK_SECONDS)
        due = [number for number, futures in self._grading.items() if all(future.done() for future in futures)]
        return self._report(self._judge(due, job.judge), job)

    def _report(self, outcomes: dict[int, tuple[Outcome, Verdict]] | None, job: SamplingJob) -> Report:
        has_time = job.has_time is not None and job.has_time()
        return Report(outcomes, self._stop_requested(), has_time, self.engine.replica, self.engine.room())

    def _judge(self, numbers: list[int], judge: Judge) -> dict[int, tuple[Outcome, Verdict]]:
        return {number: (outcome := self._outcome(number), judge(outcome)) for number in numbers}

    def _outcome(self, number: int) -> Outcome:
        grades, responses = [future.result() for future in self._grading.pop(number)], self._responses[number]
        return Outcome.of(responses, grades)

    def _drop(self, numbers: range) -> None:
        """Stop what is left of the work on these groups."""
        while self._unplaced and self._unplaced[-1] in numbers:  # `numbers` reaches to the last draw
            self._unplaced.pop()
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
        earlier = {number: tokens for number, draw in enumerate(draws) if (tokens := draw.tokens)}
        shared = share_tokens(own, job.version, earlier)
        for number, draw in enumerate(draws):
            if tokens := shared.get(number):
                draws[number] = replace(draw, tokens=tokens)
            elif draw.verdict not in (None, *job.keeps_tokens_of):
                draws[number] = replace(draw, tokens=None)
        return draws


def response_seed(seed: str, position: int, sample: int) -> int:
    """Addressed, not drawn from a generator, so that neither layout nor scheduling nor a resume can change it."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{position}/{sample}".encode(), digest_size=8).digest()) >> 1
