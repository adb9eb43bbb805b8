"""Rotary positions as a config.json describes them, scaling included."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prime_megatron.errors import UserError

# The numbers that each type needs, and the further keys that it reads.
ROPE_TYPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor", "original_max_position_embeddings"),
        ("attention_factor", "beta_fast", "beta_slow", "truncate"),
    ),
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position for each of a head's pairs."""
    max_positions: int
    attention_factor: float = 1.0
    """YaRN multiplies queries and keys by this."""


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; transformers 5 merges them into rope_parameters."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older_type = rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type") or older_type or "default"
    rope["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    if rope["rope_type"] == "yarn":
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return rope


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    rope, positions = rope_settings(config), config["max_position_embeddings"]
    _check(rope, config)
    plain = [rope["rope_theta"] ** (-pair / head_size) for pair in range(0, head_size, 2)]
    if (kind := rope["rope_type"]) == "default":
        return Rope(tuple(plain), positions)
    factor = rope["factor"]
    if kind == "linear":
        return Rope(tuple(frequency * (1 / factor) for frequency in plain), positions)
    # Pairs that turn often within the original context keep their speed, and slow ones are stretched in full.
    ramp = _llama3_ramp(rope, plain) if kind == "llama3" else _yarn_ramp(rope, head_size)
    kept = [min(max(share, 0.0), 1.0) for share in ramp]
    scaled = tuple(frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, kept, strict=True))
    if kind == "llama3":
        return Rope(scaled, positions)
    attention_factor = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Rope(scaled, int(factor * rope["original_max_position_embeddings"]), attention_factor)


def _check(rope: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    if not isinstance(kind := rope["rope_type"], str) or kind not in ROPE_TYPES:
        raise UserError(f"the model's RoPE scaling is {kind!r}; the supported ones are {', '.join(ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise UserError("the model has a partial_rotary_factor, which is not supported")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        raise UserError("the model's YaRN has an mscale, which is not supported; give its attention_factor")
    needed, optional = ROPE_TYPES[kind]
    for key in ("rope_theta", *needed, *(key for key in optional if rope.get(key) is not None and key != "truncate")):
        if type(rope.get(key)) not in (int, float) or not rope[key] > 0:
            raise UserError(f"the model's RoPE ({kind}) needs a positive number for {key}, not {rope.get(key)!r:.80}")


def _llama3_ramp(rope: Mapping[str, Any], frequencies: list[float]) -> list[float]:
    turns = (rope["original_max_position_embeddings"] * frequency / math.tau for frequency in frequencies)
    return [(each - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]) for each in turns]


def _yarn_ramp(rope: Mapping[str, Any], head_size: int) -> list[float]:
    """Linear in the pair's number, between the pairs that make `beta_fast` and `beta_slow` turns."""
    fastest_turns = rope["original_max_position_embeddings"] / math.tau
    first, last = (
        head_size / 2 * math.log(fastest_turns / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return [1 - (pair - first) / (last - first or 1e-3) for pair in range(head_size // 2)]
