"""The maze with and without credit for each turn. `tune` chooses each side's learning rate, and `compare` reports."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.experiments import percent, run, series

FOLDER = Path("runs/maze-benchmark")
ARMS = {"outcome": ["credit.turns=null"], "turns": []}
RATES = ("3e-3", "1e-2", "3e-2")
TUNED = {"outcome": "1e-2", "turns": "1e-2"}
TUNING_SEEDS, SEEDS = (101, 102), range(1, 9)


def train(arm: str, rate: str, seed: int) -> tuple[float, float]:
    """Return the share of all training walks that got out, and that of the greedy walks after the last step."""
    overrides = [*ARMS[arm], f"actor.lr={rate}", f"run.seed={seed}", "run.eval_every_steps=0"]
    folder = run("train", ["maze", *overrides], FOLDER / f"{arm}-{rate}-seed{seed}")
    return fmean(series(folder, "reward/acc")), series(folder, "val/acc")[-1]


def tune(arms: list[str]) -> None:
    """Print each rate's figures. The one with the most greedy walks that get out goes into `TUNED`."""
    for arm in arms:
        for rate in RATES:
            during, after = zip(*(train(arm, rate, seed) for seed in TUNING_SEEDS), strict=True)
            print(f"{arm}, {rate}: {fmean(during):.1%} in training, {fmean(after):.1%} after it", flush=True)


def compare(arms: list[str]) -> None:
    """Print means over the seeds with 95% t intervals, and the differences seed by seed."""
    results = {arm: [train(arm, TUNED[arm], seed) for seed in SEEDS] for arm in arms}
    for index, title in enumerate(("training walks that get out", "greedy walks that get out after training")):
        shares = {arm: [result[index] for result in results[arm]] for arm in arms}
        print(f"% of {title}:", ", ".join(f"{arm} {percent(shares[arm])}" for arm in arms))
        if len(shares) == len(ARMS):
            gains = [turns - outcome for turns, outcome in zip(shares["turns"], shares["outcome"], strict=True)]
            print(f"  turns less outcome: {percent(gains)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["compare", "tune"], default="compare")
    parser.add_argument("--arm", choices=ARMS, help="run one side only, so that two cores can share the work")
    arguments = parser.parse_args()
    {"compare": compare, "tune": tune}[arguments.part]([arguments.arm] if arguments.arm else list(ARMS))
