"""`prime_megatron.train`, for scripts and notebooks.

The run is a child process. A rank takes over its signals, ends at once when another rank fails, and can start vLLM only
once; none of that may happen to the caller's interpreter.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_megatron import cli
from prime_megatron.config import dump_config, load_config
from prime_megatron.distributed.failure import FAILURE_FILE
from prime_megatron.errors import RunError, UserError
from prime_megatron.runs.best_model import BestModel
from prime_megatron.runs.metrics import METRICS_FILE, Journal

_BOOTSTRAP = f"from {__name__} import _child; _child()"


@dataclass(frozen=True)
class TrainResult:
    metrics: list[dict[str, Any]]
    """The rows of metrics.jsonl."""
    model_path: Path | None
    """The trained policy, in Hugging Face format. None if the run was stopped before its end."""
    best_model_path: Path | None = None
    """The model with the best held-out figure, which is the one to take if the run collapsed. None without one."""


def train(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, nproc: int = 1
) -> TrainResult:
    """Do what `prime-megatron train` does. `config` is a path, a preset's name, or a mapping of sections.

    `overrides` maps dotted keys to values. Raises `UserError` for a mistake, and `RuntimeError` if the run fails. On
    KeyboardInterrupt the run saves first.
    """
    if type(nproc) is not int or nproc < 1:
        raise UserError(f"nproc must be a positive whole number, not {nproc!r}")
    resolved = load_config(config, overrides or {})
    with tempfile.TemporaryDirectory() as scratch:
        config_file, failure_file = Path(scratch, "config.yaml"), Path(scratch, "failure")
        config_file.write_text(dump_config(resolved), encoding="utf-8")
        status = _run(["train", str(config_file), *[f"--nproc={nproc}"] * (nproc > 1)], failure_file)
        if status:
            told = failure_file.read_text(encoding="utf-8").partition("\n")[2] if failure_file.exists() else ""
            message = told.removeprefix("Error: ") or f"The run ended with exit status {status}; see its output."
            raise UserError(message) if status == 2 else RunError(message)
    folder = resolved.run.dir
    model = folder / "model" if (folder / "FINISHED").exists() else None
    best = BestModel(folder)
    return TrainResult(list(Journal(folder / METRICS_FILE)), model, None if best.step() is None else best.path)


def _run(arguments: list[str], failure_file: Path) -> int:
    path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])  # for `module:name`
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", FAILURE_FILE: str(failure_file)}
    with subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | own,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that a Ctrl-C reaches it once, through this process
    ) as child:
        assert child.stdout
        interrupted = False
        while True:
            try:
                for line in child.stdout:
                    print(line, end="", flush=True)  # a notebook shows only what goes through sys.stdout
                child.wait()
                break
            except KeyboardInterrupt:
                interrupted = True
                child.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return child.returncode


def _child() -> None:
    def stop_with_the_caller() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_caller, daemon=True).start()
    sys.exit(cli.main(sys.argv[1:]))
