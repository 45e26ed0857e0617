"""The least work that a kernel has to do, and so whether memory or arithmetic limits its speed."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from benchmarks.akg.kernel import ASSIGNMENTS, NZ, PRODUCTS, Kernel, Op

# The instructions that give a function float32's accuracy: a range reduction and a polynomial.
_FUNCTIONS = {"Exp": 13, "Tanh": 14, "Log": 20, "Erf": 22}
_ROUNDING = ("Add", "TensorAdd", "Sub", "Mul", "RealDiv", "Reciprocal", "Sqrt", "Rsqrt")
_OTHER_ARITHMETIC = ("Maximum", "Minimum", "ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin")


class Peaks(NamedTuple):
    flops: float  # a second, of which a multiply-add makes two
    bandwidth: float  # bytes a second

    def limit(self, moved: int, operations: int) -> tuple[str, float]:
        """Returns which of the two limits such work, and the seconds that it takes at that peak."""
        times = {"memory": moved / self.bandwidth, "arithmetic": 2 * operations / self.flops}
        return max(times.items(), key=lambda item: item[1])


def moved_bytes(kernel: Kernel) -> int:
    """What no engine can avoid: inputs that are read, real outputs and updates."""
    read = {
        kernel.views(x.name)[-1]
        for op in kernel.ops
        if op.name not in ("Reshape", "EquivFormat", "ZerosLike")
        for x in op.operands[op.name in ASSIGNMENTS :]
    }
    read |= {kernel.views(x.name)[-1] for x in kernel.real_outputs}
    inputs = [x for x in kernel.inputs if x.name in read]
    return sum(x.nbytes for x in (*inputs, *kernel.real_outputs, *kernel.assigned))


def multiply_adds(op: Op) -> int:
    """Counts the multiply-adds of a convolution, or of a product whose operands share a batch."""
    left, right = op.operands[:2]
    if op.name == "Conv2D":
        return op.result.size * right.size // right.shape[0]
    batch = math.prod(op.result.shape[: -4 if op.result.format == NZ else -2])
    return math.isqrt(left.size * right.size * op.result.size // batch)


def operations(kernel: Kernel) -> int:
    """Counts arithmetic instructions, each for one element.

    A float16 takes one to widen and one to round. A function counts once for a size, since its
    uses may share their work.
    """
    functions = {(x.name, x.result.size) for x in kernel.ops if x.name in _FUNCTIONS}
    count = sum(_FUNCTIONS[name] * size for name, size in functions)
    halves = {x.name: x.size for x in kernel.inputs if x.dtype == np.float16}  # not yet widened
    for op in kernel.ops:
        is_half = op.result.dtype == np.float16
        if op.name in PRODUCTS:
            count += multiply_adds(op)
        elif op.name in (*_ROUNDING, *_OTHER_ARITHMETIC):
            count += max(x.size for x in (*op.operands, op.result))
        elif op.name not in (*_FUNCTIONS, "Cast"):
            continue
        count += sum(halves.pop(x.name, 0) for x in op.operands)
        if is_half and op.name not in _OTHER_ARITHMETIC:
            halves[op.result.name] = op.result.size
            count += op.result.size
    return count
