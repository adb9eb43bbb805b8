"""`algorithm.warm_up_from`: a source learns from stored steps as it would have in the run that stored them."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.trainer.inputs.rl import Inputs
from tests.toy import make_toy, read_metrics, train_toy

EXAMPLE = Path(__file__).parents[2] / "examples/prefix_loss.py"
PREFIX = ["algorithm.name=rloo", f"credit.prefix={{source: '{EXAMPLE}:PrefixValue', lr: 1e-3}}", "data.val_files=[]"]
CRITIC = "credit.critic={source: critic, lr: 1e-3, adam_eps: 1e-3, critic_only_steps: 2}"
RECORDER = """
import json
import prime_megatron

class Recorder(prime_megatron.CreditSource):
    def __init__(self):
        self.model = prime_megatron.ValueModel(lr=1e-3)

    def advantages(self, batch):
        return self.model.values(batch)

    def learn(self, batch):
        with open(LOG, "a") as log:
            print(json.dumps([batch.acc.tolist(), batch.log_probs[batch.mask].tolist()]), file=log)
        self.model.update(batch, lambda values, rows: (values - 1).square().sum(1))
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def stored(toy):
    return train_toy(toy, toy.parent / "stored", *PREFIX, CRITIC, "tracking.dump_rollouts=jsonl")


def test_a_warmed_critic_is_that_of_the_run_that_stored_the_steps(toy, stored, tmp_path):
    settings = [*PREFIX, CRITIC, "run={seed: 5, total_steps: 1}"]
    warm = train_toy(toy, tmp_path / "warm", *settings, f"algorithm.warm_up_from={stored}")
    path = f"credit.critic.path={stored}/credit_models/critic.model"
    loaded = train_toy(toy, tmp_path / "loaded", *settings, path, "credit.critic.critic_only_steps=0")
    found, expected = read_metrics(warm)[-1], read_metrics(loaded)[-1]
    for name in ("value_mean", "loss", "advantage_std"):
        assert found[f"credit/critic/{name}"] == pytest.approx(expected[f"credit/critic/{name}"], abs=1e-6)
    assert abs(found["credit/critic/value_mean"] - 0.5) > 1e-4


def test_a_source_reads_the_stored_log_probs_once_and_not_after_a_resume(toy, tmp_path):
    stored = train_toy(toy, tmp_path / "stored", "algorithm.name=dapo", "tracking.dump_rollouts=parquet")
    (tmp_path / "source.py").write_text(RECORDER.replace("LOG", repr(str(tmp_path / "seen.jsonl"))))
    settings = ["algorithm.name=rloo", f"credit.own.source={tmp_path}/source.py:Recorder", "data.val_files=[]"]
    for steps in (1, 2):
        train_toy(toy, tmp_path / "run", *settings, f"algorithm.warm_up_from={stored}", f"run.total_steps={steps}")
    seen = list(map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines()))
    assert len(seen) == 2 + 2
    for (acc, log_probs), path in zip(seen, sorted(stored.glob("rollouts/train/*")), strict=False):
        rows = [row for row in pq.read_table(path).to_pylist() if row["kept"]]
        assert acc == [row["acc"] for row in rows]
        assert log_probs == [value for row in rows for value in row["log_probs"]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": "another"}, "same training data"),
        ({"row": 10**6}, "same training data"),
        ({"response": "another"}, "another tokenizer"),
        ({"replies": ["4"]}, "environment's replies"),
        ({"token_ids": None}, "cannot be read"),
        ({"kept": False}, "is incomplete"),
    ],
)
def test_rollouts_that_do_not_fit_are_refused_before_a_model_loads(toy, stored, tmp_path, change, cause):
    shutil.copytree(stored / "rollouts", tmp_path / "rollouts")
    path = tmp_path / "rollouts/train/step_000001.jsonl"
    path.write_text("".join(json.dumps(json.loads(line) | change) + "\n" for line in path.read_text().splitlines()))
    with pytest.raises(UserError, match=cause):
        Inputs.load(load_config(str(toy), [*PREFIX, f"algorithm.warm_up_from={tmp_path}"]))


def test_a_warm_up_needs_rollouts_and_a_source_that_learns(toy, stored, tmp_path):
    with pytest.raises(UserError, match="has no stored rollouts"):
        Inputs.load(load_config(str(toy), [*PREFIX, f"algorithm.warm_up_from={tmp_path}"]))
    with pytest.raises(UserError, match="no source of credit"):
        Inputs.load(load_config(str(toy), ["algorithm.name=rloo", f"algorithm.warm_up_from={stored}"]))
