"""Loads and checks what `train-prm` and `score` read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.config.command_roles import scorer_role, trained_prm_role
from prime_megatron.data.held_out import held_out_names, held_out_note
from prime_megatron.data.stepwise import LabelledSolution, load_stepwise
from prime_megatron.errors import NotFetched, UserError
from prime_megatron.models.files import WeightReader, score_head
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.prm_format import own_format
from prime_megatron.runs.implicit_reference import trained_against
from prime_megatron.settings.hooks import load_hook
from prime_megatron.trainer.inputs.identity import Identity, supervised_identity
from prime_megatron.trainer.inputs.models import fetch_role_model, with_prm_formats


@dataclass(frozen=True)
class PrmInputs:
    """The checked data and model of `train-prm`."""

    config: Config
    warnings: list[str]
    folder: Path
    train: Sequence[LabelledSolution]
    validation: Sequence[LabelledSolution]
    identity: Identity
    left_out: frozenset[int]
    """The training solutions that are held out too, with the same question and steps."""
    notes: list[str]

    @classmethod
    def load(cls, config: Config) -> "PrmInputs":
        train = load_stepwise(config.data.train_files)
        validation = load_stepwise(config.data.val_files) if config.data.val_files else []
        role = trained_prm_role(config)
        folder = fetch_role_model(role)
        names = held_out_names(config.data)
        held_out = {(each.prompt, *each.steps) for each in load_stepwise(names)} if names else set()
        content, left_out = hashlib.sha256(), set()
        for index, solution in enumerate(train):
            content.update(ascii((solution.prompt, list(solution.steps), list(solution.labels))).encode())
            if (solution.prompt, *solution.steps) in held_out:
                left_out.add(index)
        notes = [held_out_note(len(left_out), len(train))] if left_out else []
        identity = supervised_identity(config, "train-prm", content.hexdigest()[:16])
        config, warnings = with_prm_formats(config, [role], {role.name: folder})
        return cls(config, warnings, folder, train, validation, identity, frozenset(left_out), notes)


@dataclass(frozen=True)
class ScoreInputs:
    """The checked solutions and reward model of `score`."""

    config: Config
    warnings: list[str]
    solutions: Sequence[LabelledSolution]
    folder: Path | None
    """None when `reward_model.function` scores the steps."""
    reference: Path | None
    """The folder of an implicit reward model's reference. A step PRM has none."""

    @classmethod
    def load(cls, config: Config) -> "ScoreInputs":
        solutions = load_stepwise(config.data.val_files, needs_labels=False)
        settings = config.reward_model
        if settings.function:
            load_hook("reward_model.function", settings.function)
            return cls(config, [], solutions, None, None)
        folder = fetch_model(str(settings.path))
        if settings.format == "implicit" and score_head(folder):
            raise UserError(f"{folder} has a score head, so it is a step PRM; leave reward_model.format at auto")
        if settings.format == "implicit" or (settings.format == "auto" and not own_format(folder)):
            return cls(config, [], solutions, *_with_reference(config, folder))
        role = scorer_role(config)
        config, warnings = with_prm_formats(config, [role], {role.name: fetch_role_model(role)})
        warnings += [f"reward_model.ref_path has no effect: {folder} is a step PRM."] * bool(settings.ref_path)
        return cls(config, warnings, solutions, folder, None)


def _with_reference(config: Config, folder: Path) -> tuple[Path, Path]:
    """Return the folders of an implicit reward model and of its reference. Any other language model is refused."""
    settings = config.reward_model
    name = settings.ref_path or trained_against(folder)
    if not name and settings.format != "implicit":
        raise UserError(
            f"{settings.path} is a language model with no score head, and no PRIME run's reward model, so its scores "
            "would mean nothing. If it is an implicit PRM, set reward_model.ref_path to the model that it was trained "
            "against. If it judges steps with + and -, set reward_model.format to math_shepherd or rlhflow"
        )
    try:
        reference = fetch_model(name or config.model.path)
    except NotFetched:
        raise
    except UserError as error:
        raise UserError(
            f"{settings.path} needs its reference, which reward_model.ref_path can name: {error}"
        ) from error
    folder, reference = (overridden_folder(each, config.model.config_overrides) for each in (folder, reference))
    if len({WeightReader(each).architecture.vocab_size for each in (folder, reference)}) > 1:
        raise UserError(f"{folder} and its reference, {reference}, have different vocabularies")
    if fingerprint(folder) == fingerprint(reference):
        raise UserError(
            f"{folder} is read as an implicit reward model, and it equals its reference: every score would be 0. "
            "Set reward_model.ref_path to the model that it was trained against"
        )
    return folder, reference
