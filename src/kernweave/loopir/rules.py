"""The rule of each loop-IR instruction: its operands, its result and where it may appear.

`RULES` is the list of the IR's instructions. To add one, give it a rule here and a method in a
printer of the back end.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from typing import Literal, NamedTuple, TypeAlias

from kernweave.loopir.function import (
    BIT,
    COMPARISONS,
    F32,
    I32,
    I64,
    POINTER,
    U32,
    Function,
    Instruction,
    Type,
    Value,
    sum_type,
)
from kernweave.loopir.grid import WARP, WIDEST_ACCESS, GridFunction
from kernweave.loopir.matrices import OWN_REGISTERS, MatrixUse
from kernweave.machine.micro_kernels import MICRO_KERNELS

# A check takes an instruction and then its operands, and returns the type of its result.
Check: TypeAlias = Callable[..., Type | None]

_KIND_NAMES = {
    "f": "floats",
    "i": "signed integers",
    "u": "unsigned integers",
    "b": "booleans",
    "p": "pointers",
}
_ATOMIC_OPERANDS = {"load": 0, "add": 1, "swap": 1, "compare_swap": 2}  # after the address
_SPECIAL_REGISTERS = tuple(f"{name}.{axis}" for name in ("tid", "ctaid") for axis in "xyz")
_HALF_FORMATS = ("float16", "bfloat16")
_UNLIMITED = sys.maxsize


class BrokenRule(Exception):
    """An instruction breaks the rule that the message states. The verifier adds which one does."""


class Rule(NamedTuple):
    """What one kind of instruction must look like."""

    operand_counts: Container[int]
    check: Check
    device: Literal["cpu", "gpu", "any"] = "any"
    blocks: int = 0  # 1 if it holds a `body`, and 2 if it also holds an `otherwise`


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise BrokenRule(rule)


def type_name(type: Type | None) -> str:
    """Returns a short name for messages, such as `i64` or `f32x8`."""
    if type is None:
        return "nothing"
    scalar = {"p": "pointer", "b": "bit"}.get(type.kind, f"{type.kind}{type.bits}")
    return scalar if type.lanes == 1 else f"{scalar}x{type.lanes}"


def _require_types(operands: tuple[Value, ...], types: tuple[Type, ...], label: str) -> None:
    if tuple(x.type for x in operands) != types:
        raise BrokenRule(f"{label} must be ({', '.join(map(type_name, types))})")


def _require_detail(item: Instruction, allowed: Container[object], wording: str) -> None:
    if item.detail not in allowed:
        raise BrokenRule(f"its detail must be {wording}")


def _declared_type(item: Instruction) -> Type:
    """Returns the result's type, for an instruction whose operands do not determine it."""
    if item.result is None:
        raise BrokenRule("it must have a result")
    return item.result.type


def _fixed(
    operands: tuple[Type, ...],
    result: Type | None,
    device: Literal["cpu", "gpu", "any"] = "any",
    details: tuple[Container[object], str] | None = None,
    blocks: int = 0,
) -> Rule:
    """Makes the rule of an instruction whose types never vary.

    `details` holds the values that its detail may have, and a wording of them for the message.
    """

    def check(item: Instruction, *given: Value) -> Type | None:
        _require_types(given, operands, "its operands")
        if details is not None:
            _require_detail(item, *details)
        return result

    return Rule([len(operands)], check, device, blocks)


def _lanewise(count: int, kinds: str, compares: bool = False) -> Rule:
    """Makes the rule of an operation on each lane of `count` operands of one type."""
    wrong_kind = f"its operands must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}"

    def check(item: Instruction, first: Value, *others: Value) -> Type:
        for other in others:
            require(other.type == first.type, "its operands must have one type")
        require(first.type.kind in kinds, wrong_kind)
        return BIT.of(first.type.lanes) if compares else first.type

    return Rule([count], check)


# Conversions and vectors


def _select(item: Instruction, condition: Value, yes: Value, no: Value) -> Type:
    require(yes.type == no.type, "its two choices must have one type")
    require(
        condition.type in (BIT, BIT.of(yes.type.lanes)),
        "its condition must be one bit, or a bit for each lane",
    )
    return yes.type


