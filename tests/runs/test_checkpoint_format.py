"""Every version resumes, exports and reports `fixtures/format1`."""

import json
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from prime_megatron.cli import main
from prime_megatron.runs.checkpoints import Checkpoints
from tests.jobs import Forked
from tests.toy import read_metrics, read_weights

FIXTURE = Path(__file__).parents[1] / "fixtures/format1"
CHECKPOINT = Path("run/checkpoints/step_000002")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def assert_weights(folder, model):
    torch.testing.assert_close(read_weights(folder), load_file(f"expected/{model}.safetensors"), rtol=0, atol=0)


def read_state(folder):
    """With torch's own tool, as the docs promise."""
    with warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(folder, "state.pt")
    return torch.load("state.pt")


def replace_file(name, content):
    """As someone would who knows that sizes are checked."""
    (CHECKPOINT / name).write_bytes(content)
    manifest = json.loads((CHECKPOINT / "checkpoint.json").read_text())
    manifest["files"][name] = len(content)
    (CHECKPOINT / "checkpoint.json").write_text(json.dumps(manifest))


def test_it_restores_both_models():
    Forked("train", "config.yaml").wait()
    assert_weights("run/model", "policy")
    assert_weights("run/reward_model", "reward_model")


def test_it_trains_on_with_everything_under_other_names():
    before, metrics = Checkpoints(Path("run")).newest(pytest.fail), read_metrics("run")
    for name in ("run", "model", "train.jsonl"):
        os.rename(name, f"moved_{name}")
    moved = ["run.dir=moved_run", "model.path=moved_model", "data.train_files=[moved_train.jsonl]"]
    job = Forked("train", "config.yaml", *moved, "run.total_steps=3", "actor.grad_clip=1e-9").wait()
    assert "Continuing from the checkpoint of step 2" in job.text
    checkpoints = Checkpoints(Path("moved_run"))
    after = checkpoints.newest(pytest.fail)
    assert after.position == before.position + read_metrics("moved_run")[-1]["filter/drawn"]
    assert [state.updates for state in after.learners.values()] == [3, 3]
    assert read_metrics("moved_run")[:-1] == metrics
    for moment, decay in [("exp_avg", 0.9), ("exp_avg_sq", 0.999)]:  # the clip left no gradient to add to them
        old, new = (read_state(checkpoints.path(step) / "policy" / moment) for step in (2, 3))
        assert all(tensor.any() for tensor in old.values())
        torch.testing.assert_close(new, {name: decay * tensor for name, tensor in old.items()}, rtol=1e-5, atol=1e-9)


def test_it_reports_before_it_is_resumed():
    assert main(["report", "run"]) == 0
    page = Path("run/report.html").read_text()
    assert "rm/pair_accuracy" in page and "reward/acc" in page


def test_it_exports_without_the_base_model():
    shutil.rmtree("model")
    assert main(["export", "run", "policy"]) == 0
    assert main(["export", str(CHECKPOINT), "new/reward_model", "--model", "reward_model"]) == 0
    assert_weights("policy", "policy")
    assert_weights("new/reward_model", "reward_model")
    _, loading = transformers.AutoModelForCausalLM.from_pretrained("policy", output_loading_info=True)
    assert not any(loading.values())
    assert transformers.AutoTokenizer.from_pretrained("policy").decode([3, 4]) == "ab"


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("run", "model", "not an empty folder"),
        ("run", "config.yaml", "not an empty folder"),
        ("model", "out", "holds no checkpoint"),
        ("nowhere", "out", "holds no checkpoint"),
        ("config.yaml", "out", "holds no checkpoint"),
    ],
)
def test_export_refuses_a_mistake(source, out, message, capsys):
    assert main(["export", source, out]) == 2
    assert message in capsys.readouterr().err


def test_rows_that_differ_are_refused_however_old_their_file_looks_and_a_branch_goes_on():
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace('"1"', '"2"'))
    os.utime("train.jsonl", (0, 0))
    assert "the contents differ" in Forked("train", "config.yaml").wait(2).text
    job = Forked("train", "config.yaml", "run={dir: branch, start_from: run, total_steps: 3}").wait()
    assert "Continuing from the checkpoint of step 2 of run" in job.text


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_in_the_index_is_never_run(capsys):
    replace_file("policy/weights/.metadata", pickle.dumps(MakesAFolder()))
    assert main(["export", "run", "out"]) == 1
    assert "is not a checkpoint index" in capsys.readouterr().err
    assert "is not a checkpoint index" in Forked("train", "config.yaml").wait(1).text
    assert not Path("unpickled").exists()


def test_a_pickle_among_the_tensors_is_never_run(capsys):
    torch.save(MakesAFolder(), "payload")
    name = "policy/weights/__0_0.distcp"
    index = pickle.loads((CHECKPOINT / "policy/weights/.metadata").read_bytes())
    for place in index.storage_data.values():
        place.relative_path, place.offset, place.length = Path(name).name, 0, Path("payload").stat().st_size
    replace_file("policy/weights/.metadata", pickle.dumps(index))
    replace_file(name, Path("payload").read_bytes())
    assert main(["export", "run", "out"]) == 1
    assert "Cannot load" in capsys.readouterr().err
    assert "Error: Cannot load" in Forked("train", "config.yaml").wait(1).text
    assert not Path("unpickled").exists() and not list(Path().glob("*out*"))
