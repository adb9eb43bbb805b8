"""Short solutions to word problems, some with a planted mistake. A step is true until the first mistake."""

import random

from prime_megatron.data.word_problems import OPERATIONS, Calculation, WordProblem

_MISTAKE_RATE = 0.62  # makes about half of all steps false
_BLATANT_RATE = 0.75  # the rest are near misses, which a very small model cannot be expected to catch

_OPENINGS = (
    "{name} starts with {left} {things}.",
    "At first, {name} has {left} {things}.",
    "We know that {name} has {left} {things}.",
)
_WORKINGS = (
    "{left} {sign} {right} = {result}",
    "{name} has {left} {sign} {right} = {result} {things}.",
    "{name} now has {left} {sign} {right} = {result} {things}.",
    "That makes {left} {sign} {right} = {result} {things}.",
    "We calculate {left} {sign} {right} = {result}.",
    "{left} {word} {right} is {result}.",
)
_ENDINGS = (
    "{name} has {result} {things}.",
    "{name} now has {result} {things}.",
    "So, {name} has {result} {things} now.",
    "Therefore, there are {result} {things}.",
    "The answer is {result}.",
)
_WORDS = {"+": "plus", "-": "minus", "*": "times"}


def worked_solution(problem: WordProblem, rng: random.Random) -> tuple[list[str], list[bool]]:
    """Write a solution to a word problem, and return its steps and their labels."""
    plan = ["working"] * len(problem.calculations)
    if len(plan) == 1 and rng.random() < 0.2:
        plan = ["ending"]  # small models often give the bare answer
    elif rng.random() < 0.6:
        plan.append("ending")
    if rng.random() < 0.15:
        plan.insert(0, "opening")
    mistake = len(plan)
    if rng.random() < _MISTAKE_RATE:
        mistake = min(rng.randrange(len(plan)), rng.randrange(len(plan)))

    steps, value, remaining = [], problem.calculations[0].left, list(problem.calculations)
    for index, kind in enumerate(plan):
        if kind == "working":
            calculation = remaining.pop(0)._replace(left=value)
            value = calculation.result
            if index == mistake:
                calculation, value = _miscalculated(calculation, problem, rng)
            parts = {**calculation._asdict(), "word": _WORDS[calculation.sign], "result": value}
        else:
            value = problem.answer if kind == "ending" and remaining and index <= mistake else value
            value = _wrong(value, rng) if index == mistake else value
            parts = {"left": value, "result": value}
        wording = rng.choice({"opening": _OPENINGS, "working": _WORKINGS, "ending": _ENDINGS}[kind])
        steps.append(wording.format(name=problem.name, things=problem.things, **parts))
    return steps, [index < mistake for index in range(len(plan))]


def _wrong(value: int, rng: random.Random) -> int:
    if rng.random() < _BLATANT_RATE:
        return value + rng.randint(100, 900)
    return rng.choice([near for near in range(max(value - 4, 0), value + 5) if near != value])


def _miscalculated(right: Calculation, problem: WordProblem, rng: random.Random) -> tuple[Calculation, int]:
    """Spoil a calculation with a wrong result, operand or operation, so that it never gives the right result."""
    given = {number for step in problem.calculations for number in (step.left, step.right)}
    while True:
        kind = rng.choices(("result", "operand", "operation"), (5, 3, 2))[0]
        if kind == "result":
            return right, _wrong(right.result, rng)
        if kind == "operand":
            wrong = right._replace(right=_wrong(right.right, rng))
        else:
            wrong = right._replace(sign=rng.choice(list(OPERATIONS)))
        if wrong.result != right.result and (kind == "operation" or wrong.right not in given):
            return wrong, wrong.result
