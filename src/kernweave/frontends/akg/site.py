"""One op of a description, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.symbolic import Dim
from kernweave.frontends.akg.attributes import given
from kernweave.frontends.akg.description import Op, Tensor
from kernweave.ir.builder import Builder
from kernweave.ir.graph import DType, Node
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.json_fields import Field

_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"


def dtype_of(tensor: Tensor) -> DType:
    if tensor.dtype not in _DTYPES.split():
        problem = f"{tensor.dtype!r} is not one of {', '.join(_DTYPES.split())}"
        tensor.place["data_type"].fail(problem)
    return np.dtype(tensor.dtype)


def same_but_for_ones(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Compares shapes without their axes of size 1, as files spell a scalar `[]` or `[1]`."""
    return [n for n in a if n != 1] == [n for n in b if n != 1]


def constant(b: Builder, value: Field, dtype: DType) -> Node:
    number = value.value if isinstance(value.value, bool) else value.number()
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        if not limits.min <= number <= limits.max or number != int(number):
            value.expect(f"a value that {dtype} can hold")
    try:
        return b.constant(number, dtype)
    except OverflowError:
        value.expect(f"a value that {dtype} can hold")


@dataclass(frozen=True)
class Site:
    """What a converter gets: a builder `b`, and one op's operands, attrs and declared result."""

    b: Builder
    op: Op
    values: list[Node | None]  # of the operands; None for a constant

    @property
    def shape(self) -> tuple[int, ...]:
        """The declared shape of the result."""
        return self.op.results[0].shape

    @property
    def dtype(self) -> DType:
        return dtype_of(self.op.results[0])

    def takes(self, *counts: int) -> None:
        """Checks that the op has one of these numbers of operands."""
        wanted = " or ".join(map(str, counts))
        check(len(self.values) in counts, f"takes {wanted} operands, not {len(self.values)}")

    def operand(self, position: int, like: DType | None = None) -> Node:
        """Returns an operand. A constant takes the dtype `like`, if one is given."""
        check(position < len(self.values), f"operand {position} is missing")
        tensor, node = self.op.operands[position], self.values[position]
        if node is not None:
            return node
        assert tensor.value is not None
        declared = dtype_of(tensor)
        number = constant(self.b, tensor.value, declared if like is None else like)
        return number if tensor.shape == (1,) else self.b.broadcast(number, tensor.shape)

    def __getitem__(self, position: int) -> Node:
        return self.operand(position)

    def alike(self, first: int = 0) -> list[Node]:
        """Returns the operands from `first` on, which have to share a dtype."""
        dtypes = list(dict.fromkeys(x.dtype for x in self.values[first:] if x is not None))
        check(len(dtypes) < 2, f"operands must share a dtype, not {' and '.join(map(str, dtypes))}")
        like = dtypes[0] if dtypes else self[first].dtype
        return [self.operand(position, like) for position in range(first, len(self.values))]

    def attr(self, name: str, default: Any = None, operand: int | None = None) -> Field:
        """Returns an attr, which is required unless it has a default.

        Version 2 of the format passes some attrs as constants, at the position `operand`.
        """
        if operand is not None and operand < len(self.values):
            value = self.op.operands[operand].value
            if value is None:
                raise UnsupportedError(f"a {name} that is not a constant")
            return value
        if (found := given(self.op, name)) is not None:
            return found
        check(default is not None, f"the attr {name!r} is missing")
        return Field(default, self.op.place.label, ModelError, self.op.place.path)

    def integers(self, name: str, default: Any = None, operand: int | None = None) -> list[int]:
        found = self.attr(name, default, operand)
        return [x.integer() for x in (found.elements() if type(found.value) is list else [found])]

    def integer(self, name: str, default: int | None = None, operand: int | None = None) -> int:
        values = self.integers(name, default, operand)
        check(len(values) == 1, f"{name} must be one number, not {values}")
        return values[0]

    def check_dst_type(self) -> None:
        named = self.attr("dst_type", self.dtype.name).value
        agrees = not isinstance(named, str) or named.lower() == self.dtype.name
        check(agrees, f"dst_type is {named}, but its result is declared {self.dtype}")


Converter: TypeAlias = Callable[[Site], Node]
