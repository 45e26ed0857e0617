"""AKG kernel descriptions, and tuning tables for them."""

from __future__ import annotations

import json
from typing import Any

from fuzz.mutators import Files
from kernweave.frontends.akg.description import read_description
from kernweave.frontends.sources import Source
from kernweave.tuning.tables.keys import description_keys
from kernweave.tuning.tables.measurement import Measurement, Trial
from kernweave.tuning.tables.table import Table

_NZ = "FRACTAL_NZ"


def _tensor(name: str, *shape: int, dtype: str = "float32", **more: Any) -> dict[str, Any]:
    return {"tensor_name": name, "shape": list(shape), "data_type": dtype, **more}


def _op(name: str, operands: list[Any], result: dict[str, Any], **attrs: Any) -> dict[str, Any]:
    listed = [{"name": key, "value": value} for key, value in attrs.items()]
    groups = [[x] for x in operands]
    return {"name": name, "input_desc": groups, "output_desc": [result], "attr": listed}


def _description(*ops: dict[str, Any]) -> bytes:
    made = [op["output_desc"][0] for op in ops]
    used = {x["tensor_name"]: x for op in ops for (x,) in op["input_desc"]}
    inputs = [[x] for x in used.values() if x not in made and "value" not in x]
    ports = {"input_desc": inputs, "output_desc": made[-1:]}
    return json.dumps({"op": "fused", "process": "cuda", "op_desc": ops, **ports}).encode()


def _descriptions() -> list[bytes]:
    x, w, y, z = (_tensor(name, 4, 8) for name in "xwyz")
    two, places = _tensor("two", 1, value=2), _tensor("places", 4, dtype="int32")
    blocks, packed = (_tensor(name, 1, 1, 16, 16, format=_NZ) for name in ("blocks", "packed"))
    image, filters = _tensor("image", 1, 5, 5, 2), _tensor("filters", 4, 3, 3, 2)
    bounds = {"begin": [1, 0], "end": [3, 8], "strides": [1, 2], "end_mask": 2}
    window = {"stride": [2, 2], "dilation": [1, 1], "pad_list": [1, 1, 1, 1]}
    alone = [
        _op("MatMul", [x, w], _tensor("y", 4, 4), transpose_b=True),
        _op("Conv2D", [image, filters], _tensor("y", 1, 3, 3, 4), **window),
        _op("Transpose", [x], _tensor("y", 8, 4), perm=[1, 0]),
        _op("Tile", [x], _tensor("y", 8, 24), multiples=[2, 3]),
        _op("Concat", [x, w], _tensor("y", 8, 8), axis=0),
        _op("Gather", [x, places], y, axis=0),
        _op("OneHot", [places, two, two], y, depth=8, axis=-1),
        _op("PadAkg", [x], _tensor("y", 5, 10), head=[1, 0], tail=[0, 2], pad_val=3),
        _op("UnPadAkg", [x], _tensor("y", 3, 8), tail=[1, 0]),
        _op("StridedSlice", [x], _tensor("y", 2, 4), **bounds),
        _op("BroadcastTo", [two], y),
        _op("Cast", [x], _tensor("y", 4, 8, dtype="float16"), dst_type="float16"),
    ]
    chains = [
        [_op("Mul", [x, w], y), _op("ReduceSum", [y], _tensor("z", 4), axis=[1], keep_dims=False)],
        [_op("Pow", [x, two], y), _op("InplaceAssign", [w, y, y], z, fake_output=True)],
        [_op("Reshape", [x], flat := _tensor("y", 32)), _op("Exp", [flat], _tensor("z", 32))],
        [_op("TransData", [x], blocks), _op("MatMul", [blocks, blocks], packed)],
    ]
    return [_description(*ops) for ops in (*chains, *([op] for op in alone))]


def descriptions() -> list[Files]:
    return [{"kernel.json": x} for x in _descriptions()]


def tabled_descriptions() -> list[bytes]:
    """A reduction, a map and a product."""
    return _descriptions()[:5:2]


def tables() -> list[Files]:
    attrs = {"enable_atomic_add": True, "enable_auto_fuse": False, "vector_load_type": "float4"}
    entry = {"dim": "0 0 2 2 0 1 8 8", "bind_block": "2 1", "bind_thread": "32 2", "attrs": attrs}
    trials = (Trial({"rows": 2}, 1.5),)
    measured = Measurement("0a1b", "loops", "CPU", "x86-64", 1, {"n": 4}, {"rows": 2}, 1.5, trials)
    files = []
    for description in tabled_descriptions():
        table = Table.empty("table.json")
        keys = description_keys(read_description(Source("kernel.json", description)))
        table.set_entry(keys, entry)
        table.record(keys, measured)
        files.append({"table.json": table.to_bytes()})
    return files
