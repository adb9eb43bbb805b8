"""The shipped scripts on a real two-node SLURM cluster."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from prime_megatron.support.resources import resource_folder
from tests.toy import REWARD, make_toy, read_metrics

pytestmark = pytest.mark.slurm

STEPS = 3
TWO_NODES = ["cluster.nodes=2", "cluster.gpus_per_node=2", "cluster.cpus_per_gpu=1", "cluster.request_gpus=false"]
# The second step's rollout lasts for as long as the file `hold` is there.
HELD_REWARD = """
import pathlib, time
score = compute_score
def compute_score(*args, **kwargs):
    folder = pathlib.Path(__file__).parent
    has_stepped = any(path.read_text().count("\\n") > 1 for path in folder.glob("*/metrics.jsonl"))
    while has_stepped and (folder / "hold").exists():
        time.sleep(0.2)
    return score(*args, **kwargs)
"""


@pytest.fixture
def toy(tmp_path):
    return make_toy(tmp_path)


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def text_of(log):
    return log.read_text() if log.exists() else ""


def test_a_run_stops_at_the_time_limit_is_requeued_and_finishes(cluster, toy):
    folder, run_dir = toy.parent, toy.with_name("""run "a" 'b' #c $d %j""")
    (folder / "reward.py").write_text(REWARD + HELD_REWARD)
    (folder / "hold").touch()
    settings = [f"run.dir={run_dir.name}", f"run.total_steps={STEPS}", "parallel.tensor=2", "checkpoint.every_steps=1"]
    limits = ["cluster.time_limit_minutes=30", "cluster.stop_margin_seconds=600", "reward.function_timeout_seconds=900"]
    job = cluster.submit(toy, *settings, *limits, *TWO_NODES, cwd=folder)
    log = run_dir / f"slurm/{job}.log"

    def wait_until(condition):
        cluster.wait_until(lambda: condition() or cluster.show(job, "RestartCnt") != "0" or cluster.has_ended(job), log)
        assert condition(), text_of(log)

    wait_until((run_dir / "checkpoints/step_000001").exists)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # now within the margin
    wait_until((run_dir / "STOP").exists)  # SLURM looks at its time limits every 30 s
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    (folder / "hold").unlink()

    assert cluster.wait_for(job, log) == "COMPLETED", text_of(log)
    assert cluster.show(job, "RestartCnt") == "1"
    assert "Stopped after step 1" in text_of(log)
    assert "starting on n[1-2] (requeues so far: 1)" in text_of(log)
    assert "Continuing from the checkpoint of step 1" in text_of(log)
    assert [record["step"] for record in read_metrics(run_dir)] == list(range(STEPS + 1))
    assert not (run_dir / "STOP").exists()
    assert (run_dir / "FINISHED").exists() and (run_dir / "model/model.safetensors").exists()


def test_a_job_that_keeps_crashing_is_given_up_unless_it_saves(cluster, toy):
    """`PYTHON` is a program that fails, after it has made a checkpoint's folder on the first attempt."""
    run_dir = toy.with_name("run")
    crash = executable(toy.with_name("crash"), f"mkdir -p '{run_dir}/checkpoints/step_000001'; exit 7")
    name = """a "b" 'c' \\ #d $(touch e) `touch f` %j"""
    options = [f"cluster.environment.PYTHON={crash}", "cluster.max_retries=0", f"cluster.job_name={name}"]
    job = cluster.submit(toy, *TWO_NODES, *options, cwd=toy.parent)
    log = run_dir / f"slurm/{job}.log"
    assert cluster.wait_for(job, log) == "FAILED", text_of(log)
    assert cluster.show(job, "RestartCnt") == "1"
    assert "giving up" in text_of(log)
    assert cluster.show(job, "Name") == name
    assert not toy.with_name("e").exists() and not toy.with_name("f").exists()


@pytest.mark.parametrize(("command", "finished"), [("label", "label/FINISHED"), ("sft", "FINISHED")])
def test_label_and_sft_are_requeued_at_the_time_limit_too(cluster, tmp_path, command, finished):
    """`PYTHON` is a program that saves some work, and waits for STOP in the first attempt. Then it finishes."""
    saving = """echo '"position": 4,' >label/progress.json""" if command == "label" else "mkdir checkpoints/step_000001"
    program = f"""cd run && mkdir -p label checkpoints
[ -z "$SLURM_RESTART_COUNT" ] || exec touch {finished}
{saving}
touch started; until [ -e STOP ]; do sleep 0.2; done"""
    log, script = tmp_path / "log", resource_folder("launch") / "slurm.sbatch"
    variables = f"--export=ALL,MAX_RETRIES=0,PYTHON={executable(tmp_path / 'program', program)}"
    words = ["sbatch", "--parsable", f"--output={log}", variables, script, "run", command, "config.yaml"]
    job = cluster.run(*words, cwd=tmp_path).stdout.strip()
    cluster.wait_until(lambda: (tmp_path / "run/started").exists() or cluster.has_ended(job), log)
    cluster.run("scancel", "--batch", "--signal=USR1", job)  # the warning that comes before the time limit
    assert cluster.wait_for(job, log) == "COMPLETED", text_of(log)
    assert cluster.show(job, "RestartCnt") == "1" and (tmp_path / "run" / finished).exists()


