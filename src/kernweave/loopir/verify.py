"""The verifier of the loop IR, which finds a generator's mistakes before LLVM sees them.

The tests run it on every function that reaches the back end; an ordinary compile does not. This
file checks what depends on an instruction's surroundings, such as scopes and control flow, and
`rules.py` has the table of what each instruction must look like by itself.
"""

from __future__ import annotations

from functools import cache

from kernweave.loopir.function import I64, POINTER, Function, Instruction, Type, Value
from kernweave.loopir.grid import GridFunction
from kernweave.loopir.rules import RULES, BrokenRule, require, type_name

_BITS_OF_KIND = {"f": (16, 32, 64), "b": (1,), "p": (64,), "i": range(1, 129), "u": range(1, 129)}
_LONGEST_DETAIL = 60  # characters in a message


class MalformedFunction(AssertionError):
    """A function breaks a rule of the loop IR, which is a fault in the code that built it."""


def verify_function(function: Function) -> None:
    """Raises `MalformedFunction` at the first broken rule. Callees are not verified."""
    _Verifier(function).run()


@cache
def _check_type(type: Type) -> None:
    is_known = type.bits in _BITS_OF_KIND.get(type.kind, ()) and type.lanes >= 1
    require(is_known, f"{type} is not a type of the IR")


def _check_constant(x: Value) -> None:
    _check_type(x.type)
    numbers = (x.constant,)
    if isinstance(x.constant, tuple):
        numbers = x.constant
        require(len(numbers) == x.type.lanes > 1, "a tuple must give each lane of a vector")
    if x.type.kind == "p":
        require(not any(numbers), "the only constant pointer is null")
    elif x.type.kind != "f":
        require(all(n % 1 == 0 for n in numbers), "an integer constant must be a whole number")


def _value_text(x: Value) -> str:
    return f"{type_name(x.type)} {f'%v{x.number}' if x.constant is None else x.constant}"


def _instruction_text(item: Instruction) -> str:
    """Describes an instruction. Its values have the same names as in the LLVM text."""
    text = f"{item.op}({', '.join(map(_value_text, item.operands))})"
    if item.detail is not None:
        detail = item.detail.name if isinstance(item.detail, Function) else item.detail
        detail = _value_text(detail) if isinstance(detail, Value) else repr(detail)
        text += f" [{detail[:_LONGEST_DETAIL]}]"
    return text if item.result is None else f"{_value_text(item.result)} = {text}"


