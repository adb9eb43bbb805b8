"""A learner's state in Megatron's distributed checkpoint format.

Tensors are stored whole, under their Hugging Face names and shapes, so no layout, layer spec or Megatron version
leaves a mark on the files.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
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
from torch.nn import Parameter

from prime_megatron.backend.learner import MOMENTS, Learner
from prime_megatron.backend.shards import Shard
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD
from prime_megatron.runs.integrity import read_index
from prime_megatron.runs.weights import reading

STATES = ("weights", *MOMENTS)

Blocks = dict[str, list[ShardedTensor]]
"""The parts of tensors that one rank writes, in host memory."""


def save_learner(learner: Learner, folder: Path) -> None:
    """Write a learner's weights and moments. Raises OSError on every rank if one of them cannot write."""
    for state in STATES:
        write_blocks(collect_blocks(learner, state, None), folder / state, learner.model.mesh.host)


class StagingBuffer:
    """Host memory for a rank's copy of one state. Every save reuses it, since touching new pages is most of a copy."""

    def __init__(self) -> None:
        self._array = np.empty(0, np.float32)  # for a NumPy array, Linux gives huge pages

    def split(self, sizes: list[int]) -> list[np.ndarray]:
        if len(self._array) != sum(sizes):
            self._array = np.empty(sum(sizes), np.float32)
        return np.split(self._array, np.cumsum(sizes, dtype=int))


def collect_blocks(learner: Learner, state: str, staging: StagingBuffer | None) -> Blocks:
    """Gather this rank's share of one of the `STATES`. All ranks call this on their main threads.

    The blocks are copies in `staging`. Without one, they last until the learner changes or moves.
    """
    writers = list(_writers(learner))
    own = [shard for shards, group, writer in writers if group.rank() == writer for shard in shards]
    sizes = [math.prod(shard.shape) for shard in own]
    room = iter(staging.split(sizes) if staging else ())
    blocks: Blocks = {}
    for shards, group, writer in writers:
        whole = _assemble(learner, shards[0].parameter, state, group, writer)
        for shard in shards if group.rank() == writer else ():
            block = shard.read(whole)
            block = torch.from_numpy(next(room)).view(shard.shape).copy_(block) if staging else block.cpu()
            blocks.setdefault(shard.spec.name, []).append(_sharded(shard, block))
    return blocks


def write_blocks(blocks: Blocks, folder: Path, group: dist.ProcessGroup) -> None:
    """Write all ranks' blocks, and raise OSError on every rank if one cannot. It touches no GPU, so any thread may."""
    try:
        # Megatron's own writer forks, and starts a server process that outlives a killed run.
        dcp.save(
            mcore_to_pyt_state_dict(blocks),
            storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),  # else it opens a CUDA stream
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=group,
        )
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, OSError):
            raise cause from None
        if isinstance(cause, RuntimeError) and "enforce fail at inline_container" in str(cause):
            raise OSError("a write fell short, as on a full disk") from None  # torch.save hides the errno
        raise


@lru_cache(maxsize=1)
def background_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Create the writing thread's own gloo group. In a shared one, its collectives would cross the main thread's."""
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def load_learner(learner: Learner, folder: Path) -> None:
    """Load a checkpoint that has passed `find_damage`. Each rank reads the parameters that it owns a part of."""
    for state in STATES:
        # Version 0.1.0 tied a head whenever config.json said so. Such a run goes on with the head that it has trained.
        renamed = {} if LM_HEAD in read_index(folder / state).state_dict_metadata else {LM_HEAD: EMBEDDING}
        shards = [shard for shard in learner.model.shards if shard.parameter in learner.owned and all(shard.shape)]
        blocks = _load_blocks([shard for shard in shards if shard.spec.name not in renamed], renamed, folder / state)
        if renamed and any(spec.name == LM_HEAD for spec in learner.model.specs):
            blocks |= _load_blocks([shard for shard in shards if shard.spec.name in renamed], renamed, folder / state)
        for parts in _by_parameter(shards):
            whole = torch.zeros(parts[0].parameter.shape)
            for shard in parts:
                shard.write(whole, blocks[_block_key(shard)])
            owned = learner.owned[parts[0].parameter]
            owned.state[state].copy_(whole.flatten()[owned.span])
        learner.model.runtime.heartbeat.beat()
    learner.publish_weights()


def _load_blocks(shards: list[Shard], renamed: dict[str, str], folder: Path) -> dict[str, Tensor]:
    wanted = {_block_key(shard): _sharded(shard, torch.empty(shard.shape)) for shard in shards}
    for sharded in wanted.values():
        sharded.key = renamed.get(sharded.key, sharded.key)
    with reading(folder):
        return TorchDistLoadShardedStrategy().load(wanted, folder)


def _block_key(shard: Shard) -> str:
    """Tell a rank's blocks apart, of which a tensor with sections has several."""
    return f"{shard.spec.name}:{shard.block[0].start}"


def _by_parameter(shards: list[Shard]) -> Iterator[list[Shard]]:
    return (list(group) for _, group in groupby(shards, lambda shard: id(shard.parameter)))


def _sharded(shard: Shard, block: Tensor) -> ShardedTensor:
    offset = tuple(span.start for span in shard.block)
    return ShardedTensor(shard.spec.name, block, block.dtype, shard.shape, shard.spec.shape, offset, None)


def _writers(learner: Learner) -> Iterator[tuple[list[Shard], dist.ProcessGroup, int]]:
    """Each parameter's shards, the data-parallel ranks that share its state, and the one of them that writes it."""
    mesh = learner.model.mesh
    loads = {group: [0] * group.size() for group in (mesh.groups.dp_cp, mesh.groups.expt_dp)}
    for shards in _by_parameter(learner.model.shards):
        parameter = shards[0].parameter
        is_copy = not getattr(parameter, "tensor_model_parallel", False) and mesh.groups.tp.rank() > 0
        if is_copy or getattr(parameter, "shared", False) or not all(shards[0].shape):
            continue
        group = mesh.replicas_of(parameter)
        written = loads[group]
        writer = written.index(min(written))
        written[writer] += parameter.numel()
        yield shards, group, writer


def _assemble(learner: Learner, parameter: Parameter, state: str, group: dist.ProcessGroup, writer: int) -> Tensor:
    """Put the ranks' ranges of a parameter's state together. The result is whole on the writer only."""
    if group.size() == 1:
        return learner.owned[parameter].state[state].view(parameter.shape)
    whole = torch.zeros(parameter.numel(), device=learner.model.mesh.device)
    if owned := learner.owned.get(parameter):
        whole[owned.span] = owned.state[state]
    dist.reduce(whole.view(torch.int32), group=group, group_dst=writer)  # as integers, the sum keeps every bit
    return whole.view(parameter.shape)
