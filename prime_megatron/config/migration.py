"""Brings a config that an earlier version stored up to date, and explains to a user's own config what was removed."""

from collections.abc import Iterator, Mapping
from typing import Any

_REMOVED_KERNEL_KEYS = ("products", "decoding")
_REMOVED_KERNELS = ("numba", "avx512")


def migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config, in sections, without the keys and values that this version no longer has."""
    if not isinstance(kernels := values.get("kernels"), dict):
        return dict(values)
    kept = {key: value for key, value in kernels.items() if key not in _REMOVED_KERNEL_KEYS}
    return {**values, "kernels": {key: "auto" if value in _REMOVED_KERNELS else value for key, value in kept.items()}}


def removed_settings(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each such key or value in a config that the user wrote."""
    kernels = values.get("kernels")
    for key, value in kernels.items() if isinstance(kernels, dict) else ():
        if key in _REMOVED_KERNEL_KEYS:
            yield f"kernels.{key} went with the Numba and AVX-512 kernels; delete the key"
        elif value in _REMOVED_KERNELS:
            yield f"kernels.{key}: the {value} kernels were removed; write auto"
