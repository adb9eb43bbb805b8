"""`torch.cuda` as a node of H100s would answer it."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.gpu_paths.pretend import waits
from tests.gpu_paths.pretend.memory import GPU, tensors_of, unchecked

CARD = SimpleNamespace(name="pretend H100", total_memory=79 << 30, major=9, minor=0, multi_processor_count=132)
CARDS = 64  # every rank of a test is on one node


class Stream:
    """A stream or an event. The pretend device has finished each operator when the call returns."""

    device = device_type = GPU

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        waits.host_waits("synchronize")

    def is_capturing(self):
        return bool(waits.capturing)

    def record_event(self, *_):
        return Stream()

    def record(self, *_):
        pass

    wait = wait_event = wait_stream = record


class Graph:
    """A CUDA graph: it replays the operators that it captured, on the very memory that they used then.

    Capturing runs nothing on a GPU, so what the operators overwrite meanwhile is put back.
    """

    def capture_begin(self, *_, **__):
        self.captured, self._overwritten = [], []
        waits.capturing.append(self)

    def before(self, operator, args):
        if operator._opname.endswith("_"):
            self._overwritten.append((args[0], args[0].clone()))

    def capture_end(self):
        waits.capturing.clear()
        with unchecked():
            while self._overwritten:
                torch.Tensor.copy_(*self._overwritten.pop())

    def pool(self):
        return 0

    def replay(self):
        with unchecked():
            for operator, args, kwargs, result in self.captured:
                for kept, fresh in zip(tensors_of(result), tensors_of(operator(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)


def install():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's `torch.compile` functions run as they are written
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": CARDS,
        "get_device_properties": CARD,
        "get_device_name": CARD.name,
        "get_device_capability": (CARD.major, CARD.minor),
        "mem_get_info": (CARD.total_memory, CARD.total_memory),
        "current_stream": Stream(),
        "default_stream": Stream(),
        "stream": nullcontext(),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    answers |= dict.fromkeys(["init", "_lazy_call", "set_device", "empty_cache", "manual_seed", "set_rng_state"])
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.current_device = lambda: int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.synchronize = lambda *_: waits.host_waits("synchronize")
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.CUDAGraph = Graph
    torch.cuda.nccl.version = lambda: (0, 0, 0)
