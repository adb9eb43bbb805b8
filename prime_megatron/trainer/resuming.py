"""Which checkpoint a run continues from, and whether its config may."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from prime_megatron.config import Config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.config.keys import by_dotted_key
from prime_megatron.config.unused import Situation
from prime_megatron.credit.roles import POLICY
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import gather
from prime_megatron.errors import UserError
from prime_megatron.rollout.state import oldest_position
from prime_megatron.runs.checkpoints import (
    CARRIED,
    Checkpoints,
    Damaged,
    Manifest,
    named_checkpoint,
    read_manifest,
)
from prime_megatron.runs.integrity import find_damage
from prime_megatron.settings.usage import FIXED, OTHER_ROWS, REGENERATES, REGENERATES_AHEAD
from prime_megatron.trainer.changes import changed_settings, edited_files, marked, moved_files, real_changes
from prime_megatron.trainer.inputs.identity import Identity

TRAIN_FILES = "data.train_files"


def newest_checkpoint(checkpoints: Checkpoints, warn: Callable[[str], None], heartbeat: Heartbeat) -> Manifest | None:
    """Find the newest whole checkpoint. Every rank calls this, and verifies a share of the tensors."""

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
    moved, situation = moved_files(manifest, config, identity), Situation(config, identity.command)
    fixed = [key for key in marked(changes, FIXED, config) if key not in moved]
    if not manifest.contents and not manifest.config["algorithm"].get("outcome"):  # its default has changed since
        fixed = [key for key in fixed if key != "algorithm.outcome"]
    refused = [changes[key] for key in fixed if not situation.why_unused(key)]
    for key in sorted(manifest.identity.keys() | identity.fingerprints.keys()):
        if manifest.identity.get(key) == identity.fingerprints.get(key):
            continue
        if key == TRAIN_FILES and _only_read_differently(manifest, config, identity):
            changes[key] = f"{key}: the rows are the same, but version {manifest.version} read some of them differently"
            continue
        refused.append(changes.get(key, f"{key}: {now[key]!r}" if key in now else key) + " (the contents differ)")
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
    """Return the manifest of `run.start_from` as this run continues it, its folder, and the changed settings.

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
    situation = Situation(config, identity.command)
    if other := [line for key, line in changed.items() if key.startswith("lora.") and not situation.why_unused(key)]:
        raise UserError(
            f"run.start_from: {path} was trained with other LoRA settings ({'; '.join(other)}). Export it, and name "
            "the export in model.path"
        )
    same_rows = TRAIN_FILES in same or _only_read_differently(manifest, config, identity)
    if not same_rows or "data.weights" in changed:
        manifest = replace(manifest, position=0, data_start_step=manifest.step)
        changes.append("the data, which is drawn from its start")
    for role in command_roles(config, identity.command):
        is_saved = role.optimizer and role.name in manifest.learners
        if is_saved and _starts_elsewhere(role.name, manifest, config, identity):
            learners = {name: state for name, state in manifest.learners.items() if name != role.name}
            manifest = replace(manifest, learners=learners)
            label = role.name.replace("reward_model", "reward model")
            changes.append(f"the {label}, which starts from {role.path} and not from the checkpoint")
    return manifest, path, _lines(changed, manifest, config, identity) + changes


def _starts_elsewhere(role: str, manifest: Manifest, config: Config, identity: Identity) -> bool:
    """Return whether a branch gives this trained model other first weights than its checkpoint, or another source."""
    if role == POLICY:
        return False
    entry = role.rpartition(".")[0]
    if entry:  # a class that has only moved or been edited keeps its models
        sources = manifest.config["credit"][entry]["source"], config.credit[entry].source
        if len({source.rpartition(":")[2] for source in sources}) > 1:
            return True
    key = f"credit.{role}" if entry else "reward_model.path"
    return manifest.identity.get(key) != identity.fingerprints.get(key)


def model_paths(config: Config, command: str) -> dict[str, str]:
    """Return the models that a training command starts from, by the keys that name them."""
    return {role.path_key: role.path for role in command_roles(config, command)}


def carried_groups(
    manifest: Manifest, checkpoint: Path, config: Config, identity: Identity, warn: Callable[[str], None]
) -> tuple[Manifest, bytes]:
    """Return the checkpoint's unfinished groups. If the config no longer suits them, their prompts are drawn again."""
    if not (checkpoint / CARRIED).exists() or manifest.data_start_step == manifest.step:
        return manifest, b""
    carried = (checkpoint / CARRIED).read_bytes()
    changed = real_changes(manifest, config, identity)
    if not manifest.contents:  # which cannot tell whether they have only moved
        changed -= {TRAIN_FILES, "data.val_files"}
    if manifest.identity.get(TRAIN_FILES) != identity.fingerprints.get(TRAIN_FILES):
        changed.add(TRAIN_FILES)
    mark = REGENERATES | REGENERATES_AHEAD if manifest.config["rollout"]["ranks"] else REGENERATES
    if keys := sorted(marked(changed, mark, config)):
        warn(f"The groups that the checkpoint carries are generated again, because of {', '.join(keys)}.")
        return replace(manifest, position=oldest_position(carried)), b""
    return manifest, carried


def _damage(path: Path, heartbeat: Heartbeat) -> str | None:
    folders = sorted(index.parent for index in path.glob("*/*/.metadata"))
    return next(
        filter(None, gather(find_damage(path, folders, dist.get_rank(), dist.get_world_size(), heartbeat.beat))), None
    )


def _lines(changes: dict[str, str], manifest: Manifest, config: Config, identity: Identity) -> list[str]:
    """List the changed settings, and the files that were edited under the same name."""
    now = dict(by_dotted_key(config.model_dump(mode="json")))
    edits = {key: f"{key}: the contents of {now[key]!r} were edited" for key in edited_files(manifest, identity)}
    return [line for key, line in (edits | changes).items() if key not in ("run.dir", "run.start_from")]


def _only_read_differently(manifest: Manifest, config: Config, identity: Identity) -> bool:
    """Return whether the training files are the same, and only this version understands some rows differently."""
    if marked(changed_settings(manifest, config), OTHER_ROWS, config):
        return False
    if stored := manifest.contents.get(TRAIN_FILES):
        return stored == identity.contents.get(TRAIN_FILES)
    return manifest.identity.get(TRAIN_FILES) in identity.earlier_data()
