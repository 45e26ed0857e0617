"""Converts a DynamicDispatch graph to a Kernweave graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kernweave.frontends.dynamic_dispatch.constants import FLOATS, Constant, constants_in
from kernweave.frontends.dynamic_dispatch.metadata import BFP16, Op, Tensor
from kernweave.frontends.dynamic_dispatch.model import DispatchModel
from kernweave.frontends.dynamic_dispatch.operators import CONVERTERS, Site
from kernweave.frontends.dynamic_dispatch.own_fields import own_fields
from kernweave.frontends.dynamic_dispatch.shapes import PRODUCTS, product_rows
from kernweave.frontends.imported import Imported, check_fixed_shapes, refusal
from kernweave.ir.builder import Builder
from kernweave.ir.formats import bfp16
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError


class _Importer:
    def __init__(self, model: DispatchModel) -> None:
        self.model, self.graph, self.b = model, model.graph, Builder()
        self.declared = model.source.options.declared_types
        self.is_own = own_fields(self.graph) is not None
        self.values: dict[str, Node] = {}
        # For each product, a function that builds only the given number of its first rows.
        self.first_rows: dict[str, Callable[[int], Node]] = {}
        self.readers: dict[str, list[str]] = defaultdict(list)
        self.producers = {name: op for op in self.graph.ops for name in op.outputs}
        for op in self.graph.ops:
            for name in op.inputs:
                self.readers[name].append(op.kind)

    def run(self) -> Imported:
        b, model, results = self.b, self.model, []
        for constant in constants_in(self.graph):
            if constant.op is None:
                self.values[constant.tensor.name] = model.value(b, constant, self.declared)
        for x in self.graph.packed_in("in"):
            b.origins, layout = (Origin(x.name, "", f"input {x.name!r}"),), model.layout(x)
            given = b.transpose(b.input(x.name, FLOAT32, layout.shape), layout.axes)
            self.values[x.name] = self._rounded(b.reshape(given, x.shape), x)
        refused: dict[str, list[str]] = defaultdict(list)
        for op in self.graph.ops:
            b.origins, out = (op.origin,), self.graph.tensors[op.outputs[0]]
            try:
                self.values[out.name] = self._convert(op, out)
                if ignored := model.parameters.ignored_attrs(op):
                    raise UnsupportedError(f"the attribute {ignored[0]!r}")
            except UnsupportedError as error:
                refused[f"{op.type} with {error}"].append(op.name)
                self.values[out.name] = b.emit("input", name="", dtype=FLOAT32, shape=out.shape)
            except ModelError as error:
                if error.is_within(op.place.label):
                    raise  # it already names a more exact place
                op.place.fail(f"{op.label}: {error}")
            results.append((op.origin, out.name, self.values[out.name]))
        if refused:
            raise UnsupportedError(refusal(refused))
        if unused := model.parameters.unused():
            raise ModelError(f"no op takes the parameter {unused[0]!r}")
        outputs = {x.name: self._for_the_caller(x) for x in self.graph.packed_in("out")}
        return Imported(b.graph(outputs), results)

    def _for_the_caller(self, x: Tensor) -> Node:
        """Returns an output in the layout that the caller expects."""
        layout = self.model.layout(x)
        stored = self.b.reshape(self.values[x.name], [layout.shape[axis] for axis in layout.axes])
        return self.b.transpose(stored, [layout.axes.index(n) for n in range(stored.rank)])

    def _rounded(self, value: Node, record: Tensor) -> Node:
        """Rounds a value to its tensor's declared type, if declared types are in force."""
        if not self.declared:
            return value
        if record.dtype != BFP16:
            return self.b.cast(self.b.cast(value, FLOATS[record.dtype]), FLOAT32)
        return bfp16.rounded(self.b, value, self.model.own.rounding)

    def _without_padding(self, name: str) -> Node:
        """Returns a tensor without the rows that are only padding."""
        x, producer = self.values[name], self.producers.get(name)
        padding = producer and self.model.facts[producer.name].padding
        if not padding:
            return x
        if name in self.first_rows:
            # A transposed result is rounded in blocks of rows, so its last block stays whole.
            whole = padding.real + -padding.real % bfp16.BLOCK * self.declared
            x = self.first_rows[name](min(whole, self.graph.tensors[name].shape[padding.axis]))
        return self.b.narrow(x, x.rank + padding.axis, 0, padding.real)

    def _convert(self, op: Op, out: Tensor) -> Node:
        b, model, tensors = self.b, self.model, self.graph.tensors
        inputs = [self.values[name] for name in op.inputs]
        if op.kind == "MHA":
            inputs[1:] = map(self._without_padding, op.inputs[1:])
        constants = [model.value(b, Constant(tensors[x], op), self.declared) for x in op.constants]
        only_silu = self.readers[out.name] == ["SILU"] and out.buffer != "out"
        site = Site(b, op, inputs, constants, out, model.parameters, only_silu, self.is_own)
        if op.kind not in PRODUCTS:
            return self._rounded(b.reshape(CONVERTERS[op.kind](site), out.shape), out)
        shape = tensors[op.inputs[0]].shape
        matrices = b.reshape(inputs[0], (math.prod(shape[:-2]), *(1, *shape)[-2:]))

        def first_rows(rows: int) -> Node:
            return CONVERTERS[op.kind](replace(site, inputs=[b.narrow(matrices, 1, 0, rows)]))

        def rounded_rows(rows: int) -> Node:
            with b.attributed_to((op.origin,)):
                return self._rounded(first_rows(rows), out)

        self.first_rows[out.name] = rounded_rows
        return self._rounded(b.reshape(first_rows(product_rows(op, self.graph)), out.shape), out)


def import_dispatch(model: DispatchModel, shapes: Mapping[str, Any] | None = None) -> Imported:
    with model.labelled():
        model.check()
        check_fixed_shapes(model.input_shapes, shapes or {})
        return _Importer(model).run()
