"""A model on the run's mesh that reads the policy's tokens: the base of the policy and of the sources' models."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from torch import Tensor

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.lora import LoraModel
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.value_adapter import ValueAdapter
from prime_megatron.credit.roles import REFERENCE, Role
from prime_megatron.data.batch import Batch
from prime_megatron.models.tensors import Adapter
from prime_megatron.settings.model import LoraConfig
from prime_megatron.workers.offloader import Offloader

Metrics = dict[str, float]


@dataclass(frozen=True)
class Scoring:
    """What all of a run's language models share. Equal models must see equal packs, or their log-ratio is not 0."""

    runtime: Runtime
    offloader: Offloader
    budget: Budget
    temperature: float


@dataclass(frozen=True)
class Lora:
    """Makes a model that learns an adapter: on another worker's frozen model, or else on one of its own."""

    adapter: Adapter
    seed: int
    base: "LanguageWorker | None" = None

    @classmethod
    def of(cls, config: LoraConfig, path: str, seed: int, base: "LanguageWorker | None" = None) -> "Lora | None":
        folder = Path(path).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else path
        return cls(Adapter(config.rank, config.alpha, name), seed, base) if config.rank else None


class LanguageWorker:
    """Loads the model of a role, with a learner if the role trains, and hands both to the offloader."""

    def __init__(self, role: Role, folder: Path, scoring: Scoring, lora: Lora | None = None) -> None:
        self.role, self.name, self.scoring, self.offloader = role, role.name, scoring, scoring.offloader
        self.model: Model
        if lora:
            if lora.base:
                self.offloader.load_for("scoring", lora.base.name)
            frozen = lora.base.model if lora.base else Model(folder, scoring.runtime, trainable=False)
            if isinstance(frozen, LoraModel):  # the policy, whose own base is shared
                frozen = frozen.base
            self.model = (ValueAdapter if role.head == "value" else LoraModel)(
                frozen, lora.adapter, f"{lora.seed}/{role.name}"
            )
        else:
            trainable = role.optimizer is not None
            self.model = Model(folder, scoring.runtime, trainable=trainable, classify=role.head == "value")
        self.learner = Learner(self.model, role.optimizer) if role.optimizer else None
        self.offloader.add(role, self.model, self.learner)

    def outputs(self, batch: Batch) -> Tensor:
        """Return the log-probs, [tokens]. The reference takes them from the batch if it has scored that already."""
        if self.name == REFERENCE and batch.ref_log_probs is not None:
            return batch.ref_log_probs
        return self.log_probs(batch)

    def log_probs(self, batch: Batch) -> Tensor:
        """Return the responses' log-probs at the sampling temperature, [tokens]."""
        return self.log_probs_of(self.sequences(batch), batch.tokens)

    def sequences(self, batch: Batch) -> Sequences:
        return sequences_of(batch)

    def log_probs_of(self, sequences: Sequences, tokens: Tensor) -> Tensor:
        with self.offloader.phase("scoring", self.name):
            wanted = NextTokens(tokens, self.scoring.temperature)
            return self.model.infer(sequences, self.scoring.budget, wanted)[:, 0].contiguous()


def sequences_of(batch: Batch) -> Sequences:
    """Return the batch as a model's input. A response's last token predicts nothing, and is not fed in."""
    prompts, prompt_of = (
        [each.token_ids for each in batch.prompts],
        [row // batch.n for row in range(len(batch.lengths))],
    )
    if batch.transcripts:
        return Sequences.of_transcripts(prompts, prompt_of, batch.transcripts)
    return Sequences(prompts, prompt_of, [response[:-1] for response in batch.rows(batch.tokens)])


def mean_over_updates(prefix: str, updates: Iterable[Metrics]) -> Metrics:
    """Average the updates' metrics. Skipped ones are counted, and left out of the means unless there are no others."""
    updates, prefix = list(updates), prefix and f"{prefix}/"
    applied = [update for update in updates if math.isfinite(update["loss"] + update["grad_norm"])]
    means = {f"{prefix}{name}": fmean(update[name] for update in applied or updates[:1]) for name in updates[0]}
    return means | {f"{prefix}skipped_updates": len(updates) - len(applied)}
