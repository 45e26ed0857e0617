"""Converts a kernel description to a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernweave.frontends.akg import arithmetic, movement, products
from kernweave.frontends.akg.attributes import refuse_unsupported
from kernweave.frontends.akg.description import Description, Op, Tensor
from kernweave.frontends.akg.site import Converter, Site, dtype_of, same_but_for_ones
from kernweave.frontends.imported import Imported, check_fixed_shapes, refusal
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError, check

CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **movement.CONVERTERS,
    **products.CONVERTERS,
}
ASSIGNMENTS = ("Assign", "InplaceAssign")
_RESHAPES = ("Reshape", "EquivFormat")


class _Importer:
    def __init__(self, description: Description) -> None:
        self.description, self.b = description, Builder()
        self.values: dict[str, Node] = {}  # what each tensor holds by now
        self.reshaped_from: dict[str, str] = {}  # a write to a reshape reaches its operand
        self.fake: set[str] = set()  # results that the file marks as having no meaning
        self.refused: dict[str, list[str]] = defaultdict(list)
        self.results: list[tuple[Origin, str, Node]] = []

    def run(self) -> Imported:
        b, description = self.b, self.description
        for tensor in description.inputs or ():
            self.values[tensor.name] = b.input(tensor.name, dtype_of(tensor), tensor.shape)
        for op in description.ops:
            self._convert(op)
        if self.refused:
            raise UnsupportedError(refusal(self.refused)).within(description.label)
        graph = b.graph({tensor.name: self._read(tensor) for tensor in description.outputs})
        updates = {n: self.values[n] for n, x in b.inputs.items() if self.values[n] is not x}
        placeholders = frozenset(self.fake.intersection(graph.outputs))
        return Imported(replace(graph, updates=updates, placeholders=placeholders), self.results)

    def _read(self, use: Tensor) -> Node:
        """Returns a tensor's current value, after checking it against how this use declares it."""
        node = self.values[use.name]
        if node.dtype != dtype_of(use) or not same_but_for_ones(node.shape, use.shape):
            use.place.fail(
                f"{use.name!r} is {use.dtype}{list(use.shape)} here, "
                f"but was defined as {node.dtype}{list(node.shape)}"
            )
        return self.b.reshape(node, use.shape)

    def _convert(self, op: Op) -> None:
        b, result = self.b, op.results[0]
        b.origins = (Origin(op.place.place, op.name, f"{op.name} at {op.place.place}"),)
        site = Site(b, op, [None if x.value is not None else self._read(x) for x in op.operands])
        for tensor in op.results:
            # An input of the declared type stands in if the op is refused, so conversion can go on.
            self.values[tensor.name] = b.emit(
                "input", name=tensor.name, dtype=dtype_of(tensor), shape=tensor.shape
            )
        try:
            node = self._result(site)
        except UnsupportedError as error:
            self.refused[f"{op.name} with {error}" if str(error) else op.name].append(
                op.place.place
            )
            return
        except ModelError as error:
            if error.is_within(op.place.label):
                raise  # it already names a more exact place
            op.place.fail(f"{op.name}: {error}")
        self.values[result.name] = b.reshape(node, result.shape)
        self.results.append((b.origins[0], result.name, self.values[result.name]))
        if op.name in _RESHAPES and op.operands[0].value is None:
            self.reshaped_from[result.name] = op.operands[0].name

    def _result(self, site: Site) -> Node:
        """Builds an op's result, and checks it against the declared type and shape."""
        op, declared = site.op, site.op.results[0]
        if op.name == "Custom":
            raise UnsupportedError("embedded source code, which is never run")
        if op.name not in CONVERTERS and op.name not in ASSIGNMENTS:
            raise UnsupportedError("")
        refuse_unsupported(op)
        check(len(op.results) == 1, f"yields one result, not {len(op.results)}")
        node = self._assign(site) if op.name in ASSIGNMENTS else CONVERTERS[op.name](site)
        check(
            node.dtype == site.dtype and same_but_for_ones(node.shape, site.shape),
            f"yields {node.dtype}{list(node.shape)}, "
            f"but {declared.name!r} is declared {declared.dtype}{list(declared.shape)}",
        )
        return node

    def _assign(self, s: Site) -> Node:
        """Overwrites operand 0, and any tensor that it is a reshape of, with operand 1."""
        s.takes(2 if s.op.name == "Assign" else 3)
        b, destination = self.b, s.op.operands[0]
        check(destination.value is None, "cannot assign to a constant")
        old, new = s[0], s.operand(1, s[0].dtype)
        check(new.dtype == old.dtype, f"cannot store {new.dtype} in a {old.dtype} tensor")
        fits = same_but_for_ones(new.shape, old.shape)
        new = b.reshape(new, old.shape) if fits else b.broadcast(new, old.shape)
        name: str | None = destination.name
        while name is not None:
            self.values[name] = b.reshape(new, self.values[name].shape)
            name = self.reshaped_from.get(name)
        if s.attr("fake_output", False).flag():
            self.fake.add(s.op.results[0].name)
            return b.broadcast(b.constant(0, s.dtype), s.shape)
        return new if s.op.name == "Assign" else s.operand(2, s.dtype)


def import_description(
    description: Description, shapes: Mapping[str, Any] | None = None
) -> Imported:
    try:
        check_fixed_shapes({x.name: x.shape for x in description.inputs or ()}, shapes or {})
    except ModelError as error:
        raise ModelError(f"{description.label}: {error}") from None
    return _Importer(description).run()