def _convert(item: Instruction, x: Value) -> Type:
    result = _declared_type(item)
    require(result.lanes == x.type.lanes, "a conversion must keep the number of lanes")
    require(result != x.type, "a conversion must change the type")
    if "p" in (result.kind, x.type.kind):
        other = x.type if result.kind == "p" else result
        require(other.kind in "iu", "a pointer converts only to or from an integer")
    return result


def _bitcast(item: Instruction, x: Value) -> Type:
    result = _declared_type(item)
    require("p" not in (result.kind, x.type.kind), "a pointer is converted, never bitcast")
    require(
        result.bits * result.lanes == x.type.bits * x.type.lanes,
        "a bitcast must keep the number of bits",
    )
    return result


def _splat(item: Instruction, x: Value) -> Type:
    lanes = _declared_type(item).lanes
    require(x.type.lanes == 1 < lanes, "it must turn a scalar into a vector")
    return x.type.of(lanes)


def _shuffle(item: Instruction, first: Value, second: Value) -> Type:
    picks, lanes = item.detail, first.type.lanes
    require(first.type == second.type and lanes > 1, "its operands must be vectors of one type")
    require(isinstance(picks, tuple) and len(picks) > 0, "its detail must be a tuple of picks")
    require(min(picks) >= 0 and max(picks) < 2 * lanes, "each pick must be a lane of an operand")
    require(len(picks) > 1 or picks[0] < lanes, "a single pick must be a lane of the first operand")
    return first.type.of(len(picks))


def _any(item: Instruction, mask: Value) -> Type:
    require(mask.type.kind == "b" and mask.type.lanes > 1, "its operand must be a vector of bits")
    return BIT


def _vector(item: Instruction, *lanes: Value) -> Type:
    scalar = lanes[0].type.of(1)
    require(all(x.type == scalar for x in lanes), "its operands must be scalars of one type")
    return scalar.of(len(lanes))


def _dot(item: Instruction, sums: Value, *words: Value) -> Type:
    forms = [kernel for kernel in MICRO_KERNELS if kernel.dot > 1]
    _require_detail(item, forms, "a micro-kernel of narrow numbers")
    lanes, has_headroom = sums.type.lanes, item.detail.needs_headroom
    vectors = [
        *words[::2],
        *(x for x in words[1::2] if x.type != POINTER or not item.detail.is_integer),
    ]
    require(
        sums.type.of(1) == sum_type(item.detail) and lanes > 1,
        "its sums must be a vector of i32 for integers, and of f32 for floats",
    )
    require(
        all(x.type in (I32.of(lanes), U32.of(lanes)) for x in vectors),
        "each word must have a 32-bit integer for each sum",
    )
    require(len(words) == 2 or has_headroom, "several pairs of words need headroom")
    return sums.type


def _words(item: Instruction, first: Value, *others: Value) -> Type:
    are_alike = first.type.of(1) == I32 and all(x.type == first.type for x in others)
    require(are_alike and first.type.lanes > 1, "its operands must be equal vectors of i32")
    return first.type


def _matrix(registers: int, operands: tuple[Type, ...] = (), result: Type | None = None) -> Rule:
    """Makes the rule of an instruction that names so many registers of a matrix engine."""

    def check(item: Instruction, *given: Value) -> Type | None:
        _require_types(given, operands, "its operands")
        use = item.detail
        require(isinstance(use, MatrixUse), "its detail must be the use of a matrix micro-kernel")
        require(
            len(use.registers) == len(set(use.registers)) == registers,
            f"it must name {registers} different registers",
        )
        limit = OWN_REGISTERS if use.kernel.has_own_registers else _UNLIMITED
        require(all(0 <= n < limit for n in use.registers), "the engine has no such register")
        require(not given or use.stride >= 4 * use.kernel.side, "its rows must not overlap")
        return result

    return Rule([len(operands)], check, "cpu")


# Memory


