import pytest
import torch

from prime_megatron.kernels.elementwise import rms_norm, swiglu
from tests.kernels import cases


@cases.DTYPES
@pytest.mark.parametrize("check", [cases.check_rotate, cases.check_swiglu, cases.check_rms_norm])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_values_and_gradients_equal_the_formula(backend, check, dtype):
    check(backend, dtype=dtype)


def test_only_inputs_are_saved_for_the_backward_pass():
    x, weight = (cases.normal(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((4, 8), (8,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        rms_norm(x, weight, 1e-6, backend="cpu")
        swiglu(x, backend="cpu")
    assert set(saved) == {x.data_ptr(), weight.data_ptr()}
