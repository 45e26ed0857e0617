"""Works out what a part of a constant expression is made from, and how to cut a large one up.

The interpreter uses this to compute weights a part at a time, so that a compile never holds a whole
table or all of a layer's experts. Nothing here reads any values.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from kernweave.ir.graph import Node, Weight
from kernweave.ir.op import Sizes
from kernweave.ir.registry import is_elementwise, is_view

Box: TypeAlias = tuple[range, ...]  # a run of indices for each axis
MOST_HELD = 1 << 23  # elements that the steps of one part make, where cutting can achieve that
_MOST_REPEATED = 1.25  # A cut is made only if its halves take at most this much of the work.


class Part(NamedTuple):
    """A part of a node that can be computed by itself, and the parts of operands that it reads."""

    box: Box
    operands: list[tuple[Node, Box]]


def whole(node: Node) -> Box:
    return tuple(map(range, cast(Sizes, node.shape)))


def shape_of(box: Box) -> Sizes:
    return tuple(map(len, box))


def along(box: Box, axis: int, run: range) -> Box:
    return (*box[:axis], run, *box[axis + 1 :])


def index_within(outer: Box, box: Box) -> tuple[slice, ...]:
    """Returns the index that picks `box` from an array that holds `outer`."""
    pairs = zip(outer, box, strict=True)
    return tuple(slice(run.start - all.start, run.stop - all.start) for all, run in pairs)


def flat_run(box: Box, shape: Sizes) -> range:
    """Returns the places, in the flattened tensor, from the box's first element to its last."""
    first = last = 0
    for run, size in zip(box, shape, strict=True):
        first, last = first * size + run[0], last * size + run[-1]
    return range(first, last + 1)


def _covering(run: range, shape: Sizes) -> Box:
    """Returns the least box that holds a run of the flattened tensor. It is itself such a run."""
    if not shape:
        return ()
    inner = math.prod(shape[1:])
    outer = range(run[0] // inner, run[-1] // inner + 1)
    rest = range(inner) if len(outer) > 1 else range(run[0] % inner, run[-1] % inner + 1)
    return (outer, *_covering(rest, shape[1:]))


def _matching_axes(before: Sizes, after: Sizes) -> Iterator[tuple[slice, slice]]:
    """Yields the shortest runs of axes that hold the same elements on both sides of a reshape."""
    i = j = 0
    while i < len(before) or j < len(after):
        first = i, j
        i, j = min(i + 1, len(before)), min(j + 1, len(after))
        while (gap := math.prod(before[:i]) - math.prod(after[:j])) != 0:
            i, j = i + (gap < 0), j + (gap > 0)
        yield slice(first[0], i), slice(first[1], j)


def _reshaped_part(node: Node, box: Box) -> Part:
    before, after = cast(Sizes, node.inputs[0].shape), cast(Sizes, node.shape)
    own, read = list[range](), list[range]()
    for old, new in _matching_axes(before, after):
        own += _covering(flat_run(box[new], after[new]), after[new])
        read += _covering(flat_run(tuple(own[new]), after[new]), before[old])
    return Part(tuple(own), [(node.inputs[0], tuple(read))])


def reshaped(node: Node, part: Part, values: np.ndarray) -> np.ndarray:
    """Computes a part of a reshape from the part of its operand."""
    ((x, box),) = part.operands
    before, after = cast(Sizes, x.shape), cast(Sizes, node.shape)
    groups = list(_matching_axes(before, after))
    held = tuple(flat_run(box[old], before[old]) for old, _ in groups)
    wanted = tuple(flat_run(part.box[new], after[new]) for _, new in groups)
    return values.reshape(shape_of(held))[index_within(held, wanted)].reshape(shape_of(part.box))


def _joined_part(node: Node, box: Box) -> Part:
    axis, at, operands = node.attrs["axis"], 0, []
    for x in node.inputs:
        size = cast(int, x.shape[axis])
        if run := range(max(box[axis].start - at, 0), min(box[axis].stop - at, size)):
            operands.append((x, along(box, axis, run)))
        at += size
    return Part(box, operands)


def _coupled_axes(node: Node) -> Sequence[int] | None:
    """Returns the axes along which an element depends on other places than its own.

    The result is None if the op is not known to treat the remaining axes place by place.
    """
    if is_elementwise(node):
        return ()
    if node.op == "reduce":
        return cast(Sizes, node.attrs["axes"])
    if node.op == "pad":
        return [n for n in range(node.rank) if node.attrs["before"][n] or node.attrs["after"][n]]
    if node.op == "gather" and [x.rank for x in node.inputs[1:]] == [1]:
        return [node.attrs["axis"]]
    return {"widen": [node.rank - 2], "hadamard": [node.rank - 1]}.get(node.op)


def reads_rows(node: Node) -> bool:
    """Tells whether the node is a constant of which some rows can be read without the others."""
    data = node.attrs.get("data")
    return isinstance(data, Weight) and data.read_rows is not None and node.rank > 1


def part_of(node: Node, box: Box) -> Part:
    """Returns a part that holds the box. Where an op allows nothing less, that is all of it."""
    x, attrs = node.inputs[0] if node.inputs else node, node.attrs
    if box == whole(node) and not is_view(node):
        return Part(box, [(operand, whole(operand)) for operand in node.inputs])
    if reads_rows(node):
        return Part((*box[:-1], whole(node)[-1]), [])
    if node.op == "reshape":
        return _reshaped_part(node, box)
    if node.op == "concat":
        return _joined_part(node, box)
    if node.op == "transpose":
        return Part(box, [(x, tuple(box[attrs["perm"].index(n)] for n in range(x.rank)))])
    if node.op == "broadcast":
        runs = (range(1) if size == 1 else run for run, size in zip(box, x.shape, strict=True))
        return Part(box, [(x, tuple(runs))])
    if node.op == "slice" and min(attrs["steps"], default=1) > 0:
        moves = zip(box, attrs["starts"], attrs["steps"], strict=True)
        runs = (range(at + run[0] * step, at + run[-1] * step + 1) for run, at, step in moves)
        return Part(box, [(x, tuple(runs))])
    if (coupled := _coupled_axes(node)) is None:
        return Part(whole(node), [(operand, whole(operand)) for operand in node.inputs])

    def of(tensor: Node) -> Box:
        if tensor.rank != node.rank:  # a pad's fill, or a gather's indices
            return whole(tensor)
        return tuple(all if n in coupled else box[n] for n, all in enumerate(whole(tensor)))

    return Part(of(node), [(operand, of(operand)) for operand in node.inputs])


def needed(wanted: Iterable[tuple[Node, Box]]) -> dict[Node, Part]:
    """Returns the part of each node that the wanted boxes are made from, producers first."""
    boxes, pending, parts = dict[Node, Box](), list[tuple[int, int, Node]](), dict[Node, Part]()

    def ask(node: Node, box: Box) -> None:
        if node not in boxes:
            heapq.heappush(pending, (-node.serial, len(boxes), node))
        pairs = zip(boxes.get(node, box), box, strict=True)
        boxes[node] = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)

    for node, box in wanted:
        ask(node, box)
    while pending:
        node = heapq.heappop(pending)[-1]
        if all(boxes[node]):
            parts[node] = part_of(node, boxes[node])
        else:  # An empty tensor is computed as it stands.
            parts[node] = Part(whole(node), [(x, whole(x)) for x in node.inputs])
        for operand, box in parts[node].operands:
            ask(operand, box)
    return dict(reversed(parts.items()))


