"""A strict pretend GPU, on which a machine without one runs the product's CUDA, NCCL and TransformerEngine paths.

Tensors stay in host memory and hold real numbers. Each storage carries a label that says where CUDA would keep it, and
every operator is checked against the rules that CUDA and NCCL enforce. This finds mistakes in our code and in our use
of the libraries. It is no run on a GPU: it has no streams, no allocator, no `torch.compile` and no compiled kernel.

Call `install` before Megatron is imported, and run the product inside `with device()`. Both hold for the main thread.
"""

import os
from contextlib import contextmanager

from tests.gpu_paths.pretend import cuda, nccl
from tests.gpu_paths.pretend.operators import OperatorRules
from tests.gpu_paths.pretend.tensors import DeviceView, keep_on_in_backward


def install(with_transformer_engine):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    cuda.install()
    nccl.install()
    keep_on_in_backward(DeviceView)
    from tests.gpu_paths.pretend import fla, transformer_engine, triton

    triton.install()
    if with_transformer_engine:
        transformer_engine.install()
        fla.install()


@contextmanager
def device():
    with DeviceView(), OperatorRules():
        yield
