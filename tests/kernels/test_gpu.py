"""Every CUDA backend, on a real device."""

from importlib.util import find_spec

import pytest
import torch

from prime_megatron.kernels import attention
from prime_megatron.kernels.choice import Kernels, choose_kernels
from prime_megatron.kernels.elementwise import rms_norm, rotate, swiglu
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.kernels.selfcheck import check_kernels
from prime_megatron.settings.kernels import KernelsConfig
from tests.kernels import cases

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@cases.DTYPES
@cases.ENTROPY_MODES
@pytest.mark.parametrize("backend", ["triton", "transformer_engine", "torch"])
def test_log_probs(backend, entropy, dtype):
    if backend == "transformer_engine":
        pytest.importorskip("transformer_engine.pytorch.cross_entropy")
    cases.check_log_probs(backend, entropy, CUDA, dtype, tokens=2001, vocab=151_665, padded=151_936)
    cases.check_no_tokens(backend, CUDA)


@pytest.mark.parametrize("pack", cases.PACKS)
@pytest.mark.parametrize("heads", [(6, 2, 2), (2, 2, 2)])
def test_flash_attention(pack, heads):
    cases.check_attention("flash", *cases.PACKS[pack], CUDA, torch.bfloat16, heads)


@pytest.mark.parametrize("window", [1, 150])
def test_flash_attention_with_a_sliding_window(window):
    cases.check_attention("flash", [30, 280, 5], [(0, 0), (0, 30), (0, 30)], CUDA, torch.bfloat16, window=window)


@pytest.mark.parametrize("pack", [([8192], [(0, 0)]), ([100, 5900, 5800], [(0, 0), (0, 100), (0, 100)])])
def test_cudnn_attention(pack):
    assert attention._cudnn_pays(attention.Segments.build(*pack, CUDA))
    cases.check_attention("cudnn", *pack, CUDA, torch.bfloat16, (2, 1, 1))


@cases.DTYPES
def test_elementwise(dtype):
    for check in cases.ELEMENTWISE:
        check("triton", CUDA, dtype)


@pytest.mark.skipif(find_spec("fla") is None, reason="needs fla-core")
def test_flash_linear_attention():
    """One shape of heads, the start-up check's, since the kernels are tuned anew for each."""
    assert choose_kernels(KernelsConfig(), CUDA, torch.bfloat16).delta_rule == "fla"
    assert len(check_kernels(Kernels(delta_rule="fla"), CUDA, torch.bfloat16)) == 1
    for pack in cases.DELTA_PACKS.values():
        cases.check_delta_rule("fla", *pack, CUDA, torch.bfloat16, key_heads=1, sizes=(128, 128))


@cases.DTYPES
def test_triton_step_scores(dtype):
    cases.check_step_scores("triton", CUDA, dtype)


@pytest.mark.skipif(find_spec("transformer_engine") is None, reason="needs TransformerEngine")
def test_transformer_engine_step_scores():
    cases.check_step_scores("transformer_engine", CUDA, tolerance=2e-3)


@cases.DTYPES
def test_what_auto_chooses_passes_the_start_up_check(dtype):
    lines = check_kernels(choose_kernels(KernelsConfig(delta_rule="torch"), CUDA, dtype), CUDA, dtype)
    assert len(lines) == (3 if dtype == torch.float32 else 4)


def test_a_new_token_count_compiles_nothing(monkeypatch):
    import triton

    def layer(x, weight):
        angles = torch.zeros(len(x), 8, device=CUDA)
        x = rotate(rms_norm(x, weight[0], 1e-6, backend="triton", zero_centered=True), angles, angles, backend="triton")
        options = {"vocab_size": 64, "temperature": 1.0, "group": None, "backend": "triton", "entropy": "value"}
        return token_log_probs(swiglu(x.flatten(1), backend="triton"), weight, angles[:, 0].long(), **options)[0]

    def run(tokens):
        cases.with_gradients(layer, cases.normal(tokens, 2, 16, device=CUDA), cases.normal(64, 16, device=CUDA))

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    run(37)
    first = len(compiled)
    for tokens in 2, 16, 4096, 5001:
        run(tokens)
    assert first > 0 and compiled[first:] == []
