"""Copies of the metrics for TensorBoard and Weights & Biases. `metrics.jsonl` is the record; these may fail."""

import importlib.util
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from prime_megatron.errors import UserError
from prime_megatron.runs.metrics import Record
from prime_megatron.settings.tracking import TrackingConfig

_WANDB_TIMEOUT_SECONDS = 60


class TrackedRun(NamedTuple):
    folder: Path
    tracking: TrackingConfig
    settings: dict[str, Any]
    resume_step: int | None


class _Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier event files hold from `purge_step` on.
        purge_step = 0 if run.resume_step is None else run.resume_step + 1
        self._writer = SummaryWriter(str(run.folder / "tensorboard" / (run.tracking.name or "")), purge_step=purge_step)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        run_dir = run.folder.resolve()
        id_file = run_dir / "wandb" / "run_id"
        if run.resume_step is None or not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(6))
        self._run = wandb.init(
            project=run.tracking.wandb_project,
            name=run.tracking.name or run_dir.name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=str(run_dir),
            config=run.settings,
            settings=wandb.Settings(
                silent=True,
                console="off",
                login_timeout=_WANDB_TIMEOUT_SECONDS,
                init_timeout=_WANDB_TIMEOUT_SECONDS,
                finish_timeout=_WANDB_TIMEOUT_SECONDS,
            ),
        )
        # W&B's own step counter cannot go back, so it would discard the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


_TRACKERS: dict[str, Callable[[TrackedRun], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def require_trackers(config: TrackingConfig) -> None:
    """Refuse a tracker that is not installed, without importing any."""
    for name in config.trackers:
        spec = importlib.util.find_spec(name)
        # A folder of logs named `wandb` in the working directory is found too, as a package without an origin.
        if spec is None or spec.origin is None:
            raise UserError(
                f"tracking.trackers names {name}, which is not installed. "
                f"Install the extra (`pip install -e '.[{name}]'` in a clone), or remove it from the list."
            )


class Trackers:
    """The configured trackers. One that fails is reported through `warn(step, message)` and left out from then on."""

    def __init__(self, run: TrackedRun, warn: Callable[[int, str], None]) -> None:
        self._warn = warn
        self._step = run.resume_step or 0
        self._started: dict[str, _Tracker] = {}
        self._failed: set[str] = set()
        for name in dict.fromkeys(run.tracking.trackers):
            with self._guard(name):
                self._started[name] = _TRACKERS[name](run)

    def log(self, record: Record) -> None:
        self._step = record["step"]
        values = {name: value for name, value in record.items() if name != "step" and value is not None}
        for name, tracker in self._started.items():
            if name not in self._failed:
                with self._guard(name):
                    tracker.log(self._step, values)

    def close(self) -> None:
        while self._started:
            name, tracker = self._started.popitem()
            with self._guard(name):
                tracker.close()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a plug-in boundary: no tracker's failure is worth a training run
            if name not in self._failed:
                self._failed.add(name)
                cause = f"{type(error).__name__}: {error}"
                self._warn(self._step, f"The {name} tracker failed and is off for the rest of this run. {cause}")
