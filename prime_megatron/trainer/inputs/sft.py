"""What `sft` reads."""

from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.demonstrations import Demonstrations, if_they_have_responses
from prime_megatron.data.examples import ExampleEncoder
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.models.hub import fetch_model
from prime_megatron.runs.checkpoints import Checkpoints
from prime_megatron.trainer.inputs.identity import Identity, supervised_identity
from prime_megatron.trainer.inputs.models import fetch_command_model


@dataclass(frozen=True)
class SftInputs:
    """The checked data and model of an `sft` run."""

    config: Config
    warnings: list[str]
    notes: list[str]
    folder: Path
    encoder: ExampleEncoder
    train: Demonstrations
    validation: Demonstrations | None
    identity: Identity

    @classmethod
    def load(cls, config: Config) -> "SftInputs":
        train, warnings = Demonstrations(config.data.train_files, config.data), []
        validation = if_they_have_responses(config.data.val_files, config.data) if config.data.val_files else None
        if isinstance(validation, str):
            warnings.append(f"There is no held-out loss, since data.val_files have no responses. {validation}")
            validation = None
        train.hold_out()
        notes = train.notes()
        tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
        encoder = ExampleEncoder(tokenizer, config.prompting, config.rollout)
        warnings += encoder.check(train)
        if validation:
            warnings += [f"Validation: {warning}" for warning in encoder.check(validation)]
        lengths = encoder.measure(train)
        if not Checkpoints(config.run.dir).steps():  # a run under way goes on as it began
            lengths.refuse_cutting_by_default(config.data)
        notes += lengths.notes(config.data)
        folder = fetch_command_model(config, "sft")
        identity = supervised_identity(config, "sft", train.fingerprint, train.earlier_fingerprints)
        return cls(config, warnings, notes, folder, encoder, train, validation, identity)
