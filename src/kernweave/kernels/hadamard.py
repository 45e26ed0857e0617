"""The Hadamard transform of each block of a row, as butterflies across and within vectors."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim
from kernweave.ir.ops.formats import HADAMARD_BLOCK
from kernweave.loopir.function import F32, Value
from kernweave.loopir.indices import Indices
from kernweave.loopir.math import fma


def transformed(indices: Indices, place: Dim, read: Callable[[Dim], Value]) -> Value:
    """The result at a place in the row. Strides fall, so any vector width rounds alike."""
    f, start, within = indices.f, indices.run_start(place), min(indices.lanes, HADAMARD_BLOCK)
    if start is None or start % within != 0:
        within = 1
    offsets = range(0, HADAMARD_BLOCK, within)
    first = place - place % HADAMARD_BLOCK + place % within
    values = [read(first + offset) for offset in offsets] if offsets[1:] else [read(place)]
    while half := len(values) // 2:
        sign = indices.value(1 - 2 * (place // (half * within) % 2)).to(F32)
        values = [fma(values[half + i], sign, values[i]) for i in range(half)]
    result, lanes = values[0], range(indices.lanes)
    while within := within // 2:
        result = f.value(result, F32.of(indices.lanes))
        signs = Value(f, result.type, tuple(-1.0 if lane & within else 1.0 for lane in lanes))
        result = fma(result, signs, f.shuffle(result, result, [lane ^ within for lane in lanes]))
    return result
