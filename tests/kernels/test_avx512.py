import random
from dataclasses import replace

import pytest
import torch

from prime_megatron.backend.offload import Offloadable
from prime_megatron.errors import RunError
from prime_megatron.kernels import sizes
from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.avx512 import products
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.kernels.products import linear
from prime_megatron.kernels.selfcheck import check_kernels
from tests.kernels import cases

pytestmark = cases.needs_avx512
BF16, CPU = torch.bfloat16, torch.device("cpu")


def integers(*shape, seed=0):
    """Their products add up exactly in float32, in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape) + seed)).to(BF16)


def shapes():
    rng = random.Random(0)
    every_last_tile = [(rows, 34, 33) for rows in range(18)] + [(3, 5, outputs) for outputs in range(1, 40)]
    return [*every_last_tile, (2051, 64, 64), (9, 1, 1), *([rng.randint(1, 130) for _ in range(3)] for _ in range(100))]


def test_products_of_any_shape_are_exact():
    for rows, inputs, outputs in shapes():
        x, weight, grad = integers(rows, inputs), integers(outputs, inputs, seed=1), integers(rows, outputs, seed=2)
        expected = (x.float() @ weight.float().T).to(BF16)
        assert torch.equal(products.product(x, weight, transposed=True), expected), (rows, inputs, outputs)
        assert torch.equal(products.PackedWeight(weight)(x), expected), (rows, inputs, outputs)
        assert torch.equal(products.product(grad, weight, transposed=False), (grad.float() @ weight.float()).to(BF16))


def test_a_weight_gradient_is_added_once_and_nowhere_else():
    for rows, inputs, outputs in shapes():
        x, grad, buffer = integers(rows, inputs), integers(rows, outputs, seed=2), integers(outputs + 9, inputs).float()
        expected = buffer.clone()
        expected[1 : outputs + 1] += grad.float().T @ x.float()
        products.add_weight_gradient(buffer[1 : outputs + 1], grad, x)
        assert torch.equal(buffer, expected), (rows, inputs, outputs)


def test_a_nan_beside_an_operand_stays_out():
    x, weight = torch.full((7, 9), torch.nan, dtype=BF16), torch.full((11, 9), torch.nan, dtype=BF16)
    x[1:6], weight[1:10], buffer = 1, 1, torch.zeros(9, 9)
    products.add_weight_gradient(buffer, x[1:6], x[1:6])
    assert (buffer == 5).all()
    assert all((products.product(x[1:6], weight[1:10], transposed) == 9).all() for transposed in (False, True))


def test_a_rows_result_depends_on_neither_the_batch_nor_the_threads():
    x, weight, threads = cases.normal(77, 200, dtype=BF16), cases.normal(150, 200, dtype=BF16), torch.get_num_threads()
    whole = products.product(x, weight, transposed=True)
    try:
        torch.set_num_threads(1 if threads > 1 else 2)
        assert torch.equal(products.PackedWeight(weight)(x[30:33]), whole[30:33])
    finally:
        torch.set_num_threads(threads)


def test_a_linear_without_a_buffer_returns_its_gradients():
    x, weight = cases.normal(21, 1, 40, dtype=BF16), cases.normal(50, 40, dtype=BF16)
    cases.assert_same_function(lambda x, w: linear(x, w, backend="avx512"), lambda x, w: x @ w.T, x, weight)


def test_a_linear_sums_its_passes_in_the_buffer_and_can_be_offloaded():
    x, weight, grad = integers(21, 1, 40).requires_grad_(), integers(50, 40).requires_grad_(), integers(21, 1, 50)
    weight.main_grad = torch.zeros(50, 40)
    for _ in range(2):
        linear(x, weight, backend="avx512").backward(grad)
    assert weight.grad is None and torch.equal(weight.main_grad, 2 * grad[:, 0].float().T @ x[:, 0].float())
    Offloadable([weight, weight.main_grad]).release()
    assert weight.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_the_head_adds_torchs_gradient_to_the_buffer(kept_bytes, monkeypatch):
    monkeypatch.setattr(sizes, "KEPT_LOGIT_BYTES", kept_bytes)
    monkeypatch.setitem(sizes.PANEL_ENTRIES, "cpu", 1)
    options = {"vocab_size": 701, "temperature": 0.7, "group": None, "backend": "numba", "entropy": "gradient"}
    results = {}
    for backend in ("torch", "avx512"):
        hidden, weight = (cases.normal(rows, 16, dtype=BF16).requires_grad_() for rows in (7, 768))
        weight.main_grad = torch.zeros(768, 16)
        values = torch.stack(token_log_probs(hidden, weight, torch.arange(7) * 116, products=backend, **options))
        values.backward(cases.normal(2, 7))
        results[backend] = [values, hidden.grad, (weight.grad if backend == "torch" else weight.main_grad).T]
    cases.assert_near(results["avx512"], [x.double() for x in results["torch"]], BF16)
    assert weight.grad is None and not weight.main_grad[701:].any()


@pytest.mark.parametrize("heads", [(6, 2, 2), (2, 2, 2), (7, 1, 1)])
@pytest.mark.parametrize("pack", cases.PACKS)
def test_attention_equals_dense_masked_attention(pack, heads):
    cases.check_attention("avx512", *cases.PACKS[pack], dtype=BF16, heads=heads)


@pytest.mark.parametrize("size", [2, 8, 40, 128])
@pytest.mark.parametrize("sharpness", [1, 30])
def test_attention_with_any_head_size_and_large_scores(size, sharpness):
    segments = Segments.build([33, 1, 70], [(0, 0), (0, 33), (0, 33)], CPU)

    def attend(backend):
        return lambda x: packed_attention(*x.split([4, 2, 2], 1), segments, scale=sharpness / size, backend=backend)

    cases.assert_same_function(attend("avx512"), attend("torch"), cases.normal(104, 8, size, dtype=BF16))


def test_a_token_gets_nothing_at_all_from_later_ones():
    segments, qkv = Segments.build([50], [(0, 0)], CPU), cases.normal(50, 5, 16, dtype=BF16)
    changed = torch.cat([qkv[:21], 1e30 * qkv[21:].sign()])
    first, second = (
        packed_attention(*x.split([3, 1, 1], 1), segments, scale=0.25, backend="avx512") for x in (qkv, changed)
    )
    assert torch.equal(first[:21], second[:21])


def test_the_start_up_check_passes_and_sees_a_lost_gradient(monkeypatch):
    kernels = Kernels(attention="avx512", products="avx512")
    assert len(check_kernels(kernels, CPU, BF16)) == 2
    monkeypatch.setattr(products, "add_weight_gradient", lambda *_: None)
    with pytest.raises(RunError, match=r"kernels\.products=avx512 differs"):
        check_kernels(replace(kernels, attention="torch"), CPU, BF16)


EVERY_KERNEL = """
import sys, torch
from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.avx512 import products
torch.manual_seed(0)
qkv, x, weight = (torch.randn(shape).bfloat16() for shape in ((900, 5, 64), (300, 200), (200, 200)))
segments = Segments.build([100, 400, 400], [(0, 0), (0, 100), (0, 100)], qkv.device)
mixed = packed_attention(*qkv.requires_grad_().split([3, 1, 1], 1), segments, scale=0.13, backend="avx512")
mixed.backward(torch.randn_like(mixed))
products.add_weight_gradient(total := torch.randn(200, 200), x, x)
torch.save([mixed, qkv.grad, total, products.product(x, weight, False), products.PackedWeight(weight)(x)], sys.argv[1])
"""


@pytest.mark.slow
def test_kernels_from_the_cache_give_the_bits_of_freshly_compiled_ones(tmp_path):
    cases.check_cached_kernels(EVERY_KERNEL, tmp_path, kernels=6)
