"""Looks up the attrs that a table gives a kernel description, with AKG's precedence."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from kernweave.frontends.akg.description import Description
from kernweave.support.errors import TableError
from kernweave.support.json_fields import Field
from kernweave.tuning.tables.keys import ANY_SHAPE, Keys, description_keys, early_keys
from kernweave.tuning.tables.table import TILING_FIELDS, Table, attrs_of

UNTILED = 65535  # AKG's tile size for a loop that is left whole
_BANDS = 16
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_MAPPING = re.compile(r"[bt][0-2]|-")


class Tile(NamedTuple):
    """The tile sizes that a `dim` attr gives one loop. A band is a nest of loops."""

    band: int
    axis: int | str  # only a label: tiles apply by their position in the band
    outer: int
    inner: int


Tiling = tuple[Tile, ...]


@dataclass(frozen=True)
class Found:
    """The result of a lookup: the attrs, and where each came from."""

    keys: Keys  # as they were looked up: perhaps with `any_shape`, or the earlier spelling
    attrs: dict[str, Any]
    origins: dict[str, str]  # "given", "leaf attrs", "compute attrs", "leaf" or "synthesised"
    reached: str = "nothing"  # or "compute" or "leaf": how far the keys led


def _integer(token: str) -> int:
    if not _INTEGER.fullmatch(token):
        raise TableError(f"{token!r} is not a whole number")
    return int(token)


def _tile(tokens: list[str]) -> Tile:
    band, outer, inner = (_integer(tokens[i]) for i in (0, 2, 3))
    if not 0 <= band < _BANDS:
        raise TableError(f"band {band} is not between 0 and {_BANDS - 1}")
    for token in tokens[4:]:
        if not _MAPPING.fullmatch(token):
            raise TableError(f"{token!r} is not a mapping: b0 to b2, t0 to t2, or -")
    axis = int(tokens[1]) if _INTEGER.fullmatch(tokens[1]) else tokens[1]
    return Tile(band, axis, outer if outer > 0 else UNTILED, inner if inner > 0 else UNTILED)


def parse_dim(text: str) -> Tiling:
    """Parses a `dim` attr, which lists a band, an axis, an outer and an inner tile for each loop.

    Two GPU mappings may follow each of these tuples. They are checked and then ignored.
    """
    tokens = text.split()
    width = 6 if any(map(_MAPPING.fullmatch, tokens[4:5])) else 4
    if len(tokens) % width:
        raise TableError(
            f"{text!r} does not divide into tuples of {width}: band, axis, outer tile, inner tile"
            + ", two mappings" * (width == 6)
        )
    return tuple(_tile(tokens[i : i + width]) for i in range(0, len(tokens), width))


def parse_bind(text: str) -> tuple[int, int, int]:
    """Parses `bind_block` or `bind_thread` into x, y and z. Missing sizes are 1."""
    sizes = [_integer(token) for token in text.split()]
    if len(sizes) > 3 or any(size < 1 for size in sizes):
        raise TableError(f"{text!r} is not up to three sizes of 1 or more")
    x, y, z, *_ = *sizes, 1, 1, 1
    return x, y, z


def tiling_fault(name: str, value: Any) -> str | None:
    """Returns what is wrong with a `dim`, `bind_block` or `bind_thread` attr, or None."""
    if name not in TILING_FIELDS or value is None:
        return None
    if not isinstance(value, str):
        return f"expected numbers in a text, found {value!r}"
    try:
        (parse_dim if name == "dim" else parse_bind)(value)
    except TableError as error:
        return str(error)
    return None


def _batch_values(shape: tuple[int, ...]) -> dict[str, str]:
    """Returns the tiling that AKG synthesises for a batched matmul with this result shape."""
    batch = shape[:-2]
    wide = [axis for axis, size in enumerate(batch) if size > 1]
    if not wide:
        return {}
    tiles = ["1 1"] * len(wide) + ["64 64", "64 64", "64 4"]
    y, x, *_ = *batch[wide[0] :], 1
    dim = " ".join(f"0 {axis} {tile}" for axis, tile in enumerate(tiles))
    return {"dim": dim, "bind_block": f"{x} {y}"}


def _depth(table: Table, keys: Keys) -> int:
    """Returns how far the keys lead: 2 to a leaf, 1 to a compute entry, and 0 nowhere."""
    return 2 if table.leaf(keys).value else 1 if keys.compute in table.content else 0


def look_up(
    table: Table, description: Description, given: Mapping[str, Any] = MappingProxyType({})
) -> Found:
    """Returns the attrs for a description.

    The caller's `given` attrs come first. Then come the leaf's attrs or, if it has none, the
    compute entry's; then the leaf's own tiling fields; and last a synthesised tiling.
    """
    batched = description.process in ("cuda", "cpu") and any(
        op.name == "BatchMatMul" for op in description.ops
    )
    spellings = [description_keys(description), early_keys(description)]
    if batched:
        spellings = [replace(keys, shape=ANY_SHAPE) for keys in spellings]
    keys = max(spellings, key=lambda keys: _depth(table, keys))
    leaf = table.leaf(keys)

    attrs, origins = dict(given), dict.fromkeys(given, "given")
    for name, value in given.items():
        if value and (fault := tiling_fault(name, value)):
            raise TableError(f"the given {name}: {fault}")

    def take(name: str, place: Field, origin: str) -> None:
        if fault := tiling_fault(name, place.value):
            place.fail(fault)
        attrs[name], origins[name] = place.value, origin

    leaf_attrs = attrs_of(leaf)
    for name, place in (leaf_attrs or attrs_of(table.root.get(keys.compute, {}))).items():
        if not attrs.get(name):
            take(name, place, "leaf attrs" if leaf_attrs else "compute attrs")
    synthesised = _batch_values(description.outputs[0].shape) if batched and leaf_attrs else {}
    for name in TILING_FIELDS if description.process == "cuda" else ("dim",):
        if attrs.get(name):
            continue
        if leaf.get(name).value:
            take(name, leaf[name], "leaf")
        elif name in synthesised:
            attrs[name], origins[name] = synthesised[name], "synthesised"
    return Found(keys, attrs, origins, ("nothing", "compute", "leaf")[_depth(table, keys)])
