"""GroupedMatMul, which multiplies each row by the matrices that are picked for it."""

from __future__ import annotations

from kernweave.contract.symbolic import product
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import UnsupportedError, check


def _grouped_matmul(s: Site) -> Node:
    b, x, indices = s.b, s[0], s[2]
    weights = b.swap_last(s[1]) if s.attr("transB", 0) else s[1]
    check((x.rank, weights.rank, indices.rank) == (2, 3, 2), f"cannot multiply {x} by {weights}")
    is_empty = 0 in (weights.size, indices.size)
    if not weights.static or indices.static or x.dtype != FLOAT32 or is_empty:
        # Declining makes the importer use the operator's function body.
        raise UnsupportedError("anything but constant float32 weights and computed indices")
    (groups, depth, columns), count = weights.shape, product(indices.shape)
    rows = b.broadcast(b.reshape(x, (indices.shape[0], 1, depth)), (*indices.shape, depth))
    # A routed product trusts only picks that `top_k` made. The gather checks their range.
    identity = b.cast(b.apply("eq", b.iota((groups, 1), 0), b.iota((groups,), 0)), FLOAT32)
    marks = b.emit("gather", identity, b.reshape(indices, (count,)), axis=0)
    picks = b.emit("top_k", marks, count=1)
    result = b.emit("routed_matmul", b.reshape(rows, (count, 1, depth)), weights, picks)
    result = b.reshape(result, (*indices.shape, columns))
    return (
        b.apply("add", result, b.emit("gather", s[3], indices, axis=0)) if s.optional(3) else result
    )


CONVERTERS: dict[str, Converter] = {"GroupedMatMul": in_float32(_grouped_matmul)}