class _Verifier:
    """One walk over a function's instructions, in the order in which they are printed."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._device = "gpu" if isinstance(function, GridFunction) else "cpu"
        self._defined: set[Value] = set()
        self._visible: dict[Value, None] = {}  # those of the open blocks, in order of definition
        self._locals: dict[Value, tuple[Type, int]] = {}  # the element and count at each address
        self._enclosing: list[Instruction] = []  # outermost first
        self._left_loops: set[int] = set()  # the `id` of each loop that has a `leave`
        self._flushes_denormals = False
        self._is_in_entry = True

    def run(self) -> None:
        function = self._function
        try:
            self._check_parameters()
            self._check_instructions(function.entry)
            self._is_in_entry = False
            reaches_end = self._check_instructions(function.body)
            if function.returns is not None:
                require(not reaches_end, "it has a result, so every path must end in a return")
        except BrokenRule as broken:
            raise MalformedFunction(f"function {function.name!r}: {broken}") from None

    def _check_parameters(self) -> None:
        for parameter in self._function.parameters:
            self._define(parameter)
            if self._device == "gpu":
                require(parameter.type in (POINTER, I64), "its parameters must be pointers or i64")

    def _check_instructions(self, instructions: list[Instruction]) -> bool:
        """Returns whether control can reach the end of these instructions."""
        reaches_end = True
        for item in instructions:
            try:
                reaches_end &= self._check_instruction(item)
            except BrokenRule as broken:
                path = "".join(f", in {outer.op}" for outer in reversed(self._enclosing))
                where = f"function {self._function.name!r}, at `{_instruction_text(item)}`{path}"
                raise MalformedFunction(f"{where}: {broken}") from None
        return reaches_end

    def _check_instruction(self, item: Instruction) -> bool:
        """Returns whether control can go on to the next instruction."""
        rule = RULES.get(item.op)
        if rule is None:
            raise BrokenRule("the table of rules has no such instruction")
        if rule.device not in ("any", self._device):
            place = "a grid function" if rule.device == "gpu" else "a function for a CPU"
            raise BrokenRule(f"it may appear only in {place}")
        require(len(item.operands) in rule.operand_counts, "it has the wrong number of operands")
        for operand in item.operands:
            self._use(operand)
        result_type = rule.check(item, *item.operands)
        if result_type != (None if item.result is None else item.result.type):
            raise BrokenRule(f"its result must be {type_name(result_type)}")
        self._check_surroundings(item)
        require(not item.body or rule.blocks >= 1, "it cannot hold a body")
        require(not item.otherwise or rule.blocks == 2, "it cannot hold an `otherwise`")
        if rule.blocks:
            return self._check_blocks(item)
        if item.result is not None:
            self._define(item.result)
        return item.op not in ("leave", "return")

    def _check_surroundings(self, item: Instruction) -> None:
        """Checks the rules that relate an instruction to the rest of its function."""
        match item.op:
            case "load" if item.result is not None:
                self._check_variable(item.operands[0], item.result.type)
            case "store":
                self._check_variable(item.operands[0], item.operands[1].type)
            case "local" if item.result is not None:
                # Anywhere else it would take more of the stack each time that it ran.
                require(self._is_in_entry and not self._enclosing, "it belongs in the entry block")
                self._locals[item.result] = item.detail
            case "leave":
                loops = [outer for outer in self._enclosing if outer.op in ("loop", "forever")]
                require(bool(loops), "it must be inside a loop")
                self._left_loops.add(id(loops[-1]))
            case "return":
                returns = self._function.returns
                given = item.operands[0].type if item.operands else None
                require(given == returns, f"the function must return {type_name(returns)}")
            case "call" if isinstance(item.detail, Value):
                self._use(item.detail)
            case "flush_denormals":
                # Every later return restores the mode that this instruction has saved.
                is_unconditional = not self._enclosing and not self._flushes_denormals
                require(is_unconditional, "it may appear only once, and outside every block")
                self._flushes_denormals = True

    def _check_variable(self, address: Value, type: Type) -> None:
        """Checks an access at the very address that a `local` gave. Other addresses are opaque."""
        if address in self._locals:
            element, count = self._locals[address]
            if count == 1 and type != element:
                raise BrokenRule(f"the variable at its address holds {type_name(element)}")

    def _check_blocks(self, item: Instruction) -> bool:
        """Checks the blocks that an instruction holds. Returns whether control can go past it."""
        body_ends = self._check_scope(item, item.body)
        match item.op:
            case "when":
                return self._check_scope(item, item.otherwise) or body_ends
            case "forever":
                return id(item) in self._left_loops
            case "loop":
                return True  # it may run no times
        return body_ends

    def _check_scope(self, owner: Instruction, block: list[Instruction]) -> bool:
        """Checks a block, whose values are visible only within it. So is a loop's counter."""
        outer_count = len(self._visible)
        if owner.result is not None:
            self._define(owner.result)
        self._enclosing.append(owner)
        reaches_end = self._check_instructions(block)
        self._enclosing.pop()
        while len(self._visible) > outer_count:
            self._visible.popitem()
        return reaches_end

    def _define(self, x: Value) -> None:
        _check_type(x.type)
        require(x.function is self._function, "it defines a value of another function")
        require(x.constant is None, "it defines a value that is a constant")
        require(x not in self._defined, "a value may be defined only once")
        self._defined.add(x)
        self._visible[x] = None

    def _use(self, x: Value) -> None:
        if x in self._visible:
            return
        if x.function is not self._function:
            raise BrokenRule(f"{_value_text(x)} belongs to the function {x.function.name!r}")
        if x.constant is not None:
            _check_constant(x)
        elif x in self._defined:
            raise BrokenRule(f"{_value_text(x)} was defined in a block that has ended")
        else:
            raise BrokenRule(f"{_value_text(x)} is used before it is defined")