def _offset(item: Instruction, base: Value, steps: Value) -> Type:
    require(base.type == POINTER, "its base must be one pointer")
    # LLVM extends a narrower step by its sign, which would be wrong for an unsigned one.
    require(steps.type.kind == "i", "its steps must be signed integers")
    require(isinstance(item.detail, Type), "its detail must be the type of an element")
    return POINTER.of(steps.type.lanes)


def _check_access(type: Type, address: Value, mask: Value | None) -> None:
    require(
        address.type in (POINTER, POINTER.of(type.lanes)),
        "its address must be one pointer, or a pointer for each lane",
    )
    if mask is None:
        return
    require(type.lanes > 1, "only a vector can be masked")
    require(mask.type == BIT.of(type.lanes), "its mask must have a bit for each lane")
    if isinstance(mask.constant, tuple) and address.type == POINTER:
        # The back end may turn such an access into a shorter one without a mask.
        is_leading = list(mask.constant) == sorted(mask.constant, reverse=True)
        require(is_leading, "the active lanes of a constant mask must come first")


def _load(item: Instruction, address: Value, mask: Value | None = None) -> Type:
    _check_access(_declared_type(item), address, mask)
    return _declared_type(item)


def _store(item: Instruction, address: Value, x: Value, mask: Value | None = None) -> None:
    _check_access(x.type, address, mask)


def _stream(item: Instruction, address: Value, x: Value) -> None:
    require(address.type == POINTER and x.type.lanes > 1, "it must store a vector at one pointer")


def _atomic(item: Instruction, *operands: Value) -> Type:
    _require_detail(item, _ATOMIC_OPERANDS, "load, add, swap or compare_swap")
    _require_types(operands, (POINTER, *[I64] * _ATOMIC_OPERANDS[item.detail]), "its operands")
    return I64


def _local(item: Instruction) -> Type:
    match item.detail:
        case (Type(), int(count)) if count >= 0:
            return POINTER
    raise BrokenRule("its detail must be a type and a constant count")


def _table(item: Instruction) -> Type:
    require(
        all(isinstance(entry, int | str | Function) for entry in item.detail),
        "its entries must be integers, texts or functions",
    )
    return POINTER


def _text(item: Instruction) -> Type:
    require(isinstance(item.detail, str), "its detail must be a text")
    return POINTER


# Control flow. The verifier itself checks what depends on an instruction's surroundings.


def _call(item: Instruction, *arguments: Value) -> Type | None:
    callee = item.detail
    if isinstance(callee, Function):
        require(not isinstance(callee, GridFunction), "a grid function cannot be called")
        parameters = tuple(x.type for x in callee.parameters)
        _require_types(arguments, parameters, f"the arguments of {callee.name!r}")
        return callee.returns
    require(
        isinstance(callee, str) or (isinstance(callee, Value) and callee.type == POINTER),
        "its callee must be a function, a name or a pointer",
    )
    return None if item.result is None else item.result.type


def _loop(item: Instruction, *limits: Value) -> Type:
    _require_types(limits, (I64, I64), "its start and stop")
    require(isinstance(item.detail, int) and item.detail > 0, "its step must be a positive integer")
    return I64


def _cpuid(item: Instruction) -> Type:
    match item.detail:
        case (int(), int(), 0 | 1 | 2 | 3):
            return U32
    raise BrokenRule("its detail must be a leaf, a subleaf and a register from 0 to 3")


def _powers_of_two(least: int, most: int) -> tuple[list[int], str]:
    powers = [1 << n for n in range(least.bit_length() - 1, most.bit_length())]
    return powers, f"a power of two from {least} to {most}"


def _add_atomically(item: Instruction, address: Value, x: Value) -> None:
    is_one_float = x.type.kind == "f" and x.type.lanes == 1
    require(address.type == POINTER and is_one_float, "it must add one float at one pointer")


_ZMM = F32.of(16)  # an AVX-512 register
_HALVES = (_HALF_FORMATS, "float16 or bfloat16")

