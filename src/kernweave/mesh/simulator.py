"""Runs a plan in order to check it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.dtypes import limits_of
from kernweave.ir.interpreter import static_value
from kernweave.mesh.grid import Box, points_in
from kernweave.mesh.holding import scale_of
from kernweave.mesh.placing import ALIGNMENT
from kernweave.mesh.plan import NOTHING, Buffer, MeshPlan, Phase, Tensor
from kernweave.mesh.traffic import elements_of

_UNWRITTEN = 0xFF  # NaN in most types, so that reading what was never sent shows


class Simulator:
    """Holds an array of bytes for each core. A core's kernels can see no other memory."""

    def __init__(self, plan: MeshPlan) -> None:
        """Loads the constants, which then stay in place between runs."""
        self._plan, self._scale_of = plan, cache(scale_of)
        size = -(-plan.max_core_bytes // ALIGNMENT) * ALIGNMENT
        self._memory = np.full((plan.mesh.cores, size), _UNWRITTEN, np.uint8)
        self.received: list[np.ndarray] = []  # each core's bytes, in each phase of the last call
        self.sent: list[np.ndarray] = []  # what goes to several cores is sent once
        fetched = (buffer for phase in plan.phases for buffer in phase.fetched)
        for buffer in (x for x in (*fetched, *plan.homes.values()) if x.is_resident):
            assert buffer.access.tensor.node is not None
            self._load(buffer, static_value(buffer.access.tensor.node))

    def _block(self, buffer: Buffer, core: int, box: Box) -> np.ndarray:
        shape = [side.stop - side.start for side in box]
        return np.ndarray(
            shape, buffer.access.tensor.dtype, self._memory[core], buffer.offsets[core]
        )

    def _encoded(self, tensor: Tensor, values: np.ndarray) -> np.ndarray:
        if (scale := self._scale_of(tensor)) is not None:
            values = np.clip(values / scale, *limits_of(tensor.dtype))
        return values.astype(tensor.dtype)

    def _decoded(self, tensor: Tensor, held: np.ndarray) -> np.ndarray:
        values = held.astype(tensor.node.dtype if tensor.node else held.dtype)
        return values * scale if (scale := self._scale_of(tensor)) else values

    def rounded(self, tensor: Tensor, values: np.ndarray) -> np.ndarray:
        """Returns the values as a core would read them back after storing them."""
        return self._decoded(tensor, self._encoded(tensor, values))

    def blocks(self, buffer: Buffer) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each core, the numbers of the elements in its block, and their present values."""
        elements, tensor = elements_of(buffer), buffer.access.tensor
        for core, box in buffer.grid.boxes(buffer.access.extents):
            yield core, elements[box], self._decoded(tensor, self._block(buffer, core, box))

    def value(self, tensor: Tensor) -> np.ndarray:
        """Returns the tensor's present elements, as a flat array."""
        return self._decoded(tensor, self._held(tensor)[0][:-1])

    def _load(self, buffer: Buffer, values: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            spread = self._encoded(buffer.access.tensor, values).ravel()[elements_of(buffer)]
        for core, box in buffer.grid.boxes(buffer.access.extents):
            self._block(buffer, core, box)[...] = spread[box]

    def _held(self, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Returns each element's stored value, and the core that has it.

        Both arrays have one more entry at the end, which stands for padding.
        """
        home = self._plan.homes[tensor]
        values = np.zeros(tensor.size + 1, tensor.dtype)
        owners = np.full(tensor.size + 1, NOTHING, np.int32)
        elements = elements_of(home)
        for core, box in reversed(list(home.grid.boxes(home.access.extents))):
            values[elements[box]], owners[elements[box]] = self._block(home, core, box), core
        return values, owners

    def _exchange(self, phase: Phase) -> None:
        """Fills the phase's buffers, and counts the bytes that move between cores.

        If the plan claims that no exchange is needed, a core gets only the elements that it has
        itself, and the others are spoilt.
        """
        for buffer in (x for x in phase.fetched if not x.is_resident):
            elements, (held, holders) = elements_of(buffer), self._held(buffer.access.tensor)
            values, owners, is_sent = held[elements], holders[elements], np.zeros(len(held), bool)
            for core, box in buffer.grid.boxes(buffer.access.extents):
                block = self._block(buffer, core, box)
                foreign = (owners[box] != core) & (owners[box] != NOTHING)
                block[...] = values[box]
                self.received[-1][core] += foreign.sum() * block.itemsize
                is_sent[elements[box][foreign]] = True
                if not phase.exchange_cycles:
                    block.view(f"u{block.itemsize}")[foreign] = np.iinfo(f"u{block.itemsize}").max
            self.sent[-1] += (
                np.bincount(holders[is_sent], minlength=self._plan.mesh.cores) * held.itemsize
            )

    def _compute(self, phase: Phase) -> None:
        operands = [*phase.fetched, *phase.kept]
        boxes = {x: dict(x.grid.boxes(x.access.extents)) for x in (*operands, *phase.results)}
        for core, box in phase.grid.boxes(phase.extents):
            blocks = {
                x.access: self._decoded(x.access.tensor, self._block(x, core, boxes[x][core]))
                for x in operands
            }
            for buffer, values in zip(
                phase.results, phase.program(points_in(box), blocks), strict=True
            ):
                block = self._block(buffer, core, boxes[buffer][core])
                block[...] = self._encoded(buffer.access.tensor, values)

    def run(
        self, feeds: Mapping[str, Any], after_phase: Callable[[int], None] = lambda number: None
    ) -> dict[str, np.ndarray]:
        """Runs the plan and returns its outputs.

        As in a compiled model, the inputs that the graph updates are overwritten.
        """
        graph, homes = self._plan.graph, self._plan.homes
        arrays = graph.signature.arrays(feeds)
        graph.signature.bind(arrays)
        tensors = {tensor.node: tensor for tensor in homes}
        for node, array in zip(graph.inputs.values(), arrays, strict=True):
            if node in tensors:
                self._load(homes[tensors[node]], array)
        self.received, self.sent = [], []
        with np.errstate(all="ignore"):
            for number, phase in enumerate(self._plan.phases):
                for counts in (self.received, self.sent):
                    counts.append(np.zeros(self._plan.mesh.cores, np.int64))
                self._exchange(phase)
                self._compute(phase)
                after_phase(number)
        found = {
            x: self.value(tensors[x]).reshape(tuple(map(estimate, x.shape))) for x in graph.results
        }
        for name, node in graph.updates.items():
            feeds[name][...] = found[node]
        return {
            name: found[x] if x in found else static_value(x) for name, x in graph.outputs.items()
        }
