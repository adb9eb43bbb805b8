"""The installed packages, and the processor."""

import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path

import torch

from prime_megatron.doctor.examination import Finding, Gather
from prime_megatron.models.files import dtype_name

# By distribution name: the module, and what does its job when an optional one is absent.
PACKAGES = {
    "python": ("sys", None),
    "prime-megatron": ("prime_megatron", None),
    "torch": ("torch", None),
    "megatron-core": ("megatron", None),
    "transformers": ("transformers", None),
    "triton": ("triton", "torch's kernels are used"),
    "transformer-engine": ("transformer_engine", "the local layers are used"),
    "apex": ("fused_weight_gradient_mlp_cuda", "gradients are accumulated by torch"),
    "vllm": ("vllm", "the embedded engine generates"),
}


def package(name: str, gather: Gather) -> Finding:
    """Check that a package has the same version on every rank. Whether it works is for the later checks to find."""
    versions = gather(_version(name))
    if len(set(versions)) > 1:
        found = (f"{version or 'none'} on rank {versions.index(version)}" for version in dict.fromkeys(versions))
        return Finding("FAILED", f"the ranks differ: {', '.join(found)}")
    if versions[0]:
        return Finding("ok", versions[0])
    fallback = PACKAGES[name][1]
    return Finding("skipped", f"not installed; {fallback}") if fallback else Finding("FAILED", "not installed")


def compute(device: torch.device, dtype: torch.dtype) -> Finding:
    ones = torch.ones(64, 64, device=device, dtype=dtype)
    if not (ones @ ones == 64).all():
        return Finding("FAILED", f"a matrix product on {device} gave a wrong result")
    trains = f"trains in {dtype_name(dtype)}"
    if device.type == "cpu":
        build = f"built for CUDA {torch.version.cuda} but sees no GPU" if torch.version.cuda else "built for the CPU"
        detail = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads), {trains}; torch is {build}"
        return Finding("warning" if torch.version.cuda else "ok", detail)
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return Finding(
        "ok",
        f"{torch.cuda.get_device_name(device)}, {free:.0f} of {total:.0f} GiB free, {trains}; "
        f"driver {_driver()}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}",
    )


def _driver() -> str:
    file = Path("/proc/driver/nvidia/version")
    found = re.search(r"\d{3,}\.[\d.]+", file.read_text()) if file.is_file() else None
    return found[0] if found else "unknown"


def _version(name: str) -> str | None:
    if name == "python":
        return platform.python_version()
    try:
        if importlib.util.find_spec(PACKAGES[name][0]) is None:
            return None
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "a source tree, of no known version"
