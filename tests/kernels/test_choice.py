import pytest
import torch

from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import Kernels, choose_backend, choose_kernels
from prime_megatron.settings.kernels import KernelsConfig

CPU = torch.device("cpu")


def pretend(monkeypatch, avx512, amx=False):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)


@pytest.mark.parametrize(
    ("dtype", "fused", "decoding"), [(torch.float32, "cpu", "torch"), (torch.bfloat16, "numba", "numba")]
)
def test_auto_on_a_cpu(dtype, fused, decoding, monkeypatch):
    pretend(monkeypatch, avx512=False)
    described = choose_kernels(KernelsConfig(), CPU, dtype).describe()
    assert described == f"layers local, attention cpu, log_probs {fused}, step_weights torch, elementwise {fused}"
    assert choose_backend("decoding", "auto", CPU, dtype) == decoding
    assert choose_backend("decoding", "auto", torch.device("cuda"), dtype) == "torch"


def test_auto_takes_avx512_in_bfloat16_unless_there_is_amx(monkeypatch):
    pretend(monkeypatch, avx512=True)
    assert "attention avx512, products avx512" in choose_kernels(KernelsConfig(), CPU, torch.bfloat16).describe()
    assert "avx512" not in choose_kernels(KernelsConfig(), CPU, torch.float32).describe()
    assert choose_backend("products", "auto", torch.device("cuda"), torch.bfloat16) == "torch"
    pretend(monkeypatch, avx512=True, amx=True)
    assert "attention cpu, log_probs" in choose_kernels(KernelsConfig(), CPU, torch.bfloat16).describe()
    assert choose_backend("products", "avx512", CPU, torch.bfloat16) == "avx512"
    pretend(monkeypatch, avx512=False)
    with pytest.raises(UserError, match=r"kernels\.products=avx512 needs a processor with AVX512-BF16"):
        choose_backend("products", "avx512", CPU, torch.bfloat16)


def test_the_twins_can_be_named():
    config = KernelsConfig(layers="local", attention="torch", log_probs="torch", elementwise="torch", experts="torch")
    assert choose_kernels(config, CPU, torch.float32) == Kernels()


@pytest.mark.parametrize(
    ("key", "backend", "device", "need"),
    [
        ("layers", "transformer_engine", "cpu", "a CUDA device"),
        ("log_probs", "triton", "cpu", "a CUDA device"),
        ("attention", "flash", "cuda", "model.dtype=bfloat16"),
        ("attention", "cpu", "cuda", "a run on the CPU"),
        ("elementwise", "numba", "cpu", "a run on the CPU in bfloat16"),
    ],
)
def test_a_backend_that_cannot_run_is_refused_by_name(key, backend, device, need):
    with pytest.raises(UserError, match=f"kernels.{key}={backend} needs {need}"):
        choose_kernels(KernelsConfig(**{key: backend}), torch.device(device), torch.float32)
