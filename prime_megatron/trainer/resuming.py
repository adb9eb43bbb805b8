"""Which checkpoint a run continues from, and whether its config may."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch.distributed as dist

from prime_megatron import __version__
from prime_megatron.config import Config
from prime_megatron.config.data import DataConfig
from prime_megatron.config.loading import by_dotted_key, config_keys
from prime_megatron.config.unused import is_used
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import UserError
from prime_megatron.rollout.carry import oldest_position
from prime_megatron.runs.checkpoints import (
    CARRIED,
    MANIFEST,
    Checkpoints,
    Damaged,
    Manifest,
    named_checkpoint,
    read_manifest,
)
from prime_megatron.runs.integrity import find_damage
from prime_megatron.trainer.inputs.identity import Identity

# Changing one of these would make the rest of the run another experiment.
FIXED_KEYS = (
    "run.seed",
    "rollout.n",
    "model.config_overrides.rope*",
    "lora.*",
    "data.shuffle",
    "data.weights",
    "algorithm.*",
    "actor.loss",
    "actor.loss_agg_mode",
    "actor.clip_ratio*",
    "actor.cispo_ratio_cap",
    "reward_model.function",
    "reward_model.update",
    "reward_model.loss_type",
    "reward_model.beta_train",
    "reward_model.prime_*",
    "reward_model.credit_assignment",
    "prm_training.head_steps",
)
# Carried groups were drawn, generated and graded under these.
CARRY_KEYS = (
    "run.seed",
    "data.*",
    "rollout.n",
    "rollout.temperature",
    "rollout.top_*",
    "rollout.stop",
    "rollout.router_replay",
    "rollout.environment",
    "rollout.max_turns",
    "rollout.tool_format",
    "rollout.*reply_*",
    "rollout.ignore_eos",
    "rollout.max_staleness",
    "algorithm.*filter*",
    "algorithm.accuracy_*",
    "algorithm.oversample_factor",
    "reward.function",
    "reward.kwargs*",
    "reward.wrong_score",
    "reward.all_or_nothing",
)


def newest_checkpoint(checkpoints: Checkpoints, warn: Callable[[str], None], heartbeat: Heartbeat) -> Manifest | None:
    """On every rank. Rank 0 goes through the checkpoints, and all ranks verify a share of each one's tensors."""

    def damage(step: int) -> str | None:
        return _damage(checkpoints.path(step), heartbeat)

    if dist.get_rank() == 0:
        return gather(checkpoints.newest(warn, lambda step: damage(gather(step)[0])))[0]
    while isinstance(told := gather(None)[0], int):
        damage(told)
    return told


def check_continues(manifest: Manifest, config: Config, identity: Identity) -> list[str]:
    """Refuse a changed model, dataset or algorithm. Returns the other changes."""
    if manifest.command != identity.command:
        raise UserError(
            f"{config.run.dir} holds a run of `{manifest.command}`; choose another run.dir for `{identity.command}`"
        )
    now, changes = dict(by_dotted_key(config.model_dump(mode="json"))), _changes(manifest, config)
    fixed = [key for key in changes if any(fnmatch(key, pattern) for pattern in FIXED_KEYS)]
    refused = [changes[key] for key in fixed if identity.command != "train" or is_used(config, key)]
    for key in sorted(manifest.identity.keys() | identity.fingerprints.keys()):
        if manifest.identity.get(key) == identity.fingerprints.get(key):
            continue
        if key == "data.train_files" and key not in changes and _only_read_differently(manifest, config, identity):
            changes[key] = f"{key}: the files are the same, but version {manifest.version} read some rows differently"
        else:
            refused.append(changes.get(key, f"{key}: {now.get(key)!r}") + " (the contents differ)")
    if refused:
        raise UserError(
            f"{config.run.dir} holds a run of {manifest.step} steps with other settings:\n  "
            + "\n  ".join(refused)
            + "\nRestore them to continue it. To go on from its checkpoint with these settings, choose another run.dir "
            f"and set run.start_from={config.run.dir}."
        )
    return [line for key, line in changes.items() if key != "run.dir"]


