import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from prime_megatron.backend.offload import Offloadable
from prime_megatron.kernels import softmax
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.elementwise import rms_norm, swiglu
from prime_megatron.kernels.numba import compiling, decoding, elementwise
from prime_megatron.kernels.numba import softmax as fused_softmax
from prime_megatron.kernels.selfcheck import check_kernels
from tests.kernels import cases
from tests.ranks import ROOT

BF16 = torch.bfloat16


def applied(function, values):
    @numba.njit
    def each(values):
        return np.array([function(value) for value in values])

    return torch.from_numpy(each(values.numpy()))


def test_rounding_equals_torchs_for_every_bfloat16_and_the_floats_around_its_ties():
    bits = (torch.arange(1 << 16)[:, None] << 16 | torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).flatten()
    values = bits.to(torch.int32).view(torch.float32)
    rounded = applied(compiling.narrow, values).view(BF16)
    torch.testing.assert_close(rounded, values.to(BF16), rtol=0, atol=0, equal_nan=True)


def test_exp_is_as_exact_as_its_float32_argument():
    x = torch.linspace(-60, 60, 100_001)
    errors = (applied(compiling.exp, x) / x.double().exp() - 1).abs()
    assert (errors < 4e-7 + 1e-7 * x.abs()).all()


@pytest.mark.parametrize("check", [cases.check_rotate, cases.check_swiglu, cases.check_rms_norm])
def test_elementwise_values_and_gradients_equal_the_formula(check):
    check("numba", dtype=BF16)


@cases.ENTROPY_MODES
def test_log_probs_and_gradients_equal_log_softmax(entropy):
    cases.check_log_probs("numba", entropy, dtype=BF16, vocab=9001, padded=9600)


