"""Megatron's linears and embedding on the products of kernels/products.py."""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from prime_megatron.kernels.products import gradient_buffer, linear


class _OwnProducts:
    """Takes the place of the product in Megatron's linears, unless that also communicates."""

    config: Any

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if options["allreduce_dgrad"] or options["sequence_parallel"]:
            return super()._forward_impl(input=input, weight=weight, bias=bias, **options)  # type: ignore[misc]
        output = linear(input, weight, backend=self.config.kernels.products)
        return output if bias is None else output + bias


class ColumnLinear(_OwnProducts, ColumnParallelLinear):
    pass


class RowLinear(_OwnProducts, RowParallelLinear):
    pass


def add_gradient_by_rows(embedding: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The forward hook of an embedding that is not split. Autograd would make a gradient for the whole vocabulary."""
    buffer = gradient_buffer(embedding.weight)
    if buffer is None or not output.requires_grad:
        return output

    def add(leaf: Any) -> None:
        buffer.index_add_(0, inputs[0].flatten(), leaf.grad.flatten(0, 1).float())

    leaf = output.detach().requires_grad_()
    leaf.register_post_accumulate_grad_hook(add)
    return leaf
