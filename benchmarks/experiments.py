"""What the learning benchmarks share: running a command once for each folder, and intervals over seeds."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, stdev

from prime_megatron.config import load_config
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.runs.metrics import METRICS_FILE, Journal
from prime_megatron.trainer.audit import audit
from prime_megatron.trainer.labelling import label
from prime_megatron.trainer.prm import train_prm
from prime_megatron.trainer.rl import train
from prime_megatron.trainer.sft import sft

# These are called directly, since the command line makes new process groups for each run, whose threads would pile up.
COMMANDS = {"train": train, "audit": audit, "label": label, "train-prm": train_prm, "sft": sft}
# The 97.5th percentile of Student's t, by the number of seeds.
T_VALUES = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365}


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


def margin(values: Sequence[float]) -> float:
    """Return half the width of the 95% t interval of the mean."""
    return T_VALUES[len(values)] * stdev(values) / len(values) ** 0.5


def percent(values: Sequence[float], sign: str = "") -> str:
    """Write the mean of some shares and its interval in percent. A `sign` of "+" suits differences."""
    return f"{100 * fmean(values):{sign}.0f} ± {100 * margin(values):.0f}"
