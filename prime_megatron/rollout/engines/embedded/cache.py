"""Keys, values and recurrent states, in as much memory as the running sequences need."""

from itertools import chain

import torch
from torch import Tensor

from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.recurrence import DeltaState


class Cache:
    """What the layers remember of some sequences, which fill the first slots.

    An attention layer has a tensor [2 (keys, values), slots, kv_heads, length, D], and a DeltaNet layer a `DeltaState`.
    Attention reads the whole length under a mask, since oneDNN would copy a slice. Unused entries are thus always
    finite: zeros, or what an earlier sequence left. A sliding window only narrows that mask.

    Keys are stored less the mean key of their prompt. The softmax is the same, but scores stay small enough for
    16 bits even where a large key bias would put them in the thousands.
    """

    def __init__(self, model: Decoder) -> None:
        shape = model.architecture
        self.slots = self.length = self.reallocations = 0
        empty = torch.zeros(2, 0, shape.kv_heads, 0, shape.head_size, dtype=model.dtype, device=model.device)
        self.layers: list[Tensor] = [empty] * model.attention_layers
        self.states = [
            DeltaState(
                empty.new_zeros(0, net.conv_size - 1, net.conv_width),
                empty.new_zeros(0, net.value_heads, net.key_size, net.value_size, dtype=torch.float32),
            )
            for net, _ in model.recurrences
        ]
        self._device = model.device

    def fit(self, slots: int, length: int) -> None:
        """Have exactly this length and at least these slots, keeping what is in them."""
        if length == self.length and slots <= self.slots:
            return
        kept_slots, kept_length = min(slots, self.slots), min(length, self.length)
        for index, old in enumerate(self.layers):  # one at a time, so that the cache is never held twice
            new = old.new_empty(2, slots, old.shape[2], length, old.shape[4])
            new[:, :kept_slots, :, :kept_length] = old[:, :kept_slots, :, :kept_length]
            new[:, :kept_slots, :, kept_length:] = 0
            new[:, kept_slots:] = 0
            self.layers[index] = new
        if slots != self.slots:
            for index, state in enumerate(self.states):
                self.states[index] = DeltaState(*(each.new_zeros(slots, *each.shape[1:]) for each in state))
                self.states[index].at(slice(kept_slots)).assign(state.at(slice(kept_slots)))
        self.slots, self.length = slots, length
        self.reallocations += 1

    def compact(self, kept: list[int]) -> list[int]:
        """Fill the gaps between the ascending slots `kept` from the end, and return them in their new order."""
        staying = set(kept)
        gaps = [slot for slot in range(len(kept)) if slot not in staying]
        order = list(range(len(kept)))
        if gaps:
            moved = kept[-len(gaps) :]
            targets, sources = torch.tensor([gaps, moved], device=self._device)
            for layer in self.layers:
                layer.index_copy_(1, targets, layer.index_select(1, sources))
            for tensor in chain.from_iterable(self.states):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
            for gap, slot in zip(gaps, moved, strict=True):
                order[gap] = slot
        return order
