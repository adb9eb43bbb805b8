"""How a job ends when something goes wrong. Every `wait` also checks that no process outlives the job."""

import os
import shutil
import signal
import subprocess

import pytest

from prime_megatron.runs.checkpoints import Checkpoints
from tests.faults import (
    break_pipe,
    crash,
    exhaust_memory,
    fault,
    fill_disk,
    hold,
    limit_file_size,
    send,
    spoil_gradient,
    wait_for,
)
from tests.jobs import TORCHRUN, Forked, Started, train, wait_until
from tests.toy import make_toy, read_metrics, read_weights

CRASH_ON_RANK_1 = [fault("policy_update", 1, crash, "only here", rank=1)]
EVERY_STEP = ["run.total_steps=3", "checkpoint.every_steps=1", "checkpoint.keep=1"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def with_nproc(toy, run_dir, *overrides, faults=()):
    return Started("-m", "prime_megatron", "train", toy, "--nproc", 2, f"run.dir={run_dir}", *overrides, faults=faults)


def with_torchrun(toy, run_dir, *overrides, faults=()):
    return Started(*TORCHRUN, 2, "-m", "prime_megatron", "train", toy, f"run.dir={run_dir}", *overrides, faults=faults)


def last_line(job):
    return job.output.rstrip("=\n ").splitlines()[-1].strip()  # torchrun rules off its summary


@pytest.mark.parametrize("start", [with_nproc, with_torchrun])
@pytest.mark.slow
def test_an_exception_on_rank_1_is_the_last_thing_printed(toy, tmp_path, start):
    job = start(toy, tmp_path, faults=CRASH_ON_RANK_1).wait(1)
    assert last_line(job) == "ZeroDivisionError: only here"
    assert "during the policy_update phase on rank 1" in job.output and "in crash" in job.output
    assert "Stopping, and saving" not in job.output and "Connection" not in job.output
    assert Checkpoints(tmp_path).steps() == []


def test_the_other_ranks_end_without_a_launchers_help(toy, tmp_path):
    job = train(toy, tmp_path, "parallel.pipeline=2", ranks=4, faults=CRASH_ON_RANK_1).wait(1)
    assert job.output.count("Traceback") == 1 and "ZeroDivisionError: only here" in job.output


def test_a_mistake_that_all_ranks_find_is_one_message(toy, tmp_path):
    job = train(toy, tmp_path, f"data.train_files=[{tmp_path / 'none.jsonl'}]", ranks=2).wait(2)
    assert len(job.output.splitlines()) == 1 and "none.jsonl" in job.output


@pytest.mark.slow
def test_a_second_job_is_refused_until_the_first_dies_with_its_launcher(toy, tmp_path):
    run, held = tmp_path / "run", tmp_path / "held"
    first = with_nproc(toy, run, faults=[fault("policy_update", 2, hold, held)])
    first.wait_for(held)
    second = train(toy, run).wait(2)
    assert second.output.startswith(f"Error: {run} is in use by process ")
    assert len(second.output.splitlines()) == 1
    os.kill(first.pids[0], signal.SIGKILL)
    first.wait(-signal.SIGKILL)
    train(toy, run).wait()
    assert [record["step"] for record in read_metrics(run)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [(signal.SIGINT, signal.SIGINT, 130), (signal.SIGINT, signal.SIGTERM, 130), (signal.SIGTERM, signal.SIGTERM, 0)],
    ids=["Ctrl-C twice", "as torchrun passes that on", "a scheduler and torchrun"],
)
def test_only_a_second_ctrl_c_exits_at_once(toy, tmp_path, first, second, status):
    run, held = tmp_path / "run", tmp_path / "held"
    job = train(toy, run, faults=[fault("policy_update", 1, hold, held)])
    job.wait_for(held)
    os.kill(job.pids[0], first)
    wait_until(lambda: "A second Ctrl-C" in job.output)
    os.kill(job.pids[0], second)
    if status == 0:
        held.unlink()
    job.wait(status)
    assert Checkpoints(run).steps() == ([] if status else [1])  # never the reward model a step ahead of the policy


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_finishes_the_update_and_saves(toy, tmp_path):
    run, held = tmp_path / "run", tmp_path / "held"
    job = with_nproc(toy, run, faults=[fault("policy_update", 1, hold, held)])
    job.wait_for(held)
    os.killpg(job.pids[0], signal.SIGINT)
    held.unlink()
    assert "Stopped after step 1" in job.wait().text and "Traceback" not in job.output
    assert Checkpoints(run).steps() == [1]


@pytest.mark.slow
def test_a_stalled_rank_ends_the_job_and_the_phase_is_named(toy, tmp_path):
    stall = [fault("policy_update", 1, send, signal.SIGSTOP, rank=1)]
    job = with_nproc(toy, tmp_path, "run.stall_timeout_minutes=0.15", faults=stall).wait(1)
    assert "no progress for 0.15 minutes" in last_line(job) and "policy_update phase" in last_line(job)


def test_out_of_memory_names_the_phase_and_what_to_lower(toy, tmp_path):
    for phase, key in [("reward_update", "max_tokens_per_micro_batch"), ("rollout", "rollout.max_sequences")]:
        job = train(toy, tmp_path, faults=[fault(phase, 1, exhaust_memory)]).wait(1)
        assert f"out of memory during the {phase} phase" in last_line(job) and key in last_line(job)
        assert "Traceback" not in job.output


def test_a_nan_on_one_rank_skips_the_update_on_all(toy, tmp_path):
    nans = [fault("policy_update", 1, spoil_gradient, rank=1), fault("reward_update", 2, spoil_gradient, rank=1)]
    settings = ["parallel.pipeline=2", "checkpoint.every_steps=1", "actor.weight_decay=0.1"]
    train(toy, tmp_path / "run", *settings, ranks=2, faults=nans).wait()
    skipped = [
        (each["actor/skipped_updates"], each["rm/skipped_updates"]) for each in read_metrics(tmp_path / "run")[1:]
    ]
    assert skipped == [(1, 0), (0, 1)]
    first = tmp_path / "run/checkpoints/step_000001"
    for model, unchanged in [("policy", toy.parent / "model"), ("reward_model", tmp_path / "run/reward_model")]:
        Forked("export", first, tmp_path / model, "--model", model).wait()
        assert all(each.equal(read_weights(unchanged)[name]) for name, each in read_weights(tmp_path / model).items())


def test_several_nans_in_a_row_stop_the_run_even_across_a_resume(toy, tmp_path):
    run, nans = tmp_path / "run", [fault("policy_update", None, spoil_gradient)]
    train(toy, run, faults=nans).wait()
    job = train(toy, run, *EVERY_STEP, faults=nans).wait(1)
    assert last_line(job).startswith("Error: 3 updates in a row had a non-finite")
    assert Checkpoints(run).steps() == [2]
    start = read_weights(toy.parent / "model")
    assert all(tensor.equal(start[name]) for name, tensor in read_weights(run / "model").items())


def test_a_write_that_fails_on_one_rank_leaves_the_last_checkpoint_whole(toy, tmp_path):
    limit = [fault("checkpoint", 3, limit_file_size, 20_000, rank=1)]
    job = train(toy, tmp_path, *EVERY_STEP, ranks=2, faults=limit).wait(1)
    assert "Cannot save step 2" in job.text and "The checkpoint of step 1 is whole" in job.text
    assert "Traceback" not in job.output
    assert "Continuing from the checkpoint of step 1" in train(toy, tmp_path, *EVERY_STEP).wait().text


def test_a_full_disk_leaves_the_last_checkpoint_whole(toy, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && { "$@"; status=$?; cp -r "$0/run" "$0/.."; exit $status; }'
    wrapper = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, str(disk)]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a small file system")
    arguments = ["-m", "prime_megatron", "train", toy, f"run.dir={disk / 'run'}", *EVERY_STEP]
    faults = [fault("rollout", 2, wait_for, disk / "run/checkpoints/step_000001"), fault("rollout", 2, fill_disk, disk)]
    job = Started(*arguments, "data.val_files=[]", faults=faults, wrapper=wrapper).wait(1)
    assert last_line(job).startswith("Error: Cannot save step 2") and "Make room" in last_line(job)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_000001"]
    assert Checkpoints(tmp_path / "run").newest(pytest.fail).step == 1


def test_a_run_saves_although_ctrl_c_ended_the_reader_of_its_output(toy, tmp_path):
    faults = [fault("policy_update", 1, break_pipe), fault("policy_update", 1, send, signal.SIGINT)]
    train(toy, tmp_path, faults=faults).wait()
    assert Checkpoints(tmp_path).steps() == [1]


def test_torchrun_ends_with_a_mistake_in_the_config(toy, tmp_path):
    assert "Error: unknown key actor.lrr" in last_line(with_torchrun(toy, tmp_path, "actor.lrr=1").wait(1))
