"""Brings a config that an earlier version stored up to date, and explains to a user's own config what was removed."""

from collections.abc import Iterator, Mapping
from typing import Any

_REMOVED_KERNEL_KEYS = ("products", "decoding")
_REMOVED_KERNELS = ("numba", "avx512")


def migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config, in sections, without the keys and values that this version no longer has."""
    values = dict(values)
    if isinstance(kernels := values.get("kernels"), dict):
        kept = {key: value for key, value in kernels.items() if key not in _REMOVED_KERNEL_KEYS}
        values["kernels"] = {key: "auto" if value in _REMOVED_KERNELS else value for key, value in kept.items()}
    rollout = values.get("rollout")
    if isinstance(rollout, dict) and "kv_cache_dtype" in (rollout.get("vllm_options") or ()):
        options = dict(rollout["vllm_options"])
        # An FP8 cache now needs importance weights. A run that had none goes on with the full cache.
        is_weighted = (values.get("actor", {}).get("tis_imp_ratio_cap") or 0) > 0
        is_fp8 = str(options.pop("kv_cache_dtype")).startswith("fp8") and is_weighted
        values["rollout"] = {"kv_cache_dtype": "fp8" if is_fp8 else "auto", **rollout, "vllm_options": options}
    return values


def removed_settings(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each such key or value in a config that the user wrote."""
    kernels = values.get("kernels")
    for key, value in kernels.items() if isinstance(kernels, dict) else ():
        if key in _REMOVED_KERNEL_KEYS:
            yield f"kernels.{key} went with the Numba and AVX-512 kernels; delete the key"
        elif value in _REMOVED_KERNELS:
            yield f"kernels.{key}: the {value} kernels were removed; write auto"
