"""DynamicDispatch graphs, each with a file of constants."""

from __future__ import annotations

import json
from collections.abc import Callable

from examples.sdxl_graph import BF16, BFP16, Writer
from fuzz.mutators import Files
from kernweave.frontends.dynamic_dispatch.constants import constants_in
from kernweave.frontends.dynamic_dispatch.metadata import read_subgraph
from kernweave.frontends.dynamic_dispatch.own_fields import KEY, OwnFields, PortLayout
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field


def _layer(g: Writer, shape: list[int], channels: int) -> tuple[str, str]:
    number = len(g.tensors)
    return g.tensor(f"w{number}", shape, BFP16), g.tensor(f"b{number}", [channels], "float")


def _gains(g: Writer, channels: int) -> tuple[str, str]:
    return g.tensor("gain", [channels]), g.tensor("shift", [channels])


def _convolution(g: Writer) -> None:
    x = g.tensor("x", [1, 4, 4, 8], BF16, "in")
    x = g.op("GroupNorm", [x], constants=_gains(g, 8), groups=2, epsilon=0.01)
    weights = _layer(g, [8, 3, 3, 8], 8)
    g.op("IConv", [x], [1, 2, 2, 8], constants=weights, label="out", stride=2, padding=1)


def _dense(g: Writer) -> None:
    x = g.op("BF16_to_BFP16", [g.tensor("x", [1, 3, 8], BF16, "in")], [1, 4, 8], BFP16)
    x = g.op("MatMul", [x], [1, 4, 16], constants=_layer(g, [8, 16], 16))
    g.op("LayerNorm", [x], constants=_gains(g, 16), label="out")


def _attention(g: Writer) -> None:
    x = g.tensor("x", [1, 4, 8], BF16, "in")
    values = g.op("MatMul_Transpose", [x], [1, 8, 4], constants=_layer(g, [8, 8], 8))
    g.op("MHA", [x, x, values], [1, 4, 8], label="out", head_size=4, keys=3)


def _movement(g: Writer) -> None:
    x, row = g.tensor("x", [1, 2, 2, 8], BF16, "in"), g.tensor("row", [1, 1, 1, 8], BF16, "in")
    x = g.op("NNI", [g.op("BroadcastAdd", [row, x])], [1, 4, 4, 8])
    g.op("Concat", [x, g.op("ElwMul", [x, g.op("SILU", [x])])], [1, 4, 4, 16], label="out")


def _files(write: Callable[[Writer], None]) -> Files:
    write(g := Writer())
    ports = {"x": PortLayout(tuple(g.shape("x")), tuple(range(len(g.shape("x")))))}
    graph, end = g.graph() | {"aux_info": {KEY: OwnFields(ports=ports).to_json()}}, 0
    for constant in constants_in(read_subgraph(Field(graph, "meta.json", ModelError))):
        place = {"file_name": "constants.bin", "file_size": constant.plain_size, "file_offset": end}
        g.tensors[constant.tensor.name] |= place
        end += constant.plain_size
    return {"meta.json": json.dumps(graph).encode(), "constants.bin": b"\x3c" * end}


def graphs() -> list[Files]:
    return [_files(write) for write in (_convolution, _dense, _attention, _movement)]
