"""Small pieces that the algorithms share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def option(config: Any, name: str, default: Any) -> Any:
    """Read a setting from a mapping or from an object's attributes. A value of None counts as unset."""
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return default if value is None else value


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Set the values outside the mask to 0. Multiplying by the mask would keep a NaN there."""
    return torch.where(mask.bool(), values, 0.0)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return masked(values, mask).sum() / mask.count_nonzero().clamp(min=1)


def last_token_mask(mask: Tensor) -> Tensor:
    count = mask.bool().cumsum(-1)
    return mask.bool() & (count == count[..., -1:])


def by_group(values: Tensor, n: int) -> Tensor:
    """Reshape a value for each row to [groups, n]."""
    if n < 2 or len(values) % n:
        raise ValueError(f"a group baseline needs whole groups of at least 2 rows; got {len(values)} rows and n={n}")
    return values.reshape(-1, n)


def mixed_groups(values: Tensor, n: int) -> Tensor:
    """Return, for each group, whether its rows differ in their `values`."""
    groups = by_group(values, n)
    return (groups != groups[:, :1]).any(1)


def whiten(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scale the valid entries of a tensor of any shape to zero mean and unit Bessel-corrected variance."""
    valid = values if mask is None else values[mask.bool()]
    if valid.numel() < 2:
        return torch.zeros_like(values)
    variance, mean = torch.var_mean(valid)
    whitened = (values - mean) * torch.rsqrt(variance + 1e-8)
    return whitened if mask is None else masked(whitened, mask)
