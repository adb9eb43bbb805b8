"""What the learning benchmarks share: running a command once for each folder, and intervals over seeds."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from prime_megatron.config import load_config
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.runs.metrics import METRICS_FILE, Journal
from prime_megatron.support.intervals import mean_estimate
from prime_megatron.trainer.audit import audit
from prime_megatron.trainer.labelling import label
from prime_megatron.trainer.prm import train_prm
from prime_megatron.trainer.rl import train
from prime_megatron.trainer.sft import sft

# These are called directly, since the command line makes new process groups for each run, whose threads would pile up.
COMMANDS = {"train": train, "audit": audit, "label": label, "train-prm": train_prm, "sft": sft}


def run(command: str, arguments: Sequence[str], folder: Path) -> Path:
    """Run a command in this process, unless it has finished before. Its output goes into a log beside the folder."""
    config, *overrides = arguments
    log, unfinished = (folder.with_name(folder.name + suffix) for suffix in (".log", ".unfinished.log"))
    if not log.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("a", buffering=1) as output, redirect_stdout(output):
            COMMANDS[command](load_config(config, [*overrides, f"run.dir={folder}"]), Supervision())
        unfinished.rename(log)
    return folder


def series(folder: Path, metric: str) -> list[float]:
    """Return a metric's values, at the steps of a run that have it."""
    return [record[metric] for record in Journal(folder / METRICS_FILE) if metric in record]


def percent(values: Sequence[float]) -> str:
    """Write the mean of some shares and its 95% t interval, in percent."""
    estimate = mean_estimate(values)
    return f"{100 * estimate.value:.0f} ± {100 * (estimate.high - estimate.value):.0f}"
