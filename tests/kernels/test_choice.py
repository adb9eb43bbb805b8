import pytest
import torch

from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import Kernels, choose_kernels
from prime_megatron.settings.kernels import KernelsConfig

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_on_a_cpu(dtype):
    described = choose_kernels(KernelsConfig(), CPU, dtype).describe()
    assert described == "layers local, attention cpu, log_probs cpu, step_weights torch, elementwise cpu"


def test_the_twins_can_be_named():
    config = KernelsConfig(layers="local", attention="torch", log_probs="torch", elementwise="torch", experts="torch")
    assert choose_kernels(config, CPU, torch.float32) == Kernels()


@pytest.mark.parametrize(
    ("key", "backend", "device", "need"),
    [
        ("layers", "transformer_engine", "cpu", "a CUDA device"),
        ("log_probs", "triton", "cpu", "a CUDA device"),
        ("attention", "flash", "cuda", "model.dtype=bfloat16"),
        ("delta_rule", "fla", "cpu", "a CUDA device"),
        ("attention", "cpu", "cuda", "a run on the CPU"),
    ],
)
def test_a_backend_that_cannot_run_is_refused_by_name(key, backend, device, need):
    with pytest.raises(UserError, match=f"kernels.{key}={backend} needs {need}"):
        choose_kernels(KernelsConfig(**{key: backend}), torch.device(device), torch.float32)
