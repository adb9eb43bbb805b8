"""`train`: one RL step, which every rank runs, for every algorithm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

from torch import Tensor

from prime_megatron.backend.learner import learning_rate
from prime_megatron.backend.startup import check_attention
from prime_megatron.config import Config
from prime_megatron.config.sources import create_sources
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.credit.roles import POLICY, REFERENCE
from prime_megatron.data.batch import Batch, StepRewards
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import device_bytes, first_ranks_first, require_agreement
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import dtype_name
from prime_megatron.plan import context_warnings, memory_warning
from prime_megatron.rewards.failures import FailureWarnings
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.generation import Generation, Rollout
from prime_megatron.rollout.groups import (
    Group,
    accuracy_metrics,
    component_metrics,
    grades_of,
    score_metrics,
    turn_metrics,
)
from prime_megatron.rollout.remote import dismiss
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.trainer import loop
from prime_megatron.trainer.advantages import Advantages
from prime_megatron.trainer.context import Context, StepResult, Trainer
from prime_megatron.trainer.credit import Credit, Sources
from prime_megatron.trainer.dumps import TokenCredit, dump_groups
from prime_megatron.trainer.inputs.reward_sources import has_own_grader
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.progress import Progress
from prime_megatron.trainer.roles import load_workers
from prime_megatron.trainer.rollout_setup import open_generation, serve_rollouts, split_ranks
from prime_megatron.trainer.samples import sampled_groups
from prime_megatron.trainer.warm_up import warm_up
from prime_megatron.trainer.watchdog import Watchdog
from prime_megatron.workers.engine_gap import EngineGap
from prime_megatron.workers.language import LanguageWorker, Metrics
from prime_megatron.workers.policy import PolicyOutputs, PolicyWorker


def train(config: Config, supervision: Supervision) -> None:
    inputs = first_ranks_first(lambda: Inputs.load(config))
    channel = split_ranks(config, inputs.identity) if config.rollout.ranks else None
    if channel and channel.generates:
        serve_rollouts(inputs, channel, supervision)
        return
    progress = Progress(config.run, len(inputs.train), config.data.prompts_per_step)
    opener = partial(open_trainer, inputs=inputs, channel=channel)
    loop.run(inputs.config, inputs.identity, progress, opener, supervision)
    if channel:
        dismiss(channel)


@contextmanager
def open_trainer(
    context: Context, inputs: Inputs | None = None, channel: RolloutChannel | None = None
) -> Iterator["RlTrainer"]:
    inputs = inputs or Inputs.load(context.config)
    _introduce(context, inputs, channel)
    # The engine starts first, while the GPU is empty: vLLM measures the free memory.
    with open_generation(context, inputs, channel) as generation:
        yield RlTrainer(context, inputs, generation)


class RlTrainer(Trainer):
    def __init__(self, context: Context, inputs: Inputs, generation: Generation) -> None:
        config, runtime = context.config, context.runtime
        self.context, self.config, self.inputs, self.generation = context, config, inputs, generation
        gap = EngineGap.of(config.rollout, choose_engine(config.rollout.engine, runtime.mesh.device), runtime.dtype)
        self.workers = load_workers(context, inputs, gap, self._learning_rate)
        policy, reference = self.workers[POLICY], self.workers.get(REFERENCE)
        assert isinstance(policy, PolicyWorker) and (reference is None or isinstance(reference, LanguageWorker))
        self.policy, self.reference = policy, reference
        self.learners = {name: worker.learner for name, worker in self.workers.items() if worker.learner}
        self.sources = Sources(context, inputs, policy, self.workers, generation)
        self.advantages = Advantages(config, inputs.tokenizer)

        self._watchdog, self._failures = Watchdog(config, gap, runtime.dtype), FailureWarnings()
        self._has_accuracy, self._has_checked_turn_rewards = True, False
        self._step, self._total_steps = 1, 1.0

    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        self._step, self._total_steps = step, total_steps

        # Generate with the policy as it is, and grade.
        self.generation.sync_weights(self.policy.model.tensors)
        rollout = self.generation.generate(step, position, self.sources.on_kept)
        metrics = self._review(rollout)

        # Log-probs. Those of the policy are computed only if the loss, the reward or a source needs them.
        batch = rollout.batch
        if self.reference:
            batch = replace(batch, ref_log_probs=self.reference.log_probs(batch))
        before_update = PolicyOutputs(self.policy, batch, with_entropy=bool(self.config.credit))
        if self.config.needs_old_log_probs(len(batch.prompts)):
            batch = replace(batch, old_log_probs=before_update.log_probs())

        # Credit and advantages.
        warm_up(self.sources, self.context, self.inputs, self.policy)
        self.sources.begin_step(step, batch, before_update)
        self.sources.learn(first=True)
        credit = self.sources.assign()
        advantages = credit.added_to(self.advantages(batch, credit.process, step))

        # Update the policy, and then the sources.
        metrics |= self.update_policy(batch, advantages)
        before_update.keep_first_pass()
        self.sources.learn(first=False)

        self._check_turn_rewards(batch)
        metrics |= self.sources.end_step() | self._record(rollout, credit, advantages)
        metrics["rollout/tokens"] += metrics.get("rollout/completion_tokens", 0)
        self._watch(rollout, advantages, metrics)
        self.generation.end_step()
        return StepResult(rollout.position, metrics)

    def update_policy(self, batch: Batch, advantages: Tensor) -> Metrics:
        """Make the step's updates of the policy, at a rate of 0 while it only waits for a source to warm up."""
        waits = self.sources.is_warming_up and not advantages.any()
        return self.policy.update(batch, advantages, 0.0 if waits else self._learning_rate(self.config.actor))

    def evaluate(self, step: int) -> Metrics:
        if not self.inputs.validation:
            return {}
        self.generation.sync_weights(self.policy.model.tensors, "eval")
        groups = self.generation.validate()
        grades = grades_of(groups)
        if warning := self._failures.warning(grades):
            self.context.log.warn(step, f"Validation: {warning}")
        self._dump(step, groups)
        lengths = [length for group in groups for length in group.lengths]
        return (
            self._without_false_accuracy(accuracy_metrics("val", groups), grades)
            | (score_metrics("val", groups) if has_own_grader(self.config) else {})
            | component_metrics("val/reward", groups)
            | {"val/response_length": fmean(lengths), "val/responses": len(lengths)}
            | ({"val/overlong_prompts": self._overlong_validation_prompts} if self._overlong_validation_prompts else {})
            | (turn_metrics("val", groups) if self.config.rollout.has_environment else {})
        )

    @cached_property
    def _overlong_validation_prompts(self) -> int:
        """How many validation prompts are skipped. For a large set it is estimated from a sample."""
        assert self.inputs.validation
        overlong, seen = self.inputs.validation.count_overlong()
        return round(overlong / seen * len(self.inputs.validation))

    def rollout_state(self) -> bytes:
        return self.generation.rollout_state()

    def load_rollout_state(self, state: bytes) -> None:
        self.generation.load_rollout_state(state)

    def _learning_rate(self, optimizer: OptimizerConfig) -> float:
        return learning_rate(optimizer, self._step, self._total_steps)

    def _review(self, rollout: Rollout) -> Metrics:
        """Check a rollout's grades, warn of what went wrong in it, and return its metrics."""
        grades = grades_of(rollout.groups)
        self._require_accuracy(grades)
        for warning in filter(None, (rollout.warning, self._failures.warning(grades))):
            self.context.log.warn(self._step, warning)
        has_turns = self.config.rollout.has_environment
        turns = turn_metrics("rollout", rollout.groups) if has_turns else {"rollout/turns": 1.0}
        return self._without_false_accuracy(rollout.metrics, grades) | turns

    def _check_turn_rewards(self, batch: Batch) -> None:
        """Warn if the first rewards that the environment gives to turns reach no advantage."""
        if batch.turn_rewards is None or self._has_checked_turn_rewards or self.sources.is_warming_up:
            return
        self._has_checked_turn_rewards = True
        if not self.sources.trains_on_turn_rewards:
            self.context.log.warn(
                self._step,
                "The environment rewards turns, but those rewards are only logged: no source of credit with a weight "
                "reads them. To train on them, set credit.turns.source=turns.",
            )

    def _record(self, rollout: Rollout, credit: Credit, advantages: Tensor) -> Metrics:
        """Save the step's samples and its dump, and return the metrics of the recipe's process rewards."""
        batch, process, log = rollout.batch, credit.process, self.context.log
        if count := log.wants_samples(self._step):
            samples = sampled_groups(rollout, credit, advantages, self.inputs.tokenizer, count, self._has_accuracy)
            log.save_samples(self._step, samples)
        on_tokens = TokenCredit(
            offsets=batch.offsets, advantages=advantages, process_rewards=process.per_token, sources=credit.by_source
        )
        self._dump(self._step, rollout.groups, rollout.kept, process.steps, on_tokens)
        if process.per_token is None:
            return {}
        return process.metrics | {"reward/process": process.per_token.sum().item() / len(batch.lengths)}

    def _watch(self, rollout: Rollout, advantages: Tensor, metrics: Metrics) -> None:
        """Set `stop_reason` if further steps would be useless."""
        step, is_last, watchdog = self._step, self._step >= self._total_steps, self._watchdog
        self.stop_reason = watchdog.check_gap(metrics.get("rollout/logprob_gap"))
        if not self.stop_reason and not self.sources.is_warming_up:
            self.stop_reason = watchdog.check_advantages(rollout.groups, advantages, metrics, is_last, step)
        if self.stop_reason and is_last:  # the run ends anyway
            self.context.log.warn(step, self.stop_reason)
            self.stop_reason = None

    def _dump(
        self,
        step: int,
        groups: list[Group],
        kept: Sequence[Group] = (),
        steps: StepRewards | None = None,
        credit: TokenCredit | None = None,
    ) -> None:
        if (kind := self.config.tracking.dump_rollouts) and self.context.runtime.mesh.rank == 0:
            folder, tokenizer = self.config.run.dir, self.inputs.tokenizer
            with_turns = self.config.rollout.has_environment
            write = partial(dump_groups, folder, kind, step, tokenizer, groups, kept, steps, with_turns, credit=credit)
            self.context.log.save_dump(step, write)

    def _require_accuracy(self, grades: list[Grade]) -> None:
        """Refuse grades without an `acc` if a part of the run reads it."""
        config = self.config
        readers = {
            "PRIME's reward model": self.sources.needs_accuracy,
            f"algorithm.filter ({config.algorithm.filter})": Filter(config.algorithm).needs_accuracy,
            "the advantage (see algorithm.outcome)": self.advantages.needs_accuracy,
        }
        without = next((grade for grade in grades if grade.acc is None), None)
        if without and any(readers.values()):
            giver = "The environment's grade()" if environment_traits(config.rollout).grades else "reward.function"
            raise UserError(
                f"{giver} gave a score of {without.score:g} and no `acc`, but whether a response is right is "
                f"needed by {' and '.join(name for name, reads in readers.items() if reads)}. Return "
                '{"score": ..., "acc": ...} with an acc in [0, 1], or choose an algorithm.name that needs only scores: '
                "grpo, rloo, dapo or pure."
            )

    def _without_false_accuracy(self, metrics: Metrics, grades: list[Grade]) -> Metrics:
        """Once a reward function has shown that it is no plain verifier, its scores of 0 and 1 are no accuracy."""
        self._has_accuracy &= all(grade.acc is not None for grade in grades)
        if self._has_accuracy:
            return metrics
        return {name: value for name, value in metrics.items() if name.split("/")[1] != "acc"}


