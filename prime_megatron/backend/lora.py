"""LoRA: trainable adapters on a frozen model, which several of them can share."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from prime_megatron.backend.gathering import gather_tensors
from prime_megatron.backend.mesh import Mesh
from prime_megatron.backend.model import Model
from prime_megatron.backend.shards import Shard, fused_shards
from prime_megatron.models.adapters import write_adapter
from prime_megatron.models.rounding import column_noise, merged, row_noise
from prime_megatron.models.tensors import Adapter, LayerModule, adapted_modules, adapter_specs


class Factors(nn.Module):
    """LoRA's A and B for one of Megatron's linears. Each projection that it fuses has its own pair, as in PEFT."""

    part_of_row: Tensor
    row_noise: Tensor
    column_noise: Tensor
    """The random bits of each row and column, which round the merged weight in bfloat16."""

    def __init__(self, weight: Tensor, module: LayerModule, adapter: Adapter, mesh: Mesh) -> None:
        super().__init__()
        (outputs, inputs), parts, splits_outputs = weight.shape, len(module.parts), module.split == 0
        self.scale, self.group = adapter.scale, mesh.groups.tp
        self.a = nn.Parameter(weight.new_zeros(parts * adapter.rank, inputs))
        self.b = nn.Parameter(weight.new_zeros(outputs, adapter.rank))
        self.register_buffer("part_of_row", weight.new_zeros(outputs, parts, 1))
        self.register_buffer("row_noise", weight.new_zeros(outputs, dtype=torch.int32))
        self.register_buffer("column_noise", weight.new_zeros(inputs, dtype=torch.int32))
        # The factor that is not split sees a part of the tokens, so Megatron has to sum its gradient over the ranks.
        (self.a if splits_outputs else self.b).sequence_parallel = mesh.sequence_parallel  # type: ignore[attr-defined]
        # Only [tokens, rank] crosses ranks.
        self.exchange = {
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
        }[splits_outputs, mesh.sequence_parallel]

    @property
    def wide_b(self) -> Tensor:
        """B as [outputs, parts * rank], with zeros where a row meets another projection's A."""
        return (self.b[:, None] * self.part_of_row).flatten(1)

    def add_to(self, _: nn.Module, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        """Add the adapter's output to the frozen linear's. This is that linear's forward hook."""
        low, (frozen, bias) = self.exchange(F.linear(inputs[0], self.a), group=self.group), output
        return torch.addmm(frozen.squeeze(1), low.squeeze(1), self.wide_b.T, alpha=self.scale)[:, None], bias


class Adapted(nn.Module):
    """A frozen trunk with its adapters. Megatron finds the trunk through `module`, and buffers only what is trained."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.module, self.factors = trunk, nn.ModuleList()

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        return self.module(*arguments, **named)


class LoraModel(Model):
    """An adapter on `base` that starts equal to it and never changes it. Checkpoints hold the adapter alone."""

    module: Adapted
    adapter: Adapter

    def __init__(self, base: Model, adapter: Adapter, seed: str) -> None:
        vars(self).update(vars(base))
        self.base, self.adapter, self.module = base, adapter, Adapted(base.trunk)
        self.specs, self.shards = adapter_specs(self.architecture, adapter.rank), []
        self._factors_of: dict[nn.Module, Factors] = {}
        by_name = {spec.name: spec for spec in self.specs}
        base_shards = defaultdict(list)
        for shard in base.shards:
            base_shards[shard.spec.name].append(shard)
        for layer in self.trunk.decoder.layers:
            for name, module in adapted_modules(self.architecture, layer.layer_number - 1).items():
                linear = layer.get_submodule(name)
                factors = self._factors_of[linear] = Factors(linear.weight, module, adapter, self.mesh)
                self.module.factors.append(factors)
                parts = [f"model.layers.{layer.layer_number - 1}.{part}" for part in module.parts]
                a_specs, b_specs = ([by_name[f"{part}.lora_{factor}.weight"] for part in parts] for factor in "AB")
                for shard in fused_shards(factors.a, a_specs, False, self.architecture, self.mesh):
                    shard.write(factors.a.detach(), _first_values(shard, seed))
                    self.shards.append(shard)
                for shard in fused_shards(factors.b, b_specs, "qkv" in name, self.architecture, self.mesh):
                    shard.view(factors.part_of_row)[..., b_specs.index(shard.spec), :] = 1
                    self.shards.append(shard)
                for shard in (shard for part in parts for shard in base_shards[f"{part}.weight"]):
                    _draw_noise(factors, shard)

    def own_parameters(self) -> list[nn.Parameter]:
        return list(self.module.factors.parameters())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:  # type: ignore[override]
        """Yield the base's weights with the adapter merged into them."""
        factors_of = {linear.weight: factors for linear, factors in self._factors_of.items()}
        last: dict[nn.Parameter, Tensor] = {}  # a fused weight is asked for once for each of its parts

        @torch.no_grad()
        def source(weight: nn.Parameter) -> Tensor:
            if (factors := factors_of.get(weight)) is None:
                return weight.detach()
            if weight not in last:
                last.clear()
                noise = factors.row_noise, factors.column_noise
                last[weight] = merged(weight, factors.a, factors.wide_b, factors.scale, *noise)
            return last[weight]

        return self.base.tensors(source)

    def export(self, target: Path) -> None:  # type: ignore[override]
        self.base.export(target, self.tensors())
        factors = list(gather_tensors(self.shards, self.specs, self.architecture, self.mesh))
        if self.mesh.rank == 0:
            write_adapter(target, self.adapter, self.architecture, iter(factors), self.runtime.dtype)
        self.mesh.barrier()

    def run(self, *arguments: Any) -> Tensor:
        """Run a pass with the adapter hooked in. The hooks stay for the backward pass, which may recompute layers."""
        with ExitStack() as hooks:
            for linear, factors in self._factors_of.items():
                hooks.enter_context(linear.register_forward_hook(factors.add_to))
            if self.mesh.is_first_stage and self.runtime.recompute_activations:
                # Or a recomputed layer has no backward pass at all.
                hooks.enter_context(self.trunk.embedding.register_forward_hook(_requiring_gradient))
            return super().run(*arguments)


def _first_values(shard: Shard, seed: str) -> Tensor:
    """Draw a shard of A from PEFT's distribution. The whole tensor is drawn, so that the layout does not matter."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{shard.spec.name}".encode()))
    bound = shard.spec.shape[1] ** -0.5
    return torch.empty(shard.spec.shape).uniform_(-bound, bound, generator=generator)[shard.block].contiguous()


def _draw_noise(factors: Factors, weight: Shard) -> None:
    """Fill in the noise for a block of a projection. It is drawn whole, so that the layout does not matter."""
    (height, width), (rows, columns) = weight.spec.shape, weight.block
    weight.write(factors.row_noise, row_noise(weight.spec.name, height)[rows])
    factors.column_noise.copy_(column_noise(width)[columns])


def _requiring_gradient(_: nn.Module, __: tuple, output: Tensor) -> Tensor:
    return output.detach().requires_grad_(torch.is_grad_enabled())
