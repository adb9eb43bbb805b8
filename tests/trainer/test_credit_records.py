"""What a run with sources of credit writes: dumps, samples, exports, and what a branch takes over."""

import json

import numpy as np
import pandas as pd
import pytest

from prime_megatron.runs.checkpoints import Checkpoints
from tests.jobs import train
from tests.tiny import save_tiny, tiny_tokenizer
from tests.toy import CHARACTERS, make_toy

SOURCE = """
import prime_megatron

class Ids(prime_megatron.CreditSource):
    def advantages(self, batch):
        return batch.tokens.float()
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    toy = make_toy(tmp_path_factory.mktemp("toy"))
    toy.with_name("ids.py").write_text(SOURCE)
    return toy


@pytest.mark.parametrize("kind", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_dumps_and_samples_have_each_sources_credit_for_each_token(toy, tmp_path, kind):
    settings = ["algorithm={name: grpo, advantage: none, filter: accuracy}", f"tracking.dump_rollouts={kind}"]
    source = f"credit.ids={{source: '{toy.with_name('ids.py')}:Ids', weight: 0.5}}"
    train(toy, tmp_path, *settings, source, "run.total_steps=1").wait()
    read = pd.read_parquet if kind == "parquet" else lambda path: pd.read_json(path, lines=True)
    rows = read(tmp_path / f"rollouts/train/step_000001.{kind}")
    assert 0 < rows.kept.sum() < len(rows) and (rows.kept == rows.advantages.notna()).all()
    for row in rows.itertuples():
        assert len(row.token_ids) == len(row.log_probs) == row.tokens and max(row.log_probs) < 0
        if row.kept:
            assert list(row.credit["ids"]) == list(row.token_ids) == list(2 * np.array(row.advantages))
    held_out = read(tmp_path / f"rollouts/val/step_000001.{kind}")
    assert (held_out.token_ids.map(len) == held_out.tokens).all() and held_out.advantages.isna().all()
    group = json.loads((tmp_path / "samples/step_000001.jsonl").read_text().splitlines()[0])
    assert group["responses"][0]["credit"] == {"ids": list(rows[rows.kept].iloc[0].token_ids)}


def test_a_sources_model_is_exported_and_a_branch_keeps_it_unless_it_names_other_weights(toy, tmp_path):
    settings = ["algorithm.name=grpo", "credit.q.source=implicit", "data.val_files=[]"]
    train(toy, tmp_path / "run", *settings, "run.total_steps=1").wait()
    assert (tmp_path / "run/credit_models/q.reward_model/model.safetensors").exists()
    save_tiny(other := tmp_path / "other", tiny_tokenizer(CHARACTERS), vocab_size=13, seed=7)
    for name, change, updates in [("same", "credit.q.weight=2", 2), ("new", f"credit.q.path={other}", 1)]:
        train(toy, tmp_path / name, *settings, f"run.start_from={tmp_path / 'run'}", change).wait()
        assert Checkpoints(tmp_path / name).newest(pytest.fail).learners["q.reward_model"].updates == updates
