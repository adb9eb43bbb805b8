"""`rollout.ranks`: ranks that only generate. Both ends of their exchange with the training ranks are here.

A request is a task, the carried groups and the weights; the reply is the groups. The rollout ranks keep nothing in
between, so a checkpoint needs nothing from them.
"""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.config import Config
from prime_megatron.config.residency import Phase
from prime_megatron.distributed.roles import Link
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import choose_dtype, gather, join_world, require_agreement
from prime_megatron.errors import StopRequested
from prime_megatron.models.files import WeightReader
from prime_megatron.models.tensors import TensorSpec, buckets
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.groups import Group, graded_groups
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
        # A signal may reach the rollout ranks alone.
        own = context.stop_requested
        context.stop_requested = lambda: own() or (self._leads and link.store.add(STOPS, 0) > 0)

    def fill(self, carry: Carry, step: int) -> Carry:
        self._request(RolloutTask("rollout", step), carry)
        return Carry.from_bytes(self._reply("rollout"), self._inputs.train)

    def start_ahead(self, carry: Carry, step: int) -> None:
        if self._works_ahead:
            self._request(RolloutTask("rollout", step, lag=1), carry)

    def collect(self, carry: Carry) -> Carry:
        try:
            return Carry.from_bytes(self._reply("rollout"), self._inputs.train) if self._works_ahead else carry
        except StopRequested:  # the step is done, and the loop hears of the request after it
            return carry

    def validate(self) -> list[Group]:
        assert self._inputs.validation
        self._request(RolloutTask("eval"), Carry(0))
        return graded_groups(Carry.from_bytes(self._reply("eval"), self._inputs.validation).draws)

    def _request(self, task: RolloutTask, carry: Carry) -> None:
        link, self._requests = self._link, self._requests + 1
        with self._context.offloader.phase("sync", "policy"):
            link.from_training(json.dumps(task).encode())
            link.from_training(carry.to_bytes() if self._leads else b"")
            tensors = self._weights()
            for bucket in buckets(self._specs):
                parts = [next(tensors)[1].flatten() for _ in bucket]
                if self._leads:
                    link.pass_weights(torch.cat(parts))

    def _reply(self, phase: Phase) -> bytes:
        """The rollout ranks' ticks count as this side's progress."""
        context, store, seen = self._context, self._link.store, None
        with context.offloader.phase(phase):
            if self._leads:
                store.add(AWAITED, 1)
            while True:
                counts = [store.add(key, 0) for key in (REPLIED, TICKS)] if self._leads else [0, 0]
                found = gather((counts, context.stop_requested()))
                replied, ticks = found[0][0]
                if replied == self._requests:
                    break
                if self._leads and any(stop for _, stop in found):
                    store.add(STOPS, 1)
                if ticks != seen:
                    context.heartbeat.beat()
                seen = ticks
                time.sleep(POLL_SECONDS)
            if reply := self._link.from_rollout():
                return reply
        raise StopRequested


def dismiss(link: Link) -> None:
    """On the training ranks: let the rollout ranks end."""
    link.from_training(b"")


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

    def work(carried: bytes) -> Carry:
        if task.kind == "eval":
            assert inputs.validation
            return Carry(0, sample_validation(sampler, config, inputs.validation, bool(config.tracking.dump_rollouts)))
        carry = Carry.from_bytes(carried, inputs.train)
        return sample_step(sampler, config, inputs.train, carry, task.version, task.lag, trainer_is_busy)

    with open_grader(config, inputs.has_code) as grader, ExitStack() as serving:
        heartbeat.beat()
        sampler = start_sampler(inputs, config, grader, heartbeat, stop_requested)
        engine = sampler.engine
        heartbeat.pause()  # the training ranks watch their own progress
        while request := link.from_training():
            task, carried, number = RolloutTask(*json.loads(request)), link.from_training(), number + 1
            if number == 1:  # from here on the run may have something to save
                serving.enter_context(supervision.stop.gracefully())
            heartbeat.beat("sync")
            engine.wake(weights(reader.specs))
            heartbeat.beat(task.kind)
            try:
                done = work(carried)
            except StopRequested:
                done = None
            engine.sleep()
            heartbeat.pause()
            store.add(REPLIED, leads)
            link.from_rollout(done.to_bytes() if done and leads else b"")
        engine.close()
