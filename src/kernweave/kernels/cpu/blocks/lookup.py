"""Looks up embeddings in the panels of a product, so that a tied table is stored only once."""

from __future__ import annotations

from kernweave.contract.symbolic import estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.panels import UNIT, UNIT_WORDS, PanelLayout
from kernweave.kernels.cpu.blocks.reading import UnpackedReader
from kernweave.kernels.cpu.blocks.tile import unpacking_function
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, U8, Type, Value
from kernweave.loopir.math import fma
from kernweave.passes.precision.block_arithmetic import WeightBytes, byte_kernel


def _widen_column(reader: UnpackedReader, units: Value, column: Value, row: Value) -> None:
    """Writes the float32 weights of one column of an unpacked panel to `row`."""
    f, layout, kernel = reader.f, reader.layout, byte_kernel(reader.target)
    centre, byte = WeightBytes.of(layout, kernel).centre, Type(kernel.left.kind, 8, 4)

    def entry(number: int, type: Type) -> Value:
        return f.load(reader.place(number, 0).at(column), type)

    for unit in reader.each_unit(units):
        for word in range(UNIT_WORDS):
            scale = UNIT_WORDS + word * layout.pieces // UNIT_WORDS
            addend = entry(scale + layout.pieces, F32) if reader.has_addends else -0.0
            weights = fma(entry(word, byte).to(F32) - centre, entry(scale, F32), addend)
            f.store(row.at(unit * UNIT + 4 * word), weights)


def generate_block_lookup(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    layout: PanelLayout = node.attrs["layout"]
    (panels, picks), depth, f, indices = node.inputs, estimate(node.shape[-1]), e.f, e.indices
    row, units = e.scratch(4 * depth), indices.value(depth // UNIT)
    unpacked = e.scratch(depth // UNIT * UnpackedReader(layout, e.target, row).unit_bytes)
    tasks = task_count(context.knobs, picks.size, node.size * layout.width)
    with indices.share(picks.size, e.task, tasks) as number:
        index = unravel(number, picks.shape)
        place = indices.value(e.checked_places(node, [picks], index, (node.attrs["count"],))[1][0])
        panel = e.argument(panels).at(place / layout.width * estimate(panels.shape[1]), U8)
        f.call(unpacking_function(context, layout), panel, units, unpacked)
        _widen_column(UnpackedReader(layout, e.target, unpacked), units, place % layout.width, row)
        with f.loop(0, depth // indices.lanes) as n, indices.vector(n, depth) as column:
            e.epilogue((*index, column), f.load(row.at(n * indices.lanes), F32.of(indices.lanes)))
    return e.finish("lookup", tasks, 0)
