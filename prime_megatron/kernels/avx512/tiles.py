"""The inside of a matrix product, on AVX-512's instruction that multiplies pairs of bfloat16 and adds them in float32.

A uint32 holds such a pair: two neighbours along the axis that is summed over, whose length in pairs is the *depth*.
The right operand comes in *panels* [depth, COLUMNS]. A *tile* is 8 x COLUMNS of the result, summed in registers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from prime_megatron.kernels.numba.compiling import inline
from prime_megatron.kernels.numba.vectors import FLOAT, INDEX, INT, Code, address

COLUMNS, _ROWS, _LANES = 32, 8, 16
_SUMS, _MASK = ir.VectorType(FLOAT, _LANES), ir.VectorType(ir.IntType(1), _LANES)

# In assembly, because LLVM gives each row a pointer, runs out of registers and loses up to a third of the speed.
# The tile's rows are two sets of four, `upper` and `lower`. zmm0 to zmm15 are its sums, two to a row.
_ADVANCED = ("upper", "lower", "panel", "depth", "fetched", "line")
_CONSTANT = ("second", "third", "fourth", "step", "ahead", "ahead_stride", "rate")
_ROW = """
    vbroadcastss {row}, %zmm18
    vdpbf16ps %zmm16, %zmm18, %zmm{sums}
    vdpbf16ps %zmm17, %zmm18, %zmm{more_sums}
"""
_LOOP = """
    {clear}
    jmp 2f
    .p2align 6
1:  mov {fetched}, {line}
    shr $$16, {line}
    imul {ahead_stride}, {line}
    prefetcht1 ({ahead}, {line})
    add {rate}, {fetched}
    vmovups ({panel}), %zmm16
    vmovups 64({panel}), %zmm17
    {rows}
    add {step}, {upper}
    add {step}, {lower}
    add $$128, {panel}
2:  sub $$1, {depth}
    jae 1b
"""

binding.initialize_native_asmparser()


@inline
def multiply(
    left: ndarray, panel: ndarray, out: ndarray, adds: bool | None, ahead: int = 0, ahead_stride: int = 0
) -> None:
    """Pairs [rows, depth] with any strides, times a panel, into `out` [rows, up to COLUMNS].

    That is bfloat16 if `adds` is None, and otherwise float32. Meanwhile as many cache lines as a panel has are
    fetched at an even rate, from the address `ahead` on and `ahead_stride` apart.
    """
    (rows, depth), (stride, step) = left.shape, left.strides
    for row in range(0, rows, _ROWS):
        rate = (2 * _ROWS << 16) // rows + 1  # lines for each step of a tile, in 65,536ths
        # With fewer rows the sets overlap, and below four they repeat the last.
        count = min(rows - row, _ROWS)
        shift, last, upper = max(count - 4, 0), count - 1, address(left) + row * stride
        second, third, fourth = min(1, last) * stride, min(2, last) * stride, min(3, last) * stride
        _tile(
            (upper, upper + shift * stride, address(panel), depth, row // _ROWS * depth * rate, depth),
            (second, third, fourth, step, ahead or address(panel), ahead_stride, rate),
            (address(out) + row * out.strides[0], out.strides[0], count, shift, (1 << out.shape[1]) - 1),
            adds,
        )


@intrinsic
def _tile(_: Any, advanced: Any, constant: Any, result: Any, adds: Any) -> tuple[Any, Callable[..., Any]]:
    wide = isinstance(adds, types.Boolean)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        code, (moving, fixed, where) = Code(builder), (cgutils.unpack_tuple(builder, value) for value in values[:3])
        out, stride, count, shift, column_bits = where
        targets = []
        for row in range(_ROWS):
            number = INDEX(row) if row < 4 else builder.add(shift, INDEX(row - 4))
            new = builder.icmp_signed("<", number, count) if row < 4 else builder.icmp_signed(">=", number, INDEX(4))
            bits = builder.select(new, column_bits, INDEX(0))
            for half in range(2):
                lanes = builder.trunc(builder.lshr(bits, INDEX(half * _LANES)), ir.IntType(_LANES))
                target = code.at(code.at(out, number, stride), half, _LANES * (4 if wide else 2))
                code.prefetch(target)
                targets.append((code.pointer(target), builder.bitcast(lanes, _MASK)))
        for sums, (target, mask) in zip(_sum(builder, moving + fixed), targets, strict=True):
            if wide:
                wanted = builder.select(values[3], mask, _MASK(None))
                old = code.call("masked.load.v16f32.p0", _SUMS, target, INT(4), wanted, _SUMS(None))
                code.call("masked.store.v16f32.p0", ir.VoidType(), builder.fadd(old, sums), target, INT(4), mask)
            else:
                narrow = ir.FunctionType(ir.VectorType(ir.IntType(16), _LANES), [_SUMS])
                rounded = builder.asm(narrow, "vcvtneps2bf16 $1, $0", "=v,v", [sums], side_effect=False)
                code.call("masked.store.v16i16.p0", ir.VoidType(), rounded, target, INT(2), mask)

    return types.none(advanced, constant, result, adds), emit


def _sum(builder: Any, operands: list[Any]) -> list[Any]:
    """Writes `_LOOP`. Its outputs are the sums and then the registers that it advances, which are its first inputs."""
    sums, advanced = range(2 * _ROWS), range(2 * _ROWS, 2 * _ROWS + len(_ADVANCED))
    names = {name: f"${number}" for number, name in enumerate((*_ADVANCED, *_ADVANCED, *_CONSTANT), len(sums))}
    offsets = ["", *(f", {names[name]}" for name in _CONSTANT[:3])]
    rows = [f"({names[base]}{offset})" for base in ("upper", "lower") for offset in offsets]
    text = _LOOP.format(
        clear="\n".join(f"vpxor %xmm{i}, %xmm{i}, %xmm{i}" for i in sums),
        rows="".join(_ROW.format(row=row, sums=2 * i, more_sums=2 * i + 1) for i, row in enumerate(rows)),
        **names,
    )
    outputs = [*(f"=&{{zmm{i}}}" for i in sums), *["=&r"] * len(advanced)]
    clobbered = [f"~{{{name}}}" for name in ("zmm16", "zmm17", "zmm18", "flags", "memory")]
    constraints = ",".join([*outputs, *map(str, advanced), *["r"] * len(_CONSTANT), *clobbered])
    kind = ir.FunctionType(ir.LiteralStructType([_SUMS] * len(sums) + [INDEX] * len(advanced)), [INDEX] * len(operands))
    results = builder.asm(kind, text.replace("\n", r"\0A"), constraints, operands, side_effect=True)
    return [builder.extract_value(results, i) for i in sums]
