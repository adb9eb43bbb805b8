"""Attention that stores a prompt's keys once, and reads them once for all the rows of its group.

Keys are stored less the mean key of their prompt. The softmax is the same, but scores stay small enough for 16 bits
even where a key bias puts them in the thousands, as in the first layer of Qwen2.5.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.rollout.embedded.cache import Cache


class PromptAttention:
    """Causal attention within each of a pack of prompts, which go to consecutive slots of the cache."""

    def __init__(self, prompts: Cache, first_slot: int, lengths: list[int]) -> None:
        self._prompts, self._first_slot, self._lengths = prompts, first_slot, lengths
        _, _, kv_heads, _, head_size = prompts.layers[0].shape
        self.mean_keys = prompts.layers[0].new_empty(len(lengths), len(prompts.layers), kv_heads, head_size)

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        output = torch.zeros_like(queries)  # the pack may end in padding
        start = 0
        for index, length in enumerate(self._lengths):
            span = slice(start, start + length)
            start += length
            stored = self._prompts.layers[layer][:, self._first_slot + index, :, :length]  # [2, kv_heads, length, D]
            stored.copy_(keys_values[span].unflatten(1, (2, -1)).permute(1, 2, 0, 3))
            keys, values = stored.split(1)
            keys -= torch.mean(keys[0], dim=1, out=self.mean_keys[index, layer])[:, None]
            own = queries[None, span].transpose(1, 2)
            mixed = F.scaled_dot_product_attention(own, keys, values, is_causal=True, scale=1.0, enable_gqa=True)
            output[span] = mixed[0].transpose(0, 1)
        return output.flatten(1)


class Layout(NamedTuple):
    """Which rows share which prompt. A group has `width` seats, and each of its rows takes one."""

    row_of_seat: Tensor  # [groups, width]; any row, for an empty seat
    seat_of_row: Tensor  # [rows], counted through all the groups
    prompt_lengths: Tensor  # [rows]
    mean_keys: Tensor  # [rows, layers, kv_heads, D]


class StepAttention:
    """One new token in each row attends to its group's prompt and to the row's own `lengths` earlier tokens."""

    def __init__(self, prompts: Cache, responses: Cache, layout: Layout, lengths: Tensor) -> None:
        self._prompts, self._responses = prompts, responses
        self._groups, width = layout.row_of_seat.shape
        self._rows, _, kv_heads, _ = layout.mean_keys.shape
        self._mean_keys = F.pad(layout.mean_keys, (0, 0, 0, kv_heads)).unbind(1)  # zeros for the values

        def count(size: int) -> Tensor:
            return torch.arange(size, device=lengths.device)

        # Gathers between the orders [rows, kv_heads] and [groups, kv_heads, width].
        head = count(kv_heads)
        group, seat = layout.seat_of_row[:, None] // width, layout.seat_of_row[:, None] % width
        self._to_seats = (layout.row_of_seat[:, None] * kv_heads + head[:, None]).flatten()
        self._to_rows = ((group * kv_heads + head) * width + seat).flatten()
        # Where the new [rows, 2, kv_heads] vectors go in a layer of the cache.
        slot = count(self._rows)[:, None, None] + count(2)[:, None] * responses.slots
        self._places = ((slot * kv_heads + head) * responses.length + lengths[:, None, None]).flatten()
        unseen = torch.cat(
            [count(prompts.length) >= layout.prompt_lengths[:, None], count(responses.length) > lengths[:, None]], dim=1
        )
        mask = torch.zeros_like(unseen, dtype=layout.mean_keys.dtype).masked_fill_(unseen, -torch.inf)
        self._mask = mask.repeat_interleave(kv_heads, dim=0)[:, None]

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        size, split = queries.shape[-1], self._prompts.length
        responses = self._responses.layers[layer]
        responses.view(-1, size).index_copy_(0, self._places, keys_values.sub_(self._mean_keys[layer]).view(-1, size))
        keys, values = responses[:, : self._rows].flatten(1, 2).unbind()
        prompt_keys, prompt_values = self._prompts.layers[layer][:, : self._groups].flatten(1, 2).unbind()

        queries = queries.view(len(keys), -1, size)  # [rows * kv_heads, the query heads of a KV head, D]
        scores = torch.cat([self._shared_product(queries, prompt_keys.mT), torch.bmm(queries, keys.mT)], dim=2)
        weights = scores.add_(self._mask).softmax(dim=2)
        mixed = torch.bmm(weights[..., split:], values).add_(self._shared_product(weights[..., :split], prompt_values))
        return mixed.view(self._rows, -1)

    def _shared_product(self, x: Tensor, shared: Tensor) -> Tensor:
        """[rows * kv_heads, n, a] times [groups * kv_heads, a, b], each row with its group's matrices."""
        matrices, inputs, outputs = shared.shape
        product = torch.bmm(x.index_select(0, self._to_seats).view(matrices, -1, inputs), shared)
        return product.view(-1, x.shape[1], outputs).index_select(0, self._to_rows)
