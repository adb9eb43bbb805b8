"""Compiles for sm_90 each launch that our wrappers make at real model sizes, and prints what ptxas says. No GPU."""

import os
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from prime_megatron.kernels.triton import elementwise, min_form, softmax

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.bool: "*u1", int: "i32", float: "fp32"}


def compile_launch(kernel, *args, grid, warmup, num_warps=4, **kwargs):
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    signature, constants, aligned = {}, {}, {}
    for place, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = TYPES[value.dtype if torch.is_tensor(value) else type(value)]
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize):
            aligned[(place,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": num_warps})
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        print(compiled.asm["ptx"], file=file, flush=True)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", file.name, "-o", os.devnull]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    print(kernel.__name__, constants, *(line.strip() for line in report.splitlines() if "spill" in line))


def main():
    triton.JITFunction.run = compile_launch
    wide, row = torch.zeros(2, 8192, dtype=torch.bfloat16), torch.zeros(2)
    for slope in None, row:
        softmax.summarise(wide, 1.0, slope is not None)
        softmax.differentiate(wide, 1.0, row, row, slope)
    for temperature in None, 0.1, 0.0:
        min_form.weighted_scores(wide.view(2, -1, 2), wide[:, :4096].bool(), temperature)
    elementwise.rotate(wide.view(2, 64, 128), torch.zeros(2, 64), torch.zeros(2, 64), 1.0)
    for gelu in False, True:
        elementwise.glu_backward(wide, gelu, elementwise.glu(wide, gelu))
    for width in 256, 5376:
        x, gain = wide[:, :width], torch.zeros(width)
        elementwise.rms_norm_backward(x, gain, 1e-6, elementwise.rms_norm(x, gain, 1e-6))


if __name__ == "__main__":
    main()
