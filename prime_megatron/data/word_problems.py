"""Arithmetic word problems, split so that held-out ones rest on sums that training never shows."""

import operator
import random
import zlib
from dataclasses import dataclass
from typing import NamedTuple

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}

NAMES = ("Mia", "Tom", "Eva", "Ben", "Sara", "Max", "Lily", "Jack", "Anna", "Leo", "Emma", "Dan")
THINGS = ("books", "cards", "eggs", "shells", "stamps", "cookies", "balls", "pencils", "stickers", "oranges")
_EVENTS = {
    "+": ("gets {n} more", "finds {n} more", "buys {n} more"),
    "-": ("loses {n}", "sells {n}", "gives {n} away"),
}
_MULTIPLES = {2: "doubles that number", 3: "triples that number"}
_QUESTIONS = {
    "+": ("How many {things} does {name} have in total?", "How many {things} does {name} have now?"),
    "-": ("How many {things} does {name} have left?", "How many {things} remain?"),
}


class Calculation(NamedTuple):
    left: int
    sign: str
    right: int

    @property
    def result(self) -> int:
        return OPERATIONS[self.sign](self.left, self.right)

    @property
    def held_out(self) -> bool:
        """Whether a calculation is among the fifth that is held out. 5 + 7 and 7 + 5 fall on the same side."""
        return zlib.crc32(f"{self.sign}{sorted((self.left, self.right))}".encode()) % 5 == 0


@dataclass(frozen=True)
class WordProblem:
    question: str
    name: str
    things: str
    calculations: tuple[Calculation, ...]  # each starts from the result of the one before

    @property
    def answer(self) -> int:
        return self.calculations[-1].result


def word_problems(count: int, operations: tuple[int, ...], held_out: bool) -> list[WordProblem]:
    """Generate `count` distinct problems, always the same ones, each with one of the given numbers of `operations`."""
    rng = random.Random(f"{operations} {held_out}")
    problems: dict[str, WordProblem] = {}
    while len(problems) < count:
        problem = _worded(_calculations(rng.choice(operations), held_out, rng), rng)
        problems[problem.question] = problem
    return list(problems.values())


def _calculations(count: int, held_out: bool, rng: random.Random) -> tuple[Calculation, ...]:
    """A held-out problem starts with a held-out calculation. A training problem has none anywhere."""
    chain: list[Calculation] = []
    while len(chain) < count:
        left = chain[-1].result if chain else rng.randint(6, 32)
        sign = rng.choice("+-" if count == 1 or left > 20 else "++--*")
        step = Calculation(left, sign, rng.randint(2, 3 if sign == "*" else 9))
        if step.result >= 2 and (step.held_out == held_out or (held_out and chain)):
            chain.append(step)
    return tuple(chain)


def _worded(chain: tuple[Calculation, ...], rng: random.Random) -> WordProblem:
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    events = [_MULTIPLES[n] if sign == "*" else rng.choice(_EVENTS[sign]).format(n=n) for _, sign, n in chain]
    story = f"{name} has {chain[0].left} {things} and {events[0]}."
    if len(chain) == 1:
        question = rng.choice(_QUESTIONS[chain[0].sign]).format(name=name, things=things)
    else:
        story += f" Then {name} {', and then '.join(events[1:])}."
        question = f"How many {things} does {name} have in the end?"
    return WordProblem(f"{story} {question}", name, things, chain)
