"""A run's folder: who may write to it, and the files that mark its state."""

import os
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from prime_megatron import __version__
from prime_megatron.config.loading import CONFIG_HEADER
from prime_megatron.errors import UserError, writing
from prime_megatron.runs.best_model import BEST_FOLDER, BestModel
from prime_megatron.runs.checkpoints import Checkpoints, Manifest
from prime_megatron.runs.metrics import CHANGES_FILE, METRICS_FILE, OUTCOME_FILE, WARNINGS_FILE, Journal
from prime_megatron.support import files

EXPORT_FOLDERS = {"policy": "model", "reward_model": "reward_model"}
CREDIT_MODELS = "credit_models"
"""Holds the exports of all other trained models, each under the name of its role."""
_EXPORTS = (*EXPORT_FOLDERS.values(), CREDIT_MODELS)
LOCK_FILE = ".lock"
"""This file is never removed, and so marks the folder as a run's."""
# What a run replaces or deletes, besides its exports.
OWN_ENTRIES = (
    "checkpoints",
    "samples",
    "report.html",
    METRICS_FILE,
    WARNINGS_FILE,
    OUTCOME_FILE,
    "FINISHED",
    "VERSION",
    CHANGES_FILE,
    BEST_FOLDER,
    "rollouts",
)
# Enough for the ranks of a killed job to notice and go.
LOCK_WAIT_SECONDS = 3


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path)
        self.stop_file, self._finished_file = path / "STOP", path / "FINISHED"

    def has_stop_file(self, since: float) -> bool:
        """Return whether a STOP file has been written since this time. An older one was meant for another process."""
        try:
            return self.stop_file.stat().st_mtime >= since
        except FileNotFoundError:
            return False

    def export_of(self, role: str) -> Path:
        return self.path / EXPORT_FOLDERS.get(role, f"{CREDIT_MODELS}/{role}")

    def is_exported(self, manifest: Manifest) -> bool:
        exports = [self.export_of(name) / "config.json" for name in manifest.learners]
        return manifest.step == self.checkpoints.steps()[0] and all(map(Path.exists, [self._finished_file, *exports]))

    def has_recorded(self, step: int) -> bool:
        return any(record["step"] == step for record in Journal(self.path / METRICS_FILE))

    def check_nothing_is_lost(self, model_paths: Mapping[str, str]) -> None:
        """Refuse a folder in which the run would replace its own inputs, or what it did not write."""
        for key, path in model_paths.items():
            for name in (*_EXPORTS, "checkpoints", BEST_FOLDER):
                if Path(path).expanduser().resolve().is_relative_to((self.path / name).resolve()):
                    raise UserError(f"{key} is in {self.path / name}, which this run replaces; choose another run.dir")
        if self.checkpoints.steps():
            return
        # Even a run's own export is kept when its checkpoints are gone: it is all that is left of the training.
        names = [*_EXPORTS, *(() if os.path.exists(self.path / LOCK_FILE) else OWN_ENTRIES)]
        if found := [name for name in names if _holds_something(self.path / name)]:
            raise UserError(
                f"{self.path} holds no checkpoint to continue from, and a new run would replace its "
                f"{', '.join(found)}; choose another run.dir, or move them"
            )

    def lock(self, warn: Callable[[str], None]) -> IO[bytes]:
        """Lock the folder against other runs, until the returned file is closed."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / LOCK_FILE).open("a+b", buffering=0)
        except OSError as error:
            raise UserError(f"cannot write to run.dir {self.path}: {error.strerror}") from error
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                if not files.lock(file, wait=False):
                    warn(f"The file system of {self.path} has no locks, so nothing stops a second run from using it.")
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    with file:
                        file.seek(0)
                        holder = file.read(200).decode(errors="replace") or "another process"
                    raise UserError(f"{self.path} is in use by {holder}") from None
                time.sleep(0.1)
        with suppress(OSError):  # only a note for the next process's message, which a full disk can do without
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        return file

    def begin(self, step: int, config: str, started_at: float, warn: Callable[[str], None]) -> None:
        """Clear what an earlier attempt left after `step`, and write the config and the version."""
        self._finished_file.unlink(missing_ok=True)
        if self.stop_file.exists() and self.stop_file.stat().st_mtime < started_at:  # meant for a process that is gone
            self.stop_file.unlink()
        with writing(self.checkpoints.root):
            self.checkpoints.tidy(step, warn)
            BestModel(self.path).set_aside_if_dropped(step, warn)
            for leftover in [*self.path.glob(".*.partial"), *self.path.glob(f"{CREDIT_MODELS}/.*.partial")]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        if not step and (self.path / METRICS_FILE).exists():
            warn("The earlier attempt saved no checkpoint, so the run starts again.")
        path = self.path / "config.yaml"
        with writing(path):
            # Never over a hand-written file, and whole or not at all: the next start may read its config from here.
            if path.exists() and not path.read_bytes().startswith(CONFIG_HEADER.encode()):
                names = (path.with_name(f"config.original{number or ''}.yaml") for number in count())
                shutil.copyfile(path, next(name for name in names if not name.exists()))
            with files.replacing(path) as partial:
                partial.write_text(CONFIG_HEADER + config, encoding="utf-8")
            (self.path / "VERSION").write_text(f"{__version__}\n")

    def end(self, finished: bool) -> None:
        if finished:
            with writing(self._finished_file):
                self._finished_file.touch()
        self.stop_file.unlink(missing_ok=True)


def _holds_something(path: Path) -> bool:
    return bool(os.listdir(path)) if os.path.isdir(path) else os.path.lexists(path)
