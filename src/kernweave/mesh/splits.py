"""Defines the partial results of a split matmul, attention or reduction, as graphs.

The checker takes its expected values from these graphs, so that it never relies on the programs
that it is checking.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kernweave.contract.symbolic import estimate, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.ops.attention import apply_steps
from kernweave.mesh.intervals import Interval, intervals_of


class Split:
    """A node whose depth is cut at `edges`. Each partial result has a last axis for the parts."""

    def __init__(self, node: Node, edges: np.ndarray, held: DType) -> None:
        self.node, self._held, self._b = node, held, Builder()
        self._edges = edges.tolist()
        # Inputs stand in for the operands, so that no constant is folded before it is rounded.
        self._operands = self._inputs("operand", node.inputs)
        by_part: dict[str, Callable[..., list[list[Node]]]] = {
            "matmul": self._product,
            "attention": self._attention,
            "reduce": self._reduction,
        }
        self._partials = [
            self._b.concat([self._b.reshape(x, (*x.shape, 1)) for x in parts], parts[0].rank)
            for parts in zip(*by_part[node.op](*self._operands), strict=True)
        ]

    def partials(self, known: Mapping[Node, Interval]) -> list[Interval]:
        """Returns the intervals of the partial results, given those of the step's operands."""
        operands = intervals_of(self.node.inputs, known)
        return intervals_of(self._partials, dict(zip(self._operands, operands, strict=True)))

    def merged(self, partials: Sequence[Interval]) -> Interval:
        """Returns the node's interval, given those of its partial results."""
        b, inputs = self._b, self._inputs("partial", self._partials)
        if self.node.op == "attention":
            result = self._merged_attention(*inputs)
        else:
            result = self._over_last(self.node.attrs.get("kind", "sum"), inputs[0])
        given = {
            x: Interval(*(end.reshape(tuple(map(estimate, x.shape))) for end in ends))
            for x, ends in zip(inputs, partials, strict=True)
        }
        return intervals_of([b.reshape(result, self.node.shape)], given)[0]

    def _inputs(self, name: str, like: Sequence[Node]) -> list[Node]:
        return [self._b.input(f"{name} {n}", x.dtype, x.shape) for n, x in enumerate(like)]

    def _cut(self, x: Node, axis: int) -> list[Node]:
        ends = itertools.pairwise(min(edge, estimate(x.shape[axis])) for edge in self._edges)
        return [self._b.narrow(x, x.rank + axis, start, stop - start) for start, stop in ends]

    def _rounded(self, x: Node) -> Node:
        return self._b.cast(self._b.cast(x, self._held), FLOAT32)

    def _over_last(self, kind: str, x: Node) -> Node:
        return self._b.emit("reduce", x, kind=kind, axes=(x.rank - 1,))

    def _product(self, left: Node, right: Node) -> list[list[Node]]:
        pairs = zip(self._cut(left, -1), self._cut(right, -2), strict=True)
        return [[self._rounded(self._b.emit("matmul", *pair))] for pair in pairs]

    def _reduction(self, x: Node) -> list[list[Node]]:
        axes = self.node.attrs["axes"]
        kept = [axis for axis in range(x.rank) if axis not in axes]
        shape = [product([x.shape[axis] for axis in merged]) for merged in (kept, axes)]
        rows = self._b.reshape(self._b.transpose(x, [*kept, *axes]), shape)
        return [[self._over_last(self.node.attrs["kind"], part)] for part in self._cut(rows, -1)]

    def _attention(self, q: Node, *by_key: Node) -> list[list[Node]]:
        """Returns each part's weighted mean of values, largest score and sum of weights."""
        b, attrs, parts = self._b, self.node.attrs, []
        for k, v, *extras in zip(*(self._cut(x, -2) for x in by_key), strict=True):
            scores = b.apply("mul", b.emit("matmul", q, b.swap_last(k)), attrs["scale"])
            extras = [b.swap_last(x) for x in extras]
            scores = apply_steps(attrs["steps"], self._rounded(scores), extras, b.apply)
            peaks = self._over_last("max", scores)
            shift = b.apply("select", b.apply("eq", peaks, -math.inf), 0, peaks)
            weights = b.apply("exp", b.apply("sub", scores, shift))
            totals = self._over_last("sum", weights)
            weights = b.apply(
                "div", weights, b.apply("select", b.apply("eq", totals, 0), 1, totals)
            )
            parts.append(
                [self._rounded(b.emit("matmul", self._rounded(weights), v)), peaks, totals]
            )
        return parts

    def _merged_attention(self, means: Node, peaks: Node, totals: Node) -> Node:
        b = self._b
        factors = b.apply("exp", b.apply("sub", peaks, self._over_last("max", peaks)))
        shares = b.apply("mul", factors, totals)
        shares = b.apply("div", shares, self._over_last("sum", shares))
        result = self._over_last("sum", b.apply("mul", means, shares))
        if not self.node.attrs["zero_nan"]:
            return result
        whole = self._over_last("sum", shares)
        return b.apply("select", b.apply("eq", whole, whole), result, 0)
