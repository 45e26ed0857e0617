"""Compiles a model's routine, so that its branches, loops and measured sizes need no Python.

All segments share one frame, which has a word for every symbol of the model. A tensor between two
steps is a few values in registers. It lies in a block of the heap, or in memory that outlasts the
call: an input, or a buffer that the caller has offered for an output.

A routine borrows its inputs, and returns a reference to each of its outputs. A failure just
returns, since the caller takes back the whole heap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul, or_

from kernweave.backend.faults import Faults, Shown, pass_on
from kernweave.backend.heap import allocate, data_of, new_heap, outcome_of, release, retain
from kernweave.backend.segment_calls import Result, segment_function, spend
from kernweave.backend.sizing import ChangingSizes, element_as_size, input_records
from kernweave.contract import abi
from kernweave.contract.abi import STOPPED, Call, Frame, Input, Offer, Outcome, RoutineCall
from kernweave.contract.faults import Cause
from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import INT64, DType, Node
from kernweave.ir.routines import Control, Measure, Routine, Run
from kernweave.loopir.function import I64, POINTER, U8, U64, Function, Value, Variable
from kernweave.plan.program import SegmentedProgram

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)  # an odd step that visits every 64-bit number
# For those results of a step or a routine that become the model's outputs, their numbers.
Destinies = Mapping[int, int]


@dataclass(frozen=True, eq=False)
class _Tensor:
    data: Value
    block: Value  # null if it does not lie in the heap
    dtype: DType
    shape: Sequence[Dim | Value]


class _Holder:
    """A tensor in variables, in which form it can leave a branch or go to a loop's next turn."""

    def __init__(self, f: Function, like: Node) -> None:
        self._dtype, self._pointers = like.dtype, [f.variable(0, POINTER) for _ in range(2)]
        self._sizes = [f.variable(0) for _ in like.shape]

    def set(self, tensor: _Tensor, shape: Sequence[Value]) -> None:
        values = (tensor.data, tensor.block, *shape)
        for variable, value in zip((*self._pointers, *self._sizes), values, strict=True):
            variable.set(value)

    def get(self) -> _Tensor:
        data, block = (variable.get() for variable in self._pointers)
        return _Tensor(data, block, self._dtype, [size.get() for size in self._sizes])


@dataclass(frozen=True, eq=False)
class _Stack:
    """One stacked result of a loop, while it grows. Its first size counts what it holds."""

    data: Variable
    block: Variable
    room: Variable
    used: Variable  # in bytes, as the room is
    sizes: list[Variable]
    dtype: DType
    is_joined: bool


def _listed(shape: Sequence[Value]) -> list[Shown]:
    return ["[", *[part for size in shape for part in (", ", size)][1:], "]"]


