"""Held-out accuracy of GRPO, DAPO, PRIME and PURE on the built-in task, against steps and against seconds.

Runs the quickstart presets, one after another, and draws the figure. Finished runs are not repeated.
"""

import argparse
import json
import shutil
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RECIPES = {
    "GRPO": ["quickstart", "algorithm.name=grpo"],
    "DAPO": ["quickstart_dapo"],
    "PRIME": ["quickstart"],
    "PURE": ["quickstart_pure"],
}


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "prime_megatron", *arguments], check=True)


def curve(folder: Path) -> np.ndarray:
    """[evaluations, 3]: step, seconds of training so far, accuracy in percent."""
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    timed = zip(records, accumulate(record.get("time/step", 0) for record in records), strict=True)
    return np.array(
        [(record["step"], seconds, 100 * record["val/acc"]) for record, seconds in timed if "val/acc" in record]
    )


def draw(curves: dict[str, np.ndarray], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (panel, label) in enumerate(zip(panels, ["steps", "seconds of training"], strict=True)):
        for colour, (name, seeds) in enumerate(curves.items()):
            for seed in seeds:
                panel.plot(seed[:, column], seed[:, 2], f"C{colour}", alpha=0.25, linewidth=1)
            panel.plot(*seeds.mean(0)[:, [column, 2]].T, f"C{colour}", marker="o", markersize=4, label=name)
        panel.set(xlabel=label, ylim=(0, 100))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.2)
    panels[0].set(ylabel="held-out accuracy, %", xticks=seeds[0, :, 0])
    panels[0].legend(frameon=False, title="mean; thin lines are seeds")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--figure", type=Path, default=Path("docs/images/learning.png"))
    arguments = parser.parse_args()

    run("train-prm", "quickstart_prm")
    curves: dict[str, list[np.ndarray]] = {name: [] for name in RECIPES}
    for seed in range(arguments.seeds):
        for name, config in RECIPES.items():
            folder = arguments.runs / f"{name.lower()}-{seed}"
            if not (folder / "FINISHED").exists():
                length = f"run={{seed: {seed}, total_steps: {arguments.steps}, eval_every_steps: 4}}"
                run("train", *config, length, f"run.dir={folder}")
                shutil.rmtree(folder / "checkpoints")
            curves[name].append(curve(folder)[: arguments.steps // 4 + 1])

    for name, seeds in curves.items():
        ends = ", ".join(f"{seed[0, 2]:.0f} to {seed[-1, 2]:.0f}%" for seed in seeds)
        print(f"{name}: {ends}; {np.mean([seed[-1, 1] for seed in seeds]):.0f} s of training")
    arguments.figure.parent.mkdir(parents=True, exist_ok=True)
    draw({name: np.array(seeds) for name, seeds in curves.items()}, arguments.figure)


if __name__ == "__main__":
    main()
