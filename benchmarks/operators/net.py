"""Builds a case's ONNX graph together with the inputs to run it on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

# Which sizes a model leaves open: none, the batch, or the batch and all but the channels.
Openness: TypeAlias = Literal["none", "batch", "all"]
Outputs: TypeAlias = str | Sequence[str]
Case: TypeAlias = Callable[["Net"], Outputs]

_OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
_WEIGHT_SCALE = 0.05


class Net:
    """A graph under construction. Tensors go by their names, and "" is an absent operand."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.feeds: dict[str, np.ndarray] = {}
        self._free_axes: dict[str, Collection[int]] = {}
        self._constants: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def numbers(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns normally distributed floats, or integers from the middle of a byte's range."""
        if np.dtype(dtype).kind in "iu":
            low, high = (0, 255) if np.dtype(dtype).kind == "u" else (-60, 60)
            return self.random.integers(low, high, shape).astype(dtype)
        return self.random.standard_normal(shape, np.float32).astype(dtype)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> np.ndarray:
        return self.random.uniform(low, high, shape).astype(np.float32)

    def feed(self, array: ArrayLike, free: Collection[int] | None = None) -> str:
        """Adds an input with these contents.

        `free` lists the axes that are not channels. By default those follow the second axis.
        """
        name = f"input{len(self.feeds)}"
        self.feeds[name] = np.asarray(array)
        self._free_axes[name] = range(2, self.feeds[name].ndim) if free is None else free
        return name

    def input(
        self, *shape: int, dtype: DTypeLike = np.float32, free: Collection[int] | None = None
    ) -> str:
        return self.feed(self.numbers(*shape, dtype=dtype), free)

    def indices(self, *shape: int, below: int) -> str:
        return self.feed(self.random.integers(0, below, shape), free=())

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weights(self, *shape: int, dtype: DTypeLike = np.float32) -> str:
        numbers = self.numbers(*shape, dtype=dtype)
        return self.constant(
            numbers * _WEIGHT_SCALE if numbers.dtype.kind == "f" else numbers, dtype
        )

    def ints(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def floats(self, *values: float) -> str:
        return self.constant(values, np.float32)

    def ops(self, results: int, op_type: str, *operands: str, **attributes: Any) -> list[str]:
        """Adds a node with several results."""
        names = [f"node{len(self._nodes)}_{number}" for number in range(results)]
        self._nodes.append(helper.make_node(op_type, operands, names, **attributes))
        return names

    def op(self, op_type: str, *operands: str, **attributes: Any) -> str:
        return self.ops(1, op_type, *operands, **attributes)[0]

    def _declared(self, name: str, openness: Openness) -> onnx.ValueInfoProto:
        """Declares an input. It has a batch if it is no vector and begins like the first input."""
        array, first = self.feeds[name], next(iter(self.feeds.values()))
        open_axes = set(self._free_axes[name]) if openness == "all" else set()
        if openness != "none" and array.ndim > 1 and array.shape[:1] == first.shape[:1]:
            open_axes.add(0)
        shape = [f"size{n}" if axis in open_axes else n for axis, n in enumerate(array.shape)]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, shape)

    def model(self, outputs: Outputs, openness: Openness) -> bytes:
        names = [outputs] if isinstance(outputs, str) else outputs
        inputs = [self._declared(name, openness) for name in self.feeds]
        results = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(self._nodes, "case", inputs, results, self._constants)
        return bytes(
            helper.make_model(graph, ir_version=9, opset_imports=_OPSETS).SerializeToString()
        )


def subgraph(text: str, constants: dict[str, np.ndarray] | None = None) -> onnx.GraphProto:
    """Returns the body of a loop or a branch, from ONNX's text format."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in (constants or {}).items())
    return graph
