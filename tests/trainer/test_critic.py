"""The critic, and the recipe `ppo`."""

from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.algorithms.gae import compute_gae, length_adapted_lambdas
from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.config.sources import model_roles
from prime_megatron.data.batch import row_mask
from prime_megatron.errors import UserError
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.prm import ScoreInputs
from prime_megatron.trainer.rl import open_trainer
from tests.ranks import on_ranks
from tests.toy import make_toy, read_metrics, read_weights, train_toy
from tests.trainer.test_turns import TURNS

PPO = [
    "algorithm.name=ppo",
    "credit.critic={lr: 3e-3, adam_eps: 1e-3, critic_only_steps: 2, gae_lambda: 0.9, prompts_per_update: 5}",
    "data={val_files: [], prompts_per_step: 8}",
    "rollout.n=1",
    "actor={max_tokens_per_micro_batch: 60, weight_decay: 0.1}",
    "run={total_steps: 3, max_idle_steps: 1}",
]
KINDS = {"whole": [], "lora": ["lora.rank=4"]}
CRITIC = "credit_models/critic.model"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("critic"))


def plain_gae(values, score, lam):
    advantages, ahead = [], 0.0
    for value, following in reversed(list(zip(values, [*values[1:], score], strict=True))):
        ahead = following - value + lam * ahead
        advantages.insert(0, ahead)
    return advantages


def assert_same(run, other, atol=0):
    for folder in ("model", CRITIC):
        torch.testing.assert_close(read_weights(run / folder), read_weights(other / folder), rtol=0, atol=atol)


def test_gae_equals_a_plain_loop():
    lengths, generator = torch.tensor([1, 2, 37, 64, 65]), torch.Generator().manual_seed(0)
    mask, scores = row_mask(lengths), torch.rand(5, generator=generator)
    values = torch.rand(mask.shape, generator=generator).masked_fill(~mask, torch.nan)
    adapted = length_adapted_lambdas(lengths, 0.4)
    assert adapted.tolist() == pytest.approx([0, 0, 1 - 1 / 14.8, 1 - 1 / 25.6, 1 - 1 / 26])
    for lambdas in (torch.ones(5), torch.zeros(5), torch.full((5,), 0.95), adapted):
        for row, own in enumerate(compute_gae(values, scores, mask, lambdas).tolist()):
            expected = plain_gae(values[row][mask[row]].tolist(), scores[row].item(), lambdas[row].item())
            assert own == pytest.approx(expected + [0] * (65 - len(expected)), abs=1e-5)


@pytest.mark.parametrize(("kind", "head"), [("whole", "bounds: [-1, 1]"), ("lora", "bounds: null")])
def test_advantages_skip_an_environments_replies_and_follow_the_exported_critic(toy, tmp_path, kind, head):
    critic = f"credit.critic={{lr: 1e-2, critic_only_steps: 0, length_alpha: 0.5, whiten: false, {head}}}"
    config = load_config(toy, ["algorithm.name=ppo", critic, "data.val_files=[]", *TURNS, *KINDS[kind]])
    with open_trainer(Context(config)) as trainer:
        position = trainer.step(1, 0, 9).position
        position = trainer.step(2, position, 9).position
        trainer.learners["critic.model"].model.export(tmp_path / "critic")
        given = []
        trainer.policy.update = lambda batch, advantages, lr: given.append((batch, advantages)) or {}
        trainer.step(3, position, 9)
    ((batch, advantages),) = given
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")
    assert not all(transcript.is_own.all() for transcript in batch.transcripts)
    for row, (transcript, own) in enumerate(zip(batch.transcripts, batch.rows(advantages), strict=True)):
        ids = [*batch.prompts[row // batch.n].token_ids, *map(int, transcript.token_ids[:-1])]
        logits = model(torch.tensor([ids])).logits[0, -len(transcript.token_ids) :][transcript.is_own].detach()
        values = logits[:, 1] - logits[:, 0]
        values = 2 * values.sigmoid() - 1 if kind == "whole" else values
        expected = plain_gae(values.tolist(), batch.scores[row].item(), max(0, 1 - 2 / len(own)))
        assert values.abs().max() > 0.01 and own.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def unbroken(toy):
    return {kind: train_toy(toy, toy.parent / kind, *PPO, *settings) for kind, settings in KINDS.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_critic_learns_alone_first_and_a_run_resumes_exactly(toy, unbroken, tmp_path, kind):
    run = train_toy(toy, tmp_path / "run", *PPO, *KINDS[kind], "run.total_steps=2")
    torch.testing.assert_close(read_weights(run / "model"), read_weights(toy.parent / "model"), rtol=0, atol=0)
    assert_same(train_toy(toy, run, *PPO, *KINDS[kind]), unbroken[kind])
    records = read_metrics(run)
    assert [record["actor/grad_norm"] > 0 for record in records] == [False, False, True]
    assert records[0]["credit/critic/value_mean"] == 0.5 != records[1]["credit/critic/value_mean"]
    assert main(["export", str(run), str(tmp_path / "out"), "--model", "critic.model"]) == 0
    torch.testing.assert_close(read_weights(tmp_path / "out"), read_weights(run / CRITIC))
    for critic in (tmp_path / "out", run / CRITIC):
        with pytest.raises(UserError, match="is a critic"):
            train_toy(toy, tmp_path / "pure", "algorithm.name=pure", f"reward_model.path={critic}")
    assert "value_model" not in (run / "model/config.json").read_text()


def test_score_refuses_a_critic(toy, unbroken, tmp_path):
    (tmp_path / "steps.jsonl").write_text('{"prompt": "01", "completions": ["a"], "labels": [true]}\n')
    settings = [f"reward_model.path={unbroken['whole'] / CRITIC}", f"data.val_files={tmp_path / 'steps.jsonl'}"]
    with pytest.raises(UserError, match="is a critic"):
        ScoreInputs.load(load_config(toy, settings))


def in_layouts(toy, folder):
    for kind, settings in KINDS.items():
        for layout in ("tensor=1", "tensor=2", "pipeline=2"):
            train_toy(toy, Path(folder, f"{kind}-{layout}"), *PPO, *settings, f"parallel.{layout}")


@pytest.mark.slow
def test_every_layout_gives_one_ranks_result(toy, unbroken, tmp_path):
    on_ranks(2, in_layouts, toy, tmp_path)
    runs = list(tmp_path.glob("*=*"))
    assert len(runs) == 6
    for run in runs:
        assert_same(run, unbroken[run.name.partition("-")[0]], atol=1e-5)


def test_under_lora_the_critic_shares_the_policys_base(toy):
    def bases(*settings):
        return {role.name: role.base for role in model_roles(load_config(toy, [*PPO, "lora.rank=4", *settings]))}

    assert bases() == {"policy": None, "critic.model": "policy"}
    assert bases("algorithm.kl_coef=0.1") == {"policy": "reference", "reference": None, "critic.model": "reference"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["credit.critic.bounds=[0.5, 1]"], r"score 0, which is outside the critic's bounds \[0.5, 1.0\]"),
        (["credit.critic.bounds=[1, 0]"], "the lowest and then the highest"),
        (["credit.critic.length_alpha=0.4"], "both set λ"),
        (["lora.rank=4", "credit.critic.path=other"], "cannot have a path"),
        (["critic.optim.lr=1e-5"], r"ours is credit\.critic\.lr"),
        (["algorithm.lam=0.9"], r"ours is credit\.critic\.gae_lambda"),
    ],
)
def test_a_mistake_is_named(toy, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_toy(toy, tmp_path, *PPO, *settings)
