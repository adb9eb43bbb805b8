"""Ranks that only generate, in real processes."""

import json
import os
import re
import signal

import pytest
import torch

from tests.faults import crash, fault, send
from tests.jobs import Forked, Started, train, wait_until
from tests.toy import make_toy, read_metrics, read_weights

pytestmark = pytest.mark.slow

COMMON = ["data.max_response_length=40", "run={total_steps: 5, eval_every_steps: 3}", "rollout.max_sequences=16"]
AHEAD = [*COMMON, "rollout={ranks: 1, max_staleness: 2}"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("rollout_ranks"))


@pytest.fixture(scope="module")
def unbroken(toy):
    train(toy, toy.parent / "unbroken", *AHEAD, ranks=2).wait()
    return toy.parent / "unbroken"


def assert_same(run, other, tolerance=0):
    for ours, theirs in zip(read_metrics(run), read_metrics(other), strict=True):
        assert ours == pytest.approx(theirs, rel=10 * tolerance, abs=tolerance)
    for name in ("model", "reward_model"):
        torch.testing.assert_close(read_weights(run / name), read_weights(other / name), rtol=0, atol=tolerance)


def test_without_staleness_the_result_is_that_of_one_rank(toy, tmp_path):
    settings = [*COMMON, "run.total_steps=2", "tracking.dump_rollouts=jsonl"]
    train(toy, tmp_path / "one", *settings).wait()
    train(toy, tmp_path / "four", *settings, "rollout.ranks=2", "parallel.tensor=2", ranks=4).wait()
    assert_same(tmp_path / "four", tmp_path / "one", 2e-5)
    for name in ("train/step_000002.jsonl", "val/step_000002.jsonl"):
        ours, theirs = ((tmp_path / run / "rollouts" / name).read_text().splitlines() for run in ("four", "one"))
        for row, expected in zip(map(json.loads, ours), map(json.loads, theirs), strict=True):
            for column in ("log_probs", "advantages", "process_rewards"):  # the layouts round differently
                assert row.pop(column) == pytest.approx(expected.pop(column), abs=2e-5)
            assert row == expected


def test_they_work_a_step_ahead_and_the_training_layout_changes_nothing(toy, unbroken, tmp_path):
    steps = read_metrics(unbroken)[1:]
    assert [each["rollout/stale_fraction"] for each in steps] == [0, 1, 1, 1, 1]
    assert max(each["rollout/staleness"] for each in steps) == 2
    train(toy, tmp_path, *AHEAD, "parallel.pipeline=2", ranks=3).wait()
    assert_same(tmp_path, unbroken, 2e-5)
    assert "has finished its 5 steps" in train(toy, tmp_path, *AHEAD, ranks=2).wait().text


@pytest.mark.parametrize(
    ("phase", "entry", "rank"), [("policy_update", 2, 0), ("rollout", 3, 1), ("eval", 2, 1), ("rollout", 1, 1)]
)
def test_a_signal_to_either_side_saves_a_run_that_resumes_exactly(toy, unbroken, tmp_path, phase, entry, rank):
    job = train(toy, tmp_path, *AHEAD, ranks=2, faults=[fault(phase, entry, send, signal.SIGTERM, rank)]).wait()
    assert "Stopped after step" in job.text
    train(toy, tmp_path, *AHEAD, ranks=2).wait()
    assert_same(tmp_path, unbroken)


def saved_steps(run):
    return [int(path.name.removeprefix("step_")) for path in (run / "checkpoints").glob("step_*")]


@pytest.mark.parametrize(("phase", "entry", "rank", "saved"), [("policy_update", 2, 0, []), ("rollout", 3, 1, [2])])
def test_a_failure_on_either_side_ends_both(toy, tmp_path, phase, entry, rank, saved):
    job = train(toy, tmp_path, *AHEAD, ranks=2, faults=[fault(phase, entry, crash, "the cause", rank)]).wait(1)
    assert f"during the {phase} phase on rank {rank}" in job.text and job.text.count("Error: the cause") == 1
    assert saved_steps(tmp_path) == saved


@pytest.mark.parametrize(("phase", "entry", "rank"), [("rollout", 3, 3), ("sync", 4, 2)])
def test_when_one_is_killed_the_others_save_and_name_it(toy, tmp_path, phase, entry, rank):
    """Nothing signals the others here, as when the rank was on another node. Both faults strike in step 3."""
    settings = [*COMMON, "rollout.ranks=2"]
    job = train(toy, tmp_path, *settings, ranks=4, faults=[fault(phase, entry, send, signal.SIGKILL, rank)]).wait(None)
    assert job.statuses == [-signal.SIGKILL if each == rank else 1 for each in range(4)]
    assert re.fullmatch(f"Error: a rollout rank has died: rank {rank} on .* was killed.*", job.output.splitlines()[-1])
    assert "Traceback" not in job.text and saved_steps(tmp_path) == [2]
    assert f"A rollout rank is lost (rank {rank} on" in (tmp_path / "warnings.jsonl").read_text()


def test_the_launcher_leaves_them_time_to_finish_the_step_and_the_run_goes_on(toy, tmp_path):
    """torchrun would send SIGTERM at once, which the training rank would report, and SIGKILL 30 s later."""
    kill = fault("rollout", 3, send, signal.SIGKILL, 1)
    job = Started("-m", "prime_megatron", "train", toy, f"run.dir={tmp_path}", *AHEAD, "--nproc", 2, faults=[kill])
    assert job.wait(137).output.splitlines()[-1].startswith("Error: rank 1 was killed by SIGKILL")
    assert "A second Ctrl-C" not in job.text and saved_steps(tmp_path) == [2]
    train(toy, tmp_path, *AHEAD, ranks=2).wait()
    assert [record["step"] for record in read_metrics(tmp_path)] == [0, 1, 2, 3, 4, 5]


def test_a_frozen_rollout_rank_is_a_stall(toy, tmp_path):
    freeze = fault("rollout", 2, send, signal.SIGSTOP, 1)
    job = train(toy, tmp_path, *AHEAD, "run.stall_timeout_minutes=0.2", ranks=2, faults=[freeze])
    wait_until(lambda: job.statuses[0] is not None)
    os.kill(job.pids[1], signal.SIGCONT)
    assert "no progress for 0.2 minutes" in job.wait(1).text


@pytest.mark.parametrize("command", ["train", "doctor"])
def test_some_rank_has_to_train(toy, command):
    assert "leaves none of this job's 1 rank(s) to train" in Forked(command, toy, *AHEAD).wait(2).text


def test_doctor_trains_through_them(toy):
    output = Forked("doctor", toy, *AHEAD, "parallel.tensor=2", ranks=3).wait().output
    assert re.search(r"ok +rollout ranks +2 steps on 2 × CPU \(tensor 2.*, 1 generating", output)
