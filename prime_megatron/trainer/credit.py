"""Runs a step's sources of credit: hands them the batch, seeds them, and checks what they return."""

import random
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.config.sources import SOURCES, NamedSource, create_sources
from prime_megatron.credit.batch import BatchReader, CreditBatch
from prime_megatron.credit.policy import LivePolicy
from prime_megatron.credit.preview import GroupPreview
from prime_megatron.credit.source import CreditSource, RewardSource
from prime_megatron.data.batch import Batch, ProcessRewards
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.transcript import Transcript
from prime_megatron.distributed.world import host_group
from prime_megatron.errors import RunError, StopRequested, UserError
from prime_megatron.rollout.generation import Generation
from prime_megatron.rollout.kept import OnKept
from prime_megatron.trainer.completions import Completer
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.roles import Worker
from prime_megatron.workers.checking import checked_tensor
from prime_megatron.workers.language import Metrics
from prime_megatron.workers.policy import PolicyOutputs, PolicyWorker


@dataclass(frozen=True)
class Credit:
    """What the sources made of a step's responses."""

    process: ProcessRewards
    """From the recipe's own source, for the recipe's formula."""
    by_source: dict[str, Tensor]
    """The advantages, [tokens], of each source in the `credit` section, before its weight."""
    weights: dict[str, float]

    def added_to(self, advantages: Tensor) -> Tensor:
        """Return the recipe's advantages plus those of each source, times its weight."""
        for name, own in self.by_source.items():
            advantages = advantages + self.weights[name] * own
        return advantages


class Sources:
    """A run's sources of credit, connected to their models. A step calls `begin_step`, `learn` and `assign`."""

    def __init__(
        self,
        context: Context,
        inputs: Inputs,
        policy: PolicyWorker,
        workers: Mapping[str, Worker],
        generation: Generation,
    ) -> None:
        learners = [worker.learner for worker in workers.values() if worker.learner]
        self._completer = Completer(generation, policy.model.tensors, learners)
        self._context, self._inputs, self._policy = context, inputs, policy
        self.all = create_sources(context.config)
        for each in self.all:
            for attribute, model in each.source.models.items():
                model.connect(workers[each.role_of(attribute)])  # type: ignore[arg-type]
            each.source.policy = LivePolicy(partial(self._completer.complete, each.name))
            each.source.policy.connect(policy)  # type: ignore[arg-type]
        self._batches: dict[str | None, CreditBatch] = {}
        self._step = 0
        self._previewing = [each for each in self.all if type(each.source).preview is not CreditSource.preview]

    @property
    def needs_accuracy(self) -> bool:
        """Whether a built-in source learns from `acc`. Any other asks for it when it reads `batch.acc`."""
        return any(isinstance(each.source, RewardSource) and each.source.needs_accuracy for each in self.all)

    @property
    def trains_on_turn_rewards(self) -> bool:
        """Whether a source with a weight has read the environment's turn rewards in this step."""
        return any(each.weight and self._batches[each.name].has_read_turn_rewards for each in self.all)

    @property
    def is_warming_up(self) -> bool:
        return any(each.source.is_warming_up for each in self.all)

    @property
    def on_kept(self) -> OnKept | None:
        """The function that shows the sources a group during generation. None if no source has a `preview`."""
        return self._preview if self._previewing else None

    def begin_step(self, step: int, batch: Batch, before_update: PolicyOutputs) -> None:
        """Give each source a view of the batch of its own, so that none sees what another does to a tensor."""
        longest = max(len(batch.transcript(row).token_ids) for row in range(len(batch.lengths))) if self.all else 0
        reader = BatchReader(
            self._inputs.tokenizer,
            partial(
                self._inputs.train.with_question, max_tokens=self._policy.model.architecture.context_length - longest
            ),
            before_update.log_probs,
            before_update.entropy,
            self._context.config.data.max_response_length,
            self._context.heartbeat.beat,
        )
        self._completer.begin_step(step)
        self._step, self._batches = step, {each.name: CreditBatch(batch, reader) for each in self.all}
        for each in self.all:
            each.source.logged.clear()

    def learn(self, *, first: bool) -> None:
        """Update the sources that learn before they score, or else the others."""
        self.teach([each for each in self.all if bool(each.source.learns_first) == first])

    def teach(self, sources: list[NamedSource]) -> None:
        """Let these sources learn from the step's batch."""
        for each in sources:
            with self._calling(each, "learn"):
                each.source.learn(self._batches[each.name])

    def assign(self) -> Credit:
        """Score the step's responses with every source. No model changes."""
        process, by_source = ProcessRewards(), {}
        for each in self.all:
            if each.name is None:
                assert isinstance(each.source, RewardSource)
                process = each.source.rewards(self._batches[None])
            else:
                by_source[each.name] = self._advantages(each)
        return Credit(process, by_source, {each.name: each.weight for each in self.all if each.name})

    def end_step(self) -> Metrics:
        """Return what the sources have logged: the recipe's own under `rm/`, and the others under `credit/NAME/`."""
        self._batches = {}
        return self._completer.metrics() | {
            f"credit/{each.name}/{name}" if each.name else f"rm/{name}": value
            for each in self.all
            for name, value in each.source.logged.items()
        }

    def _preview(self, prompt: Prompt, transcripts: list[Transcript]) -> None:
        for each in self._previewing:
            group = GroupPreview.of(prompt, transcripts, self._inputs.tokenizer)
            with self._naming_errors(each, "preview"):
                each.source.preview(group)

    def _advantages(self, each: NamedSource) -> Tensor:
        batch = self._batches[each.name]
        with self._calling(each, "advantages"):
            result = each.source.advantages(batch)
        if isinstance(result, Tensor):
            result = result.detach().cpu().float()
        mask = batch.ragged.mask
        advantages = checked_tensor(self._label(each, "advantages"), result, mask)[mask]
        if dist.get_world_size() > 1:  # a source that asks a server may get another answer on each rank
            dist.broadcast(advantages, 0, host_group())
        each.source.log(advantage_mean=advantages.mean(), advantage_std=advantages.std(correction=0))
        return advantages

    def _label(self, each: NamedSource, method: str) -> str:
        return f"credit.{each.name} ({type(each.source).__name__}.{method})"

    @contextmanager
    def _calling(self, each: NamedSource, method: str) -> Iterator[None]:
        """Seed a user's source alike on every rank, and name it in any error that it raises."""
        if type(each.source) in SOURCES.values():
            yield
            return
        self._context.heartbeat.beat(f"credit.{each.name}")
        seed = f"{self._context.config.run.seed}/{self._step}/{each.name}/{method}"
        with self._naming_errors(each, method), _seeded(seed):
            yield

    @contextmanager
    def _naming_errors(self, each: NamedSource, method: str) -> Iterator[None]:
        try:
            yield
        except (RunError, StopRequested, MemoryError, torch.OutOfMemoryError):
            raise
        except UserError as error:
            raise UserError(f"{self._label(each, method)}: {error}") from error
        except Exception as error:  # the user's code can raise anything
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            place = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
            raise UserError(f"{self._label(each, method)} failed:\n{place.rstrip()}") from error


@contextmanager
def _seeded(seed: str) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch on the host, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        torch.default_generator.manual_seed(random.getrandbits(63))
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
