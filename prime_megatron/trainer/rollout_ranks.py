"""`rollout.ranks`: ranks that only generate. Both ends of their exchange with the training ranks are here.

A request is a task, the carried groups and the weights; the reply is the groups. The rollout ranks keep nothing in
between, so a checkpoint needs nothing from them, and the training ranks can still save when one of them is lost.
"""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.config import Config
from prime_megatron.data.stream import PromptStream
from prime_megatron.distributed.failure import Failure, OtherRankFailed, survivable
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.roles import Link
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import broadcast, choose_dtype, gather, join_world, require_agreement
from prime_megatron.errors import StopRequested
from prime_megatron.models.files import WeightReader
from prime_megatron.models.tensors import TensorSpec, buckets
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.groups import Group, graded_groups
from prime_megatron.settings.residency import Phase
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.generation import Weights, start_sampler
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.inputs.rl import Inputs, open_grader
from prime_megatron.trainer.sampling import sample_step, sample_validation

POLL_SECONDS = 0.02
# Counters in the link's store. The first two hold the number of a request.
REPLIED, AWAITED, STOPS, TICKS = "replied", "awaited", "stops", "ticks"


class RolloutTask(NamedTuple):
    kind: Literal["rollout", "eval"]
    version: int = 0
    lag: int = 0


def split_roles(config: Config, identity: Identity) -> Link:
    device = join_world()
    config.rollout.training_ranks(dist.get_world_size())
    for key, fingerprint in identity.fingerprints.items():
        require_agreement(f"contents of {key}", fingerprint)
    require_agreement("dtype", str(choose_dtype(config.model.dtype, device)))
    return Link(config.rollout.ranks)


class RemoteGeneration:
    """Implements `Generation` on the training ranks."""

    def __init__(self, context: Context, inputs: Inputs, link: Link, weights: Weights) -> None:
        self._context, self._inputs, self._link, self._weights = context, inputs, link, weights
        self._specs, self._leads = WeightReader(inputs.folders["model.path"]).specs, dist.get_rank() == 0
        self._works_ahead, self._requests = context.config.rollout.max_staleness > 0, 0
        self._has_warned = False
        # A signal may reach the rollout ranks alone.
        own = context.stop_requested
        context.stop_requested = lambda: self._is_lost() or own() or (self._leads and link.store.add(STOPS, 0) > 0)

    def fill(self, carry: Carry, step: int) -> Carry:
        self._request(RolloutTask("rollout", step), carry)
        return self._reply("rollout", self._inputs.train)

    def start_ahead(self, carry: Carry, step: int) -> None:
        if self._works_ahead:
            self._request(RolloutTask("rollout", step, lag=1), carry)

    def collect(self, carry: Carry) -> Carry:
        try:
            return self._reply("rollout", self._inputs.train) if self._works_ahead else carry
        except StopRequested:  # the step is done, and the loop hears of the request after it
            return carry

    def validate(self) -> list[Group]:
        assert self._inputs.validation
        self._request(RolloutTask("eval"), Carry(0))
        return graded_groups(self._reply("eval", self._inputs.validation).draws)

    def _request(self, task: RolloutTask, carry: Carry) -> None:
        link, self._requests = self._link, self._requests + 1
        with self._context.offloader.phase("sync", "policy"):
            link.send(json.dumps(task).encode())
            link.send(carry.to_bytes() if self._leads else b"")
            tensors = self._weights()
            for bucket in buckets(self._specs):
                parts = [next(tensors)[1].flatten() for _ in bucket]
                if self._leads:
                    link.pass_weights(torch.cat(parts))

    def _reply(self, phase: Phase, stream: PromptStream) -> Carry:
        """The rollout ranks' ticks count as this side's progress. Raises `StopRequested` if they stop or are lost."""
        context, store, seen = self._context, self._link.store, None
        with context.offloader.phase(phase):
            if self._leads:
                store.add(AWAITED, 1)
            while True:
                counts = [store.add(key, 0) for key in (REPLIED, TICKS)] if self._leads else [0, 0]
                found = gather((counts, self._is_lost(), context.stop_requested()))
                (replied, ticks), is_lost, _ = found[0]
                if replied == self._requests or is_lost:
                    break
                if self._leads and any(stop for *_, stop in found):
                    store.add(STOPS, 1)
                if ticks != seen:
                    context.heartbeat.beat()
                seen = ticks
                time.sleep(POLL_SECONDS)
            if reply := _on_every_rank(self._link.receive(), stream):
                return reply
        loss = self._link.loss()
        raise StopRequested(loss.failure.message if self._is_lost() and loss else "")

    def _is_lost(self) -> bool:
        """Only the first rank knows. The first time, it says so and tells the other rollout ranks to stop."""
        loss = self._link.loss()
        if loss and not self._has_warned:
            self._has_warned, log = True, self._context.log
            log.warn(log.step, f"A rollout rank is lost ({loss.place}). The run saves its last whole step, and ends.")
            self._link.store.add(STOPS, 1)
        return loss is not None


