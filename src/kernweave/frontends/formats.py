"""Telling model formats apart by content. Each frontend is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.akg.description import Description, read_description
from kernweave.frontends.dynamic_dispatch.metadata import Metadata, read_metadata
from kernweave.frontends.imported import Imported
from kernweave.frontends.sources import Content, Source
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import looks_like_json

if TYPE_CHECKING:
    from kernweave.frontends.decoder.model import DecoderModel
    from kernweave.frontends.dynamic_dispatch.model import DispatchModel
    from kernweave.frontends.onnx.reader import OnnxFile


@dataclass(frozen=True)
class ModelFile:
    """A model that has been parsed but not yet converted."""

    # The name of each axis of each input, "" where it has none; None for an unknown rank.
    axis_names: dict[str, list[str] | None]
    contents: Callable[[], list[Content]]  # everything that decides what it computes
    convert: Callable[[Mapping[str, Any] | None], Imported]  # takes the `shapes` argument
    description: Description | None = None
    dispatch: DispatchModel | None = None
    decoder: DecoderModel | None = None
    is_pytorch: bool = False
    # For a model that needs a call: its declared ports, and itself given what a call has shown.
    declared: Callable[[], tuple[list[TensorSpec], list[TensorSpec]]] | None = None
    specialised: Callable[[Mapping[str, Any], str], ModelFile] | None = None  # also takes a key


def _open_description(source: Source) -> ModelFile:
    from kernweave.frontends.akg.importer import import_description

    description = read_description(source)
    return ModelFile(
        {tensor.name: [""] * len(tensor.shape) for tensor in description.inputs or ()},
        lambda: [source.pinned],
        partial(import_description, description),
        description,
    )


def _open_dispatch(source: Source, metadata: Metadata) -> ModelFile:
    from kernweave.frontends.dynamic_dispatch.importer import import_dispatch
    from kernweave.frontends.dynamic_dispatch.model import DispatchModel

    model = DispatchModel(source, metadata)
    return ModelFile(
        {name: [""] * len(shape) for name, shape in model.input_shapes.items()},
        model.contents,
        partial(import_dispatch, model),
        dispatch=model,
    )


def open_decoder(config: Source) -> ModelFile:
    from kernweave.frontends.decoder.importer import import_decoder
    from kernweave.frontends.decoder.model import DecoderModel

    model = DecoderModel(config)
    return ModelFile({}, model.contents, partial(import_decoder, model), decoder=model)


def open_onnx(file: OnnxFile) -> ModelFile:
    from kernweave.frontends.onnx.importer import declared_ports, import_onnx

    stored = {tensor.name for tensor in file.proto.graph.initializer}
    types = {x.name: x.type.tensor_type for x in file.proto.graph.input if x.name not in stored}
    axis_names = {
        name: [axis.dim_param for axis in kind.shape.dim] if kind.HasField("shape") else None
        for name, kind in types.items()
    }

    def specialised(given: Mapping[str, Any], key: str) -> ModelFile:
        convert = partial(import_onnx, file, given=given)
        return ModelFile(axis_names, lambda: [*file.contents(), key.encode()], convert)

    whole = ModelFile(axis_names, file.contents, partial(import_onnx, file))
    return replace(whole, declared=partial(declared_ports, file), specialised=specialised)


def _is_from_pytorch(source: Source) -> bool:
    """A `.pt2` file is a zip archive, as no other format is."""
    return source.exported is not None or source.read(4) == b"PK\3\4"


def _open_pytorch(source: Source) -> ModelFile:
    if find_spec("torch") is None:
        raise UnsupportedError(
            f"{source.label}: a .pt2 file needs `pip install 'kernweave[torch]'`"
        )
    import torch

    from kernweave.frontends.torch.archive import read_archive
    from kernweave.frontends.torch.exported import Exported

    in_memory = source.exported is not None
    program = Exported(source.exported, source.label) if in_memory else read_archive(source)
    # A file stands for its program, which then need not be lowered to be found in the cache.
    stored = [source.pinned, torch.__version__.encode()]
    contents = program.contents if in_memory else stored.copy
    return ModelFile(program.axis_names, contents, program.convert, is_pytorch=True)


def open_model_file(source: Source) -> ModelFile:
    if _is_from_pytorch(source):
        source.need_no_options("a PyTorch program")
        return _open_pytorch(source)
    if not looks_like_json(source.read(4096)):
        from kernweave.frontends.onnx import reader

        source.need_no_options("an ONNX model")
        return open_onnx(reader.OnnxFile(source))
    if metadata := read_metadata(source):
        return _open_dispatch(source, metadata)
    if "model_type" in source.json.members():
        return open_decoder(source)
    source.need_no_options("an AKG kernel description")
    return _open_description(source)
