"""From a text-only model's tensors to the form in which its family's published files hold them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.tensors import TensorSpec

NamedTensors = Iterator[tuple[str, Tensor]]


def published_form(
    model: Architecture, specs: list[TensorSpec], tensors: NamedTensors
) -> tuple[list[TensorSpec], NamedTensors]:
    """Rename `tensors`, which follow `specs`, for a vision checkpoint, and stack the experts if the family does."""
    names = FAMILIES[model.family].experts

    def published_name(spec: TensorSpec) -> str:
        if spec.expert is None or not (names and names.stacked):
            return model.stored_name(spec.name)
        stack = "down_proj" if spec.name.endswith(f".{names.gate_up_down[2]}.weight") else "gate_up_proj"
        return model.stored_name(f"model.layers.{spec.layer}.{names.module}.experts.{stack}")

    groups = []
    for name, (*parts,) in groupby(specs, published_name):
        shape = parts[0].shape
        if names and names.stacked and parts[0].expert is not None:
            shape = (model.experts, len(parts) // model.experts * shape[0], shape[1])
        groups.append((replace(parts[0], name=name, shape=shape), parts))
    return [whole for whole, _ in groups], ((whole.name, _join(whole, parts, tensors)) for whole, parts in groups)


def _join(whole: TensorSpec, parts: list[TensorSpec], tensors: NamedTensors) -> Tensor:
    """Take the next tensors, which are `parts`. Several are put one below the other, in host memory."""
    pieces = []
    for part in parts:
        name, tensor = next(tensors)
        assert (name, tuple(tensor.shape)) == (part.name, part.shape)
        pieces.append(tensor if len(parts) == 1 else tensor.to("cpu", copy=True))
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).reshape(whole.shape)
