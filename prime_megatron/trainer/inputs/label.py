"""Loads and checks what `label` reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_megatron.config import Config
from prime_megatron.config.keys import by_dotted_key, usage_of
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.runs.labels import LabelFolder
from prime_megatron.settings.usage import LABEL, REGENERATES
from prime_megatron.trainer.inputs.identity import Identity, with_contents
from prime_megatron.trainer.inputs.models import fetch_command_model
from prime_megatron.trainer.inputs.reward_sources import has_own_grader

# The rows count by their fingerprint, wherever their files are. A round's size does not change what it samples.
_FREE_KEYS = ("data.train_files", "data.val_files", "data.prompts_per_step")
_OWN_FILES = ("reward.function", "rollout.environment", "data.chat_template_file")


@dataclass(frozen=True)
class LabelInputs:
    """The checked prompts and model of `label`, and the folder that it writes."""

    folder: Path
    tokenizer: Tokenizer
    prompts: PromptStream
    has_code: bool
    notes: list[str]
    out: LabelFolder
    identity: dict[str, Any]
    """What the labels depend on, and so what must be unchanged for `label` to continue."""

    @classmethod
    def load(cls, config: Config) -> "LabelInputs":
        dataset = Dataset.load(config.data.train_files, config.data)
        if not has_own_grader(config):
            dataset.require_answers("`label` judges a step by whether its completions reach the answer")
        dataset.hold_out(
            config.data, Dataset.load(config.data.val_files, config.data) if config.data.val_files else None
        )
        folder = fetch_command_model(config, "label")
        tokenizer = Tokenizer(folder)
        TurnFormat(tokenizer, config.prompting, config.rollout)  # refuses a template that has no place for replies
        prompts = PromptStream(dataset, tokenizer, config.prompting, config.run.seed)

        identity = {"model.path": fingerprint(fetch_model(config.model.path)), "data.train_files": dataset.fingerprint}
        for key, value in by_dotted_key(config.model_dump(mode="json")):
            usage = usage_of(key)
            if LABEL in usage.readers and REGENERATES in usage.on_change and key not in _FREE_KEYS:
                identity.setdefault(key, value)
        contents = with_contents(Identity("train", {}), config).contents
        identity |= {f"the contents of {key}": contents[key] for key in _OWN_FILES if key in contents}
        out = LabelFolder(config.run.dir / "label")
        out.read_progress(identity)
        notes = [*dataset.notes(environment_traits(config.rollout).grades), *prompts.notes()]
        return cls(folder, tokenizer, prompts, dataset.has_code, notes, out, identity)