@pytest.mark.parametrize("mistake", ["actor.lrr=1", "--nprocs=2", "data.train_files=none.jsonl"])
def test_a_users_mistake_is_not_requeued(cluster, toy, mistake):
    log, script = toy.with_name("log"), resource_folder("launch") / "slurm.sbatch"
    options = ["--parsable", "--nodes=2", f"--output={log}", f"--export=ALL,PYTHON={sys.executable}"]
    job = cluster.run("sbatch", *options, script, "run", "train", toy, mistake, cwd=toy.parent).stdout.strip()
    assert cluster.wait_for(job, log) == "FAILED", text_of(log)
    assert cluster.show(job, "RestartCnt") == "0" and "not requeued" in text_of(log)
    assert "ExitCode=2:0" in cluster.run("scontrol", "show", "job", job).stdout


def test_a_job_that_got_gpus_does_not_train_on_the_cpu(cluster, toy):
    job = cluster.submit(toy, *TWO_NODES, "cluster.request_gpus=true", "cluster.max_retries=0", cwd=toy.parent)
    log = toy.with_name("run") / f"slurm/{job}.log"
    assert cluster.wait_for(job, log) == "FAILED", text_of(log)
    assert "CUDA cannot start on localhost, although the job asked for GPUs" in text_of(log)
    assert not toy.with_name("run").joinpath("metrics.jsonl").exists()


def test_by_hand_each_node_gets_its_rank_and_a_cancelled_job_stays_cancelled(cluster, tmp_path):
    """`PYTHON` is a program that shows how it was started, and waits."""
    show = executable(tmp_path / "show", 'echo "node $PET_NODE_RANK: $*"; exec sleep 600')
    log = tmp_path / "log"
    options = ["--parsable", "--nodes=2", "--gpus-per-node=3", f"--output={log}", f"--export=ALL,PYTHON={show}"]
    script = resource_folder("launch") / "slurm.sbatch"
    job = cluster.run("sbatch", *options, script, "run", "train", "a b.yaml", cwd=tmp_path).stdout.strip()
    cluster.wait_until(lambda: text_of(log).count("prime_megatron.cli.torchrun") == 2 or cluster.has_ended(job), log)
    cluster.run("scancel", job)

    assert cluster.wait_for(job, log) == "CANCELLED"
    assert cluster.show(job, "RestartCnt") == "0"
    for rank in (0, 1):
        assert f"node {rank}: -m prime_megatron.cli.torchrun --nnodes 2 --nproc-per-node 3 " in text_of(log)
    assert f"-m prime_megatron train a b.yaml run.dir={tmp_path}/run\n" in text_of(log)


def test_sbatchs_refusal_is_one_message(cluster, toy):
    done = cluster.run(sys.executable, "-m", "prime_megatron", "submit", toy, "cluster.partition=none", check=False)
    assert done.returncode == 2
    assert "invalid partition" in done.stderr.lower() and "Traceback" not in done.stderr


def test_a_missing_file_is_found_before_the_job_is_queued(cluster, toy):
    shutil.move(toy.with_name("model") / "model.safetensors", toy.parent)
    done = cluster.run(sys.executable, "-m", "prime_megatron", "submit", toy, check=False)
    assert done.returncode == 2 and "model.safetensors are missing" in done.stderr
    assert not toy.with_name("run").exists()


def test_the_torchrun_script_trains_on_two_nodes(cluster, toy):
    def node(rank):
        variables = ["NNODES=2", f"NODE_RANK={rank}", "MASTER_ADDR=127.0.0.1", "GPUS_PER_NODE=1"]
        script = resource_folder("launch") / "torchrun.sh"
        return cluster.run("env", *variables, f"PYTHON={sys.executable}", script, "train", toy, "parallel.pipeline=2")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(node, (0, 1)))
    assert [record["step"] for record in read_metrics(toy.with_name("run"))] == [0, 1, 2]
