"""Joining the processes of a job, under torchrun or alone."""

import ctypes
import os
import platform
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from prime_megatron.errors import UserError

# The supervisor ends a stalled job, and names the phase. This only has to be longer.
COLLECTIVE_TIMEOUT = timedelta(days=1)


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def open_store() -> tuple[dist.Store, int, int]:
    """The job's key-value store, this process's rank, and the number of ranks."""
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), rank, size


def join_world(opened: tuple[dist.Store, int, int] | None = None) -> torch.device:
    """Start torch.distributed unless it runs already: NCCL when there is a GPU, gloo otherwise."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap of collectives relies on it
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if local_world_size() > torch.cuda.device_count():
            raise UserError(f"{local_world_size()} ranks on this node, but {torch.cuda.device_count()} visible GPUs")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        store, rank, size = opened or open_store()
        if size == local_world_size():  # gloo would otherwise listen on whatever the host's name resolves to
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        if device.type == "cpu":
            _tune_for_cpu(size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return device


def leave_world() -> None:
    dist.destroy_process_group()


def device_bytes(device: torch.device) -> int:
    """A GPU's memory, or this rank's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // local_world_size()


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def dtype_name(dtype: torch.dtype | str) -> str:
    """As `model.dtype` and Hugging Face's configs write it."""
    return str(dtype).removeprefix("torch.")


def _tune_for_cpu(ranks: int) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    # By default each large tensor is mapped and unmapped, and a step spends a tenth of its time on page faults.
    mallopt, m_trim_threshold, m_mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(m_mmap_max, 0)
    mallopt(m_trim_threshold, 2**31 - 1)
    if ranks > 1 and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Without a spare core, a waking gloo thread would push its rank aside, then spin on that rank's lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
