"""What each command reads. The data is checked in full before any weights are fetched."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.demonstrations import Demonstrations, NoResponse
from prime_megatron.data.mix import Mix
from prime_megatron.data.stepwise import LabelledSolution, load_stepwise
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.devices import local_world_size
from prime_megatron.errors import UserError
from prime_megatron.models.files import ModelUse, WeightReader, is_prm
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.prm_format import follow_format
from prime_megatron.recipes import Dapo, Prime
from prime_megatron.rewards.grading import Grader
from prime_megatron.runs.checkpoints import Command, is_checkpoint_model


@dataclass(frozen=True)
class Identity:
    """What a resumed run must find unchanged."""

    command: Command
    fingerprints: dict[str, str]
    """By config key."""
    data_files: Sequence[Path] = ()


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
        if isinstance(config.recipe, Prime | Dapo) and not config.reward.function:
            train.require_answers(f"{config.algorithm.title} learns from outcomes")
        validation = Dataset.load(config.data.val_files, config.data) if config.data.val_files else None

        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        TurnFormat(tokenizer, config.prompting, config.rollout)  # refuses a template that has no place for replies
        names, weights = config.data.train_files, config.data.weights
        mix = Mix(names, train.rows_of_entries(len(names)), weights) if weights else None
        stream = PromptStream(train, tokenizer, config.prompting, config.run.seed, mix)
        notes = [*train.notes(validation), *stream.notes(), *([mix.note] if mix else [])]
        held_out = validation_stream(validation, tokenizer, config, notes) if validation else None
        notes += [f"Validation: {note}" for note in (held_out.notes() if held_out else ())]

        folders = {key: fetch_checked_model(config, "train", key) for key in config.model_paths}
        fingerprints = {key: fingerprint(fetch_model(name)) for key, name in config.model_paths.items()}
        has_code = train.has_code or bool(validation and validation.has_code)
        identity = Identity("train", fingerprints | {"data.train_files": train.fingerprint}, train.paths)
        warnings: list[str] = []
        if config.reward_model_kind == "step":
            config, warnings = with_prm_format(config, folders["reward_model.path"])
        return cls(config, warnings, folders, tokenizer, stream, held_out, has_code, notes, identity)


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
        identity = _supervised_identity(config, "train-prm", content.hexdigest()[:16])
        return cls(*with_prm_format(config, folder), folder, train, validation, identity)


@dataclass(frozen=True)
class SftInputs:
    """Of `sft`."""

    config: Config
    warnings: list[str]
    folder: Path
    tokenizer: Tokenizer
    end_token: int
    train: Demonstrations
    validation: Demonstrations | None
    identity: Identity

    @classmethod
    def load(cls, config: Config) -> "SftInputs":
        all_turns = config.rollout.max_turns > 1
        train, validation, warnings = Demonstrations(config.data.train_files, config.data, all_turns), None, []
        try:
            validation = (
                Demonstrations(config.data.val_files, config.data, all_turns) if config.data.val_files else None
            )
        except UserError as error:
            if not isinstance(error.__cause__, NoResponse):
                raise
            warnings.append(f"There is no held-out loss, since data.val_files have no responses. {error}")
        folder = fetch_checked_model(config, "sft", "model.path")
        tokenizer = Tokenizer(folder)
        end_token = min(tokenizer.stop_ids, key=lambda token: (token != tokenizer.hf.eos_token_id, token), default=None)
        if end_token is None:
            raise UserError(f"{config.model.path} has no end-of-sequence token, so it cannot learn to stop")
        identity = _supervised_identity(config, "sft", train.fingerprint)
        return cls(config, warnings, folder, tokenizer, end_token, train, validation, identity)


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


def fetch_checked_model(config: Config, command: str, key: str) -> Path:
    """The folder of the model under this config key, once its tensors' names and shapes suit the command."""
    use: ModelUse = "new_prm" if command == "train-prm" else "language"
    if key == "reward_model.path" and config.reward_model_kind == "step":
        use = "prm"
    if command == "score":
        return fetch_model(str(config.reward_model.path))
    folder = fetch_model(config.model_paths[key])
    if command == "eval" and is_checkpoint_model(folder):
        return folder
    WeightReader(folder, use)
    return overridden_folder(folder, config.overrides_of(key))


def _supervised_identity(config: Config, command: Command, data: str) -> Identity:
    return Identity(command, {"model.path": fingerprint(fetch_model(config.model.path)), "data.train_files": data})


def with_prm_format(config: Config, folder: Path) -> tuple[Config, list[str]]:
    settings, warnings = follow_format(config.reward_model, folder)
    return config.model_copy(update={"reward_model": settings}), warnings


def validation_stream(dataset: Dataset, tokenizer: Tokenizer, config: Config, notes: list[str]) -> PromptStream:
    """In file order, unless only a sample is used."""
    if (config.eval.max_prompts or math.inf) < (sources := len(dataset.rows_by_source)):
        notes.append(f"eval.max_prompts={config.eval.max_prompts} leaves out some of the {sources} validation sources.")
    seed = 0 if config.eval.max_prompts and config.eval.max_prompts < len(dataset) else None
    return PromptStream(dataset, tokenizer, config.prompting.model_copy(update={"shuffle": True}), seed)


def open_grader(config: Config, needs_code: bool) -> Grader:
    return Grader(config.reward, needs_code=needs_code, ranks_on_node=local_world_size())
