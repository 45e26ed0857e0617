"""Parses a file into graphs, each a list of ops over packed buffers. Unknown fields are kept."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from kernweave.frontends.sources import Source
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field, looks_like_json

BFP16 = "bfp16ebs8"
BUFFERS = ("in", "out", "scratch", "const", "super_instr")  # in the order of their ids
ALIGNMENT = 4
_GRAPH_FIELDS = ("op_list", "tensor_map", "fused_tensors")
_BITS = {"float": 32, "double": 64, "bool": 8, "bfloat16": 16, BFP16: 9}


@dataclass(frozen=True)
class Tensor:
    name: str
    buffer: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes, as declared
    offset: int
    place: Field  # its JSON object, which errors point to

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class Op:
    name: str
    type: str
    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Field]
    place: Field

    @property
    def kind(self) -> str:
        return self.type.removesuffix("_noqdq")

    @property
    def label(self) -> str:
        return f"{self.type} op {self.name!r}"

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.type, self.label)


@dataclass(frozen=True)
class Buffer:
    size: int
    tensors: tuple[str, ...]
    place: Field


@dataclass(frozen=True)
class Subgraph:
    ops: list[Op]
    tensors: dict[str, Tensor]
    buffers: dict[str, Buffer]
    place: Field

    def packed_in(self, buffer: str) -> list[Tensor]:
        names = self.buffers[buffer].tensors if buffer in self.buffers else ()
        return [self.tensors[name] for name in dict.fromkeys(names)]


def plain_bytes(dtype: str, elements: int) -> int | None:
    """Returns the fewest bytes that a tensor takes, or None for a type of unknown width."""
    numbered = re.fullmatch(r"(?:u?int|float)([1-9]\d?)(?:e\dm\d\w*)?", dtype)
    bits = _BITS.get(dtype, numbered and int(numbered[1]))
    return -(-elements * bits // 8) if bits else None


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _names(field: Field) -> tuple[str, ...]:
    return tuple(name.text() for name in field.elements())


def _tensor(name: str, field: Field) -> Tensor:
    shape = field["shape"].shape()
    size, offset = field["size_in_bytes"].integer(0), field["offset"].integer(0)
    buffer, dtype = field["packed_buffer_label"].text(), field["dtype"].text()
    return Tensor(name, buffer, dtype, shape, size, offset, field)


def _split_arguments(
    names: tuple[str, ...], tensors: dict[str, Tensor], written: set[str]
) -> list[tuple[str, ...]]:
    """Splits the single argument list of older files into inputs, constants and outputs.

    The list ends with the outputs, which are recognised because no earlier op has written them.
    """
    buffers = {name: tensors[name].buffer if name in tensors else "scratch" for name in names}
    start = len(names)
    while start and buffers[name := names[start - 1]] in ("scratch", "out") and name not in written:
        start -= 1
    start = max(start, min(len(names) - 1, 1))  # the first is an input, even if unwritten
    constants = tuple(name for name in names[:start] if buffers[name] == "const")
    return [tuple(x for x in names[:start] if x not in constants), constants, names[start:]]


def _op(field: Field, tensors: dict[str, Tensor], written: set[str]) -> Op:
    if "args" in field.members() and "in_args" not in field.value:
        inputs, constants, outputs = _split_arguments(_names(field["args"]), tensors, written)
    else:
        inputs, outputs = _names(field["in_args"]), _names(field["out_args"])
        constants = _names(field.get("const_args", []))
    written.update(outputs)
    attrs = field.get("attrs", {}).members()
    return Op(field["name"].text(), field["type"].text(), inputs, constants, outputs, attrs, field)


def read_subgraph(field: Field) -> Subgraph:
    tensors = {name: _tensor(name, x) for name, x in field["tensor_map"].members().items()}
    buffers = {
        label: Buffer(x["buffer_size"].integer(0), _names(x["packed_tensors"]), x)
        for label, x in field["fused_tensors"].members().items()
    }
    version = field.get("dd_meta_major_version", 1)
    if version.integer(0) > 1:
        version.fail(f"version {version.value} is newer than 1, the one that Kernweave reads")
    written: set[str] = set()
    ops = [_op(x, tensors, written) for x in field["op_list"].elements()]
    return Subgraph(ops, tensors, buffers, field)


def _is_graph(value: Any) -> bool:
    return isinstance(value, dict) and any(name in value for name in _GRAPH_FIELDS)


class Metadata:
    """The graphs of a file. A bare file has one, with an empty name; a wrapped file names them."""

    def __init__(self, root: Field, original: bytes) -> None:
        self.root, self._original = root, original
        fields = {"": root} if _is_graph(root.value) else root.members()
        self.graphs = {name: read_subgraph(field) for name, field in fields.items()}

    def choose(self, name: str | None) -> Subgraph:
        if name is None and len(self.graphs) == 1:
            return next(iter(self.graphs.values()))
        if name not in self.graphs:
            held = f"the graphs {list(self.graphs)}" if any(self.graphs) else "one unnamed graph"
            wanted = "choose one with the parameter subgraph" if name is None else f"not {name!r}"
            raise ModelError(f"{self.root.label}: it holds {held}; {wanted}")
        return self.graphs[name]

    def to_bytes(self) -> bytes:
        """Serialises the current values, with the original file's spacing and encoding."""
        encoding = json.detect_encoding(self._original)
        text = self._original.decode(encoding)
        indented = re.match(r"\s*\{(\r?\n)([ \t]*)", text)
        gap = " " if re.match(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*: ', text) else ""
        body = json.dumps(
            self.root.value,
            indent=indented[2] if indented else None,
            separators=("," if indented else "," + gap, ":" + gap),
            ensure_ascii=text.isascii(),
        )
        body = body.replace("\n", indented[1]) if indented else body
        return (body + text[len(text.rstrip()) :]).encode(encoding)


def read_metadata(source: Source) -> Metadata | None:
    """Parses a file, or returns None if it has some other format."""
    if not looks_like_json(source.read(4096)):
        return None
    root = source.json
    inner = root.value.values() if isinstance(root.value, dict) else ()
    return Metadata(root, source.read()) if any(map(_is_graph, [root.value, *inner])) else None
