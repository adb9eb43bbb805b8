"""Whole tensors from their shards, in buckets.

A bucket goes to the other pipeline stages while it is still in pieces, a different one for each rank of a node, and
only then is it put together within the node. So each weight crosses into a node once.
"""

from collections.abc import Callable, Iterator
from itertools import chain, groupby

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from prime_megatron.backend.mesh import Mesh
from prime_megatron.backend.shards import Shard, expert_owner, split_width
from prime_megatron.kernels.sizes import round_up
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import TensorSpec, buckets


def gather_tensors(
    shards: list[Shard],
    specs: list[TensorSpec],
    architecture: Architecture,
    mesh: Mesh,
    source: Callable[[Parameter], Tensor] = Parameter.detach,
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, on every rank. One that needs no assembly is a view of its parameter."""
    tp, pp = mesh.groups.tp, mesh.groups.pp
    own = {name: list(sections) for name, sections in groupby(shards, lambda shard: shard.spec.name)}

    def block(spec: TensorSpec) -> Tensor:
        values = source(own[spec.name][0].parameter)
        sections = [shard.read(values) for shard in own[spec.name]]
        return sections[0] if len(sections) == 1 else torch.cat(sections)

    if tp.size() == pp.size() == 1 and (mesh.groups.ep.size() == 1 or all(spec.expert is None for spec in specs)):
        yield from ((spec.name, block(spec)) for spec in specs)
        return
    stage_of = [stage for stage, layers in enumerate(architecture.layers_per_stage(pp.size())) for _ in range(layers)]
    like = source(shards[0].parameter)

    def home(spec: TensorSpec) -> tuple[int, int | None]:
        return stage_of[spec.layer], expert_owner(spec, architecture, mesh)

    for (stage, owner), (*bucket,) in chain.from_iterable(groupby(each, home) for each in buckets(specs)):
        tensor_ranks = tp.size() if owner is None else 1
        shapes = [_block_shape(spec, architecture, tensor_ranks) for spec in bucket]
        sizes = [shape.numel() for shape in shapes]
        flat = like.new_zeros(round_up(sum(sizes), mesh.neighbours.size() // tensor_ranks))
        if stage == pp.rank() and owner in (None, mesh.groups.ep.rank()):
            for spec, shape, part in zip(bucket, shapes, flat[: sum(sizes)].split(sizes), strict=True):
                piece = block(spec)
                part.view(shape)[: len(piece)] = piece  # the vocabulary's last blocks are short
        if stage == pp.rank() and owner is not None:
            dist.broadcast(flat, group=mesh.groups.ep, group_src=owner)
        flat = _exchange(flat, stage, tensor_ranks, mesh)
        for spec, shape, parts in zip(bucket, shapes, flat[:, : sum(sizes)].split(sizes, dim=1), strict=True):
            blocks = [part.view(shape) for part in parts]
            yield spec.name, _join(spec, blocks)[: spec.shape[0]]


def _join(spec: TensorSpec, blocks: list[Tensor]) -> Tensor:
    """Put the tensor ranks' blocks together."""
    if spec.split is None or len(blocks) == 1:
        return blocks[0]
    if spec.sections:
        shares = [block.split([size // len(blocks) for size in spec.sections]) for block in blocks]
        blocks = [share for section in zip(*shares, strict=True) for share in section]
    return torch.cat(blocks, spec.split)


def _block_shape(spec: TensorSpec, architecture: Architecture, ranks: int) -> torch.Size:
    shape = list(spec.shape)
    if spec.split is not None and ranks > 1:
        shape[spec.split] = split_width(spec, architecture, ranks)
    return torch.Size(shape)


def _exchange(flat: Tensor, stage: int, tensor_ranks: int, mesh: Mesh) -> Tensor:
    """[size] on the ranks of `stage` -> [tensor ranks, size] on all."""
    pp, neighbours = mesh.groups.pp, mesh.neighbours
    if tensor_ranks == pp.size() == 1:
        return flat[None]
    copies = neighbours.size() // tensor_ranks
    piece = flat.view(copies, -1)[neighbours.rank() // tensor_ranks]
    if pp.size() > 1:
        dist.broadcast(piece, group=pp, group_src=stage)
    if neighbours.size() == 1:
        return flat[None]
    whole = flat.new_empty(tensor_ranks, copies, len(piece))
    dist.all_gather(
        [whole[rank % tensor_ranks, rank // tensor_ranks] for rank in range(neighbours.size())], piece, neighbours
    )
    return whole.flatten(1)
