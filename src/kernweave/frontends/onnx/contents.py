"""Finds which of a model's values hold strings or maps, and describes its edges.

In the graph a string is an int64 code, a map is a list of its keys and its values, and the result
of a ZipMap is its matrix. Only this pass tells them from numbers, so it also sees to it that they
reach no operator that would take them for numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx

from kernweave.contract.edges import STRINGS
from kernweave.contract.strings import text_of
from kernweave.frontends.onnx.wiring import inner_graphs, kind_of, needed_nodes, origin_of
from kernweave.support.errors import ModelError, UnsupportedError

_STRING = onnx.TensorProto.STRING
_ML = "ai.onnx.ml."
_FIRST, _ALL = slice(1), slice(None)


class Map(NamedTuple):
    """The ONNX element types of a map."""

    keys: int
    values: int


class Zipped(NamedTuple):
    labels: tuple[int | str, ...]


Content: TypeAlias = str | Map | Zipped | None  # STRINGS, one of those two, or None for numbers

# The operators that only move elements, with the inputs that those come from.
_MOVERS: dict[str, slice] = {
    **dict.fromkeys(
        [
            "CenterCropPad",
            "Compress",
            "ConcatFromSequence",
            "DepthToSpace",
            "Expand",
            "Flatten",
            "Gather",
            "GatherElements",
            "GatherND",
            "Identity",
            "Optional",
            "OptionalGetElement",
            "Reshape",
            "ReverseSequence",
            "SequenceAt",
            "SequenceErase",
            "Slice",
            "SpaceToDepth",
            "Split",
            "SplitToSequence",
            "Squeeze",
            "Tile",
            "Transpose",
            "Trilu",
            "Unsqueeze",
            "ai.onnx.ml.ArrayFeatureExtractor",
        ],
        _FIRST,
    ),
    **dict.fromkeys(("Pad", "Scatter", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    **dict.fromkeys(("Concat", "SequenceConstruct"), _ALL),
    "SequenceInsert": slice(2),
    "OneHot": slice(2, 3),
    "Where": slice(1, 3),
}
_GIVE_STRINGS = {"StringConcat", "StringNormalizer", "StringSplit", "com.microsoft.Tokenizer"}
_TAKE_STRINGS = _GIVE_STRINGS | {
    *[
        "Cast",
        "CastLike",
        "Equal",
        "OptionalHasElement",
        "RegexFullMatch",
        "SequenceLength",
        "Shape",
        "Size",
    ],
    *("TfIdfVectorizer", "com.microsoft.MurmurHash3"),
    *(_ML + name for name in ("CategoryMapper", "LabelEncoder", "OneHotEncoder")),
}
_TAKE_MAPS = {f"{_ML}CastMap", f"{_ML}DictVectorizer"}


def declared_content(type: onnx.TypeProto) -> Content:
    if type.HasField("map_type"):
        return Map(type.map_type.key_type, type.map_type.value_type.tensor_type.elem_type)
    for wrapper in ("optional_type", "sequence_type"):
        type = getattr(type, wrapper).elem_type if type.HasField(wrapper) else type
    return STRINGS if type.tensor_type.elem_type == _STRING else None


def _gives_strings(node: onnx.NodeProto, kind: str, given: Sequence[Content]) -> bool:
    """Tells whether the first output of a node that computes something holds strings."""
    if kind not in ("Constant", "Cast", "CastLike") and not kind.startswith(_ML):
        return kind in _GIVE_STRINGS
    named = {attribute.name: attribute for attribute in node.attribute}

    def lists(name: str) -> bool:
        return name in named and (bool(named[name].strings) or named[name].t.data_type == _STRING)

    match kind.removeprefix(_ML):
        case "Constant":
            return "value_string" in named or "value_strings" in named or lists("value")
        case "Cast":
            return "to" in named and (named["to"].i == _STRING or named["to"].s == b"STRING")
        case "CastLike":
            return STRINGS in given[1:]
        case "CastMap":
            return "cast_to" in named and named["cast_to"].s == b"TO_STRING"
        case "DictVectorizer":
            return any(isinstance(x, Map) and x.values == _STRING for x in given)
        case "CategoryMapper" | "LabelEncoder" if lists("cats_strings") or lists("classes_strings"):
            return STRINGS not in given
        case "LabelEncoder":
            return lists("values_strings") or lists("values_tensor")
    return lists("classlabels_strings")


def _labels(node: onnx.NodeProto) -> Zipped:
    named = [x for x in node.attribute if x.name.startswith("classlabels")]
    return Zipped(tuple(label for x in named for label in (*x.ints, *map(text_of, x.strings))))


class Contents:
    """What each value holds that is not made of numbers, by its name in any of the graphs."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.found: dict[str, Content] = {}
        self.refused: list[tuple[str, onnx.NodeProto]] = []
        self._visit(graph, ())

    def _note(self, names: Iterable[str], contents: Iterable[Content]) -> None:
        for name, content in zip(names, contents, strict=False):
            if name and self.found.setdefault(name, content) != content:
                raise UnsupportedError(f"the name {name!r} stands for both strings and numbers")

    def _visit(self, graph: onnx.GraphProto, arguments: Sequence[Content]) -> list[Content]:
        """Returns the contents of a graph's outputs. `arguments` are those of its last inputs."""
        stored = {x.name: STRINGS if x.data_type == _STRING else None for x in graph.initializer}
        self._note(stored, stored.values())
        inputs = [x for x in graph.input if x.name not in stored]
        given = [*[None] * len(inputs), *arguments][len(arguments) :]
        for info, content in zip(inputs, given, strict=True):
            self._note([info.name], [content or declared_content(info.type)])
        outputs = [x.name for x in graph.output]
        for node in needed_nodes(graph.node, outputs):
            self._note(node.output, self._results(node, list(map(self.found.get, node.input))))
        return list(map(self.found.get, outputs))

    def _results(self, node: onnx.NodeProto, given: Sequence[Content]) -> Sequence[Content]:
        kind = kind_of(node)
        if inner := [self._visit(graph, given) for graph in inner_graphs(node)]:
            results = [x[1:] if kind == "Loop" else x for x in inner]
            if any(x != results[0] for x in results) and any(map(any, results)):
                raise ModelError(f"{origin_of(node).label}: its branches give different types")
            return results[0]
        if any(given) and (reason := self._misuse(node, kind, given)):
            self.refused.append((f"{kind} with {reason}", node))
        if kind in _MOVERS:
            return [next(filter(None, given[_MOVERS[kind]]), None)] * len(node.output)
        if kind == f"{_ML}ZipMap":
            return [_labels(node)]
        first = STRINGS if _gives_strings(node, kind, given) else None
        return [first, *[None] * len(node.output)]

    def _misuse(self, node: onnx.NodeProto, kind: str, given: Sequence[Content]) -> str | None:
        """Says what a node takes that it cannot, given that some input is not made of numbers."""
        if kind == "Identity" or (kind in _TAKE_MAPS and isinstance(given[0], Map)):
            return None
        if not {STRINGS, None}.issuperset(given):
            return "maps"
        if kind not in _MOVERS and kind != "Equal":
            return None if kind in _TAKE_STRINGS else "strings"
        data = range(len(given))[_MOVERS.get(kind, _ALL)]
        if any(name and bool(given[n]) != (n in data) for n, name in enumerate(node.input)):
            return "both strings and numbers"
        combines = any(x.name == "reduction" and x.s != b"none" for x in node.attribute)
        return "strings and a reduction" if combines else None

    def edges(
        self, maps: Mapping[str, Any], strings: list[str], has_steps: bool
    ) -> dict[str, Any] | None:
        """Returns the model's edges, if it needs any. `maps` has the entries of such inputs."""

        def entry(name: str) -> Any:
            content = self.found.get(name)
            return {"labels": content.labels} if isinstance(content, Zipped) else content

        stored = {tensor.name for tensor in self._graph.initializer}
        names = (x.name for x in self._graph.input if x.name not in stored)
        inputs = {name: maps.get(name) or entry(name) for name in names}
        outputs = {x.name: entry(x.name) for x in self._graph.output}
        if passed := [name for name, x in outputs.items() if isinstance(x, Map)]:
            raise UnsupportedError(f"the output {passed[0]!r} is a map")
        if not (has_steps or any(inputs.values()) or any(outputs.values())):
            return None
        return {"strings": strings, "inputs": inputs, "outputs": outputs, "has_steps": has_steps}
