"""The plain tensors that stand for a model's inputs and outputs, and the layouts that name them.

`contract/layouts.py` describes the layouts, and applies them in a call.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx

from kernweave.contract.edges import STRINGS
from kernweave.contract.layouts import Layout, element_name
from kernweave.contract.symbolic import Dim, Symbol, total
from kernweave.frontends.onnx import packing
from kernweave.frontends.onnx.input_shapes import declared_spec, held_type, map_dtypes, symbol_name
from kernweave.frontends.onnx.values import (
    Choice,
    Option,
    Outline,
    Packed,
    Reshaped,
    Value,
    equals,
    filled,
)
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.support.limits import MOST_AXES


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


class StructuredInputs:
    """Makes the inputs that carry sequences and optionals."""

    def __init__(self, b: Builder, graph: onnx.GraphProto, symbols: Collection[Symbol]) -> None:
        self._b, self._names = b, {x.name for x in graph.input}
        self._symbols = {symbol.name for symbol in symbols}
        self.entries: dict[str, Any] = {}
        self.maps: dict[str, Any] = {}  # their entries among the model's edges

    def _name(self, wanted: str) -> str:
        self._names.add(name := _unused(wanted, self._names))
        return name

    def _size(self, wanted: str) -> Dim:
        self._symbols.add(name := _unused(symbol_name(wanted), self._symbols))
        return Symbol(name).expr

    def _sequence(self, info: onnx.ValueInfoProto, outline: Outline | None) -> Packed:
        b, name, entry = self._b, info.name, self.entries[info.name]
        entry |= {"data": self._name(f"{name}.data"), "shapes": self._name(f"{name}.shapes")}
        data = b.input(entry["data"], declared_spec(info).dtype, (self._size(f"{name}.elements"),))
        width = MOST_AXES if outline is None else len(outline)
        table = b.input(entry["shapes"], INT64, (self._size(f"{name}.count"), width))
        if outline is None:
            return packing.packed(b, data, table, tuple((None,) * n for n in range(width + 1)))
        # A C program fills the table itself, and no mistake there may lead outside the data.
        least = b.sizes([n or 0 for n in outline])
        is_open = b.constant([n is None for n in outline], BOOL)
        table = b.apply("select", is_open, b.apply("max", table, 0), least)
        return packing.packed(b, data, table, (outline,))

    def add_map(self, info: onnx.ValueInfoProto) -> list[Node]:
        """Returns a map's keys and its values."""
        kind, shape, dtypes = (
            info.type.map_type,
            (self._size(f"{info.name}.count"),),
            map_dtypes(info),
        )
        codes = {"keys": kind.key_type, "values": kind.value_type.tensor_type.elem_type}
        names = [self._name(f"{info.name}.{part}") for part in codes]
        self.maps[info.name] = {"carriers": names} | {
            part: STRINGS if code == onnx.TensorProto.STRING else dtype.name
            for (part, code), dtype in zip(codes.items(), dtypes, strict=True)
        }
        return [
            self._b.input(name, dtype, shape) for name, dtype in zip(names, dtypes, strict=True)
        ]

    def add(self, info: onnx.ValueInfoProto) -> Value:
        b, name, spec = self._b, info.name, declared_spec(info)
        kind = (
            info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
        )
        has_rank = held_type(info).HasField("shape")
        entry = {"dtype": spec.dtype.name, "shape": list(spec.shape) if has_rank else None}
        self.entries[name] = entry
        outline = tuple(n if isinstance(n, int) else None for n in spec.shape)
        value: Option
        if kind.HasField("sequence_type"):
            value = self._sequence(info, outline if has_rank else None)
            if not info.type.HasField("optional_type"):
                return value
        else:
            shape = filled(outline, (self._size(f"{name}_{a}") for a in range(len(outline))))
            value, entry["tensor"] = Reshaped(b.input(name, spec.dtype, shape), shape), name
        entry["present"] = flag = self._name(f"{name}.present")
        (present,) = b.measured(b.input(flag, INT64, ()), signed=True)
        return Choice(equals(present, 0), {0: value, 1: None})


class Outputs:
    """The tensors that carry a model's outputs."""

    def __init__(self, b: Builder, values: Mapping[str, Value]) -> None:
        self._b, self._names = b, set(values)
        self.tensors: dict[str, Node] = {}
        entries = {name: self._entry(name, value) for name, value in values.items()}
        is_plain = all(isinstance(x, Node) for x in values.values())
        self.layout: Layout | None = None if is_plain else entries

    def _part(self, wanted: str, x: Node) -> str:
        self._names.add(name := _unused(wanted, self._names))
        self.tensors[name] = x
        return name

    def _option(self, name: str, option: Option, is_chosen: Dim) -> Any:
        if not isinstance(option, Reshaped):
            return self._entry(name, option)
        tensor = self._part(f"{name}.rank{len(option.shape)}", option.guarded(self._b, is_chosen))
        return {"tensor": tensor, "shape": _listed(option.shape)}

    def _entry(self, name: str, value: Value) -> Any:
        if isinstance(value, Node):
            self.tensors[name] = value
            return name
        if isinstance(value, Packed):
            data, shapes = (
                self._part(f"{name}.data", value.data),
                self._part(f"{name}.shapes", value.table),
            )
            return {"data": data, "shapes": shapes, "shape": _listed(value.outlines[-1])}
        if isinstance(value, Choice):
            chosen = [equals(value.which, number) for number in value.options]
            which = self._part(
                f"{name}.which", self._b.sizes(total(n * x for n, x in enumerate(chosen)))
            )
            options = zip(value.options.values(), chosen, strict=True)
            return {"which": which, "options": [self._option(name, *x) for x in options]}
        return value and [self._part(element_name(name, n), x) for n, x in enumerate(value)]


def _listed(outline: Outline) -> list[int | str]:
    return ["?" if n is None else n if isinstance(n, int) else str(n) for n in outline]