class _Generator:
    """Generates `kw_run`. A method's `destinies` number the outputs that its results become."""

    def __init__(self, plan: SegmentedProgram, sizes: Function, faults: Faults) -> None:
        self._plan, self._faults, self._sizes = plan, faults, sizes
        self.f = f = Function(abi.RUN, [POINTER], I64)
        (self._call,) = f.parameters
        self._frame = self._call.word(Call.FRAME).to(POINTER)
        self._heap, self._null = new_heap(self._call), f.value(0, POINTER)
        self._indices = ChangingSizes(f, self._frame, faults)
        self._seed = f.variable(self._call.word(RoutineCall.SEED))
        # One segment runs at a time, so they all use the same two arrays.
        signatures = [segment.signature for segment in plan.segments]
        most = max((len(x.inputs) + len(x.outputs) for x in signatures), default=1)
        self._ports, self._results = f.local(I64, most), f.local(I64, most * len(Result))

    def generate(self) -> Function:
        f, signature, outcome = self.f, self._plan.signature, outcome_of(self._call)
        records = self._call.at(RoutineCall.OFFERS + len(Offer) * len(signature.outputs), I64)
        pass_on(f.call(self._sizes, records, self._frame, outcome))
        outcome.set_word(Outcome.WORK, 0)
        inputs = [
            _Tensor(record.word(Input.DATA).to(POINTER), self._null, port.dtype, port.shape)
            for port, record in zip(
                signature.inputs, input_records(signature, records), strict=True
            )
        ]
        destinies = {number: number for number in range(len(signature.outputs))}
        outputs = self._routine(self._plan.split.routine, inputs, destinies)
        words = (word for tensor in outputs for word in (tensor.data, *self._shape(tensor)))
        for place, word in enumerate(words, Outcome.OUTPUTS):
            outcome.set_word(place, word)
        f.give(0)
        return f

    def _shape(self, tensor: _Tensor) -> list[Value]:
        return [x if isinstance(x, Value) else self._indices.value(x) for x in tensor.shape]

    def _offer(self, output: int | None) -> tuple[Value, Value]:
        """Returns the address and the room of the caller's buffer for an output, or zeros."""
        if output is None:
            return self._null, self.f.value(0, I64)
        offer = self._call.at(RoutineCall.OFFERS + len(Offer) * output, I64)
        return offer.word(Offer.DATA).to(POINTER), offer.word(Offer.ROOM)

    def _scalar(self, value: Value) -> _Tensor:
        block = allocate(self._heap, 8)
        self._faults.report_if(block.eq(0), self._frame, Cause.MEMORY, "not enough memory to go on")
        data_of(block).set_word(0, value)
        return _Tensor(data_of(block), block, INT64, ())

    def _release(self, tensors: Sequence[_Tensor]) -> None:
        for tensor in tensors:
            release(self._heap, tensor.block)

    def _routine(
        self, routine: Routine, inputs: Sequence[_Tensor], destinies: Destinies
    ) -> list[_Tensor]:
        slots, owned = dict(enumerate(inputs)), set[int]()
        by_slot = {routine.outputs[place]: output for place, output in destinies.items()}
        for step in routine.steps:
            operands = [slots[slot] for slot in step.reads]
            wanted = {n: by_slot[slot] for n, slot in enumerate(step.writes) if slot in by_slot}
            if isinstance(step, Run):
                results = self._run(step, operands, wanted)
            elif isinstance(step, Measure):
                results = self._measure(step, operands[0])
            elif isinstance(step, Control):
                results = self._control(step, operands, wanted)
            else:
                self._seed.set(self._seed.get() + _GOLDEN_RATIO)
                results = [self._scalar((self._seed.get().to(U64) >> 1).to(I64))]
            slots.update(zip(step.writes, results, strict=True))
            owned.update(step.writes)
            self._release([slots[slot] for slot in step.frees if slot in owned])
            owned.difference_update(step.frees)
        for slot in routine.outputs:
            if slot not in owned:
                retain(slots[slot].block)
            owned.discard(slot)
        self._release([slots[slot] for slot in sorted(owned)])
        return [slots[slot] for slot in routine.outputs]

    def _run(self, step: Run, operands: list[_Tensor], destinies: Destinies) -> list[_Tensor]:
        program = self._plan.segments[step.segment]
        records = [self._results.at(n * len(Result), I64) for n in range(len(step.writes))]
        for place, tensor in enumerate(operands):
            self._ports.set_word(place, tensor.data)
        for place, record in enumerate(records):
            data, room = self._offer(destinies.get(place))
            record.set_word(Result.DATA, data)
            record.set_word(Result.ROOM, room)
        segment = segment_function(program, step.segment, step.sizes, self._faults)
        pass_on(self.f.call(segment, self._call, self._heap, self._ports, self._results))
        results = []
        for record, port in zip(records, program.signature.outputs, strict=True):
            data, block = (record.word(word).to(POINTER) for word in (Result.DATA, Result.BLOCK))
            results.append(_Tensor(data, block, port.dtype, port.shape))
        return results

    def _measure(self, step: Measure, tensor: _Tensor) -> list[_Tensor]:
        for symbol in step.symbols:
            if symbol.of_shape:
                size = self._shape(tensor)[symbol.position]
            else:
                size = element_as_size(tensor.data, tensor.dtype, symbol.position)
                if not symbol.is_signed:
                    problem = f"{step.source}: a size cannot be negative, but is "
                    self._faults.report_if(size < 0, self._frame, Cause.DATA, problem, size)
            self._frame.set_word(self._faults.words[symbol.name], size)
        return []

    def _control(
        self, step: Control, operands: list[_Tensor], destinies: Destinies
    ) -> list[_Tensor]:
        by_number = {step.picks[place]: output for place, output in destinies.items()}
        results = (self._branch if step.node.op == "if" else self._loop)(step, operands, by_number)
        self._release([tensor for number, tensor in results.items() if number not in step.picks])
        return [results[number] for number in step.picks]

    def _is_true(self, condition: _Tensor) -> Value:
        return self.f.load(condition.data, U8).ne(0)

    def _hold(self, holders: Sequence[_Holder], tensors: Sequence[_Tensor]) -> None:
        for holder, tensor in zip(holders, tensors, strict=True):
            holder.set(tensor, self._shape(tensor))

    def _branch(
        self, step: Control, operands: list[_Tensor], destinies: Destinies
    ) -> dict[int, _Tensor]:
        f, (condition, *inputs), (yes, no) = self.f, operands, step.routines
        holders = [_Holder(f, result) for result in step.node.attrs["graphs"][0].results]
        with f.when(self._is_true(condition)):
            self._hold(holders, self._routine(yes, inputs, destinies))
        with f.otherwise():
            self._hold(holders, self._routine(no, inputs, destinies))
        return {number: holder.get() for number, holder in enumerate(holders)}

    def _loop(
        self, step: Control, operands: list[_Tensor], destinies: Destinies
    ) -> dict[int, _Tensor]:
        """Follows `contract/looping.py`. The condition is carried like the state, before it."""
        f, node, (body,) = self.f, step.node, step.routines
        end = 1 + node.attrs["carried"]
        most, first, fixed = operands[0], operands[1 : 1 + end], operands[1 + end :]
        holders = [_Holder(f, x) for x in node.inputs[1 : 1 + end]]
        for tensor in first:
            retain(tensor.block)
        self._hold(holders, first)
        stacked = (number for number in step.picks if number >= end - 1)
        stacks = {n: self._new_stack(node, n + 1 - end, destinies.get(n)) for n in stacked}
        with f.loop(0, most.data.word(0)) as turn:
            state = [holder.get() for holder in holders]
            f.leave_if(~self._is_true(state[0]))
            with f.when(f.atomic("load", self._frame.at(Frame.CHECK, I64)).ne(0)):
                f.give(STOPPED)
            spend(self._call, 0)
            number_of_turn = self._scalar(turn)
            results = self._routine(body, [number_of_turn, *state, *fixed], {})
            for number, stack in stacks.items():
                self._push(stack, results[1 + number], turn, node.where)
            self._hold(holders, results[:end])
            self._release([*results[end:], *state, number_of_turn])
        condition, *carried = (holder.get() for holder in holders)
        self._release([condition])
        return dict(enumerate(carried)) | {
            n: _Tensor(x.data.get(), x.block.get(), x.dtype, [size.get() for size in x.sizes])
            for n, x in stacks.items()
        }

    def _new_stack(self, loop: Node, number: int, destiny: int | None) -> _Stack:
        f, (dtype, shape) = self.f, loop.attrs["empties"][number]
        data, room = self._offer(destiny)
        # Kernels never get a null pointer, even for a tensor without elements.
        start = f.variable(f.select(room > 0, data, self._heap))
        sizes = [f.variable(self._indices.value(size)) for size in shape]
        is_joined = number in loop.attrs.get("joined", ())
        block, used = f.variable(self._null), f.variable(0)
        return _Stack(start, block, f.variable(room), used, sizes, dtype, is_joined)

    def _push(self, stack: _Stack, item: _Tensor, turn: Value, source: str) -> None:
        f, shape, (count, *sizes) = self.f, self._shape(item), stack.sizes
        if sizes:
            earlier = [size.get() for size in sizes]
            differs = reduce(or_, [x.ne(y) for x, y in zip(earlier, shape, strict=True)])
            problem = f"{source}: cannot stack results of the shapes "
            shown = (problem, *_listed(earlier), " and ", *_listed(shape))
            self._faults.report_if(differs & (turn > 0), self._frame, Cause.DATA, *shown)
            for size, value in zip(sizes, shape, strict=True):
                size.set(value)
        count.set(count.get() + (shape[0] if stack.is_joined else 1))
        added, used = (
            reduce(mul, shape, f.value(item.dtype.itemsize, I64)),
            stack.used.get(),
        )
        spend(self._call, added)
        with f.when(used + added > stack.room.get()):
            stack.room.set(2 * used + added)
            block = allocate(self._heap, stack.room.get())
            problem = f"not enough memory to stack the results of {source}"
            self._faults.report_if(block.eq(0), self._frame, Cause.MEMORY, problem)
            f.call("memcpy", data_of(block), stack.data.get(), used, returns=POINTER)
            release(self._heap, stack.block.get())
            stack.block.set(block)
            stack.data.set(data_of(block))
        f.call("memcpy", stack.data.get().at(used, U8), item.data, added, returns=POINTER)
        stack.used.set(used + added)


def routine_function(plan: SegmentedProgram, sizes: Function, faults: Faults) -> Function:
    """Builds `kw_run` for a model of several segments. `sizes` is its `kw_sizes`."""
    return _Generator(plan, sizes, faults).generate()
