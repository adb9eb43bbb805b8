"""A learner's state in Megatron's distributed checkpoint format.

Tensors are stored whole, under their Hugging Face names and shapes, so no layout, layer spec or Megatron version
leaves a mark on the files.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    mcore_to_pyt_state_dict,
)
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from prime_megatron import heartbeat
from prime_megatron.backend.learner import MOMENTS, Learner
from prime_megatron.backend.shards import Shard
from prime_megatron.errors import RunError
from prime_megatron.tensors import TensorSpec

STATES = ("weights", *MOMENTS)
_GO_BACK = "Move this checkpoint away to use the one before it."


def save_learner(learner: Learner, folder: Path) -> None:
    """Raises OSError on every rank if one of them cannot write."""
    for state in STATES:
        blocks = {shard.spec.name: [_sharded(shard, block)] for shard, block in _collect(learner, state)}
        try:
            # Megatron's own writer forks, and starts a server process that outlives a killed run.
            dcp.save(
                mcore_to_pyt_state_dict(blocks),
                storage_writer=dcp.FileSystemWriter(folder / state),
                planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
                process_group=learner.model.mesh.host,
            )
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, OSError):
                raise cause from None
            if isinstance(cause, RuntimeError) and "enforce fail at inline_container" in str(cause):
                raise OSError("a write fell short, as on a full disk") from None  # torch.save hides the errno
            raise
        heartbeat.beat()


def load_learner(learner: Learner, folder: Path) -> None:
    """Each rank reads the parameters that it owns a part of."""
    for state in STATES:
        _check_metadata(folder / state)
        shards = [shard for shard in learner.model.shards if shard.parameter in learner.owned and all(shard.shape)]
        wanted = {shard.spec.name: _sharded(shard, torch.empty(shard.shape)) for shard in shards}
        with _reading(folder / state):
            blocks = TorchDistLoadShardedStrategy().load(wanted, folder / state)
        for parts in _by_parameter(shards):
            whole = torch.zeros(parts[0].parameter.shape)
            for shard in parts:
                shard.write(whole, blocks[shard.spec.name])
            owned = learner.owned[parts[0].parameter]
            owned.state[state].copy_(whole.flatten()[owned.span])
        heartbeat.beat()
    learner.publish_weights()


def read_weights(folder: Path, specs: list[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
    """The master weights, a tensor at a time, in a single process."""
    _check_metadata(folder / "weights")
    for spec in specs:
        wanted = {spec.name: torch.empty(spec.shape)}
        with _reading(folder / "weights"):
            dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder / "weights"), no_dist=True)
        yield spec.name, wanted[spec.name]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        reason = str(cause).partition("\n")[0]
        raise RunError(f"Cannot load {folder}: {reason} {_GO_BACK}") from error


def _by_parameter(shards: list[Shard]) -> Iterator[list[Shard]]:
    return (list(group) for _, group in groupby(shards, lambda shard: id(shard.parameter)))


def _sharded(shard: Shard, block: Tensor) -> ShardedTensor:
    offset = tuple(span.start for span in shard.block)
    return ShardedTensor(shard.spec.name, block, block.dtype, shard.shape, shard.spec.shape, offset, None)


def _collect(learner: Learner, state: str) -> Iterator[tuple[Shard, Tensor]]:
    """The blocks that this rank writes. Data-parallel ranks take turns to put a parameter's ranges together."""
    mesh = learner.model.mesh
    dp, written = mesh.groups.dp, [0] * mesh.groups.dp.size()
    for shards in _by_parameter(learner.model.shards):
        parameter = shards[0].parameter
        is_copy = getattr(parameter, "shared", False) or (shards[0].spec.split is None and mesh.groups.tp.rank() > 0)
        if is_copy or not all(shards[0].shape):
            continue
        writer = written.index(min(written))
        written[writer] += parameter.numel()
        if dp.size() == 1:
            whole = learner.owned[parameter].state[state]
        else:
            whole = torch.zeros(parameter.numel(), device=mesh.device)
            if owned := learner.owned.get(parameter):
                whole[owned.span] = owned.state[state]
            dist.reduce(whole.view(torch.int32), group=dp, group_dst=writer)  # as integers, the sum keeps every bit
        if dp.rank() == writer:
            for shard in shards:
                yield shard, shard.read(whole.view(parameter.shape)).cpu()


class _MetadataUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        [("torch", "Size"), ("torch", "float32"), ("torch.serialization", "_get_layout")]
        + [("torch.distributed.checkpoint.filesystem", "_StorageInfo")]
        + [(module, "PosixPath") for module in ("pathlib", "pathlib._local")]
        + [
            ("torch.distributed.checkpoint.metadata", name)
            for name in (
                "Metadata",
                "MetadataIndex",
                "StorageMeta",
                "TensorStorageMetadata",
                "ChunkStorageMetadata",
                "TensorProperties",
                "_MEM_FORMAT_ENCODING",
            )
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _check_metadata(folder: Path) -> None:
    """Torch unpickles this index without limits, so it first has to pass a reader that knows only its classes."""
    try:
        with (folder / ".metadata").open("rb") as file:
            _MetadataUnpickler(file).load()
    except Exception as error:  # bytes that are not a pickle can raise anything
        message = f"{folder / '.metadata'} is not a checkpoint index, and was not loaded: {error}. {_GO_BACK}"
        raise RunError(message) from error
