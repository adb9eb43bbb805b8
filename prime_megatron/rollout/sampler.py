"""Generates and grades groups, in the order of their prompts, until a step can end.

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
from typing import Any, NamedTuple

from prime_megatron.data.chat.turns import graded_turn
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import StopRequested
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import CacheUse, Engine, Request, Response, Sampling
from prime_megatron.rollout.exchange import BackgroundGather
from prime_megatron.rollout.groups import VERDICTS, Group, Verdict
from prime_megatron.rollout.placement import ByLoad, ByRoom
from prime_megatron.rollout.tokens import share_tokens
from prime_megatron.rollout.window import Window

IDLE_TICK_SECONDS = 0.05
STOP_POLL_SECONDS = 0.25

GradedGroups = dict[int, dict[str, Any]]
"""The fields that grading and the filter have set in groups, by the groups' numbers in the window."""


@dataclass(frozen=True)
class SampleOptions:
    """The arguments of one `Sampler.sample`: which prompts to sample, and how."""

    prompts: Iterator[tuple[int, Prompt]]
    """The prompts, with their positions in the stream. There are enough to fill the window."""
    n: int
    sampling: Sampling
    seed: str
    """A response's seed is computed from this, its prompt's position and its number."""
    version: int = 0
    """The step whose weights the engine has."""
    carried: Sequence[Group] = ()
    """The groups that the step before has left, which come first."""
    filter: Callable[[Group], Verdict] = lambda _: "passed"
    """The filter. One rank calls it for each group, so the ranks agree even if it draws random numbers."""
    keeps_tokens_of: Collection[Verdict] = VERDICTS
    """The verdicts of the graded groups whose tokens will be read."""
    look_ahead: Callable[[int], int] = lambda _: 0
    """Given the number of groups known to be needed, returns how many more may be under way."""
    has_time: Callable[[], bool] | None = None
    """Returns whether to go on with the window's groups although the step could end."""
    progress: Callable[[int], None] = lambda _: None
    """Called after each tick with the number of groups graded so far."""
    on_kept: Callable[[Group, list[Response]], None] = lambda *_: None
    """Called on the rank that holds a group's responses, once it has passed the filter and is inside the window."""
    may_stop: bool = True
    """Whether a request to stop abandons the sampling."""


class Report(NamedTuple):
    """What a rank tells the others in a tick."""

    graded: GradedGroups | None
    """The newly graded groups. None while the rank waits for grades that belong to this tick."""
    stop_requested: bool
    has_time: bool
    replica: int
    room: int


