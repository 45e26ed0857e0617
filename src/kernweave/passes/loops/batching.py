"""Computes the products that do not depend on a loop's state for a block of turns at once.

A recurrent cell multiplies one row of its input by a matrix in each turn, and so reads the whole
matrix for very little work. The rows of later turns are known already, if their index follows from
the turn's number or from a counter. A block is short, so a loop that ends early wastes little, and
a long one takes little memory.
"""

from __future__ import annotations

from functools import reduce

from kernweave.contract.symbolic import Dim, ceil_div, estimate, maximum, minimum, product
from kernweave.ir.builder import Builder
from kernweave.ir.graph import INT64, Node, ancestors
from kernweave.ir.registry import is_elementwise, is_view
from kernweave.ir.size_folding import known_sizes
from kernweave.passes.loops.keeping import Keeper, frontier
from kernweave.passes.loops.loop import Loop
from kernweave.support.limits import MOST_AXES

_LEAST_WEIGHTS = 2048  # A smaller product takes less time than it does to keep a block.
_BLOCK_ROWS = 64  # With so many, a product no longer waits for its matrix.
_BLOCK_ELEMENTS = 1 << 20  # in any one tensor of a block
_OPS_BY_AXES = ("reshape", "broadcast", "transpose", "slice", "reduce", "concat")


def _counters(loop: Loop, invariants: set[Node]) -> dict[Node, tuple[str, Node]]:
    """Returns the integer states that each turn moves by the same step, with the op and step."""
    found = {}
    for now, then in loop.states.items():
        if now.dtype.kind in "iu" and then.op in ("add", "sub"):
            first, second = then.inputs
            if then.op == "add" and second is now:
                first, second = second, first
            if first is now and second in invariants:
                found[now] = then.op, second
    return found


def _takes_turn_axis(node: Node, invariants: set[Node]) -> bool:
    """Tells whether `_Block` can compute the node for several turns."""
    if max(x.rank for x in (node, *node.inputs)) == MOST_AXES:
        return False
    if node.op == "matmul":
        return node.inputs[1] in invariants and node.inputs[1].rank == 2
    if node.op == "gather":
        return node.inputs[0] in invariants or invariants.issuperset(node.inputs[1:])
    return is_elementwise(node) or node.op in _OPS_BY_AXES


