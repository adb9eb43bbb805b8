"""Finding a changed byte among a checkpoint's tensors. Each is a zip record, which has a CRC-32 of its own."""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_METADATA_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
_ALLOWED = {
    "torch": ("Size", "float32"),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (*_METADATA_CLASSES, "TensorProperties", "_MEM_FORMAT_ENCODING"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexUnpickler(pickle.Unpickler):
    """Torch unpickles a tensor folder's index without limits, so it first has to pass this reader."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def read_index(folder: Path) -> Any:
    return _IndexUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()


def find_damage(
    checkpoint: Path, folders: Iterable[Path], rank: int = 0, ranks: int = 1, beat: Callable[[], None] = lambda: None
) -> str | None:
    """Check this rank's share of the records in these tensor folders, and return what is wrong, if anything."""
    for folder in folders:
        name = folder.relative_to(checkpoint)
        try:
            records = sorted(
                (at.relative_path, at.offset, at.length) for at in read_index(folder).storage_data.values()
            )
        except PermissionError:
            raise
        except Exception as error:  # noqa: BLE001 - bytes that are not a pickle can raise anything
            return f"{name}/.metadata is not a checkpoint index ({error})"
        for file_name, offset, length in records[rank::ranks]:
            beat()
            if not _is_whole(folder / file_name, offset, length):
                return f"the record at byte {offset} of {name}/{file_name} fails its checksum"
    return None


def _is_whole(path: Path, offset: int, length: int) -> bool:
    if not path.is_file() or not 0 <= offset <= offset + length <= path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(offset)
        record = io.BytesIO(file.read(length))
    try:
        return zipfile.ZipFile(record).testzip() is None
    except Exception:  # noqa: BLE001 - a changed header can raise anything, and the record is in memory
        return False
