"""Stands for vLLM's `LLMEngine`: its scheduler's rules, and a cost for each step in place of a model.

As in vLLM, requests start in order whenever their tokens fit the cache. When the cache is full, the youngest is
preempted, nothing starts in that step, and it later computes again whatever the prefix cache has lost meanwhile.
A response is returned as one token, whose id is its length.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Costs:
    """Of one engine's step, in seconds."""

    weights: float
    """Reading them once. The matmuls take this long at least."""
    per_token: float
    """The matmuls, for each token that is decoded or prefilled."""
    per_cached_token: float
    """Attention reads the whole cache in use."""
    fixed: float

    def of_step(self, tokens: int, cached_tokens: int) -> float:
        return max(self.weights, tokens * self.per_token) + cached_tokens * self.per_cached_token + self.fixed


class _Request:
    def __init__(self, engine: "SimulatedVllm", name: str, prompt_tokens: int, length: int, max_tokens: int) -> None:
        self.name, self.prompt_tokens, self.length, self.max_tokens = name, prompt_tokens, length, max_tokens
        self.num_preemptions, self.generated, self._engine = 0, 0, engine
        self.started_at: int | None = None
        """The engine's step count when it last started. None while it waits."""
        self.evicted_at: int | None = None
        """How many tokens the engine had allocated when it was last preempted."""

    @property
    def num_output_tokens(self) -> int:
        return self.generated if self.started_at is None else self.generated + self._engine.steps - self.started_at

    @property
    def num_tokens(self) -> int:
        return self.prompt_tokens + self.num_output_tokens

    @property
    def num_computed_tokens(self) -> int:
        return 0 if self.started_at is None else self.num_tokens


class SimulatedVllm:
    """It is also its own scheduler, cache manager and block pool, with blocks of one token."""

    block_size = 1
    kv_cache_config = SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec="full attention")])

    def __init__(
        self,
        costs: Costs,
        cache_tokens: int,
        max_sequences: int,
        length_of: Callable[[int], int],
        spend: Callable[[float], None],
    ) -> None:
        self._costs, self._capacity, self._max_sequences = costs, cache_tokens, max_sequences
        self._length_of, self._spend = length_of, spend
        self.engine_core = self.scheduler = self.kv_cache_manager = self.block_pool = self.output_processor = self
        self.request_states: dict[str, Any] = defaultdict(lambda: SimpleNamespace(routed_experts_chunks=[]))
        self.requests: dict[str, _Request] = {}
        self._waiting: deque[_Request] = deque()
        self._running: dict[str, _Request] = {}  # the youngest is last
        self._ending: dict[int, list[_Request]] = defaultdict(list)  # by step
        self._used = self._allocated = 0
        self.steps = self.preemptions = self.tokens = 0

    @property
    def usage(self) -> float:
        return self._used / self._capacity

    def get_num_free_blocks(self) -> int:
        return self._capacity - self._used

    def add_request(self, name: str, prompt: list[int], parameters: Any) -> str:
        self.requests[name] = _Request(self, name, len(prompt), self._length_of(parameters.seed), parameters.max_tokens)
        self._waiting.append(self.requests[name])
        return name

    def abort_request(self, names: list[str]) -> None:
        for request in filter(None, (self.requests.pop(name, None) for name in names)):
            if request.started_at is None:
                self._waiting.remove(request)
            else:
                self._stop(request)

    def sleep(self, level: int) -> None:
        pass

    def step(self) -> list[Any]:
        if not self.requests:
            return []
        prefilled = 0 if self._preempt() else self._start()
        decoded = len(self._running)
        self._spend(self._costs.of_step(decoded + prefilled, self._used))
        self.steps += 1
        self.tokens += decoded
        self._used += decoded
        self._allocated += decoded + prefilled
        return [self._finish(request) for request in self._ending.pop(self.steps, ())]

    def _preempt(self) -> bool:
        before = self.preemptions
        while self._used + len(self._running) > self._capacity:
            request = next(reversed(self._running.values()))
            self._stop(request)
            request.num_preemptions, request.evicted_at = request.num_preemptions + 1, self._allocated
            self._waiting.appendleft(request)
            self.preemptions += 1
        return self.preemptions > before

    def _start(self) -> int:
        """Returns the number of tokens to prefill."""
        prefilled = 0
        while self._waiting and len(self._running) < self._max_sequences:
            request = self._waiting[0]
            tokens = request.num_tokens
            if self._used + len(self._running) + tokens >= self._capacity:
                break
            prefilled += tokens if request.evicted_at is None else min(tokens, self._allocated - request.evicted_at)
            self._running[request.name] = self._waiting.popleft()
            self._ending[self.steps + request.length - request.generated].append(request)
            request.started_at = self.steps
            self._used += tokens
        return prefilled

    def _stop(self, request: _Request) -> None:
        self._used -= request.num_tokens
        request.generated, request.started_at = request.num_output_tokens, None
        if request.generated < request.length:
            self._ending[self.steps + request.length - request.generated].remove(request)
        del self._running[request.name]

    def _finish(self, request: _Request) -> Any:
        self.abort_request([request.name])
        log_probs = SimpleNamespace(logprobs=[0.0])
        completion = SimpleNamespace(
            token_ids=[request.length], logprobs=log_probs, finish_reason="stop", routed_experts=None
        )
        return SimpleNamespace(request_id=request.name, finished=True, outputs=[completion])
