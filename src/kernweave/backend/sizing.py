"""Generated code that reads the sizes of a call's inputs, checks them and derives all others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kernweave.backend.faults import Faults, ShapeOf, SizeOf
from kernweave.contract.abi import MOST_WORK, UNBOUNDED_STEPS, Input
from kernweave.contract.faults import Cause
from kernweave.contract.signature import LARGEST_SIZE, Port, Requirement, Signature
from kernweave.contract.symbolic import Atom, Dim, Symbol, product, symbols_of, terms_of
from kernweave.ir.graph import DType
from kernweave.loopir.function import F64, I64, POINTER, Function, Type, Value
from kernweave.loopir.indices import Indices
from kernweave.plan.program import Program
from kernweave.support.limits import LARGEST_STEP

_LARGEST_SUM = 2.0**62


def bytes_of(port: Port) -> Dim:
    return product(port.shape) * port.dtype.itemsize


def element_as_size(data: Value, dtype: DType, position: int) -> Value:
    """Loads an integer of a tensor. It is clamped, so that bounds such as "to the end" are safe."""
    f, element = data.function, Type(dtype.kind, 8 * dtype.itemsize)
    value = f.load(data.at(position, element), element)
    value = f.min(value, LARGEST_SIZE) if element.bits == 64 else value
    return f.max(value.to(I64), -LARGEST_SIZE)


def input_records(signature: Signature, inputs: Value) -> list[Value]:
    """Returns the address of each input's record, which is right if the earlier ranks are."""
    return [inputs.at(start, I64) for start in signature.input_bounds[:-1]]


def bind_inputs(signature: Signature, inputs: Value, frame: Value, faults: Faults) -> None:
    """Checks the inputs' shapes, and puts each of their symbols' values into the frame."""
    bound: set[str] = set()
    data: dict[str, tuple[Value, DType]] = {}
    records = input_records(signature, inputs)
    for number, (port, record) in enumerate(zip(signature.inputs, records, strict=True)):
        sizes = [record.word(Input.SHAPE + axis) for axis in range(len(port.shape))]
        misfit = record.word(Input.RANK).ne(len(sizes))
        for declared, size in zip(port.shape, sizes, strict=True):
            misfit = misfit | (size.ne(declared) if isinstance(declared, int) else size < 0)
        wanted = f"input {port.name!r} must have shape {list(port.shape)}, but has "
        faults.report_if(misfit, frame, Cause.SHAPE, wanted, ShapeOf(number))
        for axis, (name, size) in enumerate(zip(port.spec.shape, sizes, strict=True)):
            if isinstance(name, str) and name in bound:
                faults.report_if(
                    size.ne(frame.word(faults.words[name])),
                    frame,
                    Cause.SIZES,
                    *(f"axis {axis} of input {port.name!r} is ", size),
                    *(f" but {faults.origins[name]} is ", SizeOf(name)),
                    f"; both are {name!r} and must agree",
                )
            elif isinstance(name, str):
                frame.set_word(faults.words[name], size)
                bound.add(name)
        data[port.name] = record.word(Input.DATA).to(POINTER), port.dtype
    for symbol in signature.value_symbols:
        value = element_as_size(*data[symbol.input], symbol.position)
        frame.set_word(faults.words[symbol.name], value)


class ChangingSizes(Indices):
    """Loads each symbol where it is used, for a function in which the frame gains symbols."""

    def __init__(self, f: Function, frame: Value, faults: Faults) -> None:
        super().__init__(f, frame, faults.symbols)
        self._faults = faults

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self.frame.word(self._slots[atom.name])
        return super()._atom(atom)


class SizeChecks(ChangingSizes):
    """Evaluates and checks sizes. It notices overflow, by also bounding each formula in floats."""

    def __init__(self, f: Function, frame: Value, faults: Faults) -> None:
        super().__init__(f, frame, faults)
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

    def _may_have_wrapped(self) -> Value:
        return self._largest.get() > _LARGEST_SUM

    def require(self, rules: Iterable[Requirement]) -> None:
        """Checks the relations that the model needs between its symbols."""
        for rule in rules:
            gap = self.value(rule.gap)
            is_broken = gap.ne(0) if rule.relation == "==" else gap < 0
            used = self._faults.described(sorted(map(str, symbols_of(rule.gap))))
            is_broken = is_broken & ~self._may_have_wrapped()
            self._faults.report_if(
                is_broken, self.frame, Cause.SIZES, rule.opening if used else rule.reason, *used
            )

    def limit(self, ports: Iterable[Port], others: Iterable[Dim] = ()) -> None:
        """Refuses ports or amounts so large that the offsets in a kernel could overflow."""
        amounts = [*(size for port in ports for size in (*port.shape, bytes_of(port))), *others]
        too_large = self.f.value(0, I64).ne(0)
        for amount in dict.fromkeys(amounts):
            value = self.value(min(amount, LARGEST_STEP + 1) if isinstance(amount, int) else amount)
            too_large = too_large | (value > LARGEST_STEP) | (value < 0)
        used = sorted({symbol.name for amount in amounts for symbol in symbols_of(amount)})
        message = self._faults.lack_of_memory(used)
        self._faults.report_if(
            too_large | self._may_have_wrapped(), self.frame, Cause.MEMORY, *message
        )

    def check_program(self, program: Program) -> Value:
        """Makes all the checks of a program's sizes. Returns its work: its bytes and operations."""
        signature, f = program.signature, self.f
        costs = Counter(
            x for step in program.steps for x in (step.bytes_touched, step.kernel.flops)
        )
        self.require(signature.requirements)
        self.limit([*signature.inputs, *signature.outputs], costs)
        if any(step.kernel.kind in UNBOUNDED_STEPS for step in program.steps):
            return f.value(MOST_WORK, I64)
        work = f.value(0, I64)
        for cost, count in costs.items():
            work = f.min(work + f.min(self.value(cost), MOST_WORK) * count, MOST_WORK)
        return work
