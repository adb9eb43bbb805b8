"""CUDA graphs. Launching a decoding step's kernels one by one takes longer than running them."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Graphs:
    """Records a function once for each shape of its inputs, and replays it from then on."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._state: Hashable = None

    def run(self, function: Callable[..., Tensor], inputs: list[Tensor], state: Hashable) -> Tensor:
        """Return `function(*inputs)`, valid until the next call. Its effects happen exactly once.

        `state` must change whenever a tensor that it uses, other than the inputs, moves in memory.
        """
        if state != self._state:
            self._recorded.clear()
            self._state = state
            torch.cuda.empty_cache()  # which the allocator cannot do for itself if it runs short while recording
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._recorded:
            with _on_recording_stream(inputs[0].device):
                # Libraries set themselves up on first use, which cannot be recorded.
                unrecorded = None if self._recorded else function(*inputs)
                self._recorded[shapes] = self._record(function, [tensor.clone() for tensor in inputs])
            if unrecorded is not None:
                return unrecorded
        graph, placeholders, output = self._recorded[shapes]
        for placeholder, tensor in zip(placeholders, inputs, strict=True):
            placeholder.copy_(tensor)
        graph.replay()
        return output

    def _record(
        self, function: Callable[..., Tensor], inputs: list[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _, _ in self._recorded.values()), None)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's threads go on meanwhile
        try:
            output = function(*inputs)
        finally:
            graph.capture_end()
        return graph, inputs, output


@contextmanager
def _on_recording_stream(device: torch.device) -> Iterator[None]:
    stream = _recording_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(device).wait_stream(stream)


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for recording graphs, since cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)
