"""The job script, without SLURM. tests/slurm runs it on a real cluster."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.cli import main
from prime_megatron.cli.submit import BODY_START, job_script, submit
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.support.resources import resource_folder
from tests.toy import make_toy, train_toy


@pytest.fixture(autouse=True)
def work_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def config(run_dir="runs/x", sections=None, **cluster):
    base = {
        "run": {"dir": run_dir},
        "model": {"path": "Qwen/Qwen2.5-7B"},
        "parallel": {"tensor": 2},
        "data": {"train_files": ["builtin:arithmetic"]},
    }
    return load_config(base | {"cluster": cluster} | (sections or {}))


def options(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH ")]


def as_bash_sees(script, *words):
    """What the words expand to at the end of the script's generated part."""
    program = script[: script.index(BODY_START)] + "printf '%s\\0' " + " ".join(f'"{word}"' for word in words)
    return subprocess.run(["bash", "-c", program], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


def test_a_key_that_the_submitted_command_does_not_read_is_named(toy, capsys):
    held_out = f"data.val_files=[{load_config(str(toy)).data.train_files[0]}]"
    assert main(["submit", str(toy), held_out, "actor.lr=0.5", "--command", "eval", "--dry-run"]) == 0
    assert re.search(r"Warning: .*actor\.lr.* no effect", capsys.readouterr().err)


def test_a_dry_run_prints_the_script_and_writes_nothing(capsys):
    submit(
        config(
            sections={"algorithm": {"name": "grpo"}},
            nodes=4,
            partition="gpu",
            time_limit_minutes=90,
            sbatch_options=["--qos=high"],
        ),
        "train",
        True,
    )
    script, folder = capsys.readouterr().out, Path.cwd() / "runs/x"
    assert not list(Path().iterdir())
    expected = {"--job-name=x", "--partition=gpu", "--nodes=4", "--gpus-per-node=8", "--time=90", "--requeue"}
    expected |= {"--signal=B:USR1@900", "--exclusive", "--mem=0", f"--output={folder}/slurm/%j.log"}
    assert expected <= set(options(script))
    assert options(script)[-1] == "--qos=high"  # the last of two settings wins
    seen = as_bash_sees(script, "$PYTHON", "$GPUS_PER_NODE", "$HF_HUB_OFFLINE", "$@")
    assert seen == [sys.executable, "8", "1", str(folder), "train", f"{folder}/slurm/train.yaml"]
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
        ({"gpus_per_node": 6, "sections": {"parallel": {"tensor": 4}}}, "needs a multiple of 4 ranks"),
        ({"sections": {"rollout": {"tensor_parallel": 3}}}, "rollout.tensor_parallel is 3, which does not"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        submit(config(**settings), "train", True)


def dry_run(capsys, *arguments):
    status = main(["submit", *map(str, arguments), "--dry-run"])
    script, messages = capsys.readouterr()
    assert script.startswith("#!") == (status == 0)
    return status, messages


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.path=./nowhere"], "the model folder ./nowhere does not exist"),
        (["model.path=gpt2"], "the model's architecture is 'gpt2'"),
        (["model.path=bare"], "model.safetensors are missing"),
        (["model.path=wide"], "has the shape (13, 32), not (14, 32)"),
        (["data.train_files=none.jsonl"], "No file matches 'none.jsonl'"),
        (["data.val_files=bad.jsonl"], "bad.jsonl, line 1"),
        (["data.max_prompt_length=2"], "prompts are longer than data.max_prompt_length"),
        (["data.max_response_length=5000"], "max_position_embeddings"),
        (["parallel.tensor=4"], "parallel.tensor in [1, 2]"),
        (["rollout={engine: auto, tensor_parallel: 8}"], "rollout.tensor_parallel=8 does not divide this model"),
        (["rollout={engine: vllm, temperature: 3}", "cluster.container=x"], "vLLM takes temperatures up to 2"),
        (["reward.function=none.py:score"], "reward.function: there is no file"),
        (["algorithm.name=pure", "reward_model.path=whole"], "has no score head"),
        (["--command=eval", "data.val_files=[]"], "data.val_files is required"),
        (["--command=train-prm"], "train.jsonl, line 1"),
        # What is here is checked although something else is out of reach.
        (["model.path=owner/model", "data.val_files=none.jsonl"], "No file matches 'none.jsonl'"),
        (["data.train_files=hf:owner/rows", "model.path=bare"], "model.safetensors are missing"),
    ],
)
def test_a_job_that_cannot_work_exits_2(toy, capsys, overrides, message):
    for name in ("gpt2", "bare", "wide", "whole"):
        shutil.copytree(toy.with_name("model"), name)
    Path("gpt2/config.json").write_text('{"model_type": "gpt2"}')
    Path("bare/model.safetensors").unlink()
    Path("wide/config.json").write_text(
        json.dumps(json.loads(Path("wide/config.json").read_text()) | {"vocab_size": 14})
    )
    Path("bad.jsonl").write_text('{"question": \n')
    status, messages = dry_run(capsys, toy, *overrides)
    assert status == 2 and message in messages


