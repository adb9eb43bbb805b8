from types import SimpleNamespace

import pytest
import torch

from prime_megatron import DAPORewardManager, DataProto
from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.shaping import overlong_penalty
from prime_megatron.settings.reward import OverlongBufferConfig
from tests.tiny import tiny_tokenizer

BUFFER = {"enable": True, "len": 20, "penalty_factor": 1.0, "log": False}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def batch(tokenizer, texts, truth="7", sources=None):
    responses = torch.zeros(len(texts), 100, dtype=torch.long)
    mask = torch.zeros(len(texts), 104, dtype=torch.long)
    for row, text in enumerate(texts):
        ids = tokenizer.encode(text, add_special_tokens=False)
        responses[row, : len(ids)] = torch.tensor(ids)
        mask[row, 2 : 4 + len(ids)] = 1
    prompts = torch.tensor([tokenizer.encode("xxQ?", add_special_tokens=False)] * len(texts))
    columns = {"data_source": sources or ["math"] * len(texts), "reward_model": [{"ground_truth": truth}] * len(texts)}
    return DataProto({"prompts": prompts, "responses": responses, "attention_mask": mask}, columns, {})


def test_builtin_scores_land_on_the_last_token(tokenizer):
    rewards = DAPORewardManager(tokenizer)(batch(tokenizer, ["#### 7" + tokenizer.eos_token, "#### 8", ""]))
    expected = torch.zeros(3, 100)
    expected[0, 6], expected[1, 5] = 1, -1
    assert torch.equal(rewards, expected)


@pytest.mark.parametrize("buffer", [BUFFER, SimpleNamespace(**BUFFER), OverlongBufferConfig(enable=True, len=20)])
def test_overlong_penalty_leaves_acc_alone(tokenizer, buffer):
    manager = DAPORewardManager(tokenizer, max_resp_len=100, overlong_buffer_cfg=buffer)
    result = manager(batch(tokenizer, ["x" * length for length in (10, 50, 90, 100)]), return_dict=True)
    info = result["reward_extra_info"]
    assert result["reward_tensor"].sum(1).tolist() == [-1, -1, -1.5, -2]
    assert info["overlong_reward"] == [0, 0, -0.5, -1]
    assert info["overlong"] == [False, False, True, True]
    assert info["acc"] == [0] * 4


def test_the_penalty_scales_and_can_be_off():
    assert overlong_penalty(90, 100, OverlongBufferConfig(enable=True, len=20, penalty_factor=0.5)) == -0.25
    assert overlong_penalty(100, 100, OverlongBufferConfig(len=20)) == 0


def test_a_function_may_return_a_number_or_a_dict(tokenizer):
    def score(data_source, solution_str, ground_truth, extra_info=None):
        return -2 if solution_str == "a" else {"score": 0.5, "acc": True, "note": extra_info["note"]}

    data = batch(tokenizer, ["a", "b"])
    data.non_tensor_batch["extra_info"] = [{}, {"note": "hello"}]
    result = DAPORewardManager(tokenizer, compute_score=score)(data, return_dict=True)
    assert result["reward_tensor"][:, 0].tolist() == [-2, 0.5]
    assert result["reward_extra_info"]["acc"] == [-2, 1]
    assert result["reward_extra_info"]["note"] == [None, "hello"]


def test_existing_scores_are_returned(tokenizer):
    data = DataProto({"rm_scores": torch.ones(2, 3)}, {}, {})
    assert DAPORewardManager(tokenizer)(data) is data.batch["rm_scores"]
    assert DAPORewardManager(tokenizer)(data, return_dict=True)["reward_tensor"] is data.batch["rm_scores"]


def test_the_first_samples_of_each_source_are_printed(tokenizer, capsys):
    DAPORewardManager(tokenizer, num_examine=1)(batch(tokenizer, ["one", "two", "three"], sources=["a", "a", "b"]))
    printed = capsys.readouterr().out
    assert [f"[response] {word}" in printed for word in ("one", "two", "three")] == [True, False, True]
    assert "[prompt] Q?" in printed


def test_mistakes_are_not_scores(tokenizer):
    with pytest.raises(UserError, match="max_resp_len"):
        DAPORewardManager(tokenizer, overlong_buffer_cfg=BUFFER)
    with pytest.raises(ValueError, match="finite"):
        DAPORewardManager(tokenizer, compute_score=lambda **row: float("inf"))(batch(tokenizer, ["a"]))
    with pytest.raises(RunError, match="1 of 1"):
        DAPORewardManager(tokenizer)(batch(tokenizer, ["a"], truth=float("nan")))
