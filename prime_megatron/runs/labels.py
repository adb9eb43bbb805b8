"""The folder that `label` writes: the labelled solutions, and how far it has come, to continue after a kill."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError, writing
from prime_megatron.support.files import replacing, sync


@dataclass
class LabelProgress:
    """What `label` has done so far."""

    identity: dict[str, Any]
    """The settings and fingerprints that the labels depend on."""
    position: int = 0
    """The next position in the stream of prompts."""
    size: int = 0
    """The bytes of steps.jsonl that these counts cover. Anything after them is from a round that did not end."""
    prompts: int = 0
    unsolved_prompts: int = 0
    solutions: int = 0
    steps: int = 0
    wrong_steps: int = 0
    tokens: int = 0
    """The tokens generated, for responses and completions."""


class LabelFolder:
    """Appends rounds of solutions to `steps.jsonl`. A round counts once `progress.json` has been replaced after it."""

    def __init__(self, path: Path) -> None:
        self.path, self.steps_file, self._progress_file = path, path / "steps.jsonl", path / "progress.json"
        self._finished_file = path / "FINISHED"

    def read_progress(self, identity: dict[str, Any]) -> LabelProgress:
        """Return the progress so far, without writing. Labels that were made under another `identity` are refused."""
        size = self.steps_file.stat().st_size if self.steps_file.is_file() else 0
        advice = "Choose another run.dir, or move that folder away"
        if not self._progress_file.is_file():
            if size:
                raise UserError(f"{self.steps_file} exists without its progress.json, and would be replaced. {advice}")
            return LabelProgress(identity)
        try:
            progress = LabelProgress(**json.loads(self._progress_file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self._progress_file} is damaged: {error}. {advice}") from error
        if not progress.size and not size:  # nothing would be mixed or lost
            return progress if progress.identity == identity else LabelProgress(identity)
        changed = [key for key, before in progress.identity.items() if identity.get(key) != before]
        changed += [key for key in identity if key not in progress.identity and key.startswith("reward.kwargs.")]
        if changed:
            changes = (f"{key}: {progress.identity.get(key)!r} -> {identity.get(key)!r}" for key in changed)
            lines = "".join(f"\n  {change}" for change in changes)
            raise UserError(f"{self.path} holds labels that were made with other settings:{lines}\n{advice}")
        if size < progress.size:
            raise UserError(f"{self.steps_file} has lost solutions since `label` wrote it. {advice}")
        return progress

    def begin(self, progress: LabelProgress) -> None:
        """Drop the solutions of a round that did not end."""
        with writing(self.path):
            self._finished_file.unlink(missing_ok=True)
            self._save(progress)
            self.steps_file.touch()
            os.truncate(self.steps_file, progress.size)

    def append(self, rows: Sequence[Mapping[str, Any]], progress: LabelProgress) -> None:
        """Add a round's solutions, and save `progress` with the file's new size."""
        with writing(self.steps_file), self.steps_file.open("ab") as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())
            progress.size = file.tell()
        with writing(self._progress_file):
            self._save(progress)

    def finish(self) -> None:
        """Mark the labels as complete, so that a SLURM job is not requeued."""
        with writing(self._finished_file):
            self._finished_file.touch()

    def _save(self, progress: LabelProgress) -> None:
        with replacing(self._progress_file) as partial:
            partial.write_text(json.dumps(asdict(progress), indent=2) + "\n")
            sync(partial)
