"""Rotary positions as a config.json describes them, scaling included.

transformers and vLLM each ignore some keys that the other reads. Every key that either reads is followed here or
refused by name, and vLLM is handed the result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prime_megatron.errors import UserError

_YARN_RAMP_KEYS = ("beta_fast", "beta_slow", "truncate", "extrapolation_factor")
_YARN_SCALE_KEYS = ("attention_factor", "attn_factor", "apply_yarn_scaling")
# The numbers that each type needs, and the further keys that it reads.
ROPE_TYPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", "original_max_position_embeddings"), (*_YARN_RAMP_KEYS, *_YARN_SCALE_KEYS)),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SWITCHES = ("truncate", "apply_yarn_scaling")
ROTATED_SHARE = "partial_rotary_factor"
LOCAL_THETA = "rope_local_base_freq"
"""The key for the base of the layers with a window, in a model where those have a RoPE of their own."""
_PARTIAL_ROTATION_KEYS = (ROTATED_SHARE, "rotary_pct", "rotary_emb_fraction")
_UNSUPPORTED_KEYS = ("use_fope", "xdrope_section", "llama_4_scaling")


@dataclass(frozen=True)
class ScaledRope:
    frequencies: tuple[float, ...]
    """Radians per position for each of a head's pairs."""
    attention_factor: float = 1.0
    """YaRN multiplies queries and keys by this."""


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; transformers 5 merges them into rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise UserError(f"the model's rope_scaling or rope_parameters must hold keys, not {given!r:.80}")
    rope = dict(given)
    older_type = rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type") or older_type or "default"
    rope["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    if rope["rope_type"] in ("yarn", "llama3"):
        original = config.get(_ORIGINAL_LENGTH) or config["max_position_embeddings"]
        rope.setdefault(_ORIGINAL_LENGTH, original)
    return rope


def read_rope(config: Mapping[str, Any], head_size: int, partial: bool = False) -> ScaledRope:
    """Read a config's RoPE. Only a `partial` one may leave a part of each head as it is."""
    rope = rope_settings(config)
    _refuse_unsupported(rope, config, head_size, partial)
    _check_values(rope)
    size = _rotated_size(rope, config, head_size) if partial else head_size
    plain = [rope["rope_theta"] ** (-pair / size) for pair in range(0, size, 2)]
    if (kind := rope["rope_type"]) == "default":
        return ScaledRope(tuple(plain))
    factor = rope["factor"]
    if kind == "linear":
        return ScaledRope(tuple(frequency * (1 / factor) for frequency in plain))
    # Pairs that turn often within the original context keep their speed, and slow ones are stretched in full.
    kept = _llama3_ramp(rope, plain) if kind == "llama3" else _yarn_ramp(rope, size)
    scaled = tuple(frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, kept, strict=True))
    return ScaledRope(scaled, 1.0 if kind == "llama3" else _yarn_attention_factor(rope))


def max_positions(config: Mapping[str, Any]) -> int:
    """Return the model's context length, which YaRN sets in its own way."""
    _check_values(rope := rope_settings(config))
    if rope["rope_type"] == "yarn":
        return int(rope["factor"] * rope[_ORIGINAL_LENGTH])
    return config["max_position_embeddings"]


