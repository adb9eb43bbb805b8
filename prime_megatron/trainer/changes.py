"""How a run's settings and files differ from those of a checkpoint, and what follows from each difference."""

from collections.abc import Iterable
from typing import Any

from prime_megatron.config import Config
from prime_megatron.config.keys import by_dotted_key, config_keys, declared_key, usage_of
from prime_megatron.config.sources import create_sources, model_roles
from prime_megatron.config.unused import Situation
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.settings.credit import BUILT_IN_SOURCES
from prime_megatron.settings.usage import NEW_MEASURE, OnChange
from prime_megatron.trainer.inputs.identity import Identity


def marked(keys: Iterable[str], mark: OnChange, config: Config) -> list[str]:
    """Return those of the keys whose change has one of the consequences in `mark`."""
    return [key for key in keys if mark & (_option_rule(key, config) or usage_of(key).on_change)]


def _option_rule(key: str, config: Config) -> OnChange | None:
    """Return the rule that an option of a built-in source of credit has at its field, if it has one."""
    section, name, option = [*key.split("."), "", ""][:3]
    if section != "credit" or name not in config.credit or config.credit[name].source not in BUILT_IN_SOURCES:
        return None
    source = next(each.source for each in create_sources(config) if each.name == name)
    settings = getattr(source, "settings", None)
    field = type(settings).model_fields.get(option) if settings else None
    return next((mark for mark in field.metadata if isinstance(mark, OnChange)), None) if field else None


def changed_settings(manifest: Manifest, config: Config) -> dict[str, str]:
    """Return a line for each key whose value differs from the checkpoint's."""
    now, fields = dict(by_dotted_key(config.model_dump(mode="json"))), dict(config_keys())
    # A key that the checkpoint's version did not have was at its default.
    before = {key: fields[key].get_default(call_default_factory=True) if key in fields else None for key in now}
    before |= dict(by_dotted_key(manifest.config))
    dropped_entries = (key for key in before if declared_key(key) not in (key, None))
    now = dict.fromkeys(dropped_entries) | now
    _resolve_defaults(manifest, config, before, now)
    return {key: f"{key}: {before[key]!r} -> {now[key]!r}" for key in now if before[key] != now[key]}


def _resolve_defaults(manifest: Manifest, config: Config, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Compare what a value means, where it follows from other keys or its default has changed between versions."""
    before["algorithm.outcome"] = before["algorithm.outcome"] or _default_outcome(manifest, config)
    now["algorithm.outcome"] = config.outcome
    if not before["rollout.environment"] and not config.rollout.environment:
        before["rollout.max_turns"] = now["rollout.max_turns"]
    has_no_default_weight = config.rollout.engine == "embedded" or config.model.dtype == "float32"
    if has_no_default_weight and {before["actor.tis_imp_ratio_cap"], now["actor.tis_imp_ratio_cap"]} <= {-1, None}:
        before["actor.tis_imp_ratio_cap"] = now["actor.tis_imp_ratio_cap"]


def _default_outcome(manifest: Manifest, config: Config) -> str:
    """Return what a null `algorithm.outcome` meant to the checkpoint. Up to 0.2.0, three recipes took `acc`."""
    took_acc = config.algorithm.name in ("prime", "pure", "rloo") and "algorithm.advantage" not in config.own_code
    if took_acc and not manifest.contents:
        can_differ = config.reward.function or config.reward.wrong_score
        return "acc" if can_differ else config.outcome
    return config.default_outcome


def edited_files(manifest: Manifest, identity: Identity) -> list[str]:
    """List the keys whose files have other contents than at the checkpoint, whatever their names are."""
    return [key for key, digest in identity.contents.items() if manifest.contents.get(key, digest) != digest]


def real_changes(manifest: Manifest, config: Config, identity: Identity) -> set[str]:
    """Return the keys that have changed or whose files were edited, without those whose files have only moved."""
    return (changed_settings(manifest, config).keys() - moved_files(manifest, config, identity)) | set(
        edited_files(manifest, identity)
    )


def moved_files(manifest: Manifest, config: Config, identity: Identity) -> set[str]:
    """Return the keys that name the same files or the same model as at the checkpoint, wherever those are now."""
    moved = {key for key, digest in identity.contents.items() if manifest.contents.get(key) == digest}
    if config.credit and identity.command == "train":  # any option of a source may be the path of one of its models
        options = dict(by_dotted_key(config.model_dump(mode="json", include={"credit"})))
        for role in model_roles(config):
            stored = manifest.identity.get(role.path_key)
            if role.path_key.startswith("credit.") and stored == identity.fingerprints.get(role.path_key):
                entry = role.path_key.rpartition(".")[0]
                moved |= {key for key, value in options.items() if key.startswith(f"{entry}.") and value == role.path}
    return moved


def changes_the_measure(manifest: Manifest, config: Config, identity: Identity) -> bool:
    """Return whether accuracies from here on cannot be compared with those up to the checkpoint."""
    situation = Situation(config, identity.command)
    keys = marked(real_changes(manifest, config, identity), NEW_MEASURE, config)
    # Turning the environment off changes the task, although its keys then have no effect.
    return any(key == "rollout.environment" or not situation.why_unused(key) for key in keys)
