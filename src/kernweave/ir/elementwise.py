"""The element-wise primitives: which dtypes each takes, and what it means."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernweave.ir.dtypes import INT16
from kernweave.ir.graph import BOOL, COMPLEX64, FLOAT32, DType


@dataclass(frozen=True)
class Elementwise:
    arity: int
    kinds: str  # NumPy's letters for the dtypes it accepts; V is a narrow type that it lacks
    reference: Callable[..., np.ndarray]
    result: DType | None = None  # where it is not the operands' dtype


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


ELEMENTWISE = {
    "add": Elementwise(2, "fiu", np.add),
    "sub": Elementwise(2, "fiu", np.subtract),
    "mul": Elementwise(2, "fiu", np.multiply),
    "div": Elementwise(2, "fiu", _divide),
    "rem": Elementwise(2, "fiu", np.fmod),
    "pow": Elementwise(2, "fiu", _power),
    "max": Elementwise(2, "fiub", np.maximum),
    "min": Elementwise(2, "fiub", np.minimum),
    "neg": Elementwise(1, "fi", np.negative),
    "abs": Elementwise(1, "fiu", np.abs),
    "sqrt": Elementwise(1, "f", np.sqrt),
    "exp": Elementwise(1, "f", np.exp),
    "log": Elementwise(1, "f", np.log),
    "erf": Elementwise(1, "f", _erf),
    "tanh": Elementwise(1, "f", np.tanh),
    "sin": Elementwise(1, "f", np.sin),
    "cos": Elementwise(1, "f", np.cos),
    "floor": Elementwise(1, "f", np.floor),
    "ceil": Elementwise(1, "f", np.ceil),
    "round": Elementwise(1, "f", np.rint),
    "and": Elementwise(2, "iub", np.bitwise_and),
    "or": Elementwise(2, "iub", np.bitwise_or),
    "xor": Elementwise(2, "iub", np.bitwise_xor),
    "shr": Elementwise(2, "iu", np.right_shift),  # by less than the type's width
    "shl": Elementwise(2, "iu", np.left_shift),  # likewise
    "not": Elementwise(1, "iub", np.invert),
    "eq": Elementwise(2, "fiub", np.equal, BOOL),
    "lt": Elementwise(2, "fiu", np.less, BOOL),
    "le": Elementwise(2, "fiu", np.less_equal, BOOL),
    "select": Elementwise(3, "fiubcV", np.where),
    # Complex numbers are only moved, split and joined. Frontends spell out their arithmetic.
    "real": Elementwise(1, "c", np.real, FLOAT32),
    "imag": Elementwise(1, "c", np.imag, FLOAT32),
    "complex": Elementwise(2, "f", _complex, COMPLEX64),
    # A quantised code less its zero point. Both have at most 8 bits.
    "centre": Elementwise(2, "iuV", lambda a, b: a.astype(INT16) - b.astype(INT16), INT16),
    "bitcast": Elementwise(1, "fiu", np.asarray),  # to another type of the same size
    # The interpreter converts every result to its node's dtype, which is all these two do.
    "cast": Elementwise(1, "fiubV", np.asarray),
    "copy": Elementwise(1, "fiubcV", np.asarray),  # a value that must exist in memory
}

# Each reduction's element-wise step.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def identity_of(reduction: str, dtype: np.dtype[np.generic]) -> float:
    """The result of reducing nothing."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    if dtype.kind == "b":
        return reduction == "min"
    limits = np.iinfo(dtype.name)
    return int(limits.min if reduction == "max" else limits.max)
