"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, product
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.stretching import common_shape, stretched
from kernweave.lowerings.products import matmul
from kernweave.support.errors import check

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@dataclass(frozen=True)
class _Labelled:
    """A tensor with one character for each axis."""

    node: Node
    labels: str

    def size(self, label: str) -> Dim:
        return self.node.shape[self.labels.index(label)]


def _spelled(term: str, count: int) -> str:
    """Replaces the ellipsis with `count` labels, aligned from the right as in broadcasting."""
    return term.replace("...", "".join(chr(0x100 + i) for i in reversed(range(count))))


def _diagonals(b: Builder, x: _Labelled) -> _Labelled:
    """Takes the diagonal of the axes that share a label, so that they become one axis."""
    for label in dict.fromkeys(x.labels):
        same = [axis for axis, other in enumerate(x.labels) if other == label]
        if len(same) > 1:
            length = b.agree([x.node.shape[axis] for axis in same], f"the axes of {label!r} differ")
            moved = b.transpose(x.node, [*same, *(a for a in range(x.node.rank) if a not in same)])
            line = b.emit("gather", moved, *[b.iota((length,), 0)] * len(same), axis=0)
            x = _Labelled(line, label + x.labels.replace(label, ""))
    return x


def _arranged(b: Builder, x: _Labelled, order: str) -> Node:
    """Returns the axes that `order` names, in that order, with all others summed away."""
    gone = [axis for axis, label in enumerate(x.labels) if label not in order]
    moved = b.transpose(b.reduce("sum", x.node, gone), [*map(x.labels.index, order), *gone])
    return b.reshape(moved, [x.size(label) for label in order])


def _contract(b: Builder, x: _Labelled, y: _Labelled, needed: str) -> _Labelled:
    """Multiplies two tensors by one matrix product, and keeps only the `needed` labels."""
    shared = [label for label in x.labels if label in y.labels]
    common = common_shape(b, tuple(map(x.size, shared)), tuple(map(y.size, shared)))
    size_of = dict(zip(shared, common, strict=True)).get
    x, y = (_Labelled(stretched(b, t.node, [*map(size_of, t.labels)]), t.labels) for t in (x, y))
    batch = "".join(label for label in shared if label in needed)
    inner = "".join(label for label in shared if label not in needed)
    rows, columns = (
        "".join(c for c in t.labels if c in needed and c not in shared) for t in (x, y)
    )
    depth = b.joint_shape(tuple(map(x.size, inner)), tuple(map(y.size, inner)))

    def matrix(t: _Labelled, free: str) -> Node:
        outer, sizes = tuple(map(t.size, batch)), tuple(map(t.size, free))
        full = b.broadcast(_arranged(b, t, batch + free + inner), (*outer, *sizes, *depth))
        return b.reshape(full, (*outer, product(sizes), product(depth)))

    result = matmul(b, matrix(x, rows), b.swap_last(matrix(y, columns)))
    shape = (*result.shape[:-2], *map(x.size, rows), *map(y.size, columns))
    return _Labelled(b.reshape(result, shape), batch + rows + columns)


def _einsum(s: Site) -> Node:
    equation = s.attr("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms, reason = left.split(","), f"{equation!r} does not fit {s.operands}"
    check(len(terms) == len(s.operands) and all(map(_TERM.fullmatch, [*terms, result])), reason)
    spans = [x.rank - len(t.replace("...", "")) for x, t in zip(s.operands, terms, strict=True)]
    tensors = [_Labelled(*x) for x in zip(s.operands, map(_spelled, terms, spans), strict=True)]
    check(all(len(t.labels) == t.node.rank for t in tensors), reason)
    tensors = [_diagonals(s.b, t) for t in tensors]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result, known = _spelled(result, max(spans)), {c for t in tensors for c in t.labels}
    check(len(known.intersection(result)) == len(result), reason)
    x = tensors.pop(0)
    while tensors:
        y = tensors.pop(0)
        x = _contract(s.b, x, y, result + "".join(t.labels for t in tensors))
    return _arranged(s.b, x, result)


CONVERTERS: dict[str, Converter] = {"Einsum": in_float32(_einsum)}
