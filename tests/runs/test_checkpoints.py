import json
import math
import os
from dataclasses import replace

import pytest

from prime_megatron.errors import RunError, UserError
from prime_megatron.runs.checkpoints import Checkpoints, LearnerState, Manifest

MANIFEST = Manifest("train", 0, 7, None, {"policy": LearnerState(2, 0, "language")}, {"model.path": "abc"}, {})


def save(checkpoints, step, keep=5, **fields):
    (checkpoints.partial / "policy").mkdir(parents=True)
    (checkpoints.partial / "policy/weights").write_bytes(b"12345678")
    checkpoints.commit(replace(MANIFEST, step=step, **fields), keep)


def edit(folder, **values):
    path = folder / "checkpoint.json"
    unchecked = {key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"}
    path.write_text(json.dumps(unchecked | values))


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        save(checkpoints, step)
    return checkpoints


def test_a_new_folder_has_none(tmp_path):
    assert Checkpoints(tmp_path / "new").newest(pytest.fail) is None


def test_a_manifest_comes_back_as_it_was(checkpoints):
    metrics = {"count": 3, "whole": 2.0, "norm": math.inf}
    save(checkpoints, 3, unrecorded_metrics=metrics)
    manifest = checkpoints.newest(pytest.fail)
    assert manifest == replace(MANIFEST, step=3, unrecorded_metrics=metrics)
    assert [type(value) for value in manifest.unrecorded_metrics.values()] == [int, float, float]


def test_only_the_newest_stay_and_a_users_copies_are_left_alone(checkpoints):
    for name in ("step_1", "step_000001_best"):
        (checkpoints.root / name).mkdir()
    for step in (999_999, 1_000_000):
        save(checkpoints, step, keep=2)
    assert checkpoints.steps() == [1_000_000, 999_999]
    assert sorted(os.listdir(checkpoints.root)) == ["step_000001_best", "step_1", "step_1000000", "step_999999"]


def test_a_checkpoint_that_was_saved_for_good_stays_under_later_settings(checkpoints):
    for step in (3, 4):
        save(checkpoints, step, config={"checkpoint": {"keep_every_steps": 2}})
    save(checkpoints, 5, keep=1)
    assert checkpoints.steps() == [5, 4]


def test_a_commit_that_fails_removes_nothing(checkpoints):
    (checkpoints.partial / "checkpoint.json").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        save(checkpoints, 3, keep=1)
    assert checkpoints.steps() == [2, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "policy/weights").unlink(), "policy/weights is missing"),
        (lambda folder: os.truncate(folder / "policy/weights", 3), "has 3 bytes, not 8"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "cannot read"),
        (lambda folder: os.truncate(folder / "checkpoint.json", 40), "cannot read"),
        (lambda folder: (folder / "checkpoint.json").write_bytes(b"\xff\0"), "cannot read"),
        (lambda folder: (folder / "checkpoint.json").write_text("[]"), "names no format"),
        (lambda folder: edit(folder, position=None), "no valid position"),
        (lambda folder: edit(folder, files=None), "no valid files"),
        (lambda folder: edit(folder, learners={"../elsewhere": {}}), "no valid learners"),
        (lambda folder: edit(folder, step=1), "holds step 1"),
        (lambda folder: edit(folder, position=9, checksum=1), "checkpoint.json fails its checksum"),
        (lambda folder: (folder / "policy/weights").write_bytes(b"8 others"), "policy/weights fails its checksum"),
    ],
)
def test_a_damaged_checkpoint_is_named_passed_over_and_set_aside(checkpoints, damage, message):
    damage(checkpoints.path(2))
    warnings = []
    assert checkpoints.newest(warnings.append).step == 1
    assert len(warnings) == 1 and "step_000002 is damaged" in warnings[0] and message in warnings[0]
    checkpoints.tidy(1, pytest.fail)
    save(checkpoints, 2)
    assert sorted(os.listdir(checkpoints.root)) == ["damaged_step_000002", "step_000001", "step_000002"]


def test_a_run_with_only_damaged_checkpoints_does_not_start_again(checkpoints):
    for step in (1, 2):
        (checkpoints.path(step) / "policy/weights").unlink()
    with pytest.raises(RunError, match="No whole checkpoint is left"):
        checkpoints.newest(lambda _: None)


def test_a_later_format_is_refused_and_not_taken_for_damage(checkpoints):
    edit(checkpoints.path(2), format=2, position="something new")
    with pytest.raises(UserError, match="has checkpoint format 2"):
        checkpoints.newest(pytest.fail)


def test_what_a_killed_save_left_is_cleared(checkpoints):
    for name in ("partial", "removing"):
        (checkpoints.root / name / "policy").mkdir(parents=True)
    warnings = []
    checkpoints.tidy(2, warnings.append)
    assert warnings == ["The last save was cut short, and is discarded."]
    assert sorted(os.listdir(checkpoints.root)) == ["step_000001", "step_000002"]
