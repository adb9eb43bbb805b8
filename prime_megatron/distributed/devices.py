"""Which device a rank trains on. A job that should have GPUs never goes on without them."""

import os
import socket
import warnings
from pathlib import Path

import torch

from prime_megatron.errors import RunError, UserError

# Set by SLURM, by hand, and by the NVIDIA container toolkit.
_GPU_VARIABLES = (
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
    "SLURM_GPUS_ON_NODE",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
)
_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
DEVICE_FILES = Path("/dev")


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose_device() -> torch.device:
    """Start and return this rank's GPU. Return the CPU only if there is no sign of a GPU, or all are hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # starting CUDA raises the same cause
        reason = "torch sees a GPU" if torch.cuda.is_available() else _sign_of_gpus()
    if reason is None:
        return torch.device("cpu")
    try:
        torch.cuda.init()
        if local_world_size() > (count := torch.cuda.device_count()):
            raise UserError(f"{local_world_size()} ranks on {socket.gethostname()}, but {count} visible GPUs")
        device = torch.device("cuda", local_rank())
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a GPU can be visible, yet busy, broken or too old for this build
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise RunError(
            f"CUDA cannot start on {socket.gethostname()}, although {reason}: {cause}. {_requirement()} "
            "To train on the CPU all the same, set CUDA_VISIBLE_DEVICES=-1."
        ) from error
    return device


def _sign_of_gpus() -> str | None:
    for name in _GPU_VARIABLES:
        value = os.environ.get(name, "")
        if value not in ("", "none", "void", "NoDevFiles") and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"the job asked for GPUs ({name}={value})"
    files = sorted(DEVICE_FILES.glob("nvidia[0-9]*"))
    return f"the node has GPUs ({files[0]})" if files else None


def _requirement() -> str:
    if not (cuda := torch.version.cuda):
        return f"torch {torch.__version__} is built for the CPU: install a CUDA build."
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or newer" if oldest else "a driver that supports it"
    return f"This torch is built for CUDA {cuda}, which needs {driver}; `nvidia-smi` shows the node's."
