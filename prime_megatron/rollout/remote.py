"""Generation under `rollout.ranks`, as the training ranks see it. `server.py` is the rollout ranks' side."""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist

from prime_megatron.data.stream import PromptStream
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.failure import OtherRankFailed
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import broadcast, gather
from prime_megatron.errors import StopRequested
from prime_megatron.models.tensors import TensorSpec, buckets
from prime_megatron.rollout.generation import Generation, Phases, Purpose, Weights
from prime_megatron.rollout.groups import Group
from prime_megatron.rollout.kept import KeptGroups, OnKept
from prime_megatron.rollout.messages import ANSWERED, AWAITED, STOPS, TICKS, RolloutTask, share_received_state
from prime_megatron.rollout.prefixes import Completions, Prefix
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.state import RolloutState

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class TrainerHooks:
    """What `RemoteGeneration` needs of the training process while it waits for the rollout ranks."""

    phases: Phases
    heartbeat: Heartbeat
    stop_requested: Callable[[], bool]
    warn: Callable[[str], None]


class RemoteGeneration(Generation):
    """Engines on ranks of their own. Under staleness they work on the next step while this one trains."""

    def __init__(
        self,
        sections: RolloutSections,
        train: PromptStream,
        validation: PromptStream | None,
        channel: RolloutChannel,
        specs: list[TensorSpec],
        hooks: TrainerHooks,
    ) -> None:
        super().__init__(sections, train, validation)
        self._channel, self._specs, self._hooks, self._leads = channel, specs, hooks, dist.get_rank() == 0
        self._works_ahead = sections.rollout.max_staleness > 0
        self._requests, self._is_ahead, self._has_warned = 0, False, False

    def sync_weights(self, weights: Weights, purpose: Purpose = "rollout") -> None:
        self.end_step()  # for completions, the work ahead has to end early
        with self._hooks.phases.phase("sync", "policy"):
            self._channel.send(RolloutTask("sync").to_bytes())
            tensors = weights()
            for bucket in buckets(self._specs):
                parts = [next(tensors)[1].flatten() for _ in bucket]
                if self._leads:
                    self._channel.pass_weights(torch.cat(parts))

    def end_step(self) -> None:
        if not self._is_ahead:
            return
        self._is_ahead = False
        try:
            self._state = self._wait_for_answer("rollout", self._train)
        except StopRequested:  # the step is done, and the loop hears of the request after it
            return

    def stop_requested(self) -> bool:
        """Whether this rank knows of a reason to stop: its own, a signal to the rollout ranks, or the loss of one."""
        if self._has_lost_a_rank() or self._hooks.stop_requested():
            return True
        return self._leads and self._channel.store.add(STOPS, 0) > 0

    def _sample_step(self, state: RolloutState, step: int, on_kept: OnKept | None) -> RolloutState:
        self._request(RolloutTask("rollout", step, sends_kept=on_kept is not None), state)
        return self._wait_for_answer("rollout", self._train, on_kept)

    @cached_property
    def _kept(self) -> KeptGroups:
        return KeptGroups(self._channel.store)

    def _sample_completions(self, prefixes: Sequence[Prefix], n: int, seed: str, may_stop: bool) -> Completions:
        self._requests += 1
        self._channel.send(RolloutTask("complete").to_bytes())
        self._channel.send(pickle.dumps((prefixes, n, seed, may_stop)) if self._leads else b"")
        if answer := broadcast(self._receive_answer("rollout")):
            return pickle.loads(answer)
        if not may_stop and (loss := gather(self._channel.loss())[0]):  # the step can neither go on nor be taken back
            raise OtherRankFailed(loss.failure)
        raise self._stop()

    def _sample_validation(self, stream: PromptStream) -> list[Group]:
        self._request(RolloutTask("eval"), RolloutState(0))
        return self._wait_for_answer("eval", stream).groups

    def _before_training(self, step: int) -> None:
        if self._works_ahead:
            self._request(RolloutTask("rollout", step, lag=1), self._state)
            self._is_ahead = True

    def _request(self, task: RolloutTask, state: RolloutState) -> None:
        self._requests += 1
        self._channel.send(task.to_bytes())
        self._channel.send(state.to_bytes() if self._leads else b"")

    def _wait_for_answer(self, purpose: Purpose, stream: PromptStream, on_kept: OnKept | None = None) -> RolloutState:
        """Wait for the last request's groups. Raises `StopRequested` if the rollout ranks stop, or one is lost."""
        if answer := share_received_state(self._receive_answer(purpose, on_kept), stream):
            return answer
        raise self._stop()

    def _stop(self) -> StopRequested:
        """Return the exception for a request that got no answer. It names the loss of a rank, if that is the cause."""
        loss = self._channel.loss()
        return StopRequested(loss.failure.message if self._has_lost_a_rank() and loss else "")

    def _receive_answer(self, purpose: Purpose, on_kept: OnKept | None = None) -> bytes:
        """Wait for the answer to the last request, which rank 0 alone gets. It is empty after a stop or a loss."""
        store, ticks_seen = self._channel.store, None
        with self._hooks.phases.phase(purpose):
            if self._leads:
                store.add(AWAITED, 1)
            while True:
                counts = [store.add(key, 0) for key in (ANSWERED, TICKS)] if self._leads else [0, 0]
                found = gather((counts, self._has_lost_a_rank(), self.stop_requested()))
                (answered, ticks), is_lost, _ = found[0]
                if on_kept and self._leads:
                    self._kept.deliver(self._train, on_kept)
                if answered == self._requests or is_lost:
                    break
                if self._leads and any(stop for *_, stop in found):
                    store.add(STOPS, 1)
                if ticks != ticks_seen:  # the rollout ranks' progress counts as this side's
                    self._hooks.heartbeat.beat()
                ticks_seen = ticks
                time.sleep(POLL_SECONDS)
            return self._channel.receive()

    def _has_lost_a_rank(self) -> bool:
        """Whether a rollout rank is lost, which only rank 0 knows. It warns once, and tells the others to stop."""
        loss = self._channel.loss()
        if loss and not self._has_warned:
            self._has_warned = True
            self._hooks.warn(f"A rollout rank is lost ({loss.place}). The run saves its last whole step, and ends.")
            self._channel.store.add(STOPS, 1)
        return loss is not None


def dismiss(channel: RolloutChannel) -> None:
    """Let the rollout ranks end, or fail if one of them was lost. The training ranks call this once they have saved."""
    channel.send(b"")
    channel.wait_for_goodbyes()
    if loss := gather(channel.loss())[0]:
        raise OtherRankFailed(loss.failure)
