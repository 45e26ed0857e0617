"""A tensor as a sum of scaled tensors, whose constants are multiplied out while compiling."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kernweave.ir.builder import (
    EAGER_ELEMENTS,
    Builder,
)
from kernweave.ir.graph import FLOAT32, DType, Node

# Between these, no factor vanishes or overflows.
_LEAST_FACTOR, _GREATEST_FACTOR = 1e-30, 1e20
_MOST_STEPS = 2**14  # Parts of a sum that are this large can cancel to a thousandth of a step.


@dataclass(frozen=True)
class Codes:
    """Bytes and their zero point."""

    node: Node
    zero: float


@dataclass(frozen=True)
class Term:
    """The tensor `(values - offset) * factor`."""

    values: Node  # float32, in the new graph
    stage: int
    factor: np.ndarray
    offset: float = 0
    codes: Codes | None = None  # if `values - offset` is these less their zero point
    bound: float = 0  # on the size of `values`, if the file's arithmetic on them may be exact


@dataclass(frozen=True)
class Sum:
    """A tensor as a sum of scaled tensors and a constant. The constants broadcast to its shape."""

    terms: tuple[Term, ...]
    constant: np.ndarray
    may_fold: bool  # whether all terms are whole numbers, or have rounding errors of their own

    def times(self, factor: np.ndarray) -> Sum:
        terms = tuple(replace(x, factor=x.factor * factor) for x in self.terms)
        return Sum(terms, self.constant * factor, self.may_fold)

    def plus(self, other: Sum) -> Sum:
        may_fold = self.may_fold and other.may_fold
        return Sum(self.terms + other.terms, self.constant + other.constant, may_fold)

    def emitted(self, b: Builder) -> Node:
        """Returns the sum as one multiply-add for each term."""
        offsets, like = sum(term.factor * term.offset for term in self.terms), self.terms[0].values
        result = loaded(b, self.constant - offsets, like)
        # The latest operand comes first, so that all the work joins the kernel that makes it.
        for term in sorted(self.terms, key=lambda term: -term.stage):
            result = b.apply("fma", term.values, loaded(b, term.factor, like), result)
        return result

    @property
    def unchanged_codes(self) -> Codes | None:
        """The codes, if the sum rounds to just those less their zero point."""
        first, *others = self.terms
        is_unchanged = (np.abs(first.factor - 1) < 1e-3).all() and not self.constant.any()
        return first.codes if is_unchanged and not others else None

    @property
    def is_safe(self) -> bool:
        sizes = [np.abs(x.factor) for x in self.terms]
        fit = all(((x == 0) | ((x > _LEAST_FACTOR) & (x < _GREATEST_FACTOR))).all() for x in sizes)
        parts = sum(np.abs(x.factor) * (x.bound + abs(x.offset)) for x in self.terms)
        steps = np.abs(self.constant) + parts
        # Constants along different axes would multiply out to one as large as the tensor.
        is_small = steps.size <= EAGER_ELEMENTS
        return self.may_fold and fit and is_small and bool((steps < _MOST_STEPS).all())


def loaded(b: Builder, values: np.ndarray | float, like: Node, dtype: DType = FLOAT32) -> Node:
    """Returns a constant of the shape of `like`, which kernels read from memory."""
    array = np.asarray(values).astype(dtype)
    if array.size != 1:
        return b.broadcast(b.constant(array), like.shape)
    number = b.emit(
        "constant", data=array.tobytes(), dtype=dtype, shape=(1,) * like.rank, loaded=True
    )
    return b.broadcast(number, like.shape)
