"""Finds what else a refused model needs, so that one message can list all of it.

A conversion cannot go past a node that it refuses. So each node that it did not reach is tried
here on stand-ins for the tensors that are missing. A stand-in has the type that the file declares
or that ONNX infers, and failing both, each likely type in turn. A stand-in may itself be what a
converter refuses, so a refusal counts only if no other stand-in gets through.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count

import onnx

from kernweave.contract.symbolic import Symbol
from kernweave.frontends.onnx.input_shapes import declared_spec
from kernweave.frontends.onnx.scope import Scope, reason_for
from kernweave.frontends.onnx.site import NotConstant
from kernweave.frontends.onnx.values import Value
from kernweave.frontends.onnx.wiring import inner_graphs, needed_nodes, with_inner_nodes
from kernweave.ir.dtypes import UINT8
from kernweave.ir.graph import BOOL, FLOAT32, INT64, DType, Node
from kernweave.ir.size_folding import LIMIT
from kernweave.support.errors import KernweaveError, UnsupportedError

_LIKELY_TYPES = [(x, rank) for x in (FLOAT32, INT64, UINT8, BOOL) for rank in (3, 4, 2, 1, 0, 5)]
_LIKELY_SIZES = (1, 2, 16)


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Returns the tensors of all graphs whose type and rank are known."""
    whole, inputs, small = model.graph, list(model.graph.input), []
    for x in whole.initializer:
        if math.prod(x.dims) <= LIMIT:
            small.append(x)
        else:
            inputs.append(onnx.ValueInfoProto(name=x.name))
            inputs[-1].type.CopyFrom(onnx.helper.make_tensor_type_proto(x.data_type, x.dims))
    graph = onnx.GraphProto(
        node=whole.node,
        input=inputs,
        output=whole.output,
        initializer=small,
        value_info=whole.value_info,
    )
    light = onnx.ModelProto(
        graph=graph, opset_import=model.opset_import, ir_version=model.ir_version
    )
    with suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError
    ):
        graph = onnx.shape_inference.infer_shapes(light).graph
    inner = (g for outer in graph.node for x in with_inner_nodes(outer) for g in inner_graphs(x))
    infos = (x for g in (graph, *inner) for x in (*g.input, *g.output, *g.value_info))
    return {x.name: x for x in infos if x.type.tensor_type.HasField("shape")}


class Survey:
    """Tries nodes in a conversion that has already failed, and whose graph is thrown away."""

    def __init__(self, scope: Scope) -> None:
        self._b, self._numbers = scope.b, count()
        self._types, self._guesses = _inferred_types(scope.file.proto), list(_LIKELY_TYPES)

    def _stand_in(
        self, dtype: DType, sizes: Iterable[object], open_size: int | None = None
    ) -> Node:
        name = f"$stand_in{next(self._numbers)}"
        shape = (
            size if isinstance(size, int) else open_size or Symbol(f"{name}.{axis}").expr
            for axis, size in enumerate(sizes)
        )
        return self._b.input(name, dtype, tuple(shape))

    def _is_defined(self, scope: Scope, name: str) -> bool:
        """Defines a missing name by a stand-in, if its type is known."""
        with suppress(KernweaveError):
            scope[name]
            return True
        if name in self._types:
            with suppress(KernweaveError):
                spec = declared_spec(self._types[name])
                scope.values[name] = self._stand_in(spec.dtype, spec.shape)
        return name in scope.values

    def _attempt(
        self, scope: Scope, node: onnx.NodeProto, given: Mapping[str, Value], reasons: set[str]
    ) -> dict[str, Value] | None:
        """Converts a node with some operands replaced. If it is refused, notes the reason."""
        try:
            return replace(scope, values=dict(given), stored={}, outer=scope.__getitem__).convert(
                node
            )
        except UnsupportedError as error:
            if not isinstance(error, NotConstant):
                reasons.add(reason_for(node, error))
        except KernweaveError:
            pass  # The stand-ins do not fit the node.
        return None

    def _with_fixed_sizes(self, operands: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
        tensors = {name: x for name, x in operands.items() if isinstance(x, Node) and not x.static}
        for size in _LIKELY_SIZES:
            with suppress(KernweaveError):
                yield {name: self._stand_in(x.dtype, x.shape, size) for name, x in tensors.items()}

    def _reason(self, scope: Scope, node: onnx.NodeProto) -> str | None:
        """Returns why a node is refused. If it converts without a guess, its outputs are kept."""
        names, reasons = [name for name in node.input if name], set[str]()
        untyped = [name for name in names if not self._is_defined(scope, name)]
        operands = {name: scope[name] for name in names if name not in untyped}
        for guess in self._guesses if untyped else [(FLOAT32, 0)]:
            guessed = {name: self._stand_in(guess[0], [None] * guess[1]) for name in untyped}
            found = self._attempt(scope, node, guessed, own := set[str]())
            if found is not None and not untyped:
                scope.values.update(found)
                return None
            others = self._with_fixed_sizes(operands | guessed) if own else ()
            if found is not None or any(self._attempt(scope, node, x, set()) for x in others):
                self._guesses.sort(key=guess.__ne__)  # The next tensor is likely to be similar.
                return None
            reasons |= own
        return reasons.pop() if len(reasons) == 1 else None

    def refusals(
        self, scope: Scope, nodes: Iterable[onnx.NodeProto]
    ) -> Iterator[tuple[str, onnx.NodeProto]]:
        """Yields the nodes that are refused, with the reasons. Unknown operators are left out."""
        for node in nodes:
            graphs = list(inner_graphs(node))
            for graph in graphs:
                with suppress(KernweaveError):
                    stored = {tensor.name: tensor for tensor in graph.initializer}
                    inner = scope.within({}, stored, scope.__getitem__, self._b)
                    needed = needed_nodes(graph.node, [x.name for x in graph.output])
                    yield from self.refusals(inner, needed)
            if not graphs and scope.knows(node) and (reason := self._reason(scope, node)):
                yield reason, node
