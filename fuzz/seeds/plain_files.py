"""Census files, tile machines, cache traces and arrays."""

from __future__ import annotations

import io
import json
from importlib import resources

import numpy as np

from fuzz.mutators import Files
from kernweave.reports.census.file import Census, Line

_SMALL_MACHINE = b"""version = 1
name = "small"
like = "ipu21"
tiles = 6
tile_bytes = 65536
panel_columns = 4
exchange_bytes_per_cycle = 2.5
[formats.f32]
panel_depth = 2
row_multiple = 2
"""


def censuses() -> list[Files]:
    lines = [
        Line(None, {"start fill_zero": 4}),
        Line((0, 1), {"operation.0 gemm_f16": 1400, "operation.1 copy_u64": 12}),
        Line((1, 2), {"operation.2 cast_f16_f32": 3}),
    ]
    return [{"census.txt": Census(lines, 8).to_bytes()}]


def machines() -> list[Files]:
    preset = resources.files("kernweave.mesh").joinpath("ipu21.toml").read_bytes()
    return [{"machine.toml": preset.replace(b"1472", b"8")}, {"machine.toml": _SMALL_MACHINE}]


def traces() -> list[Files]:
    """The recorded values are arbitrary, so the replay finds differences."""
    recorded = {"offset": 3, "pooled_len": 1, "capacities": [256] * 5, "reserved": [0, 0]}
    names = ["reserve", "append", "snapshot", "trim", "ensure", "restore", "view"]
    actions = [{"action": x, "a": 3, "b": 2, "nbytes": 0, "trimmed": 3, **recorded} for x in names]
    arrays = {"shapes": [[1, 2, 256, 256]], "sha256": ["0" * 64]}
    trace = {"ratio": 2, "dim": 3, "dtype": "bfloat16", "actions": actions, **arrays}
    return [{"trace.json": json.dumps(trace).encode()}]


def arrays() -> list[Files]:
    x, ids = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(3)
    buffers = [io.BytesIO() for _ in range(4)]
    np.save(buffers[0], x)
    np.save(buffers[1], np.asfortranarray(x))
    np.savez(buffers[2], x=x, ids=ids)
    np.savez_compressed(buffers[3], x=x, ids=ids)
    names = ["x.npy", "x.npy", "inputs.npz", "inputs.npz"]
    return [{name: buffer.getvalue()} for name, buffer in zip(names, buffers, strict=True)]
