import sys

import pytest

from prime_megatron.support.user_code import load


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Two folders, each with a module `namesake` that tells which it is."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "alone.py").write_text("def where(): ...\n")
        (tmp_path / name / "namesake.py").write_text(f"def where(): return {name!r}\n")
        (tmp_path / name / "importer.py").write_text("from namesake import where\n")
    yield tmp_path / "first", tmp_path / "second"
    sys.modules.pop("namesake", None)


def test_a_module_is_sought_in_the_working_directory_before_the_folders_of_earlier_files(folders, monkeypatch):
    monkeypatch.chdir(folders[1])
    load("actor.loss", f"{folders[0]}/alone.py:where")
    assert load("reward.function", "namesake:where")() == "second"


def test_a_file_finds_its_own_neighbour_first(folders):
    load("actor.loss", f"{folders[0]}/alone.py:where")
    assert load("reward.function", f"{folders[1]}/importer.py:where")() == "second"


def test_a_neighbour_hides_no_installed_module(folders):
    sys.path.append(str(folders[0]))
    assert load("reward.function", f"{folders[1]}/importer.py:where")() == "first"
