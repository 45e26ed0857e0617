"""Describes a model as ONNX Runtime does. It imports onnx only for what the cache has not noted."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.notes import noted, noted_json

if TYPE_CHECKING:
    import onnx

_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model without one


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or output of a session, as ONNX Runtime's class of this name does.

    Attributes:
        name: Its name in the model.
        type: Its ONNX type, such as `"tensor(float)"`.
        shape: For each axis a number, the name of an open size, or `None` if it has neither.
    """

    name: str
    type: str
    shape: list[int | str | None]

    def __getattribute__(self, name: str) -> Any:
        """Each read of `shape` gives a new list, since programs fill in its open sizes."""
        value = object.__getattribute__(self, name)
        return list(value) if name == "shape" else value


@dataclass(frozen=True)
class ModelMetadata:
    """What an ONNX file says about itself, as in ONNX Runtime's class of this name.

    Attributes:
        producer_name: The tool that wrote the model.
        graph_name: The name of the main graph.
        domain: The model's namespace.
        description: The model's doc string.
        graph_description: The main graph's doc string.
        version: The model's version. If it has none this is `2**63 - 1`, as in ONNX Runtime.
        custom_metadata_map: The model's `metadata_props`.
    """

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def describe(whole: onnx.ModelProto) -> Description:
    from kernweave.frontends.onnx.reader import metadata_of
    from kernweave.onnxruntime_api.outlines import outline_of

    return Description(outline_of(whole), metadata_of(whole))


def describe_compiled(model: RuntimeModel) -> Description:
    """Describes an artifact."""
    manifest = model.artifact.manifest

    def ports(side: str, layout: str) -> list[Any]:
        entries = manifest.get("script", manifest).get(layout) or {}
        edges = (manifest.get("edges") or {}).get(side, {})
        return [(x, entries.get(x.name), edges.get(x.name)) for x in getattr(model, side)]

    def outline() -> bytes:
        from kernweave.onnxruntime_api.outlines import outline_of_ports

        return outline_of_ports(*sides)

    sides = ports("inputs", "input_layout"), ports("outputs", "layout")
    return Description(noted(f"outline of {sides}", outline), manifest.get("metadata", {}))


class Description:
    """What a session tells of its model."""

    def __init__(self, outline: bytes, metadata: Mapping[str, Any]) -> None:
        self.outline_bytes, self.about = outline, metadata
        self._digest = hashlib.sha256(outline).hexdigest()
        self._declared = declared = self._read("declarations")
        self.input_names: list[str] = declared["inputs"]
        self.output_names: list[str] = declared["outputs"]
        self.optional: list[str] = declared["optional"]
        self.overridable: frozenset[str] = frozenset(declared["overridable"])
        # For all that a call may feed, ONNX's number for its type, or 0 if it is no tensor.
        self.types: dict[str, int] = declared["types"]
        self.scalars = [name for name in self.input_names if self.declared_shape(name) == []]

    def __reduce__(self) -> tuple[Any, ...]:
        return Description, (self.outline_bytes, self.about)

    @property
    def outline(self) -> onnx.ModelProto:
        from kernweave.onnxruntime_api.outlines import parsed

        return parsed(self.outline_bytes)

    def _read(self, reader: str) -> Any:
        """Returns what the named function of `outlines.py` finds."""

        def read() -> Any:
            from kernweave.onnxruntime_api import outlines

            return getattr(outlines, reader)(self.outline)

        return noted_json(f"{reader} of {self._digest}", read)

    def declared_shape(self, name: str) -> list[int | None] | None:
        """Returns an input's fixed sizes, or None if it is no tensor or has no declared rank."""
        shape: list[int | None] | None = self._declared["shapes"][name]
        return shape

    @cached_property
    def fed(self) -> dict[str, NodeArg]:
        """Everything that is listed as an input, in the model's order."""
        return {port[0]: NodeArg(*port) for port in self._declared["listed"]}

    @cached_property
    def outputs(self) -> list[NodeArg]:
        return [NodeArg(*port) for port in self._read("inferred_outputs")]

    @cached_property
    def works(self) -> dict[str, int]:
        """For each output, a bit for each tensor that has to be computed for it."""
        return {name: int(bits, 16) for name, bits in self._read("work_for_outputs").items()}

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata(**deepcopy(self.about))
