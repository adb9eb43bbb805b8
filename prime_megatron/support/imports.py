"""Importing torch, Megatron and vLLM without the garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_modules: list[ModuleType] = []


@contextmanager
def large_imports() -> Iterator[None]:
    """The collector would go through their objects again and again, and at exit for seconds. It never sees them."""
    gc.disable()
    try:
        yield
    finally:
        # At exit Python empties the modules that are still referred to, which flushes a file that a user's holds open.
        _modules[:] = sys.modules.values()
        gc.freeze()
        gc.enable()
