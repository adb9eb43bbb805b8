"""How the CPU time of an RL step grows with the number of turns in its responses.

Run `python -m benchmarks.turns [--turns 33 100 300] [OVERRIDE ...]` in a clone. A random model of two layers writes
16 responses, whose turns have about three tokens and whose replies have four. The times are those of the trainer's
process, without the environment's. To time another commit, check it out elsewhere and run this file against it:
`PYTHONPATH=OTHER_CLONE python benchmarks/turns.py`.
"""

import argparse
import tempfile
import time
from pathlib import Path

from prime_megatron.testing.random_model import small_config, write_random_model
from prime_megatron.testing.random_task import write_task
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer

# In a file of its own, so that the environment's processes import nothing.
ENVIRONMENT = """
class Endless:
    def step(self, text):
        return "5 6 7 8"
"""
PROMPTS, RESPONSES = 4, 4
MOST_TOKENS_PER_TURN = 16


def measure(folder: Path, turns: int, overrides: list[str]) -> str:
    """Run one step, and return a row of the table."""
    settings = [f"rollout={{environment: '{folder}/endless.py:Endless', stop: ['1'], n: {RESPONSES}}}"]
    settings += [f"rollout.max_turns={turns}", f"data.max_response_length={MOST_TOKENS_PER_TURN * turns}"]
    settings += [f"data.prompts_per_step={PROMPTS}", "algorithm.name=grpo", "model.dtype=float32"]
    settings += [f"run.dir={tempfile.mkdtemp(dir=folder)}", "rollout.engine=embedded", *overrides]
    config = write_task(folder, folder / "model", prompts=PROMPTS, prompt_length=32, overrides=settings)
    with open_trainer(Context(config)) as trainer:
        generate, seconds = trainer.generation.generate, []

        def timed_generate(*arguments):  # type: ignore[no-untyped-def]
            start = time.process_time()
            rollout = generate(*arguments)
            seconds.append(time.process_time() - start)
            return rollout

        trainer.generation.generate = timed_generate  # type: ignore[assignment, method-assign]
        start = time.process_time()
        metrics = trainer.step(1, 0, 2).metrics
        whole, (generating,) = time.process_time() - start, seconds
    taken, length = metrics["rollout/turns"], metrics["rollout/response_length"]
    per_turn = 1000 * generating / (taken * PROMPTS * RESPONSES)
    return f"| {taken:.0f} | {length:,.0f} | {generating:.2f} | {per_turn:.2f} | {whole - generating:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[33, 100, 300])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "endless.py").write_text(ENVIRONMENT)
        write_random_model(folder / "model", small_config() | {"tie_word_embeddings": False})
        measure(folder, 2, arguments.overrides)  # so that no row pays for imports
        rows = [measure(folder, turns, arguments.overrides) for turns in arguments.turns]
    print("\n| turns | tokens a response | generating, s | ms a turn | the rest of the step, s |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
