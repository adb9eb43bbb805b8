"""`train-prm`: a step-level PRM from labelled steps, the head first and then everything."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from prime_megatron.backend.learner import Learner, learning_rate
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import check_attention
from prime_megatron.config import Config
from prime_megatron.config.command_roles import trained_prm_role
from prime_megatron.config.commands import supervised_warnings
from prime_megatron.data.prm_encoder import PrmEncoder, rendering_record
from prime_megatron.data.stepwise import LabelledSolution
from prime_megatron.data.stream import permutation, render_question
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import first_ranks_first
from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.prm_format import format_record, own_format
from prime_megatron.rewards.step_statistics import first_error_figures
from prime_megatron.trainer import loop
from prime_megatron.trainer.context import Context, StepResult, Trainer
from prime_megatron.trainer.inputs.prm import PrmInputs
from prime_megatron.trainer.progress import Progress
from prime_megatron.workers.step_model import cross_entropy_backward, prm_sequences


class PrmTrainer(Trainer):
    def __init__(self, context: Context, inputs: PrmInputs) -> None:
        config, folder = context.config, inputs.folder
        self._config, self._offloader = config, context.offloader
        self._train, self._left_out, self._validation = inputs.train, inputs.left_out, _evaluated(inputs)
        self._encoder = encoder = PrmEncoder(folder, config.reward_model)
        self._model = Model(folder, context.runtime, trainable=True, classify=True, label_tokens=encoder.label_tokens)
        record = format_record(config.reward_model.model_dump()) | {"prm_format": config.reward_model.format}
        if config.reward_model.prompt == "rendered":
            record |= rendering_record(encoder.tokenizer, config.data)
        self._model.config_changes |= record
        self._learner = Learner(self._model, config.prm_training)
        self._budget = Budget(config.prm_training.max_tokens_per_micro_batch)
        self.learners: dict[str, Learner] = {"reward_model": self._learner}
        context.offloader.add(trained_prm_role(config), self._model, self._learner)

    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        settings = self._config.prm_training
        solutions, end = self._draw(position)
        sequences, read = self._encode(solutions)
        labels = _targets([each.labels[at] for each, steps in zip(solutions, read, strict=True) for at in steps])
        head_only = step <= settings.head_steps
        body_step, body_steps = step - settings.head_steps, total_steps - settings.head_steps
        lr = settings.head_lr if head_only else learning_rate(settings, body_step, body_steps)
        with self._offloader.phase("reward_update", "reward_model"):
            if body_step == 1:  # Adam's bias correction has to start when the body's gradients do
                self._learner.reset_moments()
            value = cross_entropy_backward(self._learner, sequences, self._budget, labels, len(labels), head_only)
            norm = self._learner.step(value, lr, decay=not head_only)
        metrics = {
            "prm/loss": value,
            "prm/grad_norm": norm,
            "prm/lr": lr,
            "prm/skipped_updates": min(self._learner.skipped_in_a_row, 1),
            "prm/unscored_steps": sum(len(solution.labels) for solution in solutions) - len(labels),
            "data/epoch": end / len(self._train),
        }
        return StepResult(end, metrics)

    def evaluate(self, step: int) -> dict[str, float]:
        if not self._validation:
            return {}
        sequences, read = self._encode(self._validation)
        with self._offloader.phase("scoring", "reward_model"):
            logits = self._model.infer(sequences, self._budget)
        guesses = (logits[:, 1] > logits[:, 0]).split([len(steps) for steps in read])
        pairs: list[tuple[bool, bool]] = []
        first_errors = defaultdict(list)  # (label, prediction), by source
        for solution, steps, guessed in zip(self._validation, read, guesses, strict=True):
            judged, labels = dict(zip(steps, guessed.tolist(), strict=True)), solution.right_steps
            pairs += [(is_right, labels[at]) for at, is_right in judged.items()]
            if judged:
                predicted = next((at for at, is_right in judged.items() if not is_right), -1)
                first_errors[solution.source].append((solution.first_error, predicted))
        correct_share = fmean(label for _, label in pairs)
        return {
            "val/step_accuracy": fmean(guess == label for guess, label in pairs),
            "val/majority_accuracy": max(correct_share, 1 - correct_share),
            "val/first_error_accuracy": fmean(label == guess for own in first_errors.values() for label, guess in own),
            "val/f1": fmean(first_error_figures(own)["f1"] for own in first_errors.values()),  # as `score` gives it
        }

    def _draw(self, position: int) -> tuple[list[LabelledSolution], int]:
        """Return a step's solutions from this position in the stream on, and the position after them."""
        solutions: list[LabelledSolution] = []
        while len(solutions) < self._config.prm_training.solutions_per_step:
            epoch, index = divmod(position, len(self._train))
            if self._config.data.shuffle:
                index = int(permutation(len(self._train), self._config.run.seed, epoch)[index])
            if index not in self._left_out:
                solutions.append(self._train[index])
            position += 1
        return solutions, position

    def _encode(self, solutions: Sequence[LabelledSolution]) -> tuple[Sequences, list[list[int]]]:
        """Return the PRM's input, and for each solution the numbers of the labelled steps that can be read."""
        encoder, windows = self._encoder, []
        for solution in solutions:
            rendered = partial(render_question, solution.prompt, encoder.tokenizer, self._config.data)
            # A PRM that is trained further learns this run's rendering, not the one that it has recorded.
            is_rendered = self._config.reward_model.prompt == "rendered"
            prompt = rendered() if is_rendered else encoder.prompt(solution.prompt, rendered)
            windows.append(encoder.windows(prompt, solution.steps[: len(solution.labels)]))
        if not any(windows):
            raise RunError(
                f"No step of {len(solutions)} solutions fits in {encoder.max_length} tokens (reward_model.max_length)."
            )
        read = [[at for window in own for at in window.steps] for own in windows]
        return prm_sequences([window.input for own in windows for window in own]), read


