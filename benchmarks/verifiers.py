"""Throughput of the verifiers on one core: python -m benchmarks.verifiers [--responses FILE]

FILE is JSONL whose rows have `gt` and a list `response`; it is graded as well as the generated workloads.
Run it on a quiet machine. Start-up is not timed, and no timed workload has been seen by the verifier before.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rewards.grading import Grader
from prime_megatron.settings.reward import RewardConfig

Row = tuple[Any, str]  # ground truth, response

REASONING = "We expand the product, collect the terms in $x^{2}$ and divide by $\\frac{3}{4}$.\n\n" * 25
NUMBERS = ["{a}", "{a}", "{a}", "{a}", r"\frac{{{a}}}{{{b}}}", "{a}.{b}"]
FORMULAS = [r"{a}\sqrt{{{b}}}", "({a}, {b})", "{a}x^2 + {b}", r"\frac{{{a}\pi}}{{{b}}}"]


def math_rows(forms: Sequence[str], prompts: int, samples: int, seed: int) -> Iterator[Row]:
    """Half of a prompt's responses are right, and each of the others is wrong in its own way."""
    rng = random.Random(seed)
    for _ in range(prompts):
        form, right, b = rng.choice(forms), rng.randrange(2, 10**4), rng.randrange(2, 100)
        for sample in range(samples):
            answer = form.format(a=right + sample % 2 * sample, b=b)
            yield form.format(a=right, b=b), f"{REASONING}\\boxed{{{answer}}}"


def code_rows(programs: int, tests: int) -> list[Row]:
    truth = {"inputs": [f"{n} 1\n" for n in range(tests)], "outputs": [f"{n + 1}\n" for n in range(tests)]}
    return [(json.dumps(truth), "```python\nprint(sum(map(int, input().split())))\n```")] * programs


def grade(grader: Grader, rows: Sequence[Row]) -> float:
    futures = [grader.submit(Prompt([], "", "", "", truth, None, {}), response, False) for truth, response in rows]
    grades = [future.result() for future in futures]
    if failed := [grade for grade in grades if grade.status != "graded"]:
        raise SystemExit(f"a grading did not finish: {failed[0]}")
    return sum(grade.acc for grade in grades) / len(grades)


def report(name: str, grader: Grader, rows: Sequence[Row], unit: str, per_row: int = 1) -> None:
    start = time.perf_counter()
    acc = grade(grader, rows)
    print(f"{name:<44}{len(rows) * per_row / (time.perf_counter() - start):>8.0f} {unit}/s   acc {acc:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=Path)
    responses = parser.parse_args().responses
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # inherited, so the graders share this one core

    with Grader(RewardConfig(workers=1), needs_code=False) as grader:
        grade(grader, list(math_rows(FORMULAS, 20, 2, seed=0)))
        report("math, numbers", grader, list(math_rows(NUMBERS, 500, 8, seed=1)), "responses")
        report(
            "math, 60% numbers and 40% formulas", grader, list(math_rows(NUMBERS + FORMULAS, 250, 8, 2)), "responses"
        )
        report("math, formulas", grader, list(math_rows(FORMULAS, 100, 8, seed=3)), "responses")
        if responses:
            problems = [json.loads(line) for line in responses.read_text().split("\n") if line]
            rows = [(problem["gt"], response) for problem in problems for response in problem["response"]]
            report(f"math, {responses.name}", grader, rows, "responses")

    for tier in ("bubblewrap", "seccomp"):
        try:
            grader = Grader(RewardConfig(workers=1, sandbox=tier), needs_code=True)
        except UserError as error:
            print(f"code, {tier}: skipped, as {error}")
            continue
        with grader:
            grade(grader, code_rows(1, 1))
            report(f"code, {tier}, 1 test a program", grader, code_rows(200, 1), "tests")
            report(f"code, {tier}, 10 tests a program", grader, code_rows(20, 10), "tests", per_row=10)


if __name__ == "__main__":
    main()
