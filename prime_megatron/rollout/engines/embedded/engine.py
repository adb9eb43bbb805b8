"""Scheduling: which responses wait, which run, and when a group is handed back."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded.batch import DecodeBatch, DecodeRow
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.embedded.weights import load_weights
from prime_megatron.rollout.engines.interface import CacheUse, Request, Response

STEPS_PER_ADVANCE = 8
REFILL_SHARE = 1 / 16
"""In a partial rollout, waiting rows join within an advance once they can fill this share of the slots."""


class EmbeddedEngine:
    """An `Engine` in which every rank is a replica, with a whole copy of the model while it is awake."""

    leads = True
    reproducible = True

    def __init__(
        self,
        architecture: Architecture,
        *,
        dtype: torch.dtype,
        device: torch.device | str,
        max_sequences: int,
        replica: int,
        replicas: int,
        records_experts: bool = False,
    ) -> None:
        self.replica, self.replicas = replica, replicas
        self._architecture, self._dtype, self._device = architecture, dtype, torch.device(device)
        self._max_sequences, self._records_experts = max_sequences, records_experts and architecture.experts > 0
        self._batch: DecodeBatch | None = None
        self._groups: dict[int, list[DecodeRow]] = {}  # unfinished, by id
        self._waiting: deque[DecodeRow] = deque()

    @torch.no_grad()
    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        if self._groups:
            raise RunError("the rollout engine was given new weights in the middle of a response")
        self._batch = None  # the old weights go before the new ones come
        loaded = load_weights(weights, self._architecture, self._dtype, self._device)
        self._batch = DecodeBatch(Decoder(self._architecture, loaded), self._records_experts)

    def room(self) -> int:
        return self._max_sequences - len(self._waiting) - (len(self._batch.rows) if self._batch else 0)

    def submit(self, request: Request) -> None:
        self._check(request)
        if self._goes_on_from_its_past(request):
            request = replace(request, prefix_length=len(request.begun[0].token_ids))
        elif self._batch is not None:
            self._batch.pasts.pop(request.id, None)
        if request.prefix_length:  # it is cached with the prompt
            prefix = request.begun[0].token_ids[: request.prefix_length]
            request = replace(request, prompt_ids=request.prompt_ids + prefix)
        rows = [DecodeRow.start(request, *each) for each in zip(request.seeds, request.beginnings, strict=True)]
        if self._records_experts:  # a response may come without those of its earlier tokens
            token_bytes = self._architecture.layers * self._architecture.experts_per_token
            for row in rows:
                row.experts = row.experts.ljust(len(row.token_ids) * token_bytes, b"\0")
        self._groups[request.id] = rows
        self._waiting += [row for row in rows if not row.finished]

    @torch.inference_mode()
    def advance(self) -> dict[int, list[Response]]:
        if not self._groups:
            return {}
        batch = self._batch
        if batch is None:
            raise RunError("the rollout engine is asleep, and has no weights to generate with")
        finished = {}
        for step in range(STEPS_PER_ADVANCE):
            joining = min(len(self._waiting), self._max_sequences - len(batch.rows))
            if joining and (step == 0 or self._refills_early(joining)):
                batch.add([self._waiting.popleft() for _ in range(joining)])
            if not batch.rows:
                break
            batch.step(batch.rows[0].request.sampling)
            if ended := {row.request.id for row in batch.rows if row.finished}:
                for id in sorted(ended):
                    if all(row.finished for row in self._groups[id]):
                        rows = self._groups.pop(id)
                        finished[id] = [row.response for row in rows]
                        if rows[0].request.keeps_cache and len(rows) == 1:
                            batch.keep(id)
                batch.retain(self._groups)
        return finished

    def pause(self) -> dict[int, list[Response]]:
        unfinished = {id: [row.response for row in rows] for id, rows in self._groups.items()}
        self.abort([*unfinished, *(self._batch.pasts if self._batch else ())])
        return unfinished

    @torch.inference_mode()
    def abort(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._groups.pop(id, None)
            if self._batch is not None:
                self._batch.pasts.pop(id, None)
        self._waiting = deque(row for row in self._waiting if row.request.id in self._groups)
        if self._batch is not None:
            self._batch.retain(self._groups)

    def take_cache_use(self) -> CacheUse:
        return CacheUse()

    def sleep(self) -> None:
        self._batch = None
        self._groups.clear()
        self._waiting.clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # the graphs' memory is of no use to the trainer until it is released

    def close(self) -> None:
        self.sleep()

    def _goes_on_from_its_past(self, request: Request) -> bool:
        """Whether the request's one response extends the tokens that were kept under its id."""
        past = self._batch.pasts.get(request.id) if self._batch else None
        if past is None or len(request.begun) != 1:
            return False
        known = (request.prompt_ids + request.begun[0].token_ids)[:-1]
        return known[: len(past.token_ids)] == past.token_ids

    def _refills_early(self, joining: int) -> bool:
        """Whether so many rows should join in mid-advance. Waiting shares their prefill, but leaves slots idle."""
        return self._waiting[0].request.may_pause and joining >= REFILL_SHARE * self._max_sequences

    def _check(self, request: Request) -> None:
        if request.id in self._groups:
            raise RunError(f"rollout request {request.id} is already running")
        if not request.prompt_ids or not request.seeds or request.sampling.max_tokens < 1:
            raise RunError(f"rollout request {request.id} needs a prompt, a seed and room for one token")
        if min(request.prompt_ids) < 0 or max(request.prompt_ids) >= self._architecture.vocab_size:
            raise RunError(
                f"a prompt has a token outside the model's vocabulary of {self._architecture.vocab_size}: "
                "the tokenizer does not belong to this model"
            )
        other = next(iter(self._groups.values()), None)
        if other and replace(other[0].request.sampling, stop_strings=request.sampling.stop_strings) != request.sampling:
            raise RunError("rollout requests that run together must have the same sampling settings")
