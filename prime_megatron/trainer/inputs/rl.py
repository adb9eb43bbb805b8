"""What `train` and `eval` read."""

import math
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.mix import Mix
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.devices import local_world_size
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.rewards.grading import Grader
from prime_megatron.runs.checkpoints import Checkpoints
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.inputs.models import fetch_checked_model, with_prm_format
from prime_megatron.trainer.inputs.reward_sources import (
    check_answers,
    check_process_rewards_are_read,
    files_without_answer_column,
)


@dataclass(frozen=True)
class Inputs:
    """Of `train`."""

    config: Config
    """With the PRM's own format, where the user has set none."""
    warnings: list[str]
    folders: dict[str, Path]
    """Of the models, by config key."""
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
            check_answers(config, train)
        validation = Dataset.load(config.data.val_files, config.data) if config.data.val_files else None
        train.hold_out(config.data, validation)

        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        TurnFormat(tokenizer, config.prompting, config.rollout)  # refuses a template that has no place for replies
        names, weights = config.data.train_files, config.data.weights
        mix = Mix(names, train.rows_of_entries(len(names)), weights) if weights else None
        stream = PromptStream(train, tokenizer, config.prompting, config.run.seed, mix)
        notes = [*train.notes(), *stream.notes(), *([mix.note] if mix else [])]
        held_out = validation_stream(validation, tokenizer, config, notes) if validation else None
        notes += [f"Validation: {note}" for note in (held_out.notes() if held_out else ())]

        folders = {key: fetch_checked_model(config, "train", key) for key in config.model_paths}
        fingerprints = {key: fingerprint(fetch_model(name)) for key, name in config.model_paths.items()}
        has_code = train.has_code or bool(validation and validation.has_code)
        fingerprints["data.train_files"] = train.fingerprint
        identity = Identity("train", fingerprints, earlier_data=train.earlier_fingerprints)
        warnings: list[str] = []
        if config.reward_model_kind == "step":
            config, warnings = with_prm_format(config, folders["reward_model.path"])
        if validation and not config.reward.function:
            warnings += [
                f"{name} has no column that is recognised as the answer, so it counts in no held-out figure. Name that "
                "column in data.columns.answer."
                for name in files_without_answer_column(validation)
            ]
        return cls(config, warnings, folders, tokenizer, stream, held_out, has_code, notes, identity)


@dataclass(frozen=True)
class EvalInputs:
    """Of `eval`."""

    folder: Path
    """A model's, or the `files` of one in a checkpoint."""
    tokenizer: Tokenizer
    prompts: PromptStream
    has_code: bool
    notes: list[str]

    @classmethod
    def load(cls, config: Config) -> "EvalInputs":
        dataset = Dataset.load(config.data.val_files, config.data)
        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        notes = dataset.notes()
        prompts = validation_stream(dataset, tokenizer, config, notes)
        notes += prompts.notes()
        return cls(fetch_checked_model(config, "eval", "model.path"), tokenizer, prompts, dataset.has_code, notes)


def validation_stream(dataset: Dataset, tokenizer: Tokenizer, config: Config, notes: list[str]) -> PromptStream:
    """In file order, unless only a sample is used."""
    if (config.eval.max_prompts or math.inf) < (sources := len(dataset.rows_by_source)):
        notes.append(f"eval.max_prompts={config.eval.max_prompts} leaves out some of the {sources} validation sources.")
    seed = 0 if config.eval.max_prompts and config.eval.max_prompts < len(dataset) else None
    return PromptStream(dataset, tokenizer, config.prompting.model_copy(update={"shuffle": True}), seed)


def open_grader(config: Config, needs_code: bool) -> Grader:
    return Grader(config.reward, needs_code=needs_code, ranks_on_node=local_world_size())
