"""Stores float32 weights in 16 bits where that changes none of them.

Many float32 files hold weights that were trained or published in float16 or bfloat16. A product of
few rows waits for its weights to come from memory, so half the bytes take about half the time.
On a matrix engine many rows gain too, since such weights split into fewer parts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.graph import FLOAT16, FLOAT32, DType, Node, ancestors
from kernweave.ir.interpreter import static_pieces
from kernweave.ir.registry import is_view
from kernweave.machine.target import Target

_FEWEST_WEIGHTS = 1 << 16  # Smaller matrices stay in the caches.
# Widening costs a few percent where many rows share each weight. Open sizes may well be few.
_MOST_ROWS = 32
_SAMPLE, _CHUNK = 1 << 8, 1 << 18


def _chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields a small sample, which rules most tensors out, and then all the values."""
    flat = values.ravel("K")
    yield flat[:: max(flat.size // _SAMPLE, 1)]
    yield from (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _fits(constant: Node, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        chunks = (x for piece in static_pieces(constant) for x in _chunks(piece))
        return all(np.array_equal(x.astype(dtype).astype(FLOAT32), x) for x in chunks)


def without_idle_bits(b: Builder, node: Node, target: Target) -> Node | None:
    """Returns a matmul with the same result that reads 16-bit weights, if there is one."""
    if node.op != "matmul" or estimate(node.inputs[1].size) < _FEWEST_WEIGHTS:
        return None
    x, weights = node.inputs
    fewest_rows = math.prod(n for n in x.shape[weights.rank - 2 : -1] if isinstance(n, int))
    serves_any_rows = target.shares_weights or target.matrix_kernel(FLOAT32)
    if fewest_rows > _MOST_ROWS and not serves_any_rows:
        return None
    sources = [w for w in ancestors([weights]) if not is_view(w) and w.op != "concat"]
    if any(w.op != "constant" for w in sources):
        return None
    for dtype in (BFLOAT16, FLOAT16) if target.converts_float16 else (BFLOAT16,):
        if all(_fits(constant, dtype) for constant in sources):
            return b.emit("matmul", x, b.cast(weights, dtype))
    return None
