"""`actor.skip_zero_advantages` saves backward passes, and changes no result."""

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from tests.jobs import train
from tests.rollouts import first_rollout
from tests.toy import make_toy, train_toy
from tests.trainer.test_model_kinds import assert_near_run
from tests.trainer.test_turns import TURNS

SKIP = "actor.skip_zero_advantages=true"
# Half of the groups of two are alike, and some updates of two groups have no gradient at all.
GRPO = [
    "algorithm.name=grpo",
    "rollout.n=2",
    "data={prompts_per_step: 12, val_files: []}",
    "actor.prompts_per_update=2",
]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


@pytest.mark.parametrize(("setting", "left_out"), [(SKIP, {0, 1, 5}), ("run.seed=0", set())])
def test_only_rows_with_a_gradient_get_a_backward_pass(toy, setting, left_out):
    with open_trainer(Context(load_config(str(toy), ["algorithm.name=grpo", setting]))) as trainer:
        batch, tokens = first_rollout(trainer).batch, []
        advantages = torch.ones(len(batch.tokens))
        for row in (0, 1, 5):
            batch.rows(advantages)[row].zero_()
        batch.rows(advantages)[int(batch.lengths[6:].argmax()) + 6][:-1] = 0
        backward = trainer.policy.learner.backward

        def counting(sequences, budget, wanted, loss):
            return backward(sequences, budget, wanted, lambda out, pack: tokens.append(len(out)) or loss(out, pack))

        trainer.policy.learner.backward = counting
        assert trainer.policy.update(batch, advantages, 0.0)["rollout/logprob_gap"] < 1e-5
    assert sum(tokens) == sum(length for row, length in enumerate(batch.lengths) if row not in left_out)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ["algorithm.overlong_filtering=true", "actor.loss_agg_mode=seq-mean-token-mean"]),
        ("qwen2", ["actor={loss: gspo, lr: 3e-3}", "lora.rank=4"]),
        ("qwen3_moe", ["actor.loss=cispo", *TURNS]),
    ],
)
def test_weights_and_metrics_are_the_same(tmp_path, family, settings):
    toy = make_toy(tmp_path, family=family)
    expected = train_toy(toy, tmp_path / "all", *GRPO, *settings)
    assert_near_run(train_toy(toy, tmp_path / "skipping", *GRPO, *settings, SKIP), expected, tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["{pipeline: 2, expert: 2}", "{tensor: 2}"])
def test_ranks_that_are_left_without_rows_keep_in_step(tmp_path, layout):
    toy = make_toy(tmp_path, family="qwen3_moe")
    expected = train_toy(toy, tmp_path / "all", *GRPO)
    train(toy, tmp_path / "skipping", *GRPO, SKIP, f"parallel={layout}", ranks=4).wait()
    assert_near_run(tmp_path / "skipping", expected, tmp_path / "model")


@pytest.mark.parametrize(
    "setting", ["actor.entropy_coef=0.01", "algorithm={kl_coef: 0.1, kl_in: loss}", "actor.loss=math:sqrt"]
)
def test_a_loss_that_needs_no_advantage_is_refused(toy, setting):
    with pytest.raises(UserError, match="skip_zero_advantages would lose the gradient"):
        load_config(str(toy), ["algorithm.name=grpo", SKIP, setting])
