"""Responses of several turns: an `Engine` around either engine, which lets an environment reply between turns.

Each turn is a request that goes on from all the tokens so far, so nothing that the model wrote is tokenised again.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from prime_megatron.data.chat.turns import Turn, read_turns
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import TAGS
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT
from prime_megatron.rewards.task import Status
from prime_megatron.rollout.engines.interface import CacheUse, Engine, Request, Response, Sampling, Turns
from prime_megatron.rollout.environments.interface import Environment, EnvironmentFailure, Episode

IDLE_SECONDS = 0.05
# A reproducible engine waits for a tick's replies while they keep coming this often, and for this long at most.
PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 0.5, 10
_LONGEST_TOKEN_CHARACTERS = 128

RowKey = tuple[int, int]
"""A group's id, and the response's number in it."""


class Reply(NamedTuple):
    token_ids: list[int] | None = None
    """The reply's tokens, or None if the response ends here."""
    fits: bool = True
    failure: tuple[Status, str] | None = None


@dataclass
class _Row:
    request: Request
    response: Response
    # On the rank that leads its replica:
    episode: Episode | None = None
    call: Future[list[str] | None] | None = None
    is_slow: bool = False


class TurnEngine:
    """An `Engine` whose responses have several turns, with an environment's replies between them.

    The ranks of a replica keep the same state. The one that leads calls the environment, and tells the others.
    """

    def __init__(
        self, engine: Engine, environment: Environment | None, tokenizer: Tokenizer, format: TurnFormat, max_turns: int
    ) -> None:
        self.inner, self.environment, self._tokenizer, self._format = engine, environment, tokenizer, format
        self.replica, self.replicas = engine.replica, engine.replicas
        self.leads, self.reproducible, self._max_turns = engine.leads, engine.reproducible, max_turns
        self._threads = ThreadPoolExecutor(environment.workers if environment else 1, "environment")
        self._rows: dict[RowKey, _Row] = {}
        self._generating: dict[int, RowKey] = {}
        self._awaiting: dict[RowKey, _Row] = {}
        self._ended: set[int] = set()  # groups in which a response has ended since the last `advance`
        self._ids, self._replica_group = count(), None
        if (ranks := dist.get_world_size() // engine.replicas) > 1:
            self._replica_group, _ = dist.new_subgroups(ranks, timeout=COLLECTIVE_TIMEOUT, backend="gloo")

    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self.inner.wake(weights)

    def room(self) -> int:
        return self.inner.room()

    def take_cache_use(self) -> CacheUse:
        return self.inner.take_cache_use()

    def submit(self, request: Request) -> None:
        for number, response in enumerate(request.beginnings):
            self._rows[request.id, number] = _Row(request, response)
            if response.turns.awaits_reply:
                self._ask((request.id, number))
            elif not response.finished:
                self._generate((request.id, number))

    def advance(self) -> dict[int, list[Response]]:
        earlier = list(self._awaiting)
        for id, (response,) in (self.inner.advance() if self._generating else {}).items():
            row = self._rows[key := self._generating.pop(id)]
            row.response = replace(response, turns=row.response.turns)
            if response.truncated:
                self._end(key, truncated=True)
            else:
                self._ask(key)
        if self._awaiting:
            awaited = earlier if self.reproducible and self._generating else list(self._awaiting)
            replies = [self._replies(awaited) if self.leads else {}]
            if self._replica_group:
                dist.broadcast_object_list(replies, group=self._replica_group, group_src=0)
            for key, reply in replies[0].items():
                self._take(key, reply)
        ended, self._ended = sorted(self._ended), set()
        return {
            id: self._forget(id) for id in ended if all(self._rows[key].response.finished for key in self._keys(id))
        }

    def pause(self) -> dict[int, list[Response]]:
        """Hand back the unfinished groups. Calls under way are given up, and made again when the response goes on."""
        for id, (response,) in (self.inner.pause() if self._generating else {}).items():
            row = self._rows[self._generating.pop(id)]
            row.response = replace(response, turns=row.response.turns)
        return {id: self._forget(id) for id in dict.fromkeys(id for id, _ in self._rows)}

    def abort(self, ids: Iterable[int]) -> None:
        groups = {id for id in ids if (id, 0) in self._rows}
        running = [id for id, (group, _) in self._generating.items() if group in groups]
        self.inner.abort(running)
        for id in running:
            del self._generating[id]
        for id in groups:
            self._forget(id)

    def sleep(self) -> None:
        self.abort({id for id, _ in self._rows})
        self.inner.sleep()

    def close(self) -> None:
        self.abort({id for id, _ in self._rows})
        self._threads.shutdown(cancel_futures=True)
        if self.environment:
            self.environment.close()
        self.inner.close()

    def _generate(self, key: RowKey) -> None:
        row = self._rows[key]
        self._generating[id := next(self._ids)] = key
        seeds, sampling = [row.request.seeds[key[1]]], self._sampling(row)
        self.inner.submit(replace(row.request, id=id, seeds=seeds, begun=[row.response], sampling=sampling))

    def _sampling(self, row: _Row) -> Sampling:
        """Return the next turn's settings. A fenced block ends it, unless it is a draft or a code answer."""
        sampling, prompt = row.request.sampling, row.request.prompt
        if not (sampling.stop_strings and sampling.stop_strings.code_blocks and prompt):
            return sampling
        in_thinking = self._turns(row)[-1].in_thinking
        strings = replace(sampling.stop_strings, code_blocks=prompt.ability != "code", in_thinking=in_thinking)
        return replace(sampling, stop_strings=strings)

    def _ask(self, key: RowKey) -> None:
        row = self._awaiting[key] = self._rows[key]
        row.response = replace(row.response, finished=False, turns=row.response.turns._replace(awaits_reply=True))
        if self.environment:
            assert row.request.prompt
            row.episode = row.episode or self.environment.open(row.request.prompt, row.request.seeds[key[1]])
            turns = self._turns(row)
            texts, is_last = [turn.text for turn in turns], len(turns) >= self._max_turns
            row.call, row.is_slow = self._threads.submit(row.episode.step, texts, is_last, turns[-1].in_thinking), False

    def _turns(self, row: _Row) -> list[Turn]:
        prompt = row.request.prompt
        assert prompt
        return read_turns(prompt.text, row.response.transcript, self._tokenizer, TAGS, prompt.prefill)

    def _replies(self, awaited: list[RowKey]) -> dict[RowKey, Reply]:
        """Collect the replies that are ready.

        What is in a batch sways its rounding, so a reproducible engine uses quick calls at a fixed tick.
        """
        calls = {call: key for key in awaited if (call := self._rows[key].call)}
        pending = {call for call, key in calls.items() if self.reproducible and not self._rows[key].is_slow}
        if not pending and not self._generating:
            wait(calls, IDLE_SECONDS, FIRST_COMPLETED)
        deadline, arriving = time.monotonic() + MOST_PATIENCE_SECONDS, True
        while pending and arriving and time.monotonic() < deadline:
            done, pending = wait(pending, PATIENCE_SECONDS, FIRST_COMPLETED)
            arriving = bool(done)
        for call in pending:
            self._rows[calls[call]].is_slow = True
        return {key: self._reply(call, self._rows[key]) for call, key in calls.items() if call.done()}

    def _reply(self, call: Future[list[str] | None], row: _Row) -> Reply:
        try:
            texts = call.result()
        except EnvironmentFailure as failure:
            return Reply(failure=(failure.status, failure.message))
        if texts is None or len(row.response.turns.replies) + 1 >= self._max_turns:
            return Reply()
        room = row.request.sampling.max_tokens - len(row.response.token_ids) - 1  # the model has the last word
        if sum(map(len, texts)) > max(room, 1) * _LONGEST_TOKEN_CHARACTERS:
            return Reply(fits=False)
        ids = self._format.reply_ids(row.response.token_ids[-1], texts)
        return Reply(ids) if len(ids) <= room else Reply(fits=False)

    def _take(self, key: RowKey, reply: Reply) -> None:
        row = self._awaiting.pop(key)
        if reply.token_ids is None:
            self._end(key, not reply.fits, reply.failure)
            return
        before, length, added = row.response, len(row.response.token_ids), len(reply.token_ids)
        row.response = replace(
            before,
            token_ids=before.token_ids + reply.token_ids,
            log_probs=before.log_probs + [0.0] * added,
            experts=before.experts + bytes(len(before.experts) // length * added),
            turns=Turns([*before.turns.replies, (length, length + added)]),
        )
        self._generate(key)

    def _end(self, key: RowKey, truncated: bool, failure: tuple[Status, str] | None = None) -> None:
        row = self._rows[key]
        turns = Turns(row.response.turns.replies, failure=failure)
        row.response = replace(row.response, truncated=truncated, finished=True, turns=turns)
        self._ended.add(key[0])
        if row.episode:
            row.episode.close()

    def _keys(self, id: int) -> list[RowKey]:
        return [(id, number) for number in range(len(self._rows[id, 0].request.seeds))]

    def _forget(self, id: int) -> list[Response]:
        rows = {key: self._rows[key] for key in self._keys(id)}
        for key, row in rows.items():
            del self._rows[key]
            self._awaiting.pop(key, None)
            if row.call:
                row.call.cancel()
            if row.episode:
                row.episode.close()
        self._ended.discard(id)
        return [row.response for row in rows.values()]
