"""A stand-in for ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import onnx

from kernweave.driver.compiling import compile_file
from kernweave.driver.options import CompileOptions
from kernweave.frontends.onnx.file import OnnxModelFile
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.sources import Source, locate
from kernweave.onnxruntime_api.options import (
    SessionOptions,
    check_options,
    data_folder,
    replaced_weights,
)
from kernweave.onnxruntime_api.options_probe import check_run_options
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.copies import keep_copy
from kernweave.runtime.model import Model
from kernweave.support.errors import InputError, memory_to_compile
from kernweave.support.printable import printable

PROVIDER = "KernweaveCPUExecutionProvider"
_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model without one
_LARGEST_SHAPE_TENSOR = 1024  # elements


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

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_name(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _described(info: onnx.ValueInfoProto, names: set[str]) -> NodeArg:
    """Describes a port. Only size names in `names` show, since shape inference invents others."""
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape: list[int | str | None] = []
    for axis in kind.tensor_type.shape.dim:
        fixed = axis.HasField("dim_value") and axis.dim_value >= 0
        shape.append(
            axis.dim_value if fixed else axis.dim_param if axis.dim_param in names else None
        )
    return NodeArg(info.name, _type_name(info.type), shape)


def _outline(whole: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of the model without the values of its large weights."""
    model = onnx.ModelProto()
    model.CopyFrom(whole)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_SHAPE_TENSOR:
            empty = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            tensor.CopyFrom(empty)
    # A protobuf message frees no memory until all of it is gone, so a fresh one is parsed.
    return onnx.load_from_string(model.SerializeToString())


class InferenceSession:
    """Compiles an ONNX model for this CPU, and runs it as ONNX Runtime's class of this name does.

    Args:
        path_or_bytes: The model: a path, `hf://owner/repo/file`, bytes or an `onnx.ModelProto`.
        sess_options: A `SessionOptions`, either Kernweave's or ONNX Runtime's.
        providers: The model runs on the CPU whatever this lists. Any provider that is not for
            the CPU gives a warning.
        provider_options: Ignored.
        disabled_optimizers: Ignored.
        enable_fallback: Ignored.

    Raises:
        KernweaveError: The model cannot be read, is malformed or needs something that Kernweave
            lacks, or an option cannot be honoured.
    """

    @memory_to_compile
    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
    ) -> None:
        asked = [x if isinstance(x, str) else x[0] for x in providers or ()]
        if others := [x for x in asked if x not in (PROVIDER, "CPUExecutionProvider")]:
            warnings.warn(
                printable(f"Kernweave runs this on the CPU, not on {others[0]}"), stacklevel=3
            )
        self._options = SessionOptions() if sess_options is None else sess_options
        check_options(self._options)
        self._threads = self._options.intra_op_num_threads or None
        file = OnnxFile(replace(locate(path_or_bytes), data_folder=data_folder(self._options)))
        self._outline = _outline(file.proto)
        replaced = replaced_weights(self._options, file)
        file.replace_weights(replaced)
        graph = self._outline.graph
        self._output_names = [info.name for info in graph.output]
        self._stored = {tensor.name for tensor in graph.initializer}
        # Before version 4 of the format, every initializer had to be listed as an input.
        listed = (info.name for info in graph.input if self._outline.ir_version >= 4)
        self._overridable = frozenset(self._stored.intersection(listed))
        self._optional = {x.name: None for x in graph.input if x.type.HasField("optional_type")}
        model = self._compile(file)
        self._models: dict[frozenset[str], Model] = {frozenset(): model}
        # These are kept only if a call may need another compile, so that no file stays open.
        self._source: Source | None = None
        self._replaced: dict[str, np.ndarray] = {}
        if self._overridable or model.compiles_at_calls:
            self._source, self._replaced = file.source, replaced
            keep_copy(file.source.opened_files())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Moves the files that came in the pickle to a copy that this machine's processes share."""
        vars(self).update(state)
        if "_replaced" not in state:  # An earlier release stored only where the model lay.
            self._source = Source(state["_source"].label, state["_source"].content)
            self._replaced = {}
        if vars(self).pop("_broadcasting", None) is not None:
            # An earlier release's model cannot broadcast, so such a call needs today's compile.
            model = RuntimeModel.of(self._models[frozenset()])
            model.general = cache(partial(self._compile_again, ()))
        if self._source:
            keep_copy(self._source.opened_files())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Run the model. Every output is computed, even if only some are asked for.

        Args:
            output_names: The outputs to return. `None` means all of them, in the model's order.
            input_feed: Maps each input's name to its array. It may also override initializers,
                which compiles the model once more.
            run_options: ONNX Runtime's `RunOptions`. It is ignored, except that `terminate` and
                an active adapter are refused.

        Returns:
            A list of the outputs, in the order of `output_names`.

        Raises:
            KernweaveError: A name is unknown, or the inputs do not fit the model.
        """
        if run_options is not None:
            check_run_options(run_options)
        names = output_names or self._output_names
        if output_names and (unknown := [x for x in names if x not in self._output_names]):
            raise InputError(f"unknown output {unknown[0]!r}; the model has {self._output_names}")
        overridden = self._overridable.intersection(input_feed)
        if overridden not in self._models:
            self._models[overridden] = self._compile_again(overridden)
        feeds = {**self._optional, **input_feed} if self._optional else input_feed
        results = self._models[overridden].run(feeds)
        return [results[name] for name in names]

    def _compile(self, file: OnnxFile) -> RuntimeModel:
        options = CompileOptions(threads=self._threads)
        return compile_file(OnnxModelFile(file), options)

    @memory_to_compile
    def _compile_again(self, fed: Collection[str]) -> RuntimeModel:
        """Compiles from the kept source. `fed` names the initializers that become inputs."""
        assert self._source
        file = OnnxFile(self._source)
        file.replace_weights(self._replaced)
        file.make_inputs(fed)
        return self._compile(file)

    @cached_property
    def _size_names(self) -> set[str]:
        graph = self._outline.graph
        kinds = [info.type for info in (*graph.input, *graph.output, *graph.value_info)]
        kinds += [kind.optional_type.elem_type for kind in kinds]
        return {axis.dim_param for kind in kinds for axis in kind.tensor_type.shape.dim} - {""}

    def get_inputs(self) -> list[NodeArg]:
        """Describe the model's inputs, without those that have an initializer."""
        inputs = self._outline.graph.input
        return [_described(x, self._size_names) for x in inputs if x.name not in self._stored]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describe the initializers that `run` can override, which are those listed as inputs."""
        inputs = self._outline.graph.input
        return [_described(x, self._size_names) for x in inputs if x.name in self._overridable]

    @cached_property
    def _inferred_outputs(self) -> list[onnx.ValueInfoProto]:
        with suppress(onnx.shape_inference.InferenceError):
            return list(onnx.shape_inference.infer_shapes(self._outline).graph.output)
        return list(self._outline.graph.output)

    def get_outputs(self) -> list[NodeArg]:
        """Describe the model's outputs, with the shapes that ONNX's shape inference finds."""
        return [_described(info, self._size_names) for info in self._inferred_outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata."""
        model = self._outline
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def get_providers(self) -> list[str]:
        """Return `["KernweaveCPUExecutionProvider"]`, whichever providers were asked for."""
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of the session's one provider, which are empty."""
        return {PROVIDER: {}}

    def get_session_options(self) -> Any:
        """Return the options that the session was made with."""
        return self._options
