"""The job script, without SLURM. tests/slurm runs it on a real cluster."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.config.loading import build_config
from prime_megatron.errors import UserError
from prime_megatron.resources import resource_folder
from prime_megatron.submit import BODY_START, job_script, submit


@pytest.fixture(autouse=True)
def work_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def config(run_dir="runs/x", sections=None, **cluster):
    base = {"run": {"dir": run_dir}, "model": {"path": "owner/model"}, "data": {"train_files": ["builtin:arithmetic"]}}
    return build_config(base | {"cluster": cluster} | (sections or {}))


def options(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH ")]


def as_bash_sees(script, *words):
    """What the words expand to at the end of the script's generated part."""
    program = script[: script.index(BODY_START)] + "printf '%s\\0' " + " ".join(f'"{word}"' for word in words)
    return subprocess.run(["bash", "-c", program], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


def test_a_dry_run_prints_the_script_and_writes_nothing(capsys):
    submit(config(nodes=4, partition="gpu", time_limit_minutes=90, sbatch_options=["--qos=high"]), "train", True)
    script, folder = capsys.readouterr().out, Path.cwd() / "runs/x"
    assert not list(Path().iterdir())
    expected = {"--job-name=x", "--partition=gpu", "--nodes=4", "--gpus-per-node=8", "--time=90", "--requeue"}
    expected |= {"--signal=B:USR1@900", "--exclusive", "--mem=0", f"--output={folder}/slurm/%j.log"}
    assert expected <= set(options(script))
    assert options(script)[-1] == "--qos=high"  # the last of two settings wins
    seen = as_bash_sees(script, "$PYTHON", "$GPUS_PER_NODE", "$@")
    assert seen == [sys.executable, "8", str(folder), "train", f"{folder}/slurm/train.yaml"]
    assert script.endswith((resource_folder("launch") / "slurm.sbatch").read_text().partition(BODY_START)[2])


def test_shared_nodes_and_nodes_without_counted_gpus():
    shared = options(job_script(config(gpus_per_node=2, cpus_per_gpu=6, request_gpus=False), "train"))
    assert "--cpus-per-task=12" in shared
    assert not [option for option in shared if option.startswith(("--exclusive", "--mem", "--gpus"))]
    assert "--mem=0" not in options(job_script(config(sbatch_options=["--mem-per-gpu=100G"]), "train"))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.text("a é'\"$`()#;&|*%{}!~=", min_size=1, max_size=12))
def test_any_value_reaches_the_job_as_it_was(value):
    script = job_script(config(f"/runs/{value}", container=value, environment={"NOTE": f"\\{value}"}), "train")
    assert as_bash_sees(script, "$CONTAINER", "$NOTE", "$1") == [value, f"\\{value}", f"/runs/{value}"]


def test_sbatch_lines_are_quoted_by_sbatchs_rules():
    script = job_script(config("/runs/50%j", account='a "b" \\ #c', sbatch_options=["--comment=it's=1"]), "train")
    expected = {r'--account="a \"b\" \\ #c"', '--comment="it\'s=1"', "--output=/runs/50%%j/slurm/%j.log"}
    assert expected <= set(options(script))


def test_a_container_mounts_the_folders_of_the_inputs(tmp_path):
    for name in ("model", "data/parts", "elsewhere", "work/inside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "elsewhere/reward.py").touch()
    Path("reward.py").symlink_to(tmp_path / "elsewhere/reward.py")
    sections = {
        "model": {"path": "../model"},
        "data": {"train_files": [f"{tmp_path}/data/parts/**/*.jsonl", "inside", "hf:a/b"]},
        "reward": {"function": "reward.py:score"},
    }
    script = job_script(config(sections=sections, container="x.sif", mounts=["/a", "/b:/c"]), "train")
    mounts, python = as_bash_sees(script, "$CONTAINER_MOUNTS", "$PYTHON")
    ours = [mount for mount in mounts.split(",") if mount.startswith(str(tmp_path))]
    assert ours == [f"{tmp_path / name}:{tmp_path / name}" for name in ("data/parts", "elsewhere", "model")]
    assert mounts.endswith(",/a:/a,/b:/c")
    assert python == "python3"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "a\n#SBATCH --uid=0"}, "cluster.partition: must not contain line breaks"),
        ({"sbatch_options": ["-p x"]}, "must look like --name"),
        ({"sbatch_options": ["--a b=c"]}, "must look like --name"),
        ({"environment": {"A;B": "1"}}, "cluster.environment"),
        ({"time_limit_minutes": 15}, "leaves no time to train"),
        ({"run_dir": "a\nb"}, "control character"),
        ({"run_dir": "a\\b"}, "backslash"),
        ({"run_dir": "a,b", "container": "x"}, "cannot mount"),
        ({"gpus_per_node": 6, "sections": {"parallel": {"tensor": 4}}}, "parallel.pipeline is 4, which does not"),
        ({"sections": {"rollout": {"tensor_parallel": 3}}}, "rollout.tensor_parallel is 3, which does not"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        submit(config(**settings), "train", True)


def test_without_sbatch_nothing_is_downloaded_or_written(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(UserError, match="sbatch is not on the PATH"):
        submit(config(), "train", False)
    assert not list(Path().iterdir())


def test_the_torchrun_script_says_what_several_nodes_need():
    command = ["env", "-u", "MASTER_ADDR", "NNODES=2", "GPUS_PER_NODE=1", resource_folder("launch") / "torchrun.sh"]
    done = subprocess.run([*command, "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "NNODES=2 needs NODE_RANK and MASTER_ADDR\n")