def _introduce(context: Context, inputs: Inputs, channel: RolloutChannel | None) -> None:
    """Say what the run is, and what is doubtful about it, before any model loads."""
    config, runtime, log = context.config, context.runtime, context.log
    mesh, shape = runtime.mesh, Architecture.from_folder(inputs.folders[POLICY])
    if missing := [f"credit.{each.name}: {what}" for each in create_sources(config) for what in each.source.missing()]:
        raise UserError("\n".join(missing))
    engine = choose_engine(config.rollout.engine, mesh.device)
    require_agreement("rollout engine", engine)
    log.say(*check_attention(runtime, shape, config.max_length, config.actor.max_tokens_per_micro_batch))
    where = f" on {config.rollout.ranks} further rank(s), which also grade" if channel else ""
    log.say(f"{config.algorithm.title} on {config.model.path}, with the {engine} engine{where}.", *inputs.notes)
    unused = unused_key_warnings(config, engine, runtime.kernels.layers, inputs.has_code, bool(shape.experts))
    warnings = [*inputs.warnings, *unused]
    gap = EngineGap.of(config.rollout, engine, runtime.dtype)
    if gap.is_other_policy and gap.truncation and config.actor.tis_imp_ratio_cap is None:
        warnings.append(
            "Under rollout.top_p or rollout.top_k, vLLM does not report the model's own probabilities, so tokens get "
            "no importance weights. Drop those keys, or set actor.tis_imp_ratio_cap=0 to accept this."
        )
    if mesh.rank == 0:
        warnings += context_warnings(config)
        ranks, memory, dtype = (
            channel.size if channel else mesh.size,
            device_bytes(mesh.device),
            dtype_name(runtime.dtype),
        )
        on_gpu, kernels = mesh.device.type == "cuda", runtime.kernels
        too_large = memory_warning(config, ranks, memory, on_gpu=on_gpu, dtype=dtype, engine=engine, kernels=kernels)
        warnings += filter(None, [too_large])
    for warning in warnings:
        log.warn(log.step, warning)
