"""The sizes and the working tensors that the kernels of one recurrent layer share."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, clamp, estimate, maximum, minimum
from kernweave.ir.cells import Cell
from kernweave.ir.dtypes import INT8
from kernweave.ir.graph import FLOAT32, INT64, DType, Node
from kernweave.ir.ops.recurrence import FACTORS
from kernweave.kernels.cpu.rounds import COUNTER_WORDS
from kernweave.kernels.cpu.schedule import CACHE_LINE, TileShape, tile_shapes
from kernweave.kernels.emitter import Emitter
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import Operand, Value
from kernweave.loopir.indices import THREADS
from kernweave.machine.micro_kernels import FMA
from kernweave.machine.target import Target

# The state has four planes. The hidden state alternates between planes 0 and 1. `MEMORY` holds an
# LSTM's cell or a GRU's update gate, and `BETWEEN_PHASES` the operand of a GRU's second product.
MEMORY, BETWEEN_PHASES, _PLANES = 2, 3, 4
_MOST_ROWS = 48  # in one chain
_PART_WORK = 1 << 17  # multiply-adds that make a part of a step worth the wait for it
_LOAD_WORK = 3  # multiply-adds that take as long as loading a weight


def _working_tensor(name: str, size: Dim, dtype: DType = FLOAT32) -> Node:
    return Node(name, (), {}, dtype, (size,), (), False)


class Layout:
    """Cuts the hidden units into panels, and the work into chains and parts."""

    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.lanes = node, target.lanes
        # `given` is the input's share of each gate, which one matmul has computed for all steps.
        self.given, self.weights, self.initial, self.lengths, *self.vectors = node.inputs
        self.kernel, self.factors = FMA, []
        if self.weights.dtype == INT8:
            self.factors, self.vectors = self.vectors[:FACTORS], self.vectors[FACTORS:]
            exact = (x for x in target.micro_kernels if x.is_integer and not x.needs_headroom)
            self.kernel = max(exact, key=lambda kernel: kernel.dot)
        self.cells: tuple[Cell, ...] = node.attrs["cells"]
        self.steps, self.batch = self.given.shape[:2]
        self.directions, self.gates, self.hidden = map(estimate, self.given.shape[2:])
        self.hidden_vectors = -(-self.hidden // self.lanes)
        self.most_rows = min(self.batch, _MOST_ROWS) if isinstance(self.batch, int) else _MOST_ROWS

        self.tile = min(tile_shapes(target), key=self._tile_cost)
        self.width = self.tile.vectors * self.lanes
        self.panels = -(-self.hidden // self.width)  # of one gate's weights
        self.all_panels = self.directions * self.gates * self.panels
        self.packing = Packing(self.width, 1, self.lanes, self.kernel.right, self.weights.dtype)
        self.depth = estimate(self.weights.shape[2]) // self.kernel.dot  # in a tile's steps
        self.panel_floats = self.depth * self.packing.step_bytes // 4
        self.pitch = self.panels * self.width + CACHE_LINE // 4  # floats between rows of the state

        self.row_blocks, self.parts = self._share_among_threads(target)
        self.chains = self.directions * self.row_blocks
        self.outgrows_cache = 4 * self.gates * self.panels * self.panel_floats > target.l2_bytes

        rows = self.directions * self.batch
        self.state = _working_tensor("state", _PLANES * rows * self.pitch)
        self.chain_words = (self.panels + 1) * COUNTER_WORDS
        self.counters = _working_tensor("counters", rows * self.chain_words, INT64)
        self.packed = _working_tensor("panels", self.all_panels * self.panel_floats)

    def _tile_cost(self, tile: TileShape) -> float:
        # A narrow tile waits for its own sums, which costs about as much as some padding.
        width = tile.vectors * self.lanes
        return -(-self.hidden // width) * width * (1 + 1 / tile.vectors)

    def _share_among_threads(self, target: Target) -> tuple[Dim, Dim]:
        """Returns the number of blocks of rows, and the parts into which each step is split."""
        weights = self.gates * self.hidden**2 // self.kernel.dot
        # Weights that outgrow a cache are better split than read whole by several threads.
        caches_needed = min(-(-8 * weights // target.l2_bytes), self.panels)
        wanted = THREADS.expr // (self.directions * caches_needed)
        fewest = ceil_div(self.batch, _MOST_ROWS)
        # More chains than threads have to be shared out evenly, since each runs to its end.
        sharing = ceil_div(THREADS.expr, self.directions)
        fewest += -fewest % sharing * minimum(fewest // sharing, 1)
        blocks = maximum(minimum(wanted, self.batch // self.tile.rows), fewest)
        step_work = weights * (self.batch // maximum(blocks, 1) + _LOAD_WORK)
        threads_per_chain = THREADS.expr // maximum(self.directions * blocks, 1)
        return blocks, clamp(minimum(threads_per_chain, step_work // _PART_WORK), 1, self.panels)

    def state_row(self, e: Emitter, plane: Operand, direction: Dim, row: Value) -> Value:
        """Returns the address of one row of the state."""
        in_plane = e.indices.value(direction * self.batch)
        number = in_plane + e.indices.value(self.directions * self.batch) * plane + row
        return e.argument(self.state).at(number * self.pitch)

    def panel(self, e: Emitter, number: Value) -> Value:
        """Returns the address of a panel. They are numbered by direction, gate and column."""
        if self.weights.static:
            start = e.argument(self.weights, self.packing)
        else:
            start = e.argument(self.packed)
        return start.at(number * self.panel_floats)
