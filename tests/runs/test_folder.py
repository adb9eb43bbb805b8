import os

import pytest

from prime_megatron.config import dump_config, load_config
from prime_megatron.errors import UserError
from prime_megatron.runs import folder
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.runs.folder import RunFolder
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.resuming import check_continues, model_paths

IDENTITY = {"model.path": "m", "data.train_files": "d"}


@pytest.fixture
def configure(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "base.yaml").write_text("{model: {path: some/model}, data: {train_files: [a.jsonl]}}")
    return lambda *overrides: load_config(str(tmp_path / "base.yaml"), [f"run.dir={tmp_path / 'run'}", *overrides])


def check_nothing_is_lost(config):
    RunFolder(config.run.dir).check_nothing_is_lost(model_paths(config, "train"))


def manifest_of(config):
    return Manifest("train", 5, 0, None, {}, IDENTITY, config.model_dump(mode="json"))


def test_a_lock_names_its_holder_and_leaves_nothing_that_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_SECONDS", 0)
    with RunFolder(tmp_path).lock(pytest.fail), pytest.raises(UserError, match=f"in use by process {os.getpid()} "):
        RunFolder(tmp_path).lock(pytest.fail)
    RunFolder(tmp_path).lock(pytest.fail).close()


def test_a_run_dir_that_is_a_file_is_a_mistake(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write to"):
        RunFolder(tmp_path / "file").lock(pytest.fail)


def test_harmless_changes_are_listed(configure):
    changed = configure("actor.lr=0.5", "parallel.tensor=2", "model.path=moved/model", "run.dir=elsewhere")
    assert check_continues(manifest_of(configure()), changed, Identity("train", IDENTITY)) == [
        "model.path: 'some/model' -> 'moved/model'",
        "parallel.tensor: 1 -> 2",
        "actor.lr: 1e-06 -> 0.5",
    ]


@pytest.mark.parametrize("change", ["run.seed=1", "rollout.n=8", "algorithm.reward_gt_coef=9.0"])
def test_another_algorithm_is_refused(configure, change):
    key, value = change.split("=")
    with pytest.raises(UserError, match=f"{key}: .* -> {value}\n"):
        check_continues(manifest_of(configure()), configure(change), Identity("train", IDENTITY))


def test_other_contents_under_the_same_name_are_refused(configure):
    with pytest.raises(UserError, match=r"a.jsonl.* \(the contents differ\)"):
        check_continues(manifest_of(configure()), configure(), Identity("train", IDENTITY | {"data.train_files": "e"}))


def test_keys_that_came_or_went_with_a_new_version_are_no_change(configure):
    manifest = manifest_of(configure())
    manifest.config["algorithm"]["retired"] = manifest.config["algorithm"].pop("gamma")
    assert check_continues(manifest, configure(), Identity("train", IDENTITY)) == []


@pytest.mark.parametrize("name", ["model/a", "reward_model/a", "checkpoints/partial/a", "samples/a", "metrics.jsonl"])
def test_a_new_run_replaces_nothing_of_a_users(configure, name):
    path = configure().run.dir / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with pytest.raises(UserError, match=f"would replace its {name.split('/')[0]};"):
        check_nothing_is_lost(configure())


def test_a_run_without_checkpoints_starts_again_unless_it_has_a_model(configure):
    run = configure().run.dir
    RunFolder(run).lock(pytest.fail).close()
    (run / "metrics.jsonl").touch()
    check_nothing_is_lost(configure())
    (run / "model").mkdir()
    (run / "model/config.json").touch()
    with pytest.raises(UserError, match="would replace its model;"):
        check_nothing_is_lost(configure())


def test_a_run_does_not_read_what_it_replaces(configure, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run/reward_model")
    check_nothing_is_lost(configure(f"model.path={tmp_path / 'run/base'}"))
    with pytest.raises(UserError, match=r"reward_model.path is in"):
        check_nothing_is_lost(configure(f"reward_model.path={tmp_path / 'link'}"))


def test_hand_written_configs_are_kept_and_generated_ones_replaced(configure):
    run = configure().run.dir
    for text in ("first", "second"):
        (run / "config.yaml").write_text(text)
        RunFolder(run).begin(0, dump_config(configure()), 0, pytest.fail)
        RunFolder(run).begin(0, dump_config(configure("run.seed=3")), 0, pytest.fail)
    assert sorted(path.read_text() for path in run.glob("config.original*")) == ["first", "second"]
    assert load_config(str(run / "config.yaml")) == configure("run.seed=3")
