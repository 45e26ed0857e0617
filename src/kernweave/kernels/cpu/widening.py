"""Reading packed weights into registers, in the form that the product loop multiplies."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.ir.dtypes import NARROW_FLOATS, NIBBLES
from kernweave.ir.graph import FLOAT16, DType
from kernweave.kernels import elementwise
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, I32, I64, U8, U16, Operand, Type, Value, Variable
from kernweave.machine.target import Target

Header = list[dict[str, Value]]  # each vector's "zero" and "scale"


class PanelReader:
    """Walks down one panel from a step that begins a group."""

    def __init__(self, packing: Packing, target: Target, start: Value, vectors: int) -> None:
        self.packing, self._target, self._vectors = packing, target, range(vectors)
        self._f = start.function
        self.position: Variable = self._f.variable(start)

    def _numbers(self, address: Value, dtype: DType, count: int) -> Value:
        raw = self._f.load(address, elementwise.memory_type(dtype).of(count))
        return elementwise.from_memory(raw, dtype, self._target)

    def _nibbles(self, address: Value, header: dict[str, Value]) -> Value:
        f, lanes, dot = self._f, self.packing.lanes, self.packing.dot
        words, vector = max(lanes * dot // 8, 1), I32.of(lanes)
        raw = f.load(address, I32.of(words) if lanes * dot >= 8 else U16).to(I32)
        picks = [lane % words for lane in range(lanes)]
        spread = f.value(raw, vector) if words == 1 else f.shuffle(raw, raw, picks)
        if dot == 1:
            return (
                spread << Value(f, vector, tuple(28 - 4 * (n // words) for n in range(lanes))) >> 28
            )
        # All the fields of a lane are scaled at once. Biased, none can borrow from its neighbour.
        bits, scale = 32 // dot, header["scale"]
        ones = sum(1 << bits * field for field in range(dot))
        fields = spread >> Value(f, vector, tuple(4 * (n // words) for n in range(lanes)))
        middle = ones << bits - 1
        return (((fields & 15 * ones) ^ 8 * ones) * scale + (middle - 8 * ones * scale)) ^ middle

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

    def each_group(self, steps: Operand, body: Callable[[Value, Value, Header], None]) -> None:
        """Run `body(first step, end, header)`, which has to `advance` over those steps."""
        f, group = self._f, self.packing.group
        if not group:
            body(f.value(0, I64), f.value(steps, I64), [{} for _ in self._vectors])
            return
        with f.loop(0, steps, group) as first:
            body(first, f.min(first + group, steps), self._read_header())

    def _vector(self, address: Value, header: dict[str, Value]) -> Value:
        packing = self.packing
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

    def read(self, step: int, header: Header) -> list[Value]:
        """The vectors of the step that lies so many ahead."""
        packing, start = self.packing, self.position.get()
        size = packing.step_bytes * packing.lanes // packing.width
        places = (start.at(step * packing.step_bytes + n * size, U8) for n in self._vectors)
        return [self._vector(*vector) for vector in zip(places, header, strict=True)]

    def advance(self, steps: int) -> None:
        self.position.set(self.position.get().at(steps * self.packing.step_bytes, U8))


def is_costly(packing: Packing, target: Target) -> bool:
    """Whether widening a vector takes more than an instruction or two."""
    if packing.group or packing.codes in NIBBLES:
        return True
    if packing.codes == FLOAT16:
        return not target.converts_float16
    return packing.codes in NARROW_FLOATS and packing.codes.itemsize == 1


def widen_block(packing: Packing, target: Target, source: Value, into: Value, steps: Value) -> None:
    """Write out some steps of a panel as registers hold them, for many tiles to read."""
    f = source.function
    reader = PanelReader(packing, target, source, packing.width // packing.lanes)

    def body(first: Value, end: Value, header: Header) -> None:
        with f.loop(first, end) as step:
            for number, vector in enumerate(reader.read(0, header)):
                f.store(into.at(step * packing.width + number * packing.lanes), vector)
            reader.advance(1)

    reader.each_group(steps, body)
