"""Compile vLLM's CPU ops for AVX2, without oneDNN. Usage: vllm_ops.py CSRC_FOLDER OUTPUT.so

vLLM's own build fetches oneDNN with git and takes far longer. Without it, vLLM multiplies matrices with torch.
"""

import importlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# VLLM_EXT_SRC_AVX2 of cmake/cpu_extension.cmake, less dnnl_kernels. The slowest come first.
SOURCES = (
    "cpu/cpu_attn cpu/sgl-kernels/fla cpu/cpu_fused_moe cpu/torch_bindings cpu/mamba_cpu cpu/mla_decode cpu/utils "
    "cpu/spec_decode_utils cpu/activation cpu/layernorm cpu/pos_encoding moe/dynamic_4bit_int_moe_cpu"
)
HEAD_SIZES = [32, 64, 128]


def prepare(csrc: Path) -> None:
    sys.path.insert(0, str(csrc / "cpu"))
    dispatch = importlib.import_module("generate_cpu_attn_dispatch")
    vars(dispatch).update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[])
    dispatch.main()

    bindings = csrc / "cpu/torch_bindings.cpp"
    blocks = re.split(r"(?m)^(?=#if)|(?<=^#endif\n)", bindings.read_text())
    kept = [block for block in blocks if 'ops.impl("onednn_mm"' not in block]
    assert len(kept) == len(blocks) - 1
    bindings.write_text("".join(kept))


def build(csrc: Path, output: Path) -> None:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = [csrc, csrc / "cpu", torch / "include", torch / "include/torch/csrc/api/include"]
    compiler = ["g++", "-std=gnu++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    compiler += ["-DNDEBUG", "-DVLLM_CPU_EXTENSION", "-DTORCH_EXTENSION_NAME=_C"]
    compiler += [f"-I{folder}" for folder in [*includes, sysconfig.get_path("include")]]

    # Most of each file's time would go into parsing torch's headers.
    header = csrc / "precompiled.h"
    header.write_text("#include <torch/all.h>\n")
    subprocess.run([*compiler, "-x", "c++-header", header], check=True)

    def compile_one(name: str) -> Path:
        target = csrc / f"{name}.o"
        subprocess.run([*compiler, "-include", header, "-c", csrc / f"{name}.cpp", "-o", target], check=True)
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, SOURCES.split()))
    libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"]
    subprocess.run(["g++", "-shared", "-fopenmp", *objects, "-o", output, *libraries], check=True)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
    build(Path(sys.argv[1]), Path(sys.argv[2]))
