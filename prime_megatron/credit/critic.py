"""PPO's source: a value model learns to foretell the score, and GAE turns its values into advantages."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from prime_megatron.credit.models import Rows, TrainingConfig, ValueModel
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import CreditSource
from prime_megatron.errors import UserError
from prime_megatron.settings.usage import FREE

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch


class CriticConfig(TrainingConfig):
    path: str | None = None
    lr: Annotated[NonNegativeFloat, FREE] = 5e-6
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    length_alpha: PositiveFloat | None = None
    """If set, a response of L tokens has a λ of 1 - 1/(αL), in place of `gae_lambda`."""
    bounds: list[float] | None = Field(default=[0.0, 1.0], min_length=2, max_length=2)
    """The lowest and the highest score. The head is a sigmoid between them. None: it is linear, with a squared loss."""
    critic_only_steps: NonNegativeInt = 15
    whiten: bool = True


class Critic(CreditSource):
    """Gives each token the generalised advantage estimate of a value model that it trains on the scores."""

    OPTIONS = tuple(CriticConfig.model_fields)
    needs_answers = True

    def __init__(self, **options: Any) -> None:
        self.settings = settings = checked_options(CriticConfig, options, self.OPTIONS)
        self.model = ValueModel(settings.path, **settings.model_dump(include=set(TrainingConfig.model_fields)))

    def conflicts(self) -> Iterable[str]:
        settings = self.settings
        if settings.length_alpha and settings.gae_lambda < 1:
            yield "gae_lambda and length_alpha both set λ; keep one"
        if settings.bounds and settings.bounds[0] >= settings.bounds[1]:
            yield "bounds are the lowest and then the highest score, such as [0, 1]"

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        import torch

        from prime_megatron.algorithms.common import whiten
        from prime_megatron.algorithms.gae import compute_gae, length_adapted_lambdas

        settings, scores, mask = self.settings, self._checked_scores(batch), batch.mask
        values = self.model.values(batch)
        if settings.bounds:
            values = settings.bounds[0] + (settings.bounds[1] - settings.bounds[0]) * values.sigmoid()
        targets = scores[:, None].expand_as(values)[mask]
        self.log(value_mean=values[mask].mean())
        if has_signal := bool((scores != scores[0]).any()):
            self.log(explained_variance=1 - (targets - values[mask]).var() / targets.var())

        # Counted in the model's own updates, so that a critic which a branch adds is warmed up too.
        groups = len(scores) // batch.n
        updates_per_step = settings.epochs * math.ceil(groups / (settings.prompts_per_update or groups))
        self.is_warming_up = self.model.updates < settings.critic_only_steps * updates_per_step
        if self.is_warming_up or not has_signal:  # with equal scores, the advantages would be the critic's errors
            return torch.zeros_like(values)
        if settings.length_alpha:
            lambdas = length_adapted_lambdas(mask.sum(1), settings.length_alpha)
        else:
            lambdas = torch.full_like(scores, settings.gae_lambda)
        advantages = compute_gae(values, scores, mask, lambdas)
        return whiten(advantages, mask) if settings.whiten else advantages

    def learn(self, batch: "CreditBatch") -> None:
        """Move the value before each token towards its response's score. Every token of the step weighs the same."""
        import torch.nn.functional as F

        bounds, scores = self.settings.bounds, self._checked_scores(batch)
        targets = (scores - bounds[0]) / (bounds[1] - bounds[0]) if bounds else scores
        mean_length = batch.mask.sum().item() / len(scores)

        def loss(outputs: "Tensor", rows: Rows) -> "Tensor":
            wanted = rows.take(targets)[:, None].expand_as(outputs)
            if bounds:
                losses = F.binary_cross_entropy_with_logits(outputs, wanted, reduction="none")
            else:
                losses = (outputs - wanted).square() / 2
            return (losses * rows.mask).sum(1) / mean_length

        self.log(**self.model.update(batch, loss))

    def _checked_scores(self, batch: "CreditBatch") -> "Tensor":
        scores, bounds = batch.scores, self.settings.bounds
        if bounds and (outside := scores[(scores < bounds[0] - 1e-6) | (scores > bounds[1] + 1e-6)]).numel():
            raise UserError(
                f"A response has the score {outside[0]:g}, which is outside the critic's bounds {bounds}. Set its "
                "`bounds` to the lowest and the highest score, with any length penalty, or to null for a linear head"
            )
        return scores
