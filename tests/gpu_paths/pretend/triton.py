"""Triton's kernels on the pretend device: its own interpreter runs them, after the check that a launch makes."""

from triton.runtime.interpreter import GridExecutor

from tests.gpu_paths.pretend import nccl
from tests.gpu_paths.pretend.memory import require_on_gpu, tensors_of, unchecked


def install():
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        name, tensors = f"the Triton kernel {executor.fn.__name__}", tensors_of([args, list(kwargs.values())])
        with unchecked():
            require_on_gpu(name, tensors)
            nccl.check_none_in_flight(name, tensors)
            return interpret(executor, *args, **kwargs)

    GridExecutor.__call__ = launch
