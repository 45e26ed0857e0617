"""Generated code that checks the inputs' sizes, as `Signature` does, and derives all others."""

from __future__ import annotations

from collections.abc import Iterable

from kernweave.contract.abi import Frame
from kernweave.contract.signature import LARGEST_SIZE, Port, Signature
from kernweave.contract.symbolic import Dim, product, symbols_of, terms_of
from kernweave.export.c.buffers import check_buffer, tensor_at
from kernweave.export.c.messages import Part, ShapeOf, fail, fail_if, pass_on
from kernweave.export.c.records import DTYPE_CODES, Status, Tensor
from kernweave.loopir.function import F64, I32, I64, POINTER, Function, Type, Value
from kernweave.loopir.indices import Indices
from kernweave.plan.program import Program
from kernweave.support.limits import LARGEST_STEP

_LARGEST_SUM = 2.0**62


class _WatchedIndices(Indices):
    """Indices that notice overflow, by also bounding each polynomial in floating point."""

    def __init__(self, f: Function, frame: Value, symbols: list[str]) -> None:
        super().__init__(f, frame, symbols)
        self._largest = f.variable(0.0, F64)

    def _in_words(self, index: Dim) -> Value:
        f, exact = self.f, super()._in_words

        def watched() -> Value:
            bound = f.value(0.0, F64)
            for atoms, factor in terms_of(index):
                term = f.value(float(abs(factor)), F64)
                for atom in atoms:
                    term = term * f.op("abs", exact(atom.expr).to(F64))
                bound = bound + term
            self._largest.set(f.max(self._largest.get(), bound))
            return exact(index)

        return exact(index) if isinstance(index, int) else f.cached(("watched", index), watched)

    def may_have_wrapped(self) -> Value:
        return self._largest.get() > _LARGEST_SUM


def frame_words(signature: Signature) -> int:
    """Returns the length of a call's frame: its fixed words, then a word for each symbol."""
    return Frame.THREADS + 1 + len(signature.symbols)


def _slot(signature: Signature, symbol: str) -> int:
    return Frame.THREADS + 1 + signature.symbols.index(symbol)


def _origins(signature: Signature) -> dict[str, str]:
    """Describes where each symbol gets its value."""
    origins = {x.name: f"a value of input {x.input!r}" for x in signature.value_symbols}
    for port in signature.inputs:
        for axis, size in enumerate(port.spec.shape):
            if isinstance(size, str):
                origins.setdefault(size, f"axis {axis} of input {port.name!r}")
    return origins


def described(signature: Signature, frame: Value, symbols: Iterable[str]) -> list[Part]:
    """Returns the parts of a message that give these symbols' values and origins."""
    origins, parts = _origins(signature), list[Part]()
    for name in symbols:
        start = ", " * bool(parts) + f"{name} = "
        parts += [start, frame.word(_slot(signature, name)), f" ({origins[name]})"]
    return parts


def _checked_shape(port: Port, tensor: Value, error: Value) -> list[Value]:
    """Checks an input's dtype, its rank and its fixed sizes. Returns the size of each axis."""
    label = f"input {port.name!r}"
    code, given = DTYPE_CODES[port.dtype.name], tensor.word(Tensor.DTYPE)
    wanted = f"{label} must be {port.dtype.name} (dtype {code}), but has dtype "
    fail_if(given.ne(code), error, Status.BAD_INPUT, wanted, given)
    sizes = [tensor.word(Tensor.SHAPE + axis) for axis in range(len(port.shape))]
    misfit = tensor.word(Tensor.RANK).ne(len(sizes))
    for declared, size in zip(port.shape, sizes, strict=True):
        misfit = misfit | (size.ne(declared) if isinstance(declared, int) else size < 0)
    wanted = f"{label} must have shape {list(port.shape)}, but has "
    fail_if(misfit, error, Status.BAD_INPUT, wanted, ShapeOf(tensor))
    return sizes


def _read_value_symbols(
    signature: Signature, port: Port, tensor: Value, error: Value
) -> dict[str, Value]:
    """Reads the symbols that stand for elements of this input, rather than for its sizes."""
    f, values = tensor.function, {}
    symbols = [x for x in signature.value_symbols if x.input == port.name]
    if symbols:
        needed = (max(x.position for x in symbols) + 1) * port.dtype.itemsize
        label = f.text(f"input {port.name!r}")
        pass_on(f.call(check_buffer(), tensor, needed, port.dtype.alignment, label, error))
    for symbol in symbols:
        data, element = tensor.word(Tensor.DATA).to(POINTER), Type("i", 8 * port.dtype.itemsize)
        value = f.load(data.at(symbol.position, element), element).to(I64)
        values[symbol.name] = f.max(f.min(value, LARGEST_SIZE), -LARGEST_SIZE)
    return values


