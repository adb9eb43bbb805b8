"""The part of a Gated DeltaNet layer that carries state from token to token: a short convolution and the delta rule."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.delta_rule import scan_sequence
from prime_megatron.models.layer import DeltaNet


class DeltaState(NamedTuple):
    """All that a DeltaNet layer remembers of a sequence. In a cache, both tensors have a first dimension of slots."""

    recent: Tensor  # the convolution's last inputs: [conv size - 1, conv width]
    memory: Tensor  # float32 [value heads, key size, value size]

    def at(self, slots: int | slice) -> "DeltaState":
        return DeltaState(self.recent[slots], self.memory[slots])

    def clone(self) -> "DeltaState":
        return DeltaState(self.recent.clone(), self.memory.clone())

    def assign(self, other: "DeltaState") -> None:
        self.recent.copy_(other.recent)
        self.memory.copy_(other.memory)

    def clear(self) -> None:
        self.recent.zero_()
        self.memory.zero_()


class DeltaInputs(NamedTuple):
    """What the layer's projection gives for each of T tokens."""

    qkv: Tensor  # [T, conv width], before the convolution
    log_decay: Tensor  # float32 [T, value heads]
    beta: Tensor  # float32 [T, value heads]

    def at(self, tokens: slice | Tensor) -> "DeltaInputs":
        return DeltaInputs(self.qkv[tokens], self.log_decay[tokens], self.beta[tokens])


class Recurrence(NamedTuple):
    """One layer's recurrence. Its methods return [T, value heads, value size], and update the state in place."""

    shape: DeltaNet
    filters: Tensor  # float32 [conv size, conv width]

    def run_sequence(self, inputs: DeltaInputs, state: DeltaState) -> Tensor:
        """Read T consecutive tokens of one sequence."""
        count, seen = len(inputs.qkv), torch.cat([state.recent, inputs.qkv])
        state.recent.copy_(seen[count:])
        convolved = seen[:count] * self.filters[0]
        for offset in range(1, self.shape.conv_size):
            convolved.addcmul_(seen[offset : offset + count], self.filters[offset])
        output, memory = scan_sequence(*self._heads(convolved), inputs.log_decay, inputs.beta, state.memory)
        state.memory.copy_(memory)
        return output

    def step(self, inputs: DeltaInputs, states: DeltaState) -> Tensor:
        """Read one token of each of T sequences."""
        seen = torch.cat([states.recent, inputs.qkv[:, None]], dim=1)
        states.recent.copy_(seen[:, 1:])
        queries, keys, values = self._heads((seen * self.filters).sum(1))
        queries, keys = self._unit_vectors(queries) * self.shape.key_size**-0.5, self._unit_vectors(keys)
        memory = states.memory.flatten(0, 1).mul_(inputs.log_decay.exp().view(-1, 1, 1))
        correction = (values.flatten(0, 1)[:, None] - torch.bmm(keys, memory)) * inputs.beta.reshape(-1, 1, 1)
        memory.addcmul_(keys.mT, correction)
        return torch.bmm(queries, memory).view(values.shape)

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the values, each [T, its heads, size]."""
        shape = self.shape
        queries, keys, values = F.silu(convolved).split([shape.key_width, shape.key_width, shape.value_width], dim=1)
        by_head = shape.key_heads, shape.key_size
        return queries.unflatten(1, by_head), keys.unflatten(1, by_head), values.unflatten(1, (shape.value_heads, -1))

    def _unit_vectors(self, heads: Tensor) -> Tensor:
        """Normalise [T, key heads, size], and give each value head its own: [T * value heads, 1, size]."""
        unit = heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        return unit.repeat_interleave(self.shape.value_heads // self.shape.key_heads, dim=1).flatten(0, 1)[:, None]
