"""Checkpoints that are written in the background, the best model, and side records on a full disk."""

import json
import os
import shutil
import signal

import pytest
import torch

from prime_megatron.runs.checkpoints import Checkpoints
from tests.faults import crash, die_before, fault, print_to, send, slow_writer, touch, touch_soon, wait_for
from tests.jobs import Forked, train
from tests.toy import make_toy, read_metrics, read_weights

# The held-out accuracy is whatever the file says when the evaluation runs.
SCRIPTED = """
from pathlib import Path

def score(data_source, solution_str, ground_truth, extra_info=None):
    if data_source.endswith("train"):
        return float(solution_str.count("a") > solution_str.count("b"))
    log = Path({run!r}, "metrics.jsonl")
    step = len(log.read_text().splitlines()) if log.exists() else 0
    return {{"score": {accuracies}[step], "acc": {accuracies}[step]}}
"""
EVERY_STEP = ["run.total_steps=3", "checkpoint={every_steps: 1, keep: 3}", "data.val_files=[]", "algorithm.name=grpo"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def scripted(run, accuracies):
    """Overrides for a run whose evaluations, from step 0 on, give these accuracies."""
    (file := run.with_name("scripted.py")).write_text(SCRIPTED.format(run=str(run), accuracies=accuracies))
    settings = [f"run={{total_steps: {len(accuracies) - 1}, eval_every_steps: 1}}", "eval.n=8"]
    return [*settings, f"reward.function={file}:score", "algorithm.name=grpo"]


def best(run):
    return json.loads((run / "best_model/best.json").read_text())


def tensor_files(run):
    return {path.relative_to(run): path.read_bytes() for path in run.glob("checkpoints/*/*/*/*.distcp")}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_checkpoint_holds_its_own_step_although_training_has_gone_on(toy, tmp_path, ranks):
    settings, free = [*EVERY_STEP, "checkpoint.every_steps=2", "run.total_steps=4"], tmp_path / "free"
    train(toy, tmp_path / "waiting", *settings, "checkpoint.in_background=false", ranks=ranks).wait()
    # The write of step 2 gets no further than the weights until step 3 has changed every tensor.
    faults = [fault("rollout", 1, slow_writer, free), fault("rollout", 4, touch, free)]
    train(toy, tmp_path / "run", *settings, ranks=ranks, faults=faults).wait()
    assert Checkpoints(tmp_path / "run").steps() == [4, 2]
    assert tensor_files(tmp_path / "run") == tensor_files(tmp_path / "waiting")


def test_a_kill_during_the_write_leaves_the_checkpoint_before(toy, tmp_path):
    faults = [fault("checkpoint", 2, slow_writer, tmp_path / "never")]
    faults += [fault("rollout", 3, wait_for, tmp_path / "checkpoints/partial/policy/weights/.metadata")]
    settings = [*EVERY_STEP, "checkpoint.keep=1"]
    train(toy, tmp_path, *settings, faults=[*faults, fault("rollout", 3, send, signal.SIGKILL)]).wait(-signal.SIGKILL)
    text = train(toy, tmp_path, *settings).wait().text
    assert "The last save was cut short" in text and "Continuing from the checkpoint of step 1" in text
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("action", "argument", "status"),
    [(crash, "now", 1), pytest.param(send, signal.SIGTERM, 0, marks=pytest.mark.slow)],
    ids=["exception", "SIGTERM"],
)
def test_the_write_under_way_is_finished_before_the_job_ends(toy, tmp_path, action, argument, status):
    free, run = tmp_path / "free", tmp_path / "run"
    faults = [fault("rollout", 1, slow_writer, free), fault("rollout", 2, touch_soon, free)]
    train(toy, run, *EVERY_STEP, ranks=2, faults=[*faults, fault("rollout", 2, action, argument, rank=1)]).wait(status)
    assert os.listdir(run / "checkpoints") == ["step_000001"] and Checkpoints(run).newest(pytest.fail).step == 1


def test_a_run_that_collapses_keeps_its_best_checkpoint_and_model_and_says_so(toy, tmp_path):
    run = tmp_path / "run"
    settings = [*scripted(run, [0.5, 0.75, 1.0, 0.0, 0.0]), "checkpoint.keep=1"]
    text = train(toy, run, *settings).wait().text
    assert Checkpoints(run).steps() == [4, 2] and best(run) == {"step": 2, "val/acc": 1}
    Forked("export", run / "checkpoints/step_000002", tmp_path / "exported").wait()
    torch.testing.assert_close(read_weights(run / "best_model"), read_weights(tmp_path / "exported"), rtol=0, atol=0)
    for said in (
        f"{run}/model is the collapsed one: the collapse began at step 3",
        f"The best model is {run}/best_model: from step 2, held-out accuracy 100.0%.",
        f"set run.start_from={run}/checkpoints/step_000002.",
    ):
        assert said in text and said in (run / "report.html").read_text()


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("step_000002", ".best_model.old.partial")),
        "best_model",
    ],
)
def test_no_kill_lets_a_worse_model_take_the_place_of_the_best(toy, tmp_path, name):
    run = tmp_path / "run"
    settings = [*scripted(run, [0.25, 0.5, 1.0, 0.75]), "checkpoint.keep=1"]
    train(toy, run, *settings, faults=[fault("checkpoint", 2, die_before, name)]).wait(-signal.SIGKILL)
    train(toy, run, *settings).wait()
    assert best(run) == {"step": 2, "val/acc": 1} and Checkpoints(run).steps() == [3, 2]
    assert [path.name for path in run.glob("*best_model*")] == ["best_model"]


@pytest.mark.slow
def test_a_best_model_from_dropped_steps_is_set_aside(toy, tmp_path):
    run = tmp_path / "run"
    settings = [*scripted(run, [0.25, 0.5, 1.0]), "run.total_steps=2"]
    train(toy, run, *settings).wait()
    weights = (run / "best_model/model.safetensors").read_bytes()
    (run / "checkpoints/step_000002/checkpoint.json").write_text("damaged")
    assert "was from step 2, which this run takes again" in train(toy, run, *settings, "run.total_steps=1").wait().text
    assert best(run) == {"step": 1, "val/acc": 0.5}
    assert (run / "best_model_dropped_step_000002/model.safetensors").read_bytes() == weights

    for name in ("checkpoints", "model"):
        shutil.rmtree(run / name)
    train(toy, run, *settings, faults=[fault("rollout", 1, send, signal.SIGTERM)]).wait()
    assert best(run)["step"] == 0 and (run / "best_model_dropped_step_000001/model.safetensors").exists()


def test_side_records_that_cannot_be_written_do_not_end_the_run(toy, tmp_path):
    for name in ("rollouts", "samples"):  # a file where the folder should be fails every write, as a full disk does
        (tmp_path / name).touch()
    (tmp_path / ".lock").touch()
    full_log = [fault("rollout", 3, print_to, "/dev/full"), fault("checkpoint", 3, print_to, "/dev/null")]
    job = train(toy, tmp_path, *EVERY_STEP, "tracking.dump_rollouts=parquet", faults=full_log).wait()
    assert job.text.count("Dumps are left out") == job.text.count("Samples are left out") == 1
    assert (tmp_path / "FINISHED").exists() and len(read_metrics(tmp_path)) == 3
