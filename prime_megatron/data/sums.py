"""The sums task: most are too long for a tiny model's head, and a fifth of the demonstrations ask Python."""

import random

from prime_megatron.data.rows import Row

SHORT_SHARE, TOOL_SHARE = 0.25, 0.2


def sum_rows(name: str, count: int) -> list[Row]:
    """Generate prompts with their answer, and a right response of one turn or two."""
    rng, rows = random.Random(name), []
    for _ in range(count):
        low, high = (1, 10) if rng.random() < SHORT_SHARE else (10_000, 100_000)
        terms = [rng.randrange(low, high) for _ in range(3)]
        expression, answer = "+".join(map(str, terms)), str(sum(terms))
        call = [("assistant", f"```python\nprint({expression})\n```"), ("tool", answer)]
        turns = [*(call if rng.random() < TOOL_SHARE else []), ("assistant", f"\\boxed{{{answer}}}")]
        rows.append(
            {
                "prompt": [{"role": "user", "content": expression}],
                "answer": answer,
                "response": [{"role": role, "content": text} for role, text in turns],
            }
        )
    return rows
