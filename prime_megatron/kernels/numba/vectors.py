"""Writes LLVM vector code, for inner loops whose sums have to stay in registers. Numba's would go through memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from prime_megatron.kernels.numba.compiling import inline

INT, INDEX, FLOAT, _POINTER = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.PointerType()
CACHE_LINE = 64


@inline
def address(x: np.ndarray) -> int:
    return np.int64(x.ctypes.data)  # type: ignore[return-value]


class Code:
    """Addresses and strides are integers, in bytes."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Any, index: Any, stride: Any) -> Any:
        index, stride = (INDEX(x) if isinstance(x, int) else x for x in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def pointer(self, address: Any) -> Any:
        return self.builder.inttoptr(address, _POINTER)

    def load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.pointer(address), typ=kind, align=2)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.pointer(address), align=2)

    def prefetch(self, address: Any) -> None:
        """Any address will do: a prefetch never faults."""
        self.call("prefetch.p0", ir.VoidType(), self.pointer(address), INT(0), INT(2), INT(1))

    def call(self, intrinsic: str, returns: Any, *values: Any, **options: Any) -> Any:
        signature = ir.FunctionType(returns, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{intrinsic}")
        return self.builder.call(function, values, **options)

    def repeated(self, value: Any, lanes: int) -> Any:
        first = self.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))

    def load_bfloat16(self, address: Any, lanes: int) -> Any:
        """As float32."""
        bits = self.builder.zext(self.load(address, ir.VectorType(ir.IntType(16), lanes)), ir.VectorType(INT, lanes))
        return self.builder.bitcast(self.builder.shl(bits, self.repeated(INT(16), lanes)), ir.VectorType(FLOAT, lanes))
