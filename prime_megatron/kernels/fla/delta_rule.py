"""The convolution and the gated delta rule over independent sequences, in flash-linear-attention's Triton kernels.

On Hopper, Triton 3.4 to 3.7.0 miscompiles their backward pass, and the package then refuses to run it.
"""

import os
from functools import lru_cache

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.sizes import DELTA_CHUNK_TOKENS
from prime_megatron.kernels.transfer import to_device

# vLLM brings TileLang along, and the package would then swap one of its Triton kernels for a TileLang one.
os.environ.setdefault("FLA_TILELANG", "0")


def convolve(x: Tensor, weight: Tensor, sequences: Segments) -> Tensor:
    """Convolve x [T, channels] within each sequence, and apply SiLU."""
    return causal_conv1d(x[None], weight, activation="silu", **_boundaries(sequences))[0].squeeze(0)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Segments,
    initial: Tensor | None,
    with_final: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs, and if asked the final states. States are float32 [sequences, value heads, K, V]."""
    output, final = chunk_gated_delta_rule(
        *(x[None] for x in (q, k, v, log_decay, beta)),
        initial_state=initial,
        output_final_state=with_final,
        use_qk_l2norm_in_kernel=True,
        **_boundaries(sequences),
    )
    return output.squeeze(0), final


@lru_cache(maxsize=4)  # every layer asks for the same ones
def _boundaries(sequences: Segments) -> dict[str, Tensor]:
    """Describe the sequences and their chunks. Left to list the chunks, the package makes the host wait for the GPU."""
    chunks = [
        (number, chunk)
        for number, length in enumerate(sequences.query_lengths)
        for chunk in range(-(-length // DELTA_CHUNK_TOKENS))
    ]
    chunk_indices = to_device(torch.tensor(chunks, dtype=torch.int32), sequences.device)
    return {"cu_seqlens": sequences.offsets[0], "chunk_indices": chunk_indices}
