"""Writes a DynamicDispatch graph as a JSON file, and its constants as a binary file beside it."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.export.dynamic_dispatch.op_list import op_list_of
from kernweave.export.dynamic_dispatch.scratch import plan_scratch
from kernweave.frontends.dynamic_dispatch.constants import FLOATS, Constant, constants_in
from kernweave.frontends.dynamic_dispatch.importer import import_dispatch
from kernweave.frontends.dynamic_dispatch.metadata import BFP16, Subgraph, aligned, read_subgraph
from kernweave.frontends.dynamic_dispatch.model import DispatchModel
from kernweave.frontends.dynamic_dispatch.own_fields import KEY, OwnFields
from kernweave.frontends.dynamic_dispatch.parameters import as_attr
from kernweave.ir.builder import Builder
from kernweave.ir.formats import bfp16
from kernweave.ir.graph import Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.json_fields import Field
from kernweave.support.output_files import PARTIAL, atomic_write
from kernweave.support.streaming import in_order

if TYPE_CHECKING:
    from kernweave.backend.emit import Progress

_WEIGHT_TYPES = {"f32": "float", "f16": "float16", "bf16": "bfloat16", "bfp16": BFP16}


def _read(fields: dict[str, Any], path: Path) -> Subgraph:
    return read_subgraph(Field(fields, str(path), ModelError))


def _retype(graph: Subgraph, precision: str) -> None:
    """Gives the layers' weights the precision's type, and all else float32, as a compile does."""
    if precision not in _WEIGHT_TYPES:
        known = ", ".join(_WEIGHT_TYPES)
        raise UnsupportedError(f"a DynamicDispatch graph can hold {known}, but not {precision}")
    weights = {x.tensor.name for x in constants_in(graph) if x.is_weight}
    for x in graph.tensors.values():
        x.place.value["dtype"] = _WEIGHT_TYPES[precision if x.name in weights else "f32"]


def _lay_out(graph: Subgraph) -> None:
    """Gives each tensor its unpadded size, and packs every buffer. Drops unused constants."""
    constants = {x.tensor.name: x for x in constants_in(graph)}
    for label, buffer in graph.buffers.items():
        end, names = 0, []
        for x in graph.packed_in(label):
            if label == "const" and x.name not in constants:
                del graph.place.value["tensor_map"][x.name]
                continue
            size = constants.get(x.name, Constant(x)).plain_size
            x.place.value.update(size_in_bytes=size, offset=end)
            end = aligned(end + size)
            names.append(x.name)
        buffer.place.value.update(buffer_size=end, packed_tensors=names)


def _encoded(constant: Constant, value: Node, rounding: str) -> np.ndarray:
    """Returns the bytes that the constants' file holds for one constant."""
    b, x = Builder(), constant.tensor
    array = static_value(value)
    if array.dtype != np.uint8:  # bytes are BFP16 already
        if x.dtype != BFP16:
            with np.errstate(over="ignore"):
                array = (array.T if constant.is_transposed else array).astype(FLOATS[x.dtype])
        elif np.isfinite(array).all():
            array = static_value(bfp16.encode(b, b.constant(array), rounding))
        else:
            raise ModelError(f"the constant {x.name!r} is not finite, as BFP16 has to be")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _write_constants(
    arrays: Iterable[np.ndarray], count: int, graph_path: Path, progress: Progress
) -> Path:
    """Writes the constants beside the graph, and returns the path of their file.

    The file is named after its content, so an earlier export's constants are never overwritten.
    """
    temporary, digest = graph_path.with_name(f".{uuid.uuid4().hex}{PARTIAL}"), hashlib.sha256()
    try:
        with atomic_write(temporary) as file:
            for done, array in enumerate(arrays, 1):
                for part in (array.data, bytes(aligned(len(array)) - len(array))):
                    file.write(part)
                    digest.update(part)
                progress("Writing constants", done, count)
        path = graph_path.with_name(f"{graph_path.stem}-{digest.hexdigest()[:12]}.bin")
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def _write(
    fields: dict[str, Any],
    value_of: Callable[[Constant], Node],
    own: OwnFields,
    precision: str | None,
    path: Path,
    progress: Progress,
) -> Path:
    """Lays out the graph whose JSON is `fields`, writes it, and returns its constants' path."""
    # Each step changes `fields`, so the next one reads the graph from them again.
    if precision:
        _retype(_read(fields, path), precision)
    _lay_out(_read(fields, path))
    graph = _read(fields, path)
    plan_scratch(graph).apply()
    by_name = {x.tensor.name: x for x in constants_in(graph)}
    constants = [by_name[x.name] for x in graph.packed_in("const")]
    jobs = [(x, value_of(x)) for x in constants]
    arrays = in_order(
        lambda job: _encoded(*job, own.rounding), jobs, lambda job: job[0].tensor.size
    )
    constants_path = _write_constants(arrays, len(constants), path, progress)
    for x in (constant.tensor for constant in constants):
        x.place.value.update(file_name=constants_path.name, file_size=x.size, file_offset=x.offset)
    fields["aux_info"] = {**(fields.get("aux_info") or {}), KEY: own.to_json()}
    with atomic_write(path) as file:
        versions = {"dd_meta_major_version": 1, "dd_meta_minor_version": 0}
        file.write(json.dumps(versions | fields, separators=(",", ":")).encode())
    return constants_path


def export_dispatch(
    model: DispatchModel, path: Path, precision: str | None, progress: Progress
) -> Path:
    """Writes a DynamicDispatch model again, with the same ops and plain constants.

    Returns the path of the constants' file.
    """
    import_dispatch(model)  # checks everything, and finds which ops each override reaches
    fields, b = copy.deepcopy(model.graph.place.value), Builder()
    for op, listed in zip(model.graph.ops, fields["op_list"], strict=True):
        for name, value in model.parameters.applied.get(op.name, {}).items():
            listed["attrs"] = {**(listed.get("attrs") or {}), name: as_attr(value)}

    def value_of(constant: Constant) -> Node:
        original = Constant(model.graph.tensors[constant.tensor.name], constant.op)
        unchanged = original.tensor.dtype == constant.tensor.dtype
        return model.stored(b, original) if unchanged else model.value(b, original, False)

    return _write(fields, value_of, model.own, precision, path, progress)


def export_graph(
    graph: Graph, label: str, path: Path, precision: str | None, progress: Progress
) -> Path:
    """Writes a graph from any other frontend, and returns the path of the constants' file."""
    try:
        listed = op_list_of(graph)
    except UnsupportedError as error:
        raise error.within(label) from None
    own = OwnFields(ports=listed.ports)
    return _write(
        listed.fields, lambda x: listed.constants[x.tensor.name], own, precision, path, progress
    )
