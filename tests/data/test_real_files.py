"""Public datasets, from the folder that PRIME_MEGATRON_TEST_DATA names."""

import json
import os
import re
from pathlib import Path

import pytest

from prime_megatron.data.answers import solution_answer
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.stepwise import load_stepwise
from prime_megatron.settings.data import DataConfig

FOLDER = os.environ.get("PRIME_MEGATRON_TEST_DATA", "")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER, reason="PRIME_MEGATRON_TEST_DATA is not set")]


def lines(name):
    return [json.loads(line) for line in Path(FOLDER, name).read_bytes().splitlines()]


@pytest.mark.parametrize(
    "name", ["gsm8k_train", "gsm8k_test", "math500", "aime24", "amc23", "math_graded_responses", "apps", "leetcode"]
)
def test_every_prompt_file_loads_with_no_options(name):
    dataset = Dataset.load([f"{FOLDER}/{name}.jsonl"], DataConfig())
    assert dataset.rows_by_source == {name: len(lines(f"{name}.jsonl"))}
    assert (dataset.missing_answers, dataset.code_rows) == (0, len(dataset) * (name in ("apps", "leetcode")))


def test_gsm8k_answers_are_plain_integers(pairs):
    dataset = Dataset.load([f"{FOLDER}/gsm8k_*.jsonl@all"], DataConfig())
    assert all(re.fullmatch(r"-?\d+", answer) for _, answer in pairs(dataset))


def test_the_last_box_of_each_math_solution_is_its_answer():
    rows = lines("math500.jsonl")
    assert [solution_answer(row["solution"]) for row in rows] == [row["answer"].strip() for row in rows]


def test_raw_and_flattened_prm800k_agree():
    def by_steps(name):
        return {(s.prompt, *s.steps): s.labels for s in load_stepwise([f"{FOLDER}/{name}"])}

    raw, flattened = by_steps("prm800k_raw_examples.jsonl"), by_steps("prm800k_phase1_test_stepwise.parquet")
    both = raw.keys() & flattened.keys()
    assert len(both) > 20
    assert {key: raw[key] for key in both} == {key: flattened[key] for key in both}
