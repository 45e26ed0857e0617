"""The builder, which is the only way to make nodes.

Each new node is type-checked, simplified, folded if it is a small constant, and shared with an
equal one. So every frontend and every pass yields a canonical graph without a clean-up step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract.signature import Requirement, ValueSymbol
from kernweave.contract.symbolic import (
    Dim,
    Shape,
    Symbol,
    estimate,
    is_nonnegative,
    product,
    terms_of,
)
from kernweave.ir.broadcasting import Broadcasting
from kernweave.ir.dtypes import BFLOAT16, INT8, NIBBLES, limits_of
from kernweave.ir.graph import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    Graph,
    Measured,
    Node,
    Weight,
    ancestors,
)
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import check_foldable, static_value
from kernweave.ir.op import Kind
from kernweave.ir.origin import Origin, joined_labels
from kernweave.ir.registry import OPS, is_elementwise, is_structured, is_view, op_of
from kernweave.ir.size_folding import fold_sizes, has_symbols, known_sizes
from kernweave.support.errors import InputError, ModelError, UnsupportedError, check, memory_to
from kernweave.support.limits import MOST_FOLDED_ELEMENTS, MOST_PARTS, check_limit, check_shape

# Larger constant expressions stay unevaluated until their weights are written.
EAGER_ELEMENTS = 1 << 13
FEWEST_WEIGHTS = 256  # that make a layer worth storing or multiplying in a narrow type
_OUTERMOST = "$"  # the prefix of a builder that is not for a branch or a loop body


def scalar_of(node: Node) -> float | None:
    """Returns the value of a constant whose elements are all one number, and otherwise None."""
    base = base_of(node)
    if base.op == "constant" and base.size == 1:
        value: float = static_value(base).item()
        return value
    return None


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast" else node


def with_views(b: Builder, x: Node, views: Sequence[Node]) -> Node:
    """Applies to `x` the views that `view_chain` found over another tensor of its shape."""
    for view in reversed(views):
        x = b.emit(view.op, x, **view.attrs)
    return x


def _may_stay_unfolded(node: Node) -> bool:
    """Tells whether the builder has to note a constant, to know what else it must not fold."""
    if not node.static or isinstance(node.attrs.get("data"), bytes):
        return False
    return FEWEST_WEIGHTS <= estimate(node.size) <= EAGER_ELEMENTS


def _complexity(size: Dim) -> int:
    return sum(len(atom.key) for atoms, _ in terms_of(size) for atom in atoms)


class Builder:
    """Makes the nodes of one graph. `emit` makes any op, and the other methods are shorthands."""

    def __init__(self, prefix: str = _OUTERMOST, broadcasting: Broadcasting | None = None) -> None:
        self.broadcasting = broadcasting or Broadcasting()
        self.prefix = prefix  # keeps the symbols that it invents apart from other builders'
        self._nested = 0
        self.measurements: dict[str, Measured] = {}
        self.origins: tuple[Origin, ...] = ()  # stamped on each new node
        self.inputs: dict[str, Node] = {}
        self.requirements: dict[tuple[Dim, str], Requirement] = {}
        self.value_symbols: dict[str, ValueSymbol] = {}
        self.narrow_origins: dict[Origin, DType] = {}
        self._nodes: dict[Any, Node] = {}
        self._unfolded: set[Node] = set()  # small constant expressions that are kept as they are

    def graph(self, outputs: dict[str, Node]) -> Graph:
        requirements = tuple(self.requirements.values())
        graph = Graph(self.inputs, outputs, requirements, tuple(self.value_symbols.values()))
        return replace(graph, narrow_origins=self.narrow_origins, measured=self.measurements)

    @contextmanager
    def attributed_to(self, origins: tuple[Origin, ...]) -> Iterator[None]:
        """Gives these origins to the nodes that are made inside the block."""
        outer, self.origins = self.origins, origins
        try:
            yield
        finally:
            self.origins = outer

    def emit(self, op: str, *inputs: Node, **attrs: Any) -> Node:
        """Returns a node for the op. It may be an existing one, or a simpler one of equal value."""
        key = (op, inputs, tuple(sorted(attrs.items())))
        if (known := self._nodes.get(key)) is not None:
            return known
        dtype, shape = OPS[op].rule(*inputs, **attrs)
        check_shape(shape)
        static = OPS[op].folds and all(x.static for x in inputs)
        static = static and not has_symbols((shape, *attrs.values()))
        node = Node(op, inputs, attrs, dtype, shape, self.origins, static)
        node = self._nodes[key] = self._simplified(node) or self._folded(node) or node
        return node

    def _repeat(self, old: Node, inputs: tuple[Node, ...]) -> Node:
        """Does what `emit` would, for a node whose operands look as they did when it was made."""
        node = Node(old.op, inputs, old.attrs, old.dtype, old.shape, self.origins, old.static)
        return self._nodes.setdefault((old.op, inputs, tuple(sorted(old.attrs.items()))), node)

    def adopt(self, constant: Node) -> Node:
        """Copies a constant expression from another graph into this one."""
        new: dict[Node, Node] = {}
        for node in ancestors([constant]):
            new[node] = self.emit(node.op, *(new[x] for x in node.inputs), **node.attrs)
        return new[constant]

    def _folded(self, node: Node) -> Node | None:
        """Computes a small constant or a piece of shape arithmetic now, if the node is one."""
        if not node.static:
            sizes = None if node.op == "copy" else fold_sizes(node)
            return None if sizes is None else self.sizes(sizes, node.dtype)
        size = estimate(node.size)
        if size > MOST_FOLDED_ELEMENTS and not is_view(node):
            check_foldable(node)
        small, expands = size <= EAGER_ELEMENTS, node.op == "broadcast" and size != 0
        is_weight = isinstance(node.attrs.get("data"), Weight)
        if small and size >= FEWEST_WEIGHTS and (is_weight or self._unfolded & set(node.inputs)):
            self._unfolded.add(node)
            return None
        if node.op == "constant" or expands or not small:
            return None
        try:
            return self.constant(static_value(node))
        except InputError as error:  # The frontend will name the node itself.
            raise ModelError(str(error).removeprefix(f"{node.where}: ")) from None

    def _simplified(self, node: Node) -> Node | None:
        """Applies the rewrites that change no value, not even NaN or the sign of a zero."""
        if not node.inputs:
            return None
        op, x = node.op, node.inputs[0]
        if op in ("reshape", "broadcast", "pad") and node.shape == x.shape:
            return x
        if op in ("reshape", "broadcast") and x.op == op:
            return self.emit(op, x.inputs[0], shape=node.shape)
        if op == "transpose":
            return self._simplified_transpose(x, node.attrs["perm"], node.shape)
        if op == "slice" and node.shape == x.shape and set(node.attrs["steps"]) <= {1}:
            return x
        if op in ("reshape", "slice") and x.op == "broadcast" and x.inputs[0].size == 1:
            return self.broadcast(self.reshape(x.inputs[0], ()), node.shape)
        if is_structured(node) and node.size == 0:
            return self.broadcast(self.constant(0, node.dtype), node.shape)
        if op == "concat" and len(node.inputs) == 1:
            return x
        if op == "reduce" and node.shape == x.shape:
            return x
        if op == "cast" and node.dtype == x.dtype:
            return x
        if op == "centre" and scalar_of(node.inputs[1]) == 0:
            return self.cast(x, node.dtype)
        if op in ("real", "imag") and x.op == "complex":
            return x.inputs[op == "imag"]
        if op == "select" and scalar_of(x) is not None:
            return node.inputs[1 if scalar_of(x) else 2]
        if op in ("mul", "div", "pow") and scalar_of(node.inputs[1]) == 1:
            return x
        if op in ("add", "mul") and unbroadcast(x).static > unbroadcast(node.inputs[1]).static:
            return self.emit(op, node.inputs[1], x)
        if is_elementwise(node) and op != "copy":
            # Work on the small operands, and broadcast the result.
            small = [unbroadcast(operand) for operand in node.inputs]
            joint = tuple(
                size if any(operand.shape[axis] != 1 for operand in small) else 1
                for axis, size in enumerate(node.shape)
            )
            if joint != node.shape:
                inner = self.emit(op, *(self.broadcast(s, joint) for s in small), **node.attrs)
                return self.broadcast(inner, node.shape)
        return None

    def _simplified_transpose(self, x: Node, perm: tuple[int, ...], shape: Shape) -> Node | None:
        if x.op == "transpose":
            return self.transpose(x.inputs[0], [x.attrs["perm"][axis] for axis in perm])
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.op == "broadcast":
            return self.broadcast(self.transpose(x.inputs[0], perm), shape)
        return None

    def require(self, left: Dim, relation: str, right: Dim, reason: str) -> None:
        """Demands `left == right` or `left >= right`.

        The check is made now if that is possible, and otherwise for each new set of input shapes.
        """
        gap = 0 if left == right else left - right
        if gap == 0 or (relation == ">=" and is_nonnegative(gap)):
            return
        impossible = is_nonnegative(-gap - 1) or (relation == "==" and is_nonnegative(gap - 1))
        check(not impossible, f"{reason}: needs {left} {relation} {right}")
        if relation == "==" and self.broadcasting.is_about_joint_size(left, right):
            if self.prefix == _OUTERMOST:
                self.broadcasting.settle(left, right)
            # Frontends merge the like-named axes of an equation, and these have to stay apart.
            self.require(left, ">=", right, reason)
            self.require(right, ">=", left, reason)
            return
        reason = f"{joined_labels(self.origins)}: {reason}"
        self.requirements.setdefault((gap, relation), Requirement(left, relation, right, reason))

    def agree(self, sizes: Sequence[Dim], reason: str) -> Dim:
        """Requires several sizes to be equal, and returns the one with the simplest formula."""
        sizes = list(dict.fromkeys(sizes))
        simplest = min(sizes, key=_complexity) if sizes[1:] else sizes[0]
        for size in sizes:
            self.require(size, "==", simplest, reason)
        return simplest

    def input(self, name: str, dtype: DType, shape: Shape) -> Node:
        self.inputs[name] = self.emit("input", name=name, dtype=dtype, shape=shape)
        return self.inputs[name]

    def constant(self, value: Any, dtype: DType | None = None) -> Node:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        return self.weight(lambda: array, array.dtype, array.shape)

    def weight(
        self,
        load: Callable[[], np.ndarray],
        dtype: DType,
        shape: tuple[int, ...],
        digest: bytes | None = None,
        read_rows: Callable[[slice], np.ndarray] | None = None,
    ) -> Node:
        """Returns a constant. If it is large, `load` is called only when its values are needed."""
        check_shape(shape)
        small = math.prod(shape) <= EAGER_ELEMENTS
        data = load().tobytes() if small else Weight(load, digest, read_rows)
        return self.emit("constant", data=data, dtype=dtype, shape=shape)

    def kept_as_stored(self, x: Node) -> Node:
        """Returns small constant weights in a form that, like large ones, is not folded.

        A pass can then still find the codes behind a layer's dequantised weights.
        """
        is_small = x.op == "constant" and isinstance(x.attrs["data"], bytes)
        if not is_small or x.rank < 2 or estimate(x.size) < FEWEST_WEIGHTS:
            return x
        if (key := ("stored", x)) not in self._nodes:
            weight = Weight(partial(static_value, x))
            self._nodes[key] = self.emit("constant", **{**x.attrs, "data": weight})
        return self._nodes[key]

    def sizes(self, values: Any, dtype: DType = INT64) -> Node:
        """Returns a tensor whose elements are expressions over the open sizes."""
        array = np.array(values, object)
        flat = tuple(array.flat)
        if not has_symbols(flat):
            return self.constant(array.astype(np.int64).astype(dtype))
        return self.emit("sizes", values=flat, dtype=dtype, shape=array.shape)

    def measured(self, x: Node, signed: bool = False) -> list[Dim]:
        """Returns an integer tensor's elements as sizes.

        If they depend on data, each becomes a new symbol, and a segment ends here.
        """
        if (known := known_sizes(x)) is not None:
            for size in () if signed else known.flat:
                self.require(size, ">=", 0, "a size cannot be negative")
            return list(known.flat)
        if not isinstance(x.size, int) or x.dtype.kind not in "iu":
            raise UnsupportedError(f"sizes that come from a tensor of {x.dtype}{list(x.shape)}")
        check_limit(x.size, MOST_PARTS, "a tensor gives {} sizes")
        earlier = (m for m in self.measurements.values() if m.node is x and not m.of_shape)
        names = [m.name for m in earlier if m.is_signed == signed]
        for position in range(len(names), x.size):
            names.append(name := f"{self.prefix}size{len(self.measurements)}")
            self.measurements[name] = Measured(name, x, position, False, signed)
        return [Symbol(name, signed=signed).expr for name in names]

    def arriving(self, op: str, *inputs: Node, shape: Sequence[Dim | None], **attrs: Any) -> Node:
        """Returns a tensor from outside the graph, or from a branch or loop.

        Each size that is None becomes a symbol, which is measured when the tensor arrives.
        """
        first = len(self.measurements)
        axes = [axis for axis, size in enumerate(shape) if size is None]
        names = {axis: f"{self.prefix}size{number}" for number, axis in enumerate(axes, first)}
        sizes = tuple(Symbol(names[a]).expr if n is None else n for a, n in enumerate(shape))
        node = self.emit(op, *inputs, shape=sizes, **attrs)
        self.measurements |= {x: Measured(x, node, axis, True, False) for axis, x in names.items()}
        return node

    def entropy(self) -> Node:
        """Returns an int64 that is drawn afresh in each call."""
        return self.emit("entropy")

    def nested(self) -> Builder:
        """Returns a builder for a branch or a loop body within this graph."""
        self._nested += 1
        inner = Builder(f"{self.prefix}{self._nested}.", self.broadcasting)
        inner.origins, inner.narrow_origins = self.origins, self.narrow_origins
        return inner

    def iota(self, shape: Shape, axis: int) -> Node:
        """Returns a tensor in which each element is its own index along `axis`."""
        line = self.emit("iota", length=shape[axis])
        line = self.reshape(line, [n if a == axis else 1 for a, n in enumerate(shape)])
        return self.broadcast(line, shape)

    def reshape(self, x: Node, shape: Sequence[Dim]) -> Node:
        if x.size != product(shape):
            reason = f"cannot reshape {list(x.shape)} to {list(shape)}"
            self.require(x.size, "==", product(shape), reason)
        return self.emit("reshape", x, shape=tuple(shape))

    def transpose(self, x: Node, perm: Sequence[int]) -> Node:
        return self.emit("transpose", x, perm=tuple(perm))

    def swap_last(self, x: Node) -> Node:
        return self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def narrow(self, x: Node, axis: int, start: Dim, size: Dim, step: int = 1) -> Node:
        """Slices `size` elements along one axis. The caller has to see that they exist."""

        def along(value: Any, others: Sequence[Any]) -> tuple[Any, ...]:
            return (*others[:axis], value, *others[axis + 1 :])

        starts, steps = along(start, [0] * x.rank), along(step, [1] * x.rank)
        return self.emit("slice", x, starts=starts, steps=steps, shape=along(size, x.shape))

    def conform(self, x: Node, shape: Sequence[Dim]) -> Node:
        """Gives `x` other formulas for its sizes, which `agree` has required to be equal."""
        return self.emit("slice", x, starts=(0,) * x.rank, steps=(1,) * x.rank, shape=tuple(shape))

    def joint_shape(self, *shapes: Shape) -> Shape:
        """Broadcasts shapes as NumPy does, but open sizes must match; see `ir/stretching.py`."""
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        choices = [[n for n in sizes if n != 1] or [1] for sizes in columns]
        if all(sizes.count(sizes[0]) == len(sizes) for sizes in choices):
            return tuple(sizes[0] for sizes in choices)
        reason = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
        return tuple(self.agree(sizes, reason) for sizes in choices)

    def broadcast(self, x: Node, shape: Sequence[Dim]) -> Node:
        if x.shape == tuple(shape):
            return x
        ranked = (1,) * (len(shape) - x.rank) + x.shape
        if x.rank <= len(shape) and all(a in (1, b) for a, b in zip(ranked, shape, strict=True)):
            return self.emit("broadcast", self.reshape(x, ranked), shape=tuple(shape))
        reason = f"cannot broadcast {list(x.shape)} to {list(shape)}"
        check(x.rank <= len(shape), reason)
        x = self.reshape(x, ranked)
        for have, want in zip(x.shape, shape, strict=True):
            if have != 1:
                self.require(have, "==", want, reason)
        x = self.conform(x, [1 if a == 1 else b for a, b in zip(x.shape, shape, strict=True)])
        return self.emit("broadcast", x, shape=tuple(shape))

    def apply(self, op: str, *operands: Node | float) -> Node:
        """Applies an element-wise op with broadcasting. Numbers take the dtype of the tensors."""
        dtype = next(x for x in reversed(operands) if isinstance(x, Node)).dtype
        nodes = [x if isinstance(x, Node) else self.constant(x, dtype) for x in operands]
        shape = self.joint_shape(*(x.shape for x in nodes))
        return self.emit(op, *(self.broadcast(x, shape) for x in nodes))

    def cast(self, x: Node, dtype: DType) -> Node:
        """Converts `x`. A type that NumPy lacks goes through one that holds all of its values."""
        if x.dtype == dtype:
            return x
        if x.dtype.isbuiltin != 1:
            x = self.emit("cast", x, to=INT8 if x.dtype in NIBBLES else FLOAT32)
        if dtype in NIBBLES and x.dtype.kind == "f":
            # As in ml_dtypes, integers wrap but floats that are out of range give 0.
            low, high = limits_of(dtype)
            inside = self.apply("and", self.apply("lt", low - 1, x), self.apply("lt", x, high + 1))
            x = self.emit("cast", self.apply("select", inside, x, 0), to=INT8)
        elif dtype.isbuiltin != 1 and dtype not in NIBBLES and x.dtype != FLOAT64:
            # Float32 would round a long integer a first time.
            long = dtype == BFLOAT16 and x.dtype.kind in "iu" and x.dtype.itemsize > 2
            x = self.emit("cast", x, to=FLOAT64 if long else FLOAT32)
        return self.emit("cast", x, to=dtype)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return self.emit("bitcast", x, to=dtype)

    def reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        """Reduces over the axes, which stay in the shape with size 1."""
        return self.emit("reduce", x, kind=kind, axes=tuple(sorted(set(axes))))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
        are_alike = len(others) == 1 and len({x.rank for x in parts}) == 1
        reason = "" if are_alike else f"cannot join {list(parts)} on axis {axis}"
        check(len({(x.rank, x.dtype) for x in parts}) == 1, reason)
        columns = enumerate(zip(*(x.shape for x in parts), strict=True))
        shape = [0 if a == axis else self.agree(sizes, reason) for a, sizes in columns]
        kept = [x for x in parts if x.shape[axis] != 0] or parts[:1]
        kept = [self.conform(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in kept]
        return self.emit("concat", *kept, axis=axis)


def rewrite(graph: Graph, rule: Callable[[Builder, Node, dict[Node, Node]], Node | None]) -> Graph:
    """Builds the graph again, and offers each node to `rule`. Every pass is written with it.

    The rule gets the old node and the new counterparts of all older nodes. It returns a
    replacement, or None to keep the node.
    """
    builder = Builder()
    builder.requirements = {(r.left - r.right, r.relation): r for r in graph.requirements}
    builder.value_symbols = {symbol.name: symbol for symbol in graph.value_symbols}
    builder.narrow_origins = graph.narrow_origins
    new = {x: builder.input(name, x.dtype, x.shape) for name, x in graph.inputs.items()}
    alike = set(new)  # the nodes whose counterparts look the same to the builder's simplifications
    for node in graph.nodes:
        if node not in new:
            builder.origins = node.origins
            try:
                result = rule(builder, node, new)
            except MemoryError:
                with memory_to(f"compile {node.where or node}", UnsupportedError):
                    raise
            inputs = tuple([new[x] for x in node.inputs])
            has_same_inputs = alike.issuperset(node.inputs)
            if result is None and has_same_inputs and not _may_stay_unfolded(node):
                made = builder._repeat(node, inputs)
            else:
                made = result or builder.emit(node.op, *inputs, **node.attrs)
                assert (made.dtype, made.shape) == (node.dtype, node.shape), node
            new[node] = made
            if node.static or op_of(node).kind in (Kind.VIEW, Kind.GENERATED):
                is_alike = has_same_inputs and made.inputs == inputs and result is None
            else:
                is_alike = not made.static
            if is_alike and made.op == node.op:
                alike.add(node)
    rebuilt = builder.graph({name: new[node] for name, node in graph.outputs.items()})
    rebuilt.first_step = graph.first_step
    updates = {name: new[node] for name, node in graph.updates.items()}
    return replace(
        rebuilt, updates=updates, updates_alone=graph.updates_alone, placeholders=graph.placeholders
    )
