"""The decoder on Numba's loops. Between two products a CPU otherwise runs dozens of small operators, on one core."""

import numpy as np
import torch
from torch import Tensor

from prime_megatron.kernels.numba import decoding, elementwise
from prime_megatron.rollout.engines.embedded.attention import Layout
from prime_megatron.rollout.engines.embedded.cache import Cache
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.weights import Layer

_NO_GAINS = np.empty((0, 0), np.uint16)


class FusedDecoder(Decoder):
    def _project(self, layer: Layer, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.architecture
        qkv = layer.qkv(x).view(len(x), -1, shape.head_size)
        queries = x.new_empty(len(x), shape.heads, shape.head_size)
        keys_values = x.new_empty(len(x), 2 * shape.kv_heads, shape.head_size)
        gains = _NO_GAINS if layer.qk_norm is None else layer.qk_norm
        decoding.split_heads(qkv, gains, np.float32(shape.norm_eps), turns, queries, keys_values)
        return queries, keys_values

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return elementwise.rms_norm(x, weight, self.architecture.norm_eps)

    def _swiglu(self, x: Tensor) -> Tensor:
        return elementwise.swiglu(x)


class FusedStepAttention:
    """As `StepAttention`, but it reads only the tokens that a row has."""

    def __init__(self, prompts: Cache, responses: Cache, layout: Layout, lengths: Tensor, heads: int) -> None:
        self._prompts, self._responses = prompts, responses
        self._mean_keys = layout.mean_keys.transpose(0, 1).contiguous().unbind()
        _, _, kv_heads, size = layout.mean_keys.shape
        self._attend = decoding.step_attention(heads // kv_heads, size)
        slots = layout.seat_of_row // layout.row_of_seat.shape[1]
        self._places = torch.stack([slots, layout.prompt_lengths, lengths], dim=1).numpy()

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        caches = self._prompts.layers[layer], self._responses.layers[layer]
        mixed = torch.empty_like(queries).flatten(1)
        self._attend(queries, keys_values, self._mean_keys[layer], *caches, self._places, mixed)
        return mixed
