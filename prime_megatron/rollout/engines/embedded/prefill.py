"""The pass over tokens that are already there, which leaves their keys, values and states in a cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prime_megatron.kernels.sizes import PREFILL_TOKENS, round_up_coarsely
from prime_megatron.rollout.engines.embedded.cache import Cache
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.recurrence import DeltaInputs, DeltaState, Recurrence

# Not cuDNN, which builds a plan for every new length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

MASKED_QUERIES = 512
"""The queries that attend at a time where a mask is needed, so that it is never the square of a long sequence."""


class Past(NamedTuple):
    """What the engine computed for some tokens, which a longer prompt can go on from."""

    token_ids: list[int]
    layers: list[Tensor]  # [2, kv_heads, length, D]
    states: list[DeltaState]
    mean_keys: Tensor


class BegunResponse(NamedTuple):
    slot: int
    prompt_ids: list[int]
    token_ids: list[int]
    mean_keys: Tensor  # its prompt's


def prefill(
    model: Decoder, cache: Cache, first_slot: int, prompts: list[tuple[list[int], Past | None]]
) -> list[Tensor]:
    """Fill consecutive slots, and return each prompt's mean keys [attention layers, kv_heads, D]."""
    sequences = [_Prompt(model, cache, slot, *prompt) for slot, prompt in enumerate(prompts, first_slot)]
    _run(model, sequences)
    return [sequence.mean_keys for sequence in sequences]


def prefill_responses(model: Decoder, cache: Cache, responses: list[BegunResponse]) -> None:
    """Leave each slot as decoding would have: from the prompt's last token to the response's last but one."""
    _run(model, [_Response(cache, response) for response in responses])


class _Prompt:
    """A prompt on its way into a slot. Its states stop short of its last token, which each response reads again."""

    def __init__(self, model: Decoder, cache: Cache, slot: int, token_ids: list[int], past: Past | None) -> None:
        self._cache, self._slot = cache, slot
        self.start = len(past.token_ids) if past else 0
        self.token_ids = token_ids[self.start :]
        if past:
            self.mean_keys = past.mean_keys
            for layer, keys_values in zip(cache.layers, past.layers, strict=True):
                layer[:, slot, :, : self.start] = keys_values
            for states, state in zip(cache.states, past.states, strict=True):
                states.at(slot).assign(state)
        else:
            shape = model.attention_layers, model.architecture.kv_heads, model.architecture.head_size
            self.mean_keys = model.weights.embedding.new_empty(shape)
            for states in cache.states:
                states.at(slot).clear()

    def store(self, layer: int, keys_values: Tensor) -> Tensor:
        """Take the new keys and values [2, kv_heads, length, D], and return all that the sequence has, centred."""
        stored = self._cache.layers[layer][:, self._slot, :, : self.start + len(self.token_ids)]
        keys = stored[:, :, self.start :].copy_(keys_values)[0]
        if not self.start:
            torch.mean(keys, dim=1, out=self.mean_keys[layer])
        keys.sub_(self.mean_keys[layer, :, None])
        return stored

    def recur(self, layer: int, recurrence: Recurrence, inputs: DeltaInputs) -> Tensor:
        state = self._cache.states[layer].at(slice(self._slot, self._slot + 1))
        earlier = [recurrence.run_sequence(inputs.at(slice(-1)), state.at(0))] if len(self.token_ids) > 1 else []
        return torch.cat([*earlier, recurrence.step(inputs.at(slice(-1, None)), state.clone())])


class _Response:
    """A begun response on its way into a slot. It is run from the start of its prompt."""

    start = 0

    def __init__(self, cache: Cache, response: BegunResponse) -> None:
        self._cache, self._response = cache, response
        self.token_ids = response.prompt_ids + response.token_ids[:-1]

    def store(self, layer: int, keys_values: Tensor) -> Tensor:
        slot, _, token_ids, mean_keys = self._response
        centred = keys_values.clone(memory_format=torch.contiguous_format)
        centred[0].sub_(mean_keys[layer, :, None])
        self._cache.layers[layer][:, slot, :, : len(token_ids)] = centred[:, :, -len(token_ids) :]
        return centred

    def recur(self, layer: int, recurrence: Recurrence, inputs: DeltaInputs) -> Tensor:
        state = self._cache.states[layer].at(self._response.slot)
        state.clear()
        return recurrence.run_sequence(inputs, state)


