"""The `checkpoints/` folder: what is in it, which entry is whole, and adding one atomically. Imports no torch."""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StringConstraints, TypeAdapter, ValidationError

from prime_megatron.config.migration import migrated
from prime_megatron.errors import RunError, UserError
from prime_megatron.models.tensors import Adapter, Head
from prime_megatron.support.files import sync

FORMAT = 1
MANIFEST = "checkpoint.json"
CARRIED = "carried_groups.safetensors"

RoleName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # it names a folder
Command = Literal["train", "train-prm", "sft"]


@dataclass(frozen=True)
class LearnerState:
    updates: int
    skipped_in_a_row: int
    head: Head
    adapter: Adapter | None = None
    """The model's LoRA adapter, if it has one. The saved tensors are then the adapter's factors."""


@dataclass(frozen=True)
class Manifest:
    """Everything in a checkpoint that is not a tensor."""

    command: Command
    step: int
    position: int
    """How many rows of the data stream are used up."""
    unrecorded_metrics: dict[str, int | float] | None
    """The step's metrics, when the run was stopped before its evaluation ended."""
    learners: dict[RoleName, LearnerState]
    """The trained models, by role."""
    identity: dict[str, str]
    config: dict[str, Any]
    version: str = "0.1.0"
    """The version of the package that wrote the checkpoint. Version 0.1.0 did not record it."""
    responses: int | None = None
    """The number of responses sampled so far. Version 0.1.0 did not count them."""
    data_start_step: int = 0
    """The step after which `position` started from 0: later than 0 in a branch with other data."""
    contents: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the data files and of the user's code, by config key. Versions up to 0.2.0 wrote none."""


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / "checkpoints"
        self.partial = self.root / "partial"

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:06d}"

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, the newest first."""
        names = (re.fullmatch(r"step_(\d{6}|[1-9]\d{6,})", path.name) for path in self.root.glob("step_*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest(
        self, warn: Callable[[str], None], damage: Callable[[int], str | None] = lambda _: None
    ) -> Manifest | None:
        """Return the newest whole checkpoint, or None if there has never been one. `damage` checks a step's tensors."""
        problems = []
        for step in self.steps():
            try:
                manifest = read_manifest(self.path(step))
                if manifest.step != step:
                    raise Damaged(self.path(step), f"it holds step {manifest.step}")
                if problem := damage(step):
                    raise Damaged(self.path(step), problem)
                return manifest
            except Damaged as error:
                problems.append(f"{error}.")
                warn(f"{error}. Looking for an earlier checkpoint.")
        if problems:
            raise RunError(" ".join(problems) + " No whole checkpoint is left. To start again, choose a new run.dir.")
        return None

    def tidy(self, resumed_step: int, warn: Callable[[str], None]) -> None:
        """Clear what a killed save left, and set aside the damaged checkpoints that are newer than the resumed one."""
        if self.partial.exists():
            warn("The last save was cut short, and is discarded.")
            shutil.rmtree(self.partial)
        shutil.rmtree(self.root / "removing", ignore_errors=True)
        for step in self.steps():
            if step > resumed_step:
                aside = self.root / f"damaged_{self.path(step).name}"
                shutil.rmtree(aside, ignore_errors=True)
                self.path(step).rename(aside)

    def commit(self, manifest: Manifest, keep: int, keep_every_steps: int = 0, best: Collection[int] = ()) -> None:
        """Make the partial folder a checkpoint. Only then do older ones go, except those of the `best` steps."""
        files = sorted(path for path in self.partial.rglob("*") if path.is_file())
        sizes = {path.relative_to(self.partial).as_posix(): path.stat().st_size for path in files}
        # The tensors' records have checksums of their own.
        sums = {name: zlib.crc32((self.partial / name).read_bytes()) for name in sizes if not name.endswith(".distcp")}
        values = {"format": FORMAT, **asdict(manifest), "files": sizes, "checksums": sums}
        (self.partial / MANIFEST).write_text(json.dumps(values | {"checksum": _checksum(values)}, indent=1))
        for path in [*self.partial.rglob("*"), self.partial]:
            sync(path)
        self.partial.rename(self.path(manifest.step))
        sync(self.root)
        for step in self.steps()[keep:]:
            multiples = (keep_every_steps, self._keep_every_steps_of(step))
            if step in best or any(every and step % every == 0 for every in multiples):
                continue
            shutil.rmtree(self.path(step).rename(self.root / "removing"))  # never half there under its own name

    def _keep_every_steps_of(self, step: int) -> int:
        """Return `keep_every_steps` as it was when this checkpoint was saved, which later commands do not undo."""
        try:
            return int(json.loads((self.path(step) / MANIFEST).read_text())["config"]["checkpoint"]["keep_every_steps"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):  # damaged, or of a version without the key
            return 0


def is_checkpoint_model(folder: Path) -> bool:
    """Whether these are a checkpoint's config and tokenizer, whose weights are beside them."""
    return folder.name == "files" and (folder.parent.parent / MANIFEST).exists()


def named_checkpoint(path: Path) -> Path:
    """Return `path` if it is a checkpoint, and the newest checkpoint if it is a run's folder."""
    if (path / MANIFEST).exists():
        return path
    if not (steps := Checkpoints(path).steps()):
        raise UserError(f"{path} is neither a checkpoint nor the folder of a run that has one")
    return Checkpoints(path).path(steps[0])


class Damaged(UserError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"{folder} is damaged: {problem}")


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest, and check every file's size, and the checksums of all but the tensors' files."""
    try:
        values = json.loads((folder / MANIFEST).read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise Damaged(folder, f"cannot read {MANIFEST} ({error})") from error
    except OSError as error:  # a matter of permissions or of the mount, which going back a checkpoint would not mend
        raise RunError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from error
    if not isinstance(values, dict) or not isinstance(version := values.get("format"), int):
        raise Damaged(folder, f"{MANIFEST} names no format")
    if version > FORMAT:
        raise UserError(f"{folder} has checkpoint format {version}, and this version reads up to {FORMAT}; upgrade")
    if "checksum" in values and values["checksum"] != _checksum(values):
        raise Damaged(folder, f"{MANIFEST} fails its checksum")
    try:
        manifest = TypeAdapter(Manifest).validate_python(values)
        sizes = TypeAdapter(dict[str, int]).validate_python(values.get("files"))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) or "files"
        raise Damaged(folder, f"{MANIFEST} has no valid {key}") from error
    for name, size in sizes.items():
        if not (folder / name).is_file():
            raise Damaged(folder, f"{name} is missing")
        if (found := (folder / name).stat().st_size) != size:
            raise Damaged(folder, f"{name} has {found} bytes, not {size}")
    for name, checksum in values.get("checksums", {}).items():
        if zlib.crc32((folder / name).read_bytes()) != checksum:
            raise Damaged(folder, f"{name} fails its checksum")
    return replace(manifest, config=migrated(manifest.config))


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in values.items() if key != "checksum"}).encode())
