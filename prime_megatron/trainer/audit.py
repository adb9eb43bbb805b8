"""`audit`: with the policy held still, compares the gradient of a config's steps with that of the accuracy."""

import json
import math
import time
from collections.abc import Iterator
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from prime_megatron import __version__
from prime_megatron.algorithms.common import whiten
from prime_megatron.backend.gradients import GradientSpace, Vector, add_to
from prime_megatron.backend.model import NextTokens
from prime_megatron.backend.packing import Pack
from prime_megatron.config import Config, dump_config
from prime_megatron.config.commands import evaluation_warnings
from prime_megatron.config.loading import CONFIG_HEADER
from prime_megatron.credit.roles import POLICY
from prime_megatron.credit.source import CreditSource, RewardSource
from prime_megatron.data.batch import Batch
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import first_ranks_first
from prime_megatron.errors import RunError, writing
from prime_megatron.kernels.transfer import to_device
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.generation import Generation
from prime_megatron.rollout.groups import Group, build_batch
from prime_megatron.rollout.remote import dismiss
from prime_megatron.runs.audit_summary import AuditSummary, difference_error
from prime_megatron.support.files import replacing
from prime_megatron.support.text import printable
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.rl import RlTrainer
from prime_megatron.trainer.rollout_setup import open_generation, serve_rollouts, split_ranks
from prime_megatron.workers.language import Metrics

DEFAULT_RESPONSES, LEAST_DEFAULT_STEPS = 4096, 10
REFERENCE_BATCHES = 64
"""The least number of batches in the reference, if it has the groups for them."""
NOISE_BATCHES = 16
"""Further batches like the reference's, whose spread tells how much its noise moves the result."""
PROGRESS_SECONDS = 10


def audit(config: Config, supervision: Supervision) -> None:
    """Measure on every rank, print the verdict, and write `audit/summary.json` in the run's folder."""
    folder = config.run.dir / "audit"
    inputs = first_ranks_first(lambda: Inputs.load(_for_a_still_policy(config)))
    channel = split_ranks(config, inputs.identity) if config.rollout.ranks else None
    if channel and channel.generates:
        serve_rollouts(inputs, channel, supervision)
        return
    context = Context(inputs.config, supervision.heartbeat)
    leads = context.runtime.mesh.rank == 0
    if leads:
        engine = choose_engine(config.rollout.engine, context.runtime.mesh.device)
        for warning in [*inputs.warnings, *evaluation_warnings(config, engine, inputs.has_code, "audit")]:
            print(printable(f"Warning: {warning}"), flush=True)
        with writing(folder):  # now, and not after the work
            folder.mkdir(parents=True, exist_ok=True)
    with open_generation(context, inputs, channel) as generation:
        summary = Auditor(context, inputs, generation).run()
    if leads:
        figures = {"model": config.model.path, "version": __version__, **summary.as_json()}
        files = {"config.yaml": CONFIG_HEADER + dump_config(config), "summary.json": json.dumps(figures, indent=2)}
        for name, text in files.items():
            with writing(folder), replacing(folder / name) as partial:
                partial.write_text(text, encoding="utf-8")
        lines = ["", *summary.table(), f"The figures are in {folder / 'summary.json'}.", "", summary.sentence()]
        print(printable("\n".join(lines)), flush=True)
    if channel:
        dismiss(channel)


def _for_a_still_policy(config: Config) -> Config:
    """No token can be stale. The reference needs the tokens of filtered groups, which are kept for dumps."""
    rollout = config.rollout.model_copy(update={"max_staleness": 0})
    tracking = config.tracking.model_copy(update={"dump_rollouts": "jsonl"})
    return config.model_copy(update={"rollout": rollout, "tracking": tracking})