def _evaluated(inputs: PrmInputs) -> list[LabelledSolution]:
    order = permutation(len(inputs.validation), 0, 0)[: inputs.config.eval.max_prompts]
    return [inputs.validation[index] for index in sorted(order.tolist())]


def _targets(labels: list[bool | float]) -> Tensor:
    """Return the cross-entropy's targets: classes, [steps], or with any soft label probabilities, [steps, 2]."""
    if all(isinstance(label, bool) for label in labels):
        return torch.tensor(labels, dtype=torch.long)
    return torch.tensor([(1.0 - label, float(label)) for label in labels])


def train_prm(config: Config, supervision: Supervision) -> None:
    inputs = first_ranks_first(lambda: PrmInputs.load(config))
    config = inputs.config

    def open_trainer(context: Context) -> nullcontext[PrmTrainer]:
        log, shape = context.log, Architecture.from_folder(inputs.folder)
        log.say(
            f"A step PRM from {config.model.path}: {len(inputs.train)} solutions, {len(inputs.validation)} held out."
        )
        if own_format(inputs.folder):
            log.say("That model is a PRM already, so training continues from its head, in its format.")
        if evaluated := _evaluated(inputs):
            right = sum(each.first_error < 0 for each in evaluated)
            log.say(f"val/f1 rests on {len(evaluated) - right:,} solutions with an error and {right:,} right ones.")
        log.say(*inputs.notes)
        for warning in [*inputs.warnings, *supervised_warnings(config, "train-prm")]:
            log.warn(log.step, warning)
        # Solutions are mostly far shorter than the context, so their length is no ground for a refusal.
        tokens = min(
            config.prm_training.max_tokens_per_micro_batch, shape.usable_length(config.reward_model.max_length)
        )
        log.say(*check_attention(context.runtime, shape, tokens, tokens, refuse=False))
        return nullcontext(PrmTrainer(context, inputs))

    progress = Progress(config.run, len(inputs.train), config.prm_training.solutions_per_step)
    loop.run(config, inputs.identity, progress, open_trainer, supervision)
