"""Imports TransformerEngine's own cross-entropy modules without its `__init__` files, which load CUDA libraries."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


def mount(root=Path(sys.prefix) / "sources"):
    assert (root / "transformer_engine").is_dir(), "run .ci/env/kernels.sh, then use .cache/kernels/bin/python"
    for suffix in "", ".common", ".common.triton", ".pytorch", ".pytorch.triton":
        spec = ModuleSpec("transformer_engine" + suffix, None, is_package=True)
        spec.submodule_search_locations = [str(root.joinpath(*spec.name.split(".")))]
        sys.modules[spec.name] = package = module_from_spec(spec)
        if suffix:
            setattr(sys.modules[spec.name.rpartition(".")[0]], spec.name.rpartition(".")[2], package)
    # So does `jit`. It only decorates the entry point that refuses CPU tensors, and we call the function behind that.
    jit = sys.modules["transformer_engine.pytorch.jit"] = ModuleType("transformer_engine.pytorch.jit")
    jit.no_torch_dynamo = lambda: lambda function: function
