"""Loads TransformerEngine's real Python over `compiled_kernels`, which stands in for its CUDA extension and Apex's."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

from tests.gpu_paths.pretend import compiled_kernels

# .ci/env/image-stack.sh puts it here, off the path: Megatron takes its optimizer from it whenever it can be imported.
FOLDER = Path(sys.prefix) / "transformer-engine"


def install():
    sys.path.append(str(FOLDER))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # with this it loads no CUDA library
    apex = importlib.util.module_from_spec(ModuleSpec("fused_weight_gradient_mlp_cuda", None))
    apex.wgrad_gemm_accum_fp32 = compiled_kernels.wgrad_gemm_accum_fp32
    sys.modules[apex.__name__] = apex
    sys.modules["transformer_engine_torch"] = compiled_kernels
    for exporter in ("onnx", "onnxscript"):  # it imports them for an export that nothing here asks for
        sys.modules[exporter] = MagicMock(__spec__=ModuleSpec(exporter, None))

    # The package's first import would look for the extension's file, so its loader is replaced before that.
    name = "transformer_engine.common"
    spec = importlib.util.spec_from_file_location(name, FOLDER / "transformer_engine/common/__init__.py")
    common = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(common)
    common.load_framework_extension = lambda _: None
    importlib.import_module("transformer_engine.pytorch")
    sys.modules["transformer_engine"].common = common
    # That module copies the extension's names with `import *`, which misses those that are made on demand.
    sys.modules["transformer_engine.pytorch.cpp_extensions"].__getattr__ = compiled_kernels.__getattr__
