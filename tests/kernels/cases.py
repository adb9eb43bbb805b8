"""What every backend must do. The tests run these on the CPU, in Triton's interpreter and on a GPU."""

from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.delta_rule import causal_convolution, gated_delta_rule
from prime_megatron.kernels.elementwise import geglu, rms_norm, rotate, swiglu
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.kernels.min_form import step_scores

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
ENTROPY_MODES = pytest.mark.parametrize("entropy", ["none", "value", "gradient"])
PACKS = {
    "one token": ([1], [(0, 0)]),
    "plain": ([5, 1, 170], [(0, 0)] * 3),
    "two groups": ([9, 4, 1, 150, 6, 3, 3, 2], [(0, 0), (0, 9), (0, 9), (0, 9), (0, 0), (164, 6), (164, 6), (0, 0)]),
    "prefix is part of a segment": ([12, 5, 7], [(0, 0), (0, 8), (2, 3)]),
    "groups with one opening": ([7, 3, 4, 20, 2, 5, 140], [(0, 0), (0, 7), (7, 3), (7, 3), (0, 7), (34, 2), (0, 7)]),
}


def normal(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    upstream = normal(*output.shape, dtype=torch.bfloat16).to(output)  # the same numbers in any precision
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def assert_near(results, expected, dtype):
    """Row by row, so that one wrong token shows among many right ones."""
    limit = 2e-5 if dtype == torch.float32 else 3e-2
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        errors, sizes = (torch.atleast_2d(x).flatten(1).norm(dim=1) for x in (result.double() - wanted, wanted))
        assert (errors <= limit * (sizes + sizes.mean()) + limit / 10).all(), (errors.max(), sizes.mean())


def assert_same_function(function, reference, *inputs):
    expected = with_gradients(reference, *(x.double() for x in inputs))
    results = with_gradients(function, *inputs)
    assert_near(results, expected, inputs[0].dtype)
    return results


def check_log_probs(backend, entropy, device="cpu", dtype=torch.float32, tokens=6, vocab=700, padded=768, group=None):
    hidden, weight = normal(tokens, 16, device=device, dtype=dtype) / 2, normal(padded, 16, device=device, dtype=dtype)
    targets = torch.linspace(0, vocab - 1, tokens, device=device).long()
    mine = torch.arange(padded).chunk(group.size())[group.rank()] if group else torch.arange(padded)

    def stack(log_probs, entropies):
        return log_probs[None] if entropy == "none" else torch.stack([log_probs, entropies])

    def ours(hidden, weight):
        options = {"vocab_size": vocab, "temperature": 0.7, "group": group, "backend": backend, "entropy": entropy}
        return stack(*token_log_probs(hidden, weight, targets, **options))

    def plain(hidden, weight):
        log_p = (hidden @ weight[:vocab].T / 0.7).log_softmax(-1)
        entropies = -(log_p.exp() * log_p).sum(-1)
        return stack(
            log_p.gather(1, targets[:, None])[:, 0], entropies if entropy == "gradient" else entropies.detach()
        )

    values, grad_hidden, grad_weight = with_gradients(ours, hidden, weight[mine])
    if group:
        dist.all_reduce(grad_hidden, group=group)
    expected = with_gradients(plain, hidden.double(), weight.double())
    assert values.dtype == torch.float32
    assert_near([values, grad_hidden, grad_weight.T], [*expected[:2], expected[2][mine].T], dtype)
    assert not grad_weight[mine >= vocab].any()
    with torch.no_grad():
        assert torch.equal(ours(hidden, weight[mine]), values)


def check_no_tokens(backend, device="cpu", group=None):
    def head(hidden, weight):
        options = {"vocab_size": 10, "temperature": 1.0, "group": group, "backend": backend, "entropy": "value"}
        return token_log_probs(hidden, weight, torch.zeros(0, dtype=torch.long, device=device), **options)[0]

    values, grad_hidden, grad_weight = with_gradients(head, normal(0, 4, device=device), normal(16, 4, device=device))
    assert (values.shape, grad_hidden.shape) == ((0,), (0, 4))
    assert not grad_weight.any()


def check_tensor_parallel(rank, store, backends):
    """One of two ranks."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for backend in backends:
        check_log_probs(backend, "gradient", vocab=103, padded=128, group=dist.group.WORLD)
        check_log_probs(backend, "none", vocab=103, padded=128, group=dist.group.WORLD)
        check_log_probs(backend, "gradient", vocab=50, padded=128, group=dist.group.WORLD)  # rank 1 is all padding
        check_no_tokens(backend, group=dist.group.WORLD)
    dist.destroy_process_group()


def check_attention(backend, lengths, prefixes, device="cpu", dtype=torch.float32, heads=(6, 2, 2), window=None):
    visible = torch.zeros(sum(lengths), sum(lengths), dtype=torch.bool, device=device)
    start_of = [stop - length for stop, length in zip(accumulate(lengths), lengths, strict=True) for _ in range(length)]
    for stop, length, (first, shared) in zip(accumulate(lengths), lengths, prefixes, strict=True):
        own = slice(stop - length, stop)
        visible[own, own] = visible.new_ones(length, length).tril()
        if shared:
            visible[own, :first] = visible[first, :first] & (torch.arange(first, device=device) < start_of[first])
            visible[own, first : first + shared] = True
    if window:
        visible &= visible.flip(1).cumsum(1).flip(1) <= window

    def plain(qkv):
        q, k, v = (x.repeat_interleave(heads[0] // x.shape[1], 1) for x in qkv.split(heads, 1))
        scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.2).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    def ours(qkv):
        segments = Segments.build(lengths, prefixes, torch.device(device))
        return packed_attention(*qkv.split(heads, 1), segments, scale=0.2, backend=backend, window=window)

    assert_same_function(ours, plain, normal(sum(lengths), sum(heads), 64, device=device, dtype=dtype))


DELTA_PACKS = {
    "independent": ([3, 130, 1, 64, 2], [(0, 0)] * 5),
    "shared": ([2, 70, 66, 1, 1, 5, 9], [(0, 0), (0, 2), (2, 70), (2, 70), (0, 2), (139, 1), (0, 0)]),
}


def token_by_token(step, state, segments):
    """Run a recurrence over each segment alone, from the start of its first prefix."""
    outputs = []
    for tokens, own in zip(segments.visible_tokens, segments.query_lengths, strict=True):
        current, seen = state, []
        for token in tokens.tolist():
            output, current = step(token, current)
            seen.append(output)
        outputs += seen[-own:]
    return torch.stack(outputs)


def check_convolution(backend, lengths, prefixes, device="cpu", dtype=torch.float32):
    segments = Segments.build(lengths, prefixes, torch.device(device))

    def plain(x, weight):
        def step(token, recent):
            recent = torch.cat([recent[1:], x[token, None, 8:]])
            return torch.nn.functional.silu((recent * weight.T).sum(0)), recent

        return token_by_token(step, torch.zeros_like(weight.T), segments)

    inputs = (normal(*shape, device=device, dtype=dtype) for shape in ((sum(lengths), 40), (32, 4)))
    assert_same_function(lambda x, w: causal_convolution(x[:, 8:], w, segments, backend=backend), plain, *inputs)


def check_delta_rule(backend, lengths, prefixes, device="cpu", dtype=torch.float32, key_heads=2, sizes=(16, 32)):
    segments, (key_size, value_size) = Segments.build(lengths, prefixes, torch.device(device)), sizes

    def split(x):
        """Two value heads for each key head: one that forgets slowly, and one that forgets within a few tokens."""
        q, k, v, gates = x.split([key_size, key_size, 2 * value_size, 4], -1)
        log_decay = -gates[..., :2].to(torch.promote_types(x.dtype, torch.float32)).square() * x.new_tensor([2**-6, 1])
        return q, k, v.unflatten(2, (2, -1)).flatten(1, 2), log_decay.flatten(1), gates[..., 2:].sigmoid().flatten(1)

    def plain(x):
        q, k, v, log_decay, beta = split(x)
        q, k = ((y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, 1) for y in (q, k))

        def step(token, state):
            state = state * log_decay[token, :, None, None].exp()
            error = v[token] - torch.einsum("hk,hkv->hv", k[token], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[token], k[token], error)
            return torch.einsum("hk,hkv->hv", q[token], state) / key_size**0.5, state

        return token_by_token(step, x.new_zeros(2 * key_heads, key_size, value_size), segments)

    x = normal(sum(lengths), key_heads, 2 * key_size + 2 * value_size + 4, device=device, dtype=dtype)
    assert_same_function(lambda x: gated_delta_rule(*split(x), segments, backend=backend), plain, x)


def check_rotate(backend, device="cpu", dtype=torch.float32):
    for heads, width in (1, 16), (19, 80):
        angles = normal(7, width // 2, device=device) * 3

        def ours(x, angles=angles):
            return rotate(x[:, 1:, :-8], angles.cos(), angles.sin(), backend=backend)

        def plain(x, angles=angles):
            turned = torch.complex(*x[:, 1:, :-8].chunk(2, -1)) * (1j * angles[:, None].double()).exp()
            return torch.cat([turned.real, turned.imag], -1)

        assert_same_function(ours, plain, normal(7, heads + 1, width + 8, device=device, dtype=dtype))


def check_partial_rotation(backend, device="cpu", dtype=torch.float32):
    angles = normal(7, 8, device=device) * 3

    def plain(x):
        turned = torch.complex(x[..., :8], x[..., 8:16]) * (1j * angles[:, None].double()).exp()
        return torch.cat([turned.real, turned.imag, x[..., 16:]], -1)

    x = normal(7, 3, 64, device=device, dtype=dtype)
    assert_same_function(lambda x: rotate(x, angles.cos(), angles.sin(), backend=backend), plain, x)


def check_geglu(backend, device="cpu", dtype=torch.float32):
    def plain(x):
        gate, up = x.chunk(2, -1)
        return gate / 2 * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up

    for shape in (3, 10), (5, 1, 2200):
        assert_same_function(lambda x: geglu(x, backend=backend), plain, normal(*shape, device=device, dtype=dtype) * 3)


def check_zero_centered_norm(backend, device="cpu", dtype=torch.float32):
    def ours(x, weight):
        return rms_norm(x[..., 8:], weight, 0.01, backend=backend, zero_centered=True)

    def plain(x, weight):
        return x[..., 8:] * (x[..., 8:].square().mean(-1, keepdim=True) + 0.01).rsqrt() * (1 + weight)

    for *leading, width in (70, 1, 3, 16), (70, 1, 576), (2, 5120):
        x = normal(*leading, width + 8, device=device, dtype=dtype) + 0.5
        output, *_ = assert_same_function(ours, plain, x, normal(width, device=device, dtype=dtype))
        assert output.dtype == dtype


def check_swiglu(backend, device="cpu", dtype=torch.float32):
    def plain(x):
        gate, up = x.chunk(2, -1)
        return gate * gate.sigmoid() * up

    for shape in (3, 10), (5, 1, 2200):
        assert_same_function(
            lambda x: swiglu(x, backend=backend), plain, normal(*shape, device=device, dtype=dtype) * 3
        )


def check_rms_norm(backend, device="cpu", dtype=torch.float32):
    def ours(x, weight):
        return rms_norm(x[..., 8:], weight, 0.01, backend=backend)

    def plain(x, weight):
        return x[..., 8:] * (x[..., 8:].square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight

    for *leading, width in (70, 1, 3, 16), (70, 1, 576), (2, 5120):
        x = normal(*leading, width + 8, device=device, dtype=dtype) + 0.5
        x[0] = 0  # only eps keeps this row finite
        output, *_ = assert_same_function(ours, plain, x, normal(width, device=device, dtype=dtype))
        assert output.dtype == dtype


ELEMENTWISE = check_rotate, check_partial_rotation, check_swiglu, check_geglu, check_rms_norm, check_zero_centered_norm


def step_logits(device="cpu", dtype=torch.float32):
    logits, is_step = normal(4, 2100, 2, device=device, dtype=dtype), normal(4, 2100, device=device) > 1.5
    is_step[0] = False  # no steps
    is_step[1] = torch.arange(2100, device=device) == 2099  # one step
    is_step[2, [700, 900, 1900]] = True  # a tie for the worst step
    logits[2, [700, 900, 1900]] = logits.new_tensor([9.0, -9.0])
    return logits, is_step


def check_step_scores(backend, device="cpu", dtype=torch.float32, tolerance=1e-5):
    logits, is_step = step_logits(device, dtype)
    for temperature in None, 0.1, 0.0, 5.0:
        expected = step_scores(logits, is_step, temperature, backend="torch")
        result = step_scores(logits, is_step.long(), temperature, backend=backend)
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    assert step_scores(logits, is_step, 0.0, backend=backend)[2].nonzero().tolist() == [[700]]
    assert step_scores(logits, is_step, 1e-7, backend=backend).isfinite().all()
    assert step_scores(logits[:0], is_step[:0], 0.1, backend=backend).shape == (0, 2100)
