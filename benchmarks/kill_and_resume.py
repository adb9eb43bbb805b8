"""Kills a tiny PRIME run with SIGKILL at random moments. Each time, the same command has to finish it as if unbroken.

Run `python -m benchmarks.kill_and_resume [--kills 50] [--seed 0] [--ranks 1] [OVERRIDE ...]` in a clone.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tests.jobs import Job, train, wait_until
from tests.toy import make_toy, read_metrics

# With one checkpoint kept and one saved at every step, a careless save has the most to destroy.
SETTINGS = ["run.total_steps=3", "checkpoint.every_steps=1", "checkpoint.keep=1", "actor.warmup_steps=2"]
SETTINGS += ["run.eval_every_steps=1"]
EXPORTS = ("model", "reward_model", "best_model")


def kill_rounds(
    config: Path, folder: Path, kills: int, seed: int, ranks: int = 1, overrides: Sequence[str] = ()
) -> Iterator[str]:
    """Yields what each kill interrupted, once its run has been finished and compared."""
    chance, unbroken, broken = random.Random(seed), folder / "unbroken", folder / "broken"
    job = train(config, unbroken, *SETTINGS, *overrides, ranks=ranks)
    _wait_for(job, unbroken / ".lock")
    started = time.monotonic()
    job.wait()
    seconds = time.monotonic() - started

    while kills:
        shutil.rmtree(broken, ignore_errors=True)
        job = train(config, broken, *SETTINGS, *overrides, ranks=ranks)
        _wait_for(job, broken / ".lock")
        time.sleep(chance.uniform(0, seconds))
        if kills % 2:  # every other kill waits for the next save
            _wait_for(job, broken / "checkpoints/partial")
            time.sleep(chance.uniform(0, seconds / 20))
        if job.running():
            with suppress(ProcessLookupError):
                os.kill(chance.choice(job.pids), signal.SIGKILL)
        if -signal.SIGKILL not in job.wait(None).statuses:
            assert not any(job.statuses), job.output
            seconds *= 0.9
            continue  # it finished first
        moment = _moment(broken)
        train(config, broken, *SETTINGS, *overrides, ranks=ranks).wait()
        for file in [*(f"{name}/model.safetensors" for name in EXPORTS), "best_model/best.json"]:
            assert (broken / file).read_bytes() == (unbroken / file).read_bytes(), f"{file} differs: killed {moment}"
        assert read_metrics(broken) == read_metrics(unbroken), f"the metrics differ: killed {moment}"
        left_over = {path.name for path in broken.glob("checkpoints/*")} & {"partial", "removing"}
        assert not left_over and not list(broken.glob("*best_model?*")), f"a save is left over: killed {moment}"
        kills -= 1
        yield moment


def _wait_for(job: Job, path: Path) -> None:
    wait_until(lambda: path.exists() or None not in job.statuses, poll_seconds=0.005)


def _moment(run_dir: Path) -> str:
    entries = [path.name for path in run_dir.glob("checkpoints/*")]
    if "partial" in entries or "removing" in entries or any(run_dir.glob(".*best_model*")):
        return "in a save"
    if "step_000003" in entries:
        return "after the last save"
    return "between saves" if entries else "before the first save"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--kills": 50, "--seed": 0, "--ranks": 1}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    moments: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        config = make_toy(Path(scratch) / "toy")
        for moment in kill_rounds(
            config, Path(scratch), arguments.kills, arguments.seed, arguments.ranks, arguments.overrides
        ):
            moments[moment] += 1
            print(f"{moments.total()}: killed {moment}; finished with the same weights and metrics", flush=True)
    print(f"{moments.total()} kills:", ", ".join(f"{count} {moment}" for moment, count in moments.most_common()))


if __name__ == "__main__":
    main()