def _bind(signature: Signature) -> Function:
    """Builds `bind(inputs, frame, error)`, which returns a status.

    It checks the inputs' dtypes and shapes, and puts each symbol's value in the frame.
    """
    f = Function("bind", [POINTER] * 3, I32)
    inputs, frame, error = f.parameters
    origins, bound = _origins(signature), dict[str, Value]()
    for number, port in enumerate(signature.inputs):
        tensor = tensor_at(inputs, number)
        sizes = _checked_shape(port, tensor, error)
        for axis, (name, size) in enumerate(zip(port.spec.shape, sizes, strict=True)):
            if isinstance(name, str) and bound.setdefault(name, size) is not size:
                fail_if(
                    size.ne(bound[name]),
                    error,
                    Status.BAD_SIZES,
                    *(f"axis {axis} of input {port.name!r} is ", size),
                    *(f" but {origins[name]} is ", bound[name]),
                    f"; both are {name!r} and must agree",
                )
        bound |= _read_value_symbols(signature, port, tensor, error)
    for name, value in bound.items():
        frame.set_word(_slot(signature, name), value)
    f.give(Status.OK)
    return f


def _check_requirements(signature: Signature, indices: _WatchedIndices, error: Value) -> None:
    """Checks the relations that the model needs between its symbols."""
    for rule in signature.requirements:
        gap = indices.value(rule.gap)
        is_broken = gap.ne(0) if rule.relation == "==" else gap < 0
        with indices.f.when(is_broken & ~indices.may_have_wrapped()):
            used = described(signature, indices.frame, sorted(map(str, symbols_of(rule.gap))))
            needed = f"{rule.reason}: needs {rule.left} {rule.relation} {rule.right}, but "
            fail(error, Status.BAD_SIZES, needed, *used)


def _is_too_large(program: Program, indices: _WatchedIndices, byte_sizes: list[Dim]) -> Value:
    """Tests whether a port or a step exceeds the limit, or its size has overflowed."""
    signature = program.signature
    ports = (*signature.inputs, *signature.outputs)
    amounts = [*byte_sizes, *(size for port in ports for size in port.shape)]
    amounts += [x for step in program.steps for x in (step.bytes_touched, step.kernel.flops)]
    values = [indices.value(amount) for amount in dict.fromkeys(amounts)]
    too_large = indices.may_have_wrapped()
    for value in values:
        too_large = too_large | (value > LARGEST_STEP)
    for port in signature.outputs:
        for size in port.shape:
            too_large = too_large | (indices.value(size) < 0)
    return too_large


def _derive(program: Program) -> Function:
    """Builds `derive(frame, outputs, port_bytes, error)`, which returns a status.

    It checks the symbols, and gives the outputs their shapes and each port its size in bytes.
    """
    f, signature = Function("derive", [POINTER] * 4, I32), program.signature
    frame, outputs, port_bytes, error = f.parameters
    indices = _WatchedIndices(f, frame, signature.symbols)
    _check_requirements(signature, indices, error)
    ports = (*signature.inputs, *signature.outputs)
    byte_sizes = [product(port.shape) * port.dtype.itemsize for port in ports]
    with f.when(_is_too_large(program, indices, byte_sizes)):
        lack_memory(signature, frame, error)
    for number, size in enumerate(byte_sizes):
        port_bytes.set_word(number, indices.value(size))
    for number, port in enumerate(signature.outputs):
        tensor = tensor_at(outputs, number)
        tensor.set_word(Tensor.DTYPE, DTYPE_CODES[port.dtype.name])
        tensor.set_word(Tensor.RANK, len(port.shape))
        for axis, size in enumerate(port.shape):
            tensor.set_word(Tensor.SHAPE + axis, indices.value(size))
    f.give(Status.OK)
    return f


def lack_memory(signature: Signature, frame: Value, error: Value) -> None:
    """Makes the generated function fail for lack of memory, naming the sizes of the call."""
    sizes = described(signature, frame, signature.symbols) or ["that the model has"]
    fail(error, Status.NO_MEMORY, "not enough memory for the sizes ", *sizes)


def settle_sizes(program: Program) -> Function:
    """Builds `settle_sizes(inputs, outputs, frame, port_bytes, error)`, which returns a status.

    It fills in the outputs' shapes, the frame, and the size in bytes of each input and output.
    """
    f, signature = Function("settle_sizes", [POINTER] * 5, I32), program.signature
    inputs, outputs, frame, port_bytes, error = f.parameters
    for name, tensors, ports in (
        ("inputs", inputs, signature.inputs),
        ("outputs", outputs, signature.outputs),
    ):
        if ports:
            fail_if(tensors.eq(0), error, Status.BAD_ARGUMENT, f"the array of {name} is null")
    pass_on(f.call(_bind(signature), inputs, frame, error))
    f.give(f.call(_derive(program), frame, outputs, port_bytes, error))
    return f


def report_index(program: Program) -> Function:
    """Builds `report_index(frame, step, error)`, which describes a failed index check."""
    f = Function("report_index", [POINTER, I64, POINTER], I32)
    frame, failed, error = f.parameters
    indices = Indices(f, frame, program.signature.symbols)
    for number, step in enumerate(program.steps):
        for check, (node, limit) in enumerate(step.kernel.checks, 1):
            with f.when(failed.eq(number) & frame.word(Frame.CHECK).eq(check)):
                fail(
                    error,
                    Status.BAD_INDEX,
                    *(f"{node.where}: index ", frame.word(Frame.INDEX)),
                    *(" is out of range for an axis of size ", indices.value(limit)),
                )
    f.give(Status.BAD_INDEX)
    return f
