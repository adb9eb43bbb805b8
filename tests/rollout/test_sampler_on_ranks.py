"""The sampler on two replicas of two ranks, with an engine whose every token is known beforehand."""

import time
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import StopRequested
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import CacheUse, Response, Sampling
from prime_megatron.rollout.sampler import SampleOptions, Sampler, response_seed
from prime_megatron.rollout.state import RolloutState
from prime_megatron.rollout.window import Window
from tests.ranks import on_ranks

N, SLOTS, EXPERT_BYTES = 2, 4, 3


def tokens_of(seed, length=None):
    return [(seed + at) % 200 for at in range(length or 1 + seed % 23)]


class KnownEngine:
    """An advance adds a token to each response. A token's experts are its id plus 1."""

    replicas, reproducible = 2, False

    def __init__(self, before_advance=lambda _: None, length=None):
        self.replica, self.leads = dist.get_rank() // 2, dist.get_rank() % 2 == 0
        self.calls, self.advances, self.most_groups, self._groups = [], 0, 0, {}
        self._before_advance, self._length = before_advance, length

    def room(self):
        return SLOTS - N * len(self._groups)

    def submit(self, request):
        self.calls.append(("submit", request.id, self.advances))
        begun = [len(each.token_ids) for each in request.beginnings]
        self._groups[request.id] = [[seed, at, at] for seed, at in zip(request.seeds, begun, strict=True)]
        self.most_groups = max(self.most_groups, len(self._groups))

    def advance(self):
        self._before_advance(self)
        self.advances += 1
        for row in (row for rows in self._groups.values() for row in rows):
            row[2] += 1
        done = [id for id in self._groups if all(each.finished for each in self._responses(id))]
        return self._take(done)

    def pause(self):
        return self._take(list(self._groups))

    def abort(self, ids):
        self.calls.append(("abort", list(ids), self.advances))
        self._take(ids)

    def take_cache_use(self):
        return CacheUse(10, 5.0, 0.5 + self.replica / 4, 1)

    def _take(self, ids):
        taken = {id: self._responses(id) for id in ids}
        self._groups = {id: rows for id, rows in self._groups.items() if id not in taken}
        return taken

    def _responses(self, id):
        responses = []
        for seed, begun, length in self._groups[id]:
            whole = tokens_of(seed, self._length)
            ids = whole[:length]
            experts = bytes(0 if at < begun else token + 1 for at, token in enumerate(ids) for _ in range(EXPERT_BYTES))
            responses.append(Response(ids, [0.0] * len(ids), False, ids == whole, experts))
        return responses


def prompt_at(position):
    return SimpleNamespace(token_ids=[position], text="", prefill="")


def sample(engine, window, start=0, stop_requested=lambda: False, **options):
    """Every third prompt fails the filter."""

    def grade(prompt, *_):
        (future := Future()).set_result(Grade(0.0, float(prompt.token_ids[0] % 3 > 0), "graded"))
        return future

    tokenizer = SimpleNamespace(decode=lambda *_: "", stop_ids=frozenset())
    sampler = Sampler(engine, SimpleNamespace(submit=grade), tokenizer, Heartbeat(), stop_requested)
    job = SampleOptions(
        ((position, prompt_at(position)) for position in count(start)),
        N,
        Sampling(100, frozenset()),
        "seed",
        filter=lambda group: "passed" if group.grades[0].acc else "all_wrong",
        **options,
    )
    return sampler, sampler.sample(window, job)


def assert_whole(group):
    ids = [token for number in range(N) for token in tokens_of(response_seed("seed", group.position, number))]
    assert group.tokens.ids.tolist() == ids
    columns = EXPERT_BYTES if dist.get_rank() == 0 else 0
    assert group.tokens.experts.tolist() == [[token + 1] * columns for token in ids]


def test_two_replicas_of_two_ranks(tmp_path):
    on_ranks(4, all_cases, tmp_path)


def all_cases(folder):
    an_engine_goes_on_while_another_is_held_up(Path(folder) / "done")
    groups_go_where_there_is_room_and_a_replicas_ranks_act_together()
    carried_groups_keep_their_experts_on_rank_0_whichever_replica_goes_on()
    one_ranks_request_stops_all()


def an_engine_goes_on_while_another_is_held_up(done):
    """Replica 1's first advance lasts until replica 0 has made 50."""

    def before_advance(engine):
        if engine.replica == 0 and engine.advances == 50:
            done.touch()
        deadline = time.monotonic() + 120
        while engine.replica == 1 and not done.exists():
            assert time.monotonic() < deadline, "replica 0 waits for replica 1"
            time.sleep(0.01)

    sample(KnownEngine(before_advance, length=60), Window(2, 2))


def groups_go_where_there_is_room_and_a_replicas_ranks_act_together():
    engine = KnownEngine(lambda _: time.sleep(0.001 * dist.get_rank()))
    sampler, groups = sample(engine, Window(12, 100), look_ahead=lambda _: 8)
    assert [group.position for group in groups] == list(range(18))
    for group in groups:
        assert_whole(group)
    calls = gather(engine.calls)
    assert calls[0] == calls[1] != calls[2] == calls[3] and engine.most_groups == SLOTS // N
    assert sampler.cache_use == CacheUse(20, 10.0, 0.75, 2)


def carried_groups_keep_their_experts_on_rank_0_whichever_replica_goes_on():
    state, used, continued = RolloutState(0), [], 0
    stream = SimpleNamespace(at=prompt_at, is_held_out=lambda _: False)
    for version in range(8):
        engine = KnownEngine(lambda _: time.sleep(0.002))
        _, groups = sample(engine, Window(2, 100, 2), state.next_position, version=version, carried=state.groups)
        window = Window(2, 100, 2)
        window.add_groups(groups, version)
        taken = window.taken()
        for number in taken:
            assert_whole(groups[number])
            used.append(groups[number].position)
            continued += len(groups[number].tokens.lengths_after) > 1
        left = [group for number, group in enumerate(groups) if number not in taken]
        saved = gather(RolloutState(max(state.next_position, groups[-1].position + 1), left).to_bytes())[0]
        state = RolloutState.from_bytes(saved, stream)
    assert continued and sorted(used + [group.position for group in state.groups]) == list(range(state.next_position))


def one_ranks_request_stops_all():
    engine = KnownEngine(length=10**3)
    with pytest.raises(StopRequested):
        sample(engine, Window(400, 400), stop_requested=lambda: dist.get_rank() == 3 and engine.advances > 0)
    assert engine.room() == SLOTS and gather(dist.get_rank()) == [0, 1, 2, 3]
