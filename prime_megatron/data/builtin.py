"""The tasks that need no download: `builtin:NAME`, and its held-out part `builtin:NAME/test`."""

import random

from prime_megatron.data.chain import CHAINS, chain_rows
from prime_megatron.data.maze import maze_rows
from prime_megatron.data.rows import Row
from prime_megatron.data.sums import sum_rows
from prime_megatron.data.word_problems import word_problems
from prime_megatron.data.worked_solutions import worked_solution
from prime_megatron.errors import UserError

_TRAINING_ROWS = 4096
_HELD_OUT_ROWS = 256
_OPERATIONS = {"arithmetic": (1,), "multistep": (2, 3), "steps": (1, 1, 1, 1, 2, 2, 3)}
_CHAINS = CHAINS | {"chain-steps": CHAINS["chain"]}


def rows(name: str) -> list[Row]:
    task, held_out = name.removesuffix("/test"), name.endswith("/test")
    if task in _CHAINS:
        labelled = task == "chain-steps"
        return chain_rows(_CHAINS[task], name, 512 if held_out else 16384, labelled, half_right=labelled and held_out)
    if task == "sums":
        return sum_rows(name, 512 if held_out else 16384)
    if task == "maze":
        if held_out:
            raise UserError("builtin:maze has no held-out part, since it is one maze. Evaluate on builtin:maze itself.")
        return maze_rows()
    if task not in _OPERATIONS:
        tasks = ", ".join(f"builtin:{known}" for known in (*_OPERATIONS, *_CHAINS, "sums", "maze"))
        raise UserError(f"There is no builtin:{name}. The built-in tasks are {tasks}; add /test for the held-out part.")
    problems = word_problems(_HELD_OUT_ROWS if held_out else _TRAINING_ROWS, _OPERATIONS[task], held_out)
    if task == "steps":
        rng = random.Random(name)
        solutions = ((problem.question, *worked_solution(problem, rng)) for problem in problems)
        return [{"prompt": prompt, "completions": steps, "labels": labels} for prompt, steps, labels in solutions]
    # As messages, so that they get no instruction: it would double their length, and a tiny model ignores it.
    return [
        {"prompt": [{"role": "user", "content": problem.question}], "answer": str(problem.answer), "ability": "math"}
        for problem in problems
    ]
