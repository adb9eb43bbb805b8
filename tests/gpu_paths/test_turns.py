"""Several turns, for which the engine keeps its cache, with an environment that rewards and grades them."""

import pytest

from tests.gpu_paths.toy import QUICK, WITHOUT_TRITON, assert_same_within_rounding, write_toy
from tests.toy import read_metrics
from tests.trainer.test_turn_rewards import CORRIDOR, TURN_CREDIT

pytestmark = pytest.mark.gpu_paths


def test_turn_credit_agrees_with_the_cpu(machine, tmp_path):
    words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, *CORRIDOR, *TURN_CREDIT]
    words += ["data={max_response_length: 24, prompts_per_step: 3}"]
    done = machine("te").run(tmp_path, *words, "run.dir=gpu", patches=QUICK)
    machine("cpu").run(tmp_path, *words, "run.dir=cpu", patches=QUICK)
    assert not done.waits
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")
    for ours, theirs in zip(read_metrics(tmp_path / "gpu"), read_metrics(tmp_path / "cpu"), strict=True):
        assert ours["rollout/turn_reward"] == theirs["rollout/turn_reward"] and ours["rollout/turns"] > 1
        assert ours["credit/turns/advantage_std"] == pytest.approx(theirs["credit/turns/advantage_std"]) != 0