def test_a_config_that_cannot_continue_its_run_is_refused(toy, tmp_path, capsys):
    run = train_toy(toy, tmp_path / "run", "run.total_steps=1")
    capsys.readouterr()
    assert dry_run(capsys, toy, f"run.dir={run}") == (0, "")
    status, messages = dry_run(capsys, toy, f"run.dir={run}", "run.seed=5")
    assert status == 2 and "run.seed: 0 -> 5" in messages


def test_a_job_that_does_not_fit_needs_the_flag(capsys):
    too_large = ["dapo_32b", "cluster.nodes=1", "parallel.pipeline=1", "parallel.tensor=4"]
    status, messages = dry_run(capsys, *too_large)
    assert status == 2 and "does not fit 8 × H100" in messages and "--ignore-memory" in messages
    status, messages = dry_run(capsys, *too_large, "--ignore-memory")
    assert status == 0 and "does not fit 8 × H100" in messages
    assert "does not fit" not in dry_run(capsys, *too_large, "--gpu", "600")[1]


def test_with_the_hub_out_of_reach_a_dry_run_says_what_it_could_not_check(capsys):
    status, messages = dry_run(capsys, "pure_7b", "reward_model.path=owner/prm")
    assert status == 0 and "whether owner/prm is supported" in messages
    for what in ("rows of HuggingFaceH4/MATH-500", "weights of Qwen/Qwen2.5-7B", "weights of owner/prm"):
        assert f"Not checked: the {what}. The hub is out of reach." in messages


def test_a_dataset_in_the_cache_is_read_offline_as_the_job_will(toy, tmp_path, capsys, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    rows = {"train": str(toy.with_name("train.jsonl"))}
    builder = datasets.load_dataset_builder("json", data_files=rows)
    builder.dataset_name = builder.info.dataset_name = "rows"
    builder.download_and_prepare(tmp_path / "datasets/owner___rows/default/0.0.0/abc")  # where a download lies
    capsys.readouterr()
    assert dry_run(capsys, toy, "data.train_files=hf:owner/rows@train") == (0, "")
    assert "Unknown split" in dry_run(capsys, toy, "data.train_files=hf:owner/rows@dev")[1]


def test_without_sbatch_nothing_is_downloaded_or_written(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(UserError, match="sbatch is not on the PATH"):
        submit(config(), "train", False)
    assert not list(Path().iterdir())


def test_the_torchrun_script_says_what_several_nodes_need():
    command = ["env", "-u", "MASTER_ADDR", "NNODES=2", "GPUS_PER_NODE=1", resource_folder("launch") / "torchrun.sh"]
    done = subprocess.run([*command, "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "NNODES=2 needs NODE_RANK and MASTER_ADDR\n")
