"""Reads the `.pt2` files that `torch.export.save` writes.

`torch.export.load` unpickles parts of the file and loads any native code in it. This module reads
only the graph and the raw weights.
"""

from __future__ import annotations

import io
import json
import math
import re
from typing import Any
from zipfile import ZipFile

import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants
from torch.utils import _pytree as pytree

from kernweave.frontends.sources import Source
from kernweave.frontends.torch.exported import Exported
from kernweave.frontends.torch.vetting import check_graph, check_quotable
from kernweave.support.errors import KernweaveError, ModelError, UnsupportedError
from kernweave.support.input_files import check_unpacked_size
from kernweave.support.json_fields import Field, parse_json
from kernweave.support.limits import GROWTH, LARGEST_TEXT_BYTES, MOST_FOLDED_ELEMENTS, check_limit


def _json(reader: Any, member: str) -> Field:
    size = reader.archive_file.get_record_size(member)
    check_limit(size, LARGEST_TEXT_BYTES, "its JSON has {} bytes")
    return parse_json(reader.read_bytes(member), member, ModelError)


def _check_stored(reader: Any, folder: str, key: str, entry: Field) -> None:
    """Refuses a stored tensor that is pickled, or that has too little data for its shape."""
    check_quotable(key)
    if entry["use_pickle"].value or not re.fullmatch(
        r"(weight|tensor)_\d+", entry["path_name"].text()
    ):
        raise UnsupportedError(f"{key!r} is pickled, and loading it could run any code")
    check_graph(entry.value)
    sizes = entry["tensor_meta"]["sizes"].elements()
    elements = math.prod(size["as_int"].integer(0) for size in sizes)
    held = reader.archive_file.get_record_size(folder + entry["path_name"].text())
    if elements and not held:  # PyTorch would make up zeros
        raise ModelError(f"{key!r} has no data")
    if elements > max(MOST_FOLDED_ELEMENTS, GROWTH * held):  # a stride of 0 repeats its data
        raise ModelError(f"{key!r} has {held:,} bytes for {elements:,} elements")


def _check_weights(reader: Any, name: str) -> None:
    files = reader.get_file_names()
    for folder, config in (
        (constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT),
        (constants.CONSTANTS_DIR, constants.CONSTANTS_CONFIG_FILENAME_FORMAT),
    ):
        if f"{folder}{name}.pt" in files:
            raise UnsupportedError("its weights are pickled; save it again with a newer PyTorch")
        for key, entry in _json(reader, config.format(name))["config"].members().items():
            _check_stored(reader, folder, key, entry)


def _opened(source: Source) -> Any:
    content = source.pinned
    stream: Any = io.BytesIO(content) if isinstance(content, bytes) else content.stream()
    size = stream.seek(0, io.SEEK_END)
    with ZipFile(stream) as archive:
        check_unpacked_size(archive, size, "its zip", ModelError)
    stream.seek(0)
    return PT2ArchiveReader(stream)


def _flatten_call(data: Any) -> Any:
    """Drops the classes that the module takes and returns, which may not be importable here.

    Returns the keys of the module's result, if that was a dictionary.
    """
    module = data["graph_module"]
    module["module_call_graph"] = module["module_call_graph"][:1]
    call, signature = module["module_call_graph"][0]["signature"], module["signature"]
    keys = json.loads(call["out_spec"])[1]["context"]
    inputs = [x for x in signature["input_specs"] if {"user_input", "constant_input"} & x.keys()]
    outputs = [x for x in signature["output_specs"] if "user_output" in x]
    call["in_spec"] = pytree.treespec_dumps(pytree.tree_structure(((0,) * len(inputs), {})))
    call["out_spec"] = pytree.treespec_dumps(pytree.tree_structure((0,) * len(outputs)))
    call["forward_arg_names"] = None
    return json.loads(keys) if isinstance(keys, str) and keys.startswith("[") else keys


def _read(source: Source) -> Exported:
    reader = _opened(source)
    graphs = [x for x in reader.get_file_names() if x.startswith(constants.MODELS_DIR)]
    if len(graphs) != 1:
        raise UnsupportedError(f"it holds {len(graphs)} exported programs, and needs exactly one")
    name = graphs[0].removeprefix(constants.MODELS_DIR).removesuffix(".json")
    _check_weights(reader, name)
    root = _json(reader, graphs[0])
    check_graph(data := root.value)
    # PyTorch would run these as Python. Kernweave only parses them as arithmetic.
    guards, data["guards_code"] = [x.text() for x in root.get("guards_code", []).elements()], []
    keys = _flatten_call(data)
    exported = serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, data),
        _package._load_state_dict(reader, name),
        _package._load_constants(reader, name),
    )
    return Exported(exported, source.label, keys, guards)


def read_archive(source: Source) -> Exported:
    try:
        return _read(source)
    except KernweaveError as error:
        raise error.within(source.label) from None
    except Exception as error:  # PyTorch's reader has no error class of its own
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{source.label}: not a program that PyTorch {torch.__version__} can read; "
            f"write one with torch.export.save ({reason})"
        ) from None
