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
MOST_PARAMETERS = 512  # of 8 bytes each; a driver for CUDA 12.0 passes at most 4 KiB
Triple: TypeAlias = tuple[int, int, int]


class GridFunction(Function):
    """A GPU kernel, which every thread runs. `block` is the shape of a block of threads."""

    def __init__(self, block: Triple) -> None:
        super().__init__("kernel", [])
        self.block = block
        self.has_aliases = False  # whether it writes one of its parameters through another

    @property
    def table_start(self) -> int | None:
        """The first parameter that lies in a table in memory, or None if all can be passed.

        If there are too many parameters, the kernel is passed the table's address in place of the
        last ones.
        """
        return MOST_PARAMETERS - 1 if len(self.parameters) > MOST_PARAMETERS else None

    def special(self, name: str) -> Value:
        """Reads a special register, such as `tid.x`."""
        return self.emit("special", I32, detail=name)

    def linear(self, register: str, sizes: Triple) -> Value:
        """Numbers a thread (`tid`) or a block (`ctaid`) by its three coordinates."""
        x, y, z = (self.special(f"{register}.{axis}") for axis in "xyz")
        return x + y * (sizes[0] * (sizes[1] > 1)) + z * (sizes[0] * sizes[1] * (sizes[2] > 1))

    def shared_memory(self) -> Value:
        """Returns the address at which the block's shared memory starts."""
        return self.emit("shared_memory", POINTER)

    def aligned(self, address: Value, size: int) -> Value:
        """Returns the same address, with the promise that it is a multiple of `size` bytes."""
        return self.emit("aligned", POINTER, address, detail=min(size, WIDEST_ACCESS))

    def vector(self, lanes: Sequence[Value]) -> Value:
        """Joins scalars into a vector."""
        if len(lanes) == 1:
            return lanes[0]
        return self.emit("vector", lanes[0].type.of(len(lanes)), *lanes)

    def scalars(self, vector: Value) -> list[Value]:
        """Splits a vector into its lanes."""
        count = vector.type.lanes
        return [self.shuffle(vector, vector, [n]) if count > 1 else vector for n in range(count)]

    def barrier(self) -> None:
        """Waits for all the block's threads, so every one of them has to reach it."""
        self.effect("barrier")

    def butterfly(self, value: Value, distance: int) -> Value:
        """Returns `value` from the thread whose number is this thread's XOR `distance`.

        The whole warp has to take part. The hardware swaps 32 bits at a time.
        """

        def swapped_word(x: Value) -> Value:
            return self.emit("butterfly", U32, x, detail=distance)

        def swapped_scalar(x: Value) -> Value:
            word = Type("u", x.type.bits)
            raw = x.bits_as(word) if x.type.kind == "f" else x
            result = swapped_word(raw.to(U32)).to(word)
            if word.bits == 64:
                result = result | (swapped_word((raw >> 32).to(U32)).to(word) << 32)
            return result.bits_as(x.type)

        return self.vector([swapped_scalar(x) for x in self.scalars(value)])

    def add_atomically(self, address: Value, value: Value) -> None:
        self.effect("add_atomically", address, value)

    def start_copy(self, shared: Value, source: Value, size: int, wanted: Value | None) -> None:
        """Starts to copy 4, 8 or 16 aligned bytes to shared memory in the background.

        If `wanted` is false, it reads nothing and writes zeros.
        """
        whole = self.value(size, I32)
        read = whole if wanted is None else self.select(wanted, whole, 0)
        self.effect("start_copy", shared, source, read, detail=size)

    def group_copies(self) -> None:
        """Makes one group of the copies that this thread has started since its last group."""
        self.effect("group_copies")

    def await_copies(self, pending: int) -> None:
        """Waits until at most `pending` of this thread's latest groups are still under way."""
        self.effect("await_copies", detail=pending)

    def load_matrices(self, row: Value, transposed: bool) -> list[Value]:
        """Loads four 8x8 matrices of 16-bit numbers. Each of a warp's threads names one row."""
        return self.scalars(self.emit("load_matrices", U32.of(4), row, detail=transposed))

    def two_halves(self, low: Value, high: Value, dtype: DType) -> Value:
        """Rounds two float32 values to float16 or bfloat16, and packs them into one word."""
        return self.emit("two_halves", U32, low, high, detail=dtype.name)

    def mma(self, dtype: DType, *fragments: Value) -> list[Value]:
        """Adds a warp's product of a 16x16 and a 16x8 matrix to its sums, on the tensor cores.

        Each thread gives four words of the left matrix, two words of the right one and four sums.
        """
        return self.scalars(self.emit("mma", F32.of(4), *fragments, detail=dtype.name))

    @contextmanager
    def stride(self, first: Operand, stop: Value, step: Operand) -> Iterator[Value]:
        """Opens a loop with a 32-bit counter, whose step may be known only at run time.

        It compares without sign, so that its last step cannot overflow.
        """
        counter = self.variable(first, I32)
        with self.forever():
            self.leave_if(counter.get().to(U32) >= stop.to(U32))
            yield counter.get()
            counter.set(counter.get() + step)
