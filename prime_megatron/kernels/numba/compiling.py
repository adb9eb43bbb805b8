"""What the loops have in common. Numba has no bfloat16, so they read and write its bits as uint16."""

import math
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, uint16, uint32
from numba.extending import intrinsic
from torch import Tensor

# No fast-math: a parallel loop in the cache has been optimised once more than the one that runs after compiling. They
# would round differently, and a resumed run would not equal an unbroken one. `add` and `fma` give what speed needs.
_OPTIONS = {"fastmath": False, "error_model": "numpy"}
# Numba's cache notices a change only in a kernel's own file, and not in the helpers that are compiled into it.
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("*/[a-z]*.py")))))
_LOG2_E = float32(math.log2(math.e))
# 2^x between -1/2 and 1/2, to 2e-7: its Taylor series, highest power first.
_EXP2_SERIES = tuple(float32(math.log(2) ** power / math.factorial(power)) for power in range(6, -1, -1))

inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, **_OPTIONS)


def kernel(loop: Callable[..., None]) -> Callable[..., None]:
    """Compiles `loop`, which sees tensors as arrays. Its `prange` uses torch's number of threads."""
    # Cache files and compiled symbols go by this name, so it has to hold all that the compiled code depends on.
    constants = [cell.cell_contents for cell in loop.__closure__ or ()]
    loop.__qualname__ += "".join(f"_{part}" for part in (*constants, _SOURCE_CHECKSUM))
    compiled = numba.njit(parallel=True, cache=True, **_OPTIONS)(loop)

    def call(*arguments: object) -> None:
        _use_threads(torch.get_num_threads(), threading.get_ident())
        compiled(*[as_array(x) if isinstance(x, Tensor) else x for x in arguments])

    return call


@lru_cache(maxsize=1)
def _use_threads(count: int, caller: int) -> None:
    """Numba keeps a count for each calling thread."""
    # It shares torch's OpenMP, and as it starts it resets the count of the thread that starts it.
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(numba.get_num_threads).result()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))


def as_array(x: Tensor) -> np.ndarray:
    """The same memory, which torch can never resize again. So `x` must be nothing that gets offloaded."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x.detach()).numpy()


def lent_array(x: Tensor) -> np.ndarray:
    """As `as_array`, but slower to call, and `x` can be offloaded afterwards."""
    return np.from_dlpack(x.view(torch.uint16) if x.dtype == torch.bfloat16 else x.detach())


@intrinsic
def add(_: Any, total: Any, term: Any) -> tuple[Any, Callable[..., Any]]:
    """For a loop's running sum, which may then be vectorised. That fixes its order: nothing else can change it."""
    return float32(float32, float32), lambda _, builder, __, values: builder.fadd(*values, flags=["reassoc"])


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> tuple[Any, Callable[..., Any]]:
    """a * b + c, rounded once."""
    return float32(float32, float32, float32), lambda _, builder, __, values: builder.fma(*values)


@inline
def widen(bits: uint16) -> float32:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@inline
def narrow(value: float32) -> uint16:
    """To the nearest bfloat16, with ties to even."""
    bits = np.float32(value).view(np.uint32)
    rounded = uint16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded if value == value else uint16(0x7FC0)


@inline
def exp(x: float32) -> float32:
    """Unlike the C library's, this vectorises. Results stay between 2^-100 and 2^100: denormal numbers are slow."""
    power = x * _LOG2_E
    power = float32(-100) if power < float32(-100) else power
    power = float32(100) if power > float32(100) else power
    whole = np.rint(power)
    result = float32(0)
    for coefficient in _EXP2_SERIES:
        result = fma(result, power - whole, coefficient)
    return result * np.int32(np.int32(whole + float32(127)) << 23).view(np.float32)


@inline
def inverse_rms(x: np.ndarray, eps: float32) -> float32:
    squares = float32(0)
    for i in range(len(x)):
        squares = add(squares, widen(x[i]) * widen(x[i]))
    return float32(1) / np.sqrt(squares / float32(len(x)) + eps)
