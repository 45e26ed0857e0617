"""Multiplies bytes exactly by weights that have headroom only for 7-bit numbers.

A quantiser spreads a tensor's extremes over the 256 codes, so nearly all of a row lies close to its
mean. A kernel before the product writes each code as

    code = low + rest + 128 * sign

where `low` is the same for a whole row, `rest` has 7 bits, and `sign` is -1, 0 or 1. The register
tile multiplies the rests. The few words whose signs are not all 0, the *outliers*, are listed, and
each costs its row one more step. Only the speed depends on how many there are.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from kernweave.contract.symbolic import Dim, Shape, estimate, product, ravel, unravel
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.indexing import base_of
from kernweave.kernels.cpu.product.blocking import Blocking
from kernweave.kernels.cpu.product.views import MatmulView, ProductView
from kernweave.kernels.cpu.row_products import first_lanes
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Emitter, Kernel
from kernweave.loopir.function import I16, I32, I64, POINTER, U8, Type, Value

_I8 = Type("i", 8)
_TOP_BITS = 0x80808080 - 2**32  # of the four bytes in a word


class _Header(enum.IntEnum):
    """The 64-bit words before a row of rests."""

    CODES = -4  # the address of the row as it came
    FIRST = -3  # the address of its first outlier, which is a step's number and a word of signs
    COUNT = -2
    OFFSETS = -1  # `low`, and then the sum of the signs, in 32 bits each


class Parts(NamedTuple):
    """The tensors, outside the graph, into which the left operand is split."""

    rests: Node
    outliers: Node

    @staticmethod
    def of(view: ProductView) -> Parts:
        rows, lanes = product(view.rows), view.e.indices.lanes
        steps = -(-estimate(view.depth) // lanes) * lanes
        widths = (steps + 2 * len(_Header), 2 * steps + 2)
        return Parts(*(Node("rows", (), {}, FLOAT32, (rows, n), (), False) for n in widths))


class RestView(MatmulView):
    """A matmul whose register tiles read the rests."""

    def __init__(self, e: Emitter, node: Node, parts: Parts) -> None:
        super().__init__(e, node)
        self.parts = parts

    def prepare(self) -> None:
        self.e.argument(self.parts.outliers)  # The headers lead to these two, so they have to last.
        self.e.argument(base_of(self.left))

    def row_address(self, batch: Shape, row: Shape, run: Dim) -> Value:
        return self.e.address(self.parts.rests, (ravel(row, self.rows), 2 * len(_Header)))

    def whole_row(self, address: Value) -> Value:
        return address.word(_Header.CODES).to(POINTER)


def _low_of(words: Value, count: int) -> Value:
    """Returns a row's `low`, from the mean of the `count` codes with which it begins."""
    f = words.function
    total = f.across(words.regrouped(U8).to(I16), Value.__add__).to(I32)
    return f.min(f.max(total / count - 64, 0), 127)


def _split_row(view: RestView, number: Dim) -> None:
    e, f, lanes, steps = view.e, view.e.f, view.e.indices.lanes, estimate(view.depth)
    row, vector = unravel(number, view.rows), I32.of(lanes)
    codes, rests = e.address(view.left, (*row, 0)), view.row_address((), row, 0)
    first = e.address(view.parts.outliers, (number, 0))
    whole, last = steps - steps % lanes, first_lanes(f.value(steps % lanes, I64), lanes)
    low = _low_of(f.load(codes, vector, None if whole else last), 4 * min(steps, lanes))
    lows = f.value(low.to(U8), U8.of(4 * lanes))
    count, total, signs_at = f.variable(0), f.variable(0, I16.of(4 * lanes)), f.local(I32, lanes)

    def split(step: Value, words: Value) -> None:
        numbers = words.regrouped(U8)
        moved = numbers - lows
        f.store(rests.at(step), moved & 127)
        is_outlier = moved.bits_as(_I8) < 0
        with f.when(f.any(is_outlier)):
            signs = f.select(numbers < lows, f.value(-1, _I8), is_outlier.to(_I8))
            total.set(total.get() + signs.to(I16))
            f.store(signs_at, signs.regrouped(I32))
            with f.loop(0, lanes) as lane:  # A word of zeros is written too, and then overwritten.
                word, place = f.load(signs_at.at(lane), I32), first.at(count.get(), I64)
                f.store(place, (step + lane).to(I32))
                f.store(place.at(1), word)
                count.set(count.get() + word.ne(0).to(I64))

    with f.loop(0, whole, lanes) as step:
        split(step, f.load(codes.at(step), vector))
    if whole < steps:
        words = f.select(last, f.load(codes.at(whole), vector, last), lows.regrouped(I32))
        split(f.value(whole, I64), words)
    rests.set_word(_Header.CODES, codes.to(I64))
    rests.set_word(_Header.FIRST, first.to(I64))
    rests.set_word(_Header.COUNT, count.get())
    offsets = rests.at(_Header.OFFSETS, I64)
    f.store(offsets, low)
    with f.when(count.get() > 0):
        f.store(offsets.at(1), f.across(total.get().to(I32), Value.__add__))
    with f.otherwise():
        f.store(offsets.at(1), f.value(0, I32))


def splitting_kernel(view: RestView) -> Kernel:
    """Returns the kernel that splits all the rows."""
    e, rows = view.e, product(view.rows)
    tasks = task_count(None, rows, 16 * rows * view.depth)
    with e.indices.share(rows, e.task, tasks) as number:
        _split_row(view, number)
    return e.finish("pack", tasks, 0)


def add_outliers(blocking: Blocking, rows: tuple[Value, Value], panel: Value, sums: Value) -> None:
    """Adds what the rests leave out. `rows` is a tile's entry in the row table, and its height."""
    e, f, view, right = blocking.e, blocking.e.f, blocking.view, blocking.right
    lanes, columns = e.indices.lanes, range(blocking.plan.tile.vectors)
    vector, weights = I32.of(lanes), right.address(0, panel, f.value(0, I64))
    table = e.argument(view.right, right.packing).at(right.packing.spill_table(view.right).sums, U8)
    column_sums = [f.load(table.at(panel * blocking.width + n * lanes), vector) for n in columns]
    with f.loop(0, rows[1]) as row:
        rests = f.load(rows[0].at(row, POINTER), POINTER)
        low, total = (f.load(rests.at(_Header.OFFSETS, I64).at(n), I32) for n in (0, 1))
        count = rests.word(_Header.COUNT)
        with f.when((count | low.to(I64)).ne(0)):
            # The signs are the instruction's signed operand, so each weight is raised by 128.
            extras = [f.variable(total * -128, vector) for _ in columns]
            first = rests.word(_Header.FIRST).to(POINTER)
            with f.loop(0, count) as number:
                step, word = (f.load(first.at(number, I64).at(n), I32) for n in (0, 1))
                start, signs = weights.at(step.to(I64) * blocking.width), f.value(word, vector)
                for n, extra in enumerate(extras):
                    raised = f.load(start.at(n * lanes), vector) ^ _TOP_BITS
                    extra.set(f.dot(extra.get(), [raised, signs], view.kernel))
            for n, extra in enumerate(extras):
                place = sums.at(row * blocking.width + n * lanes)
                f.store(place, f.load(place, vector) + extra.get() * 128 + column_sums[n] * low)
