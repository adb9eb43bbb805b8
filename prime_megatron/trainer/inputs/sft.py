"""What `sft` reads."""

from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.demonstrations import Demonstrations, NoResponse
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.trainer.inputs.identity import Identity, supervised_identity
from prime_megatron.trainer.inputs.models import fetch_checked_model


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
        identity = supervised_identity(config, "sft", train.fingerprint)
        return cls(config, warnings, folder, tokenizer, end_token, train, validation, identity)
