"""Lists the places at which a mask is true, without a branch that depends on the mask.

Eight flags make a byte, for which a table has the true places and their number. All eight places
are stored, and the next ones overwrite those that are not real. A long mask is cut into parts, and
a first kernel counts each part's flags, so that each task knows where its results begin.
"""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim, ceil_div, minimum
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels.cpu.schedule import TASK_WORK
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.partials import partials_of
from kernweave.loopir.function import I32, I64, U8, U64, Value

_FLAGS = 8  # in a word
_BLOCK = 2048  # flags whose places are collected before the epilogue runs on them
_MOST_PARTS = 256
_COST = 4  # of a flag, in multiply-adds
# Multiplying a word of flags by these puts their bits, or their sum, into its highest byte.
_BITS, _SUM = 0x0102040810204080, 0x0101010101010101
_PLACES = [
    int.from_bytes(bytes(n for n in range(_FLAGS) if bits >> n & 1), "little")
    for bits in range(256)
]


def _highest_byte(word: Value, factor: int) -> Value:
    return (word * factor >> 56).to(I64)


class _Part:
    """One task's share of the mask, in whole blocks."""

    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e, (self.mask,) = Emitter(group, context, _FLAGS), group.anchor.inputs
        self.blocks = ceil_div(self.mask.size, _BLOCK)
        self.tasks = minimum(self.mask.size * _COST // TASK_WORK + 1, _MOST_PARTS)

    def each_word(self, block: Dim, body: Callable[[Value, Value], None]) -> None:
        """Runs `body(word of flags, its first place within the block)` along a block."""
        e, f = self.e, self.e.f
        first = e.indices.value(block * (_BLOCK // _FLAGS))

        def read(index: Dim, number: Value, _: int) -> None:
            flags = f.value(e.read(self.mask, (index,)).to(U8), U8.of(_FLAGS))
            if e.indices.mask is not None:
                flags = f.select(e.indices.mask, flags, 0)
            body(flags.regrouped(U64), (number - first) * _FLAGS)

        e.indices.sweep(self.mask.size, read, first, first + _BLOCK // _FLAGS)


def _counting_kernel(part: _Part, counts: Node) -> Kernel:
    """Counts the true flags of each part but the last."""
    e, total = part.e, part.e.f.variable(0)
    with e.indices.share(part.blocks, e.task, part.tasks) as block:
        part.each_word(block, lambda word, _: total.set(total.get() + _highest_byte(word, _SUM)))
    e.argument(counts).set_word(e.task, total.get())
    return e.finish("count", part.tasks - 1, part.mask.size)


def _listing_kernel(part: _Part, counts: Node | None) -> Kernel:
    e, f, indices, (count,) = part.e, part.e.f, part.e.indices, part.e.group.domain
    table, places, done = f.table(_PLACES), e.scratch(4 * (_BLOCK + _FLAGS)), f.variable(0)
    if counts:
        with f.loop(0, e.task) as earlier:
            done.set(done.get() + e.argument(counts).word(earlier))
    with indices.share(part.blocks, e.task, part.tasks) as block:
        found = f.variable(0)

        def collect(word: Value, first: Value) -> None:
            offsets = f.load(table.at(_highest_byte(word, _BITS), I64), U8.of(_FLAGS))
            f.store(places.at(found.get(), I32), offsets.to(I32) + first.to(I32))
            found.set(found.get() + _highest_byte(word, _SUM))

        def finish(index: Dim, number: Value, _: int) -> None:
            offsets = f.load(places.at(number * _FLAGS, I32), I32.of(_FLAGS)).to(I64)
            e.epilogue((start + index,), offsets + indices.value(block * _BLOCK))

        part.each_word(block, collect)
        # Another thread of the caller's may have changed a mask since it was counted.
        room = f.max(f.min(found.get(), indices.value(count) - done.get()), 0)
        start = indices.bind(done.get(), count)
        indices.sweep(indices.bind(room, _BLOCK + 1), finish)
        done.set(done.get() + room)
    return e.finish("true_places", part.tasks, part.mask.size)


def generate_true_places(group: Group, context: Context) -> list[Kernel]:
    assert group.anchor is not None
    part = _Part(group, context)
    if part.tasks == 1:
        return [_listing_kernel(part, None)]
    counts = partials_of(group.anchor, (part.tasks,))
    return [_counting_kernel(part, counts), _listing_kernel(_Part(group, context), counts)]
