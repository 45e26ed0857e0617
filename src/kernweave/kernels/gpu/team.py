"""Divides a block's threads into teams, each of which combines its members' values."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.contract.symbolic import Dim
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.loopir.function import BIT, U8, Value
from kernweave.loopir.grid import WARP


class Teams:
    """A block's threads as teams of `size`. This thread is `member` of the team `number`.

    If `are_neighbours`, neighbouring threads are in one team; otherwise they are in neighbouring
    teams.
    """

    def __init__(self, e: GridEmitter, size: int, are_neighbours: bool) -> None:
        self._e, self.size, self.count = e, size, e.threads // size
        self._gap = 1 if are_neighbours else self.count  # in threads, between two members
        self.member: Dim = e.thread % size if are_neighbours else e.thread // self.count
        self.number: Dim = e.thread // size if are_neighbours else e.thread % self.count
        # How many consecutive members always lie in one full warp, where they can swap registers.
        self._in_warp = 1
        if e.threads % WARP == 0 and WARP % self._gap == 0:
            self._in_warp = min(size & -size, WARP // self._gap)

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the members' values, and gives every member the same result.

        All the block's threads have to take part. Members in one warp combine by butterflies, and
        the warps then combine through shared memory.
        """
        e, f, indices = self._e, self._e.f, self._e.indices
        for power in range(self._in_warp.bit_length() - 1):
            value = combine(value, f.butterfly(value, self._gap << power))
        warps, type = self.size // self._in_warp, value.type
        if warps == 1:
            return value
        stored_type = U8.of(type.lanes) if type.of(1) == BIT else type
        size, top = stored_type.bits // 8 * stored_type.lanes, e.shared_top
        partials = e.shared(warps * self.count * size)
        e.shared_top = top  # the last barrier below frees this memory again

        def place(warp: Dim) -> Value:
            offset = (warp * self.count + self.number) * size
            return f.aligned(partials.at(indices.value(offset), U8), size)

        with indices.only_where(indices.holds(-(self.member % self._in_warp))):
            f.store(place(self.member // self._in_warp), value.to(stored_type))
        f.barrier()
        result = f.variable(f.load(place(0), stored_type).to(type))
        with indices.repeat(warps - 1) as warp:
            result.set(combine(result.get(), f.load(place(warp + 1), stored_type).to(type)))
        f.barrier()
        return result.get()
