"""Expresses a graph in DynamicDispatch's ops.

DynamicDispatch has no views, such as transposes or slices; an op can only declare another shape for
its result. So each node is tracked as a `Placed`, which says where each of the node's elements lies
in some op's result. An op applies only if its operands' elements lie as it needs them.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.export.dynamic_dispatch.patterns import Curves, Norm, find_norm
from kernweave.frontends.dynamic_dispatch.shapes import CONVOLUTIONS, PRODUCTS
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.registry import is_view, op_of

INPUT = "input"
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Result:
    """A DynamicDispatch op, and the tensor that it yields.

    Changing an op makes a new record. Only the records that the outputs depend on are written.
    """

    kind: str
    name: str
    shape: tuple[int, ...]
    inputs: tuple[Result, ...] = ()
    constants: tuple[Node, ...] = ()  # a factor and a bias, each by output channel
    attrs: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Placed:
    """A node's value, as elements of an op's result."""

    result: Result
    places: np.ndarray  # in the node's shape: each element's flat index in the result

    def is_dense(self, places: np.ndarray | None = None) -> bool:
        """Whether the places, or these rearranged ones, run through the whole result in order."""
        places = self.places if places is None else places
        return bool(np.array_equal(places.ravel(), np.arange(self.result.size)))

    def is_whole(self) -> bool:
        """Whether each element of the result occurs once."""
        return bool((np.bincount(self.places.ravel(), minlength=self.result.size) == 1).all())


class Inexpressible(Exception):
    """No DynamicDispatch op computes this node from its operands as they are placed."""


def _need(condition: object) -> None:
    if not condition:
        raise Inexpressible


def _dense(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def sizes_of(node: Node) -> tuple[int, ...]:
    return tuple(map(estimate, node.shape))


class Expresser:
    """Places every node of a graph that it can, and records a culprit for each of the others."""

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        """With `channels_last`, inputs of four axes are taken for NCHW images and transposed."""
        self.b, self._curves, self._name = Builder(), Curves(), ""
        self.placed: dict[Node, Placed] = {}
        self.culprits: dict[Node, Node] = {}  # the first node, on the way to each, that failed
        self._reshaped: dict[tuple[Result, tuple[int, ...]], Result] = {}
        for name, x in graph.inputs.items():
            axes = (0, 2, 3, 1) if channels_last and x.rank == 4 else tuple(range(x.rank))
            shape = tuple(sizes_of(x)[axis] for axis in axes)
            places = _dense(shape).transpose(np.argsort(axes))
            self.placed[x] = Placed(Result(INPUT, name, shape or (1,)), places)
        for node in (node for node in graph.nodes if not node.static):
            self._name = node.origins[0].name if node.origins else ""
            try:
                self.placed[node] = self._place(node)
            except Inexpressible:
                earlier = (self.culprits[x] for x in node.inputs if x in self.culprits)
                self.culprits[node] = next(earlier, node)

    def _of(self, node: Node) -> Placed:
        _need(node in self.placed)
        return self.placed[node]

    def _new(self, kind: str, shape: tuple[int, ...], *inputs: Result, **rest: Any) -> Result:
        return Result(kind, self._name or kind, shape, inputs, **rest)

    def _shaped(self, result: Result, shape: tuple[int, ...]) -> Result:
        """Returns the same op with another result shape.

        Some ops read their parameters from that shape, so it cannot always change.
        """
        if result.shape == shape:
            return result
        _need(result.kind != "NNI" and (result.kind not in CONVOLUTIONS or len(shape) != 4))
        _need(result.kind != "Concat" or shape[-1] == result.shape[-1])
        return self._reshaped.setdefault((result, shape), replace(result, shape=shape))

    def _in_rows(self, result: Result, length: int) -> Result:
        """Returns the op with a result shape whose last axis has this length."""
        _need(result.size % length == 0)
        fits = result.shape[-1] == length
        return result if fits else self._shaped(result, (1, result.size // length, length))

    def _place(self, node: Node) -> Placed:
        activation = self._curves.visit(node)
        _need(node.dtype == FLOAT32 and node.size != 0)
        if node.op == INPUT:
            return self._of(node)
        if activation:
            x = self._of(activation.x)
            result = self._new(activation.kind, x.result.shape, x.result, attrs=activation.attrs)
            return Placed(result, x.places)
        if norm := find_norm(node):
            return self._norm(norm)
        if is_view(node) or (node.op == "gather" and all(x.static for x in node.inputs[1:])):
            return self._view(node)
        if node.op in ("add", "sub", "mul", "div") and node.inputs[1].static:
            return self._folded(node)
        if node.op in ("add", "mul"):
            return self._pair(node.op, *map(self._of, node.inputs))
        _need(node.op in ("matmul", "conv", "attention", "concat"))
        placed: Placed = getattr(self, f"_{node.op}")(node)
        return placed

    def _view(self, node: Node) -> Placed:
        x, indices = self._of(node.inputs[0]), map(static_value, node.inputs[1:])
        places = op_of(node).meaning(sizes_of(node), x.places, *indices, **node.attrs)
        view = Placed(x.result, places)
        if places.size < x.places.size and x.result.kind in (*PRODUCTS, *CONVOLUTIONS):
            return self._some_channels(view)
        grown = places.size > x.result.size and node.op != "broadcast"
        return self._upsampled(view) if grown and len(x.result.shape) == places.ndim == 4 else view

    def _some_channels(self, x: Placed) -> Placed:
        """Turns a slice of a layer's channels into a layer with only those channels."""
        channels = sizes_of(x.result.constants[1])[0]
        pixel, channel = np.divmod(x.places, channels)
        first, count = int(channel.min()), int(channel.max() - channel.min()) + 1
        if count == channels or x.result.shape[-1] != channels:
            return x
        constants = tuple(self.b.narrow(c, 0, first, count) for c in x.result.constants)
        result = replace(x.result, shape=(*x.result.shape[:-1], count), constants=constants)
        return Placed(result, pixel * count + channel - first)

    def _upsampled(self, x: Placed) -> Placed:
        """Turns a view that repeats each pixel into NNI, the nearest-neighbour upsampling op."""
        _, height, width, _ = x.result.shape
        for axes in ((0, 2, 3, 1), (0, 1, 2, 3)):
            image = x.places.transpose(axes)
            down, across = image.shape[1] // height, image.shape[2] // width
            repeats = _dense(x.result.shape).repeat(down, 1).repeat(across, 2)
            if down == across and np.array_equal(image, repeats):
                result = self._new("NNI", image.shape, x.result)
                return Placed(result, _dense(image.shape).transpose(np.argsort(axes)))
        return x

    def _folded(self, node: Node) -> Placed:
        """Folds arithmetic with a constant for each channel into the op before it."""
        b, x, values = self.b, self._of(node.inputs[0]), static_value(node.inputs[1])
        _need(x.result.constants)
        factor, bias = x.result.constants
        vector = np.ones(sizes_of(bias), FLOAT32)
        channel = x.places % len(vector)
        vector[channel] = values
        is_scaling = node.op in ("mul", "div")
        _need(np.array_equal(vector[channel], values) and np.isfinite(vector).all())
        _need(node.op != "div" or vector.all())
        if is_scaling:
            column = b.constant(vector.reshape(-1, *[1] * (factor.rank - 1)))
            factor = b.apply(node.op, factor, column)
        constants = factor, b.apply(node.op, bias, b.constant(vector))
        return Placed(replace(x.result, constants=constants), x.places)

    def _pair(self, op: str, *operands: Placed) -> Placed:
        """Places the sum or product of two tensors, or the sum of a tensor and a repeated row."""
        small, large = sorted(operands, key=lambda x: (x.result.size, len(x.result.shape)))
        shape, length = large.result.shape, small.result.size
        if length == large.result.size:
            _need(np.array_equal(small.places, large.places))
            # An input's shape is fixed, whereas an op's result can take another.
            shape = small.result.shape if small.result.kind == INPUT else shape
            both = (self._shaped(x.result, shape) for x in operands)
            return Placed(self._new(f"Elw{op.title()}", shape, *both), large.places)
        _need(op == "add" and np.array_equal(small.places, large.places % length))
        rows = self._in_rows(large.result, length)
        row = small.result
        row = row if row.shape[-1] == length else self._shaped(row, (1, length))
        return Placed(self._new("BroadcastAdd", rows.shape, row, rows), large.places)

    def _norm(self, norm: Norm) -> Placed:
        """Places a LayerNorm if each normalised set is one row, and otherwise a GroupNorm."""
        x, count = self._of(norm.x), len(norm.axes)
        _need(x.is_whole())
        length = math.prod(x.places.shape[axis] for axis in norm.axes)
        sets = np.moveaxis(x.places, norm.axes, range(-count, 0)).reshape(-1, length)
        attrs: dict[str, Any] = {"epsilon": norm.epsilon}
        if (sets // length == sets[:, :1] // length).all():
            kind, operand = "LayerNorm", self._in_rows(x.result, length)
        else:
            kind, operand = "GroupNorm", x.result
            batch, channels = operand.shape[0], operand.shape[-1]
            _need(len(operand.shape) > 1)
            groups = len(sets) // batch
            _need(groups and len(sets) % batch == channels % groups == 0)
            group = sets // (operand.size // batch) * groups + sets % channels * groups // channels
            _need((group == group[:, :1]).all())
            attrs |= {"groups": groups, "activation": 0, "channels_last": 1}
        constants = tuple(self.b.constant(np.full(operand.shape[-1], n, FLOAT32)) for n in (1, 0))
        result = self._new(kind, operand.shape, operand, constants=constants, attrs=attrs)
        return Placed(result, x.places)

    def _layer(self, kind: str, shape: tuple[int, ...], x: Result, w: Node, **attrs: int) -> Result:
        """Returns a matmul or convolution with a zero bias, into which constants can be folded."""
        constants = w, self.b.constant(np.zeros(shape[-1], FLOAT32))
        return self._new(kind, shape, x, constants=constants, attrs=attrs)

    def _matmul(self, node: Node) -> Placed:
        b, x, w = self.b, self._of(node.inputs[0]), node.inputs[1]
        _need(w.static and w.rank == 2)
        depth, columns = sizes_of(w)
        row, order = np.divmod(x.places.reshape(-1, depth), depth)
        _need((row == row[:, :1]).all() and (order == order[0]).all())
        _need(len(np.unique(order[0])) == depth)
        if (order[0] != np.arange(depth)).any():  # as after flattening an NCHW image
            w = b.emit("gather", w, b.constant(np.argsort(order[0])), axis=0)
        rows = self._in_rows(x.result, depth)
        result = self._layer("MatMul", (*rows.shape[:-1], columns), rows, b.swap_last(w))
        places = row[:, :1] * columns + _dense((columns,))
        return Placed(result, places.reshape(sizes_of(node)))

    def _conv(self, node: Node) -> Placed:
        x, w, window = self._of(node.inputs[0]), node.inputs[1], node.attrs["window"]
        _need(w.static and node.rank == 4 and node.attrs["groups"] == 1 and x.is_dense())
        strides, margins = set(window.strides), set(window.before + window.after)
        _need(len(strides) == len(margins) == 1 and set(window.dilations) == {1})
        w = self.b.reshape(self.b.swap_last(w), (w.shape[1], *window.sizes, x.places.shape[3]))
        kind = "Conv1x1" if window.sizes == (1, 1) else "IConv"
        image, attrs = self._shaped(x.result, x.places.shape), {"stride": min(strides)}
        result = self._layer(kind, sizes_of(node), image, w, **attrs, padding=min(margins))
        return Placed(result, _dense(result.shape))

    def _attention(self, node: Node) -> Placed:
        """Places attention as an MHA op.

        That op takes its values transposed, so they must come from a MatMul, which becomes a
        MatMul_Transpose.
        """
        _need(len(node.inputs) == 3 and not node.attrs["steps"] and node.rank in (2, 3, 4))
        operands = [self._of(x) for x in node.inputs]
        batch, heads, _, size = (1, 1, *sizes_of(node.inputs[0]))[-4:]
        if operands[0].is_dense():
            batch, heads = batch * heads, 1
        _need(node.shape[-1] == size and operands[2].result.kind == "MatMul")
        tokens = []
        for x in operands:
            by_token = x.places.reshape(batch, heads, -1, size).swapaxes(1, 2)
            _need(x.is_dense(by_token))
            tokens.append(self._shaped(x.result, (batch, by_token.shape[1], heads * size)))
        q, k, v = tokens
        _need(v.constants[1].size == v.shape[2])
        rows = self._shaped(v.inputs[0], (*v.shape[:2], v.inputs[0].shape[-1]))
        v = replace(v, kind="MatMul_Transpose", inputs=(rows,), shape=(batch, *v.shape[:0:-1]))
        attrs = {"head_size": size, "scale": float(node.attrs["scale"])}
        places = _dense((batch, q.shape[1], heads, size)).swapaxes(1, 2).reshape(sizes_of(node))
        return Placed(self._new("MHA", q.shape, q, k, v, attrs=attrs), places)

    def _concat(self, node: Node) -> Placed:
        axis, parts = node.attrs["axis"], [self._of(x) for x in node.inputs]
        moved = [np.moveaxis(x.places, axis, -1) for x in parts]
        _need(all(x.is_dense(places) for x, places in zip(parts, moved, strict=True)))
        inputs = [self._shaped(x.result, y.shape) for x, y in zip(parts, moved, strict=True)]
        shape = (*moved[0].shape[:-1], sizes_of(node)[axis])
        return Placed(self._new("Concat", shape, *inputs), np.moveaxis(_dense(shape), -1, axis))
