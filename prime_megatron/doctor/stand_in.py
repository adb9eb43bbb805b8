"""Stands in for a config's source of credit in `doctor`'s steps, with a tiny model for each one that it declares.

The source's own code cannot run there, since it names full-size models and may expect real questions.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_megatron.config import Config
from prime_megatron.config.sources import create_sources
from prime_megatron.credit.models import LanguageModel, Rows, SourceModel, StepModel, ValueModel
from prime_megatron.credit.monte_carlo import MonteCarlo
from prime_megatron.credit.source import CreditSource

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch

LANGUAGE_FOLDER, STEP_FOLDER = "policy", "step-model"
GRAD_NORM_SUFFIX = "_grad_norm"


class StandIn(CreditSource):
    """Runs each of its models, and updates those that train. `folder` holds their random weights."""

    def __init__(self, models: dict[str, dict[str, Any]], folder: str = "") -> None:
        for attribute, described in models.items():
            setattr(self, attribute, _declare(Path(folder), **described))

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        total = batch.log_probs.clone()
        for model in self.models.values():
            if isinstance(model, LanguageModel):
                total += model.log_probs(batch)
            elif isinstance(model, ValueModel):
                total += model.values(batch)
            elif isinstance(model, StepModel):
                total += model.scores(batch)
        return total

    def learn(self, batch: "CreditBatch") -> None:
        def distance_from_one(outputs: "Tensor", rows: Rows) -> "Tensor":
            return ((outputs - 1).square() * rows.mask).sum(1)

        for attribute, model in self.models.items():
            if model.training is None:
                continue
            if isinstance(model, StepModel):
                metrics = model.update(batch, batch.mask.float())
            else:
                assert isinstance(model, LanguageModel | ValueModel)
                metrics = model.update(batch, distance_from_one)
            self.log(**{attribute + GRAD_NORM_SUFFIX: metrics["grad_norm"]})


def stand_ins(config: Config) -> dict[str, dict[str, Any]]:
    """Return a `credit` section with a stand-in for each source in this config's. Monte Carlo values need none."""
    section: dict[str, dict[str, Any]] = {}
    for named in create_sources(config):
        if named.name and isinstance(named.source, MonteCarlo):
            section[named.name] = {"source": "monte_carlo", "completions": 2, "max_cuts": 2}
        elif named.name:
            models = {attribute: _describe(model) for attribute, model in named.source.models.items()}
            section[named.name] = {"source": f"{__name__}:{StandIn.__name__}", "weight": 0.01, "models": models}
    return section


def _describe(model: SourceModel) -> dict[str, Any]:
    described = {"head": model.head, "trains": model.training is not None, "has_path": model.path is not None}
    if isinstance(model, StepModel) and model.reading.parallel:
        return described | {"parallel": model.reading.parallel.model_dump()}
    return described


def _declare(folder: Path, head: str, trains: bool, has_path: bool, **reading: Any) -> SourceModel:
    training = {"lr": 1e-3} if trains else {}
    if head == "step":
        return StepModel(str(folder / STEP_FOLDER), **reading, **training)
    kind = LanguageModel if head == "language" else ValueModel
    return kind(str(folder / LANGUAGE_FOLDER) if has_path else None, **training)
