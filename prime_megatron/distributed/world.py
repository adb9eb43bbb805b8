"""Joining the processes of a job, under torchrun or alone."""

import ctypes
import json
import os
import socket
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import lru_cache, partial
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from prime_megatron.distributed.devices import choose_device, local_rank, local_world_size
from prime_megatron.distributed.failure import attempt_prefix
from prime_megatron.distributed.network import choose_interface
from prime_megatron.errors import RunError
from prime_megatron.models.hub import offline

T = TypeVar("T")

# The supervisor ends a stalled job, and names the phase. This only has to be longer.
COLLECTIVE_TIMEOUT = timedelta(days=1)


def open_store() -> tuple[dist.Store, int, int]:
    """Connect to the job's key-value store. Returns it, this process's rank, and the number of ranks."""
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore(attempt_prefix(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")), store), rank, size


def join_world(opened: tuple[dist.Store, int, int] | None = None) -> torch.device:
    """Start torch.distributed unless it runs already: NCCL on GPUs, gloo on CPUs."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap of collectives relies on it
    device = choose_device()
    if not dist.is_initialized():
        store, rank, size = opened or open_store()
        exchange = partial(_exchange, store, rank, size)
        # Through the store: ranks that start different backends would wait for each other for ever.
        _require_equal("device", exchange("device", [device.type, _place(rank)]))
        master = "127.0.0.1" if size == local_world_size() else os.environ["MASTER_ADDR"]
        choose_interface(master, partial(exchange, "address"))
        if device.type == "cpu":
            _tune_for_cpu(size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return device


def host_group() -> dist.ProcessGroup:
    """Return the gloo group of all ranks, which carries Python objects and tensors on the host."""
    return _host_group(dist.group.WORLD)


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank. Values should be small: each is padded to the largest one's size."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=host_group())
    return values


def broadcast(message: bytes) -> bytes:
    """Return rank 0's message, on every rank."""
    if dist.get_world_size() == 1:
        return message
    dist.broadcast(size := torch.tensor([len(message)]), 0, host_group())
    buffer = bytearray(message if dist.get_rank() == 0 else int(size))
    if buffer:
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, host_group())
    return bytes(buffer)


def share_out(function: Callable[[int], T], count: int) -> list[T]:
    """Return `function` of 0 to `count` - 1 on every rank, with each rank computing a share of them."""
    ranks = dist.get_world_size()
    shares = gather([function(index) for index in range(dist.get_rank(), count, ranks)])
    return [shares[index % ranks][index // ranks] for index in range(count)]


def require_agreement(what: str, value: str) -> None:
    """Fail unless all ranks have the same value, which nodes that are set up differently would not."""
    _require_equal(what, gather([value, _place(dist.get_rank())]))


def first_ranks_first(load: Callable[[], T]) -> T:
    """Run `load` on rank 0, then on each other node's first rank, then on the rest with the hub switched off.

    So the hub is asked once a node, and what rank 0 put into a shared cache is there for the others.
    """
    if not dist.is_initialized():
        return load()
    turn = 0 if dist.get_rank() == 0 else 1 if local_rank() == 0 else 2
    for _ in range(turn):
        dist.barrier(host_group())
    with offline() if turn == 2 else nullcontext():
        loaded = load()
    for _ in range(2 - turn):
        dist.barrier(host_group())
    return loaded


def leave_world() -> None:
    dist.destroy_process_group()


def device_bytes(device: torch.device) -> int:
    """Return the size of a GPU's memory, or of this rank's share of the host's."""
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


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _exchange(store: dist.Store, rank: int, size: int, name: str, value: T) -> list[T]:
    keys = [f"{name}/{other}" for other in range(size)]
    store.set(keys[rank], json.dumps(value))
    store.wait(keys, COLLECTIVE_TIMEOUT)
    return [json.loads(each) for each in store.multi_get(keys)]


def _place(rank: int) -> str:
    return f"{socket.gethostname()} (rank {rank})"


def _require_equal(what: str, values_and_places: list[list[str]]) -> None:
    first_places: dict[str, str] = {}
    for value, place in values_and_places:
        first_places.setdefault(value, place)
    if len(first_places) > 1:
        found = "; ".join(f"{value} on {place}" for value, place in first_places.items())
        raise RunError(f"The ranks do not agree on the {what}: {found}.")


def _tune_for_cpu(ranks: int) -> None:
    mallopt, m_trim_threshold, m_mmap_threshold, m_mmap_max = ctypes.CDLL(None).mallopt, -1, -3, -4
    if ranks == 1:
        # By default each large tensor is mapped and unmapped, and a step spends a tenth of its time on page faults.
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)
        return
    # Between collectives such a heap breaks up, and grows to 1.7 times the memory in use. So tensors go straight back.
    mallopt(m_mmap_threshold, 256 << 10)
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Without a spare core, a waking gloo thread would push its rank aside, then spin on that rank's lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
