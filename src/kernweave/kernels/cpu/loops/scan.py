"""Running totals. Each is taken strictly in order, so threads share out whole lines."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.elementwise import REDUCTIONS
from kernweave.ir.graph import Node
from kernweave.ir.scanning import LOG_SUM_EXP, start_of
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import may_be_long
from kernweave.loopir.function import BIT, F32, F64, U8, Type, Value
from kernweave.machine.target import Target

_STRIP = 64  # vectors of neighbouring lines that go down the axis together
_COST = 16  # of an element, in multiply-adds


def _log_add_exp(a: Value, b: Value, type: Type, target: Target) -> Value:
    """What is added to the greater operand is computed in `type`, which may be narrower."""
    f = a.function
    high = elementwise.apply("max", target, a, b)
    # Equal infinities have no difference.
    small = elementwise.apply("exp", target, f.select(a.eq(b), 0.0, f.min(a, b) - high).to(type))
    # Scaling undoes the rounding of the sum, which would lose a small term's digits.
    whole = small + 1.0
    extra = elementwise.apply("log", target, whole) * (small / (whole - 1.0))
    return high + f.select(whole.eq(1.0), small, extra).to(high.type)


class Totals:
    """The steps of one scan, on values of any number of lanes."""

    def __init__(self, node: Node, target: Target) -> None:
        self._node, self._target, self._kind = node, target, node.attrs["kind"]
        self._type = elementwise.register_type(node.dtype)
        self.held: Type = U8 if self._type == BIT else self._type
        adds = self._kind in ("sum", LOG_SUM_EXP) and self._type == F32
        if adds and may_be_long(node.shape[node.attrs["axis"]]):
            self.held = F64  # a float32 total would round away ever more of each term
        self.start = start_of(self._kind, node.dtype)
        if self._kind == "sum" and self.held.kind == "f" and not node.attrs["exclusive"]:
            self.start = -0.0  # a plain zero would change the sign of a first element of -0

    def place(self, step: Dim) -> Dim:
        length = self._node.shape[self._node.attrs["axis"]]
        return length - 1 - step if self._node.attrs["reverse"] else step

    def advance(self, total: Value, x: Value) -> tuple[Value, Value]:
        """The next total, and the element's own."""
        x = x.to(self.held)
        if self._kind == LOG_SUM_EXP:
            after = _log_add_exp(total, x, self._type, self._target)
        else:
            after = elementwise.apply(REDUCTIONS[self._kind], self._target, total, x)
        return after, total if self._node.attrs["exclusive"] else after

    def result(self, total: Value) -> Value:
        if self._type == BIT:
            return total.ne(0)
        return elementwise.rounded(total.to(self._type), self._node.dtype, self._target)


def _along_rows(e: Emitter, node: Node, totals: Totals) -> Dim:
    """A row passes through scratch, so that its prologue and epilogue are still vectorised."""
    f, ix, axis, held = e.f, e.ix, node.attrs["axis"], totals.held
    outer, length, ones = node.shape[:axis], node.shape[axis], (0,) * (node.rank - axis - 1)
    row, vector = e.scratch((length + ix.lanes) * (held.bits // 8)), held.of(ix.lanes)
    tasks = task_count(e.context.knobs, product(outer), 4 * _COST * node.size)
    with ix.share(product(outer), e.task, tasks) as unit:
        position = unravel(unit, outer)

        def fetch(index: Dim, number: Value, _: int) -> None:
            values = e.read(node.inputs[0], (*position, index, *ones)).to(held)
            f.store(row.at(number * ix.lanes, held), f.value(values, vector))

        def finish(index: Dim, number: Value, _: int) -> None:
            values = f.load(row.at(number * ix.lanes, held), vector)
            e.epilogue((*position, index, *ones), totals.result(values))

        ix.sweep(length, fetch)
        total = f.variable(totals.start, held)
        with ix.loop(length) as step:
            slot = row.at(ix.value(totals.place(step)), held)
            after, own = totals.advance(total.get(), f.load(slot, held))
            total.set(after)
            f.store(slot, own)
        ix.sweep(length, finish)
    return tasks


def _down_columns(e: Emitter, node: Node, totals: Totals) -> Dim:
    f, ix, axis, held = e.f, e.ix, node.attrs["axis"], totals.held
    outer, inner, vector = node.shape[:axis], node.shape[axis + 1 :], held.of(ix.lanes)
    along = max(a for a, size in enumerate(inner) if size != 1)
    width, ones = inner[along], (0,) * (len(inner) - along - 1)
    extents = (*outer, *inner[:along], ceil_div(width, _STRIP * ix.lanes))
    strip = e.scratch(_STRIP * ix.lanes * (held.bits // 8))
    tasks = task_count(e.context.knobs, product(extents), _COST * node.size)
    with ix.share(product(extents), e.task, tasks) as unit:
        *position, part = unravel(unit, extents)
        first = ix.value(part * _STRIP)
        with f.loop(0, _STRIP) as number:
            f.store(strip.at(number * ix.lanes, held), f.value(totals.start, vector))
        with ix.loop(node.shape[axis]) as step:

            def body(column: Dim, number: Value, _: int) -> None:
                point = (*position[:axis], totals.place(step), *position[axis:], column, *ones)
                slot = strip.at((number - first) * ix.lanes, held)
                after, own = totals.advance(f.load(slot, vector), e.read(node.inputs[0], point))
                f.store(slot, after)
                e.epilogue(point, totals.result(own))

            ix.sweep(width, body, first, first + _STRIP)
    return tasks


def generate_scan(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    walk = _along_rows if product(node.shape[node.attrs["axis"] + 1 :]) == 1 else _down_columns
    return e.finish("scan", walk(e, node, Totals(node, context.target)), node.size)
