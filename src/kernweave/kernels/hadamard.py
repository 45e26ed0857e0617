"""The Hadamard transform of each block of a row, as butterflies across and within vectors."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim
from kernweave.ir.ops.formats import HADAMARD_BLOCK
from kernweave.loopir.function import F32, Value
from kernweave.loopir.indices import Indices
from kernweave.loopir.math import fma


def transformed(indices: Indices, place: Dim, read: Callable[[Dim], Value]) -> Value:
    """Returns the transform at a place in a row, whose elements `read` supplies.

    The butterflies go from the longest stride to the shortest, so every vector width rounds alike.
    """
    f, start = indices.f, indices.run_start(place)
    span = min(indices.lanes, HADAMARD_BLOCK)  # elements of a block that lie in one vector
    if start is None or start % span != 0:
        span = 1
    offsets = range(0, HADAMARD_BLOCK, span)
    first = place - place % HADAMARD_BLOCK + place % span
    values = [read(first + offset) for offset in offsets] if offsets[1:] else [read(place)]
    # Across vectors, only the half of each butterfly that leads to this place is computed.
    while half := len(values) // 2:
        sign = indices.value(1 - 2 * (place // (half * span) % 2)).to(F32)
        values = [fma(values[half + i], sign, values[i]) for i in range(half)]
    # Within a vector, a shuffle pairs each lane with its partner.
    result, lanes, stride = values[0], range(indices.lanes), span
    while stride := stride // 2:
        result = f.value(result, F32.of(indices.lanes))
        signs = Value(f, result.type, tuple(-1.0 if lane & stride else 1.0 for lane in lanes))
        result = fma(result, signs, f.shuffle(result, result, [lane ^ stride for lane in lanes]))
    return result
