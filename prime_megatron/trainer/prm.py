"""`train-prm`: a step-level PRM from labelled steps, the head first and then everything."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.backend.learner import Learner, learning_rate
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import check_attention
from prime_megatron.config import Config
from prime_megatron.config.residency import ModelName
from prime_megatron.config.unused import supervised_warnings
from prime_megatron.data.steps import encode_steps
from prime_megatron.data.stepwise import LabelledSolution
from prime_megatron.data.stream import permutation, render_question
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import first_ranks_first
from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.prm_format import format_record
from prime_megatron.rewards.step_statistics import first_error_figures
from prime_megatron.trainer import loop
from prime_megatron.trainer.context import Context, StepResult, Trainer
from prime_megatron.trainer.inputs.prm import PrmInputs
from prime_megatron.trainer.progress import Progress
from prime_megatron.workers.process_reward import prm_sequences


class PrmTrainer(Trainer):
    def __init__(self, context: Context, inputs: PrmInputs) -> None:
        config, folder = context.config, inputs.folder
        self._config, self._offloader = config, context.offloader
        self._train, self._validation = inputs.train, inputs.validation
        self._tokenizer = Tokenizer(folder)
        self._model = Model(folder, context.runtime, trainable=True, classify=True)
        self._model.config_changes |= format_record(config.reward_model.model_dump())
        self._learner = Learner(self._model, config.prm_training)
        self._budget = Budget(config.prm_training.max_tokens_per_micro_batch)
        self.learners: dict[ModelName, Learner] = {"reward_model": self._learner}
        context.offloader.add("reward_model", self._model, self._learner)

    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        settings = self._config.prm_training
        end = position + settings.solutions_per_step
        solutions = [self._at(index) for index in range(position, end)]
        sequences, rows = self._encode(solutions)
        labels = torch.tensor([label for row in rows for label in row], dtype=torch.long)

        def loss(logits: Tensor, at: Tensor | slice) -> Tensor:
            return F.cross_entropy(logits, labels[at].to(logits.device), reduction="sum") / len(labels)

        head_only = step <= settings.head_steps
        body_step, body_steps = step - settings.head_steps, total_steps - settings.head_steps
        lr = settings.head_lr if head_only else learning_rate(settings, body_step, body_steps)
        with self._offloader.phase("reward_update", "reward_model"):
            if body_step == 1:  # Adam's bias correction has to start when the body's gradients do
                self._learner.reset_moments()
            logits = self._learner.backward(
                sequences, self._budget, None, lambda logits, pack: loss(logits, pack.slots), head_only
            )
            value = loss(logits, slice(None)).item()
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
        order = permutation(len(self._validation), 0, 0)[: self._config.eval.max_prompts]
        chosen = [self._validation[index] for index in sorted(order.tolist())]
        sequences, rows = self._encode(chosen)
        with self._offloader.phase("scoring", "reward_model"):
            logits = self._model.infer(sequences, self._budget)
        guesses = [row.tolist() for row in (logits[:, 1] > logits[:, 0]).split([len(row) for row in rows])]
        pairs = [pair for guessed, row in zip(guesses, rows, strict=True) for pair in zip(guessed, row, strict=True)]
        correct_share = fmean(label for _, label in pairs)
        errors = [(_first_error(row), _first_error(guessed)) for guessed, row in zip(guesses, rows, strict=True) if row]
        return {
            "val/step_accuracy": fmean(guess == label for guess, label in pairs),
            "val/majority_accuracy": max(correct_share, 1 - correct_share),
            "val/first_error_accuracy": fmean(label == guess for label, guess in errors),
            "val/f1": self._f1(chosen, guesses),
        }

    @staticmethod
    def _f1(solutions: list[LabelledSolution], guesses: list[list[bool]]) -> float:
        """As `score` gives it: the mean over sources, with an error past the context counted as missed."""
        by_source = defaultdict(list)
        for solution, guessed in zip(solutions, guesses, strict=True):
            by_source[solution.source].append((solution.first_error, _first_error(guessed)))
        return fmean(first_error_figures(pairs)["f1"] for pairs in by_source.values())

    def _at(self, position: int) -> LabelledSolution:
        epoch, index = divmod(position, len(self._train))
        if self._config.data.shuffle:
            index = int(permutation(len(self._train), self._config.run.seed, epoch)[index])
        return self._train[index]

    def _encode(self, solutions: Sequence[LabelledSolution]) -> tuple[Sequences, list[list[bool]]]:
        """As PURE's worker does. Also the labels of the steps that fit, for each row."""
        config, settings, tokenizer = self._config, self._config.reward_model, self._tokenizer
        max_length = self._model.architecture.usable_length(settings.max_length)
        inputs, labels = [], []
        for solution in solutions:
            rendered = settings.prompt == "rendered"
            prompt = render_question(solution.prompt, tokenizer, config.data) if rendered else solution.prompt
            each = encode_steps(
                tokenizer,
                tokenizer.encode_prompt(prompt),
                solution.steps[: len(solution.labels)],
                settings.step_separator,
                max_length,
            )
            inputs.append(each)
            labels.append(list(solution.labels[: len(each.reads)]))
        if not any(labels):
            raise RunError(
                f"No step of {len(solutions)} solutions fits in {max_length} tokens (reward_model.max_length)."
            )
        return prm_sequences(inputs), labels


def train_prm(config: Config, supervision: Supervision) -> None:
    inputs = first_ranks_first(lambda: PrmInputs.load(config))
    config = inputs.config

    def open_trainer(context: Context) -> nullcontext[PrmTrainer]:
        log, shape = context.log, Architecture.from_folder(inputs.folder)
        log.say(
            f"A step PRM from {config.model.path}: {len(inputs.train)} solutions, {len(inputs.validation)} held out."
        )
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


def _first_error(labels: Sequence[bool]) -> int:
    return next((index for index, label in enumerate(labels) if not label), -1)
