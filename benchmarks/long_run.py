"""Whether memory, descriptors, threads or processes grow over a long tiny PRIME run, with saves and evaluations.

Run `python -m benchmarks.long_run [--steps 300]` in a clone. Exits with an error if one of them does.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from tests.faults import fault, note_resources
from tests.jobs import train
from tests.toy import make_toy

ALLOWED_GROWTH = {"resident_mb": 5, "descriptors": 0, "threads": 0, "processes": 0}


def resources(config: Path, folder: Path, steps: int) -> dict[str, tuple[float, float]]:
    """Each count's median over the second sixth of the run, and over the last. They include the grading processes."""
    settings = [f"run.total_steps={steps}", "checkpoint.every_steps=5", "run.eval_every_steps=5", "actor.lr=1e-5"]
    notes = folder / "resources.jsonl"
    train(config, folder / "run", *settings, faults=[fault("between steps", None, note_resources, notes)]).wait()
    counts, sixth = [json.loads(line) for line in notes.read_text().splitlines()], steps // 6
    early, late = counts[sixth : 2 * sixth], counts[-sixth:]
    return {name: (median(row[name] for row in early), median(row[name] for row in late)) for name in ALLOWED_GROWTH}


def grown(counts: dict[str, tuple[float, float]]) -> list[str]:
    return [name for name, (early, late) in counts.items() if late - early > ALLOWED_GROWTH[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        counts = resources(make_toy(Path(scratch) / "toy"), Path(scratch), steps)
    for name, (early, late) in counts.items():
        print(f"{name}: {early:g} early, {late:g} late")
    if names := grown(counts):
        raise SystemExit(f"Grew: {', '.join(names)}")


if __name__ == "__main__":
    main()
