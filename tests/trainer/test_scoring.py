"""`score` against transformers, and `eval` with a reward model."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.cli.export import export
from prime_megatron.cli.preflight import config_for
from prime_megatron.config import load_config
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import join_world
from prime_megatron.errors import UserError
from prime_megatron.trainer.prm import train_prm
from prime_megatron.trainer.scoring import add_best_of_n, score
from tests.jobs import Forked
from tests.ranks import on_ranks
from tests.toy import make_toy, read_metrics, train_toy

STEPS = [["a" * (1 + number % 3), "b1", "ab=2", "3"][: 1 + number % 4] for number in range(9)]
ROWS = [
    {"id": f"a-{number}", "problem": f"{number % 4}1", "steps": steps, "label": number % (len(steps) + 1) - 1}
    for number, steps in enumerate(STEPS)
]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("score"))
    make_toy(config.parent / "other", seed=5)
    (config.parent / "bench.json").write_text(json.dumps(ROWS, indent=1))
    return config


def settings(toy, run, kind):
    folder = Path(toy).parent
    model = folder / {"prm": "prm", "implicit": "other/model"}[kind]
    data = f"data.val_files={folder / 'bench.json'}"
    reference = [f"reward_model.ref_path={folder / 'model'}"] if kind == "implicit" else []
    return [f"run.dir={run}", f"reward_model.path={model}", *reference, data, "actor.max_tokens_per_micro_batch=30"]


def read_rows(folder):
    return [json.loads(line) for line in (folder / "score/solutions.jsonl").read_text().splitlines()]


@torch.no_grad()
def expected_scores(toy, kind, rows=ROWS):
    if kind == "prm":
        model = transformers.AutoModelForTokenClassification.from_pretrained(toy.parent / "prm")
        encode = transformers.PreTrainedTokenizerFast.from_pretrained(toy.parent / "prm").encode
        for row in rows:
            texts = [
                row["problem"] + "=" + "\n".join(row["steps"][: end + 1]) + "\n" for end in range(len(row["steps"]))
            ]
            chances = [model(torch.tensor([encode(text)])).logits[0, -1].softmax(0) for text in texts]
            yield [float(right - wrong) for wrong, right in chances]
        return
    models = [transformers.AutoModelForCausalLM.from_pretrained(toy.parent / name) for name in ("other/model", "model")]
    encode = transformers.PreTrainedTokenizerFast.from_pretrained(toy.parent / "model").encode
    for row in rows:
        ids = torch.tensor(encode(row["problem"] + "=" + "\n\n".join(row["steps"])))
        own, reference = (each(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]) for each in models)
        counts = [len(step) + 2 for step in row["steps"][:-1]] + [len(row["steps"][-1])]
        yield [0.05 * float(part.sum()) for part in (own - reference)[len(row["problem"]) :].split(counts)]


def assert_scores(toy, run, kind):
    rows = read_rows(run)
    assert [(row["id"], row["label"]) for row in rows] == [(row["id"], row["label"]) for row in ROWS]
    for row, expected in zip(rows, expected_scores(toy, kind), strict=True):
        assert row["step_scores"] == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("kind", ["prm", "implicit"])
def test_scores_equal_transformers(toy, tmp_path, kind):
    job = Forked("score", toy, *settings(toy, tmp_path, kind)).wait()
    assert_scores(toy, tmp_path, kind)
    summary = json.loads((tmp_path / "score/summary.json").read_text())
    [figures] = summary.values()
    assert f"F1 {figures['f1']:.1%}" in job.text and "labelled wrong" in (tmp_path / "score/report.html").read_text()


def in_layouts(toy, folder):
    for name in ("tensor", "pipeline"):
        for kind in ("prm", "implicit"):
            score(
                load_config(toy, [*settings(toy, Path(folder, name, kind), kind), f"parallel.{name}=2"]), Supervision()
            )


@pytest.mark.slow
def test_every_layout_equals_transformers(toy, tmp_path):
    on_ranks(2, in_layouts, toy, tmp_path)
    for name in ("tensor", "pipeline"):
        for kind in ("prm", "implicit"):
            assert_scores(toy, tmp_path / name / kind, kind)


@pytest.mark.parametrize("kind", ["prm", "implicit"])
def test_late_steps_are_read_in_windows_and_an_overlong_one_has_no_score(toy, tmp_path, kind, capsys):
    rows = [{"problem": "31", "steps": ["a", "b1", "ab=2" * 3, "3"], "label": -1}]
    rows.append({"problem": "31", "steps": ["ab=2" * 3], "label": -1})
    (tmp_path / "long.json").write_text(json.dumps(rows))
    more = [f"data.val_files={tmp_path / 'long.json'}", "reward_model.max_length=10"]
    [figures] = score(load_config(toy, [*settings(toy, tmp_path, kind), *more]), Supervision()).values()
    start, window = expected_scores(toy, kind, [rows[0], {"problem": "31", "steps": ["3"]}])
    expected = [*start[:2], None, *window]
    assert [row["step_scores"] for row in read_rows(tmp_path)] == [pytest.approx(expected, abs=2e-5), [None]]
    assert figures["correct_solutions"] == 1 and "2 steps have no score" in capsys.readouterr().out


def test_a_function_is_scored_in_place_of_the_prm(toy, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def judge(question, steps):\n    return [-1 if s == 'b1' else 1 for s in steps]")
    own = [*settings(toy, tmp_path, "prm"), f"reward_model.function={tmp_path / 'own.py'}:judge"]
    [figures] = score(config_for("score", str(toy), own), Supervision()).values()
    assert [row["step_scores"] for row in read_rows(tmp_path)] == [[1, -1, 1, 1][: len(steps)] for steps in STEPS]
    # It names step 1 wherever there is one: that is four of the six errors, and the three right rows have one step.
    assert [row["label"] for row in ROWS] == [-1, 0, 1, 2, -1, 1, 1, 1, -1]
    assert figures["f1"] == pytest.approx(0.8)
    assert "F1 80.0%, first error found 66.7% of 6, right ones passed 100.0% of 3" in capsys.readouterr().out


def test_only_a_model_that_is_known_to_be_one_is_an_implicit_prm(toy, tmp_path):
    def scores(model, *more):
        own = [*settings(toy, tmp_path, "prm"), f"reward_model.path={model}", *more]
        score(load_config(toy, own), Supervision())
        return [row["step_scores"] for row in read_rows(tmp_path)]

    run = train_toy(toy, tmp_path / "prime", "run.total_steps=1", "data.val_files=[]")
    for model in (toy.parent / "other/model", run / "model"):
        with pytest.raises(UserError, match=r"no PRIME run's reward model.*reward_model\.ref_path"):
            scores(model)
    expected = scores(run / "reward_model", f"reward_model.ref_path={toy.parent / 'model'}")
    export(run, tmp_path / "exported", "reward_model")
    for model in (run / "reward_model", tmp_path / "exported"):  # against its own reference, not the config's policy
        assert scores(model, f"model.path={toy.parent / 'other/model'}") == expected


def test_a_model_that_is_its_own_reference_is_refused(toy, tmp_path):
    same = [*settings(toy, tmp_path, "implicit"), f"reward_model.ref_path={toy.parent / 'other/model'}"]
    with pytest.raises(UserError, match="equals its reference"):
        score(load_config(toy, same), Supervision())


def train_then_score(toy, tmp_path, file, *overrides):
    common = [f"run.dir={tmp_path}", f"data={{train_files: '{file}', val_files: '{file}'}}", *overrides]
    training = "prm_training={solutions_per_step: 8, head_steps: 1, head_lr: 0.05, lr: 0.003}"
    train_prm(load_config(toy, [*common, training, "run.total_steps=8"]), Supervision())
    [figures] = score(
        load_config(toy, [*common, f"reward_model.path={tmp_path / 'reward_model'}"]), Supervision()
    ).values()
    assert figures["f1"] == pytest.approx(read_metrics(tmp_path)[-1]["val/f1"])
    return figures


def test_train_prm_reads_processbench_and_gives_the_same_f1(toy, tmp_path):
    assert 0 < train_then_score(toy, tmp_path, toy.parent / "bench.json")["f1"] <= 1


@pytest.mark.slow
def test_a_prm_of_prm800k_is_scored(toy, tmp_path):
    if not (data := os.environ.get("PRIME_MEGATRON_TEST_DATA")):
        pytest.skip("needs PRIME_MEGATRON_TEST_DATA")
    from tests.tiny import save_tiny

    save_tiny(tmp_path / "base")
    file = Path(data, "prm800k_raw_examples.jsonl")
    figures = train_then_score(toy, tmp_path / "run", file, f"model.path={tmp_path / 'base'}")
    assert figures["solutions"] == len(read_rows(tmp_path / "run")) > 10 and figures["step_auc"] is not None


def test_eval_with_a_reward_model_adds_best_of_n(toy, tmp_path):
    job = Forked("eval", toy, f"run.dir={tmp_path}", "eval.n=4", f"reward_model.path={toy.parent / 'prm'}").wait()
    [out] = tmp_path.glob("eval/*")
    summary = json.loads((out / "summary.json").read_text())
    [figures] = summary["best_of_n"].values()
    assert figures["n"] == 4 and figures["pass_at_n"] == pytest.approx(summary["sources"]["all"]["pass_at_k"]["value"])
    rows = read_rows(out)
    best = [max(rows[start : start + 4], key=lambda row: min(row["step_scores"])) for start in range(0, 24, 4)]
    assert figures["best_by_minimum"] == pytest.approx(sum(row["acc"] for row in best) / 6)
    assert "best by minimum" in job.text
    missing = Forked("eval", toy, f"run.dir={tmp_path}", "eval.n=2", "reward_model.path=/no/prm").wait()
    assert "there is no best-of-N" in missing.text


def test_a_function_that_fails_on_evals_rows_costs_only_the_best_of_n(toy, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def judge(steps, extra_info):\n    return extra_info['scores']")
    (tmp_path / "responses.jsonl").write_text(json.dumps({"question": "1", "response": "a", "acc": 1}))
    config = config_for("score", str(toy), [f"reward_model.function={tmp_path / 'own.py'}:judge"])
    join_world()
    add_best_of_n(config, Supervision(), tmp_path)
    assert re.search(r"there is no best-of-N(?s:.*)KeyError: 'scores'", capsys.readouterr().out)