def branch_point(
    config: Config, identity: Identity, heartbeat: Heartbeat | None = None
) -> tuple[Manifest, Path, list[str]]:
    """The checkpoint of `run.start_from`, as this run takes it up, and the changed settings.

    With a `heartbeat`, all ranks call this and verify its tensors.
    """
    assert config.run.start_from
    path = named_checkpoint(config.run.start_from.expanduser())
    manifest, changes = read_manifest(path), []
    if heartbeat and (problem := _damage(path, heartbeat)):
        raise Damaged(path, problem)
    if manifest.command != identity.command:
        raise UserError(f"run.start_from: {path} is of `{manifest.command}`; name its exported model in model.path")
    same = {key for key, fingerprint in identity.fingerprints.items() if manifest.identity.get(key) == fingerprint}
    if "model.path" not in same:
        raise UserError(
            f"run.start_from: {path} was trained from {manifest.config['model']['path']}, which is its reference and "
            f"has other weights than model.path ({config.model.path})"
        )
    changed = _changes(manifest, config)
    if other := [line for key, line in changed.items() if key.startswith("lora.") and is_used(config, key)]:
        raise UserError(
            f"run.start_from: {path} was trained with other LoRA settings ({'; '.join(other)}). Export it, and name "
            "the export in model.path"
        )
    if "data.train_files" not in same or "data.weights" in changed:
        manifest = replace(manifest, position=0, data_start_step=manifest.step)
        changes.append("the data, which is drawn from its start")
    return manifest, path, [line for key, line in changed.items() if key not in ("run.dir", "run.start_from")] + changes


def carried_groups(
    manifest: Manifest, checkpoint: Path, config: Config, identity: Identity, warn: Callable[[str], None]
) -> tuple[Manifest, bytes]:
    """The checkpoint's, if they suit the config. If not, the run draws again from the oldest of their prompts."""
    if not (checkpoint / CARRIED).exists() or manifest.data_start_step == manifest.step:
        return manifest, b""
    carried = (checkpoint / CARRIED).read_bytes()
    changed = _changes(manifest, config).keys() - {"data.train_files", "data.val_files"}
    changed |= {key for key, fingerprint in identity.fingerprints.items() if manifest.identity.get(key) != fingerprint}
    # Work that was done ahead includes groups that failed the filter, with their tokens only if they were to be dumped.
    patterns = [*CARRY_KEYS, *["tracking.dump_rollouts"] * bool(manifest.config["rollout"]["ranks"])]
    if keys := sorted(key for key in changed if any(fnmatch(key, pattern) for pattern in patterns)):
        warn(f"The groups that the checkpoint carries are generated again, because of {', '.join(keys)}.")
        return replace(manifest, position=oldest_position(carried)), b""
    return manifest, carried


def _damage(path: Path, heartbeat: Heartbeat) -> str | None:
    folders = sorted(index.parent for index in path.glob("*/*/.metadata"))
    return next(
        filter(None, gather(find_damage(path, folders, dist.get_rank(), dist.get_world_size(), heartbeat.beat))), None
    )


def _changes(manifest: Manifest, config: Config) -> dict[str, str]:
    now, fields = dict(by_dotted_key(config.model_dump(mode="json"))), dict(config_keys())
    # A key that the checkpoint's version did not have was at its default.
    before = {key: fields[key].get_default(call_default_factory=True) if key in fields else None for key in now} | dict(
        by_dotted_key(manifest.config)
    )
    if (before["algorithm.outcome"] or config.default_outcome) == config.outcome:
        before["algorithm.outcome"] = now["algorithm.outcome"]
    now = {key: None for key in before if key.startswith("model.config_overrides.")} | now  # one that is dropped
    return {key: f"{key}: {before[key]!r} -> {now[key]!r}" for key in now if before[key] != now[key]}


def _only_read_differently(manifest: Manifest, config: Config, identity: Identity) -> bool:
    """The data's fingerprint is of the rows as they are understood, which a newer version may have corrected."""
    if manifest.version == __version__ or not identity.data_files:
        return False
    saved = (Checkpoints(config.run.dir).path(manifest.step) / MANIFEST).stat().st_mtime
    before = DataConfig.model_validate({key: manifest.config["data"][key] for key in ("columns", "drop_duplicates")})
    same_options = (before.columns, before.drop_duplicates) == (config.data.columns, config.data.drop_duplicates)
    return same_options and all(file.stat().st_mtime < saved for file in identity.data_files)