def dismiss(link: Link) -> None:
    """On the training ranks, once they have saved: let the rollout ranks end, or fail if one of them was lost."""
    link.send(b"")
    link.wait_for_goodbyes()
    if loss := gather(link.loss())[0]:
        raise OtherRankFailed(loss.failure)


def _on_every_rank(received: bytes, stream: PromptStream) -> Carry | None:
    """The groups that this side's first rank has received. Their experts stay there."""
    if dist.get_rank() == 0:
        carry = Carry.from_bytes(received, stream) if received else None
        if dist.get_world_size() > 1:
            broadcast(carry.to_bytes(with_experts=False) if carry else b"")
        return carry
    data = broadcast(b"")
    return Carry.from_bytes(data, stream) if data else None


@contextmanager
def _training_ranks_save_first(link: Link, heartbeat: Heartbeat) -> Iterator[None]:
    """If this rollout rank fails or dies inside, the job ends only when they have saved."""
    assert link.lifeline
    try:
        with survivable():
            yield
    except Exception as error:
        failure = Failure.explain(error, str(link.training_ranks + dist.get_rank()), heartbeat.phase)
        heartbeat.pause()
        link.lifeline.hand_over(failure)
        raise


def serve(inputs: Inputs, link: Link, supervision: Supervision) -> None:
    """On the rollout ranks, until they are dismissed."""
    config, folder, device, store = inputs.config, inputs.folders["model.path"], join_world(), link.store
    reader, dtype, heartbeat = WeightReader(folder), choose_dtype(config.model.dtype, device), supervision.heartbeat
    leads, task, number = dist.get_rank() == 0, RolloutTask("eval"), 0

    def stop_requested() -> bool:
        store.add(TICKS, leads)
        asked = store.add(STOPS, supervision.stop.signalled) > 0
        # Work ahead belongs to the checkpoint, which a repeatable run can only continue exactly if it is whole.
        return asked and not (task.lag and engine.reproducible)

    def trainer_is_busy() -> bool:
        return not engine.reproducible and store.add(AWAITED, 0) < number

    def weights(specs: list[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
        for bucket in buckets(specs):
            sizes = [spec.size for spec in bucket]
            link.pass_weights(flat := torch.empty(sum(sizes), dtype=dtype, device=device))
            heartbeat.beat()
            yield from (
                (spec.name, part.view(spec.shape)) for spec, part in zip(bucket, flat.split(sizes), strict=True)
            )

    def work(carry: Carry) -> Carry:
        if task.kind == "eval":
            assert inputs.validation
            return Carry(0, sample_validation(sampler, config, inputs.validation, bool(config.tracking.dump_rollouts)))
        return sample_step(sampler, config, inputs.train, carry, task.version, task.lag, trainer_is_busy)

    with open_grader(config, inputs.has_code) as grader, ExitStack() as stopping:
        heartbeat.beat()
        sampler = start_sampler(inputs, config, grader, heartbeat, stop_requested)
        engine = sampler.engine
        heartbeat.pause()  # the training ranks watch their own progress
        with ExitStack() as serving:
            while request := broadcast(link.receive()):
                task, number = RolloutTask(*json.loads(request)), number + 1
                if number == 1:  # from here on the run may have something to save
                    stopping.enter_context(supervision.stop.gracefully())
                    serving.enter_context(_training_ranks_save_first(link, heartbeat))
                carry = _on_every_rank(link.receive(), inputs.train)
                assert carry
                heartbeat.beat("sync")
                engine.wake(weights(reader.specs))  # it never sleeps again: nothing else needs the memory
                heartbeat.beat(task.kind)
                try:
                    done = work(carry)
                except StopRequested:
                    done = None
                heartbeat.pause()
                store.add(REPLIED, leads)
                link.send(done.to_bytes() if done and leads else b"")
        assert link.lifeline
        link.lifeline.say_goodbye()
        engine.close()
