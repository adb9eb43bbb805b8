"""A run's folder: who may write to it, and whether a config continues what it holds."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from prime_megatron.config import Config
from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import Manifest

STOP_FILE = "STOP"
FINISHED_FILE = "FINISHED"
EXPORT_FOLDERS = {"policy": "model", "reward_model": "reward_model"}
# Enough for the ranks of a killed job to notice and go.
LOCK_WAIT_SECONDS = 3
# Changing one of these would make the rest of the run another experiment.
FIXED_KEYS = (
    "run.seed",
    "rollout.n",
    "data.shuffle",
    "algorithm.*",
    "actor.loss_agg_mode",
    "actor.clip_ratio*",
    "reward_model.update",
    "reward_model.loss_type",
    "reward_model.beta_train",
    "reward_model.prime_*",
    "reward_model.credit_assignment",
    "prm_training.head_steps",
)


def lock(run_dir: Path, warn: Callable[[str], None]) -> IO[str]:
    """Held until the file is closed. The kernel releases it when the process dies, however it dies."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        file = (run_dir / ".lock").open("a+")
    except OSError as error:
        raise UserError(f"cannot write to run.dir {run_dir}: {error.strerror}") from error
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                with file:
                    file.seek(0)
                    raise UserError(f"{run_dir} is in use by {file.read() or 'another process'}") from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warn(f"The file system of {run_dir} has no locks, so nothing stops a second run from using it.")
            break
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.flush()
    return file


def check_continues(manifest: Manifest, config: Config, identity: dict[str, str]) -> list[str]:
    """Refuse a changed model, dataset or algorithm. Returns the other changes."""
    before, now = dict(_flatten(manifest.config)), dict(_flatten(config.model_dump(mode="json")))
    changes = {
        key: f"{key}: {before[key]!r} -> {now[key]!r}" for key in before if now.get(key, before[key]) != before[key]
    }
    refused = [line for key, line in changes.items() if any(fnmatch(key, pattern) for pattern in FIXED_KEYS)]
    for key in sorted(manifest.identity.keys() | identity.keys()):
        if manifest.identity.get(key) != identity.get(key):
            refused.append(changes.get(key, f"{key}: {now[key]!r}") + " (the contents differ)")
    if refused:
        raise UserError(
            f"{config.run.dir} holds a run of {manifest.step} steps with other settings:\n  "
            + "\n  ".join(refused)
            + "\nRestore them to continue it, or choose another run.dir."
        )
    return [line for key, line in changes.items() if key != "run.dir"]


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