RULES: dict[str, Rule] = {
    # Arithmetic
    **dict.fromkeys(("add", "sub", "mul", "div", "rem"), _lanewise(2, "fiu")),
    **dict.fromkeys(("shl", "shr"), _lanewise(2, "iu")),
    **dict.fromkeys(("and", "or", "xor"), _lanewise(2, "iub")),
    **dict.fromkeys(COMPARISONS, _lanewise(2, "fiubp", compares=True)),
    **dict.fromkeys(("neg", "abs", "sqrt", "floor", "ceil", "round"), _lanewise(1, "f")),
    "copysign": _lanewise(2, "f"),
    "fma": _lanewise(3, "f"),
    "opaque": _fixed((I64,), I64, "cpu"),
    "fraction": _fixed((_ZMM,), _ZMM, "cpu"),
    "scale": _fixed((_ZMM, _ZMM), _ZMM, "cpu"),
    "dot": Rule(range(3, _UNLIMITED, 2), _dot, "cpu"),
    "dot_halves": Rule([2], _words, "cpu"),
    **dict.fromkeys(("add_halves", "look_up", "pinned"), Rule([1], _words, "cpu")),
    "rough_exp2": _fixed((F32,), F32, "gpu"),
    # Matrix engines
    "matrix_granted": _matrix(0, result=BIT),
    **dict.fromkeys(("matrix_begin", "matrix_end"), _matrix(0)),
    "matrix_zero": _matrix(1),
    **dict.fromkeys(("matrix_load", "matrix_store"), _matrix(1, (POINTER,))),
    "matrix_dot": _matrix(3),
    # Conversions and vectors
    "select": Rule([3], _select),
    "convert": Rule([1], _convert),
    "bitcast": Rule([1], _bitcast),
    "splat": Rule([1], _splat),
    "shuffle": Rule([2], _shuffle),
    "any": Rule([1], _any),
    "vector": Rule(range(2, _UNLIMITED), _vector, "gpu"),
    # Memory
    "local": Rule([0], _local),
    "static_word": _fixed((), POINTER, "cpu"),
    "table": Rule([0], _table),
    "text": Rule([0], _text, "cpu"),
    "offset": Rule([2], _offset),
    "load": Rule([1, 2], _load),
    "store": Rule([2, 3], _store),
    "atomic": Rule([1, 2, 3], _atomic),
    "stream": Rule([2], _stream, "cpu"),
    "claim": _fixed((POINTER,), None, "cpu"),
    "prefetch": _fixed((POINTER,), None, "cpu", ((1, 2, 3), "a cache level from 1 to 3")),
    # Control flow
    "block": _fixed((), None, blocks=1),
    "when": _fixed((BIT,), None, blocks=2),
    "loop": Rule([2], _loop, blocks=1),
    "forever": _fixed((), None, blocks=1),
    "leave": _fixed((), None),
    "return": Rule([0, 1], lambda item, *result: None),
    "call": Rule(range(_UNLIMITED), _call, "cpu"),
    # The state of a CPU
    "pause": _fixed((), None, "cpu"),
    "flush_denormals": _fixed((), None, "cpu"),
    "cpuid": Rule([0], _cpuid, "cpu"),
    "saved_registers": _fixed((), U32, "cpu"),
    # The threads and the memory of a GPU
    "special": _fixed((), I32, "gpu", (_SPECIAL_REGISTERS, "a coordinate of tid or ctaid")),
    "barrier": _fixed((), None, "gpu"),
    "butterfly": _fixed((U32,), U32, "gpu", _powers_of_two(1, WARP // 2)),
    "shared_memory": _fixed((), POINTER, "gpu"),
    "aligned": _fixed((POINTER,), POINTER, "gpu", _powers_of_two(1, WIDEST_ACCESS)),
    "add_atomically": Rule([2], _add_atomically, "gpu"),
    "start_copy": _fixed((POINTER, POINTER, I32), None, "gpu", _powers_of_two(4, WIDEST_ACCESS)),
    "group_copies": _fixed((), None, "gpu"),
    "await_copies": _fixed((), None, "gpu", (range(64), "a count of groups below 64")),
    # Tensor cores
    "load_matrices": _fixed((POINTER,), U32.of(4), "gpu", ((False, True), "whether to transpose")),
    "two_halves": _fixed((F32, F32), U32, "gpu", _HALVES),
    "mma": _fixed((*[U32] * 6, *[F32] * 4), F32.of(4), "gpu", _HALVES),
}
