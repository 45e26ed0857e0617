"""Tells model formats apart by their content. Each frontend is imported only when it is needed."""

from __future__ import annotations

from importlib.util import find_spec

from kernweave.frontends.model_file import ModelFile
from kernweave.frontends.sources import Source
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import looks_like_json

_ZIP_MAGIC = b"PK\3\4"  # A `.pt2` file is a zip archive, and no other format is.


def open_model_file(source: Source) -> ModelFile:
    if source.exported is not None or source.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
        return _open_pytorch(source)
    if looks_like_json(source.read(4096)):
        return _open_json(source)
    return _open_onnx(source)


def _open_pytorch(source: Source) -> ModelFile:
    source.need_no_options("a PyTorch program")
    if find_spec("torch") is None:
        raise UnsupportedError(
            f"{source.label}: a .pt2 file needs `pip install 'kernweave[torch]'`"
        )
    from kernweave.frontends.torch.file import ExportedFile

    return ExportedFile(source)


def _open_onnx(source: Source) -> ModelFile:
    from kernweave.frontends.onnx.file import OnnxModelFile
    from kernweave.frontends.onnx.reader import OnnxFile

    source.need_no_options("an ONNX model")
    return OnnxModelFile(OnnxFile(source))


def _open_json(source: Source) -> ModelFile:
    """Opens a DynamicDispatch graph, a language model's config or an AKG kernel description."""
    from kernweave.frontends.dynamic_dispatch.metadata import read_metadata

    if metadata := read_metadata(source):
        from kernweave.frontends.dynamic_dispatch.file import DispatchFile

        return DispatchFile(source, metadata)
    if "model_type" in source.json.members():
        from kernweave.frontends.decoder.file import DecoderFile

        return DecoderFile(source)
    from kernweave.frontends.akg.file import DescriptionFile

    source.need_no_options("an AKG kernel description")
    return DescriptionFile(source)
