"""The `turns` source on cases that are worked out here."""

from types import SimpleNamespace

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.config.sources import create_sources
from prime_megatron.credit.batch import CreditBatch
from prime_megatron.credit.turns import TurnCredit
from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import Response, Turns
from prime_megatron.rollout.groups import Group, build_batch
from prime_megatron.rollout.tokens import ResponseArrays
from prime_megatron.settings.reward import OverlongBufferConfig

WON, LOST, FAILED = Grade(1, 1, "graded"), Grade(0, 0, "graded"), Grade(0, 0, "error", "KeyError")


def response(*parts):
    """The parts alternate: a turn's reward, and the one token of the reply to it. Every turn has two tokens."""
    ids, replies = [7, 0], []
    for reply in parts[1::2]:
        replies.append((len(ids), len(ids) + 1))
        ids += [ord(reply), 7, 0]
    rewards = [(number, reward) for number, reward in enumerate(parts[::2]) if reward is not None]
    return Response(ids, [0.0] * len(ids), False, turns=Turns(replies, rewards=rewards))


def turn_advantages(source, *groups):
    """Each group is a list of responses with their grades. Returns each row's advantages, turn by turn."""
    built = []
    for position, pairs in enumerate(groups):
        responses, grades = map(list, zip(*pairs, strict=True))
        ids = torch.tensor([token for each in responses for token in each.token_ids]).numpy()
        lengths, no = [len(each.token_ids) for each in responses], [False] * len(responses)
        arrays = ResponseArrays(ids, 0.0 * ids, no, no, {1: lengths}, turns=[each.turns for each in responses])
        prompt = Prompt([1], "start", "start", "maze", None, "math", {})
        built.append(Group(position, prompt, arrays, "passed").with_grades(responses, grades))
    reader = SimpleNamespace(tokenizer=SimpleNamespace(decode_all=str), max_response_length=99, beat=None)
    batch = CreditBatch(build_batch(built, 1, OverlongBufferConfig(), 99), reader)
    advantages = source.advantages(batch)
    assert torch.equal(advantages[:, ::2], advantages[:, 1::2]) and not advantages[~batch.mask].any()
    return [row[ends].tolist() for row, ends in zip(advantages, batch.turn_ends, strict=True)]


def test_a_worked_case():
    # At a gamma of 1/2, with the outcome added to the last reward, the returns are:
    first = [
        (response(0, "A", 1, "B", 1), WON),  # start 1, A 2, B 2
        (response(-1, "A", None, "A", 2, "C", 0), LOST),  # start -1/2, A 1, A 2, C 0
        (response(None, "B", -2), WON),  # start -1/2, B -1
    ]
    # So the means are: start 0, A 5/3, B 1/2 and C 0. Another prompt's turns are not compared with these.
    second = [(response(0, "A", 8), LOST), (response(1), LOST), (response(None), WON)]  # start 4, 1 and 1
    source = TurnCredit(gamma=0.5)
    expected = [[1, 1 / 3, 3 / 2], [-1 / 2, -2 / 3, 1 / 3, 0], [-1 / 2, -3 / 2], [2, 0], [-1], [-1]]
    assert turn_advantages(source, first, second) == [pytest.approx(row, abs=1e-6) for row in expected]
    figures = {"return_mean": 20 / 13, "step_group_size": 13 / 6, "compared_fraction": 11 / 13}
    assert source.logged == pytest.approx(figures)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0.475, 0], [-0.475]]),
        ({"outcome_weight": 2, "gamma": 1}, [[1, 0], [-1]]),
        ({"outcome_weight": 0}, [[0, 0], [0]]),
        ({"gamma": 0}, [[0, 0], [0]]),
    ],
)
def test_without_turn_rewards_the_outcome_is_discounted(options, expected):
    group = [(response(None, "A", None), WON), (response(None), LOST)]
    assert turn_advantages(TurnCredit(**options), group) == [pytest.approx(row) for row in expected]


def test_a_crash_is_no_way_to_avoid_penalties():
    group = [(response(-1, "A", -3), LOST), (response(-1), LOST), (response(None), FAILED)]
    assert turn_advantages(TurnCredit(gamma=1), group) == [[-1, 0], [2], [-1]]


def test_equal_returns_give_no_rounding_noise():
    assert turn_advantages(TurnCredit(), [(response(0.1, "A", 0.7), WON)] * 7) == [[0, 0]] * 7


@pytest.mark.parametrize("option", ["gamma: 1.5", "gamma: true", "gamma: high", "outcome_weight: -1", "lam: 1"])
def test_bad_options_are_refused(option):
    with pytest.raises(UserError, match=f"credit.t: .*{option.partition(':')[0]}"):
        create_sources(load_config("quickstart", [f"credit.t={{source: turns, {option}}}"]))
