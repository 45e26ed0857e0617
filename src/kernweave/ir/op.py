"""The record that defines a primitive op, and the helpers that such definitions share."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from kernweave.contract.symbolic import Dim, Shape
from kernweave.ir.graph import DType, Node

Typed: TypeAlias = tuple[DType, Shape]
Sizes: TypeAlias = tuple[int, ...]
Array: TypeAlias = np.ndarray


class Kind(enum.Enum):
    """How an op's elements are produced, which decides how it fuses."""

    LEAF = enum.auto()  # The tensor is already in memory, as an input or a constant is.
    GENERATED = enum.auto()  # Any kernel can compute an element from its index and the sizes.
    ELEMENTWISE = enum.auto()  # Each element comes from the operands' elements at the same index.
    VIEW = enum.auto()  # It only changes the index, so it folds into its readers' addresses.
    MOVE = enum.auto()  # Each element is picked from an operand at run time, and is not changed.
    FORMAT = enum.auto()  # It converts small blocks to or from a narrow number format.
    REDUCTION = enum.auto()
    STRUCTURED = enum.auto()  # It has loops of its own, and so a generator of its own.
    CONTROL = enum.auto()  # It runs between native calls, and so ends a segment.


@dataclass(frozen=True)
class Op:
    """Everything that the compiler knows about a primitive, except how to generate its code.

    `rule(*inputs, **attrs)` checks the input nodes and returns the result's dtype and shape.
    `meaning(shape, *arrays, **attrs)` computes the result in NumPy, with all sizes made concrete.
    The remaining fields are traits, which passes ask for instead of listing ops by name.
    """

    name: str
    kind: Kind
    rule: Callable[..., Typed]
    meaning: Callable[..., Array]
    _: KW_ONLY
    # Whether it is computed while compiling when all of its operands are constants.
    folds: bool = True
    # Whether it asks for each element of an operand at most once. The operand's producer may then
    # be computed on demand, without being stored.
    reads_once: bool = False
    # The operands that a CPU kernel reads through the addresses of their rows. A copy is inserted
    # if such an operand is not in memory with a dense last axis.
    dense_operands: tuple[int, ...] = ()
    # Whether each element is final when it is first stored, so that later ops can fuse into it.
    takes_epilogue: bool = True
    # Whether its result is the update of an input, of which it writes only the part that changes.
    writes_in_place: bool = False
    # Whether it is a second result of its first operand's op, whose kernel then computes both.
    is_second_result: bool = False
    # Whether it checks indices that come from a tensor, and so can make a call fail.
    checks_indices: bool = False
    # The tensors of which it reads or writes only a part, each with the elements of that part.
    touches: Callable[[Node], dict[Node, Dim]] = lambda node: {}
    # Whether it multiplies its first operand by its second, which in a trained layer is constant.
    is_product: bool = False
    # Whether the node's generator takes the target's best integer micro-kernel, of whatever type.
    picks_integer_kernel: Callable[[Node], bool] = lambda node: False
    # Whether storing a result is cheaper than computing it a second time.
    is_costly: bool = False
    # Whether a tiny change of an operand can make the result jump, as in rounding or sorting.
    is_discontinuous: bool = False
    # The operand whose zeros the result is sensitive to, such as a divisor.
    singular_operand: int | None = None


class IndexOutOfRange(Exception):
    """Raised by a meaning, with the index and the size of its axis."""


def check_range(index: Array, size: int) -> None:
    """Checks indices that come from a tensor. Negative ones count from the end."""
    wrong = index[(index < -size) | (index >= size)]
    if wrong.size:
        raise IndexOutOfRange(int(wrong.flat[0]), size)


def replace_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """Returns the shape with `sizes`, which may be none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def widened(x: Array) -> Array:
    """Returns floats as float64, so that the interpreter sums more accurately than the kernels."""
    return x.astype(np.float64) if "float" in x.dtype.name else x
