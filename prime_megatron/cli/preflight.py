"""Refuses what the config and the models' config.json show to be wrong, before torch is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prime_megatron.cli.shape_checks import check_shapes, shape_of
from prime_megatron.config import Config, load_config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.config.loading import presets
from prime_megatron.config.sources import create_sources
from prime_megatron.credit.prm import StepPrm
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.hub import fetch_model
from prime_megatron.recipes.arguments import advantages_of
from prime_megatron.runs.checkpoints import MANIFEST, Checkpoints, named_checkpoint, read_manifest
from prime_megatron.runs.trackers import require_trackers
from prime_megatron.settings.hooks import ARGUMENTS, load_hook
from prime_megatron.settings.vllm_options import check_vllm_options
from prime_megatron.support.user_code import file_of

_GENERATING = ("train", "eval", "label")


def config_for(command: str, name: str, overrides: Sequence[str]) -> Config:
    """Load a command's config. `eval` also takes a run's folder or a checkpoint, as the config or `model.path`."""
    path = Path(name).expanduser()
    if command != "eval":
        return load_config(name, overrides, needs_policy=command != "score")
    if path.is_dir() and (name not in presets() or (path / "config.yaml").exists()):
        run = path.absolute().parents[1] if (path / MANIFEST).exists() else path
        saved = (
            path / "config.yaml" if (path / "config.yaml").exists() else read_manifest(named_checkpoint(path)).config
        )
        own = [f"run.dir={run if Checkpoints(run).steps() else path}", f"model.path={path}"]
        reference = load_config(saved).model.path  # of an implicit reward model, whatever is evaluated
        config = load_config(saved, [*own, *overrides])
    else:
        config = load_config(name, overrides)
        reference = None
    changes: dict[str, Any] = {"model": config.model.model_copy(update={"path": _policy_in(config.model.path)})}
    if reference and not config.reward_model.ref_path and config.reward_model.format == "implicit":
        changes["reward_model"] = config.reward_model.model_copy(update={"ref_path": reference})
    return config.model_copy(update=changes)


def _policy_in(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "config.json").exists() or not any(
        (path / each).exists() for each in (MANIFEST, "checkpoints", "FINISHED")
    ):
        return name
    if (path / "FINISHED").exists() and (path / "model").is_dir():
        return str(path / "model")
    checkpoint = named_checkpoint(path)
    if "policy" not in read_manifest(checkpoint).learners:
        raise UserError(f"{path} holds a step PRM, which cannot generate text. `score` evaluates one")
    return str(checkpoint / "policy" / "files")


def check_before_start(config: Config, command: str, ranks: int) -> None:
    check_settings(config, command)
    roles = command_roles(config, command)
    paths = dict.fromkeys(role.path for role in roles)
    configs = {path: read_model_config(fetch_model(path, weights=False)) for path in paths}
    shapes = {role.name: shape_of(role, configs[role.path]) for role in roles}
    check_shapes(config, command, ranks, shapes)


def check_settings(config: Config, command: str) -> None:
    files = "val_files" if command in ("eval", "score") else "train_files"
    if not getattr(config.data, files):
        raise UserError(f"data.{files} is required for `{command}`")
    if command == "score" and not (config.reward_model.path or config.reward_model.function):
        raise UserError("reward_model.path is required for `score`, or else reward_model.function")
    if command == "train-prm" and config.lora.rank:
        raise UserError("`train-prm` does not support LoRA; set lora.rank=0")
    if command == "train" and config.reward_model.parallel and config.recipe.reward_model in ("implicit", "teacher"):
        raise UserError(
            f"reward_model.parallel is for a step PRM. Under {config.algorithm.name} the reward model is compared with "
            "another model token by token, and has to round as that one does; set reward_model.parallel=null"
        )
    require_trackers(config.tracking)
    if command in _GENERATING and config.rollout.engine != "embedded":
        check_vllm_options(config.rollout)
    in_other_processes = {"reward.function": config.reward.function, "rollout.environment": config.rollout.environment}
    for key, reference in in_other_processes.items() if command in _GENERATING else ():
        if (file := file_of(reference or "")) and not file.is_file():
            raise UserError(f"{key}: there is no file {file}")
    if command == "train":
        check_own_code(config)


def check_own_code(config: Config) -> None:
    """Import the user's functions and check their signatures. `reward.function` is left to the grading processes."""
    advantages_of(config.recipe, f"algorithm.name ({config.algorithm.name})")
    for key, reference in config.own_code.items():
        if key in ARGUMENTS:
            load_hook(key, reference)
    for each in create_sources(config):
        if isinstance(each.source, StepPrm) and each.source.settings.function:
            load_hook("reward_model.function", each.source.settings.function)
