"""One ONNX node, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
import onnx

from kernweave.contract.edges import STRINGS
from kernweave.contract.signature import ValueSymbol
from kernweave.contract.symbolic import Dim, Symbol
from kernweave.frontends.onnx.attributes import check_kind, value_of
from kernweave.frontends.onnx.broadcasts import stretch_operands
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, Node, ancestors
from kernweave.ir.interpreter import static_value
from kernweave.ir.size_folding import LIMIT, known_sizes
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import MOST_PARTS, check_limit

_REQUIRED: Any = object()


class NotConstant(UnsupportedError):
    """Raised when a converter needs the value of `node` at compile time, and lacks it.

    If small inputs settle that value, the model is compiled for each of their values.
    """

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Site:
    """What a converter gets: a builder `b`, and one node's inputs and attributes.

    `site[n]` is input n, which must be present. A converter has to read every attribute that the
    node has, even one that makes no difference, or else the node is refused.
    """

    def __init__(
        self,
        b: Builder,
        file: OnnxFile,
        node: onnx.NodeProto,
        opset: int,
        inputs: list[Node | None],
    ) -> None:
        self.b, self.file, self.opset, self.inputs = b, file, opset, list(inputs)
        self.node, self.outputs = node, list(node.output)
        self.note_contents({})
        self._attributes = {a.name: a for a in node.attribute}
        self.unread = set(self._attributes)  # the attributes that no `attr` call has read
        stretch_operands(self, node.domain, node.op_type)

    def note_contents(self, contents: Mapping[str, object]) -> None:
        """Notes which inputs hold strings or maps, and whether the first output holds strings."""
        self.contents = [contents.get(name) for name in self.node.input]
        self.are_strings = [content == STRINGS for content in self.contents]
        self.gives_strings = contents.get(next(iter(self.outputs), "")) == STRINGS

    def raw(self, name: str, *kinds: int) -> onnx.AttributeProto | None:
        """Returns an attribute of one of these types as the file has it, and marks it as read."""
        self.unread.discard(name)
        if (attribute := self._attributes.get(name)) is not None:
            check_kind(attribute, kinds)
        return attribute

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns an attribute and marks it as read. With no default, the attribute is required."""
        self.unread.discard(name)
        if name not in self._attributes:
            check(default is not _REQUIRED, f"the attribute {name!r} is missing")
            return default
        return value_of(self._attributes[name], default)

    def restated(
        self, op: str, inputs: Sequence[Node | None], opset: int, attributes: dict[str, Any] | None
    ) -> Site:
        """Returns the site of a standard operator that is one step of this node.

        Without `attributes` of its own, the step reads this node's.
        """
        step = copy(self)
        step.inputs, step.opset, step.outputs = list(inputs), opset, self.outputs[:1]
        if attributes is not None:
            step._attributes = {k: onnx.helper.make_attribute(k, v) for k, v in attributes.items()}
            step.unread = set()
        stretch_operands(step, "", op)
        return step

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise ModelError(f"input {position} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def _check_count(self, position: int) -> None:
        if isinstance(count := self[position].size, int):
            check_limit(count, MOST_PARTS, f"input {position} lists {{}} sizes or axes")

    def sizes(self, position: int) -> list[Dim]:
        """Returns an input that decides a shape, as expressions over the symbols."""
        self._check_count(position)
        values = known_sizes(self[position])
        if values is None:
            values = known_sizes(self._with_inputs_as_symbols(self[position]))
        if values is None:
            if not isinstance(self[position].size, int):
                raise NotConstant(self[position], f"an open number of sizes in input {position}")
            return self.b.measured(self[position], signed=True)
        return list(values.flat)

    def _with_inputs_as_symbols(self, root: Node) -> Node:
        """Rebuilds a computation so that it reads small integer inputs as symbolic sizes.

        Returns `root` itself if it depends on any other input.
        """
        new: dict[Node, Node] = {}
        for node in ancestors([root]):
            if node.op in ("result", "entropy"):
                return root
            if node.op != "input":
                new[node] = self.b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs)
                continue
            if node.dtype.kind != "i" or not isinstance(node.size, int) or node.size > LIMIT:
                return root
            name = node.attrs["name"]
            symbols = [ValueSymbol(f"{name}[{i}]", name, i) for i in range(node.size)]
            self.b.value_symbols.update((symbol.name, symbol) for symbol in symbols)
            values = [Symbol(symbol.name, signed=True).expr for symbol in symbols]
            new[node] = self.b.reshape(self.b.sizes(values, node.dtype), node.shape)
        return new[root]

    def constant(self, position: int) -> np.ndarray:
        """Returns the value of an input that decides what the graph is, such as a list of axes."""
        if not self[position].static:
            raise NotConstant(self[position], f"input {position} that is not a constant")
        return static_value(self[position])

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """Returns constant integers from an input, or from the attribute that older opsets use."""
        if self.optional(position):
            self._check_count(position)
            return [int(value) for value in self.constant(position).flat]
        values: list[int] | None = self.attr(attribute, None)
        return values

    def wants(self, position: int) -> bool:
        """Returns whether the node names this output."""
        return position < len(self.outputs) and bool(self.outputs[position])


Converter: TypeAlias = Callable[[Site], Node | Sequence[Node]]


def in_float32(converter: Converter, exact: bool = False) -> Converter:
    """Wraps a converter so that it computes in float32 when its inputs are narrower floats.

    A discontinuous operator, such as Floor, has to set `exact`, so that it sees its inputs as they
    were rounded.
    """

    def convert(site: Site) -> Node | Sequence[Node]:
        b, dtype = site.b, site[0].dtype
        if dtype not in NARROW_FLOATS:
            return converter(site)
        b.narrow_origins |= dict.fromkeys(b.origins, dtype)
        site.inputs = [x and widened(b, x, exact) for x in site.inputs]
        result = converter(site)
        results = [result] if isinstance(result, Node) else result
        return [rounded_to(b, x, dtype) if x.dtype == FLOAT32 else x for x in results]

    return convert
