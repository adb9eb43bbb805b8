"""Where each Hugging Face tensor lives among this rank's Megatron parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import Parameter

from prime_megatron.backend.gpt import Trunk
from prime_megatron.backend.mesh import Mesh
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD, LayerModule, TensorSpec, layer_modules

View = Callable[[Tensor], Tensor]
# TransformerEngine's spec fuses the two norms into the linears that follow them.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


@dataclass(frozen=True)
class Shard:
    """This rank's block of one Hugging Face tensor. Under tensor parallelism, each of its sections has one."""

    spec: TensorSpec
    block: tuple[slice, ...]
    parameter: Parameter
    view: View
    """The block's elements, in order, within anything shaped like the parameter: a gradient, or an Adam moment."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.block)

    def read(self, source: Tensor) -> Tensor:
        return self.view(source).reshape(self.shape)

    def write(self, target: Tensor, block: Tensor) -> None:
        view = self.view(target)
        view.copy_(block.view(view.shape))


def shared_out(specs: list[TensorSpec], mesh: Mesh) -> list[TensorSpec]:
    """Under expert parallelism, tensor parallelism does not split an expert."""
    whole = mesh.groups.ep.size() > 1
    return [replace(spec, split=None) if whole and spec.expert is not None else spec for spec in specs]


def expert_owner(spec: TensorSpec, architecture: Architecture, mesh: Mesh) -> int | None:
    """The expert-parallel rank that has this tensor, unless all do."""
    ranks = mesh.groups.ep.size()
    return None if spec.expert is None or ranks == 1 else spec.expert * ranks // architecture.experts


def find_shards(trunk: Trunk, architecture: Architecture, specs: list[TensorSpec], mesh: Mesh) -> list[Shard]:
    by_name = {spec.name: spec for spec in specs}
    layers = [layer_modules(architecture, index) for index in range(architecture.layers)]
    shards: list[Shard] = []
    for name, parameter in trunk.named_parameters():
        names = _source_names(trunk, layers, name)
        if names[0] not in by_name:
            assert name.endswith(".bias"), name
            parameter.requires_grad_(False).zero_()
            continue
        interleaved = "linear_qkv" in name and len(names) > 1
        shards += fused_shards(parameter, [by_name[name] for name in names], interleaved, architecture, mesh)
    return shards


def fused_shards(
    parameter: Parameter, specs: list[TensorSpec], interleaved: bool, architecture: Architecture, mesh: Mesh
) -> Iterator[Shard]:
    """Megatron interleaves q, k and v by KV head. Other fused tensors, and a tensor's sections, lie one after another.

    Also marks whether tensor ranks differ in the parameter, which Megatron does only when it initialises it itself.
    """
    differs = specs[0].split is not None or specs[0].expert is not None
    parameter.tensor_model_parallel = differs  # type: ignore[attr-defined]
    repeats, start = architecture.kv_heads // mesh.groups.tp.size() if interleaved else 1, 0
    for spec in specs:
        if expert_owner(spec, architecture, mesh) in (None, mesh.groups.ep.rank()):
            for block in _blocks(spec, architecture, mesh):
                rows = (block[0].stop - block[0].start) // repeats
                view = _rows_of_each(repeats, start, rows)
                if interleaved and spec is specs[0] and _is_gated(spec, architecture):
                    view = _gates_after_queries(view, architecture.head_size)
                yield Shard(spec, block, parameter, view)
                start += rows


def _rows_of_each(repeats: int, start: int, rows: int) -> View:
    return lambda tensor: tensor.unflatten(0, (repeats, -1))[:, start : start + rows]


def _is_gated(spec: TensorSpec, architecture: Architecture) -> bool:
    attention = architecture.stack[spec.layer].attention
    return isinstance(attention, Attention) and attention.gated


def _gates_after_queries(rows: View, head_size: int) -> View:
    """Hugging Face has each head's gate after its query, and Megatron a KV head's gates after all its queries."""
    return lambda tensor: rows(tensor).unflatten(1, (2, -1, head_size)).transpose(1, 2)


def _source_names(trunk: Trunk, layers: list[dict[str, LayerModule]], name: str) -> list[str]:
    if name.startswith("decoder.layers."):
        _, _, index, rest = name.split(".", 3)
        layer = trunk.decoder.layers[int(index)].layer_number - 1
        if (bare := layers[layer].get(rest)) and bare.bare:
            return [f"model.layers.{layer}.{part}" for part in bare.parts]
        module, _, kind = _FUSED_NORMS.get(rest, rest).rpartition(".")
        return [f"model.layers.{layer}.{part}.{kind}" for part in layers[layer][module].parts]
    if name.startswith("decoder.final_layernorm"):
        return ["model.norm.weight"]
    if name.startswith("embedding") or trunk.share_embeddings_and_output_weights:
        return [EMBEDDING]
    is_score = isinstance(trunk.output_layer, torch.nn.Linear | torch.nn.Sequential)
    return [name.replace("output_layer", "score") if is_score else LM_HEAD]


def split_width(spec: TensorSpec, architecture: Architecture, ranks: int) -> int:
    assert spec.split is not None
    is_vocabulary = spec.name in (EMBEDDING, LM_HEAD)
    return (architecture.padded_vocab_size(ranks) if is_vocabulary else spec.shape[spec.split]) // ranks


def _blocks(spec: TensorSpec, architecture: Architecture, mesh: Mesh) -> list[tuple[slice, ...]]:
    """Return this rank's block of a tensor, or of each of its sections.

    The vocabulary's padding is no part of it, so the last ranks' blocks may be short, or empty.
    """
    block, rank, ranks = [slice(0, size) for size in spec.shape], mesh.groups.tp.rank(), mesh.groups.tp.size()
    if spec.sections and ranks > 1:
        sections = zip(accumulate(spec.sections, initial=0), (size // ranks for size in spec.sections), strict=False)
        return [(slice(at + rank * rows, at + (rank + 1) * rows), *block[1:]) for at, rows in sections]
    if spec.split is not None:
        width, size = split_width(spec, architecture, ranks), spec.shape[spec.split]
        block[spec.split] = slice(min(rank * width, size), min((rank + 1) * width, size))
    return [tuple(block)]
