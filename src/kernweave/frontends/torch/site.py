"""One ATen operator, as its converter sees it.

A converter takes a `Site` and then the operator's own arguments. Tensors arrive as nodes and
symbolic integers as sizes. PyTorch has already inferred each result's type and shape, and the
importer casts to that type. Only the converters in complex_numbers.py see a `Complex`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.symbolic import Expr, Shape
from kernweave.frontends.torch.sizes import Sizes
from kernweave.frontends.torch.tensors import part_dtype_of
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.lowerings.narrow_floats import widened
from kernweave.support.errors import UnsupportedError

Converter: TypeAlias = Callable[..., Any]  # which returns a value, or a list of them


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as two real ones. Only a model's inputs and outputs interleave them."""

    real: Node
    imag: Node


def split_complex(b: Builder, x: Node) -> Node | Complex:
    """Returns a stored tensor as converters take it."""
    return Complex(b.apply("real", x), b.apply("imag", x)) if x.dtype.kind == "c" else x


def nodes_in(value: Node | Complex) -> list[Node]:
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def mapped(change: Callable[[Node], Node], value: Any) -> Any:
    """Changes a tensor, or both parts of a complex one. A number stays as it is."""
    if isinstance(value, Complex):
        return Complex(change(value.real), change(value.imag))
    return change(value) if isinstance(value, Node) else value


@dataclass
class Site:
    """What a converter gets: a builder `b`, and the type and shape of the operator's result."""

    b: Builder
    sizes: Sizes
    node: Any  # of the FX graph

    @property
    def example(self) -> Any:
        """The first result, as a tensor without values."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, list | tuple) else value

    @property
    def dtype(self) -> DType:
        """The type of the first result, or of its parts if it is complex."""
        return part_dtype_of(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self.example)

    def wants(self, position: int) -> bool:
        """Returns whether the program uses this one of the operator's results."""
        return any(user.args[1] == position and user.users for user in self.node.users)

    def stored(self, value: Any, dtype: DType | None = None) -> Node:
        """Returns a tensor or a number as a node of the given type, or else of the result's."""
        b, dtype = self.b, self.dtype if dtype is None else dtype
        if isinstance(value, Expr):
            value = b.sizes(value)
        if isinstance(value, Node):
            return b.cast(value, dtype)
        with np.errstate(all="ignore"):
            return b.constant(np.asarray(value).astype(dtype))

    def operand(self, value: Any, dtype: DType | None = None, exact: bool = False) -> Node:
        """Does what `stored` does, but for arithmetic, in which narrow floats become float32.

        A discontinuous operator has to set `exact`, so that it sees its operands as they were
        rounded.
        """
        dtype = self.dtype if dtype is None else dtype
        if dtype in NARROW_FLOATS:
            self.b.narrow_origins |= dict.fromkeys(self.b.origins, dtype)
            dtype = FLOAT32
        if isinstance(value, Node):
            value = widened(self.b, value, exact)
        return self.stored(value, dtype)


def promoted(compute: Callable[..., Node], exact: bool = False) -> Converter:
    """Returns a converter that calls `compute` with a builder and operands of the result's type."""
    return lambda s, *values: compute(s.b, *(s.operand(x, exact=exact) for x in values))


def primitive(op: str, exact: bool = False) -> Converter:
    return promoted(lambda b, *operands: b.apply(op, *operands), exact)


def named(names: str, converter: Converter) -> dict[str, Converter]:
    """Returns table entries that give one converter to each of the space-separated names."""
    return dict.fromkeys(names.split(), converter)


def fixed(values: Sequence[Any], what: str) -> tuple[int, ...]:
    """Returns the values, after checking that none is symbolic. `what` names them in the error."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError(f"{what} that is not constant")
    return tuple(values)
