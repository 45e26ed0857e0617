"""Rounds rows of activations to bytes, and writes the records that `Rounding` describes.

A unit is held as four vectors of eight lanes. Vector n has byte n of each word, so pairs of codes
are added, and words are put together, without work across the lanes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import add, or_

from kernweave.contract.symbolic import estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.panels import LEAST_PEAK, UNIT, UNIT_WORDS, Rounding
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I16, I32, Type, Value

_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, and leaves that in the low bits.
_WORK = 16  # for each number, in multiply-adds


def _by_byte(quarters: list[Value]) -> list[Value]:
    """Turns a unit's four vectors into four that each hold one byte's number from every word."""
    f = quarters[0].function

    def paired(two: list[Value], picks: tuple[int, ...]) -> Value:
        return f.shuffle(two[0], two[1], [*picks, *(pick + 4 for pick in picks)])

    rows = [
        f.shuffle(quarters[n], quarters[n + 2], [*range(at, at + 4), *range(at + 8, at + 12)])
        for n in (0, 1)
        for at in (0, 4)
    ]
    mixed = [[paired(rows[n : n + 2], x) for n in (0, 2)] for x in ((0, 8, 1, 9), (2, 10, 3, 11))]
    return [paired(x, picks) for x in mixed for picks in ((0, 1, 8, 9), (2, 3, 10, 11))]


def _over_runs(x: Value, run: int, combine: Callable[[Value, Value], Value] = add) -> Value:
    """Combines each run of lanes, and leaves the result in all of them."""
    while run := run // 2:
        x = combine(x, x.function.shuffle(x, x, [lane ^ run for lane in range(UNIT_WORDS)]))
    return x


def _add_as(type: Type, x: Value, y: Value) -> Value:
    return (x.regrouped(type) + y.regrouped(type)).regrouped(x.type)


def _magnitude(x: Value) -> Value:
    return (x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)


def _peak(numbers: list[Value], rounding: Rounding) -> Value:
    """Returns, in every lane, the magnitude that gets the code 127. A NaN makes it NaN."""
    f, sizes = numbers[0].function, [_magnitude(x) for x in numbers]
    bounds = [*sizes, f.value(LEAST_PEAK, sizes[0].type)]
    for n in (0, 2):
        if rounding.most_in_pair:
            bounds += [_magnitude(numbers[n] + numbers[n + 1]) * (127 / rounding.most_in_pair)]
        if rounding.most_in_half:
            total = _over_runs(sizes[n] + sizes[n + 1], rounding.run)
            bounds += [total * (127 / rounding.most_in_half)]
    # As integers, magnitudes keep their order and NaN ranks above them all.
    greatest = reduce(f.max, (x.bits_as(I32) for x in bounds))
    return _over_runs(greatest, UNIT_WORDS, f.max).bits_as(F32)


def _write_record(record: Value, numbers: list[Value], rounding: Rounding) -> None:
    f, peak = record.function, _peak(numbers, rounding)
    scale, factor = peak * (1 / 127), 127 / peak
    rounder = f.value(_ROUNDER, peak.type).bits_as(I32)
    codes = [(x * factor + _ROUNDER).bits_as(I32) - rounder for x in numbers]

    def store(start: int, x: Value, run: int) -> None:
        for number in range(UNIT_WORDS // run):
            f.store(record.at(start + number), f.shuffle(x, x, [number * run]))

    f.store(record, reduce(or_, ((x & 255) << 8 * n for n, x in enumerate(codes))))
    store(UNIT_WORDS, scale, UNIT_WORDS)
    low, high = codes[0] + codes[1], codes[2] + codes[3]
    if rounding.centre:
        sums = (low & 0xFFFF | high << 16).regrouped(I16) if rounding.halves else low + high
        words = _over_runs(sums.regrouped(I32), rounding.run, partial(_add_as, sums.type))
        offsets = words.regrouped(sums.type) * -rounding.centre
        store(UNIT_WORDS + 1, offsets.regrouped(I32), rounding.run)
    if rounding.sums:
        run = UNIT_WORDS // rounding.sums
        store(rounding.sums_start, _over_runs(low + high, run).to(F32) * scale, run)


def generate_round_rows(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context, UNIT_WORDS)
    assert node is not None
    (x,), rounding, indices = node.inputs, node.attrs["rounding"], e.indices
    rows, depth = product(x.shape[:-1]), estimate(x.shape[-1])
    tasks = task_count(context.knobs, rows, _WORK * x.size)
    with indices.share(rows, e.task, tasks) as row, indices.loop(depth // UNIT) as unit:
        index = unravel(row, x.shape[:-1])
        starts = (unit * UNIT + n for n in range(0, UNIT, UNIT_WORDS))
        read = (e.read(x, (*index, indices.vector_from(start, depth))) for start in starts)
        numbers = _by_byte([e.f.value(value, F32.of(UNIT_WORDS)) for value in read])
        _write_record(e.address(node, (*index, unit * rounding.words)), numbers, rounding)
    return e.finish("round", tasks, 0)
