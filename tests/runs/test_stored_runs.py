"""A run's folder as version 0.2.0 left it still opens and goes on, although defaults have changed since."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.runs.checkpoints import Checkpoints, read_manifest
from tests.jobs import Forked
from tests.toy import read_metrics, read_weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version0.2", tmp_path / "copy"))
    shutil.copytree(FIXTURES / "format1/model", "model")
    shutil.copy(FIXTURES / "format1/train.jsonl", ".")


def test_it_reports_exports_and_evaluates():
    assert main(["report", "run"]) == 0 and '"val/acc":[[0,0.3125],[2,0.4375]]' in Path("run/report.html").read_text()
    assert main(["export", "run", "out"]) == 0
    torch.testing.assert_close(read_weights("out"), read_weights("run/model"), rtol=0, atol=0)
    text = Forked("eval", "run").wait().text
    assert " 4 43.8 (" in text and "no effect" not in text


@pytest.mark.parametrize(
    ("arguments", "also_changed"),
    [(["config.yaml"], ["algorithm.outcome: 'acc' -> 'score'"]), (["run/config.yaml", "algorithm.outcome=acc"], [])],
    ids=["the user's config", "the stored config"],
)
def test_it_trains_on_and_lists_only_what_really_changes(arguments, also_changed):
    before = read_metrics("run")
    Forked("train", *arguments, "run.total_steps=4").wait()
    changes = json.loads(Path("run/changes.jsonl").read_text())
    assert changes == {"step": 2, "message": "; ".join(["run.total_steps: 2 -> 4", *also_changed])}
    records = read_metrics("run")
    assert records[:3] == before and len(records) == 5
    best = max(records, key=lambda record: record["val/acc"])
    assert json.loads(Path("run/best_model/best.json").read_text()) == {key: best[key] for key in ("step", "val/acc")}


@pytest.mark.slow
def test_a_best_model_that_a_kill_left_without_its_label_is_kept():
    Path("run/best_model/best.json").unlink()
    weights = Path("run/best_model/model.safetensors").read_bytes()
    Forked("train", "config.yaml", "run.total_steps=3").wait()
    assert Path("run/best_model_unlabelled/model.safetensors").read_bytes() == weights


def test_a_stale_lora_run_reports_exports_and_trains_on():
    assert main(["report", "lora"]) == 0
    for role, folder in [("policy", "model"), ("reward_model", "reward_model")]:
        assert main(["export", "lora", role, "--model", role]) == 0
        torch.testing.assert_close(read_weights(role), read_weights(f"lora/{folder}"), rtol=0, atol=1e-7)
    before = read_metrics("lora")
    stored = load_file("lora/checkpoints/step_000002/carried_groups.safetensors")
    [first, *_] = json.loads(stored["index"].tobytes())["draws"]
    Forked("train", "lora/config.yaml", "run.total_steps=3", "tracking.dump_rollouts=parquet").wait()
    assert read_metrics("lora")[:-1] == before
    rows = pd.read_parquet("lora/rollouts/train").query(f"position == {first['position']}")
    beginnings = [
        ids[:length] for ids, length in zip(rows.token_ids, first["tokens"]["lengths_after"]["2"], strict=True)
    ]
    assert np.concatenate(beginnings).tolist() == stored[f"{first['position']}/ids"].tolist() != []
    assert [state.updates for state in Checkpoints(Path("lora")).newest(pytest.fail).learners.values()] == [3, 3]


@pytest.mark.parametrize("has_header", [True, False], ids=["a run's config.yaml", "as submit wrote it"])
def test_a_stored_config_that_names_the_removed_kernels_opens(has_header):
    text = Path("run/config.yaml").read_text()
    for key, value in {"products": "avx512", "attention": "avx512", "decoding": "numba", "log_probs": "numba"}.items():
        assert f"  {key}: auto" in text
        text = text.replace(f"  {key}: auto", f"  {key}: {value}")
    Path("stored.yaml").write_text(text if has_header else text.partition("\n")[2])
    assert load_config("stored.yaml") == load_config("run/config.yaml")


def test_so_does_a_checkpoint_and_the_config_that_the_first_release_stored():
    path = Path("run/checkpoints/step_000002/checkpoint.json")
    values = json.loads(path.read_text())
    values["config"]["kernels"] |= {"products": "avx512", "elementwise": "numba"}
    path.write_text(json.dumps({key: value for key, value in values.items() if key != "checksum"}))
    assert load_config(read_manifest(path.parent).config).kernels == load_config("config.yaml").kernels
    first, own = (load_config(FIXTURES / "format1" / name) for name in ("stored_config.yaml", "config.yaml"))
    assert (first.algorithm, first.kernels, first.data) == (own.algorithm, own.kernels, own.data)
