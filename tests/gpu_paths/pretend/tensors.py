"""What Python code sees of the pretend device: `tensor.device`, `tensor.to(...)` and the `device=` of a new tensor."""

import torch
from torch.overrides import TorchFunctionMode

from tests.gpu_paths.pretend import memory
from tests.gpu_paths.pretend.attention import flash_attention_forward
from tests.gpu_paths.pretend.memory import GPU, HOST, UNDECIDED, DeviceError, device_type, label, location
from tests.gpu_paths.pretend.waits import host_waits


class Transfer(torch.autograd.Function):
    """A copy to the other side of the bus, whose gradient travels back."""

    @staticmethod
    def forward(ctx, tensor, destination):
        ctx.origin = location(tensor)
        return label(tensor.clone(), destination)

    @staticmethod
    def backward(ctx, gradient):
        return Transfer.apply(gradient, ctx.origin), None


def move(tensor, *arguments, device=None, dtype=None, non_blocking=False, **options):
    """`Tensor.to`, in any of its signatures."""
    for argument in arguments:
        match argument:
            case torch.Tensor():
                device, dtype = HOST if location(argument) == HOST else GPU, argument.dtype
            case torch.dtype():
                dtype = argument
            case bool():
                non_blocking = argument
            case str() | int() | torch.device():
                device = argument
    # CUDA copies from pageable memory through a small staging buffer, and the host waits until that is free.
    is_asynchronous = non_blocking and (location(tensor) != HOST or memory.is_pinned(tensor))
    converted = tensor.to(dtype or tensor.dtype, **options)
    if device is None or device_type(device) == location(tensor):
        return converted
    if not is_asynchronous and tensor.numel():
        host_waits(f"a copy to the {device_type(device)}")
    return Transfer.apply(converted, device_type(device))


def _pinned_copy(tensor):
    if location(tensor) == GPU:
        raise DeviceError("only a CPU tensor can be pinned")
    return memory.pin(tensor.clone())


def _to_numpy(*_, **__):
    raise DeviceError("a CUDA tensor cannot be converted to numpy")


def _to_list(tensor):
    host_waits("tolist")
    return tensor.tolist()


def _type(tensor, *arguments, **options):
    result = tensor.type(*arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


_FOR_ANY_TENSOR = {
    "to": move,
    "cuda": lambda tensor, device=None, non_blocking=False: move(tensor, GPU, non_blocking=non_blocking),
    "cpu": lambda tensor: move(tensor, HOST),
    "pin_memory": _pinned_copy,
    "is_pinned": memory.is_pinned,
    "_flash_attention_forward": flash_attention_forward,
}
_FOR_GPU_TENSORS = {
    "device": lambda _: torch.device(GPU, torch.cuda.current_device()),
    "is_cuda": lambda _: True,
    "is_cpu": lambda _: False,
    "type": _type,
    "tolist": _to_list,
    "numpy": _to_numpy,
    "__array__": _to_numpy,
}


def function_name(function):
    """The name of a torch function, or of the tensor's property whose getter it is."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


class DeviceView(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs, first = function_name(function), dict(kwargs or {}), args[0] if args else None
        if isinstance(first, torch.Tensor):
            if name in _FOR_ANY_TENSOR:
                return _FOR_ANY_TENSOR[name](*args, **kwargs)
            if name in _FOR_GPU_TENSORS and location(first) != HOST:
                return _FOR_GPU_TENSORS[name](*args, **kwargs)
        if name in ("device", "_parse_to"):  # without a GPU, torch cannot tell which kind of device a bare number is
            return function(*((f"{GPU}:{first}", *args[1:]) if isinstance(first, int) else args), **kwargs)
        return _call_and_label(function, name, args, kwargs)


def _call_and_label(function, name, args, kwargs):
    asked = None if kwargs.get("device") is None else device_type(kwargs["device"])
    if asked == GPU:
        kwargs["device"] = HOST
    pinned = kwargs.pop("pin_memory", False)
    result = function(*args, **kwargs)
    if not isinstance(result, torch.Tensor):
        return result
    if asked == GPU and name in ("tensor", "as_tensor", "new_tensor"):  # made on the host, and copied from there
        return move(result, GPU)
    if asked:
        label(result, asked)
    elif location(result) == UNDECIDED:
        label(result, GPU if GPU in map(location, memory.tensors_of(args)) else HOST)
    return memory.pin(result) if pinned else result


def keep_on_in_backward(mode):
    """Torch switches a function mode off during each call that it handles, and `backward` is one such call."""
    run_backward = torch.autograd._engine_run_backward

    def run_with_mode(*args, **kwargs):
        if torch._C._len_torch_function_stack():
            return run_backward(*args, **kwargs)
        with mode():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_with_mode