@pytest.mark.parametrize("shift", [-3e4, -50, 0, 3e4])
def test_logits_of_any_size_and_sign_are_summarised(shift):
    logits = (cases.normal(5, 333) * (1 + abs(shift) / 50) + shift).to(BF16)
    torch.testing.assert_close(
        fused_softmax.summarise(logits, 2.0, True), softmax.summarise(logits, 2.0, True), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_row_alone(bad):
    x = cases.normal(2, 256, dtype=BF16)
    x[0, 77] = bad
    results = swiglu(x, backend="numba"), rms_norm(x, x[1].clone(), 1e-6, backend="numba")
    for result in (*results, fused_softmax.summarise(x, 1.0, True).T):
        assert result.isfinite().all(1).tolist() == [False, True]


def test_no_tokens_give_no_gradient():
    x, weight = cases.normal(0, 1, 8, dtype=BF16), cases.normal(8, dtype=BF16)
    output, _, grad_weight = cases.with_gradients(
        lambda x, weight: swiglu(rms_norm(x, weight, 1e-6, backend="numba"), backend="numba"), x, weight
    )
    assert output.shape == (0, 1, 4) and not grad_weight.any()


def test_accumulation_equals_torchs_and_leaves_the_model_free_to_be_offloaded():
    buffer, addend, weight = cases.normal(1000), cases.normal(9, 70, dtype=BF16).T, cases.normal(9, dtype=BF16)
    expected = buffer.clone()
    expected[5:635] += addend.flatten()
    elementwise.accumulate(buffer[5:635].view(70, 9), addend)
    cases.with_gradients(lambda x, weight: rms_norm(x, weight, 1e-6, backend="numba"), addend, weight)
    assert torch.equal(buffer, expected)
    Offloadable([buffer, weight]).release()
    assert buffer.untyped_storage().nbytes() == weight.untyped_storage().nbytes() == 0


@pytest.mark.parametrize(("group", "size"), [(2, 8), (3, 64), (7, 24)])
def test_a_decoding_step_stores_its_token_and_attends_to_no_more_than_the_row_has(group, size):
    places = torch.tensor([[1, 20, 0], [0, 0, 0], [1, 20, 36], [0, 3, 17]])
    queries, new, means = (cases.normal(4, heads, size, dtype=BF16) / 2 for heads in (2 * group + 1, 4, 2))
    queries = queries[:, 1:].contiguous()
    prompts, responses = cases.normal(2, 2, 2, 32, size, dtype=BF16), cases.normal(2, 4, 2, 37, size, dtype=BF16)
    stored, mixed = responses.clone(), torch.empty_like(queries)
    decoding.step_attention(group, size)(queries, new, means, prompts, responses, places, mixed.flatten(1))
    for row, (slot, shared, own) in enumerate(places.tolist()):
        stored[:, row, :, own] = torch.stack([new[row, :2] - means[row], new[row, 2:]])
        keys, values = torch.cat([prompts[:, slot, :, :shared], stored[:, row, :, : own + 1]], 2).double()
        expected = (queries[row].view(2, group, size).double() @ keys.mT).softmax(-1) @ values
        torch.testing.assert_close(mixed[row].double(), expected.flatten(0, 1), rtol=2**-8, atol=1e-5)
    assert torch.equal(responses, stored)


def test_the_start_up_check_passes():
    assert len(check_kernels(Kernels(log_probs="numba", elementwise="numba"), torch.device("cpu"), BF16)) == 2


def test_the_number_of_threads_is_torchs_and_changes_no_bit():
    script = """
import numba, torch
from prime_megatron.kernels.numba.elementwise import rms_norm_backward
torch.manual_seed(0)
x, weight, grad = (torch.randn(shape).bfloat16() for shape in ((700, 96), 96, (700, 96)))
first = rms_norm_backward(x, weight, 1e-6, grad)
assert (torch.get_num_threads(), numba.get_num_threads()) == (1, 1)
torch.set_num_threads(3)
assert all(map(torch.equal, first, rms_norm_backward(x, weight, 1e-6, grad)))
assert (torch.get_num_threads(), numba.get_num_threads()) == (3, 3)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)


EVERY_KERNEL = """
import sys, numpy as np, torch
from prime_megatron.kernels.numba import decoding, elementwise, softmax
torch.manual_seed(0)
def normal(*shape): return torch.randn(shape).bfloat16()
x, weight, logits, queries, new, mixed = normal(3000, 200), normal(200), normal(3000, 200), *normal(3, 3000, 4, 64)
summary = softmax.summarise(logits, 1.3, True)
softmax.differentiate(logits, 1.3, *summary)
turns = torch.randn(3000, 8, 32, dtype=torch.complex64)
decoding.split_heads(normal(3000, 8, 64) / 3, normal(6, 64) / 3, np.float32(1e-6), turns, queries, new)
caches, places = (normal(2, 1, 2, 160, 64), normal(2, 3000, 2, 4, 64)), torch.tensor([[0, 149, 3]] * 3000)
decoding.step_attention(2, 64)(queries, new, normal(3000, 2, 64), *caches, places, mixed.flatten(1))
torch.save([
    summary, logits, queries, new, mixed, elementwise.rotate(queries, *torch.randn(2, 3000, 32), 1.0),
    elementwise.swiglu(x), elementwise.swiglu_backward(normal(3000, 400), x),
    elementwise.rms_norm(x, weight, 1e-6), *elementwise.rms_norm_backward(x, weight, 1e-6, logits),
], sys.argv[1])
"""


@pytest.mark.slow
def test_kernels_from_the_cache_give_the_bits_of_freshly_compiled_ones(tmp_path):
    cases.check_cached_kernels(EVERY_KERNEL, tmp_path, kernels=9)


ADD_THREE = """
import torch
from prime_megatron.kernels.numba.elementwise import accumulate
accumulate(total := torch.zeros(1), torch.tensor([3.0]).bfloat16())
print(total.item())
"""


@pytest.mark.slow
def test_a_cached_kernel_is_compiled_again_when_only_a_helper_has_changed(tmp_path):
    package = shutil.copytree(ROOT / "prime_megatron", tmp_path / "prime_megatron")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def result():
        return float(subprocess.check_output([sys.executable, "-c", ADD_THREE], cwd=tmp_path, env=environment))

    assert result() == 3
    helpers = package / "kernels/numba/compiling.py"
    helpers.write_text(helpers.read_text().replace("def widen(", "def widen(bits): return 7\ndef unused("))
    assert result() == 7
