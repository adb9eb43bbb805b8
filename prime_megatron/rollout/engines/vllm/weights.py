"""Copy a stream of Hugging Face tensors into a running vLLM model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD, tensor_specs


@torch.no_grad()
def load_weights(model: Any, weights: Iterator[tuple[str, Tensor]], *, shape: Architecture) -> None:
    """Copy this rank's share of each tensor into the model in place, which keeps CUDA graphs valid.

    `reload_weights` is not used: it holds on to tensors until their layer is complete, and what it redoes afterwards
    matters only to quantised models.
    """
    expected = _checkpoint_names(model) | {spec.name for spec in tensor_specs(shape) if spec.expert is not None}
    # vLLM gives a tied model a head of its own when the checkpoint file has one.
    copy_head = shape.tied_embeddings and LM_HEAD in expected
    received = set()

    def recorded() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            for target in (name, LM_HEAD) if copy_head and name == EMBEDDING else (name,):
                if target not in expected:
                    raise RunError(f"the trainer sent {target}, which vLLM's {type(model).__name__} does not have")
                received.add(target)
                yield target, tensor

    model.load_weights(recorded())
    # vLLM does not check this, and counts a fused parameter as loaded once any of its parts is.
    if missing := sorted(expected - received):
        raise RunError(f"the weight sync left {len(missing)} of vLLM's tensors unset: {', '.join(missing[:5])}")
    if shape.experts and next(model.parameters()).is_cpu:  # that kernel reads a packed layout
        for module in model.modules():
            if hasattr(module, "w13_weight"):
                module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _checkpoint_names(model: Any) -> set[str]:
    """The model's parameters, with fused ones (`qkv_proj`, `gate_up_proj`) under the names of their parts.

    The experts' are left out: vLLM stacks them.
    """
    names = set()
    for name, _ in model.named_parameters():
        *parents, module, leaf = name.split(".")
        if leaf in ("w13_weight", "w2_weight"):
            continue
        for part in model.packed_modules_mapping.get(module, [module]):
            names.add(".".join([*parents, part, leaf]))
    return names
