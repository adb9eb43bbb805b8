"""What can be refused from the config and the models' configs alone, before torch is imported."""

from prime_megatron.architecture import Architecture
from prime_megatron.config import Config
from prime_megatron.errors import UserError
from prime_megatron.hub import fetch_model
from prime_megatron.runs.trackers import require_trackers


def check_before_start(config: Config, command: str, ranks: int) -> None:
    files = "val_files" if command == "eval" else "train_files"
    if not getattr(config.data, files):
        raise UserError(f"data.{files} is required for `{command}`")
    require_trackers(config)
    paths = list(config.model_paths.values()) if command == "train" else [config.model.path]
    policy, *others = (Architecture.from_folder(fetch_model(path, weights=False)) for path in paths)
    if command != "eval":
        for architecture in (policy, *others):
            architecture.check_layout(config.parallel.tensor, config.parallel.pipeline)
        config.parallel.data_parallel_size(ranks)
    if command != "train-prm":
        policy.check_length(config.max_length)
    for reward_model in others if config.reward_model_kind == "implicit" else ():
        reward_model.check_length(config.max_length)
        if reward_model.vocab_size != policy.vocab_size:
            raise UserError(
                "PRIME's reward model scores the policy's tokens, but reward_model.path has a vocabulary of "
                f"{reward_model.vocab_size} and model.path one of {policy.vocab_size}"
            )
