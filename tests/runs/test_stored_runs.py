"""A run's folder as version 0.2.0 left it still opens and goes on, although defaults have changed since."""

import json
import shutil
from pathlib import Path

import pytest

from prime_megatron.cli import main
from tests.jobs import Forked
from tests.toy import read_metrics

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version0.2", tmp_path / "copy"))
    shutil.copytree(FIXTURES / "format1/model", "model")
    shutil.copy(FIXTURES / "format1/train.jsonl", ".")


def test_it_reports_exports_and_evaluates():
    assert main(["report", "run"]) == 0 and '"val/acc":[[0,0.3125],[2,0.4375]]' in Path("run/report.html").read_text()
    assert main(["export", "run", "out"]) == 0
    assert Path("out/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()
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
