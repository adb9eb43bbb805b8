"""The sequences that are being decoded together."""

import math
import random
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.kernels.sizes import DECODE_STEPS, round_up_coarsely
from prime_megatron.rollout.engines.embedded.cache import Cache
from prime_megatron.rollout.engines.embedded.graphs import Graphs
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.prefill import BegunResponse, Past, prefill, prefill_responses
from prime_megatron.rollout.engines.embedded.sampling import sample
from prime_megatron.rollout.engines.embedded.step import Layout, StepContext
from prime_megatron.rollout.engines.interface import Request, Response, Sampling


@dataclass
class DecodeRow:
    """One response. Its first step reads the prompt's last token, so every step of every row is the same."""

    request: Request
    random: random.Random
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False
    experts: bytearray = field(default_factory=bytearray)
    turn_start: int = 0

    @classmethod
    def start(cls, request: Request, seed: int, begun: Response) -> "DecodeRow":
        """Start or continue a response. One that goes on draws the numbers that it would have drawn unpaused."""
        source = random.Random(seed)
        source.getrandbits(2 * 64 * len(begun.token_ids))  # a token takes two numbers, and `random()` 64 bits
        stopped = begun.finished and not begun.truncated
        experts, turn_start = bytearray(begun.experts), begun.transcript.last_turn_start
        return cls(request, source, [*begun.token_ids], [*begun.log_probs], stopped, experts, turn_start)

    @property
    def response(self) -> Response:
        truncated = self.finished and not self.stopped
        return Response(self.token_ids, self.log_probs, truncated, self.finished, bytes(self.experts))

    @property
    def own_length(self) -> int:
        """How many of the response's tokens are in its own slot of the cache, and not in its group's."""
        return len(self.token_ids) - self.request.prefix_length

    @property
    def last_token(self) -> int:
        return (self.token_ids or self.request.prompt_ids)[-1]

    def add(self, token: int, log_prob: float) -> None:
        self.token_ids.append(token)
        self.log_probs.append(log_prob)
        stop_ids, strings = self.request.sampling.stop_ids, self.request.sampling.stop_strings
        self.stopped = token in stop_ids or bool(strings and strings.reached(self.token_ids, self.turn_start))

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.request.sampling.max_tokens


@dataclass
class StoredPrompt:
    request: Request
    mean_keys: Tensor  # [attention layers, kv_heads, D]


