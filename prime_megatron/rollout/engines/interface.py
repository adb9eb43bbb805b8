"""What the sampler asks of a rollout engine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tool_calls import code_block
from prime_megatron.data.transcript import Transcript
from prime_megatron.rewards.task import Grade, Status


@dataclass(frozen=True)
class StopStrings:
    """The strings that end a turn. Both engines check them after every token, so they stop at the same one."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    code_blocks: bool = False
    """Whether a turn also ends where a fenced Python block closes."""
    in_thinking: bool = False
    """Whether the turn starts inside thinking, where a block is only a draft."""

    def reached(self, token_ids: Sequence[int], turn_start: int = 0) -> bool:
        may_close = self.code_blocks and "`" in self.decode(token_ids[-1:])
        if may_close and code_block(self.decode(token_ids[turn_start:]), self.in_thinking) is not None:
            return True
        # A token adds at least a byte. The spare ones are for a tokenizer that drops the space at a text's start.
        longest = max((len(each.encode()) + 2 for each in self.strings), default=0)
        tail = self.decode(token_ids[max(len(token_ids) - longest, turn_start) :]) if longest else ""
        return any(each in tail for each in self.strings)


@dataclass(frozen=True)
class Sampling:
    """How a response's tokens are drawn, and when it ends."""

    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    """A temperature of 0 decodes greedily, and reports log-probs at temperature 1."""
    top_p: float = 1.0
    top_k: int | None = None
    stop_strings: StopStrings | None = None


class Turns(NamedTuple):
    """Where a response stands with its environment."""

    replies: Sequence[Sequence[int]] = ()
    """Where each of the environment's messages starts and ends among the tokens. Their log-probs are 0."""
    awaits_reply: bool = False
    failure: tuple[Status, str] | None = None
    rewards: Sequence[tuple[int, float]] = ()
    """The number, counted from 0, and the reward of each turn to which the environment gave one."""
    turns_to_grade: int | None = None
    """While a response that has ended awaits the environment's grade: how many of its turns are complete."""
    grade: Grade | None = None
    """The environment's own grade of the finished response, if it gives one."""
    environment_seed: int | None = None
    """The seed of the instance that gave the replies. A completion keeps it, though it samples with another."""


@dataclass(frozen=True)
class Response:
    """One sample of the policy for a prompt, finished or not."""

    token_ids: list[int]
    """The tokens. Unless it is truncated, a finished response ends with a stop token or a stop string's last token."""
    log_probs: list[float]
    """The log-probs at the sampling temperature. They match the trainer's only without top-p and top-k."""
    truncated: bool
    finished: bool = True
    experts: bytes = b""
    """For router replay: [tokens, layers, experts per token], as chosen in the pass that gave each token. A byte is an
    expert's number plus 1, or 0 where the engine has not told."""
    turns: Turns = Turns()  # noqa: RUF009 - immutable

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.token_ids, self.turns.replies, self.turns.environment_seed)


@dataclass(frozen=True)
class Request:
    """One group: a prompt, and a seed in [0, 2**63) for each of its responses."""

    id: int
    prompt_ids: list[int]
    seeds: list[int]
    sampling: Sampling
    begun: Sequence[Response] = ()
    """The responses to go on from, as `pause` returned them. At least one is unfinished."""
    may_pause: bool = False
    prompt: Prompt | None = None
    """The prompt's row, which only an environment reads."""
    prefix_length: int = 0
    """How many first tokens all `begun` responses have in common. An engine keeps these in its cache only once."""
    keeps_cache: bool = False
    """Whether the one response may go on later, under the same id and with tokens added, as it does after a reply.
    An engine may keep what it has computed until `abort`, `pause`, `sleep` or `wake`, and then run only those."""

    @property
    def beginnings(self) -> Sequence[Response]:
        return self.begun or [Response([], [], truncated=False, finished=False)] * len(self.seeds)


class CacheUse(NamedTuple):
    """How full the KV caches were while engines generated."""

    steps: int = 0
    """The number of decoding steps, or 0 for an engine whose cache has no fixed size."""
    usage_sum: float = 0.0
    """The share of the cache in use, summed over those steps."""
    peak_usage: float = 0.0
    preemptions: int = 0

    def joined(self, other: "CacheUse") -> "CacheUse":
        return CacheUse(
            self.steps + other.steps,
            self.usage_sum + other.usage_sum,
            max(self.peak_usage, other.peak_usage),
            self.preemptions + other.preemptions,
        )


class Engine(Protocol):
    """One rank's part in one of several independent copies (replicas) of the policy.

    The ranks of a replica make the same calls in the same order, and get the same results.
    """

    replica: int
    replicas: int
    leads: bool
    """True on one rank of each replica, which grades its responses."""
    reproducible: bool
    """Whether the same calls give bit-identical results, so that it is worth keeping the calls the same."""

    def wake(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Take a full set of new weights, under their Hugging Face names, and memory if the engine is asleep.

        The iterator runs collectives, so every rank drains it. A tensor may be a view of the trainer's memory.
        With tied embeddings there is no `lm_head.weight`.
        """

    def room(self) -> int:
        """Return how many more responses the engine wants now. It may be given more, which then wait."""

    def submit(self, request: Request) -> None:
        """Queue a group. Groups start in the order of submission."""

    def advance(self) -> dict[int, list[Response]]:
        """Generate for a bounded number of decoding steps, and return the groups that finished, by id."""

    def pause(self) -> dict[int, list[Response]]:
        """Hand back the unfinished groups as they are, and forget them. Their requests have to allow it."""

    def abort(self, ids: Iterable[int]) -> None:
        """Drop unfinished groups, which are never returned, and what is kept of finished ones."""

    def take_cache_use(self) -> CacheUse:
        """Return how full the KV cache has been since the last call."""

    def sleep(self) -> None:
        """Give back the memory of the weights and the KV cache. Nothing is unfinished by then."""

    def close(self) -> None:
        """Release everything, so that the process can exit. This needs as much free memory as waking does."""
