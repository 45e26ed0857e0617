"""Reading packed weights into registers, in the form that the product loop multiplies."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.ir.graph import FLOAT16, DType
from kernweave.ir.narrow import NARROW_FLOATS, NIBBLES
from kernweave.kernels import elementwise
from kernweave.kernels.loop import F32, I32, I64, U8, Operand, Type, Value, Variable
from kernweave.kernels.packing import Packing
from kernweave.target import Target

Header = list[dict[str, Value]]  # each vector's "zero" and "scale"


class PanelReader:
    """Walks down one panel from a step that begins a group."""

    def __init__(self, packing: Packing, target: Target, start: Value, vectors: int) -> None:
        self.packing, self._target, self._vectors = packing, target, range(vectors)
        self._f = start.function
        self.position: Variable = self._f.variable(start)
        self._element = F32 if packing.dot == 1 else Type("i", 32 // packing.dot)

    def _numbers(self, address: Value, dtype: DType, count: int) -> Value:
        raw = self._f.load(address, elementwise.memory_type(dtype).of(count))
        return elementwise.from_memory(raw, dtype, self._target).to(self._element)

    def _nibbles(self, address: Value, count: int) -> Value:
        f, bits = self._f, self.packing.nibble_word_bits
        words, type = count * 4 // bits, Type("i", bits)
        raw = f.load(address, type.of(words))
        picks = [number % words for number in range(count)]
        spread = f.value(raw, type.of(count)) if words == 1 else f.shuffle(raw, raw, picks)
        shifts = tuple(bits - 4 - 4 * (number // words) for number in range(count))
        return ((spread << Value(f, type.of(count), shifts)) >> bits - 4).to(self._element)

    def _read_header(self) -> Header:
        packing, start = self.packing, self.position.get()
        header: Header = [{} for _ in self._vectors]
        picks = [number // packing.dot for number in range(packing.lanes * packing.dot)]
        for name, dtype in packing.header:
            for vector, parts in enumerate(header):
                address = start.at(vector * packing.lanes * dtype.itemsize, U8)
                values = self._numbers(address, dtype, packing.lanes)
                parts[name] = self._f.shuffle(values, values, picks)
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

    def read(self, step: int, header: Header) -> list[Value]:
        """The vectors of the step that lies so many ahead."""
        packing, vectors = self.packing, []
        count, size = (
            packing.lanes * packing.dot,
            packing.step_bytes * packing.lanes // packing.width,
        )
        for vector, parts in enumerate(header):
            address = self.position.get().at(step * packing.step_bytes + vector * size, U8)
            if packing.codes in NIBBLES:
                values = self._nibbles(address, count)
            else:
                values = self._numbers(address, packing.codes, count)
            values = values - parts["zero"] if "zero" in parts else values
            values = values * parts["scale"] if "scale" in parts else values
            vectors.append(values if packing.dot == 1 else values.regrouped(I32))
        return vectors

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
