"""`model.config_overrides`. Trainer, engines and exports all read one folder, which links to the model's own files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.links import linked_folder
from prime_megatron.models.rope import ROPE_TYPES, rope_settings

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_WINDOW_KEYS = ("max_position_embeddings", "sliding_window", "use_sliding_window")


def overridden_config(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not overrides or config.get("model_type") not in FAMILIES:
        return config
    defaults = FAMILIES[config["model_type"]].defaults
    if unknown := sorted(overrides.keys() - {*config, *defaults, *_ROPE_KEYS, *_WINDOW_KEYS}):
        raise UserError(f"model.config_overrides.{unknown[0]}: the model's config.json has no such key")
    merged = config | dict(overrides)
    if not overrides.keys() & _ROPE_KEYS:
        return merged
    # In the form of transformers 4, which transformers 5 and vLLM read too.
    rope = _overridden_rope({**defaults, **config}, overrides)
    merged.pop("rope_parameters", None)
    theta = rope.pop("rope_theta")
    return merged | {"rope_theta": theta, "rope_scaling": None if rope["rope_type"] == "default" else rope}


def overridden_folder(folder: Path, overrides: Mapping[str, Any]) -> Path:
    """Return the model's folder, or with overrides one that links to its files and has the changed config.json."""
    if not overrides or (config := overridden_config(own := read_model_config(folder), overrides)) == own:
        return folder
    return linked_folder(folder.absolute().name, {path.name: path for path in folder.iterdir()}, config)


def _overridden_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge overrides into the RoPE settings. A new type of scaling replaces the model's, and keeps its theta."""
    rope = rope_settings(config)
    for key in (key for key in _ROPE_KEYS if key in overrides):
        given = {key: overrides[key]} if key == "rope_theta" else overrides[key] or {"rope_type": "default"}
        if not isinstance(given, Mapping):
            raise UserError(f"model.config_overrides.{key} takes keys, as in {{rope_type: yarn, factor: 4}}")
        kind = given.get("rope_type") or given.get("type") or rope["rope_type"]
        kept = rope if kind == rope["rope_type"] else {"rope_theta": rope["rope_theta"]}
        rope = rope_settings({**config, "rope_scaling": kept | dict(given) | {"rope_type": kind}})
        if str(kind) in ROPE_TYPES:
            known = ("rope_type", "type", "rope_theta", *ROPE_TYPES[kind][0], *ROPE_TYPES[kind][1])
            if unknown := sorted(given.keys() - set(known)):
                raise UserError(f"model.config_overrides.{key}: a rope_type of {kind} takes no {unknown[0]}")
    return rope
