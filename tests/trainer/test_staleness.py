"""Partial rollouts, through whole runs."""

import json

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.data.batch import Batch
from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import CARRIED
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.workers.policy import PolicyWorker
from tests.toy import make_toy, read_metrics, read_weights, train_toy

COMMON = ["data={val_files: [], max_response_length: 60}", "run.total_steps=6", "rollout.max_sequences=16"]
STALE = [*COMMON, "rollout.max_staleness=2"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("staleness"))


@pytest.fixture(scope="module")
def unbroken(toy):
    return train_toy(toy, toy.parent / "unbroken", *STALE, "checkpoint={every_steps: 1, keep: 6}")


def dumped(run):
    rows = (json.loads(line) for path in run.glob("rollouts/train/*") for line in path.read_text().splitlines())
    return {(row["position"], row["sample"]): (row["response"], row["acc"], row["filter"]) for row in rows}


def test_stale_tokens_are_trained_within_the_bound_and_only_fresh_ones_are_checked(unbroken):
    records = read_metrics(unbroken)
    assert records[0]["rollout/staleness"] == 0 and max(each["rollout/staleness"] for each in records) == 2
    assert all(each["rollout/carried_groups"] <= 8 and each["filter/passed"] <= 4 for each in records)
    mixed = [each for each in records if 0 < each["rollout/stale_fraction"] < 1]
    assert mixed and all(each["rollout/logprob_gap"] < 1e-5 for each in mixed)
    assert all(each["rollout/effective_sample_fraction"] < 1 for each in mixed)
    assert records[-1]["data/epoch"] == sum(each["filter/drawn"] for each in records) / 40


def test_with_frozen_weights_every_response_is_the_one_of_a_run_without_staleness(toy, tmp_path):
    frozen = ["actor.lr=0", "tracking.dump_rollouts=jsonl"]
    plain = dumped(train_toy(toy, tmp_path / "plain", *COMMON, *frozen, "run.total_steps=9"))
    stale = dumped(train_toy(toy, tmp_path / "stale", *STALE, *frozen))
    assert stale.items() <= plain.items() and len(stale) >= 96
    assert {position for position, _ in stale} >= set(range(16))  # the long ones too


@pytest.mark.parametrize("steps", [1, 4])
def test_a_resumed_run_equals_the_unbroken_one(toy, unbroken, tmp_path, steps):
    train_toy(toy, tmp_path, *STALE, f"run.total_steps={steps}")
    assert (tmp_path / f"checkpoints/step_{steps:06d}" / CARRIED).exists()
    train_toy(toy, tmp_path, *STALE)
    assert read_metrics(tmp_path) == read_metrics(unbroken)
    for name in ("model", "reward_model"):
        torch.testing.assert_close(read_weights(tmp_path / name), read_weights(unbroken / name), rtol=0, atol=0)


def test_a_branch_takes_up_the_carried_groups(toy, unbroken, tmp_path):
    train_toy(toy, tmp_path, *STALE, f"run.start_from={unbroken}/checkpoints/step_000003")
    assert read_metrics(tmp_path) == read_metrics(unbroken)[3:]


@pytest.mark.parametrize("change", ["rollout.max_staleness=0", "data.max_response_length=5"])
def test_groups_that_no_longer_suit_are_generated_again_and_none_is_skipped(toy, tmp_path, change):
    settings = [*STALE, "tracking.dump_rollouts=jsonl", "algorithm.name=grpo"]
    train_toy(toy, tmp_path, *settings, "run.total_steps=1")
    train_toy(toy, tmp_path, *settings, change)
    assert f"generated again, because of {change.split('=')[0]}" in (tmp_path / "warnings.jsonl").read_text()
    assert {position for position, _ in dumped(tmp_path)} >= set(range(12))
    assert read_metrics(tmp_path)[1]["rollout/staleness"] == 0


@pytest.mark.parametrize(
    ("setting", "stale", "fresh"),
    [("rollout.n=4", 2, 1), ("rollout.stale_ratio_cap=null", 1, 1), ("actor.tis_imp_ratio_cap=2.5", 2.5, 2.5)],
)
def test_the_weight_of_a_token_that_became_three_times_as_likely(toy, tmp_path, monkeypatch, setting, stale, fresh):
    given = []
    monkeypatch.setattr(PolicyWorker, "update", lambda _, batch, *rest: given.append(batch) or {})
    config = load_config(str(toy), [f"run.dir={tmp_path}", *STALE, "algorithm.name=grpo", setting])
    with open_trainer(Context(config)) as trainer:
        trainer.step(1, 0, 1)
        monkeypatch.undo()
        fields = vars(given[0]) | {"rollout_log_probs": trainer.policy.log_probs(given[0]) - torch.tensor(3).log()}
        fields = {name: fields[name] for name in Batch.__dataclass_fields__}
        ones = torch.ones(len(given[0].tokens))
        for age, weight in [(1, stale), (0, fresh)]:
            metrics = trainer.policy.update(Batch(**fields | {"ages": age * ones}), ones, lr=0)
            assert metrics["actor/loss"] == pytest.approx(-weight, rel=1e-4)
            assert ("rollout/logprob_gap" in metrics) == (age == 0)


def test_truncated_sampling_needs_the_weight_turned_off(toy):
    with pytest.raises(UserError, match=r"rollout\.stale_ratio_cap: null"):
        load_config(str(toy), [*STALE, "rollout.top_p=0.9"])
    assert load_config(str(toy), [*STALE, "rollout={top_p: 0.9, stale_ratio_cap: null}"]).rollout.stale_cap is None
