"""Held-out accuracy before and after a preset's training, over seeds. Finished runs are not repeated."""

import argparse
from pathlib import Path

from benchmarks.experiments import percent, run, series

FOLDER = Path("runs/learning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["quickstart"], help="such as quickstart_dapo")
    parser.add_argument(
        "--seeds", type=int, choices=range(2, 101), metavar="N", default=8, help="how many, counted from 1"
    )
    arguments = parser.parse_args()
    for preset in arguments.presets:
        before, after = [], []
        for seed in range(1, arguments.seeds + 1):
            folder = run("train", [preset, f"run.seed={seed}"], FOLDER / f"{Path(preset).stem}-seed{seed}")
            first, *_, last = series(folder, "val/acc")
            print(f"{folder}: from {first:.1%} to {last:.1%}", flush=True)
            before.append(first)
            after.append(last)
        print(f"{preset}, in percent with 95% intervals: from {percent(before)} to {percent(after)}")


if __name__ == "__main__":
    main()
