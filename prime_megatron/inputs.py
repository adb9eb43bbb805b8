"""What an RL run reads. The data is checked in full before any weights are fetched."""

from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.hub import check_weight_files, fetch_model, fingerprint
from prime_megatron.rewards.grading import Grader
from prime_megatron.world import local_world_size


@dataclass(frozen=True)
class Inputs:
    folder: Path
    tokenizer: Tokenizer
    train: PromptStream
    validation: PromptStream | None
    has_code: bool
    notes: list[str]
    identity: dict[str, str]
    """Fingerprints of what a resumed run must find unchanged, by config key."""

    @classmethod
    def load(cls, config: Config) -> "Inputs":
        train = Dataset.load(config.data.train_files, config.data)
        if config.algorithm.name in ("prime", "dapo") and not config.reward.function:
            train.require_answers(f"{config.algorithm.name.upper()} learns from outcomes")
        validation = Dataset.load(config.data.val_files, config.data) if config.data.val_files else None

        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        stream = PromptStream(train, tokenizer, config.data, config.run.seed)
        held_out = validation_stream(validation, tokenizer, config) if validation else None
        notes = [*train.notes(validation), *stream.notes()]
        notes += [f"Validation: {note}" for note in (held_out.notes() if held_out else ())]

        folders = {key: fetch_model(path) for key, path in config.model_paths.items()}
        for folder in folders.values():
            check_weight_files(folder)
        identity = {key: fingerprint(folder) for key, folder in folders.items()}
        has_code = train.has_code or bool(validation and validation.has_code)
        identity["data.train_files"] = train.fingerprint
        return cls(folders["model.path"], tokenizer, stream, held_out, has_code, notes, identity)


def validation_stream(dataset: Dataset, tokenizer: Tokenizer, config: Config) -> PromptStream:
    """In file order, unless only a sample is used."""
    seed = 0 if config.eval.max_prompts and config.eval.max_prompts < len(dataset) else None
    return PromptStream(dataset, tokenizer, config.data.model_copy(update={"shuffle": True}), seed)


def open_grader(config: Config, needs_code: bool) -> Grader:
    return Grader(config.reward, needs_code=needs_code, ranks_on_node=local_world_size())
