"""Looks up embeddings in the panels of a product, so that a tied table is stored only once."""

from __future__ import annotations

from kernweave.contract.symbolic import estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.panels import UNIT, UNIT_WORDS, PanelLayout
from kernweave.kernels.cpu.blocks.reading import PackedReader
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, U8, Type, Value
from kernweave.loopir.math import fma
from kernweave.passes.precision.block_arithmetic import byte_kernel

_WORK = 16  # for each weight, in multiply-adds


def _widen_column(reader: PackedReader, units: Value, row: Value) -> None:
    """Writes the float32 weights of the reader's column to `row`."""
    f, pieces, byte = reader.f, reader.layout.pieces, Type(byte_kernel(reader.target).left.kind, 8)
    for unit in reader.each_unit(units):
        for word in range(UNIT_WORDS):
            piece = word * pieces // UNIT_WORDS
            levels = reader.word(word, 0).regrouped(byte).to(F32) - reader.bytes.centre
            addend = reader.addend(piece, 0) if reader.has_addends else -0.0
            f.store(row.at(unit * UNIT + 4 * word), fma(levels, reader.scale(piece, 0), addend))


def generate_block_lookup(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    layout: PanelLayout = node.attrs["layout"]
    (panels, picks), depth, f, indices = node.inputs, estimate(node.shape[-1]), e.f, e.indices
    row, units = e.scratch(4 * depth), indices.value(depth // UNIT)
    tasks = task_count(context.knobs, picks.size, node.size * _WORK)
    with indices.share(picks.size, e.task, tasks) as number:
        index = unravel(number, picks.shape)
        place = indices.value(e.checked_places(node, [picks], index, (node.attrs["count"],))[1][0])
        panel = e.argument(panels).at(place / layout.width * estimate(panels.shape[1]), U8)
        _widen_column(PackedReader(layout, e.target, panel, place % layout.width), units, row)
        with f.loop(0, depth // indices.lanes) as n, indices.vector(n, depth) as column:
            e.epilogue((*index, column), f.load(row.at(n * indices.lanes), F32.of(indices.lanes)))
    return e.finish("lookup", tasks, 0)
