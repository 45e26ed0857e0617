"""Tells model formats apart by their content. Each frontend is imported only when it is needed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from kernweave.frontends.gguf.parts import is_gguf
from kernweave.frontends.sources import Source
from kernweave.support.errors import UnsupportedError

if TYPE_CHECKING:
    from kernweave.frontends.model_file import ModelFile

_ZIP_MAGIC = b"PK\3\4"  # A `.pt2` file is a zip archive, and no other format is.
_IR_VERSION_TAG = b"\x08"  # Nearly every ONNX file starts with this, and no JSON does.


def _is_pytorch(source: Source) -> bool:
    return source.exported is not None or source.peek(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def is_onnx(source: Source) -> bool:
    """ONNX has no mark of its own, so a file is taken for it if it has no other format's."""
    if source.peek(1) == _IR_VERSION_TAG:
        return True
    from kernweave.support.json_fields import looks_like_json

    return not (_is_pytorch(source) or is_gguf(source) or looks_like_json(source.peek(4096)))


def open_model_file(source: Source) -> ModelFile:
    if is_onnx(source):
        return _open_onnx(source)
    if is_gguf(source):
        return _open_language_model(source)
    return _open_pytorch(source) if _is_pytorch(source) else _open_json(source)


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


def _open_language_model(source: Source) -> ModelFile:
    from kernweave.frontends.decoder.file import DecoderFile

    return DecoderFile(source)


def _open_json(source: Source) -> ModelFile:
    """Opens a DynamicDispatch graph, a language model's config or an AKG kernel description."""
    from kernweave.frontends.dynamic_dispatch.metadata import read_metadata

    if metadata := read_metadata(source):
        from kernweave.frontends.dynamic_dispatch.file import DispatchFile

        return DispatchFile(source, metadata)
    if "model_type" in source.json.members():
        return _open_language_model(source)
    from kernweave.frontends.akg.file import DescriptionFile

    source.need_no_options("an AKG kernel description")
    return DescriptionFile(source)
