"""Reading a `.pt2` file.

`torch.export.load` unpickles parts of the file and loads any native code in it. This reads only
the graph and the raw weights.
"""

from __future__ import annotations

import ast
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants
from torch.utils import _pytree as pytree

from kernweave.errors import KernweaveError, ModelError, UnsupportedError
from kernweave.frontends.sources import Source
from kernweave.frontends.torch.exported import Exported

_ARITHMETIC = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant)
_ARITHMETIC += (ast.UnaryOp, ast.BinOp, ast.Compare, ast.unaryop, ast.operator, ast.cmpop)  # type: ignore[assignment]


def _size_texts(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield from [data["expr_str"]] if "expr_str" in data else ()
        data = list(data.values())
    for item in data if isinstance(data, list) else ():
        yield from _size_texts(item)


def _check_size_text(text: str) -> None:
    """PyTorch evaluates it as Python. SymPy's constructors have capitals; no built-in does."""
    for part in ast.walk(ast.parse(text, mode="eval")):
        plain = isinstance(part, _ARITHMETIC)
        if isinstance(part, ast.Call):
            plain = bool(re.fullmatch(r"[A-Z]\w+|floor|ceiling", ast.unparse(part.func)))
        elif isinstance(part, ast.Constant) and isinstance(part.value, str):
            plain = bool(re.fullmatch(r"[\w.+-]+", part.value))
        if not plain:
            raise ModelError(f"{text!r} is not a size")


def _check_unpickled(reader: Any, name: str) -> None:
    files = reader.get_file_names()
    for folder, config in (
        (constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT),
        (constants.CONSTANTS_DIR, constants.CONSTANTS_CONFIG_FILENAME_FORMAT),
    ):
        if f"{folder}{name}.pt" in files:
            raise UnsupportedError("its weights are pickled; save it again with a newer PyTorch")
        for key, entry in json.loads(reader.read_string(config.format(name)))["config"].items():
            if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                raise UnsupportedError(f"{key!r} is pickled, and loading it could run any code")


def _flatten_call(data: Any) -> Any:
    """Drops the classes that the module takes and returns, which may not be importable here.

    Returns the keys of its result, if that had any.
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
    content = source.content
    reader = PT2ArchiveReader(io.BytesIO(content) if isinstance(content, bytes) else str(content))
    graphs = [x for x in reader.get_file_names() if x.startswith(constants.MODELS_DIR)]
    if len(graphs) != 1:
        raise UnsupportedError(f"it holds {len(graphs)} exported programs, and needs exactly one")
    name = graphs[0].removeprefix(constants.MODELS_DIR).removesuffix(".json")
    _check_unpickled(reader, name)
    data = json.loads(reader.read_bytes(graphs[0]))
    for text in set(_size_texts(data)):
        _check_size_text(text)
    keys = _flatten_call(data)
    exported = serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, data),
        _package._load_state_dict(reader, name),
        _package._load_constants(reader, name),
    )
    return Exported(exported, source.label, keys)


def read_archive(source: Source) -> Exported:
    try:
        return _read(source)
    except KernweaveError as error:
        raise type(error)(f"{source.label}: {error}") from None
    except Exception as error:  # PyTorch's reader has no error class of its own
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{source.label}: not a program that PyTorch {torch.__version__} can read; "
            f"write one with torch.export.save ({reason})"
        ) from None
