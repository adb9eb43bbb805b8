"""A checkpoint's weights, without Megatron."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from prime_megatron.errors import RunError, UserError
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.models.files import WeightReader, untrained_tensors
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.rounding import column_noise, merged, row_noise
from prime_megatron.models.stored import WHOLE, StoredTensor
from prime_megatron.models.tensors import Adapter, TensorSpec, adapter_specs, buckets
from prime_megatron.runs.checkpoints import read_manifest


def read_weights(
    folder: Path, specs: list[TensorSpec], dtype: torch.dtype | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The master weights of the model in this folder of a checkpoint.

    An adapter is merged as a run in `dtype` merges it. The default is the dtype of the run that saved it.
    """
    if not (adapted := _adapter_and_base(folder)):
        return read_stored(folder, specs)
    adapter, base = adapted
    head = [spec for spec in specs if spec.name.startswith("score.")]
    trained = [*adapter_specs(Architecture.from_folder(folder / "files"), adapter.rank), *head]
    factors = dict(read_stored(folder, trained))
    dtype = dtype or getattr(torch, read_model_config(folder / "files")["dtype"])
    return _merged_weights(WeightReader(base, dtype=dtype), specs, factors, adapter.scale, dtype)


def read_untrained(folder: Path) -> dict[str, StoredTensor]:
    """Return the tensors that an export of this folder's model takes over unchanged, such as a vision tower's."""
    adapted = _adapter_and_base(folder)
    return untrained_tensors(adapted[1] if adapted else folder / "files")


def _adapter_and_base(folder: Path) -> tuple[Adapter, Path] | None:
    """If a checkpoint's model is an adapter, return it with the folder of its base, which must be unchanged."""
    manifest = read_manifest(folder.parent)
    if not (adapter := manifest.learners[folder.name].adapter):
        return None
    # The role's `path_key`. A role without a path of its own has no fingerprint under it, and starts from the policy's.
    key = "reward_model.path" if folder.name == "reward_model" else f"credit.{folder.name}"
    try:
        base = fetch_model(adapter.base)
        if fingerprint(base) != manifest.identity.get(key, manifest.identity["model.path"]):
            raise UserError("its weights have changed since")
    except UserError as error:
        raise UserError(f"{folder} is a LoRA adapter, and needs its base {adapter.base}: {error}") from error
    return adapter, base


def read_stored(folder: Path, specs: list[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
    """Read a checkpoint's tensors in a single process, a bucket at a time."""
    for bucket in buckets(specs):
        wanted = {spec.name: torch.empty(spec.shape) for spec in bucket}
        with reading(folder / "weights"):
            dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder / "weights"), no_dist=True)
        yield from wanted.items()


def _merged_weights(
    base: WeightReader, specs: list[TensorSpec], factors: dict[str, Tensor], scale: float, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for spec in specs:
        if spec.name in factors:  # a value model's own head
            yield spec.name, factors[spec.name].to(dtype)
            continue
        weight = base.read(spec.name, WHOLE).to(dtype)
        a, b = (factors.get(f"{spec.name.removesuffix('.weight')}.lora_{factor}.weight") for factor in "AB")
        if a is not None and b is not None:
            noise = row_noise(spec.name, spec.shape[0]), column_noise(spec.shape[1])
            weight = merged(weight, a.to(dtype), b.to(dtype), scale, *noise)
        yield spec.name, weight


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        reason = str(cause).partition("\n")[0]
        raise RunError(f"Cannot load {folder}: {reason} Move this checkpoint away to use the one before it.") from error
