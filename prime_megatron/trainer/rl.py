"""`train`: one RL step, which every rank runs, for every algorithm."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

import torch

from prime_megatron.backend.learner import Learner, learning_rate
from prime_megatron.backend.packing import Budget
from prime_megatron.backend.startup import check_attention, create_mesh
from prime_megatron.config import Config
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.data.batch import ProcessRewards, StepRewards
from prime_megatron.distributed.roles import Link
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import device_bytes, first_ranks_first, require_agreement
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import dtype_name
from prime_megatron.plan import context_warnings, memory_warning
from prime_megatron.rewards.failures import FailureWarnings
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import (
    Group,
    accuracy_metrics,
    component_metrics,
    grades_of,
    score_metrics,
    turn_metrics,
)
from prime_megatron.rollout.source import Generation, RolloutSource
from prime_megatron.settings.residency import ModelName
from prime_megatron.trainer import loop
from prime_megatron.trainer.advantages import Advantages
from prime_megatron.trainer.context import Context, StepResult, Trainer
from prime_megatron.trainer.dumps import dump_groups
from prime_megatron.trainer.generation import ColocatedGeneration, Weights, start_sampler
from prime_megatron.trainer.inputs.rl import Inputs, open_grader
from prime_megatron.trainer.progress import Progress
from prime_megatron.trainer.rollout_ranks import RemoteGeneration, dismiss, serve, split_roles
from prime_megatron.trainer.samples import sampled_groups
from prime_megatron.trainer.sampling import environment_notes
from prime_megatron.trainer.watchdog import Watchdog
from prime_megatron.workers.engine_gap import EngineGap
from prime_megatron.workers.implicit_reward import ImplicitRewardWorker
from prime_megatron.workers.language import LanguageWorker, Lora, Metrics, Scoring, TeacherWorker
from prime_megatron.workers.policy import PolicyWorker
from prime_megatron.workers.process_reward import ProcessRewardModelWorker
from prime_megatron.workers.step_rewards import StepFunctionWorker, credit_temperature

RewardWorker = ImplicitRewardWorker | ProcessRewardModelWorker | StepFunctionWorker | TeacherWorker


def train(config: Config, supervision: Supervision) -> None:
    inputs = first_ranks_first(lambda: Inputs.load(config))
    link = split_roles(config, inputs.identity) if config.rollout.ranks else None
    if link and link.generates:
        serve(inputs, link, supervision)
        return
    progress = Progress(config.run, len(inputs.train), config.data.prompts_per_step)
    loop.run(inputs.config, inputs.identity, progress, partial(open_trainer, inputs=inputs, link=link), supervision)
    if link:
        dismiss(link)


@contextmanager
def open_trainer(context: Context, inputs: Inputs | None = None, link: Link | None = None) -> Iterator["RlTrainer"]:
    inputs = inputs or Inputs.load(context.config)
    _introduce(context, inputs, link)
    if link:
        yield RlTrainer(context, inputs, partial(RemoteGeneration, context, inputs, link))
        return
    with open_grader(context.config, inputs.has_code) as grader:
        context.log.say(f"Grading: {grader.describe()}.")
        # First, while the GPU is empty: vLLM measures the free memory when it starts.
        sampler = start_sampler(inputs, context.config, grader, context.heartbeat, context.stop_requested)
        context.log.say(*environment_notes(sampler.engine))
        yield RlTrainer(context, inputs, partial(ColocatedGeneration, context, inputs, sampler))
        context.offloader.load_for("rollout")  # vLLM has to wake before it can let its memory go
        sampler.engine.close()


class RlTrainer(Trainer):
    def __init__(self, context: Context, inputs: Inputs, start_generation: Callable[[Weights], Generation]) -> None:
        config, runtime, folder = context.config, context.runtime, inputs.folders["model.path"]
        self.context, self.config, self.inputs = context, config, inputs
        self.generation = start_generation(lambda: self.policy.model.tensors())
        self.source = RolloutSource(
            self.generation, config.data, config.algorithm, config.rollout.max_staleness, inputs.train
        )

        budget = Budget(config.actor.max_tokens_per_micro_batch)
        scoring = Scoring(runtime, context.offloader, budget, config.rollout.temperature)
        self.reference = LanguageWorker("reference", folder, scoring) if config.shares_reference("policy") else None
        limit, lora = config.data.max_response_length, self._lora("policy", config.model.path)
        gap = EngineGap.of(config.rollout, choose_engine(config.rollout.engine, runtime.mesh.device), runtime.dtype)
        self.policy = PolicyWorker(
            folder, scoring, config.actor, config.algorithm, limit, config.rollout.stale_cap, lora, gap
        )
        if config.needs_reference and not self.reference:
            self.reference = LanguageWorker("reference", folder, scoring)
        self.reward_worker = self._load_reward_worker(scoring)
        self.advantages = Advantages(config, inputs.tokenizer)
        learners: dict[ModelName, Learner | None] = {
            "policy": self.policy.learner,
            "reward_model": self.reward_worker.learner if self.reward_worker else None,
        }
        self.learners = {name: learner for name, learner in learners.items() if learner}

        self._watchdog, self._failures = Watchdog(config, gap, runtime.dtype), FailureWarnings()
        self._has_accuracy = True

    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        config, log = self.config, self.context.log
        rollout = self.source.begin_step(step, position)
        grades = grades_of(rollout.groups)
        self._require_accuracy(grades)
        metrics = self._without_false_accuracy(rollout.metrics, grades)
        for warning in filter(None, (rollout.warning, self._failures.warning(grades))):
            log.warn(step, warning)

        batch, process = rollout.batch, ProcessRewards()
        if self.reference:
            batch = replace(batch, ref_log_probs=self.reference.log_probs(batch))
        if config.needs_old_log_probs(len(batch.prompts)):
            batch = replace(batch, old_log_probs=self.policy.log_probs(batch))
        if self.reward_worker:
            process = self.reward_worker.process_rewards(batch, learning_rate(config.reward_model, step, total_steps))
        advantages = self.advantages(batch, process, step)
        update = self.policy.update(batch, advantages, learning_rate(config.actor, step, total_steps))
        is_last, watchdog = step >= total_steps, self._watchdog
        reason = watchdog.check_gap(update.get("rollout/logprob_gap"))
        self.stop_reason = reason or watchdog.check_advantages(rollout.groups, advantages, update, is_last, step)
        if self.stop_reason and is_last:  # the run ends anyway
            log.warn(step, self.stop_reason)
            self.stop_reason = None

        if count := log.wants_samples(step):
            samples = sampled_groups(rollout, process, advantages, self.inputs.tokenizer, count, self._has_accuracy)
            log.save_samples(step, samples)
        self._dump(step, rollout.groups, rollout.kept, process.steps)
        if process.per_token is not None:
            update["reward/process"] = process.per_token.sum().item() / len(batch.lengths)
        update |= turn_metrics("rollout", rollout.groups) if config.rollout.has_environment else {"rollout/turns": 1.0}
        self.source.end_step()
        return StepResult(rollout.position, metrics | process.metrics | update)

    def evaluate(self, step: int) -> Metrics:
        if not self.inputs.validation:
            return {}
        groups = self.generation.validate()
        grades = grades_of(groups)
        if warning := self._failures.warning(grades):
            self.context.log.warn(step, f"Validation: {warning}")
        self._dump(step, groups)
        lengths = [length for group in groups for length in group.outcome.lengths]
        return (
            self._without_false_accuracy(accuracy_metrics("val", groups), grades)
            | (score_metrics("val", groups) if self.config.reward.function else {})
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

    def carried(self) -> bytes:
        return self.source.carry.to_bytes() if self.source.carry.draws else b""

    def take_up(self, carried: bytes) -> None:
        self.source.carry = Carry.from_bytes(carried, self.inputs.train)

    def _dump(
        self, step: int, groups: list[Group], kept: Sequence[Group] = (), steps: StepRewards | None = None
    ) -> None:
        if (kind := self.config.tracking.dump_rollouts) and self.context.runtime.mesh.rank == 0:
            folder, tokenizer = self.config.run.dir, self.inputs.tokenizer
            with_turns = self.config.rollout.has_environment
            write = partial(dump_groups, folder, kind, step, tokenizer, groups, kept, steps, with_turns)
            self.context.log.save_dump(step, write)

    def _lora(self, model: ModelName, path: str) -> Lora | None:
        config = self.config
        return Lora.of(config.lora, path, config.run.seed, self.reference if config.shares_reference(model) else None)

    def _load_reward_worker(self, scoring: Scoring) -> RewardWorker | None:
        config, folders, tokenizer = self.config, self.inputs.folders, self.inputs.tokenizer
        settings, kind = config.reward_model, config.reward_model_kind
        folder = folders.get("reward_model.path", folders["model.path"])
        temperature = credit_temperature(settings, config.algorithm.return_method)
        if kind == "implicit":
            own = folders.get("reward_model.ref_path")
            reference = LanguageWorker("reward_reference", own, scoring) if own else self.reference
            assert reference
            lora = self._lora("reward_model", settings.path or config.model.path)
            rounding = self.policy.rounding_variance if scoring.runtime.dtype == torch.bfloat16 else None
            return ImplicitRewardWorker(folder, scoring, settings, reference, lora, rounding)
        if kind == "step":
            runtime, budget = scoring.runtime, scoring.budget.max_tokens
            if settings.parallel:
                runtime = replace(runtime, mesh=create_mesh(settings.parallel))
                self.context.log.say(f"The PRM is on {runtime.mesh.describe()}.")
            return ProcessRewardModelWorker(
                folder, runtime, scoring.offloader, settings, temperature, budget, tokenizer
            )
        if kind == "function":
            return StepFunctionWorker(str(settings.function), temperature, tokenizer, self.context.heartbeat.beat)
        return TeacherWorker("reward_model", folder, scoring) if kind == "teacher" else None

    def _require_accuracy(self, grades: list[Grade]) -> None:
        """Refuse grades without an `acc` if a part of the run reads it."""
        config = self.config
        readers = {
            "PRIME's reward model": config.reward_model_kind == "implicit" and config.reward_model.update != "none",
            f"algorithm.filter ({config.algorithm.filter})": Filter(config.algorithm).needs_accuracy,
            "the advantage (see algorithm.outcome)": self.advantages.needs_accuracy,
        }
        without = next((grade for grade in grades if grade.acc is None), None)
        if without and any(readers.values()):
            raise UserError(
                f"reward.function gave a score of {without.score:g} and no `acc`, but whether a response is right is "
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


def _introduce(context: Context, inputs: Inputs, link: Link | None) -> None:
    """Say what the run is, and what is doubtful about it, before any model loads."""
    config, runtime, log = context.config, context.runtime, context.log
    mesh, shape = runtime.mesh, Architecture.from_folder(inputs.folders["model.path"])
    engine = choose_engine(config.rollout.engine, mesh.device)
    require_agreement("rollout engine", engine)
    log.say(*check_attention(runtime, shape, config.max_length, config.actor.max_tokens_per_micro_batch))
    where = f" on {config.rollout.ranks} further rank(s), which also grade" if link else ""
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
        ranks, memory, dtype = link.size if link else mesh.size, device_bytes(mesh.device), dtype_name(runtime.dtype)
        on_gpu, kernels = mesh.device.type == "cuda", runtime.kernels
        too_large = memory_warning(config, ranks, memory, on_gpu=on_gpu, dtype=dtype, engine=engine, kernels=kernels)
        warnings += filter(None, [too_large])
    for warning in warnings:
        log.warn(log.step, warning)