def vllm_rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `rope_parameters` under which vLLM rotates as `read_rope` does, for a config that it accepts."""
    rope = rope_settings(config)
    kind = rope["rope_type"]
    parameters = {key: rope[key] for key in ("rope_type", "rope_theta", *ROPE_TYPES[kind][0])}
    if kind == "linear":
        parameters["factor"] = float(rope["factor"])  # vLLM takes anything else for a list of factors
    if kind == "yarn":
        parameters |= {key: rope[key] for key in _YARN_RAMP_KEYS if rope.get(key) is not None}
        parameters["truncate"] = bool(rope.get("truncate", True))
        # The last key is for a family that vLLM runs through transformers' modules.
        factor = _yarn_attention_factor(rope)
        parameters |= {"attn_factor": factor, "apply_yarn_scaling": False, "attention_factor": factor}
    if config.get(ROTATED_SHARE) not in (None, 1):
        parameters[ROTATED_SHARE] = config[ROTATED_SHARE]
    return parameters


def _refuse_unsupported(rope: Mapping[str, Any], config: Mapping[str, Any], head_size: int, partial: bool) -> None:
    kind = rope["rope_type"]
    for key, value in rope.items():
        if isinstance(value, Mapping):
            raise UserError(f"the model has a RoPE for each type of layer ({key!r:.80}), which is not supported")
    for place in (rope, config):
        for key in _PARTIAL_ROTATION_KEYS:
            if place.get(key) not in (None, 1) and not (partial and key == ROTATED_SHARE):
                raise UserError(f"the model has a {key}, which is not supported")
        for key in _UNSUPPORTED_KEYS:
            if place.get(key):
                raise UserError(f"the model's RoPE has {key}, which is not supported")
    if rope.get("rope_dim") not in (None, 0, head_size):
        raise UserError(f"the model's rope_dim is not its head size of {head_size}, which is not supported")
    if kind in ("yarn", "llama3") and config.get(_ORIGINAL_LENGTH) not in (None, rope[_ORIGINAL_LENGTH]):
        raise UserError(
            f"the model has an {_ORIGINAL_LENGTH} of {config[_ORIGINAL_LENGTH]!r:.80}, and its RoPE one of "
            f"{rope[_ORIGINAL_LENGTH]!r:.80}; make them equal with model.config_overrides"
        )
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        raise UserError("the model's YaRN has an mscale, which is not supported; give its attention_factor")


def _rotated_size(rope: Mapping[str, Any], config: Mapping[str, Any], head_size: int) -> int:
    share = config[ROTATED_SHARE]
    if rope.get(ROTATED_SHARE, share) != share:
        raise UserError(f"the model has a {ROTATED_SHARE} of {share!r:.80}, and its RoPE another; make them equal")
    size = int(head_size * share) if type(share) in (int, float) and 0 < share <= 1 else 0
    if size == 0 or size % 2:
        raise UserError(
            f"the model's {ROTATED_SHARE} of {share!r:.80} must leave an even part of {head_size} dimensions"
        )
    return size


def _check_values(rope: Mapping[str, Any]) -> None:
    if not isinstance(kind := rope["rope_type"], str) or kind not in ROPE_TYPES:
        raise UserError(f"the model's RoPE scaling is {kind!r}; the supported ones are {', '.join(ROPE_TYPES)}")
    needed, optional = ROPE_TYPES[kind]
    for key in ("rope_theta", *needed, *(key for key in optional if rope.get(key) is not None)):
        value = rope.get(key)
        is_number = type(value) in (int, float) and math.isfinite(rope[key])
        if key in _SWITCHES:
            wanted, valid = "true or false", value in (True, False)
        elif key == "extrapolation_factor":
            wanted, valid = "a number from 0 to 1", is_number and 0 <= rope[key] <= 1
        elif key == "rope_theta" and kind == "yarn":
            wanted, valid = "a number above 1", is_number and rope[key] > 1
        else:
            wanted, valid = "a positive number", is_number and rope[key] > 0
        if not valid:
            raise UserError(f"the model's RoPE ({kind}) needs {wanted} for {key}, not {value!r:.80}")
    if kind == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        raise UserError("the model's RoPE (llama3) has a high_freq_factor below its low_freq_factor")


def _yarn_attention_factor(rope: Mapping[str, Any]) -> float:
    """transformers' `attention_factor` replaces the paper's value, and vLLM's `attn_factor` multiplies it."""
    from_paper = 1 + 0.1 * math.log(max(rope["factor"], 1))
    in_vllm = (from_paper if rope.get("apply_yarn_scaling", True) else 1.0) * (rope.get("attn_factor") or 1)
    stated = rope.get("attention_factor")
    if stated and in_vllm != from_paper and not math.isclose(stated, in_vllm, rel_tol=1e-3):
        raise UserError(
            f"the model's YaRN has an attention_factor of {stated:g}, but its attn_factor and apply_yarn_scaling come "
            f"to {in_vllm:g}. To follow the latter, set model.config_overrides.rope_scaling.attention_factor=null"
        )
    return stated or in_vllm


def _llama3_ramp(rope: Mapping[str, Any], frequencies: list[float]) -> list[float]:
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = (rope[_ORIGINAL_LENGTH] * frequency / math.tau for frequency in frequencies)
    return [_clamped((each - low) / (high - low)) if high > low else float(each > high) for each in turns]


def _yarn_ramp(rope: Mapping[str, Any], head_size: int) -> list[float]:
    """Linear in the pair's number, between the pairs that make `beta_fast` and `beta_slow` turns."""
    fastest_turns = rope[_ORIGINAL_LENGTH] / math.tau
    first, last = (
        head_size / 2 * math.log(fastest_turns / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    most = 1 if rope.get("extrapolation_factor") is None else rope["extrapolation_factor"]
    return [most * _clamped(1 - (pair - first) / (last - first or 1e-3)) for pair in range(head_size // 2)]


def _clamped(share: float) -> float:
    return min(max(share, 0.0), 1.0)
