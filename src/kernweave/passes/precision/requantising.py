"""Shortens the arithmetic between the layers of a quantised graph.

A file spells out each step: scale the sums, add a bias, divide, round, clamp, narrow to a byte,
widen again. Here all the scales and offsets before a rounding are multiplied out while compiling,
so that one multiply-add for each operand is left. Codes that are used at once stay in float
registers, and a rounding that changes no code disappears.

The last bits of a quotient can change, so a value that lies halfway between two codes may go to the
other one. A tensor that the caller gives is therefore still divided, as the standard says.

Scales and zero points are read from memory instead of being written into the code. Layers that
differ only in those numbers then share one kernel, which is what keeps the compile short.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import (
    EAGER_ELEMENTS,
    Builder,
    rewrite,
    scalar_of,
    unbroadcast,
    with_views,
)
from kernweave.ir.dtypes import INT8, INT16, INT32, UINT8, limits_of
from kernweave.ir.formats.quantised import flipped, is_flip, saturated
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.indexing import base_of, view_chain
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.windows import is_stencil
from kernweave.ir.registry import is_elementwise, is_view, op_of
from kernweave.machine.target import Target
from kernweave.passes.precision.scaled_sums import Codes, Sum, Term, loaded

_BYTES = (INT8, UINT8)
_DEEPEST = 8  # operations that are multiplied out before one rounding


def _small_constant(x: Node) -> np.ndarray | None:
    small = unbroadcast(x)
    is_small = small.static and estimate(small.size) <= EAGER_ELEMENTS
    return static_value(small).astype(np.float64) if is_small else None


def _quantiser(node: Node) -> tuple[Node, float] | None:
    """Returns what is rounded and the zero point, if the node saturates such a sum to bytes."""
    if node.op != "cast" or node.dtype not in _BYTES or node.inputs[0].dtype != FLOAT32:
        return None
    x, zero = node.inputs[0], 0.0
    for op, limit in zip(("min", "max"), reversed(limits_of(node.dtype)), strict=True):
        if x.op != op or scalar_of(x.inputs[1]) != limit:
            return None
        x = x.inputs[0]
    if x.op == "add" and (number := scalar_of(x.inputs[1])) is not None and number % 1 == 0:
        x, zero = x.inputs[0], number
    return (x.inputs[0], zero) if x.op == "round" else None


def _codes_behind(node: Node) -> Codes | None:
    """Returns the bytes of which the node is a float32 copy, perhaps less a zero point."""
    if node.op != "cast" or node.dtype != FLOAT32:
        return None
    x, zero = node.inputs[0], None
    if x.op == "centre":
        x, zero = x.inputs[0], scalar_of(x.inputs[1])
    elif x.op == "cast" and x.dtype == INT16:
        x, zero = x.inputs[0], 0
    elif x.dtype in _BYTES:
        zero = 0
    return Codes(x, zero) if zero is not None and x.dtype in _BYTES else None


class _Simplifier:
    """Its methods take nodes of the old graph, and return nodes of the new one."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._users, self._kernel = graph.users, target.byte_kernel
        # The latest op that starts a kernel. Nodes that have the same are likely to be fused.
        self._stage: dict[Node, int] = {}
        self._inexact: set[Node] = set()  # floats whose last bits differ between engines anyway
        self._totals: set[Node] = set()  # the sums of integer products, and what follows from them
        for number, node in enumerate(graph.nodes):
            follows = is_elementwise(node) or is_view(node)
            earlier = max((self._stage[x] for x in node.inputs), default=-1)
            self._stage[node] = earlier if follows or node.static else number
            sums = (
                op_of(node).is_product or node.op == "attention" or node.attrs.get("kind") == "sum"
            )
            inherits = follows and node.op != "round" and not self._inexact.isdisjoint(node.inputs)
            if node.dtype == INT32 and (
                sums or (follows and not self._totals.isdisjoint(node.inputs))
            ):
                self._totals.add(node)
            if node.dtype == FLOAT32 and not node.static:
                self._inexact.update([node] * (sums or op_of(node).is_costly or inherits))
        # For each quantiser, its codes as floats, and what has to be added to get the file's codes.
        self._floats: dict[Node, tuple[Node, float]] = {}

    def _in_registers(self, b: Builder, codes: Codes) -> tuple[Node, float] | None:
        """Returns the floats from which codes were narrowed, and the zero point among those."""
        base, views = view_chain(codes.node)
        if base not in self._floats:
            return None
        values, shift = self._floats[base]
        return with_views(b, values, views), codes.zero - shift

    def _bound(self, whole: Node) -> float:
        """Bounds some integers. Products' sums count as 0, since scaling rounds them anyway."""
        stored = whole.inputs[0] if whole.op == "centre" else whole
        return 0 if whole in self._totals else 2.0 ** (8 * stored.dtype.itemsize)

    def _single(self, b: Builder, x: Node, new: dict[Node, Node], stage: int) -> Sum:
        """Returns a sum of one term, for use in a kernel of this stage."""
        one, is_whole = np.ones(()), x.op == "cast" and x.inputs[0].dtype.kind in "iu"
        codes = _codes_behind(x)
        known = codes and Codes(new[codes.node], codes.zero)
        bound = self._bound(codes.node if codes else x.inputs[0]) if is_whole else 0
        if codes and self._stage[x] == stage and (floats := self._in_registers(b, codes)):
            return Sum((Term(floats[0], stage, one, floats[1], known, bound),), 0 * one, True)
        term = Term(new[x], self._stage[x], one, codes=known, bound=bound)
        return Sum((term,), 0 * one, is_whole or x in self._inexact)

    def _window(self, b: Builder, x: Node, new: dict[Node, Node]) -> Sum | None:
        """Slides a pool or a depthwise convolution over the codes, before they are scaled."""
        scaled = x.inputs[0]
        if scaled.op != "mul" or not _codes_behind(scaled.inputs[0]):
            return None
        scale = scalar_of(scaled.inputs[1])
        if scale is None or not scale > 0 or x.attrs.get("kind") == "prod":
            return None
        with b.attributed_to(x.origins):
            result = b.emit(x.op, *(new[y] for y in (scaled.inputs[0], *x.inputs[1:])), **x.attrs)
        bound = 256 if x.op == "pool" else 0
        term = Term(result, self._stage[x], np.array(scale), bound=bound)
        return Sum((term,), np.zeros(()), True)

    def _expanded(
        self, b: Builder, x: Node, new: dict[Node, Node], stage: int, depth: int
    ) -> Sum | None:
        """Multiplies out the node's own operation, if that is linear."""
        if is_stencil(x):
            return self._window(b, x, new)
        if x.op not in ("add", "sub", "mul", "div"):
            return None
        sign, number = np.array(-1 if x.op == "sub" else 1), _small_constant(x.inputs[1])
        if x.op in ("mul", "div") and number is None:
            return None
        left = self._sum(b, x.inputs[0], new, stage, depth)
        if number is None:
            return left.plus(self._sum(b, x.inputs[1], new, stage, depth).times(sign))
        if x.op in ("mul", "div"):
            return left.times(number if x.op == "mul" else 1 / number)
        return replace(left, constant=left.constant + sign * number)

    def _sum(self, b: Builder, x: Node, new: dict[Node, Node], stage: int, depth: int) -> Sum:
        # A result that others need too is computed anyway, but dequantising again costs nothing.
        is_free = len(self._users[x]) == 1 or (x.op == "mul" and _codes_behind(x.inputs[0]))
        is_open = depth and is_free and not x.static
        found = self._expanded(b, x, new, stage, depth - 1) if is_open else None
        return found or self._single(b, x, new, stage)

    def _quotient(self, b: Builder, x: Node, new: dict[Node, Node]) -> tuple[Sum, list[Node]]:
        """Returns what is about to be rounded as a sum, and any views that lie over that sum."""
        divisor = scalar_of(x.inputs[1]) if x.op == "div" else None
        base, views = view_chain(x.inputs[0]) if divisor else (x, [])
        if not all(view.op != "broadcast" and len(self._users[view]) == 1 for view in views):
            base, views = x.inputs[0], []
        with np.errstate(all="ignore"):
            total = self._sum(b, base, new, self._stage[x], _DEEPEST)
            return total.times(np.array(1 / (divisor or 1))), views

    def _quantised(
        self, b: Builder, node: Node, x: Node, zero: float, new: dict[Node, Node]
    ) -> Node:
        """Returns the bytes `node`, which are `x` rounded, moved by `zero` and saturated."""
        total, views = self._quotient(b, x, new)
        codes = total.unchanged_codes
        if codes and codes.node.dtype == node.dtype and codes.zero == zero:
            return with_views(b, codes.node, views)
        if total.is_safe:
            steps = with_views(b, total.emitted(b), views)
        else:
            steps = self._with_loaded_number(b, x, new) if x.op == "div" else new[x]
        # The codes are made in the type that the target multiplies, which may be the other one.
        dtype = self._kernel.left if self._kernel else node.dtype
        shift = limits_of(node.dtype)[0] - limits_of(dtype)[0]
        steps = b.apply("round", steps)
        steps = b.apply("add", steps, loaded(b, zero - shift, x)) if zero != shift else steps
        result = saturated(b, steps, dtype)
        if result.op == "cast":
            self._floats[node] = result.inputs[0], shift
        return flipped(b, result) if shift else result

    def _with_loaded_number(self, b: Builder, node: Node, new: dict[Node, Node]) -> Node:
        x, number = new[node.inputs[0]], scalar_of(node.inputs[1])
        y = new[node.inputs[1]] if number is None else loaded(b, number, node, x.dtype)
        return b.apply(node.op, x, y)

    def _is_used_at_once(self, node: Node) -> bool:
        """Tells whether only the kernel that makes some codes needs them as these floats."""
        users = self._users[node]
        if len(users) == 1 and users[0] and users[0].op == "mul" and users[0].inputs[1].static:
            users = self._users[users[0]]
        return all(x and is_elementwise(x) and self._stage[x] == self._stage[node] for x in users)

    def _centred(self, b: Builder, codes: Node, zero: float) -> Node:
        if is_flip(base_of(codes)):
            other = flipped(b, codes)
            codes, zero = other, zero + limits_of(other.dtype)[0] - limits_of(codes.dtype)[0]
        return b.apply("centre", codes, loaded(b, zero, codes, codes.dtype))

    def rule(self, b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node.static or not node.inputs:
            return None
        x = node.inputs[0]
        if found := _quantiser(node):
            return self._quantised(b, node, *found, new)
        if (codes := _codes_behind(node)) and (floats := self._in_registers(b, codes)):
            if not self._is_used_at_once(node):  # A product may have these numbers stored anyway.
                return b.cast(self._centred(b, new[codes.node], codes.zero), FLOAT32)
            values, zero = floats
            # Adding 0 turns the -0 that rounding can give into the 0 that a code stands for.
            return b.apply("add", values, loaded(b, 0.0 - zero, node) if zero else 0.0)
        if node.dtype == INT16 and x.dtype in _BYTES and node.op in ("centre", "cast"):
            number = scalar_of(node.inputs[1]) if node.op == "centre" else 0
            return None if number is None else self._centred(b, new[x], number)
        if node.op == "mul" and x.op == "cast" and x.inputs[0].dtype in (*_BYTES, INT16, INT32):
            return self._with_loaded_number(b, node, new)
        if node.op == "pad" and node.dtype in _BYTES and (fill := scalar_of(node.inputs[1])):
            filling = loaded(b, fill, node.inputs[1], node.dtype)
            return b.emit("pad", new[x], filling, **node.attrs)
        if is_flip(node):
            return flipped(b, new[x.inputs[0]])
        return None


def shorten_requantising(graph: Graph, target: Target) -> Graph:
    if not any(node.dtype in _BYTES and not node.static for node in graph.nodes):
        return graph
    return rewrite(graph, _Simplifier(graph, target).rule)
