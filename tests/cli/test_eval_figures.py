"""What `eval` prints says what it rests on."""

import json

import pandas as pd
import pytest

from prime_megatron.config import dump_config, load_config
from prime_megatron.config.loading import CONFIG_HEADER
from prime_megatron.rewards.statistics import print_summary, summarise
from prime_megatron.rewards.task import Grade
from tests.jobs import Forked
from tests.toy import make_toy


def test_a_greedy_runs_samples_differ_and_its_skipped_prompts_show(tmp_path):
    toy, run = make_toy(tmp_path), tmp_path / "run"
    rows = [{"question": "1" * length, "answer": "1", "data_source": source} for source, length in
            [("short", 2), ("short", 3), ("short", 30), ("long", 40)]]  # fmt: skip
    (tmp_path / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run.mkdir()
    (run / "config.yaml").write_text(CONFIG_HEADER + dump_config(load_config(toy, ["eval.temperature=0"])))
    text = Forked("eval", run, f"model.path={tmp_path / 'model'}", "eval.n=8", "rollout.temperature=0.5").wait().text
    [out] = run.glob("eval/*")
    responses = pd.read_json(out / "responses.jsonl", lines=True)
    assert responses.response.nunique() > 8 and "sampled at temperature 1;" in text
    assert text.count("no effect") == 1 and "rollout.temperature has no effect: `eval` samples with" in text
    assert "long 0 of 1 - - - short 2 of 3 " in text and " all 2 of 4 " in text
    assert f"With them counted as wrong, avg@8 is {100 * responses.acc.sum() / 32:.1f}." in text
    assert json.loads((out / "summary.json").read_text())["skipped_prompts"] == {"short": 1, "long": 1}


def test_scores_without_an_accuracy_get_a_mean_and_students_interval(capsys):
    summary = summarise([("x", [Grade(score, None, "graded")] * 2) for score in (2, 3, 4, 5, 6)])
    row = summary["all"]
    assert (row.accuracy, row.pass_at_k, row.majority, row.pass_at) == (None, None, None, {})
    assert (row.score.value, row.score.high) == pytest.approx((4, 4 + 2.776 * 0.5**0.5), abs=0.01)
    print_summary(summary)
    out = capsys.readouterr().out
    assert "4 (2.037 to 5.963)" in out and "avg@" not in out and "return `acc`" in out
