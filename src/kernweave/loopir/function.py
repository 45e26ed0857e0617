"""The loop IR and its builder: typed values, structured control flow and explicit vectors.

A generator calls a `Function`'s methods, and each call appends an instruction to the open block. A
`with` statement opens the block of a loop or a branch. A value can be used only in the block that
defines it and in the blocks inside that one, so a result leaves a block through a `Variable`.
`rules.py` lists the instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from kernweave.machine.micro_kernels import MicroKernel


class Type(NamedTuple):
    """The type of a scalar, or of a vector if it has several lanes."""

    kind: str  # f: float, i: signed integer, u: unsigned integer, b: boolean, p: pointer
    bits: int
    lanes: int = 1

    def of(self, lanes: int) -> Type:
        """Returns the type that has this many lanes of the same kind of element."""
        return self if lanes == self.lanes else _type(self.kind, self.bits, lanes)


_type = cache(Type)


F16, F32, F64 = Type("f", 16), Type("f", 32), Type("f", 64)
U8, U16, U32, U64 = Type("u", 8), Type("u", 16), Type("u", 32), Type("u", 64)
I16, I32, I64 = Type("i", 16), Type("i", 32), Type("i", 64)
BIT, POINTER = Type("b", 1), Type("p", 64)
COMPARISONS = ("eq", "ne", "lt", "le")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # right operands that change no integer


def sum_type(kernel: MicroKernel) -> Type:
    if kernel.dot == 1:
        return word_type(kernel)
    return I32 if kernel.is_integer else F32


def word_type(kernel: MicroKernel) -> Type:
    """Returns the type in which a micro-kernel takes its operands: a number, or packed bits."""
    return Type(kernel.left.kind, 8 * kernel.word_bytes) if kernel.dot == 1 else I32


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.function.op(op, *((other, self) if reflected else (self, other)))

    return method


class Value:
    """The result of an instruction, a parameter or a constant.

    Python's operators add instructions to the value's function, except that `==` and `!=` are
    written `eq` and `ne`. On integers `/` and `%` round toward zero. A Python number takes the
    other operand's type, and a scalar is repeated to fill the other operand's lanes.
    """

    __slots__ = ("constant", "function", "number", "type")

    def __init__(self, function: Function, type: Type, constant: Any = None) -> None:
        self.function, self.type, self.constant = function, type, constant
        self.number = function.value_count = function.value_count + 1

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __lshift__, __rshift__ = _operator("rem"), _operator("shl"), _operator("shr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("lt", True), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time; use Function.when")

    def to(self, type: Type) -> Value:
        """Converts each lane's number to the element type of `type`."""
        type = type.of(self.type.lanes)
        return self if type == self.type else self.function.emit("convert", type, self)

    def bits_as(self, type: Type) -> Value:
        """Reinterprets each lane's bits as another type of the same width."""
        return self.function.emit("bitcast", type.of(self.type.lanes), self)

    def regrouped(self, type: Type) -> Value:
        """Reinterprets all the bits as lanes of another width."""
        lanes = self.type.lanes * self.type.bits // type.bits
        return self.function.emit("bitcast", type.of(lanes), self)

    def at(self, offset: Operand, element: Type = F32) -> Value:
        """Returns the address that lies `offset` elements past this one."""
        steps = self.function.value(offset, I64)
        return self.function.emit(
            "offset", POINTER.of(steps.type.lanes), self, steps, detail=element
        )

    def word(self, number: Operand) -> Value:
        """Loads one word of the array of int64 at this address."""
        return self.function.load(self.at(number, I64), I64)

    def set_word(self, number: Operand, value: Operand) -> None:
        self.function.store(self.at(number, I64), self.function.value(value, I64))


Operand: TypeAlias = Value | int | float


@dataclass(slots=True)
class Instruction:
    """One operation in a block. `rules.py` says what each `op` takes and gives."""

    op: str
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any = None  # what is known at compile time, such as a loop's step
    body: list[Instruction] = field(default_factory=list)  # of a loop, a branch or a `block`
    otherwise: list[Instruction] = field(default_factory=list)  # the second block of a branch


@dataclass(frozen=True, eq=False)
class Variable:
    """A mutable value, which the back end keeps in a register."""

    address: Value
    type: Type

    def get(self) -> Value:
        return self.address.function.load(self.address, self.type)

    def set(self, value: Operand) -> None:
        self.address.function.store(self.address, self.address.function.value(value, self.type))