class Auditor(RlTrainer):
    """Takes the config's own steps, but measures the policy's gradient where training would apply it."""

    def __init__(self, context: Context, inputs: Inputs, generation: Generation) -> None:
        super().__init__(context, inputs, generation)
        self._space = GradientSpace(self.policy.learner)
        self._reference, self._step_sum = self._space.borrow_moments()
        self._outcome_sum = self._space.zeros_on_host()
        self._reference_norm = 0.0
        self._warmup_steps = self.config.audit.warmup_steps if self._has_learning_source() else 0
        self._alignments: list[tuple[float, float]] = []
        """For each measured step: its own, and that of the outcome alone."""
        self._position = self._responses = 0
        self._shown = time.monotonic()

    def run(self) -> AuditSummary:
        config, settings, n = self.config, self.config.audit, self.config.rollout.n
        per_step = config.data.prompts_per_step
        steps = settings.steps or max(math.ceil(DEFAULT_RESPONSES / (per_step * n)), LEAST_DEFAULT_STEPS)
        groups = math.ceil(settings.reference_responses / n)
        batch_groups = max(min(groups // REFERENCE_BATCHES, per_step), 2)
        batches_in_half = math.ceil(groups / batch_groups / 2)
        reference_responses = 2 * batches_in_half * batch_groups * n
        warm_up = f", after {self._warmup_steps:,} step(s) in which its sources learn" if self._warmup_steps else ""
        self._say(
            f"Auditing {config.algorithm.title} on {config.model.path}, with the policy held still: {steps:,} steps"
            f"{warm_up}, against a reference of {reference_responses:,} other responses.",
            *self.inputs.notes,
        )

        batches = self._unfiltered_batches(batch_groups)
        agreement = self._sum_reference(batches, batches_in_half)
        warmup_steps = self._take_steps(steps)
        shares = [self._share_of(batch) / steps for batch in islice(batches, NOISE_BATCHES)]
        with self.context.offloader.phase("policy_update", POLICY):
            summed = [self._space.cosine(each, self._reference) for each in (self._step_sum, self._outcome_sum)]
        differences = [own - outcome for own, outcome in self._alignments]
        return AuditSummary(
            alignment=fmean(own for own, _ in self._alignments),
            outcome_alignment=fmean(outcome for _, outcome in self._alignments),
            alignment_error=difference_error(differences, shares, 2 * batches_in_half),
            summed_alignment=summed[0],
            outcome_summed_alignment=summed[1],
            reference_agreement=agreement,
            steps=steps,
            warmup_steps=warmup_steps,
            responses=self._responses,
            reference_responses=reference_responses,
        )

    def update_policy(self, batch: Batch, advantages: Tensor) -> Metrics:
        """Measure the step, unless it belongs to the warm-up. That lasts for as long as any source says so, too."""
        if self._step > self._warmup_steps and not self.sources.is_warming_up:
            outcome_alone = whiten(_leave_one_out(batch), None)
            with self.context.offloader.phase("policy_update", POLICY):
                own = self._measure(batch, advantages, self._step_sum)
                self._alignments.append((own, self._measure(batch, outcome_alone, self._outcome_sum)))
            self._responses += len(batch.lengths)
        return {}

    def _has_learning_source(self) -> bool:
        """A user's source may also learn without a model."""
        own = [each.source for each in self.sources.all if not isinstance(each.source, RewardSource)]
        return len(self.learners) > 1 or any(type(source).learn is not CreditSource.learn for source in own)

    def _sum_reference(self, batches: Iterator[Batch], batches_in_half: int) -> float:
        """Sum the gradient of the accuracy in two halves, and return the cosine between them."""
        halves = self._reference, self._step_sum  # the steps' sum is not needed yet
        for number, batch in enumerate(islice(batches, 2 * batches_in_half)):
            with self.context.offloader.phase("policy_update", POLICY):
                add_to(halves[number % 2], self._accuracy_gradient(batch))
            self._show_progress("Reference", number + 1, 2 * batches_in_half, "batches")
        with self.context.offloader.phase("policy_update", POLICY):
            agreement = self._space.cosine(*halves)
            add_to(self._reference, self._step_sum)
            for part in self._step_sum:
                part.zero_()
            self._reference_norm = self._space.norm(self._reference)
        if self._reference_norm == 0:
            raise RunError(
                "The accuracy has no gradient to compare with: in every group of the reference, all responses got the "
                "same grade. If all are wrong, check the answer format and the verifier; if all are right, use harder "
                "problems."
            )
        return agreement

    def _take_steps(self, steps: int) -> int:
        """Take steps until so many are measured, and return the number of those before them."""
        step, warmup_steps = 0, self._warmup_steps
        while len(self._alignments) < steps:
            step += 1
            self._position = self.step(step, self._position, warmup_steps + steps).position
            if self._alignments:
                self._show_progress("Measured", len(self._alignments), steps, "steps")
            else:
                self._show_progress("Warm-up", step, max(warmup_steps, step), "steps")
        return step - steps

    def _measure(self, batch: Batch, advantages: Tensor, directions: Vector) -> float:
        """Return the alignment of the policy's gradient under these advantages, and add its direction to a sum."""
        self.policy.backward(batch, advantages)
        gradient = self._space.gradient
        norm = self._space.norm(gradient)
        if not math.isfinite(norm + self._reference_norm):
            raise RunError("A gradient of the policy is not finite. Check the rewards, and the model's weights.")
        if norm == 0:
            return 0.0
        add_to(directions, gradient, 1 / norm)
        return self._space.dot(gradient, self._reference) / (norm * self._reference_norm)

    def _share_of(self, batch: Batch) -> float:
        """Return what this batch, as a part of the reference, would add to the steps' summed difference."""
        with self.context.offloader.phase("policy_update", POLICY):
            gradient = self._accuracy_gradient(batch)
            own, outcome = (self._space.dot(gradient, each) for each in (self._step_sum, self._outcome_sum))
        return (own - outcome) / self._reference_norm

    def _accuracy_gradient(self, batch: Batch) -> Vector:
        """Return REINFORCE's unbiased gradient of the summed accuracy, negated as that of a loss is."""
        advantages, policy = _leave_one_out(batch), self.policy

        def loss(outputs: Tensor, pack: Pack) -> Tensor:
            return -(outputs[:, 0] * to_device(advantages[pack.slots], outputs.device)).sum()

        wanted = NextTokens(batch.tokens, policy.scoring.temperature)
        policy.learner.backward(policy.sequences(batch), policy.scoring.budget, wanted, loss)
        return self._space.gradient

    def _unfiltered_batches(self, size: int) -> Iterator[Batch]:
        """Yield batches of so many new groups each, whether or not they pass the filter."""
        config, groups = self.config, list[Group]()
        while True:
            while len(groups) < size:
                self.generation.sync_weights(self.policy.model.tensors)
                rollout = self.generation.generate(1, self._position)
                self.generation.end_step()
                self._position, groups = rollout.position, groups + rollout.groups
            yield build_batch(groups[:size], 1, config.algorithm.overlong_buffer, config.data.max_response_length)
            del groups[:size]

    def _show_progress(self, what: str, done: int, total: int, unit: str) -> None:
        if time.monotonic() > self._shown + PROGRESS_SECONDS:
            self._shown = time.monotonic()
            self._say(f"{what}: {done:,} of {total:,} {unit}.")

    def _say(self, *lines: str) -> None:
        if self.context.runtime.mesh.rank == 0:
            print(printable("\n".join(lines)), flush=True)


def _leave_one_out(batch: Batch) -> Tensor:
    """Return each token's outcome less the mean of its group's others, [tokens].

    The outcome is `acc`, or the score where a reward function gives none. A lone response is compared with the batch.
    """
    outcomes = torch.where(batch.acc.isnan(), batch.scores, batch.acc)
    groups = outcomes.view(-1, batch.n if batch.n > 1 else len(outcomes))
    size = groups.shape[1]
    centred = (groups - groups.mean(1, keepdim=True)) * size / max(size - 1, 1)
    return centred.flatten().repeat_interleave(batch.lengths)
