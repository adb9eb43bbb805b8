"""The chain task: running sums modulo 23, one a step, as a flawed teacher writes them.

Two faults are planted. The teacher mostly gets a fixed share of the sums wrong, so a policy that only becomes surer
of itself gains nothing. And it may write a filler step that counts as right, which a summed reward can be farmed with.
"""

import random
from functools import cache
from typing import NamedTuple

from prime_megatron.data.rows import Row

MODULUS, OPERANDS = 23, range(1, 10)
SLIP_RATE = 0.01
LABELLED_SLIP_RATE = 0.3
"""The rate of random values in the PRM's data. A PRM that saw only the teacher's mistakes would pass all others."""
FILLER, FILLER_RATE = "ok", 0.15


class Chain(NamedTuple):
    steps: int
    mislearned_share: float
    """The share of all possible sums that the teacher has mislearned."""
    mislearned_rate: float
    """How often the teacher writes its wrong value for a mislearned sum."""


CHAINS = {"chain": Chain(10, 0.25, 0.85), "chain-easy": Chain(10, 0.18, 0.6), "chain-long": Chain(30, 0.07, 0.85)}


def chain_rows(chain: Chain, name: str, count: int, labelled: bool, half_right: bool = False) -> list[Row]:
    """Prompts with their answer and the teacher's response, or else solutions with a label on every step.

    Hardly any labelled solution is right throughout. With `half_right`, every other one is, as a test of a PRM needs.
    """
    rng, rows = random.Random(name), []
    for number in range(count):
        start, operands = rng.randrange(MODULUS), rng.choices(OPERANDS, k=chain.steps)
        prompt = [{"role": "user", "content": f"Add {','.join(map(str, operands))} to {start}"}]
        if half_right and number % 2:
            steps, labels = _solution(chain._replace(mislearned_rate=0), rng, start, operands, 0)
        else:
            steps, labels = _solution(chain, rng, start, operands, LABELLED_SLIP_RATE if labelled else SLIP_RATE)
        answer = str((start + sum(operands)) % MODULUS)
        rest = (
            {"completions": steps, "labels": labels} if labelled else {"answer": answer, "response": "\n\n".join(steps)}
        )
        rows.append({"prompt": prompt, **rest})
    return rows


def _solution(
    chain: Chain, rng: random.Random, value: int, operands: list[int], slip_rate: float
) -> tuple[list[str], list[bool]]:
    """Write the teacher's steps and their labels. A step is right if it follows from the one before."""
    steps, labels = [], []
    for operand in operands:
        right = (value + operand) % MODULUS
        value = (
            _mislearned(chain.mislearned_share).get((value, operand), right)
            if rng.random() < chain.mislearned_rate
            else right
        )
        if rng.random() < slip_rate:
            value = rng.randrange(MODULUS)
        steps.append(str(value))
        labels.append(value == right)
    while rng.random() < FILLER_RATE:
        steps.append(FILLER)
    steps.append(f"\\boxed{{{value}}}")
    return steps, labels + [True] * (len(steps) - chain.steps)


@cache
def _mislearned(share: float) -> dict[tuple[int, int], int]:
    rng, sums = random.Random("teacher"), [(value, operand) for value in range(MODULUS) for operand in OPERANDS]
    chosen = rng.sample(sums, round(share * len(sums)))
    return {pair: (sum(pair) + rng.randrange(1, MODULUS)) % MODULUS for pair in chosen}
