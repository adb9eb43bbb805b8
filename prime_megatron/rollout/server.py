"""What a rollout rank does under `rollout.ranks`. `remote.py` is the training ranks' side."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.failure import Failure, survivable
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import broadcast, choose_dtype, join_world
from prime_megatron.errors import StopRequested
from prime_megatron.models.files import WeightReader
from prime_megatron.models.tensors import TensorSpec, buckets
from prime_megatron.rewards.grading import Grader
from prime_megatron.rollout.kept import KeptGroups
from prime_megatron.rollout.messages import ANSWERED, AWAITED, STOPS, TICKS, RolloutTask, share_received_state
from prime_megatron.rollout.sampler import Sampler
from prime_megatron.rollout.sampling import (
    closing_environment,
    sample_completions,
    sample_step,
    sample_validation,
    start_sampler,
)
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.state import RolloutState


class RolloutServer:
    """A rollout rank's loop over the training ranks' tasks. Its engine stays awake, as nothing else needs the GPU."""

    def __init__(
        self,
        sections: RolloutSections,
        train: PromptStream,
        validation: PromptStream | None,
        channel: RolloutChannel,
        supervision: Supervision,
    ) -> None:
        self._sections, self._train, self._validation, self._channel = sections, train, validation, channel
        self._heartbeat, self._stop, self._leads = supervision.heartbeat, supervision.stop, dist.get_rank() == 0
        self._requests, self._must_finish = 0, False

    def serve(self, folder: Path, tokenizer: Tokenizer, grader: Grader) -> None:
        """Start an engine for the model in `folder`, and do tasks until the training ranks dismiss this one."""
        channel, reader = self._channel, WeightReader(folder)
        assert channel.lifeline
        self._heartbeat.beat()
        sampler = start_sampler(
            self._sections, folder, reader.architecture, tokenizer, grader, self._heartbeat, self._stop_requested
        )
        self._heartbeat.pause()  # the training ranks watch their own progress
        with ExitStack() as until_exit, closing_environment(sampler.engine):
            if task := broadcast(channel.receive()):  # from here on the run may have something to save
                until_exit.enter_context(self._stop.gracefully())
                with self._training_ranks_save_first():
                    while task:
                        self._do(RolloutTask.from_bytes(task), sampler, reader.specs)
                        self._heartbeat.pause()
                        task = broadcast(channel.receive())
            channel.lifeline.say_goodbye()
            sampler.engine.close()

    def _do(self, task: RolloutTask, sampler: Sampler, specs: list[TensorSpec]) -> None:
        if task.kind == "sync":
            self._heartbeat.beat("sync")
            sampler.engine.wake(self._receive_weights(specs))
            return
        received = self._channel.receive()
        self._requests += 1
        # Work ahead belongs to the checkpoint, which a repeatable run can only continue exactly if that is whole.
        self._must_finish = task.lag > 0 and sampler.engine.reproducible
        self._heartbeat.beat("eval" if task.kind == "eval" else "rollout")
        try:
            if task.kind == "complete":
                answer = pickle.dumps(sample_completions(sampler, self._sections, *pickle.loads(broadcast(received))))
            else:
                state = self._sample(task, received, sampler)
                answer = state.to_bytes() if self._leads else b""
        except StopRequested:
            answer = b""
        self._heartbeat.pause()
        self._channel.store.add(ANSWERED, self._leads)
        self._channel.send(answer)

    def _sample(self, task: RolloutTask, received: bytes, sampler: Sampler) -> RolloutState:
        sections, state = self._sections, share_received_state(received, self._train)
        assert state
        if task.kind == "eval":
            assert self._validation
            return RolloutState(0, sample_validation(sampler, sections, self._validation, sections.dumps_rollouts))
        has_time = None if sampler.engine.reproducible else self._trainer_is_busy
        sample = partial(sample_step, sampler, sections, self._train, state, task.version, task.lag, has_time)
        return sample(on_kept=self._kept.send) if task.sends_kept else sample()

    @cached_property
    def _kept(self) -> KeptGroups:
        return KeptGroups(self._channel.store)

    def _receive_weights(self, specs: list[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
        device = join_world()
        dtype = choose_dtype(self._sections.dtype, device)
        for bucket in buckets(specs):
            sizes = [spec.size for spec in bucket]
            flat = torch.empty(sum(sizes), dtype=dtype, device=device)
            self._channel.pass_weights(flat)
            self._heartbeat.beat()
            for spec, part in zip(bucket, flat.split(sizes), strict=True):
                yield spec.name, part.view(spec.shape)

    def _stop_requested(self) -> bool:
        """Whether either side has been asked to stop. The sampler asks once a tick, so this also counts the ticks."""
        self._channel.store.add(TICKS, self._leads)
        asked = self._channel.store.add(STOPS, self._stop.signalled) > 0
        return asked and not self._must_finish

    def _trainer_is_busy(self) -> bool:
        return self._channel.store.add(AWAITED, 0) < self._requests

    @contextmanager
    def _training_ranks_save_first(self) -> Iterator[None]:
        """If this rank fails or dies inside, end the job only when the training ranks have saved."""
        assert self._channel.lifeline
        try:
            with survivable():
                yield
        except Exception as error:
            rank = self._channel.training_ranks + dist.get_rank()
            failure = Failure.explain(error, str(rank), self._heartbeat.phase)
            self._heartbeat.pause()
            self._channel.lifeline.hand_over(failure)
            raise
