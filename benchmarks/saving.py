"""How long a checkpoint stalls the quickstart, and how much the writing slows the step that it overlaps.

Run `python -m benchmarks.saving [--saves 4] [OVERRIDE ...]` in a clone. `checkpoint.in_background=false` times a save
that training waits for. To time another commit, check it out elsewhere and run this file against it:
`PYTHONPATH=OTHER_CLONE python benchmarks/saving.py`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

import prime_megatron
from prime_megatron import cli
from prime_megatron.distributed.heartbeat import Heartbeat

EVERY_STEPS = 3


def gaps_between_steps(arguments: list[str]) -> list[float]:
    """Run the command, and return the seconds from each step's end to the first phase of the next."""
    beat, gaps, ended = Heartbeat.beat, [], []

    def timed_beat(heartbeat: Heartbeat, phase: str | None = None) -> None:
        if phase == "between steps":
            ended[:] = [time.perf_counter()]
        elif ended and phase not in (None, "checkpoint"):
            gaps.append(time.perf_counter() - ended.pop())
        beat(heartbeat, phase)

    Heartbeat.beat = timed_beat  # type: ignore[assignment, method-assign]
    if status := cli.main(arguments):
        raise SystemExit(status)
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    steps = EVERY_STEPS * arguments.saves + 2
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", f"run.total_steps={steps}", f"checkpoint.every_steps={EVERY_STEPS}"]
        # Without a filter, every step samples the same number of responses.
        settings += ["data.val_files=[]", "algorithm.filter=none"]
        gaps = gaps_between_steps(["train", "quickstart", *settings, *arguments.overrides])
        records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        size = sum(path.stat().st_size for path in Path(folder).glob(f"checkpoints/step_{steps:06d}/**/*.distcp"))
    stalls = gaps[EVERY_STEPS - 1 : steps - 1 : EVERY_STEPS]
    seconds = {record["step"]: record["time/step"] for record in records if record["step"] > 1}
    after_a_save = [value for step, value in seconds.items() if step % EVERY_STEPS == 1]
    before_a_save = [value for step, value in seconds.items() if step % EVERY_STEPS == 0]
    print(f"\n{Path(prime_megatron.__file__).parent}: checkpoints of {size / 1e9:.2f} GB")
    print(f"Stall: {fmean(stalls):.2f} s a save ({', '.join(f'{stall:.2f}' for stall in stalls)})")
    print(f"A step takes {fmean(after_a_save):.2f} s after a save, and {fmean(before_a_save):.2f} s before one")


if __name__ == "__main__":
    main()
