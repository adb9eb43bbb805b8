"""Lets flash-linear-attention's real kernels run in Triton's interpreter, in bfloat16 too."""

import sys
from importlib import import_module


class _Counter(int):
    """A loop's counter. The compiler makes it a tensor, which a kernel may cast; the interpreter leaves it an int."""

    def to(self, _):
        return self


def _run_one_config(tuner, *args, **kwargs):
    return tuner.fn.run(*args, **kwargs, **tuner.configs[-1].all_kwargs())


def install():
    """Call this with TRITON_INTERPRET set. Nothing can be timed, so each kernel takes one of its configurations."""
    import_module("prime_megatron.kernels.fla.delta_rule")
    import_module("triton.runtime.autotuner").Autotuner.run = _run_one_config
    import_module("fla.ops.utils.cache").CachedAutotuner.run = _run_one_config
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: map(_Counter, range(*bounds))
    _compute_in_bfloat16()


def _compute_in_bfloat16():
    """The interpreter holds bfloat16 as uint16. It would do arithmetic on those bits, and truncate where GPUs round."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def convert(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(x), dtype)
        bits = widened(x).data.astype("float32").view("uint32")
        return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16"), tl.bfloat16)

    def operate(builder, a, b, operator):
        result = binary(builder, widened(a), widened(b), operator)
        is_number = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return convert(builder, result, tl.bfloat16) if is_number else result

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = convert, operate
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest)
