"""The models that a source of credit declares, and then uses. Declaring one loads nothing, and needs no torch."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import Field, PositiveInt

from prime_megatron.credit.options import checked_options
from prime_megatron.errors import UserError
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.reward_model import RewardModelConfig

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.data.batch import Batch, StepRewards

RoleHead = Literal["language", "value", "step"]
Metrics = dict[str, float]
RowLoss = Callable[["Tensor", "Rows"], "Tensor"]
"""From a model's outputs for some whole rows, [rows, tokens], to a loss for each of those rows."""


class TrainingConfig(OptimizerConfig):
    prompts_per_update: PositiveInt | None = None
    epochs: int = Field(default=1, ge=1, le=1000)


class Rows(Protocol):
    """Some whole rows of a batch, as a loss sees them: on the model's device, and padded to their own longest."""

    numbers: list[int]
    """Their places in the batch."""
    lengths: list[int]
    mask: "Tensor"

    def take(self, values: "Tensor") -> "Tensor":
        """Return their part of a tensor of the whole batch, which is [rows] or [rows, tokens]."""

    def take_tokens(self, values: "Tensor") -> "Tensor":
        """Return their part, padded, of the update's [tokens]. Built-in sources use it, and never pad a whole step."""


class TokenWorker(Protocol):
    """What the trainer provides for a model with a language head or a value head."""

    def outputs(self, batch: "Batch") -> "Tensor":
        """Return each token's log-prob, or the value before it, as [tokens]."""

    def learn(self, batch: "Batch", loss: RowLoss) -> Metrics:
        """Make a step's updates, each on the mean loss of its rows."""

    def update(self, batch: "Batch", loss: RowLoss) -> Metrics:
        """Make one update on all of `batch`, for a source whose loss changes between a step's updates."""

    def summarize(self, updates: Sequence[Metrics]) -> Metrics:
        """Return what `learn` would, from the results of `update`."""


class StepWorker(Protocol):
    """What the trainer provides for a model with a step head."""

    def step_rewards(self, batch: "Batch", temperature: float | None) -> "StepRewards":
        """Score each step, and weigh the scores by min-form credit at `temperature`, unless that is None."""

    def learn(self, batch: "Batch", labels: "Tensor") -> Metrics:
        """Make a step's updates on the cross-entropy with `labels`, [tokens], which are read where steps end."""


class SourceModel:
    """A model of a source. It starts from `path`, or without one from the policy's first weights.

    With `lr` it is trained, and takes the other keys of an optimizer too. Without, it is frozen.
    """

    head: ClassVar[RoleHead]

    def __init__(self, path: str | None = None, **training: Any) -> None:
        if isinstance(path, os.PathLike):
            path = os.fspath(path)
        if path is not None and not isinstance(path, str):
            raise UserError(f"{type(self).__name__}: path must be text, not {path!r:.80}")
        if training and "lr" not in training:
            raise UserError(f"{type(self).__name__}: {', '.join(training)} would train it, which also needs lr")
        self.path = path
        self.training = checked_options(TrainingConfig, training, TrainingConfig.model_fields) if training else None
        self.like_policy = path is None
        """Whether `model.config_overrides` applies to it."""
        self._worker: Any = None

    def connect(self, worker: TokenWorker | StepWorker) -> None:
        """The trainer calls this once it has loaded the model."""
        self._worker = worker

    @property
    def worker(self) -> Any:
        if self._worker is None:
            raise UserError(
                f"This {type(self).__name__} is not loaded. Create it in the source's __init__, keep it in an "
                "attribute of its own, and use it in `advantages` and `learn`"
            )
        return self._worker

    @property
    def updates(self) -> int:
        """How many updates this model has had, including those before a resume."""
        self._require_training()
        return self.worker.learner.updates

    def _require_training(self) -> None:
        if self.training is None:
            raise UserError(
                f"This {type(self).__name__} is frozen. Declare a model of your own with an lr, and update that"
            )


class LanguageModel(SourceModel):
    """A language model with the policy's vocabulary. Frozen and without a path, it is the run's reference."""

    head = "language"

    def log_probs(self, batch: "CreditBatch", questions: Sequence[str] | None = None) -> "Tensor":
        """Return the responses' log-probs at the sampling temperature, [rows, tokens].

        With `questions`, one for each row, the same responses are read after those questions instead.
        """
        batch.require_no_update()
        return batch.pad(self.worker.outputs(batch.ragged if questions is None else batch.under(questions)))

    def update(self, batch: "CreditBatch", loss: RowLoss) -> Metrics:
        """Train on `loss(log_probs, rows)`. Returns the mean `loss` and `grad_norm`, `skipped_updates` and `lr`."""
        self._require_training()
        with batch.in_update():
            return self.worker.learn(batch.ragged, loss)


class ValueModel(SourceModel):
    """A model with the policy's vocabulary that gives one number at each token. A new head starts at 0."""

    head = "value"

    def values(self, batch: "CreditBatch") -> "Tensor":
        """Return the value of the response so far, before each token, [rows, tokens]."""
        batch.require_no_update()
        return batch.pad(self.worker.outputs(batch.ragged))

    def update(self, batch: "CreditBatch", loss: RowLoss) -> Metrics:
        """Train on `loss(values, rows)`. Returns the mean `loss` and `grad_norm`, `skipped_updates` and `lr`."""
        self._require_training()
        with batch.in_update():
            return self.worker.learn(batch.ragged, loss)


class StepModel(SourceModel):
    """A step PRM, which reads the responses as text with a tokenizer of its own.

    It also takes the keys of `reward_model` that say how a PRM reads its input, and how it is split over the ranks.
    """

    head = "step"
    READING_KEYS = (
        *("format", "step_separator", "prompt", "max_length"),
        *("max_tokens_per_micro_batch", "micro_batch_size", "parallel"),
    )

    def __init__(self, path: str | None = None, **options: Any) -> None:
        reading = {key: options.pop(key) for key in self.READING_KEYS if key in options}
        super().__init__(path, **options)
        self.reading = checked_options(RewardModelConfig, reading, self.READING_KEYS)

    def scores(self, batch: "CreditBatch") -> "Tensor":
        """Return each step's score in [-1, 1] on its last token, [rows, tokens], and 0 elsewhere.

        A step that is too long to be read has NaN.
        """
        from prime_megatron.credit.step_rewards import on_step_ends

        batch.require_no_update()
        scored = self.worker.step_rewards(batch.ragged, None)
        return batch.pad(on_step_ends(batch.ragged, scored, scored.scores.masked_fill(~scored.mask, float("nan"))))

    def update(self, batch: "CreditBatch", labels: "Tensor") -> Metrics:
        """Train on each step's chance of being right, which `labels`, [rows, tokens], has on the step's last token.

        A step whose label is NaN is skipped.
        """
        self._require_training()
        return self.worker.learn(batch.ragged, labels[batch.mask])
