"""A mesh as data, and the cost model that it defines. All its cycles are predictions."""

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
    """What the matrix unit does with operands of one type."""

    dtype: DType
    flops_per_cycle: float  # of one core
    panel_depth: int
    row_multiple: int

    @property
    def label(self) -> str:
        return f"f{8 * self.dtype.itemsize}"


@dataclass(frozen=True)
class Mesh:
    """The methods take numbers, or arrays of them."""

    name: str
    cores: int
    core_bytes: int  # that a plan may use
    exchange_bytes_per_cycle: float  # into one core, and out of it
    barrier_cycles: int
    copy_bytes_per_cycle: float
    call_cycles: int
    gemm_call_cycles: int
    panel_columns: int
    panel_load_cycles: int
    simple_cycles: float  # for one operation on one value
    transcendental_cycles: float
    norm_cycles: float
    formats: Mapping[str, Format]

    def format_named(self, precision: str) -> Format:
        if precision not in self.formats:
            raise UnsupportedError(
                f"{self.name} has no precision {precision!r}; choose from {', '.join(self.formats)}"
            )
        return self.formats[precision]

    def gemm_cycles(self, format: Format, rows: Any, columns: Any, depth: Any) -> Any:
        """Each panel of the right operand is loaded, and all the rows then stream past it."""
        panels = -(-depth // format.panel_depth) * -(-columns // self.panel_columns)
        per_row = 2 * format.panel_depth * self.panel_columns / format.flops_per_cycle
        return self.gemm_call_cycles + panels * (rows * per_row + self.panel_load_cycles)

    def call_of(self, cycles: Any) -> Any:
        """With the cost of the call, where there is anything to do."""
        return np.where(cycles > 0, cycles + self.call_cycles, 0)

    def copy_cycles(self, size: Any) -> Any:
        return self.call_of(size / self.copy_bytes_per_cycle)

    def exchange_cycles(self, busiest_bytes: Any) -> Any:
        cycles = np.ceil(busiest_bytes / self.exchange_bytes_per_cycle)
        return np.where(busiest_bytes > 0, cycles + self.barrier_cycles, 0)


# Each number's least value. Rates are not whole.
_COUNTS = {"tiles": 1, "tile_bytes": 1, "barrier_cycles": 0, "call_cycles": 0}
_COUNTS |= {"gemm_call_cycles": 0, "panel_columns": 1, "panel_load_cycles": 0}
_RATES = ["exchange_bytes_per_cycle", "copy_bytes_per_cycle"]
_RATES += ["simple_cycles", "transcendental_cycles", "norm_cycles"]


def _only(table: Field, names: Collection[str]) -> None:
    for name, member in table.members().items():
        if name not in names:
            near = difflib.get_close_matches(name.lower(), names, 1)
            member.fail(f"unknown; {f'is it {near[0]}?' if near else f'use {list(names)}'}")


def _count(field: Field, least: int, most: int = _LARGEST) -> int:
    return field.integer() if field.integer(least) <= most else field.expect(f"at most {most}")


def _rate(field: Field) -> float:
    return field.number() if 1e-6 <= field.number() <= 1e9 else field.expect("a positive number")


def _format(name: str, table: Field) -> Format:
    _only(table, ["dtype", "flops_per_cycle", "panel_depth", "row_multiple"])
    known = {dtype.name: dtype for dtype in _DTYPES[name]}
    dtype = table.get("dtype", next(iter(known)))
    return Format(
        known[dtype.text()] if dtype.text() in known else dtype.expect(f"one of {list(known)}"),
        _rate(table["flops_per_cycle"]),
        _count(table.get("panel_depth", 1), 1, 1 << 12),
        _count(table.get("row_multiple", 1), 1, 1 << 12),
    )


def _parsed(data: bytes, label: str) -> Field:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        root = Field(tomllib.loads(text), label, UnsupportedError)
    except (ValueError, RecursionError) as error:
        raise UnsupportedError(f"{label}: not a machine description in TOML: {error}") from None
    root.check_depth()
    return root


def _preset(name: str) -> Field:
    return _parsed(resources.files(__package__).joinpath(f"{name}.toml").read_bytes(), name)


def _mesh(own: Field) -> Mesh:
    _only(own, ["version", "name", "like", "formats", *_COUNTS, *_RATES])
    if own.get("version", VERSION).integer() != VERSION:
        own["version"].fail(f"this release reads version {VERSION}; upgrade Kernweave")
    values = dict(own.value)
    if (like := own.get("like")).value is not None:
        if like.text() not in MESH_PRESETS:
            like.expect(f"one of {list(MESH_PRESETS)}")
        base = _preset(like.text()).value
        changed = own.get("formats", {})
        _only(changed, _DTYPES)
        formats = {
            name: table | {key: x.value for key, x in changed.get(name, {}).members().items()}
            for name, table in base["formats"].items()
        }
        values = base | values | {"formats": formats}
    root = Field(values, own.label, own.error)
    _only(root["formats"], _DTYPES)
    formats = {name: _format(name, table) for name, table in root["formats"].members().items()}
    if not formats or ("fp8" in formats and "f16" not in formats):
        root["formats"].fail("f32 or f16 is needed; fp8 products are summed in f16")
    _count(root["tiles"], 1, MOST_CORES)
    numbers: dict[str, Any] = {name: _count(root[name], least) for name, least in _COUNTS.items()}
    numbers |= {name: _rate(root[name]) for name in _RATES}
    numbers["cores"], numbers["core_bytes"] = numbers.pop("tiles"), numbers.pop("tile_bytes")
    return Mesh(own.get("name", Path(own.label).stem).text(), formats=formats, **numbers)


def find_mesh(target: str) -> Mesh:
    """A preset, or the path of a description."""
    if target in MESH_PRESETS:
        return _mesh(_preset(target))
    return _mesh(_parsed(read_input(target, UnsupportedError, LARGEST_MACHINE_BYTES), target))
