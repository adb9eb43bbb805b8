"""The turn loop around the embedded engine: pauses, the number of instances, and the work that a turn takes."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.world import join_world
from prime_megatron.models.files import WeightReader
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines import start_engine
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.interface import Request, Sampling, StopStrings
from prime_megatron.rollout.environments.interface import TurnResult
from prime_megatron.rollout.groups import Group
from prime_megatron.rollout.prefixes import Prefix
from prime_megatron.rollout.state import RolloutState
from prime_megatron.rollout.tokens import share_tokens
from prime_megatron.rollout.turns import TurnEngine
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.rollout import RolloutConfig
from tests.tiny import save_tiny, tiny_tokenizer

PROMPT = Prompt([7, 8, 6], "01=", "01", "toy", None, "math", {})


class Ledger:
    """An environment in this process, which counts its open episodes. Rewards and grades tell what it was given."""

    workers, grades = 2, True

    def __init__(self):
        self.open_now = self.most_open = 0
        self.seeds = []

    def open(self, prompt, seed):
        self.open_now += 1
        self.seeds.append(seed)
        self.most_open = max(self.most_open, self.open_now)
        return SimpleNamespace(step=self._step, grade=self._grade, close=self._close_episode)

    def _step(self, turns, is_last, in_thinking):
        return TurnResult(["012"], len(turns) + len(turns[-1]) / 64)

    def _grade(self, turns):
        return Grade(len(turns), None, "graded", answer="|".join(turns), components={"turns": len(turns)})

    def _close_episode(self):
        self.open_now -= 1

    def close(self):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    join_world()
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, tiny_tokenizer("ab\n=0123"), vocab_size=11, spread=0.1, num_hidden_layers=1)
    return folder


def start(folder, max_turns, max_sequences=16):
    config, reader, tokenizer = RolloutConfig(engine="embedded"), WeightReader(folder), Tokenizer(folder)
    config = config.model_copy(update={"max_sequences": max_sequences})
    inner = start_engine(config, folder, reader.architecture, torch.device("cpu"), torch.float32, 4096, 0)
    engine = TurnEngine(
        inner, Ledger(), tokenizer, TurnFormat(tokenizer, DataConfig(), config), max_turns, max_sequences
    )
    engine.wake((spec.name, reader.read(spec.name, (slice(None),))) for spec in reader.specs)
    return closing(engine)


def request(id, responses, max_tokens, stop_strings=None):
    sampling = Sampling(max_tokens, frozenset([0]), stop_strings=stop_strings)
    return Request(id, PROMPT.token_ids, [id * 100 + at for at in range(responses)], sampling, (), True, PROMPT)


def generate(engine, *requests):
    finished = {}
    for each in requests:
        engine.submit(each)
    while len(finished) < len(requests):
        finished |= engine.advance()
    return [response for each in requests for response in finished[each.id]]


def outline(response):
    turns = response.turns
    return response.token_ids, response.truncated, list(map(tuple, turns.rewards)), turns.grade


def stored_group(data):
    return RolloutState.from_bytes(data, SimpleNamespace(is_held_out=lambda _: False, at=lambda _: PROMPT)).groups[0]


def through_a_checkpoint(responses):
    return stored_group(RolloutState(1, [Group(0, PROMPT, share_tokens({0: responses}, 1)[0])]).to_bytes()).responses()


def test_a_pause_at_any_tick_loses_and_repeats_no_reward_or_grade(folder):
    asked, states = request(0, 12, 30), Counter()
    with start(folder, max_turns=3, max_sequences=8) as engine:
        expected = generate(engine, asked)
        for ticks in range(1, 8):
            engine.submit(asked)
            assert not any(engine.advance() for _ in range(ticks))
            begun = through_a_checkpoint(engine.pause()[0])
            assert engine.environment.open_now == 0
            for each in begun:
                states.update(reply=each.turns.awaits_reply, grade=each.turns.turns_to_grade is not None)
                states.update(graded=each.finished, unbegun=not each.token_ids)
            assert list(map(outline, generate(engine, replace(asked, begun=begun)))) == list(map(outline, expected))
    assert min(states.values()) > 0
    # Each complete turn has one reward, and the grade saw all of them: after the last turn, and when out of room.
    for each in expected:
        assert [number for number, _ in each.turns.rewards] == list(range(each.token_ids.count(0)))
        assert each.turns.grade.score == each.token_ids.count(0)
    assert {each.truncated for each in expected} == {False, True}


def test_a_response_that_version_0_2_stored_goes_on(folder):
    tokens = {"truncated": [False], "finished": [False], "lengths_after": {"1": [5]}, "turns": [[[[2, 3]], True, None]]}
    index = {"next_position": 1, "draws": [{"position": 0, "outcome": None, "verdict": None, "tokens": tokens}]}
    arrays = {"0/ids": np.array([3, 0, 7, 4, 0], np.int32), "0/log_probs": np.zeros(5, np.float32)}
    group = stored_group(
        safetensors.numpy.save(arrays | {"index": np.frombuffer(json.dumps(index).encode(), np.uint8)})
    )
    with start(folder, max_turns=2) as engine:
        (response,) = generate(engine, replace(request(1, 1, 30), begun=group.responses()))
    assert response.turns.grade.answer == "a|b" and engine.environment.seeds == [100]


def test_a_completion_meets_the_environment_that_gave_its_replies(folder):
    """With another seed, an instance that draws random numbers would not be in the state that the replies describe."""
    with start(folder, max_turns=2) as engine:
        (transcript,) = share_tokens({0: generate(engine, request(1, 1, 200))}, 1)[0].transcripts()
        first_turn = transcript.turn_end(0)
        for length, seeds in ((first_turn, [100, 100]), (first_turn - 1, [200, 201])):
            engine.environment.seeds.clear()
            begun = [Prefix(PROMPT, transcript, length, 0).as_response()] * 2
            one, other = generate(engine, replace(request(2, 2, 200), begun=begun))
            assert sorted(engine.environment.seeds) == seeds and one.token_ids != other.token_ids


def test_only_running_responses_have_an_episode(folder):
    requests = [request(id, 4, 40) for id in range(4)]
    with start(folder, max_turns=3, max_sequences=3) as few, start(folder, max_turns=3) as many:
        assert list(map(outline, generate(few, *requests))) == list(map(outline, generate(many, *requests)))
        assert (few.environment.most_open, few.environment.open_now) == (3, 0) and many.environment.most_open > 10
        few.submit(requests[0])
        assert few.room() == -1


def test_the_work_grows_linearly_up_to_300_turns(folder, monkeypatch):
    work = Counter()

    def count(owner, name):
        method = getattr(owner, name)

        def counting(self, tokens, *arguments, **options):
            work[name] += len(tokens)
            return method(self, tokens, *arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    count(Decoder, "hidden_states")
    count(Tokenizer, "decode")
    per_token = []
    for turns in (30, 300):
        with start(folder, turns) as engine:
            stop = StopStrings(tuple("ab0123"), Tokenizer(folder).decode)  # so that turns are short
            work.clear()
            (response,) = generate(engine, request(0, 1, 4000, stop))
        assert len(response.turns.rewards) == turns
        per_token.append({name: work[name] / len(response.token_ids) for name in ("hidden_states", "decode")})
    assert per_token[1] == pytest.approx(per_token[0], rel=0.25)
