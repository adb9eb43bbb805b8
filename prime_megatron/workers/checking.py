"""Checks on what a user's function returns."""

from typing import Any

import torch
from torch import Tensor

from prime_megatron.errors import UserError


def check_shape(label: str, result: Any, mask: Tensor) -> None:
    """Require a tensor with a value for each token. This reads no values, so it never waits for a device."""
    if not isinstance(result, Tensor) or result.shape != mask.shape:
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(
            f"{label} must return a tensor of the shape {list(mask.shape)} (rows, tokens), and gave {found}"
        )


def checked_tensor(label: str, result: Any, mask: Tensor, *inputs: Tensor) -> Tensor:
    """Require a finite value for each token, unless one of the function's `inputs` is not finite either."""
    check_shape(label, result, mask)
    if not torch.isfinite(result[mask]).all() and all(torch.isfinite(each[mask]).all() for each in inputs):
        raise UserError(f"{label} returned a value that is not finite")
    return result
