"""The scheduling choices that several CPU generators share: tasks, vector widths and tile shapes.

A schedule is plain data. Its defaults come from a model of the target, and a tuning table may
override them through knobs. A schedule fixes the order of every sum, and the thread count only
decides who computes what, so results are the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, Shape, degree, estimate, evaluate, minimum, total
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.registry import op_of
from kernweave.kernels.emitter import Context
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.kernels.nest import Loop, Nest
from kernweave.loopir.indices import THREADS
from kernweave.machine.target import Target

CACHE_LINE = 64  # bytes
# Work is counted in multiply-adds, or their equal in time. A task with less work than this costs
# more to hand out than it saves.
TASK_WORK = 1 << 17
_MOST_TASK_WORK = 1 << 30  # Ctrl-C waits for the tasks that are running
# A kernel's results skip the caches from the second size on. A table may ask for it from the first.
_MAY_STREAM_BYTES, _STREAM_BYTES = 1 << 20, 12 << 20
_LONG_ROW = 1 << 12  # elements, beside which the lines at its ends do not count


def task_count(knobs: Knobs | None, units: Dim, work: Dim, per_thread: int = 8) -> Dim:
    """Returns how many tasks should share `units` pieces of work that cost `work` in all.

    There are enough to even out the workers' speeds, but none is too small to be worth handing out.
    Without `knobs`, the number cannot be tuned.
    """
    if knobs is not None:
        per_thread = knobs.choose("tasks", per_thread, doublings(1, 64))
    enough = per_thread * THREADS.expr + work // _MOST_TASK_WORK
    return minimum(minimum(units, work // TASK_WORK + 1), enough)


def element_work(group: Group) -> int:
    """Estimates the work that a map or a reduction does for each element of its domain."""
    return (len(group) + 4) * 3


def vector_lanes(context: Context, group: Group, nest: Nest, loop: Loop) -> int:
    """Returns how many elements one iteration of the vectorised loop handles.

    Taking several registers' worth at once interleaves their instructions, which hides latency. It
    also fills the registers where elements are narrow, and spreads the cost of a row's checks.
    """
    lanes, extent, most = context.target.lanes, loop.extent, 2
    options = [n for n in (1, 2, 4) if n == 1 or (nest.is_dense(loop) and loop.length >= n * lanes)]
    is_narrow = nest.widest_bytes(loop) < 4 and not group.axes
    has_checks = any(
        x.op == "gather" or (x.op == "concat" and not nest.seams(loop)) for x in group.nodes
    )
    if is_narrow or has_checks or any(op_of(x).is_costly for x in group.nodes):
        most = 4

    def suits(count: int) -> bool:
        """A partial vector of fixed length costs only the lanes that it uses, and some code."""
        is_long = evaluate(extent, lambda _: 1) > 16 * lanes or degree(extent) > 1
        is_cheap = is_narrow or (most == 4 and isinstance(extent, int))
        return extent % (count * lanes) == 0 or is_cheap or is_long

    default = max(n for n in options if n == 1 or (n <= most and suits(n)))
    return lanes * context.knobs.choose("vectors", default, options)


def streamed_stores(context: Context, group: Group, row: Dim, lanes: int) -> dict[Node, Shape]:
    """Returns the results to write with non-temporal stores, which skip the caches.

    A result that is too large to stay in any cache need not have its old lines read first. Each
    comes with the sizes that have to be at least 0 for that, which only a call may show.
    """
    fresh = [node for node in group.stored if node not in context.overwriting]
    size = total(node.size * node.dtype.itemsize for node in fresh)
    likely = estimate(size)
    if likely < _MAY_STREAM_BYTES or not context.knobs.switch("stream", likely >= _STREAM_BYTES):
        return {}
    streamed = {}
    for node in fresh:
        limits = [] if isinstance(size, int) else [size - _STREAM_BYTES]
        if row % lanes != 0:  # A line that gets both kinds of store is very slow.
            limits.append(row - _LONG_ROW)
        if not any(isinstance(limit, int) and limit < 0 for limit in limits):
            streamed[node] = tuple(limits)
    return streamed


@dataclass(frozen=True)
class TileShape:
    """The height and the width of a full register tile."""

    rows: int
    vectors: int


def reads_from_memory(target: Target) -> bool:
    """Tells whether an unfused micro-kernel does best with some of its weights left in memory.

    AVX2 has too few registers for a wide tile's weights, and a load that is part of a
    multiplication takes no slot of its own.
    """
    return "avx2" in target.features and target.registers < 32


def held_vectors(target: Target, rows: int, vectors: int, headroom: int) -> int:
    """Returns how many vectors of a step's weights an unfused tile keeps in registers."""
    unfused = max(headroom, 1)
    free = target.registers - rows * vectors - 2 * unfused
    if free >= unfused * vectors or not reads_from_memory(target):
        return vectors
    return max(free - headroom, 0) if unfused == 1 else 0  # Bytes need a vector of ones.


def _most_rows(target: Target, vectors: int, unfused: int) -> int:
    """Returns the most rows whose sums fit the registers, beside the operands of a step."""
    if unfused and vectors > 2 and reads_from_memory(target):
        return (target.registers - 2 * unfused - 2) // vectors
    return (target.registers - max(unfused, 1) * (vectors + 1) - unfused) // vectors


def tile_shapes(target: Target, unfused: int = 0) -> list[TileShape]:
    """Returns the register tiles that suit the target, widest first.

    `unfused` is the number of steps that are multiplied into temporaries before they are added. It
    is 0 where one instruction both multiplies and adds.
    """
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if target.registers >= 32 else [(6, 2), (8, 1)]
    if unfused and reads_from_memory(target):
        shapes.insert(0, (4, 3))
    return [TileShape(min(rows, _most_rows(target, n, unfused)), n) for rows, n in shapes]


def tile_of_width(target: Target, vectors: int, unfused: int = 0) -> TileShape:
    """Returns the register tile for panels whose width a matrix engine has settled."""
    return TileShape(max(min(_most_rows(target, vectors, unfused), 8), 1), vectors)


def tuned_tile_shape(
    target: Target, knobs: Knobs, default: TileShape, widest: int, unfused: int = 0
) -> TileShape:
    """Returns `default`, or the shape that the knobs ask for if it fits the registers."""
    widths = [n for n in range(1, min(widest, 4) + 1) if _most_rows(target, n, unfused) > 1]
    vectors = knobs.choose("tile_vectors", default.vectors, widths)
    highest = min(_most_rows(target, vectors, unfused), 12)
    rows = default.rows if vectors == default.vectors else min(highest, 8)
    return TileShape(knobs.choose("tile_rows", rows, range(3, highest + 1)), vectors)
