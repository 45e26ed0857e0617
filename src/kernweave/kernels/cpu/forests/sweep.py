"""Tests every branch of small trees, on several vectors of rows at once.

    copy the block's keys, so that each column is a few whole vectors
    for each tree of the group:
        for each word of its leaves, from the last to the first:
            clear the bits that each test rules out, and keep the word if any bit is left
        add the leaf of the lowest bit to the rows' totals

This does more tests than a walk, but each is one comparison and one masked `and` for a whole
vector. A unit of work is one group of trees for a block of rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.contract.symbolic import Dim, ceil_div, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.ops.forests import WORD_LEAVES
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I32, I64, Value

_TEST_WORK = 3  # in multiply-adds of a product


def _lowest_bit(bits: Value) -> Value:
    """Returns the number of the lowest set bit, which is the exponent of that bit as a float."""
    return (((bits & (0 - bits)).to(F32).bits_as(I32) >> 23) & 255) - 127


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.node, self.e = group.anchor, Emitter(group, context)
        self.f, self.indices, self.lanes = self.e.f, self.e.indices, self.e.indices.lanes
        self.keys, self.tests, self.words, self.trees, self.values = self.node.inputs
        self.vectors = context.knobs.choose("vectors", context.target.registers // 4, (2, 4, 8))
        self.block = self.vectors * self.lanes
        self.columns = self.e.scratch(4 * self.block * self.keys.shape[1])
        self.totals = self.e.scratch(4 * self.block * self.node.shape[1])

    def generate(self) -> Kernel:
        e, f, indices = self.e, self.f, self.indices
        groups, width, rows = self.node.shape
        blocks, tests = ceil_div(rows, self.block), rows * self.tests.shape[0]
        tasks = task_count(e.context.knobs, blocks * groups, tests * _TEST_WORK)
        copied = f.variable(-1)
        with indices.share(blocks * groups, e.task, tasks) as unit:
            block, group = unravel(unit, (blocks, groups))
            with f.when(copied.get().ne(indices.value(block))):
                copied.set(indices.value(block))
                with self._each_vector(block, self.keys.shape[1]) as (row, column, place):
                    keys = f.value(e.read(self.keys, (row, column)), I32.of(self.lanes))
                    f.store(self.columns.at(place), keys)
            identity = f.value(identity_of(self.node.attrs["kind"], FLOAT32), F32.of(self.lanes))
            with f.loop(0, indices.value(width * self.block), self.lanes) as place:
                f.store(self.totals.at(place), identity)
            with indices.loop(self.trees.shape[1]) as tree:
                self._add(self._leaves(group, tree))
            with self._each_vector(block, width) as (row, target, place):
                e.epilogue((group, target, row), f.load(self.totals.at(place), identity.type))
        return e.finish("sweep_trees", tasks, tests)

    @contextmanager
    def _each_vector(self, block: Dim, lines: Dim) -> Iterator[tuple[Dim, Dim, Value]]:
        """Loops over the block's rows and over lines of scratch. Yields both, and their offset."""
        f, indices, rows = self.f, self.indices, self.node.shape[2]
        first = indices.value(block * self.vectors)
        end = f.min(first + self.vectors, indices.value(ceil_div(rows, self.lanes)))
        with (
            f.loop(first, end) as number,
            indices.vector(number, rows) as row,
            indices.loop(lines) as line,
        ):
            yield row, line, indices.value(line * self.block) + (number - first) * self.lanes

    def _surviving_bits(self, word: Value) -> list[Value]:
        e, f, indices, vector = self.e, self.f, self.indices, I32.of(self.lanes)
        bits = [f.variable(-1, vector) for _ in range(self.vectors)]
        number = indices.bind(word, self.words.shape[0] - 1)
        start, end = (e.read(self.words, (n,)).to(I64) for n in (number, number + 1))
        with indices.loop(self.tests.shape[0], start, end) as test:
            column, threshold, kept = (e.read(self.tests, (test, n)) for n in range(3))
            keys = self.columns.at(column.to(I64) * self.block)
            for n, own in enumerate(bits):
                goes_right = f.load(keys.at(n * self.lanes), vector) > threshold
                own.set(f.select(goes_right, own.get() & kept, own.get()))
        return [own.get() for own in bits]

    def _leaves(self, group: Dim, tree: Dim) -> list[Value]:
        """Returns the numbers of the leaves that the block's rows reach."""
        f, vector = self.f, I32.of(self.lanes)
        first, end = (self.e.read(self.trees, (group, tree, n)).to(I64) for n in range(2))
        found = [(f.variable(1, vector), f.variable(0, vector)) for _ in range(self.vectors)]
        with f.loop(0, end - first) as turn:
            word = end - 1 - turn
            for (bits, start), own in zip(found, self._surviving_bits(word), strict=True):
                bits.set(f.select(own.eq(0), bits.get(), own))
                start.set(f.select(own.eq(0), start.get(), (word * WORD_LEAVES).to(I32)))
        return [start.get() + _lowest_bit(bits.get()) for bits, start in found]

    def _add(self, leaves: list[Value]) -> None:
        e, f, indices, vector = self.e, self.f, self.indices, F32.of(self.lanes)
        width, combine = self.node.shape[1], REDUCTIONS[self.node.attrs["kind"]]
        with indices.loop(width) as target:
            values = e.address(self.values, (0, target))
            for n, leaf in enumerate(leaves):
                value = f.load(values.at(leaf * indices.value(width).to(I32)), vector)
                total = self.totals.at(indices.value(target * self.block + n * self.lanes))
                f.store(
                    total,
                    elementwise.lower(combine, FLOAT32, e.target, f.load(total, vector), value),
                )


def generate_sweep(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
