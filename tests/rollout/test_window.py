"""The rules of a step's end, against a slow statement of them, under random orders of grading."""

import random

import pytest

from prime_megatron.rollout.window import Window


def play(limit, staleness, pass_rate, seed, steps=30):
    """Yields each step's (group, age, passed). One group in ten is a straggler, which is graded last."""
    chance, carried, drawn = random.Random(seed), [], 0
    for step in range(steps):
        window, groups = Window(5, limit, staleness), list(carried)
        for group in groups:
            number = window.add(staleness - (step - group["born"]))
            if group["passed"] is not None:
                window.settle(number, group["passed"])
        while not window.ready:
            while len(groups) < min(window.needed + 2, window.most_needed):
                window.add(staleness)
                groups.append({"id": drawn + len(groups) - len(carried), "born": step, "passed": None})
                groups[-1]["speed"] = 1e-6 if chance.random() < 0.1 else 1
            waiting = [at for at, group in enumerate(groups[: window.most_needed]) if group["passed"] is None]
            (number,) = chance.choices(waiting, [groups[at]["speed"] for at in waiting])
            groups[number]["passed"] = chance.random() < pass_rate
            window.settle(number, groups[number]["passed"])
        groups, taken = groups[: window.needed], window.taken()
        drawn += len(groups) - len(carried)
        carried = [group for at, group in enumerate(groups) if at not in taken]
        assert len(carried) <= staleness * 5 and False not in [group["passed"] for group in carried]
        yield [(groups[at]["id"], step - groups[at]["born"], groups[at]["passed"]) for at in taken]


@pytest.mark.parametrize("staleness", [0, 1, 2, 4])
@pytest.mark.parametrize(("limit", "pass_rate"), [(5, 1), (15, 0.5), (10, 0.2), (5, 0)])
def test_no_group_is_dropped_repeated_or_too_old(staleness, limit, pass_rate):
    for seed in range(10):
        steps = list(play(limit, staleness, pass_rate, seed))
        for taken in steps:
            passed = [each[2] for each in taken]
            assert None not in passed and (sum(passed) == 5 or (sum(passed) < 5 and len(taken) >= limit))
        ids, ages, _ = zip(*(each for taken in steps for each in taken), strict=True)
        assert len(set(ids)) == len(ids) and max(ages) == staleness
        assert set(range(max(each[0] for each in steps[-1 - staleness]))) <= set(ids)
        if not staleness:
            assert list(ids) == list(range(len(ids)))


def test_a_step_leaves_a_straggler_behind_until_it_is_due():
    for steps_left, ready in [(1, True), (0, False)]:
        window = Window(groups_per_step=2, max_groups=2, max_staleness=1)
        window.add(steps_left)
        for _ in range(3):
            window.settle(window.add(1), passed=True)
        assert window.ready == ready
    window.settle(0, passed=True)
    assert window.ready and window.taken() == [0, 1]
