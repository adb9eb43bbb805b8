"""The guides that need no cluster, with the commands and files of their pages. tests/slurm has the third."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from prime_megatron.config import load_config
from prime_megatron.errors import NotFetched
from prime_megatron.models.hub import fetch_model
from tests.guides import assert_shows, follow
from tests.jobs import Forked
from tests.ranks import ROOT
from tests.toy import read_metrics


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working directory with the one folder of a clone that the guides read."""
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/fixtures").symlink_to(ROOT / "tests/fixtures")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*words):
    return Forked(*words).wait().output


def accuracies(run_dir):
    return [record["val/acc"] for record in read_metrics(run_dir) if "val/acc" in record]


@pytest.mark.slow
def test_a_first_run_on_your_own_data(clone):
    try:
        fetch_model(load_config("quickstart").model.path)
    except NotFetched as error:
        pytest.skip(str(error))
    follow("own-data.md", run)
    before, *after = accuracies("runs/adding")
    assert max(after) > before + 0.1 and Path("runs/adding/model/model.safetensors").exists()


@pytest.mark.slow
def test_your_own_source_of_credit(clone):
    follow("own-credit.md", run)
    assert json.loads(Path("runs/checked/audit/summary.json").read_text())["verdict"] == "helps"
    checked, outcome = (
        [accuracies(each)[-1] for each in clone.glob(f"runs/sweep/{arm}-*")] for arm in ("checked", "outcome")
    )
    assert len(checked) == len(outcome) == 3 and min(checked) > max(outcome) + 0.2
    assert ElementTree.parse("sweep.svg").getroot().tag.endswith("svg")
    assert {"checked", "outcome"} <= {
        cell for row in csv.reader(Path("sweep.csv").read_text().splitlines()) for cell in row
    }


def test_shown_output_may_differ_in_its_numbers_alone():
    output = "step 1/6  accuracy 12.5%\nnoise\nSaved in /a/b."
    assert_shows(output, "step 2/6 accuracy 7%\n...\nSaved in .../b.")
    for shown in ("step 1/6  length 12.5%", "Saved in /a/b.\nnoise", "step 1/6"):
        with pytest.raises(AssertionError):
            assert_shows(output, shown)