class Function:
    """A function in the loop IR, with the methods that build it."""

    def __init__(self, name: str, parameters: Sequence[Type], returns: Type | None = None) -> None:
        self.name, self.returns, self.value_count = name, returns, 0
        self.parameters = [Value(self, type) for type in parameters]
        self.entry: list[Instruction] = []  # runs before the body, even if it is written later
        self.body: list[Instruction] = []
        self.callees: set[str] = set()  # the names of the functions in the loop IR that it calls
        self.delegates = False  # whether nearly all of its time is spent in those
        self._block = self.body
        self._scopes: list[dict[Hashable, Value]] = [{}]

    def emit(self, op: str, type: Type, *operands: Value, detail: Any = None) -> Value:
        """Appends an instruction that has a result of this type, and returns the result."""
        result = Value(self, type)
        self._block.append(Instruction(op, result, operands, detail))
        return result

    def effect(self, op: str, *operands: Value, detail: Any = None) -> Instruction:
        """Appends an instruction that has no result, and returns the instruction."""
        self._block.append(Instruction(op, None, operands, detail))
        return self._block[-1]

    def value(self, operand: Operand, type: Type) -> Value:
        """Turns a Python number into a constant of `type`.

        A value keeps its own element type, but a scalar is repeated to fill the lanes of `type`.
        """
        if not isinstance(operand, Value):
            return Value(self, type, operand)
        if operand.type.lanes >= type.lanes:
            return operand
        spread = operand.type.of(type.lanes)
        if operand.constant is not None:
            return Value(self, spread, operand.constant)
        return self.emit("splat", spread, operand)

    def lane_numbers(self, lanes: int, type: Type = I64) -> Value:
        """Returns the constant vector 0, 1, 2 and so on."""
        return Value(self, type.of(lanes), tuple(range(lanes)))

    def _unified(self, operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
        """Returns the operands as values of one type, which has at least `lanes` lanes."""
        common = None
        for x in operands:
            if isinstance(x, Value) and (type := x.type) is not common:
                assert common is None or type[:2] == common[:2], f"mixed types {common}, {type}"
                common = type if common is None or type.lanes > common.lanes else common
        common = common or I64
        if lanes > common.lanes:
            common = common.of(lanes)
        return [self.value(x, common) for x in operands]

    def op(self, op: str, *operands: Operand) -> Value:
        """Applies an arithmetic operation or a comparison to each lane."""
        values = self._unified(operands)
        type = values[0].type
        if op in _NEUTRAL and type.kind in "iu":
            if values[1].constant == _NEUTRAL[op]:
                return values[0]
            if values[0].constant == _NEUTRAL[op] and op in ("add", "mul"):
                return values[1]
        return self.emit(op, BIT.of(type.lanes) if op in COMPARISONS else type, *values)

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        values = self._unified((yes, no), condition.type.lanes)
        return self.emit("select", values[0].type, condition, *values)

    def min(self, value: Operand, limit: Operand) -> Value:
        """Returns the lesser operand, or `value` if either is NaN."""
        return self.select(self.op("lt", limit, value), limit, value)

    def max(self, value: Operand, limit: Operand) -> Value:
        """Returns the greater operand, or `value` if either is NaN."""
        return self.select(self.op("lt", value, limit), limit, value)

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        """Picks lanes from two vectors, numbered as if `second` followed `first`.

        A single pick gives a scalar, and has to be a lane of `first`.
        """
        return self.emit("shuffle", first.type.of(len(picks)), first, second, detail=tuple(picks))

    def across(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines a vector's lanes pairwise into one scalar."""
        while (half := vector.type.lanes // 2) >= 1:
            halves = (self.shuffle(vector, vector, range(i, i + half)) for i in (0, half))
            vector = combine(*halves)
        return vector

    def dot(self, sums: Value, words: Sequence[Value], kernel: MicroKernel) -> Value:
        """Takes a step of a micro-kernel: adds to each sum the dot product of two words.

        `words` holds a left operand and then a right one. A micro-kernel that needs headroom can
        take several such pairs, whose products then share its 16-bit sums. A right operand of
        integers may be given by its address, which saves a register.
        """
        if kernel.dot == 1:
            return sums + words[0] * words[1] if kernel.is_integer else self.op("fma", *words, sums)
        return self.emit("dot", sums.type, sums, *words, detail=kernel)

    def opaque(self, index: Value) -> Value:
        """Returns the index, with its formula hidden from LLVM.

        LLVM rebuilds addresses from their formulas, and does so inside the innermost loop if a
        formula divides by a size. The bounds of a task's share do that.
        """
        return index if index.constant is not None else self.emit("opaque", I64, index)

    def any(self, mask: Value) -> Value:
        """Returns whether any lane of the mask is set."""
        return mask if mask.type.lanes == 1 else self.emit("any", BIT, mask)

    def load(self, address: Value, type: Type, mask: Value | None = None) -> Value:
        """Loads neighbouring elements from one address, or gathers from a vector of addresses.

        Lanes that are masked off touch no memory and read as 0.
        """
        return self.emit("load", type, address, *([] if mask is None else [mask]))

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        self.effect("store", address, value, *([] if mask is None else [mask]))

    def stream(self, address: Value, vector: Value, wanted: Value | None = None) -> None:
        """Stores past the caches if that is `wanted` and the address is aligned to the vector."""
        is_aligned = (address.to(I64) & (vector.type.bits * vector.type.lanes // 8 - 1)).eq(0)
        with self.when(is_aligned if wanted is None else is_aligned & wanted):
            self.effect("stream", address, vector)
        with self.otherwise():
            self.store(address, vector)

    def prefetch(self, address: Value, level: int) -> None:
        """Starts to fetch the address's cache line into the cache of this level."""
        self.effect("prefetch", address, detail=level)

    def claim(self, address: Value) -> None:
        """Starts to fetch the address's cache line for writing, which takes it from other cores."""
        self.effect("claim", address)

    def atomic(self, op: str, address: Value, *operands: Operand) -> Value:
        """Does a `load`, `add`, `swap` or `compare_swap` on an int64. Returns its old value."""
        return self.emit("atomic", I64, address, *(self.value(x, I64) for x in operands), detail=op)

    def call(
        self, callee: Function | str | Value, *arguments: Operand, returns: Type | None = None
    ) -> Any:
        """Calls another function, a function of the C library by its name, or an address.

        `returns` is needed only for the last two, whose signatures are unknown.
        """
        values = [self.value(x, I64) for x in arguments]
        if isinstance(callee, Function):
            returns = callee.returns
            self.callees.add(callee.name)
        if returns is None:
            return self.effect("call", *values, detail=callee)
        return self.emit("call", returns, *values, detail=callee)

    def local(self, element: Type, count: int = 1) -> Value:
        """Returns the address of uninitialised stack memory, which lasts for the whole call."""
        address = Value(self, POINTER)
        self.entry.append(Instruction("local", address, (), (element, count)))
        return address

    def table(self, items: Sequence[int | str | Function]) -> Value:
        """Returns the address of a constant int64 array. Texts and functions become addresses."""
        return self.emit("table", POINTER, detail=items)

    def text(self, text: str) -> Value:
        """Returns the address of a constant C string in UTF-8."""
        return self.emit("text", POINTER, detail=text)

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        """Makes a variable. If `initial` is a value, it decides the element type."""
        value = self.value(initial, type)
        variable = Variable(self.local(value.type), value.type)
        variable.set(value)
        return variable

    def is_cached(self, key: Hashable) -> bool:
        return any(key in scope for scope in self._scopes)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Returns the value that an open block computed under this key, or computes it now."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        value = self._scopes[-1][key] = compute()
        return value

    @contextmanager
    def inside(self, block: list[Instruction]) -> Iterator[None]:
        """Sends new instructions to `block` until the `with` statement ends."""
        outer, self._block = self._block, block
        self._scopes.append({})
        yield
        self._scopes.pop()
        self._block = outer

    def interleaved(self, count: int) -> Iterator[int]:
        """Yields `count` times, and then merges what was emitted each time, in turns.

        The pieces must not depend on each other. A processor looks only a little way ahead, so it
        overlaps long chains of instructions only if they are mixed.
        """
        pieces: list[list[Instruction]] = [[] for _ in range(count)]
        for number, piece in enumerate(pieces):
            with self.inside(piece):
                yield number
        flat = (
            [y for x in piece for y in (x.body if x.op == "block" else [x])] for piece in pieces
        )
        self._block += (x for turn in zip_longest(*flat) for x in turn if x is not None)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Opens a loop like Python's `range`, with a positive step, and yields its counter."""
        limits = (self.value(start, I64), self.value(stop, I64))
        counter = self.emit("loop", I64, *limits, detail=step)
        with self.inside(self._block[-1].body):
            yield counter

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Opens a loop that runs until it is left or the function returns."""
        with self.inside(self.effect("forever").body):
            yield

    def leave_if(self, condition: Value) -> None:
        """Leaves the innermost loop if the condition holds."""
        with self.when(condition):
            self.effect("leave")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Opens a block that runs only if the condition holds."""
        with self.inside(self.effect("when", condition).body):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Opens the second block of the `when` that has just ended."""
        assert self._block[-1].op == "when"
        with self.inside(self._block[-1].otherwise):
            yield

    def give(self, value: Operand) -> None:
        """Makes the generated function return this value."""
        assert self.returns is not None
        self.effect("return", self.value(value, self.returns))
