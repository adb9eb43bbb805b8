"""The requests that vLLM has been given, and the room that they leave in its KV cache.

`LLMEngine` tells neither, so this file reads the scheduler and the output processor, which run in this process.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prime_megatron.rollout.engines.interface import CacheUse

if TYPE_CHECKING:
    from vllm import LLMEngine

GROWTH_TOKENS = 512
"""A response starts only if the cache can hold it and so many further tokens of every running one."""


class _Started(NamedTuple):
    request: Any
    """The scheduler's record of the request, which counts its tokens and preemptions."""
    expert_chunks: list[np.ndarray]
    """The experts chosen so far, which vLLM itself hands out only for a request that is not aborted."""


class CacheCost(NamedTuple):
    """What a sequence takes of the cache's blocks, which all kinds of layers share. The unit is a token of a block."""

    per_token: int
    """The groups of layers that keep every token."""
    windows: list[int]
    """For each group that has a sliding window, the most tokens that it keeps."""
    states: int
    """What the recurrent states take, whatever the length."""

    @classmethod
    def of(cls, scheduler: Any) -> "CacheCost":
        from vllm.v1.kv_cache_interface import MambaSpec, SlidingWindowSpec

        specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
        windows = [spec.sliding_window + spec.block_size for spec in specs if isinstance(spec, SlidingWindowSpec)]
        recurrent = sum(isinstance(spec, MambaSpec) for spec in specs)
        # At the end of a block a state is copied to a second one, so that the prefix cache can keep the first.
        return cls(len(specs) - len(windows) - recurrent, windows, 2 * recurrent * scheduler.block_size)

    def at(self, length: int) -> int:
        windowed = sum(min(length, window) for window in self.windows) if self.windows else 0
        return self.per_token * length + windowed + (self.states if length else 0)


class RunningRequests:
    """The requests inside vLLM, by name. All ranks of an engine see the same state, so they decide alike."""

    def __init__(self, vllm: "LLMEngine", max_sequences: int) -> None:
        self._vllm, self._max_sequences = vllm, max_sequences
        self._scheduler = vllm.engine_core.engine_core.scheduler
        self.cost = CacheCost.of(self._scheduler)
        self._started: dict[str, _Started] = {}
        self._steps, self._usage_sum, self._peak_usage, self._preemptions = 0, 0.0, 0.0, 0

    def __len__(self) -> int:
        return len(self._started)

    def __contains__(self, name: str) -> bool:
        return name in self._started

    @property
    def free_slots(self) -> int:
        return self._max_sequences - len(self._started)

    def spare_tokens(self) -> int:
        """Return the free part of the cache, less what the running requests will soon need. It can be negative."""
        spare = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * self._scheduler.block_size
        for request, _ in self._started.values():
            soon = request.num_tokens + min(GROWTH_TOKENS, request.max_tokens - request.num_output_tokens)
            spare -= self.cost.at(soon) - self.cost.at(request.num_computed_tokens)  # none are computed if it waits
        return spare

    def add(self, name: str, token_ids: list[int], parameters: Any) -> None:
        from vllm.inputs import tokens_input

        id = self._vllm.add_request(name, tokens_input(token_ids), parameters)
        chunks = self._vllm.output_processor.request_states[id].routed_experts_chunks
        self._started[name] = _Started(self._scheduler.requests[id], chunks)

    def step(self) -> list[Any]:
        outputs = self._vllm.step()
        usage = self._scheduler.kv_cache_manager.usage
        self._steps += 1
        self._usage_sum += usage
        self._peak_usage = max(self._peak_usage, usage)
        return outputs

    def end(self, name: str) -> np.ndarray | None:
        """Abort the request unless it has finished. Returns its [new tokens, layers, experts per token], if any."""
        # One at a time: vLLM frees several in the order of a set of ids, which differ from rank to rank. The ranks
        # would then evict different blocks from the prefix cache, and come to schedule different batches.
        self._vllm.abort_request([name])
        request, chunks = self._started.pop(name)
        self._preemptions += request.num_preemptions
        return np.concatenate(chunks) if chunks else None

    def take_cache_use(self) -> CacheUse:
        use = CacheUse(self._steps, self._usage_sum, self._peak_usage, self._preemptions)
        self._steps, self._usage_sum, self._peak_usage, self._preemptions = 0, 0.0, 0.0, 0
        return use
