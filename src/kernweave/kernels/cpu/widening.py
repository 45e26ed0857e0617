"""Reads packed weights into registers, and widens them to what the register tile multiplies.

A float32 product gets float32 lanes, with any zero points and scales applied. Any other product
gets lanes that each hold two or four narrow numbers. `kernweave.kernels.packing` has the layout.
"""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.ir.dtypes import BFLOAT16, INT16, NARROW_FLOATS, NIBBLES
from kernweave.ir.graph import FLOAT16, FLOAT32, DType
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.schedule import reads_from_memory
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, I32, I64, U8, U16, Operand, Type, Value, Variable
from kernweave.machine.target import Target

Header = list[dict[str, Value]]  # each vector's "zero" and "scale"


class PanelReader:
    """Walks down one panel. It has to start at a step that begins a group."""

    def __init__(self, packing: Packing, target: Target, start: Value, vectors: int) -> None:
        self.packing, self._target, self._vectors = packing, target, range(vectors)
        self._f = start.function
        self.position: Variable = self._f.variable(start)

    def _numbers(self, address: Value, dtype: DType, count: int) -> Value:
        raw = self._f.load(address, elementwise.memory_type(dtype).of(count))
        return elementwise.from_memory(raw, dtype, self._target)

    def _nibbles(self, address: Value, header: dict[str, Value]) -> Value:
        """Reads a vector of signed 4-bit codes. For an integer product, it also scales them."""
        f, lanes, dot = self._f, self.packing.lanes, self.packing.dot
        words, vector = max(lanes * dot // 8, 1), I32.of(lanes)
        raw = f.load(address, I32.of(words) if lanes * dot >= 8 else U16).to(I32)
        picks = [lane % words for lane in range(lanes)]
        spread = f.value(raw, vector) if words == 1 else f.shuffle(raw, raw, picks)
        shifts = [4 * (lane // words) for lane in range(lanes)]  # to each lane's first code
        if dot == 1:  # shifting a code to the top and back extends its sign
            return spread << Value(f, vector, tuple(28 - shift for shift in shifts)) >> 28
        # One multiplication scales all the fields of a lane. The fields are biased meanwhile, so
        # that none is negative and borrows from its neighbour.
        bits, scale = 32 // dot, header["scale"]
        ones = sum(1 << bits * field for field in range(dot))
        sign_bits = ones << bits - 1
        fields = spread >> Value(f, vector, tuple(shifts))
        biased = (fields & 15 * ones) ^ 8 * ones
        return (biased * scale + (sign_bits - 8 * ones * scale)) ^ sign_bits

    def _read_header(self) -> Header:
        packing, start = self.packing, self.position.get()
        header: Header = [{} for _ in self._vectors]
        for name, dtype in packing.header:
            for vector, parts in enumerate(header):
                address = start.at(vector * packing.lanes * dtype.itemsize, U8)
                values = self._numbers(address, dtype, packing.lanes)
                parts[name] = values.to(F32 if packing.dot == 1 else I32)
            start = start.at(packing.width * dtype.itemsize, U8)
        self.position.set(start)
        return header

    def groups(self, steps: Operand) -> Iterator[tuple[Value, Value, Header]]:
        """Loops over the groups of steps that share a header. Without headers, there is one group.

        Yields the first step, the end and the header. The caller has to `advance` over those steps.
        """
        f, group = self._f, self.packing.group
        if not group:
            yield f.value(0, I64), f.value(steps, I64), [{} for _ in self._vectors]
            return
        with f.loop(0, steps, group) as first:
            yield first, f.min(first + group, steps), self._read_header()

    def _vector(self, address: Value, header: dict[str, Value]) -> Value:
        packing = self.packing
        if packing.dot == 1 and packing.held != FLOAT32:
            return self._numbers(address, packing.held, packing.lanes)
        if packing.held == BFLOAT16:
            return self._f.load(address, I32.of(packing.lanes))
        if packing.codes in NIBBLES:
            values = self._nibbles(address, header)
        else:
            values = self._numbers(address, packing.codes, packing.lanes * packing.dot)
            if packing.dot > 1:
                values = values.to(Type("i", 32 // packing.dot)).regrouped(I32)
        if packing.dot > 1:
            return values
        values = values.to(F32) - header["zero"] if "zero" in header else values.to(F32)
        return values * header["scale"] if "scale" in header else values

    def _offset(self, step: int, vector: int) -> int:
        packing = self.packing
        return (step * packing.width + vector * packing.lanes) * packing.step_bytes // packing.width

    def read(self, step: int, header: Header, count: int | None = None) -> list[Value]:
        """Returns the widened vectors, or the first `count`, of the step `step` further on."""
        start, vectors = self.position.get(), self._vectors[:count]
        return [self._vector(start.at(self._offset(step, n), U8), header[n]) for n in vectors]

    def operand(self, step: int, header: Header, vector: int) -> Value:
        """Returns one vector of integers for a single use: its address, if it needs no widening."""
        address = self.position.get().at(self._offset(step, vector), U8)
        is_plain = self.packing.codes == self.packing.held
        return address if is_plain else self._vector(address, header[vector])

    def advance(self, steps: int) -> None:
        self.position.set(self.position.get().at(steps * self.packing.step_bytes, U8))


def is_costly(packing: Packing, target: Target) -> bool:
    """Tells whether widening a vector takes more than an instruction or two."""
    if packing.group or packing.codes in NIBBLES:
        return True
    if packing.held == INT16 and reads_from_memory(target):  # A wide tile has no registers for it.
        return not target.micro_kernel(INT16).is_fused
    if packing.codes == FLOAT16:
        return not target.converts_float16
    return packing.codes in NARROW_FLOATS and packing.codes.itemsize == 1


def widen_block(packing: Packing, target: Target, source: Value, into: Value, steps: Value) -> None:
    """Widens some steps of a panel into scratch, where many tiles can then read them."""
    f = source.function
    reader = PanelReader(packing, target, source, packing.width // packing.lanes)
    for first, end, header in reader.groups(steps):
        with f.loop(first, end) as step:
            for number, vector in enumerate(reader.read(0, header)):
                f.store(into.at(step * packing.width + number * packing.lanes), vector)
            reader.advance(1)
