"""`best_model/`: the export of the step with the best held-out figure, which its `best.json` names."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from prime_megatron.errors import writing
from prime_megatron.runs.checkpoints import Checkpoints
from prime_megatron.runs.history import Evaluation, History
from prime_megatron.runs.metrics import Journal
from prime_megatron.support.files import sync

BEST_FOLDER = "best_model"
BEST_FILE = "best.json"
EXPORTED = "The model is in"
"""In the outcome of a run that has exported its last step."""
_FORMATS = {
    "val/acc": "held-out accuracy {:.1%}",
    "val/score": "held-out score {:.4g}",
    "val/f1": "held-out F1 {:.1%}",
    "val/loss": "held-out loss {:.3f}",
}


class BestModel:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / BEST_FOLDER

    def step(self) -> int | None:
        """The step whose model the folder holds. None if there is no folder, or no run has labelled it."""
        return next((record["step"] for record in Journal(self.path / BEST_FILE)), None)

    def set_aside_if_dropped(self, resumed_step: int, warn: Callable[[str], None]) -> None:
        """Rename a model from steps that the run takes again. It is not removed: it may be better than any to come."""
        if (step := self.step()) is not None and step > resumed_step:
            aside = self._set_aside(f"dropped_step_{step:06d}")
            warn(f"{self.path} was from step {step}, which this run takes again. It is now {aside}.")

    @contextmanager
    def replacing(self, evaluation: Evaluation, history: History, say: Callable[[str], None]) -> Iterator[Path]:
        """Yield a hidden folder to export the model to, which then replaces `best_model/` together with its label.

        The old model is removed only if the new one is known to be better.
        """
        new, old = (self.path.with_name(f".{BEST_FOLDER}.{name}.partial") for name in ("new", "old"))
        with writing(self.path):
            try:
                yield new
                label = {"step": evaluation.step, evaluation.metric: evaluation.value}
                (new / BEST_FILE).write_text(json.dumps(label) + "\n")
                sync(new / BEST_FILE)
                step = self.step()
                if step is not None and history.are_comparable(step, evaluation.step):
                    self.path.rename(old)  # never half there under its own name
                elif self.path.exists():
                    aside = self._set_aside("unlabelled" if step is None else f"earlier_step_{step:06d}")
                    say(f"{self.path} cannot be compared with step {evaluation.step}, and is kept as {aside}.")
                new.rename(self.path)
            finally:
                for leftover in (new, old):
                    shutil.rmtree(leftover, ignore_errors=True)

    def _set_aside(self, suffix: str) -> Path:
        names = (self.path.with_name(f"{BEST_FOLDER}_{suffix}{f'_{n}' if n > 1 else ''}") for n in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))


def collapse_notice(run_dir: Path, history: History, outcome: str) -> list[str]:
    """A sentence that says so if the last model has collapsed. `outcome` tells whether `model/` holds that one."""
    if (began := history.collapse_step()) is None:
        return []
    last = run_dir / "model" if EXPORTED in outcome else f"The model of step {history.last_step}"
    return [f"{last} is the collapsed one: the collapse began at step {began}, and the run has not recovered."]


def better_models(run_dir: Path, history: History) -> list[str]:
    """Sentences that name the best model, unless it is the last, and after a collapse a checkpoint to branch from."""
    lines, best_model = [], BestModel(run_dir)
    step = best_model.step()
    if step is not None and (best := history.best_evaluation([step, history.last_step])) and best.step == step:
        last = history.best_evaluation([history.last_step])
        if not last or last.value != best.value:
            origin = f"from step {step}" if step else "the one before training"
            lines.append(f"The best model is {best_model.path}: {origin}, {_FORMATS[best.metric].format(best.value)}.")
    if (began := history.collapse_step()) is not None:
        lines += branch_advice(run_dir, history, began)
    return lines


def branch_advice(run_dir: Path, history: History, collapse_began: int) -> list[str]:
    """A sentence that names the best checkpoint from before a collapse, or says that there is none."""
    checkpoints = Checkpoints(run_dir)
    # A step's responses come from the model before it, so only an evaluation can clear the last checkpoint.
    last_good = collapse_began - (1 if history.best_evaluation([collapse_began - 1]) else 2)
    earlier = [step for step in checkpoints.steps() if step <= last_good]
    if not earlier:
        return ["No checkpoint is from before it, so start again in a new run.dir."]
    step = [*history.best_checkpoints(earlier), *earlier][0]
    return [f"To branch from before it, set run.start_from={checkpoints.path(step)}."]
