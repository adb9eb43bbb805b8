"""A decoding step's view of the earlier tokens. A prompt's keys are read once for all the rows of its group."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.rollout.engines.embedded.cache import Cache
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.recurrence import DeltaInputs, Recurrence


class Layout(NamedTuple):
    """Which rows share which prompt. A group has `width` slots, and each of its rows takes one."""

    row_of_slot: Tensor  # [groups, width]; any row, for an empty slot
    slot_of_row: Tensor  # [rows], counted through all the groups
    prompt_lengths: Tensor  # [rows]
    mean_keys: Tensor  # [rows, attention layers, kv_heads, D]


class StepContext:
    """One new token in each row attends to its group's prompt and to the row's own `lengths` earlier tokens."""

    def __init__(self, model: Decoder, prompts: Cache, responses: Cache, layout: Layout, lengths: Tensor) -> None:
        self._prompts, self._responses = prompts, responses
        self._groups, width = layout.row_of_slot.shape
        self._rows, _, kv_heads, _ = layout.mean_keys.shape
        self._mean_keys = F.pad(layout.mean_keys, (0, 0, 0, kv_heads)).unbind(1)  # zeros for the values

        def count(size: int) -> Tensor:
            return torch.arange(size, device=lengths.device)

        # Gathers between the orders [rows, kv_heads] and [groups, kv_heads, width].
        head = count(kv_heads)
        group, slot = layout.slot_of_row[:, None] // width, layout.slot_of_row[:, None] % width
        self._to_slots = (layout.row_of_slot[:, None] * kv_heads + head[:, None]).flatten()
        self._to_rows = ((group * kv_heads + head) * width + slot).flatten()
        # Where the new [rows, 2, kv_heads] vectors go in a layer of the cache.
        cache_slot = count(self._rows)[:, None, None] + count(2)[:, None] * responses.slots
        self._places = ((cache_slot * kv_heads + head) * responses.length + lengths[:, None, None]).flatten()
        unseen = torch.cat(
            [count(prompts.length) >= layout.prompt_lengths[:, None], count(responses.length) > lengths[:, None]], dim=1
        )

        def mask(window: int | None) -> Tensor:
            masked = unseen
            if window:
                own_ages = lengths[:, None] - count(responses.length)
                prompt_ages = (layout.prompt_lengths + lengths)[:, None] - count(prompts.length)
                masked = unseen | (torch.cat([prompt_ages, own_ages], dim=1) >= window)
            scores = torch.zeros_like(masked, dtype=model.dtype).masked_fill_(masked, -torch.inf)
            return scores[:, None].expand(-1, model.architecture.heads, -1).contiguous()  # faster than a broadcast

        self._masks = {window: mask(window) for window in model.windows}

    def recur(self, layer: int, recurrence: Recurrence, inputs: DeltaInputs) -> Tensor:
        return recurrence.step(inputs, self._responses.states[layer].at(slice(self._rows)))

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        size, split = queries.shape[-1], self._prompts.length
        responses = self._responses.layers[layer]
        responses.view(-1, size).index_copy_(0, self._places, keys_values.sub_(self._mean_keys[layer]).view(-1, size))
        keys, values = responses[:, : self._rows].flatten(1, 2).unbind()
        prompt_keys, prompt_values = self._prompts.layers[layer][:, : self._groups].flatten(1, 2).unbind()

        queries = queries.view(len(keys), -1, size)  # [rows * kv_heads, the query heads of a KV head, D]
        scores = torch.cat([self._shared_matmul(queries, prompt_keys.mT), torch.bmm(queries, keys.mT)], dim=2)
        weights = scores.add_(self._masks[window].view_as(scores)).softmax(dim=2)
        mixed = torch.bmm(weights[..., split:], values).add_(self._shared_matmul(weights[..., :split], prompt_values))
        return mixed.view(self._rows, -1)

    def _shared_matmul(self, x: Tensor, shared: Tensor) -> Tensor:
        """Multiply [rows * kv_heads, n, a] by [groups * kv_heads, a, b], each row with its group's matrices."""
        matrices, inputs, outputs = shared.shape
        product = torch.bmm(x.index_select(0, self._to_slots).view(matrices, -1, inputs), shared)
        return product.view(-1, x.shape[1], outputs).index_select(0, self._to_rows)
