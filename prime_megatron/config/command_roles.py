"""The models that each command loads."""

from prime_megatron.config.schema import Config
from prime_megatron.config.sources import model_roles
from prime_megatron.credit.roles import POLICY, Role


def command_roles(config: Config, command: str) -> list[Role]:
    """List the roles of `train`, or the one model that another command names. `score` of a function has none."""
    if command == "train":
        return model_roles(config)
    if command == "score":
        return [] if config.reward_model.function else [scorer_role(config)]
    if command == "train-prm":
        return [trained_prm_role(config)]
    model = config.model
    return [Role(POLICY, "model.path", model.path, config.parallel, config_overrides=model.config_overrides)]


def scorer_role(config: Config) -> Role:
    """Describe the model that `score` runs as a step PRM. Only its weights tell whether it is an implicit one."""
    settings = config.reward_model
    layout, key = (settings.parallel, "reward_model.parallel") if settings.parallel else (config.parallel, "parallel")
    return Role("reward_model", "reward_model.path", str(settings.path), layout, key, head="step", reading=settings)


def trained_prm_role(config: Config) -> Role:
    """Describe the PRM that `train-prm` makes from `model.path`."""
    return Role(
        "reward_model",
        "model.path",
        config.model.path,
        config.parallel,
        head="step",
        optimizer=config.prm_training,
        config_overrides=config.model.config_overrides,
        reading=config.reward_model,
    )
