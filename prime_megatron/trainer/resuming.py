"""Which checkpoint a run continues from, and whether its config may."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from prime_megatron.config import Config
from prime_megatron.config.commands import is_read
from prime_megatron.config.loading import by_dotted_key, matching
from prime_megatron.config.unused import is_used
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import UserError
from prime_megatron.rollout.carry import oldest_position
from prime_megatron.runs.checkpoints import (
    CARRIED,
    Checkpoints,
    Damaged,
    Manifest,
    named_checkpoint,
    read_manifest,
)
from prime_megatron.runs.integrity import find_damage
from prime_megatron.trainer.changes import (
    CARRY_KEYS,
    FIXED_KEYS,
    READING_KEYS,
    changed_settings,
    edited_files,
    real_changes,
)
from prime_megatron.trainer.inputs.identity import Identity

TRAIN_FILES = "data.train_files"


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
    now, changes = dict(by_dotted_key(config.model_dump(mode="json"))), changed_settings(manifest, config)
    fixed = matching(changes, FIXED_KEYS)
    if not manifest.contents and not manifest.config["algorithm"].get("outcome"):  # its default has changed since
        fixed = [key for key in fixed if key != "algorithm.outcome"]
    refused = [changes[key] for key in fixed if is_read(config, identity.command, key)]
    for key in sorted(manifest.identity.keys() | identity.fingerprints.keys()):
        if manifest.identity.get(key) == identity.fingerprints.get(key):
            continue
        if key == TRAIN_FILES and _only_read_differently(manifest, changes, identity):
            changes[key] = f"{key}: the rows are the same, but version {manifest.version} read some of them differently"
            continue
        refused.append(changes.get(key, f"{key}: {now.get(key)!r}") + " (the contents differ)")
        if key == TRAIN_FILES and not manifest.contents:
            refused.append(
                f"If you have not edited those files, this version reads them differently from version "
                f"{manifest.version}, as it does lists in CSV cells. Then go on with run.start_from, as below."
            )
    if refused:
        raise UserError(
            f"{config.run.dir} holds a run of {manifest.step} steps with other settings:\n  "
            + "\n  ".join(refused)
            + "\nRestore them to continue it. To go on from its checkpoint with these settings, choose another run.dir "
            f"and set run.start_from={config.run.dir}."
        )
    return _lines(changes, manifest, config, identity)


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
    changed = changed_settings(manifest, config)
    if other := [line for key, line in changed.items() if key.startswith("lora.") and is_used(config, key)]:
        raise UserError(
            f"run.start_from: {path} was trained with other LoRA settings ({'; '.join(other)}). Export it, and name "
            "the export in model.path"
        )
    same_rows = TRAIN_FILES in same or _only_read_differently(manifest, changed, identity)
    if not same_rows or "data.weights" in changed:
        manifest = replace(manifest, position=0, data_start_step=manifest.step)
        changes.append("the data, which is drawn from its start")
    other_start = manifest.identity.get("reward_model.path") != identity.fingerprints.get("reward_model.path")
    if other_start and "reward_model" in manifest.learners and config.reward_model_kind == "implicit":
        manifest = replace(manifest, learners={"policy": manifest.learners["policy"]})
        source = config.reward_model.path or config.model.path
        changes.append(f"the reward model, which starts from {source} and not from the checkpoint")
    return manifest, path, _lines(changed, manifest, config, identity) + changes


def carried_groups(
    manifest: Manifest, checkpoint: Path, config: Config, identity: Identity, warn: Callable[[str], None]
) -> tuple[Manifest, bytes]:
    """The checkpoint's, if they suit the config. If not, the run draws again from the oldest of their prompts."""
    if not (checkpoint / CARRIED).exists() or manifest.data_start_step == manifest.step:
        return manifest, b""
    carried = (checkpoint / CARRIED).read_bytes()
    changed = real_changes(manifest, config, identity)
    if not manifest.contents:  # which cannot tell whether they have only moved
        changed -= {TRAIN_FILES, "data.val_files"}
    changed |= {key for key, fingerprint in identity.fingerprints.items() if manifest.identity.get(key) != fingerprint}
    # Work that was done ahead includes groups that failed the filter, with their tokens only if they were to be dumped.
    patterns = [*CARRY_KEYS, *["tracking.dump_rollouts"] * bool(manifest.config["rollout"]["ranks"])]
    if keys := sorted(matching(changed, patterns)):
        warn(f"The groups that the checkpoint carries are generated again, because of {', '.join(keys)}.")
        return replace(manifest, position=oldest_position(carried)), b""
    return manifest, carried


def _damage(path: Path, heartbeat: Heartbeat) -> str | None:
    folders = sorted(index.parent for index in path.glob("*/*/.metadata"))
    return next(
        filter(None, gather(find_damage(path, folders, dist.get_rank(), dist.get_world_size(), heartbeat.beat))), None
    )


def _lines(changes: dict[str, str], manifest: Manifest, config: Config, identity: Identity) -> list[str]:
    """The changed settings, and the files that were edited under the same name."""
    now = dict(by_dotted_key(config.model_dump(mode="json")))
    edits = {key: f"{key}: the contents of {now[key]!r} were edited" for key in edited_files(manifest, identity)}
    return [line for key, line in (edits | changes).items() if key not in ("run.dir", "run.start_from")]


def _only_read_differently(manifest: Manifest, changes: dict[str, str], identity: Identity) -> bool:
    """The data's fingerprint is of the rows as they are understood, which a newer version may have corrected."""
    if matching(changes, READING_KEYS):
        return False
    if stored := manifest.contents.get(TRAIN_FILES):
        return stored == identity.contents.get(TRAIN_FILES)
    return manifest.identity.get(TRAIN_FILES) in identity.earlier_data()
