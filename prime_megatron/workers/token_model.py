"""The models of a source of credit that give a number for each token: language models and value models."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.backend.model import NextTokens
from prime_megatron.backend.packing import Pack
from prime_megatron.credit.models import RowLoss
from prime_megatron.credit.roles import Role
from prime_megatron.data.batch import Batch, row_mask
from prime_megatron.errors import UserError
from prime_megatron.kernels.transfer import to_device
from prime_megatron.models.prm_format import VALUE_MODEL_KEY
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.workers.language import LanguageWorker, Lora, Metrics, Scoring, mean_over_updates, sequences_of

LearningRate = Callable[[OptimizerConfig], float]
"""From an optimizer's settings to its rate at the current step."""


class LossRows:
    """Implements `Rows`, for the rows `own` of one update's `batch`, which starts at `first_row` of the step's."""

    def __init__(self, batch: Batch, own: Sequence[int], first_row: int, device: torch.device) -> None:
        self._batch, self._own, self._device = batch, list(own), device
        self._host_mask = row_mask(batch.lengths[self._own])
        self.numbers = [first_row + row for row in own]
        self.lengths: list[int] = batch.lengths[self._own].tolist()
        self.mask = to_device(self._host_mask.clone(), device)

    def take(self, values: Tensor) -> Tensor:
        if not isinstance(values, Tensor) or values.dim() == 0 or len(values) <= max(self.numbers):
            raise UserError("rows.take needs a tensor of the whole batch, which is [rows] or [rows, tokens]")
        own = values[self.numbers]
        return to_device(own if own.dim() == 1 else own[:, : max(self.lengths)], self._device)

    def take_tokens(self, values: Tensor) -> Tensor:
        places = self._batch.offsets[self._own][:, None] + torch.arange(max(self.lengths))
        return to_device(values[places * self._host_mask].where(self._host_mask, 0), self._device)

    def pad(self, values: Tensor) -> Tensor:
        """Lay these rows' [tokens] out as [rows, tokens], by index: a mask would make the host wait for a GPU."""
        return values.new_zeros(self.mask.numel()).index_copy(0, self._places, values).view(self.mask.shape)

    @cached_property
    def _places(self) -> Tensor:
        return to_device(self._host_mask.flatten().nonzero()[:, 0], self._device)


class TokenModelWorker(LanguageWorker):
    """Implements `TokenWorker`. A value is the second logit of a two-class head less the first."""

    def __init__(
        self, role: Role, folder: Path, scoring: Scoring, learning_rate: LearningRate, lora: Lora | None = None
    ) -> None:
        super().__init__(role, folder, scoring, lora)
        self._learning_rate = learning_rate
        if role.head == "value":
            self.model.config_changes = {**self.model.config_changes, VALUE_MODEL_KEY: True}

    def outputs(self, batch: Batch) -> Tensor:
        if self.role.head == "language":
            return super().outputs(batch)
        with self.offloader.phase("scoring", self.name):
            return self._of_head(self.model.infer(sequences_of(batch), self.scoring.budget))

    def learn(self, batch: Batch, loss: RowLoss) -> Metrics:
        # A trial call, so that a field of the batch which needs a pass is computed now, and not inside a pack.
        first = LossRows(batch, [0], 0, torch.device("cpu"))
        self._checked(loss(torch.zeros(first.mask.shape), first), 1, needs_gradient=False)
        parts = list(batch.parts(self.role.prompts_per_update)) * self.role.epochs
        return self.summarize([self.update(part, loss, rows.start) for part, rows, _ in parts])

    def update(self, batch: Batch, loss: RowLoss, first_row: int = 0) -> Metrics:
        assert self.learner and self.role.optimizer
        count = len(batch.lengths)

        def row_losses(outputs: Tensor, own: Sequence[int]) -> Tensor:
            rows = LossRows(batch, own, first_row, outputs.device)
            return self._checked(loss(rows.pad(self._of_head(outputs)), rows), len(own), outputs.requires_grad)

        def pack_loss(outputs: Tensor, pack: Pack) -> Tensor:
            return row_losses(outputs, pack.rows).sum() / count if pack.rows else outputs.sum()

        wanted = NextTokens(batch.tokens, self.scoring.temperature) if self.role.head == "language" else None
        with self.offloader.phase("reward_update", self.name):
            outputs = self.learner.backward(sequences_of(batch), self.scoring.budget, wanted, pack_loss)
            # Once more on the host, so that every rank has the same figure, however the update was split.
            losses = [row_losses(outputs[tokens], range(count)[rows]) for _, rows, tokens in batch.padded_parts()]
            mean = (torch.cat(losses).sum() / count).item()
            return {"loss": mean, "grad_norm": self.learner.step(mean, self._learning_rate(self.role.optimizer))}

    def summarize(self, updates: Sequence[Metrics]) -> Metrics:
        assert self.role.optimizer
        return mean_over_updates("", updates) | {"lr": self._learning_rate(self.role.optimizer)}

    def _of_head(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0] if self.role.head == "language" else outputs[:, 1] - outputs[:, 0]

    def _checked(self, losses: object, rows: int, needs_gradient: bool) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape != (rows,):
            found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise UserError(f"The loss of {self.name} must return one number for each of its {rows} rows, not {found}")
        if needs_gradient and not losses.requires_grad:
            raise UserError(f"The loss of {self.name} has no gradient with respect to the model's outputs")
        return losses
