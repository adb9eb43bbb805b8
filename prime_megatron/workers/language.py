"""A language model that scores responses: the reference or a teacher as it is, and the base of the two that learn."""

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
from prime_megatron.data.batch import Batch, ProcessRewards
from prime_megatron.models.tensors import Adapter
from prime_megatron.settings.model import LoraConfig
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.residency import ModelName
from prime_megatron.workers.offloader import Offloader

Metrics = dict[str, float]


@dataclass(frozen=True)
class Scoring:
    """The same for all of a run's language models: PRIME's two must see identical packs, or q is noise and not 0."""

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
    def __init__(
        self,
        name: ModelName,
        folder: Path,
        scoring: Scoring,
        optimizer: OptimizerConfig | None = None,
        lora: Lora | None = None,
    ) -> None:
        self.name, self.scoring, self.offloader = name, scoring, scoring.offloader
        self.model: Model
        if base := lora.base if lora else None:
            self.offloader.load_for("scoring", base.name)
        if lora:
            frozen = base.model if base else Model(folder, scoring.runtime, trainable=False)
            self.model = LoraModel(frozen, lora.adapter, f"{lora.seed}/{name}")
        else:
            self.model = Model(folder, scoring.runtime, trainable=optimizer is not None)
        self.learner = Learner(self.model, optimizer) if optimizer else None
        self.offloader.add(name, self.model, self.learner, base.name if base else None)

    def log_probs(self, batch: Batch) -> Tensor:
        """[tokens], at the sampling temperature."""
        return self.log_probs_of(self.sequences(batch), batch.tokens)

    def sequences(self, batch: Batch) -> Sequences:
        return sequences_of(batch)

    def log_probs_of(self, sequences: Sequences, tokens: Tensor) -> Tensor:
        with self.offloader.phase("scoring", self.name):
            wanted = NextTokens(tokens, self.scoring.temperature)
            return self.model.infer(sequences, self.scoring.budget, wanted)[:, 0].contiguous()


class TeacherWorker(LanguageWorker):
    def process_rewards(self, batch: Batch, lr: float) -> ProcessRewards:
        assert batch.old_log_probs is not None
        rewards = self.log_probs(batch) - batch.old_log_probs
        return ProcessRewards(rewards, metrics={"teacher/kl": -rewards.mean().item()})


def sequences_of(batch: Batch) -> Sequences:
    """A response's last token predicts nothing, and is not fed in."""
    prompts, prompt_of = (
        [each.token_ids for each in batch.prompts],
        [row // batch.n for row in range(len(batch.lengths))],
    )
    if batch.transcripts:
        return Sequences.of_transcripts(prompts, prompt_of, batch.transcripts)
    return Sequences(prompts, prompt_of, [response[:-1] for response in batch.rows(batch.tokens)])


def mean_over_updates(prefix: str, updates: Iterable[Metrics]) -> Metrics:
    """Skipped updates are counted, and are left out of the means unless there are no others."""
    updates = list(updates)
    applied = [update for update in updates if math.isfinite(update["loss"] + update["grad_norm"])]
    means = {f"{prefix}/{name}": fmean(update[name] for update in applied or updates[:1]) for name in updates[0]}
    return means | {f"{prefix}/skipped_updates": len(updates) - len(applied)}