class DecodeBatch:
    """Rows and prompts, each listed in the order of its cache's slots."""

    def __init__(self, model: Decoder, records_experts: bool) -> None:
        self._model, self._records_experts = model, records_experts
        self.rows: list[DecodeRow] = []
        self._prompts: list[StoredPrompt] = []
        self._prompt_cache, self._response_cache = Cache(model), Cache(model)
        self.pasts: dict[int, Past] = {}
        """What was computed for the finished requests that keep their cache, by id. `add` uses each up."""
        self._layout: Layout | None = None
        self._graphs = Graphs()
        self._row_step, self._group_step, self._length_step = DECODE_STEPS[model.device.type]

    def add(self, rows: list[DecodeRow]) -> None:
        """Take new rows, and run the prompts that are not stored yet and the responses that have begun."""
        slots = dict(enumerate(rows, len(self.rows)))
        self.rows += rows
        self._layout = None
        stored = {prompt.request.id for prompt in self._prompts}
        new = list({row.request.id: row.request for row in rows if row.request.id not in stored}.values())
        self._fit_prompts([prompt.request for prompt in self._prompts] + new)
        prompts = [(request.prompt_ids, self.pasts.pop(request.id, None)) for request in new]
        self._prompts += map(StoredPrompt, new, prefill(self._model, self._prompt_cache, len(stored), prompts))
        self._fit_responses()
        if self._model.recurrences:
            self._copy_states({slot: row for slot, row in slots.items() if not row.own_length})
        if begun := {slot: row for slot, row in slots.items() if row.own_length}:
            mean_keys = {prompt.request.id: prompt.mean_keys for prompt in self._prompts}
            responses = [
                BegunResponse(slot, row.request.prompt_ids, row.token_ids[-row.own_length :], mean_keys[row.request.id])
                for slot, row in begun.items()
            ]
            prefill_responses(self._model, self._response_cache, responses)

    def keep(self, id: int) -> None:
        """Copy what was computed for a request of one response into `pasts`: all but its last token."""
        slot = next(slot for slot, row in enumerate(self.rows) if row.request.id == id)
        group, row = self._group_of_request()[id], self.rows[slot]
        token_ids = row.request.prompt_ids + row.token_ids[row.request.prefix_length : -1]
        layers = [
            torch.cat([prompts[:, group, :, : len(row.request.prompt_ids) - 1], own[:, slot, :, : row.own_length]], 2)
            for prompts, own in zip(self._prompt_cache.layers, self._response_cache.layers, strict=True)
        ]
        states = [each.at(slot).clone() for each in self._response_cache.states]
        self.pasts[id] = Past(token_ids, layers, states, self._prompts[group].mean_keys)

    def retain(self, ids: Container[int]) -> None:
        """Keep only the prompts and the unfinished rows of these requests."""
        rows = [slot for slot, row in enumerate(self.rows) if row.request.id in ids and not row.finished]
        prompts = [slot for slot, prompt in enumerate(self._prompts) if prompt.request.id in ids]
        self.rows = [self.rows[slot] for slot in self._response_cache.compact(rows)]
        self._prompts = [self._prompts[slot] for slot in self._prompt_cache.compact(prompts)]
        self._layout = None

    def step(self, sampling: Sampling) -> None:
        """Add one token to every row."""
        count, device = len(self.rows), self._model.device
        padding = [0] * (round_up_coarsely(count, self._row_step) - count)
        lengths = [row.own_length for row in self.rows] + padding
        self._fit_responses()
        if self._layout is None:
            self._fit_prompts([prompt.request for prompt in self._prompts])
            self._layout = self._lay_out_rows(padding)
        inputs = torch.tensor([[row.last_token for row in self.rows] + padding, lengths], device=device)
        uniforms = [(row.random.random(), row.random.random()) for row in self.rows] + [(0, 0)] * len(padding)
        draws = torch.tensor(uniforms, dtype=torch.float64, device=device)
        tokens, log_probs = sample(self._logits([inputs, *self._layout]), draws, sampling)
        for row, token, log_prob in zip(self.rows, tokens.tolist(), log_probs.tolist(), strict=False):
            if not math.isfinite(log_prob):
                raise RunError(
                    "the policy's logits are not finite, so nothing can be sampled: its weights are damaged or "
                    "training has diverged. Go on from an earlier checkpoint with a lower learning rate"
                )
            row.add(token, log_prob)
        if self._records_experts:
            chosen = (torch.stack(self._model.chosen_experts, 1) + 1).to("cpu", torch.uint8).numpy()
            for row, own in zip(self.rows, chosen, strict=False):
                row.experts += own.tobytes()

    def _logits(self, inputs: list[Tensor]) -> Tensor:
        # On most cards the experts' matmuls wait for the host, which a graph cannot do.
        if self._model.device.type != "cuda" or self._model.architecture.experts:
            return self._decode(*inputs)
        state = self._prompt_cache.reallocations, self._response_cache.reallocations
        return self._graphs.run(self._decode, inputs, state)

    def _decode(self, inputs: Tensor, *layout_tensors: Tensor) -> Tensor:
        (tokens, lengths), layout = inputs, Layout(*layout_tensors)
        context = StepContext(self._model, self._prompt_cache, self._response_cache, layout, lengths)
        return self._model.logits(self._model.hidden_states(tokens, layout.prompt_lengths + lengths, context))

    def _copy_states(self, rows: dict[int, DecodeRow]) -> None:
        """Start the rows in these slots from their prompts' recurrent states, which cannot be shared as keys are."""
        group_of_request = self._group_of_request()
        pairs = [list(rows), [group_of_request[row.request.id] for row in rows.values()]]
        slots, groups = torch.tensor(pairs, dtype=torch.long, device=self._model.device)
        for own, prompts in zip(self._response_cache.states, self._prompt_cache.states, strict=True):
            for target, source in zip(own, prompts, strict=True):
                target.index_copy_(0, slots, source.index_select(0, groups))

    def _group_of_request(self) -> dict[int, int]:
        return {prompt.request.id: group for group, prompt in enumerate(self._prompts)}

    def _fit_prompts(self, requests: list[Request]) -> None:
        longest = max(len(request.prompt_ids) for request in requests)
        self._prompt_cache.fit(
            round_up_coarsely(len(requests), self._group_step), round_up_coarsely(longest, self._length_step)
        )

    def _fit_responses(self) -> None:
        longest = max(row.own_length for row in self.rows)
        self._response_cache.fit(
            round_up_coarsely(len(self.rows), self._row_step), round_up_coarsely(longest + 1, self._length_step)
        )

    def _lay_out_rows(self, padding: list[int]) -> Layout:
        """Give each row a slot among those of its group."""
        group_of_request = self._group_of_request()
        groups = [group_of_request[row.request.id] for row in self.rows]
        members: list[list[int]] = [[] for _ in range(round_up_coarsely(len(self._prompts), self._group_step))]
        slots = []
        for index, group in enumerate(groups):
            slots.append(len(members[group]))
            members[group].append(index)
        width = 2 ** max(slots).bit_length()

        def tensor(values: list) -> Tensor:
            return torch.tensor(values, device=self._model.device)

        return Layout(
            row_of_slot=tensor([rows + [0] * (width - len(rows)) for rows in members]),
            slot_of_row=tensor([group * width + slot for group, slot in zip(groups, slots, strict=True)] + padding),
            prompt_lengths=tensor([len(row.request.prompt_ids) - 1 for row in self.rows] + padding),
            mean_keys=torch.stack([self._prompts[group].mean_keys for group in groups + padding]),
        )
