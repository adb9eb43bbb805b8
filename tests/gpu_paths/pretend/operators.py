"""CUDA's rules for every operator, those of the backward pass included."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu_paths.pretend import nccl, waits
from tests.gpu_paths.pretend.memory import GPU, HOST, UNDECIDED, DeviceError, is_pinned, location, tensors_of

# These accept indices that are on the host, and copy them over.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs the result of these, or its size.
_SYNCHRONOUS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
_SYNCHRONOUS |= {"_unique2", "unique_dim", "unique_consecutive"}
_ATOMIC_ADDS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}


class OperatorRules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, kwargs = operator._opname, kwargs or {}
            inputs = tensors_of([args, list(kwargs.values())])
            # A tensor that no operator has labelled came from numpy, a file or a Python list.
            locations = [vars(tensor.untyped_storage()).setdefault("location", HOST) for tensor in inputs]
            if operator.namespace == "c10d":
                return nccl.collective(operator, args, kwargs)
            run = operator
            if GPU in locations and not operator.is_view:
                _check_devices(name, args, kwargs, inputs)
                nccl.check_none_in_flight(name, inputs)
                if name in _ATOMIC_ADDS and args[0].dtype == torch.bfloat16:
                    run = _atomic_adds(name)
            for graph in waits.capturing:
                graph.before(operator, args)
            result = run(*args, **kwargs)
            if name != "set_":
                _label_results(result, locations)
            for graph in waits.capturing:
                graph.captured.append((operator, args, kwargs, result))
            return result


def _label_results(result, locations):
    where = min(locations, key=[GPU, UNDECIDED, HOST].index, default=UNDECIDED)
    for tensor in tensors_of(result):
        storage = tensor.untyped_storage()
        if getattr(storage, "location", UNDECIDED) == UNDECIDED:
            storage.location = where


def _check_devices(name, args, kwargs, inputs):
    for tensor in inputs:
        if tensor.numel() and not tensor.untyped_storage().nbytes() and not name.endswith("_like"):
            raise DeviceError(f"{name} was given a tensor whose memory has been freed, of shape {list(tensor.shape)}")
    if name == "copy_":
        on_host = [tensor for tensor in args[:2] if location(tensor) == HOST and tensor.dim()]
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        if on_host and not (non_blocking and is_pinned(on_host[0])):
            waits.host_waits("a copy between host and device")
        return
    indices = tensors_of(args[1]) if name in _INDEXING else []
    if name in _SYNCHRONOUS or (
        not _is_masked_fill(name, args)
        and any(index.dtype == torch.bool or location(index) == HOST for index in indices)
    ):
        waits.host_waits(name)
    for position, tensor in enumerate(inputs):
        if location(tensor) != HOST or any(tensor is index for index in indices):
            continue
        is_written = position == 0 and name.endswith("_")
        if tensor.dim() or is_written or name in ("cat", "stack"):  # a single number may come from the host
            raise DeviceError(f"{name} mixes cuda and cpu tensors (argument {position}, shape {list(tensor.shape)})")


def _is_masked_fill(name, args):
    """Torch turns `x[mask] = number` into `masked_fill_`, which need not know how many entries the mask selects."""
    if "index_put" not in name or any(args[3:4]):
        return False
    indices, value = tensors_of(args[1]), args[2]
    is_one_mask = len(indices) == 1 and indices[0].dtype == torch.bool and location(indices[0]) == GPU
    return is_one_mask and value.numel() == 1 and location(value) != GPU


def _atomic_adds(name):
    """On a GPU the rows arrive in any order, and the sum is rounded after each."""

    def add_rows(target, dimension, index, source):
        target = target if name.endswith("_") else target.clone()
        if dimension != 0 or (index.dim() > 1 and index.stride(-1) != 0):  # not a sum of whole rows
            return getattr(target, name.rstrip("_") + "_")(dimension, index, source)
        rows = index if index.dim() == 1 else index[:, 0]
        order = torch.tensor(random.SystemRandom().sample(range(len(rows)), len(rows)), dtype=torch.long)
        return target.index_put_((rows[order],), source[order], accumulate=True)

    return add_rows
