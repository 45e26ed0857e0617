"""The element-wise ops. All operands of one have the same shape, and nearly always one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernweave.ir.dtypes import INT16
from kernweave.ir.graph import BOOL, COMPLEX64, FLOAT32, DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import ModelError, check


@dataclass(frozen=True, kw_only=True)
class Elementwise(Op):
    arity: int
    dtype_kinds: str  # NumPy's letters for the dtypes that it accepts; V is a narrow type
    reference: Callable[..., Array]  # its meaning, as a function of the operands alone


def _op(
    name: str,
    arity: int,
    dtype_kinds: str,
    reference: Callable[..., Array],
    result: DType | None = None,
    **traits: Any,
) -> Elementwise:
    """`result` is given only where it is not the operands' dtype."""

    def rule(*inputs: Node, to: DType | None = None, **marks: object) -> Typed:
        check(len(inputs) == arity, f"takes {arity} operands, not {len(inputs)}")
        values = inputs[1:] if name == "select" else inputs
        check(name != "select" or inputs[0].dtype == BOOL, "the condition must be bool")
        dtype = values[0].dtype
        # Nearly every node passes through here, so messages are formatted only on failure.
        if any(x.dtype != dtype for x in values):
            found = " and ".join(str(x.dtype) for x in values)
            raise ModelError(f"operands must share a dtype, not {found}")
        if dtype.kind not in dtype_kinds:
            raise ModelError(f"{name} is not defined for {dtype}")
        if any(x.shape != inputs[0].shape for x in inputs):
            raise ModelError(f"shapes differ: {inputs}")
        return next(x for x in (result, to, dtype) if x is not None), inputs[0].shape

    def meaning(out: Sizes, *arrays: Array, **attrs: Any) -> Array:
        return arrays[0].view(attrs["to"]) if name == "bitcast" else reference(*arrays)

    traits |= {"arity": arity, "dtype_kinds": dtype_kinds, "reference": reference}
    return Elementwise(name, Kind.ELEMENTWISE, rule, meaning, reads_once=True, **traits)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round toward zero, and give 0 for a zero divisor."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    # A negative power of an integer truncates to zero, except for 1 and -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _erf(a: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, a.ravel().tolist()), np.float64, a.size).reshape(a.shape)


def _complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    return np.stack([real, imag], -1).astype(FLOAT32, order="C").view(COMPLEX64)[..., 0]


OPS = [
    _op("add", 2, "fiu", np.add),
    _op("sub", 2, "fiu", np.subtract),
    _op("mul", 2, "fiu", np.multiply),
    _op("fma", 3, "f", lambda a, b, c: a.astype(np.float64) * b + c),  # may round once or twice
    _op("div", 2, "fiu", _divide, singular_operand=1),
    _op("rem", 2, "fiu", np.fmod, is_discontinuous=True),
    _op("pow", 2, "fiu", _power, is_costly=True, singular_operand=0),
    _op("max", 2, "fiub", np.maximum),
    _op("min", 2, "fiub", np.minimum),
    _op("neg", 1, "fi", np.negative),
    _op("abs", 1, "fiu", np.abs),
    _op("sqrt", 1, "f", np.sqrt, singular_operand=0),
    _op("exp", 1, "f", np.exp, is_costly=True),
    _op("log", 1, "f", np.log, is_costly=True, singular_operand=0),
    _op("erf", 1, "f", _erf, is_costly=True),
    _op("tanh", 1, "f", np.tanh, is_costly=True),
    _op("sin", 1, "f", np.sin, is_costly=True),
    _op("cos", 1, "f", np.cos, is_costly=True),
    _op("floor", 1, "f", np.floor, is_discontinuous=True),
    _op("ceil", 1, "f", np.ceil, is_discontinuous=True),
    _op("round", 1, "f", np.rint),
    _op("and", 2, "iub", np.bitwise_and),
    _op("or", 2, "iub", np.bitwise_or),
    _op("xor", 2, "iub", np.bitwise_xor),
    _op("shr", 2, "iu", np.right_shift),  # by less than the type's width
    _op("shl", 2, "iu", np.left_shift),  # likewise
    _op("not", 1, "iub", np.invert),
    _op("eq", 2, "fiub", np.equal, BOOL),
    _op("lt", 2, "fiu", np.less, BOOL),
    _op("le", 2, "fiu", np.less_equal, BOOL),
    _op("select", 3, "fiubcV", np.where),
    # Complex numbers are only moved, split and joined. Frontends spell out their arithmetic.
    _op("real", 1, "c", np.real, FLOAT32),
    _op("imag", 1, "c", np.imag, FLOAT32),
    _op("complex", 2, "f", _complex, COMPLEX64),
    # A quantised code less its zero point. Both have at most 8 bits.
    _op("centre", 2, "iuV", lambda a, b: a.astype(INT16) - b.astype(INT16), INT16),
    _op("bitcast", 1, "fiu", np.asarray),  # to another type of the same size
    # The interpreter converts every result to its node's dtype, which is all these two do.
    _op("cast", 1, "fiubV", np.asarray),
    _op("copy", 1, "fiubcV", np.asarray, folds=False),  # a value that must exist in memory
]
ELEMENTWISE = {op.name: op for op in OPS}

# Each reduction's element-wise step.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def identity_of(reduction: str, dtype: np.dtype[np.generic]) -> float:
    """Returns the result of reducing no elements."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    if dtype.kind == "b":
        return reduction == "min"
    limits = np.iinfo(dtype.name)
    return int(limits.min if reduction == "max" else limits.max)
