"""Responses of several turns: an `Engine` around either engine, which lets an environment reply between turns.

Each turn is a request that goes on from all the tokens so far, so nothing that the model wrote is tokenised again.
The work for a turn does not grow with those before it: only the newest is decoded, and the engine keeps its cache.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from prime_megatron.data.chat.turns import Turn, read_next_turn
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import TAGS
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT
from prime_megatron.rewards.task import Grade, Status
from prime_megatron.rollout.calls import Calls
from prime_megatron.rollout.engines.interface import CacheUse, Engine, Request, Response, Sampling
from prime_megatron.rollout.environments.interface import Environment, EnvironmentFailure, Episode, TurnResult

_LONGEST_TOKEN_CHARACTERS = 128


class Reply(NamedTuple):
    """What came of one call of the environment, as all ranks of a replica learn it."""

    token_ids: list[int] | None = None
    """The reply's tokens, or None if the response ends here."""
    fits: bool = True
    reward: float | None = None
    grade: Grade | None = None
    failure: tuple[Status, str] | None = None


@dataclass
class _Row:
    """One response of a group."""

    id: int
    """The id under which the inner engine generates all its turns."""
    request: Request
    seed: int
    response: Response
    turns: list[Turn] = field(default_factory=list)
    """The complete turns that have been decoded so far."""
    texts: list[str] = field(default_factory=list)
    """The text of each of `turns`."""
    episode: Episode | None = None
    """Only the rank that leads its replica has one."""

    @property
    def environment_seed(self) -> int:
        earlier = self.response.turns.environment_seed
        return self.seed if earlier is None else earlier