class Sampler:
    """Drives one rank's engine and grader, in agreement with the samplers of all other ranks."""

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
        """How many groups this sampler has drawn in its life, including those that it only looked ahead to."""
        self.cache_use = CacheUse()
        """How full all engines' KV caches were during the last `sample`."""
        self._grader, self._heartbeat, self._stop_requested = grader, heartbeat, stop_requested
        self._exchange: BackgroundGather[Report] | None = None
        if not engine.reproducible and engine.replicas > 1:
            self._exchange = BackgroundGather(engine.replicas)
        # Groups go by their numbers in the window. These are the ones that no replica has been given yet.
        self._unplaced: deque[int] = deque()
        self._may_pause = False
        # This rank's own.
        self._generating: dict[int, Group] = {}
        self._grading: dict[int, list[Future[Grade]]] = {}
        self._ungraded: dict[int, Group] = {}
        self._responses: dict[int, list[Response]] = {}

    def sample(self, window: Window, options: SampleOptions) -> list[Group]:
        """Fill an empty window until its step can end, and return its groups, the same on every rank.

        Groups that were started beyond the window are dropped, and their prompts go back into the stream.
        """
        groups = list(options.carried)
        window.add_groups(groups, options.version)
        self._may_pause = window.max_staleness > 0
        placement = ByLoad(self.engine.replicas) if self.engine.reproducible else ByRoom()
        self._unplaced = deque(number for number, group in enumerate(groups) if not group.verdict)
        self._responses, graded_count, passed_here = {}, 0, set[int]()
        self._place(placement, groups, options)
        has_time = options.has_time is not None and all(gather(options.has_time()))
        while not window.ready or (window.has_work and has_time):
            self._drop(range(window.most_needed, len(groups)))
            while len(groups) < min(window.needed + options.look_ahead(window.needed), window.most_needed):
                groups.append(Group(*next(options.prompts)))
                self._unplaced.append(window.add(window.max_staleness))
                self.groups_started += 1
            self._place(placement, groups, options)
            reports = self._fixed_tick(options) if self.engine.reproducible else self._free_tick(options)
            if any(report.stop_requested for report in reports):
                self._drop(range(len(groups)))
                raise StopRequested
            graded = {number: each for report in reports for number, each in (report.graded or {}).items()}
            for number, fields in graded.items():
                groups[number] = replace(groups[number], **fields)
                window.settle(number, groups[number].verdict == "passed")
                if number in self._responses and groups[number].verdict == "passed":
                    passed_here.add(number)
            for number in sorted(each for each in passed_here if each < window.needed):  # the window only grows
                passed_here.remove(number)
                options.on_kept(groups[number], self._responses[number])
            placement.update(list(graded), {report.replica: report.room for report in reports})
            has_time = all(report.has_time for report in reports)
            graded_count += len(graded)
            options.progress(graded_count)
        self._drop(range(window.needed, len(groups)))
        groups = self._with_tokens(groups[: window.needed], options)
        use = self.engine.take_cache_use()
        self.cache_use = reduce(CacheUse.joined, gather(use if self.engine.leads else CacheUse()))
        return groups

    def _place(self, placement: ByLoad | ByRoom, groups: list[Group], options: SampleOptions) -> None:
        """Hand out groups in order, for as long as a replica takes them."""
        while self._unplaced:
            group = groups[number := self._unplaced[0]]
            replica = placement.place(number, group.tokens.finished.count(False) if group.tokens else options.n)
            if replica is None:
                return
            self._unplaced.popleft()
            if replica == self.engine.replica:
                self._start(number, group, options)

    def _start(self, number: int, group: Group, options: SampleOptions) -> None:
        begun, prefix_length = group.tokens.responses() if group.tokens else [], 0
        if group.prefix:
            begun = [group.prefix.as_response()] * options.n
            prefix_length = len(begun[0].token_ids)
        if begun and all(response.finished for response in begun):
            self._grade(number, group, begun)
            return
        seeds = [response_seed(options.seed, group.position, sample) for sample in range(options.n)]
        prompt, sampling = group.prompt, options.sampling
        request = Request(number, prompt.token_ids, seeds, sampling, begun, self._may_pause, prompt, prefix_length)
        self.engine.submit(request)
        self._generating[number] = group

    def _grade(self, number: int, group: Group, responses: list[Response]) -> None:
        if self.engine.leads:
            self._ungraded[number], self._responses[number] = group, responses
            self._grading[number] = [self._submit_grading(group.prompt, response) for response in responses]

    def _submit_grading(self, prompt: Prompt, response: Response) -> Future[Grade]:
        """Take the environment's grade, or grade the last turn alone, so that what a program prints earns nothing."""
        if failure := response.turns.failure:
            return self._grader.failed(failure[0], f"rollout.environment failed:\n{failure[1]}")
        if response.turns.grade:
            given: Future[Grade] = Future()
            given.set_result(response.turns.grade)
            return given
        last_turn = graded_turn(prompt, response.transcript, self.tokenizer)
        return self._grader.submit(prompt, last_turn.text, response.truncated, last_turn.in_thinking)

    def _advance(self) -> None:
        self._heartbeat.beat()
        for number, responses in (self.engine.advance() if self._generating else {}).items():
            self._grade(number, self._generating.pop(number), responses)

    def _fixed_tick(self, options: SampleOptions) -> list[Report]:
        """Advance the engine once, and then wait for every rank's grades. A request to stop ends that wait."""
        # What is in the engine's batch sways its rounding, so it must not depend on how long a grading took.
        # A group is graded during the next tick, and reported at the end of that one.
        earlier = list(self._grading)
        self._advance()
        to_report = earlier if self._generating else list(self._grading)
        pending, own = {future for number in to_report for future in self._grading[number]}, None
        while True:
            done, pending = wait(pending, STOP_POLL_SECONDS)
            if own is None and not pending:
                own = self._filter(to_report, options)
            reports, beats = zip(*gather((self._report(own, options), bool(done))), strict=True)
            if any(beats):
                self._heartbeat.beat()
            if any(each.stop_requested for each in reports) or all(each.graded is not None for each in reports):
                return list(reports)

    def _free_tick(self, options: SampleOptions) -> list[Report]:
        """Report the grades that are in, and generate until every other rank has reported too."""
        if self._exchange is None:  # there is no other engine to wait for
            self._advance()
            return gather(self._report_graded(options))
        self._heartbeat.beat()
        self._exchange.start(self._report_graded(options))
        while self._generating:
            self._advance()
            if self._exchange.is_done():
                break
        return self._exchange.result()

    def _report_graded(self, options: SampleOptions) -> Report:
        if not self._generating:
            wait([future for futures in self._grading.values() for future in futures], IDLE_TICK_SECONDS)
        to_report = [number for number, futures in self._grading.items() if all(future.done() for future in futures)]
        return self._report(self._filter(to_report, options), options)

    def _report(self, graded: GradedGroups | None, options: SampleOptions) -> Report:
        has_time = options.has_time is not None and options.has_time()
        return Report(
            graded, self._stop_requested() and options.may_stop, has_time, self.engine.replica, self.engine.room()
        )

    def _filter(self, numbers: list[int], options: SampleOptions) -> GradedGroups:
        """Collect these groups' grades, and apply the filter."""
        graded = {}
        for number in numbers:
            grades = [future.result() for future in self._grading.pop(number)]
            group = self._ungraded.pop(number).with_grades(self._responses[number], grades)
            graded[number] = group.summary() | {"verdict": options.filter(group)}
            if graded[number]["verdict"] not in options.keeps_tokens_of:
                del self._responses[number]
        return graded

    def _drop(self, numbers: range) -> None:
        """Stop what is left of the work on these groups."""
        while self._unplaced and self._unplaced[-1] in numbers:  # `numbers` reaches to the last group
            self._unplaced.pop()
        if unfinished := [number for number in numbers if self._generating.pop(number, None)]:
            self.engine.abort(unfinished)
        for number in numbers:
            self._ungraded.pop(number, None)
            for future in self._grading.pop(number, ()):
                future.cancel()

    def _with_tokens(self, groups: list[Group], options: SampleOptions) -> list[Group]:
        """End the work on these groups, and share their tokens. One that is finished but ungraded is graded later."""
        paused = self.engine.pause() if self._generating else {}
        self._generating = {}
        self._drop(range(len(groups)))
        held, self._responses = self._responses | (paused if self.engine.leads else {}), {}
        wanted = [number for number, group in enumerate(groups) if group.verdict in (None, *options.keeps_tokens_of)]
        own = {number: held[number] for number in wanted if any(each.token_ids for each in held.get(number, ()))}
        earlier = {number: tokens for number, group in enumerate(groups) if (tokens := group.tokens)}
        shared = share_tokens(own, options.version, earlier)
        for number, group in enumerate(groups):
            if tokens := shared.get(number):
                groups[number] = replace(group, tokens=tokens)
            elif group.verdict not in (None, *options.keeps_tokens_of):
                groups[number] = replace(group, tokens=None)
        return groups


def response_seed(seed: str, position: int, sample: int) -> int:
    """Compute a response's seed from its position, so that neither layout nor scheduling nor a resume changes it."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{position}/{sample}".encode(), digest_size=8).digest()) >> 1
