"""Which attention TransformerEngine takes for a model. Its last resort holds every score, and says nothing."""

import os

import torch

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture

UNFUSED = "unfused"
SHORT_SEQUENCE_TOKENS = 128


def attention_backend(shape: Architecture, tensor: int, dtype: torch.dtype, length: int, budget: int) -> str:
    """Ask TransformerEngine, for a training pack of `budget` tokens whose longest sequence has `length`.

    Layers with a window may get another backend than those without. If any gets the unfused one, that is the answer.
    """
    names = dict.fromkeys(_backend(shape, window, tensor, dtype, length, budget) for window in shape.windows)
    return UNFUSED if UNFUSED in names else " and ".join(names)


def _backend(shape: Architecture, window: int | None, tensor: int, dtype: torch.dtype, length: int, budget: int) -> str:
    from transformer_engine.pytorch.attention.dot_product_attention import utils

    tokens = max(budget, length)
    # Beside a longest sequence there is room for short ones, and the choice can depend on their number.
    sequences = 1 + (tokens - length) // SHORT_SEQUENCE_TOKENS
    deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    parameters = utils.AttentionParams(
        qkv_dtype=dtype,
        qkv_layout="thd_thd_thd",
        batch_size=sequences,
        num_heads=shape.heads // tensor,
        num_gqa_groups=shape.kv_heads // tensor,
        max_seqlen_q=length,
        max_seqlen_kv=length,
        num_tokens_q=tokens,
        num_tokens_kv=tokens,
        head_dim_qk=shape.head_size,
        head_dim_v=shape.head_size,
        attn_mask_type="padding_causal",
        window_size=(window - 1 if window else -1, 0),
        bottom_right_diagonal=False,
        core_attention_bias_requires_grad=False,
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    flash, flash_version, fused, _, unfused, _ = utils.get_attention_backend(parameters)
    if not (flash or fused or unfused):
        raise UserError("TransformerEngine has no attention for this model on this GPU. Set kernels.layers=local.")
    return f"FlashAttention {flash_version}" if flash else "cuDNN" if fused else UNFUSED


def unfused_bytes(shape: Architecture, tensor: int, layers: int, dtype: torch.dtype, length: int) -> int:
    """The least that one sequence takes: the probabilities of each layer that keeps them, and one layer's scores."""
    return (layers + 1) * shape.heads // tensor * length**2 * dtype.itemsize


def describe_attention(backend: str, needed_bytes: int, device_bytes: int, length: int) -> str:
    """Refuses the unfused backend where it cannot fit."""
    if backend != UNFUSED:
        return f"TransformerEngine's attention: {backend}."
    cost = (
        f"TransformerEngine falls back to unfused attention, which needs {needed_bytes / 2**30:,.1f} GiB or more for a "
        f"sequence of {length:,} tokens"
    )
    remedy = "Set kernels.layers=local; or see why, with NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2."
    if needed_bytes > device_bytes:
        raise UserError(f"{cost}, and a GPU has {device_bytes / 2**30:,.1f} GiB. {remedy}")
    return f"{cost}, and is slow. {remedy}"