def _run(model: Decoder, sequences: Sequence[_Prompt | _Response]) -> None:
    with sdpa_kernel(ATTENTION_BACKENDS):
        for members in _packs(sequences):
            pack = _Pack(members, model.device)
            model.hidden_states(pack.tokens, pack.positions, pack)


def _packs(sequences: Sequence[_Prompt | _Response]) -> Iterator[list[_Prompt | _Response]]:
    pack: list[_Prompt | _Response] = []
    for sequence in sequences:
        if pack and sum(len(each.token_ids) for each in [*pack, sequence]) > PREFILL_TOKENS:
            yield pack
            pack = []
        pack.append(sequence)
    if pack:
        yield pack


class _Pack:
    """The sequences of one pass. The model runs on the nodes of their prefix tree, so a system prompt is run once."""

    def __init__(self, sequences: list[_Prompt | _Response], device: torch.device) -> None:
        self._sequences, self._lengths = sequences, [len(sequence.token_ids) for sequence in sequences]
        children: dict[tuple[int, int], int] = {}
        nodes: list[tuple[int, int, int]] = []  # token, position, and the first place in the pack that has this node
        node_of_place: list[int] = []
        for number, sequence in enumerate(sequences):
            node = -2 - number if sequence.start else -1  # one that has a past shares nothing
            for position, token in enumerate(sequence.token_ids, sequence.start):
                node = children.setdefault((node, token), len(nodes))
                if node == len(nodes):
                    nodes.append((token, position, len(node_of_place)))
                node_of_place.append(node)
        nodes += nodes[:1] * (round_up_coarsely(len(nodes), 16) - len(nodes))
        self.tokens, self.positions, self._first_places = torch.tensor(nodes, device=device).T.contiguous()
        self._to_places = torch.tensor(node_of_place, device=device)

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        outputs = []
        for sequence, own_queries, own in zip(self._sequences, *map(self._split, (queries, keys_values)), strict=True):
            keys, values = sequence.store(layer, own.transpose(0, 1).unflatten(0, (2, -1))).split(1)
            outputs.append(_attend(own_queries.transpose(0, 1)[None], keys, values, window)[0].transpose(0, 1))
        return torch.cat(outputs).index_select(0, self._first_places).flatten(1)

    def recur(self, layer: int, recurrence: Recurrence, inputs: DeltaInputs) -> Tensor:
        split = zip(self._sequences, *map(self._split, inputs), strict=True)
        outputs = [sequence.recur(layer, recurrence, DeltaInputs(*own)) for sequence, *own in split]
        return torch.cat(outputs).index_select(0, self._first_places)

    def _split(self, of_nodes: Tensor) -> tuple[Tensor, ...]:
        return of_nodes.index_select(0, self._to_places).split(self._lengths)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """Attend causally, with all three as [1, heads, length, D]. The last query belongs to the last key."""
    attend = partial(F.scaled_dot_product_attention, scale=1.0, enable_gqa=True)
    length = keys.shape[2]
    start, reach = length - queries.shape[2], window or length
    if not start and reach >= length:
        return attend(queries, keys, values, is_causal=True)
    outputs = []
    for block in queries.split(MASKED_QUERIES, dim=2):
        first, end = max(start + 1 - reach, 0), start + block.shape[2]
        ages = torch.arange(start, end, device=keys.device)[:, None] - torch.arange(first, end, device=keys.device)
        outputs.append(attend(block, keys[:, :, first:end], values[:, :, first:end], (ages >= 0) & (ages < reach)))
        start = end
    return torch.cat(outputs, dim=2)
