"""The threads of a block as teams, each of which combines its members' values."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.loopir.function import BIT, U8, Value
from kernweave.loopir.grid import WARP


class Teams:
    def __init__(self, e: GridEmitter, size: int, are_neighbours: bool) -> None:
        """A team's members are neighbouring threads, or else the teams are."""
        self._e, self.size, self.count = e, size, e.threads // size
        self._gap = 1 if are_neighbours else self.count
        self.member: Dim = e.thread % size if are_neighbours else e.thread // self.count
        self.number: Dim = e.thread // size if are_neighbours else e.thread % self.count
        # The most neighbouring members that always share a whole warp.
        self._in_warp = 1
        if e.threads % WARP == 0 and WARP % self._gap == 0:
            self._in_warp = min(size & -size, WARP // self._gap)

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """The same result for every member. All threads of the block have to take part."""
        e, f, indices = self._e, self._e.f, self._e.indices
        for power in range(self._in_warp.bit_length() - 1):
            value = combine(value, f.butterfly(value, self._gap << power))
        warps, type = self.size // self._in_warp, value.type
        if warps == 1:
            return value
        held = U8.of(type.lanes) if type.of(1) == BIT else type
        size, top = held.bits // 8 * held.lanes, e.shared_top
        board, e.shared_top = e.shared(warps * self.count * size), top

        def place(warp: Dim) -> Value:
            return f.aligned(
                board.at(indices.value((warp * self.count + self.number) * size), U8), size
            )

        with indices.only_where(indices.holds(-(self.member % self._in_warp))):
            f.store(place(self.member // self._in_warp), value.to(held))
        f.barrier()
        result = f.variable(f.load(place(0), held).to(type))
        with indices.repeat(warps - 1) as warp:
            result.set(combine(result.get(), f.load(place(warp + 1), held).to(type)))
        f.barrier()
        return result.get()
