"""Maps indices through views, so that a kernel can read a view straight from its base tensor."""

from __future__ import annotations

from functools import lru_cache

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    Symbol,
    at_least,
    coefficient,
    dense_strides,
    nesting,
    product,
    ravel,
    total,
    unravel,
)
from kernweave.ir.graph import Node
from kernweave.ir.registry import is_view

# The most layers of division in one address. A chain of reshapes and transposes would otherwise
# make an address grow exponentially.
MAX_NESTING = 4


def index_symbols(shape: Shape, prefix: str = "i") -> list[Symbol]:
    return [Symbol(f"{prefix}{axis}", extent=size) for axis, size in enumerate(shape)]


@lru_cache(maxsize=1 << 10)
def generic_index(shape: Shape) -> Shape:
    """Returns an index of symbols, which stands for any element of the shape."""
    return tuple(0 if symbol.extent == 1 else symbol.expr for symbol in index_symbols(shape))


@lru_cache(maxsize=1 << 12)
def reshape_index(index: Shape, old: Shape, new: Shape) -> Shape:
    """Returns the same element's index under another shape.

    Axes that keep their size keep their index.
    """
    result: Shape = ()
    while old and new:
        # The shortest runs of leading axes that hold equally many elements.
        runs = ((i, j) for i in range(1, len(old) + 1) for j in range(1, len(new) + 1))
        i, j = next(
            ((i, j) for i, j in runs if product(old[:i]) == product(new[:j])), (len(old), len(new))
        )
        result += unravel(ravel(index[:i], old[:i]), new[:j])
        index, old, new = index[i:], old[i:], new[j:]
    return result + (0,) * len(new)


def operand_index(view: Node, index: Shape) -> Shape:
    """Returns the index in the view's operand of the element that the view has at `index`."""
    shape = view.inputs[0].shape
    if view.op == "reshape":
        return reshape_index(index, view.shape, shape)
    if view.op == "transpose":
        return tuple(index[view.attrs["perm"].index(axis)] for axis in range(view.rank))
    if view.op == "broadcast":
        return tuple(0 if size == 1 else i for i, size in zip(index, shape, strict=True))
    if view.op == "stretch":  # The step is 0 along an axis whose size turns out to be 1.
        sizes = zip(index, shape, view.shape, strict=True)
        return tuple(i if old == new else i * at_least(old, 2) for i, old, new in sizes)
    axes = zip(view.attrs["starts"], view.attrs["steps"], index, strict=True)
    return tuple(start + step * i for start, step, i in axes)


def view_chain(node: Node) -> tuple[Node, list[Node]]:
    """Returns the tensor that `node` is a view of, and the views between, outermost first.

    A view of a constant counts as a constant of its own, unless it is a broadcast.
    """
    views = []
    while is_view(node) and (node.op == "broadcast" or not node.static):
        views.append(node)
        node = node.inputs[0]
    return node, views


def base_of(node: Node) -> Node:
    """Returns the tensor that the node is a view of, or the node itself if it is no view."""
    return view_chain(node)[0] if is_view(node) else node


def resolve(node: Node, index: Shape) -> tuple[Node, Shape]:
    """Follows an element through any views, and returns the tensor and index that hold it."""
    base, views = view_chain(node)
    for view in views:
        index = operand_index(view, index)
    return base, index


def view_nesting(node: Node) -> int:
    """Counts the layers of division that it takes to find a view's element in its base."""
    return nesting(resolve(node, generic_index(node.shape))[1]) if is_view(node) else 0


def follow_forward(node: Node, base_index: Shape) -> Shape | None:
    """Returns where an element of the base appears in the view `node`.

    The result is None after a slice, broadcast or stretch, where it may appear never or often.
    """
    index = base_index
    for view in reversed(view_chain(node)[1]):
        if view.op == "reshape":
            index = reshape_index(index, view.inputs[0].shape, view.shape)
        elif view.op == "transpose":
            index = tuple(index[axis] for axis in view.attrs["perm"])
        else:
            return None
    return index


def offset_of(index: Shape, strides: Shape) -> Dim:
    return total(i * stride for i, stride in zip(index, strides, strict=True))


def element_steps(node: Node, strides: Shape | None = None) -> list[Dim | None]:
    """Returns the distance in memory between neighbours along each axis, or None where it varies.

    `strides` are those of the tensor that `node` is a view of, which is dense by default.
    """
    base, index = resolve(node, generic_index(node.shape))
    offset = offset_of(index, strides or dense_strides(base.shape))
    return [coefficient(offset, symbol) for symbol in index_symbols(node.shape)]
