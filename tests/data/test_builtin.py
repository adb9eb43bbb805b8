"""The built-in tasks, checked from their text alone."""

import functools
import re

import pytest

from prime_megatron.data import builtin
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.stepwise import load_stepwise
from prime_megatron.settings.data import DataConfig

rows = functools.cache(builtin.rows)
SIGNS = {
    "gets": "+",
    "finds": "+",
    "buys": "+",
    "loses": "-",
    "sells": "-",
    "gives": "-",
    "plus": "+",
    "minus": "-",
    "times": "*",
}
FACTORS = {"doubles": 2, "triples": 3}


def story(row):
    """The starting number, and each (left, sign, right, result) that the question asks for."""
    question = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][0]["content"]
    value, steps = int(re.search(r"has (\d+)", question)[1]), []
    for verb, number in re.findall(r"(gets|finds|buys|loses|sells|gives|doubles|triples) (\d*)", question):
        sign, right = ("*", FACTORS[verb]) if verb in FACTORS else (SIGNS[verb], int(number))
        result = {"+": value + right, "-": value - right, "*": value * right}[sign]
        steps.append((value, sign, right, result))
        value = result
    return steps


@pytest.mark.parametrize(("task", "operations"), [("arithmetic", {1}), ("multistep", {2, 3})])
@pytest.mark.parametrize(("part", "count"), [("", 4096), ("/test", 256)])
def test_answers_follow_from_the_questions(task, operations, part, count):
    assert all(row["answer"] == str(story(row)[-1][3]) for row in rows(task + part))
    assert {len(story(row)) for row in rows(task + part)} == operations
    dataset = Dataset.load([f"builtin:{task}{part}"], DataConfig())
    assert (len(dataset), dataset.distinct_prompts, dataset.rows_by_source) == (count, count, {task: count})
    assert dataset.problem(7)[0].messages == rows(task + part)[7]["prompt"]


def test_held_out_problems_start_with_sums_that_no_task_trains_on():
    def sums(steps):
        return {(sign, *sorted((left, right))) for left, sign, right, _ in steps}

    tasks = ("arithmetic", "multistep", "steps")
    trained = sums(step for task in tasks for row in rows(task) for step in story(row))
    held_out = sums(story(row)[0] for task in tasks for row in rows(f"{task}/test"))
    assert len(held_out) > 50
    assert not trained & held_out


def stated(step):
    step = re.sub("plus|minus|times", lambda word: SIGNS[word[0]], step)
    return tuple(part if part in "+-*" else int(part) for part in re.findall(r"-?\d+|[-+*]", step))


@pytest.mark.parametrize("name", ["steps", "steps/test"])
def test_a_step_is_true_until_the_first_mistake(name):
    for row in rows(name):
        chain, right_so_far, labels = story(row), True, []
        workings = iter(chain)
        for step in row["completions"]:
            if len(stated(step)) > 1:
                right_so_far &= stated(step) == next(workings)
            else:
                right_so_far &= stated(step) == (chain[0][0] if re.search("starts|first|know", step) else chain[-1][3],)
            labels.append(right_so_far)
        assert row["labels"] == labels, row


def test_step_labels_are_balanced_and_mostly_easy_to_tell():
    steps = [
        (label, not re.search(r"\d{3}", " ".join(solution.steps[: index + 1])))
        for solution in load_stepwise(["builtin:steps/test"])
        for index, label in enumerate(solution.labels)
    ]
    assert 0.45 < sum(label for label, _ in steps) / len(steps) < 0.55
    assert sum(label == small_numbers for label, small_numbers in steps) / len(steps) > 0.75