class TurnEngine:
    """An `Engine` whose responses have several turns, with an environment's replies between them.

    At most `max_running` responses are under way, generating or awaiting a call. The others wait without an episode,
    and so without a process. The ranks of a replica keep the same state. The one that leads calls the environment,
    and tells the others.
    """

    def __init__(
        self,
        engine: Engine,
        environment: Environment | None,
        tokenizer: Tokenizer,
        format: TurnFormat,
        max_turns: int,
        max_running: int,
    ) -> None:
        self.inner, self.environment, self._tokenizer, self._format = engine, environment, tokenizer, format
        self.replica, self.replicas = engine.replica, engine.replicas
        self.leads, self.reproducible = engine.leads, engine.reproducible
        self._max_turns, self._max_running = max_turns, max_running
        self._calls: Calls[int, TurnResult | Grade] = Calls(
            environment.workers if environment else 1, engine.reproducible
        )
        self._groups: dict[int, list[_Row]] = {}
        # An unfinished row is in one of these three.
        self._waiting: deque[_Row] = deque()
        self._generating: dict[int, _Row] = {}
        self._awaiting: dict[int, _Row] = {}
        self._ended: list[_Row] = []  # since the last `advance`
        self._ids, self._replica_group = count(), None
        grades = [bool(environment and environment.grades)]
        if (ranks := dist.get_world_size() // engine.replicas) > 1:
            self._replica_group, _ = dist.new_subgroups(ranks, timeout=COLLECTIVE_TIMEOUT, backend="gloo")
            dist.broadcast_object_list(grades, group=self._replica_group, group_src=0)
        self._environment_grades = grades[0]

    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self.inner.wake(weights)

    def room(self) -> int:
        return min(self.inner.room(), self._free_places) - len(self._waiting)

    def take_cache_use(self) -> CacheUse:
        return self.inner.take_cache_use()

    def submit(self, request: Request) -> None:
        rows = [_Row(next(self._ids), request, *each) for each in zip(request.seeds, request.beginnings, strict=True)]
        self._groups[request.id] = rows
        self._waiting += [row for row in rows if not row.response.finished]
        self._start_waiting()

    def advance(self) -> dict[int, list[Response]]:
        self._start_waiting()
        earlier = list(self._awaiting)
        for id, (response,) in (self.inner.advance() if self._generating else {}).items():
            row = self._generating.pop(id)
            row.response = replace(response, turns=row.response.turns)
            if response.truncated:  # a turn that is cut off is never given to the environment
                self._end(row, complete_turns=len(row.response.turns.replies))
            else:
                self._ask_for_reply(row)
        if self._awaiting:
            awaited = earlier if self.reproducible and self._generating else list(self._awaiting)
            replies = [self._replies(awaited) if self.leads else {}]
            if self._replica_group:
                dist.broadcast_object_list(replies, group=self._replica_group, group_src=0)
            for id, reply in replies[0].items():
                self._take(self._awaiting.pop(id), reply)
        ended, self._ended = self._ended, []
        if ended:
            self.inner.abort([row.id for row in ended])  # which frees their caches
        groups = sorted({row.request.id for row in ended})
        return {id: self._forget(id) for id in groups if all(row.response.finished for row in self._groups[id])}

    def pause(self) -> dict[int, list[Response]]:
        """Hand back the unfinished groups. Calls under way are given up, and made again when the response goes on."""
        for id, (response,) in (self.inner.pause() if self._generating else {}).items():
            row = self._generating[id]
            row.response = replace(response, turns=row.response.turns)
        unfinished = {id: [row.response for row in rows] for id, rows in self._groups.items()}
        self.abort(unfinished)
        return unfinished

    def abort(self, ids: Iterable[int]) -> None:
        groups = [id for id in dict.fromkeys(ids) if id in self._groups]
        self.inner.abort([row.id for id in groups for row in self._groups[id]])
        for id in groups:
            self._forget(id)
        self._waiting = deque(row for row in self._waiting if row.request.id in self._groups)

    def sleep(self) -> None:
        self.abort(self._groups)
        self.inner.sleep()

    def close(self) -> None:
        self.abort(self._groups)
        self._calls.close()
        if self.environment:
            self.environment.close()
        self.inner.close()

    @property
    def _free_places(self) -> int:
        return self._max_running - len(self._generating) - len(self._awaiting)

    def _start_waiting(self) -> None:
        """Let waiting responses begin, or go on from where a pause has left them, while there are free places."""
        while self._waiting and self._free_places:
            row = self._waiting.popleft()
            if row.response.turns.turns_to_grade is not None:
                self._end(row, row.response.turns.turns_to_grade)
            elif row.response.turns.awaits_reply:
                self._ask_for_reply(row)
            else:
                self._generate(row)

    def _generate(self, row: _Row) -> None:
        self._generating[row.id] = row
        request = replace(row.request, id=row.id, seeds=[row.seed], begun=[row.response], keeps_cache=True)
        self.inner.submit(replace(request, sampling=self._sampling(row)))

    def _sampling(self, row: _Row) -> Sampling:
        """Return the next turn's settings. A fenced block ends it, unless it is a draft or a code answer."""
        sampling, prompt = row.request.sampling, row.request.prompt
        if not (sampling.stop_strings and sampling.stop_strings.code_blocks and prompt):
            return sampling
        self._read_turns(row, len(row.response.turns.replies))
        in_thinking = self._next_turn(row).in_thinking
        strings = replace(sampling.stop_strings, code_blocks=prompt.ability != "code", in_thinking=in_thinking)
        return replace(sampling, stop_strings=strings)

    def _next_turn(self, row: _Row) -> Turn:
        prompt = row.request.prompt
        assert prompt
        return read_next_turn(row.turns, prompt.text, row.response.transcript, self._tokenizer, TAGS, prompt.prefill)

    def _read_turns(self, row: _Row, complete_turns: int) -> None:
        while len(row.turns) < complete_turns:
            row.turns.append(self._next_turn(row))
            row.texts.append(row.turns[-1].text)

    def _episode(self, row: _Row) -> Episode:
        assert self.environment and row.request.prompt
        row.episode = row.episode or self.environment.open(row.request.prompt, row.environment_seed)
        return row.episode

    def _ask_for_reply(self, row: _Row) -> None:
        self._awaiting[row.id] = row
        row.response = replace(row.response, finished=False, turns=row.response.turns._replace(awaits_reply=True))
        if self.leads:
            self._read_turns(row, len(row.response.turns.replies) + 1)
            is_last, in_thinking = len(row.turns) >= self._max_turns, row.turns[-1].in_thinking
            self._calls.start(row.id, partial(self._episode(row).step, row.texts, is_last, in_thinking))

    def _end(self, row: _Row, complete_turns: int) -> None:
        """End a response's turns. If the environment grades, the response is finished only once it has."""
        if not self._environment_grades:
            self._finish(row)
            return
        self._awaiting[row.id] = row
        turns = row.response.turns._replace(awaits_reply=False, turns_to_grade=complete_turns)
        row.response = replace(row.response, finished=False, turns=turns)
        if self.leads:
            self._read_turns(row, complete_turns)
            self._calls.start(row.id, partial(self._episode(row).grade, row.texts))

    def _replies(self, awaited: list[int]) -> dict[int, Reply]:
        done = self._calls.take_done(awaited, is_idle=not self._generating)
        return {id: self._reply(call, self._awaiting[id]) for id, call in done.items()}

    def _reply(self, call: Future[TurnResult | Grade], row: _Row) -> Reply:
        try:
            result = call.result()
        except EnvironmentFailure as failure:
            return Reply(failure=(failure.status, failure.message))
        if isinstance(result, Grade):
            return Reply(grade=result)
        if result.replies is None or len(row.turns) >= self._max_turns:
            return Reply(reward=result.reward)
        room = row.request.sampling.max_tokens - len(row.response.token_ids) - 1  # the model has the last word
        if sum(map(len, result.replies)) <= max(room, 1) * _LONGEST_TOKEN_CHARACTERS:
            ids = self._format.reply_ids(row.response.token_ids[-1], result.replies)
            if len(ids) <= room:
                return Reply(ids, reward=result.reward)
        return Reply(fits=False, reward=result.reward)

    def _take(self, row: _Row, reply: Reply) -> None:
        """Act on the result of a row's call: generate its next turn, or end it."""
        if reply.failure or reply.grade:
            self._finish(row, reply.failure, reply.grade)
            return
        before, turns = row.response, row.response.turns
        if reply.reward is not None:
            turns = turns._replace(rewards=[*turns.rewards, (len(turns.replies), reply.reward)])
        if reply.token_ids is None:
            row.response = replace(before, truncated=not reply.fits, turns=turns)
            self._end(row, complete_turns=len(turns.replies) + 1)
            return
        length, added = len(before.token_ids), len(reply.token_ids)
        replies = [*turns.replies, (length, length + added)]
        row.response = replace(
            before,
            token_ids=before.token_ids + reply.token_ids,
            log_probs=before.log_probs + [0.0] * added,
            experts=before.experts + bytes(len(before.experts) // length * added),
            turns=turns._replace(replies=replies, awaits_reply=False, environment_seed=row.environment_seed),
        )
        self._generate(row)

    def _finish(self, row: _Row, failure: tuple[Status, str] | None = None, grade: Grade | None = None) -> None:
        turns = row.response.turns._replace(awaits_reply=False, turns_to_grade=None, failure=failure, grade=grade)
        row.response = replace(row.response, finished=True, turns=turns)
        self._ended.append(row)
        self._close_episode(row)

    def _close_episode(self, row: _Row) -> None:
        if row.episode:
            row.episode.close()
            row.episode = None

    def _forget(self, id: int) -> list[Response]:
        rows = self._groups.pop(id)
        for row in rows:
            self._generating.pop(row.id, None)
            self._awaiting.pop(row.id, None)
            self._calls.drop(row.id)
            self._close_episode(row)
        self._ended = [row for row in self._ended if row.request.id != id]
        return [row.response for row in rows]
