import pytest
import torch

from prime_megatron.kernels.elementwise import rms_norm, swiglu
from tests.kernels import cases


@cases.DTYPES
@pytest.mark.parametrize("check", cases.ELEMENTWISE)
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_values_and_gradients_equal_the_formula(backend, check, dtype):
    check(backend, dtype=dtype)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_small_zero_centered_weight_is_not_rounded_away(backend):
    x, weight = cases.normal(64, 64, dtype=torch.bfloat16), torch.full((64,), 0.003, dtype=torch.bfloat16)
    scaled, plain = (rms_norm(x, w, 1e-6, backend=backend, zero_centered=True) for w in (weight, weight * 0))
    assert float(scaled.float().norm() / plain.float().norm()) == pytest.approx(1.003, abs=5e-4)


def test_only_inputs_are_saved_for_the_backward_pass():
    x, weight = (cases.normal(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((4, 8), (8,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        rms_norm(x, weight, 1e-6, backend="cpu")
        swiglu(x, backend="cpu")
    assert set(saved) == {x.data_ptr(), weight.data_ptr()}
