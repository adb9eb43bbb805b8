"""Compares each chosen fused path with its torch reference, values and gradients, on this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.delta_rule import causal_convolution, gated_delta_rule
from prime_megatron.kernels.elementwise import geglu, rms_norm, rotate, swiglu
from prime_megatron.kernels.experts import grouped_linear
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.kernels.min_form import step_scores

_SHORT_PACK = [40, 1, 150, 33, 20], [(0, 0), (0, 40), (0, 40), (0, 0), (41, 150)]
_LONG_PACK = [100, 5900, 5800], [(0, 0), (0, 100), (0, 100)]  # shorter ones never reach cuDNN


class DeltaHeads(NamedTuple):
    """One rank's share of a Gated DeltaNet layer. Its kernels are compiled and tuned for each such shape."""

    key_heads: int = 1
    value_heads: int = 2
    key_size: int = 128
    value_size: int = 128
    conv_size: int = 4


def check_kernels(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, delta_heads: DeltaHeads | None = None
) -> list[str]:
    """A line for each fused path. One that fails, or differs from its reference, is an error that names its switch."""
    lines = []
    for key, run in (_CASES | {"delta_rule": partial(_delta_rule, heads=delta_heads or DeltaHeads())}).items():
        if (backend := getattr(kernels, key)) == "torch":
            continue
        name, remedy = f"kernels.{key}={backend}", f"Set kernels.{key}=torch to do without it."
        try:
            results = run(backend, _Inputs(device, dtype))
        except Exception as error:  # a compiler, a driver or another library: each has error types of its own
            raise RunError(f"{name} does not run here ({type(error).__name__}: {error}). {remedy}") from error
        errors = []
        for result, reference in zip(results, run("torch", _Inputs(device, dtype)), strict=True):
            errors.append(float((result.float() - reference.float()).norm() / reference.float().norm()))
            rounded = dtype != torch.float32 or (key, backend) == ("step_weights", "transformer_engine")
            limit = 2e-2 if result.dtype != torch.float32 else 2e-3 if rounded else 1e-4
            if not errors[-1] <= limit:  # NaN fails too
                raise RunError(
                    f"{name} differs from its torch reference by {errors[-1]:.1e} (limit {limit:.0e}). {remedy}"
                )
        lines.append(f"{name} matches its torch reference: relative error {max(errors):.1e}")
    return lines


class _Inputs:
    """The same random tensors for both sides, without touching torch's global generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self.generator).to(self.device)

    def with_gradients(self, function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            output = function(*(x.requires_grad_() for x in inputs))
        return [output.detach(), *torch.autograd.grad(output, inputs, self.normal(*output.shape).to(output.dtype))]


def _attention(backend: str, inputs: _Inputs) -> Sequence[Tensor]:
    packs: list[tuple[list[int], list[tuple[int, int]], int | None]] = [(*_SHORT_PACK, None), (*_SHORT_PACK, 24)]
    if inputs.device.type == "cuda":
        packs.append((*_LONG_PACK, None))
    results = []
    for lengths, prefixes, window in packs:
        segments = Segments.build(lengths, prefixes, inputs.device)

        def attend(qkv: Tensor, segments: Segments = segments, window: int | None = window) -> Tensor:
            # In 16 bits, the reference could be served by the very kernel that is being checked.
            q, k, v = (qkv.float() if backend == "torch" else qkv).split([4, 2, 2], 1)
            return packed_attention(q, k, v, segments, scale=0.2, backend=backend, window=window)

        output, gradient = inputs.with_gradients(attend, inputs.normal(sum(lengths), 8, 64))
        results += [output, *gradient.split([4, 2, 2], 1)]
    return results


def _log_probs(backend: str, inputs: _Inputs) -> Sequence[Tensor]:
    targets = inputs.integers(2500, 24)

    def head(hidden: Tensor, weight: Tensor) -> Tensor:
        log_probs, entropy = token_log_probs(
            hidden, weight, targets, vocab_size=2500, temperature=0.7, group=None, backend=backend, entropy="gradient"
        )
        assert entropy is not None
        return torch.stack([log_probs, entropy])

    return inputs.with_gradients(head, inputs.normal(24, 32) / 4, inputs.normal(2560, 32))


def _step_weights(backend: str, inputs: _Inputs) -> Sequence[Tensor]:
    logits, is_step = inputs.normal(5, 1500, 2), inputs.integers(50, 5, 1500) == 0
    return [step_scores(logits, is_step, temperature, backend=backend) for temperature in (None, 0.1, 0.0)]


def _elementwise(backend: str, inputs: _Inputs) -> Sequence[Tensor]:
    angles = inputs.normal(21, 32).float()
    return [
        *inputs.with_gradients(
            lambda x: rotate(x[:, 1:], angles.cos(), angles.sin(), backend=backend), inputs.normal(21, 4, 64)
        ),
        *inputs.with_gradients(lambda x: swiglu(x, backend=backend), inputs.normal(21, 1, 192)),
        *inputs.with_gradients(
            lambda x, weight: rms_norm(x, weight, 1e-6, backend=backend), inputs.normal(21, 1, 96), inputs.normal(96)
        ),
        *inputs.with_gradients(lambda x: geglu(x, backend=backend), inputs.normal(5, 1, 192)),
        *inputs.with_gradients(
            partial(rms_norm, eps=1e-6, backend=backend, zero_centered=True), inputs.normal(40, 96), inputs.normal(96)
        ),
    ]


def _experts(backend: str, inputs: _Inputs) -> Sequence[Tensor]:
    product = partial(grouped_linear, counts=torch.tensor([0, 37, 1, 0, 18]), backend=backend)
    return inputs.with_gradients(product, inputs.normal(56, 64), inputs.normal(5, 96, 64))


def _delta_rule(backend: str, inputs: _Inputs, heads: DeltaHeads) -> Sequence[Tensor]:
    key_heads, value_heads, key_size, value_size, conv_size = heads
    widths = [key_heads * key_size, key_heads * key_size, value_heads * value_size]
    results: list[Tensor] = []
    for prefixes in [(0, 0)] * 4, [(0, 0), (0, 40), (0, 40), (0, 0)]:
        segments = Segments.build([40, 1, 150, 33], prefixes, inputs.device)

        def mix(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, segments: Segments = segments) -> Tensor:
            log_decay = -F.softplus(decay.float() - 4)  # slow, so that a state matters for several chunks
            return gated_delta_rule(q, k, v, log_decay, beta.sigmoid(), segments, backend=backend)

        convolve = partial(causal_convolution, segments=segments, backend=backend)
        results += inputs.with_gradients(
            convolve, inputs.normal(224, sum(widths)), inputs.normal(sum(widths), conv_size)
        )
        shapes = (key_heads, key_size), (key_heads, key_size), (value_heads, value_size), (value_heads,), (value_heads,)
        results += inputs.with_gradients(mix, *(inputs.normal(224, *shape) for shape in shapes))
    return results


_CASES: dict[str, Callable[[str, _Inputs], Sequence[Tensor]]] = {
    "attention": _attention,
    "log_probs": _log_probs,
    "step_weights": _step_weights,
    "elementwise": _elementwise,
    "experts": _experts,
}
