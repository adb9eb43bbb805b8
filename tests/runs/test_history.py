"""Which model is the best, and what is never compared."""

import resource
import signal

import pytest

from prime_megatron.runs.history import History
from prime_megatron.runs.metrics import Journal
from tests.runs.folders import make_config, open_log, read_jsonl


def history_of(starts=(), **curves):
    history = History(starts)
    for step in range(max(map(len, curves.values()))):
        figures = {name.replace("_", "/"): curve[step] for name, curve in curves.items() if curve[step] is not None}
        history.add({"step": step, **figures})
    return history


def test_the_best_evaluation_is_the_earliest_of_the_highest_or_of_the_lowest_losses():
    assert history_of(val_acc=[0.1, 0.5, 0.5, 0.2]).best_evaluation(range(4)) == (1, "val/acc", 0.5)
    assert history_of(val_loss=[3.0, 1.0, 0.5, 2.0]).best_evaluation([0, 1, 3]) == (1, "val/loss", 1.0)
    lost_its_accuracy = history_of(val_acc=[1.0, None, None], val_score=[1.0, 4.0, 3.0])
    assert lost_its_accuracy.best_evaluation(range(3)) == (1, "val/score", 4.0)


def test_without_evaluations_the_checkpoint_before_a_sudden_collapse_survives_every_pruning():
    history, kept = History(), set()
    for step, accuracy in enumerate([0.2, 0.4, 0.6, 0.8, *[0.0] * 20], 1):  # the update of step 4 breaks the model
        history.add({"step": step, "reward/acc": accuracy})
        kept = {step, *history.best_checkpoints(kept | {step})}
    assert kept == {3, 24}


def test_a_checkpoint_between_two_evaluations_is_judged_by_its_training_accuracy():
    history = history_of(reward_acc=[None, 0.1, 0.2, 0.9, 0.0, 0.0], val_acc=[0.1, None, None, None, None, 0.0])
    assert history.best_checkpoints([1, 2, 3, 5]) == [5, 2]


def test_no_figure_is_compared_with_one_of_another_period():
    history = history_of([2], val_acc=[0.8, 0.9, 0.0, 0.1], val_responses=[500] * 4)
    assert history.best_evaluation(range(4)).step == 3 and history.best_checkpoints([1, 2, 3]) == [3, 1]
    assert history.collapse_step() is None
    assert history.summary.held_out_lines() == [
        "Held-out accuracy: 0.0% at step 2, 10.0% at step 3 (+10.0 points).",
        "Before the validation set or its grading changed, and not comparable: "
        "Held-out accuracy: 80.0% before training, 90.0% at step 1 (+10.0 points).",
    ]
    assert history_of(val_acc=[0.8, 0.9, 0.0, 0.1], val_responses=[500] * 4).collapse_step() == 2


@pytest.mark.parametrize(
    ("accuracies", "began"), [([0.6] * 20 + [0.0] * 10, 20), ([0.6] * 20 + [0.0] * 10 + [0.6] * 10, None)]
)
def test_a_run_that_has_recovered_is_not_called_collapsed(accuracies, began):
    assert history_of(reward_acc=accuracies).collapse_step() == began


def test_a_warning_alone_does_not_make_a_model_the_collapsed_one():
    entropy = [1.0] * 20 + [0.01] * 10
    assert history_of(actor_entropy=entropy, reward_acc=[0.5] * 30).collapse_step() is None


def test_a_score_is_never_printed_as_an_accuracy(tmp_path, capsys):
    log = open_log(make_config(tmp_path / "run"), None, 1)
    log.record(0, {"val/score": 1.0, "val/acc": 1.0})
    capsys.readouterr()
    log.record(1, {"val/score": 3.5, "reward/score": 3.25, "val/overlong_prompts": 7})
    log.close("Finished.")
    out = capsys.readouterr().out.replace(str(tmp_path), "")
    assert "score 3.25  held-out score 3.5" in out and "1 before training, 3.5 at step 1 (+2.5)." in out
    assert "accuracy" not in out and "leave out 7 prompts" in out


def test_lines_that_found_the_disk_full_are_written_once_there_is_room(tmp_path):
    log = open_log(make_config(run := tmp_path / "run"), None, 3)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        log.record(1, {"reward/acc": 0.5})
        log.record(2, {"reward/acc": 0.5})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(Journal(run / "metrics.jsonl"))
    log.record(3, {"reward/acc": 0.5})
    log.close("Finished.")
    assert [record["step"] for record in read_jsonl(run / "metrics.jsonl")] == [1, 2, 3]
    [warning] = read_jsonl(run / "warnings.jsonl")
    assert "metrics.jsonl" in warning["message"] and "Training goes on" in warning["message"]


def test_a_dump_does_not_take_the_room_of_the_next_checkpoint(tmp_path):
    log, written = open_log(make_config(run := tmp_path / "run"), None, 2), []
    for step, log.reserved_bytes in [(1, 2**62), (2, 0)]:
        log.save_dump(step, lambda: written.append(log.reserved_bytes))
    assert written == [0] and "too little room for a checkpoint" in read_jsonl(run / "warnings.jsonl")[0]["message"]
