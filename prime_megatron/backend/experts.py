"""The router and the experts of Megatron's `MoELayer`, under either layer spec. Its dispatcher moves the tokens.

Megatron's own experts are a Python loop, or need TransformerEngine and have a parameter for each expert.
"""

from functools import partial
from typing import Any

import torch
from megatron.core import __version__ as megatron_version
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from prime_megatron.backend.dispatch import OrderedDispatcher
from prime_megatron.backend.layers import LayerConfig, Routing, SwiGLU
from prime_megatron.kernels.elementwise import swiglu
from prime_megatron.kernels.experts import grouped_linear, route


class Router(nn.Module):
    routing: Routing

    def __init__(self, config: LayerConfig, **_: Any) -> None:
        super().__init__()
        self.config, self.layer = config, 0
        self.weight = nn.Parameter(torch.empty(config.num_moe_experts, config.hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def set_layer_number(self, number: int) -> None:
        self.layer = number - 1

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[T, 1, hidden size] -> each expert's weight, and whether it is chosen: both [T, experts]."""
        config, routing = self.config, self.routing
        given = None if routing.replayed is None else _decode_choices(routing.replayed[:, self.layer])
        chosen, weights = route(
            hidden.squeeze(1), self.weight, config.moe_router_topk, config.renormalise_experts, given
        )
        zeros = weights.new_zeros(len(chosen), len(self.weight))
        is_chosen = torch.zeros_like(zeros, dtype=torch.bool).scatter_(1, chosen, True)
        routing.load[self.layer] = (is_chosen & routing.counted[:, None]).sum(0)
        return zeros.scatter(1, chosen, weights), is_chosen


def _decode_choices(replayed: Tensor) -> Tensor:
    """Turn a layer's bytes [T, experts per token] into the experts' numbers, or -1 for a token that has no choice.

    A byte is the number plus 1, modulo 256. A token's experts differ, so a row that is all 0 can mean "none".
    """
    numbers = replayed.long()
    return ((numbers - 1) % 256).where(numbers.any(1, keepdim=True), -1)


class GroupedLinear(nn.Module):
    """This rank's experts' matrices, one below the other."""

    def __init__(self, config: LayerConfig, experts: int, outputs: int, inputs: int) -> None:
        super().__init__()
        self.backend = config.kernels.experts
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs, dtype=config.params_dtype))
        # Where this is false, Megatron reduces the gradient only among the ranks that have the same experts.
        self.weight.allreduce = config.expert_model_parallel_size == 1  # type: ignore[attr-defined]

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(x, self.weight.unflatten(0, (len(counts), -1)), counts, backend=self.backend)


class GroupedExperts(nn.Module):
    def __init__(self, experts: int, config: LayerConfig, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        width, self.backend = config.moe_ffn_hidden_size // pg_collection.expt_tp.size(), config.kernels.elementwise
        self.linear_fc1 = GroupedLinear(config, experts, 2 * width, config.hidden_size)
        self.linear_fc2 = GroupedLinear(config, experts, config.hidden_size, width)

    def forward(self, x: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """The tokens come sorted by expert. They are weighed where they are narrowest."""
        activated = swiglu(self.linear_fc1(x, counts), backend=self.backend if len(x) else "torch")
        return self.linear_fc2(activated * weights[:, None].to(x.dtype), counts), None


def expert_mlp(shared: bool = False) -> Any:
    """Return the `mlp` of a layer spec. A `shared` expert takes every token, and is split like a dense MLP."""
    spec = ModuleSpec if megatron_version.startswith("0.16") else partial
    dense = MLPSubmodules(linear_fc1=ColumnParallelLinear, activation_func=SwiGLU, linear_fc2=RowParallelLinear)
    shared_expert = spec(SharedExpertMLP, submodules=dense) if shared else None
    return spec(MoELayer, submodules=MoESubmodules(experts=GroupedExperts, shared_experts=shared_expert, router=Router))


def complete_expert_layer(layer: TransformerLayer, groups: ProcessGroupCollection) -> None:
    """Give a layer that Megatron has built our dispatcher, and the hooks that bring its router each pack's routing."""
    mlp = layer.mlp
    mlp.token_dispatcher = OrderedDispatcher(mlp.num_local_experts, mlp.local_expert_indices, mlp.config, groups)
    layer.register_forward_pre_hook(_hand_routing_on, with_kwargs=True)
    if mlp.moe_layer_recompute:
        mlp.register_forward_hook(_restore_routing_for_recomputation)


def _hand_routing_on(layer: TransformerLayer, _: tuple, named: dict[str, Any]) -> None:
    """Set the routing at each call of a layer, or a recomputed layer could find a later pack's."""
    layer.mlp.router.routing = named["packed_seq_params"].routing


def _restore_routing_for_recomputation(mlp: MoELayer, _: tuple, output: tuple[Tensor, None]) -> None:
    """When only the experts are recomputed, their layer is not called again, and a later pack may have passed."""
    router, routing = mlp.router, mlp.router.routing
    if output[0].requires_grad:
        output[0].register_hook(lambda _: setattr(router, "routing", routing))
