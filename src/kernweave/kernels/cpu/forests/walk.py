"""Walks rows down trees of any shape. A unit of work is one group of trees for a block of rows.

    for a few trees at a time, or for one if the rows are many:
        queue a walk for each of those trees and each row
        until the queue is empty:
            take each walk a few steps further, and keep it unless it has reached a leaf
        add the leaves to the rows' totals

A step has no jump, so nothing is mispredicted, and several walks take turns, so that their loads
overlap. The steps are scalar: a vector of walks would need three gathers for each.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim, ceil_div, estimate, maximum, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.ops.forests import VALUE_LANES
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import I64, POINTER, U8, Type, Value, Variable

_STEP_WORK = 48  # a step takes about as long as this many multiply-adds of a product
_MOST_WALKS = 1024  # in the queue
_NUMBERS = 4  # of walks that are written into it at once
_BLOCK_BYTES = 256 << 10  # of the keys that a block of rows keeps in the L2 cache


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.node, self.e = group.anchor, Emitter(group, context, lanes=1)
        e, knobs, attrs = self.e, context.knobs, group.anchor.attrs
        self.f, self.indices = e.f, e.indices
        self.keys, self.nodes, self.roots, *self.values = self.node.inputs
        self.word = elementwise.memory_type(self.keys.dtype)
        self.lanes = VALUE_LANES if self.values else 1
        self.sum_type = elementwise.memory_type(self.node.dtype).of(self.lanes)
        self.width = ceil_div(attrs["width"], self.lanes) * self.lanes
        self.record_bytes = 2 * self.keys.dtype.itemsize
        self.tree_size = estimate(self.nodes.shape[0]) // estimate(self.roots.size)
        self.depth = max(math.ceil(math.log2(max(self.tree_size, 2) / 2)), 1)  # if it is balanced
        self.ways = knobs.choose("walks", 8, (4, 6, 8, 10, 12, 16))
        self.steps = knobs.choose("steps", 4, range(1, 9))
        row_bytes = estimate(self.keys.shape[1] + self.width) * self.keys.dtype.itemsize
        self.block = min(max(_BLOCK_BYTES // row_bytes, 64), _MOST_WALKS)
        # For each walk: its node's number, and its row's address. One more walk never moves.
        self.places, self.rows = (e.scratch(8 * (_MOST_WALKS + 1)) for _ in range(2))
        self.queue = e.scratch(8 * (_MOST_WALKS + self.ways))
        self.totals = e.scratch(self.block * self.width * self.node.dtype.itemsize)

    def generate(self) -> Kernel:
        e, f, indices = self.e, self.f, self.indices
        (groups, width, rows), trees = self.node.shape, self.roots.shape[1]
        blocks = ceil_div(rows, self.block)
        steps = rows * self.roots.size * (self.depth + 4)
        tasks = task_count(e.context.knobs, groups * blocks, steps * _STEP_WORK)
        with indices.share(groups * blocks, e.task, tasks) as unit:
            group, block = unravel(unit, (groups, maximum(blocks, 1)))
            first, end = (
                indices.value(rows) * indices.value(n) / indices.value(maximum(blocks, 1))
                for n in (block, block + 1)
            )
            count = end - first
            together = f.min(_MOST_WALKS / count, indices.value(trees))
            self._begin(first, count, together)
            with f.loop(0, (indices.value(trees) + together - 1) / together) as turn:
                indices.leave_if_stopped()
                start = turn * together
                self._walk_trees(group, start, f.min(together, indices.value(trees) - start), count)
            with indices.loop(width) as target, f.loop(0, count) as row:
                total = self._total(row, indices.value(target))
                point = (group, target, indices.bind(first + row, rows))
                e.epilogue(point, f.load(total, self.sum_type.of(1)))
        return e.finish("walk_trees", tasks, steps)

    def _total(self, row: Value, target: Value) -> Value:
        return self.totals.at(row * self.indices.value(self.width) + target, self.sum_type.of(1))

    def _begin(self, first: Value, count: Value, together: Value) -> None:
        """Clears the totals, and gives each walk its row."""
        f, identity = self.f, identity_of(self.node.attrs["kind"], self.node.dtype)
        with f.loop(0, count) as row:
            keys = self.e.address(
                self.keys, (self.indices.bind(first + row, self.keys.shape[0]), 0)
            )
            with f.loop(0, together) as tree:
                self.rows.set_word(tree * count + row, keys)
            with f.loop(0, self.indices.value(self.width), self.lanes) as target:
                f.store(self._total(row, target), f.value(identity, self.sum_type))
        self.places.set_word(_MOST_WALKS, 0)
        self.rows.set_word(_MOST_WALKS, self.rows.word(0))

    def _root(self, group: Dim, tree: Value) -> Value:
        root = self.e.read(self.roots, (group, self.indices.bind(tree, self.roots.shape[1])))
        return root.to(I64)

    def _record(self, place: Value) -> Value:
        return self.e.argument(self.nodes).at(place, self.word.of(2))

    def _walk_trees(self, group: Dim, start: Value, trees: Value, count: Value) -> None:
        f = self.f
        with f.loop(0, trees * count, _NUMBERS) as walk:
            f.store(self.queue.at(walk, I64), f.lane_numbers(_NUMBERS) + walk)
        with f.when(count.eq(1)), f.loop(0, trees) as tree:
            self.places.set_word(tree, self._root(group, start + tree))
        with f.otherwise(), f.loop(0, trees) as tree:
            root = self._root(group, start + tree)
            with f.loop(tree * count, (tree + 1) * count) as walk:
                self.places.set_word(walk, root)
        last = self.indices.value(self.roots.shape[1] - 1)
        ahead = f.variable(self._record(self._root(group, f.min(start + trees, last))), POINTER)
        queued, steps = f.variable(trees * count), f.variable(self.depth)
        with f.forever():
            self._advance(queued, steps.get(), ahead, trees.eq(1))
            f.leave_if(queued.get().eq(0))
            steps.set(self.steps)
        self._add_leaves(trees, count)

    def _advance(self, queued: Variable, steps: Value, ahead: Variable, is_alone: Value) -> None:
        """Takes every queued walk some steps further, and keeps those that are not at a leaf."""
        f, length = self.f, queued.get()
        for way in range(self.ways - 1):
            self.queue.set_word(length + way, _MOST_WALKS)
        queued.set(0)
        with f.loop(0, length, self.ways) as first:
            self._fetch_next_tree(ahead, is_alone)
            walks = [self.queue.word(first + way) for way in range(self.ways)]
            places = [f.variable(self.places.word(walk)) for walk in walks]
            rows = [f.load(self.rows.at(walk, POINTER), POINTER) for walk in walks]
            with f.loop(0, steps):
                for place, row in zip(places, rows, strict=True):
                    place.set(self._child(place.get(), row))
            for walk, place in zip(walks, places, strict=True):
                self.places.set_word(walk, place.get())
                self.queue.set_word(queued.get(), walk)
                queued.set(queued.get() + self._half(place.get(), 0, "u").ne(0).to(I64))

    def _fetch_next_tree(self, ahead: Variable, is_alone: Value) -> None:
        """Many rows visit most of a large tree, which is faster to fetch in order than by need."""
        lines = self.tree_size * self.record_bytes * self.ways // (CACHE_LINE * _MOST_WALKS)
        if lines := min(lines, self.e.context.knobs.choose("prefetch", 16, (0, 4, 8, 16, 32))):
            with self.f.when(is_alone):
                for line in range(lines):
                    self.f.prefetch(ahead.get().at(line * CACHE_LINE, U8), level=2)
                ahead.set(ahead.get().at(lines * CACHE_LINE, U8))

    def _half(self, place: Value, number: int, kind: str) -> Value:
        """Loads a half of a node's link."""
        half = Type(kind, self.word.bits // 2)
        return self.f.load(self._record(place).at(2 + number, half), half).to(I64)

    def _child(self, place: Value, row: Value) -> Value:
        f = self.f
        key = f.load(row.at(self._half(place, 0, "u"), self.word), self.word)
        goes_right = key > f.load(self._record(place), self.word)
        return place + self._half(place, 1, "i") + goes_right.to(I64)

    def _add_leaves(self, trees: Value, count: Value) -> None:
        e, f, combine = self.e, self.f, REDUCTIONS[self.node.attrs["kind"]]
        with (
            f.loop(0, count) as row,
            f.loop(0, self.indices.value(self.width), self.lanes) as target,
        ):
            total = f.variable(f.load(self._total(row, target), self.sum_type))
            with f.loop(0, trees) as tree:
                value = self._record(self.places.word(tree * count + row))
                for table in self.values:
                    number = self.indices.bind(f.load(value, self.word).to(I64), table.shape[0])
                    value = e.address(table, (number, 0)).at(target, self.sum_type.of(1))
                operands = total.get(), f.load(value, self.sum_type)
                total.set(elementwise.lower(combine, self.node.dtype, e.target, *operands))
            f.store(self._total(row, target), total.get())


def generate_walk(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
