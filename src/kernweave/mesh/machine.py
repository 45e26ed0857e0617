"""A mesh's description, read from TOML, and its cost model. All cycle counts are predictions."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT16, FLOAT32, DType
from kernweave.machine.target import MESH_PRESETS
from kernweave.support.errors import UnsupportedError
from kernweave.support.input_files import read_input
from kernweave.support.json_fields import Field
from kernweave.support.limits import LARGEST_MACHINE_BYTES, MOST_CORES

VERSION = 1
_LARGEST = 1 << 40
_DTYPES: dict[str, list[DType]] = {
    "f32": [FLOAT32],
    "f16": [FLOAT16],
    "fp8": [dtype for dtype in NARROW_FLOATS if dtype.itemsize == 1],
}


@dataclass(frozen=True)
class Format:
    """How the matrix unit multiplies operands of one type.

    The unit loads one operand in panels, which are `panel_depth` long on the summed axis, and
    streams the rows of the other operand past each panel, `row_multiple` at a time.
    """

    dtype: DType
    flops_per_cycle: float  # of one core
    panel_depth: int
    row_multiple: int

    @property
    def label(self) -> str:
        return f"f{8 * self.dtype.itemsize}"


@dataclass(frozen=True)
class Mesh:
    """A chip of many cores. docs/tiles.md explains its numbers.

    The methods that predict cycles take numbers, or arrays with a number for each core or option.
    """

    name: str
    cores: int
    core_bytes: int  # the memory that a plan may use on each core
    exchange_bytes_per_cycle: float  # into one core, and out of it
    barrier_cycles: int
    copy_bytes_per_cycle: float
    call_cycles: int
    gemm_call_cycles: int
    panel_columns: int
    panel_load_cycles: int
    simple_cycles: float  # for one operation on one value
    transcendental_cycles: float  # for one exp, log or the like
    norm_cycles: float  # for one operation in a norm, whose statistics are float32
    formats: Mapping[str, Format]

    def format_named(self, precision: str) -> Format:
        if precision not in self.formats:
            raise UnsupportedError(
                f"{self.name} has no precision {precision!r}; choose from {', '.join(self.formats)}"
            )
        return self.formats[precision]

    def gemm_cycles(self, format: Format, rows: Any, columns: Any, depth: Any) -> Any:
        """Predicts one matmul: each panel is loaded, and all the rows then stream past it."""
        panels = -(-depth // format.panel_depth) * -(-columns // self.panel_columns)
        per_row = 2 * format.panel_depth * self.panel_columns / format.flops_per_cycle
        return self.gemm_call_cycles + panels * (rows * per_row + self.panel_load_cycles)

    def kernel_cycles(self, cycles: Any) -> Any:
        """Adds the cost of a call to the cycles of its work. No work needs no call."""
        return np.where(cycles > 0, cycles + self.call_cycles, 0)

    def copy_cycles(self, size: Any) -> Any:
        return self.kernel_cycles(size / self.copy_bytes_per_cycle)

    def exchange_cycles(self, busiest_bytes: Any) -> Any:
        """Predicts an exchange from the most bytes that any core sends or receives."""
        cycles = np.ceil(busiest_bytes / self.exchange_bytes_per_cycle)
        return np.where(busiest_bytes > 0, cycles + self.barrier_cycles, 0)


# The keys that hold whole numbers, each with its least value.
_COUNTS = {"tiles": 1, "tile_bytes": 1, "barrier_cycles": 0, "call_cycles": 0}
_COUNTS |= {"gemm_call_cycles": 0, "panel_columns": 1, "panel_load_cycles": 0}
# The keys that may hold fractions.
_RATES = ["exchange_bytes_per_cycle", "copy_bytes_per_cycle"]
_RATES += ["simple_cycles", "transcendental_cycles", "norm_cycles"]


def _refuse_unknown_keys(table: Field, names: Collection[str]) -> None:
    for name, member in table.members().items():
        if name not in names:
            near = difflib.get_close_matches(name.lower(), names, 1)
            member.fail(f"unknown; {f'is it {near[0]}?' if near else f'use {list(names)}'}")


def _read_count(field: Field, least: int, most: int = _LARGEST) -> int:
    return field.integer() if field.integer(least) <= most else field.expect(f"at most {most}")


def _read_rate(field: Field) -> float:
    return field.number() if 1e-6 <= field.number() <= 1e9 else field.expect("a positive number")


def _read_format(name: str, table: Field) -> Format:
    _refuse_unknown_keys(table, ["dtype", "flops_per_cycle", "panel_depth", "row_multiple"])
    known = {dtype.name: dtype for dtype in _DTYPES[name]}
    dtype = table.get("dtype", next(iter(known)))
    return Format(
        known[dtype.text()] if dtype.text() in known else dtype.expect(f"one of {list(known)}"),
        _read_rate(table["flops_per_cycle"]),
        _read_count(table.get("panel_depth", 1), 1, 1 << 12),
        _read_count(table.get("row_multiple", 1), 1, 1 << 12),
    )


def _parse_toml(data: bytes, label: str) -> Field:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        root = Field(tomllib.loads(text), label, UnsupportedError)
    except (ValueError, RecursionError) as error:
        raise UnsupportedError(f"{label}: not a machine description in TOML: {error}") from None
    root.check_depth()
    return root


def _preset(name: str) -> Field:
    return _parse_toml(resources.files(__package__).joinpath(f"{name}.toml").read_bytes(), name)


def _with_preset(description: Field) -> Field:
    """Completes a description from the preset that its `like` names, if it names one."""
    like = description.get("like")
    if like.value is None:
        return description
    if like.text() not in MESH_PRESETS:
        like.expect(f"one of {list(MESH_PRESETS)}")
    preset = _preset(like.text()).value
    changed = description.get("formats", {})
    _refuse_unknown_keys(changed, _DTYPES)
    formats = {
        name: table | {key: x.value for key, x in changed.get(name, {}).members().items()}
        for name, table in preset["formats"].items()
    }
    values = preset | description.value | {"formats": formats}
    return Field(values, description.label, description.error)


def _read_mesh(description: Field) -> Mesh:
    _refuse_unknown_keys(description, ["version", "name", "like", "formats", *_COUNTS, *_RATES])
    if description.get("version", VERSION).integer() != VERSION:
        description["version"].fail(f"this release reads version {VERSION}; upgrade Kernweave")
    root = _with_preset(description)
    _refuse_unknown_keys(root["formats"], _DTYPES)
    formats = {name: _read_format(name, x) for name, x in root["formats"].members().items()}
    if not formats or ("fp8" in formats and "f16" not in formats):
        root["formats"].fail("f32 or f16 is needed; fp8 products are summed in f16")
    _read_count(root["tiles"], 1, MOST_CORES)
    numbers: dict[str, Any] = {key: _read_count(root[key], least) for key, least in _COUNTS.items()}
    numbers |= {key: _read_rate(root[key]) for key in _RATES}
    return Mesh(
        name=description.get("name", Path(description.label).stem).text(),
        cores=numbers.pop("tiles"),
        core_bytes=numbers.pop("tile_bytes"),
        formats=formats,
        **numbers,
    )


def find_mesh(target: str) -> Mesh:
    """Returns the mesh that `target` names: a preset, or the path of a TOML description."""
    if target in MESH_PRESETS:
        return _read_mesh(_preset(target))
    data = read_input(target, UnsupportedError, LARGEST_MACHINE_BYTES)
    return _read_mesh(_parse_toml(data, target))
