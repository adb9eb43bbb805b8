"""What `train` and `eval` read."""

import math
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.config.sources import model_roles
from prime_megatron.credit.roles import Role
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.mix import Mix
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.devices import local_world_size
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.rewards.grading import Grader
from prime_megatron.runs.checkpoints import Checkpoints
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.inputs.models import fetch_command_model, fetch_role_model, with_prm_formats
from prime_megatron.trainer.inputs.reward_sources import (
    check_answers,
    check_process_rewards_are_read,
    check_turns_are_taken,
    files_without_answer_column,
    has_own_grader,
)
from prime_megatron.trainer.inputs.stored_rollouts import check_warm_up


@dataclass(frozen=True)
class Inputs:
    """What `train` reads and checks before it loads a model."""

    config: Config
    """The run's config, with the PRM's own format where the user has set none."""
    warnings: list[str]
    roles: list[Role]
    folders: dict[str, Path]
    """The folder of each role's first weights, by the role's name."""
    tokenizer: Tokenizer
    train: PromptStream
    validation: PromptStream | None
    has_code: bool
    notes: list[str]
    identity: Identity

    @classmethod
    def load(cls, config: Config) -> "Inputs":
        train = Dataset.load(config.data.train_files, config.data)
        if not Checkpoints(config.run.dir).steps():  # a run that is under way cannot change these settings
            check_process_rewards_are_read(config)
            check_turns_are_taken(config)
            check_answers(config, train)
        validation = Dataset.load(config.data.val_files, config.data) if config.data.val_files else None
        train.hold_out(config.data, validation)

        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        TurnFormat(tokenizer, config.prompting, config.rollout)  # refuses a template that has no place for replies
        names, weights = config.data.train_files, config.data.weights
        mix = Mix(names, train.rows_of_entries(len(names)), weights) if weights else None
        stream = PromptStream(train, tokenizer, config.prompting, config.run.seed, mix)
        if not Checkpoints(config.run.dir).steps():
            check_warm_up(config, stream, tokenizer)
        notes = [*train.notes(environment_traits(config.rollout).grades), *stream.notes(), *([mix.note] if mix else [])]
        held_out = validation_stream(validation, tokenizer, config, notes) if validation else None
        notes += [f"Validation: {note}" for note in (held_out.notes() if held_out else ())]

        roles = model_roles(config)
        folders = {role.name: fetch_role_model(role) for role in roles}
        paths = {role.path_key: role.path for role in roles}
        fingerprints = {key: fingerprint(fetch_model(path)) for key, path in paths.items()}
        has_code = train.has_code or bool(validation and validation.has_code)
        fingerprints["data.train_files"] = train.fingerprint
        identity = Identity("train", fingerprints, earlier_data=train.earlier_fingerprints)
        config, warnings = with_prm_formats(config, roles, folders)
        if validation and not has_own_grader(config):
            warnings += [
                f"{name} has no column that is recognised as the answer, so it counts in no held-out figure. Name that "
                "column in data.columns.answer."
                for name in files_without_answer_column(validation)
            ]
        return cls(config, warnings, roles, folders, tokenizer, stream, held_out, has_code, notes, identity)


@dataclass(frozen=True)
class EvalInputs:
    """What `eval` reads and checks before it loads the model."""

    folder: Path
    """The model's folder, or the `files` folder of a model in a checkpoint."""
    tokenizer: Tokenizer
    prompts: PromptStream
    has_code: bool
    notes: list[str]

    @classmethod
    def load(cls, config: Config) -> "EvalInputs":
        dataset = Dataset.load(config.data.val_files, config.data)
        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        notes = dataset.notes(environment_traits(config.rollout).grades)
        prompts = validation_stream(dataset, tokenizer, config, notes)
        notes += prompts.notes()
        return cls(fetch_command_model(config, "eval"), tokenizer, prompts, dataset.has_code, notes)


def validation_stream(dataset: Dataset, tokenizer: Tokenizer, config: Config, notes: list[str]) -> PromptStream:
    """Return the validation prompts in file order, or shuffled if only a sample of them is used."""
    if (config.eval.max_prompts or math.inf) < (sources := len(dataset.rows_by_source)):
        notes.append(f"eval.max_prompts={config.eval.max_prompts} leaves out some of the {sources} validation sources.")
    seed = 0 if config.eval.max_prompts and config.eval.max_prompts < len(dataset) else None
    return PromptStream(dataset, tokenizer, config.prompting.model_copy(update={"shuffle": True}), seed)


def open_grader(config: Config, needs_code: bool) -> Grader:
    grades = environment_traits(config.rollout).grades
    return Grader(config.reward, needs_code=needs_code, ranks_on_node=local_world_size(), environment_grades=grades)