def _work(node: Node, box: Box) -> int:
    """Counts the elements that computing a box makes. Only a reshape among the views may copy."""
    parts = needed([(node, box)]).items()
    made = (part.box for x, part in parts if x is node or x.op == "reshape" or not is_view(x))
    return sum(math.prod(shape_of(x)) for x in made)


def _cut(node: Node, box: Box, work: int, axes: Callable[[Box], Mapping[int, int]]) -> list[Box]:
    """Halves a box until its parts are small, or until a cut would only repeat work."""
    for axis, unit in axes(box).items() if work > MOST_HELD else ():
        middle = -(-len(box[axis]) // unit) // 2 * unit
        halves = [along(box, axis, run) for run in (box[axis][:middle], box[axis][middle:]) if run]
        works = [_work(node, half) for half in halves]
        if len(halves) == 2 and sum(works) <= _MOST_REPEATED * work:
            pairs = zip(halves, works, strict=True)
            return [x for half, its_work in pairs for x in _cut(node, half, its_work, axes)]
    return [box]


def boxes_of(node: Node, box: Box) -> list[Box]:
    """Cuts a box into small ones, along whichever axes allow that."""
    return _cut(node, box, _work(node, box), lambda _: dict.fromkeys(range(node.rank), 1))


def boxes_in_order(node: Node, units: Mapping[int, int]) -> list[Box]:
    """Cuts a node into small boxes that follow one another.

    `units` lists the axes that may be cut, outermost first, each with the number that its cuts are
    multiples of. An axis is cut only where those before it are down to one unit.
    """

    def outermost(box: Box) -> dict[int, int]:
        return dict([(axis, unit) for axis, unit in units.items() if len(box[axis]) > unit][:1])

    return _cut(node, whole(node), _work(node, whole(node)), outermost)


def flat_parts(node: Node) -> list[tuple[Node, Box]]:
    """Returns small parts of nodes whose elements, laid end to end, are those of this node."""
    if _work(node, whole(node)) <= MOST_HELD:
        return [(node, whole(node))]
    base = node.inputs[0] if node.op == "reshape" else node
    if base.op == "concat" and math.prod(base.shape[: base.attrs["axis"]]) == 1:
        return [part for x in base.inputs for part in flat_parts(x)]
    return [(base, box) for box in boxes_in_order(base, dict.fromkeys(range(base.rank), 1))]
