"""The loop IR's instructions for a function that runs on a grid of blocks of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from kernweave.ir.graph import DType
from kernweave.loopir.function import F32, I32, POINTER, U32, Function, Operand, Type, Value

WARP = 32
WIDEST_ACCESS = 16  # bytes; every tensor starts at a multiple of it
MOST_SHARED_BYTES = 96 << 10  # that a block can have on every supported GPU
MOST_PARAMETERS = 512  # of 8 bytes each; a driver for CUDA 12.0 passes 4 KiB
Triple: TypeAlias = tuple[int, int, int]


class GridFunction(Function):
    def __init__(self, block: Triple) -> None:
        super().__init__("kernel", [])
        self.block = block
        self.has_aliases = False  # whether it writes one of its parameters through another

    @property
    def table_start(self) -> int | None:
        """Where there are too many parameters, those from this one on lie in a table in memory.

        The kernel is passed the table's address in their place.
        """
        return MOST_PARAMETERS - 1 if len(self.parameters) > MOST_PARAMETERS else None

    def special(self, name: str) -> Value:
        """A register such as `tid.x`."""
        return self.emit("special", I32, detail=name)

    def linear(self, place: str, sizes: Triple) -> Value:
        """The number of a thread or block, from its three coordinates."""
        x, y, z = (self.special(f"{place}.{axis}") for axis in "xyz")
        return x + y * (sizes[0] * (sizes[1] > 1)) + z * (sizes[0] * sizes[1] * (sizes[2] > 1))

    def shared_memory(self) -> Value:
        return self.emit("shared_memory", POINTER)

    def aligned(self, address: Value, size: int) -> Value:
        """The same address, promised to be a multiple of so many bytes."""
        return self.emit("aligned", POINTER, address, detail=min(size, WIDEST_ACCESS))

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        return self.emit("vector", lanes[0].type.of(len(lanes)), *lanes)

    def scalars(self, vector: Value) -> list[Value]:
        count = vector.type.lanes
        return [self.shuffle(vector, vector, [n]) if count > 1 else vector for n in range(count)]

    def barrier(self) -> None:
        """Every thread of the block has to reach it."""
        self.effect("barrier")

    def butterfly(self, value: Value, distance: int) -> Value:
        """The value of the thread whose number differs by that bit. The whole warp takes part."""

        def swapped(x: Value) -> Value:
            return self.emit("butterfly", U32, x, detail=distance)

        def one(x: Value) -> Value:
            word = Type("u", x.type.bits)
            raw = x.bits_as(word) if x.type.kind == "f" else x
            found = swapped(raw.to(U32)).to(word)
            if word.bits == 64:
                found = found | (swapped((raw >> 32).to(U32)).to(word) << 32)
            return found.bits_as(x.type)

        return self.vector([one(x) for x in self.scalars(value)])

    def add_atomically(self, address: Value, value: Value) -> None:
        self.effect("add_atomically", address, value)

    def start_copy(self, shared: Value, source: Value, size: int, wanted: Value | None) -> None:
        """Copy 4, 8 or 16 aligned bytes in the background or, if they are not wanted, zeros."""
        whole = self.value(size, I32)
        read = whole if wanted is None else self.select(wanted, whole, 0)
        self.effect("start_copy", shared, source, read, detail=size)

    def group_copies(self) -> None:
        self.effect("group_copies")

    def await_copies(self, pending: int) -> None:
        """Until at most so many of this thread's latest groups are still under way."""
        self.effect("await_copies", detail=pending)

    def load_matrices(self, row: Value, transposed: bool) -> list[Value]:
        """Four 8x8 matrices of 16-bit numbers, of which each lane names one row."""
        return self.scalars(self.emit("load_matrices", U32.of(4), row, detail=transposed))

    def two_halves(self, low: Value, high: Value, dtype: DType) -> Value:
        return self.emit("two_halves", U32, low, high, detail=dtype.name)

    def mma(self, dtype: DType, *fragments: Value) -> list[Value]:
        """A warp's 16x16 by 16x8 product, given four words, two words and four sums."""
        return self.scalars(self.emit("mma", F32.of(4), *fragments, detail=dtype.name))

    @contextmanager
    def stride(self, first: Operand, stop: Value, step: Operand) -> Iterator[Value]:
        """A loop in 32 bits. It compares without sign, so that its last step cannot overflow."""
        place = self.variable(first, I32)
        with self.forever():
            self.leave_if(place.get().to(U32) >= stop.to(U32))
            yield place.get()
            place.set(place.get() + step)
