"""`model.config_overrides`. Trainer, engines and exports all read one folder, which links to the model's own files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import changed_config, family_name, read_model_config, text_config
from prime_megatron.models.families import FAMILIES, VISION_TYPES
from prime_megatron.models.families.base import FULL, SLIDING
from prime_megatron.models.links import linked_folder
from prime_megatron.models.rope import LOCAL_THETA, ROPE_TYPES, rope_settings, vllm_rope_parameters

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_WINDOW_KEYS = ("max_position_embeddings", "sliding_window", "use_sliding_window")
# These say which of a head's dimensions turn with which position, whatever the scaling.
_ROPE_LAYOUT_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def overridden_config(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge overrides into a config.json. In a vision checkpoint's, they change the text model."""
    if not overrides:
        return config
    text = text_config(config)
    own = config["text_config"] if config["model_type"] in VISION_TYPES else config
    if unknown := sorted(overrides.keys() - {*text, *_ROPE_KEYS, *_WINDOW_KEYS}):
        raise UserError(f"model.config_overrides.{unknown[0]}: the model's config.json has no such key")
    if not overrides.keys() & {*_ROPE_KEYS, LOCAL_THETA}:
        return changed_config(config, overrides)
    # In the form of transformers 4, which transformers 5 and vLLM read too.
    rope = _overridden_rope(text, overrides)
    theta = rope.pop("rope_theta")
    is_plain = rope["rope_type"] == "default" and not rope.keys() & _ROPE_LAYOUT_KEYS
    standard = FAMILIES[family_name(config)].standardise(own)
    changes = {**standard, **overrides, "rope_theta": theta, "rope_scaling": None if is_plain else rope}
    return changed_config(config, changes, without="rope_parameters")


def vllm_overrides(config: dict[str, Any]) -> dict[str, Any]:
    """Return the changes to the text model's config under which vLLM rotates as the trainer does."""
    text = text_config(config)
    if text.get("dual_chunk_attention_config"):
        raise UserError(
            "the model has a dual_chunk_attention_config, which vLLM follows and the trainer does not; remove it from "
            "config.json, or set rollout.engine=embedded"
        )
    parameters = vllm_rope_parameters(text)
    if LOCAL_THETA in FAMILIES[text["model_type"]].defaults:
        parameters = {FULL: parameters, SLIDING: {"rope_type": "default", "rope_theta": text[LOCAL_THETA]}}
    return {"rope_parameters": parameters}


def overridden_folder(folder: Path, overrides: Mapping[str, Any]) -> Path:
    """Return the model's folder, or with overrides one that links to its files and has the changed config.json."""
    if not overrides or (config := overridden_config(own := read_model_config(folder), overrides)) == own:
        return folder
    return linked_folder(folder.absolute().name, {path.name: path for path in folder.iterdir()}, config)


def _overridden_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge overrides into the RoPE settings. A new type of scaling replaces the model's, and keeps its theta."""
    rope, lasting = rope_settings(config), ("rope_theta", *_ROPE_LAYOUT_KEYS)
    for key in (key for key in _ROPE_KEYS if key in overrides):
        given = {key: overrides[key]} if key == "rope_theta" else overrides[key] or {"rope_type": "default"}
        if not isinstance(given, Mapping):
            raise UserError(f"model.config_overrides.{key} takes keys, as in {{rope_type: yarn, factor: 4}}")
        kind = given.get("rope_type") or given.get("type") or rope["rope_type"]
        kept = rope if kind == rope["rope_type"] else {x: rope[x] for x in lasting if x in rope}
        rope = rope_settings({**config, "rope_scaling": kept | dict(given) | {"rope_type": kind}})
        if str(kind) in ROPE_TYPES:
            known = (
                "rope_type",
                "type",
                "rope_theta",
                *ROPE_TYPES[kind][0],
                *ROPE_TYPES[kind][1],
                *rope.keys() & lasting,
            )
            if unknown := sorted(given.keys() - set(known)):
                raise UserError(f"model.config_overrides.{key}: a rope_type of {kind} takes no {unknown[0]}")
    return rope