def _block_length(loop: Loop, nodes: list[Node], invariants: set[Node]) -> Dim:
    """Returns the turns in a block. It cuts the turns that are to be expected into even parts."""
    limits = [_BLOCK_ELEMENTS // maximum(x.size, 1) for x in nodes if not is_view(x)]
    rows = (product(x.shape[:-1]) for x in nodes if x.op == "matmul")
    limits += [_BLOCK_ROWS // maximum(count, 1) for count in rows]
    longest = maximum(reduce(minimum, dict.fromkeys(limits)), 1)
    scans = [x for x in nodes if x.op == "gather" and x.inputs[0] in invariants]
    bounds = [x.inputs[0].shape[x.attrs["axis"]] for x in scans[:1] if x.inputs[1].size == 1]
    if (most := known_sizes(loop.most)) is not None:
        bounds += [x for x in most.flat if not isinstance(x, int) or x < 1 << 31]
    turns = maximum(reduce(minimum, bounds), 1) if bounds else longest
    return ceil_div(turns, ceil_div(turns, longest))


def _in_range(b: Builder, index: Node, size: Dim) -> Node:
    index, limit = b.cast(index, INT64), b.sizes(size)
    return b.apply("and", b.apply("lt", index, limit), b.apply("le", b.sizes(-size), index))


class _Block:
    """Builds nodes of a body for each turn of a block, along a new first axis."""

    def __init__(self, keeper: Keeper, turn: Node, length: Dim) -> None:
        self._keeper, self._b, self._length = keeper, keeper.branch, length
        self.values: dict[Node, Node] = {}
        body = keeper.b
        self.place = body.apply("rem", keeper.in_body(turn), body.sizes(length))
        self.due = body.apply("eq", self.place, 0)
        self._offsets = self._b.apply("sub", self._b.iota((length,), 0), keeper.passed(self.place))
        self.values[turn] = self._b.apply("add", self._now(turn), self._offsets)

    def _now(self, old: Node) -> Node:
        """Returns a node's value in the turn that computes the block."""
        return self._keeper.passed(self._keeper.in_body(old))

    def _each(self, old: Node) -> Node:
        return self.values.get(old) or self._b.broadcast(self._now(old), (self._length, *old.shape))

    def add_counter(self, state: Node, op: str, step: Node) -> None:
        b = self._b
        offsets = b.reshape(b.cast(self._offsets, state.dtype), (self._length, *[1] * state.rank))
        self.values[state] = b.apply(op, self._now(state), b.apply("mul", offsets, self._now(step)))

    def add(self, node: Node) -> None:
        with self._b.attributed_to(node.origins):
            self.values[node] = self._gathered(node) if node.op == "gather" else self._plain(node)

    def _plain(self, node: Node) -> Node:
        attrs = dict(node.attrs)
        if node.op == "matmul":
            operands = [self._each(node.inputs[0]), self._now(node.inputs[1])]
        else:
            operands = list(map(self._each, node.inputs))
        for name, first in (("shape", self._length), ("starts", 0), ("steps", 1)):
            if name in attrs:
                attrs[name] = (first, *attrs[name])
        if "perm" in attrs:
            attrs["perm"] = (0, *(axis + 1 for axis in attrs["perm"]))
        if "axes" in attrs:
            attrs["axes"] = tuple(axis + 1 for axis in attrs["axes"])
        if "axis" in attrs:
            attrs["axis"] += 1
        return self._b.emit(node.op, *operands, **attrs)

    def _gathered(self, node: Node) -> Node:
        b, (table, *indices), axis = self._b, node.inputs, node.attrs["axis"]
        if table in self.values:
            return b.emit("gather", self.values[table], *map(self._now, indices), axis=axis + 1)
        safe = map(self._safe_index, indices, table.shape[axis:])
        rows = b.emit("gather", self._now(table), *safe, axis=axis)
        return b.transpose(rows, [axis, *(a for a in range(rows.rank) if a != axis)])

    def _safe_index(self, index: Node, size: Dim) -> Node:
        """Replaces the bad indices of turns that may never come by those of the present turn.

        A turn whose own index is bad computes the block again, and so fails as it should.
        """
        b, body, each = self._b, self._keeper.b, self._each(index)
        is_good = _in_range(body, self._keeper.in_body(index), size)
        all_good = body.reshape(body.reduce("min", is_good, range(index.rank)), ())
        self.due = body.apply("or", self.due, body.apply("not", all_good))
        return b.apply("select", _in_range(b, each, size), each, self._now(index))


def with_products_batched(outer: Builder, loop: Loop, prefix: str) -> Loop:
    invariants, turn = loop.invariants(), loop.inputs[0]
    counters = _counters(loop, invariants)
    seeds = [turn, *counters, *invariants]
    foreseen = loop.closure(seeds, lambda x: _takes_turn_axis(x, invariants)) - invariants
    # The products, and what is computed from them without growing.
    products: set[Node] = set()
    for node in (x for x in ancestors(foreseen) if x in foreseen):
        is_large = node.op == "matmul" and estimate(node.inputs[1].size) >= _LEAST_WEIGHTS
        if is_large or any(x in products and x.size == node.size for x in node.inputs):
            products.add(node)
    kept = frontier(loop, products, lambda x: not is_view(x))
    nodes = [x for x in ancestors(kept) if x in foreseen]
    if not kept or (length := _block_length(loop, nodes, invariants)) == 1:
        return loop
    keeper = Keeper(loop, prefix)
    block = _Block(keeper, turn, length)
    for node in nodes:
        if node in counters:
            block.add_counter(node, *counters[node])
        elif node is not turn:
            block.add(node)

    def own_row(rows: Node) -> Node:
        return keeper.b.emit("gather", rows, block.place, axis=0)

    return keeper.finish(outer, block.due, {x: block.values[x] for x in kept}, own_row)
