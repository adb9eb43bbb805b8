"""What `train-prm` and `score` read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.stepwise import LabelledSolution, load_stepwise
from prime_megatron.errors import UserError
from prime_megatron.models.files import WeightReader, is_prm
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.trainer.inputs.identity import Identity, supervised_identity
from prime_megatron.trainer.inputs.models import fetch_checked_model, with_prm_format


@dataclass(frozen=True)
class PrmInputs:
    """Of `train-prm`."""

    config: Config
    warnings: list[str]
    folder: Path
    train: Sequence[LabelledSolution]
    validation: Sequence[LabelledSolution]
    identity: Identity

    @classmethod
    def load(cls, config: Config) -> "PrmInputs":
        train = load_stepwise(config.data.train_files)
        validation = load_stepwise(config.data.val_files) if config.data.val_files else []
        folder = fetch_checked_model(config, "train-prm", "model.path")
        content = hashlib.sha256()
        for solution in train:
            content.update(ascii((solution.prompt, list(solution.steps), list(solution.labels))).encode())
        identity = supervised_identity(config, "train-prm", content.hexdigest()[:16])
        return cls(*with_prm_format(config, folder), folder, train, validation, identity)


@dataclass(frozen=True)
class ScoreInputs:
    """Of `score`."""

    config: Config
    warnings: list[str]
    solutions: Sequence[LabelledSolution]
    folder: Path
    reference: Path | None
    """Of an implicit reward model. A step PRM has none."""

    @classmethod
    def load(cls, config: Config) -> "ScoreInputs":
        solutions = load_stepwise(config.data.val_files, needs_labels=False)
        settings, folder = config.reward_model, fetch_model(str(config.reward_model.path))
        if is_prm(folder):
            WeightReader(folder, "prm")
            config, warnings = with_prm_format(config, folder)
            warnings += [f"reward_model.ref_path has no effect: {folder} is a step PRM."] * bool(settings.ref_path)
            return cls(config, warnings, solutions, folder, None)
        both = folder, fetch_model(settings.ref_path or config.model.path)
        folder, reference = (overridden_folder(each, config.model.config_overrides) for each in both)
        if len({WeightReader(each).architecture.vocab_size for each in (folder, reference)}) > 1:
            raise UserError(f"{folder} and its reference, {reference}, have different vocabularies")
        if fingerprint(folder) == fingerprint(reference):
            raise UserError(
                f"{folder} has no score head, so it is read as an implicit reward model, and it equals its reference: "
                "every score would be 0. Set reward_model.ref_path to the model that it was trained against"
            )
        return cls(config, [], solutions, folder, reference)
