"""NCCL's rules over gloo: its tensors are on the GPU, and nothing may touch them before a collective is waited for."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.gpu_paths.pretend.memory import GPU, HOST, DeviceError, location, tensors_of, unchecked

# The collectives that overlap with compute. Each writes its first argument.
_OVERLAPPED = ("allgather", "reduce_scatter")
_in_flight = {}
"""For each such collective that has been started and not waited for: its name, and the addresses that it writes."""
overlapped = set()
"""The kinds of collective that were in flight while an operator ran."""


def group_of(args):
    return dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))


def collective(operator, args, kwargs):
    name = operator._opname
    if dist.get_backend(group_of(args)) != "nccl":
        return operator(*args, **kwargs)
    _check_arguments(name, tensors_of(args))
    check_none_in_flight(name, tensors_of(args), computes=False)
    result = operator(*args, **kwargs)
    for kind in _OVERLAPPED:
        if kind in name:
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            _in_flight[work] = kind, [_addresses(tensor) for tensor in tensors_of(args[:2])]
    return result


def check_none_in_flight(name, tensors, computes=True):
    for kind, busy in _in_flight.values():
        if computes:
            overlapped.add(kind)
        for own in map(_addresses, tensors):
            if any(own.start < other.stop and other.start < own.stop for other in busy):
                raise DeviceError(f"{name} uses memory of an {kind} that has not been waited for")


def _addresses(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()) if tensor.numel() else range(0)


def _check_arguments(name, tensors):
    for tensor in tensors:
        if location(tensor) == HOST:
            raise DeviceError(f"NCCL's {name} was given a CPU tensor of shape {list(tensor.shape)}")
        if not tensor.is_contiguous():
            raise DeviceError(f"NCCL's {name} was given a tensor that is not contiguous")
        if tensor.dtype == torch.int16:
            raise DeviceError(f"NCCL's {name} was given int16, which it has no type for")


class StandaloneGroup:
    """A `ProcessGroupNCCL` that was made directly, as the one between training and rollout ranks is."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def __getattr__(self, name):
        def checked(*args):
            _check_arguments(name, tensors_of(args))
            with unchecked():
                return getattr(self._gloo, name)(*args)

        return checked


def install():
    create_group, wait = distributed_c10d._new_process_group_helper, dist.Work.wait

    def create_over_gloo(size, rank, ranks, backend, *args, **kwargs):
        group, store = create_group(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):  # `get_backend` reads this, and so do the groups made from this one
            distributed_c10d._world.pg_map[group] = backend, store
        return group, store

    def wait_and_release(work, *args, **kwargs):
        _in_flight.pop(work, None)
        with unchecked():
            return wait(work, *args, **kwargs)

    distributed_c10d._new_process_group_helper = create_over_gloo
    distributed_c10d._get_object_coll_device = lambda group=None: GPU if dist.get_backend(group) == "nccl" else HOST
    dist.ProcessGroupNCCL, dist.Work.wait = StandaloneGroup, wait_and_release
