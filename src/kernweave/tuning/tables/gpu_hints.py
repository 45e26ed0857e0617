"""Translates between AKG's GPU attrs and a GPU kernel's knobs, in both directions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kernweave.fusion.groups import Group
from kernweave.kernels.gpu.launch import BLOCKS, THREADS
from kernweave.kernels.knobs import Knob
from kernweave.tuning.tables.lookup import UNTILED

LAUNCH_KNOBS = {"bind_block": BLOCKS, "bind_thread": THREADS}
# The knob that each switch sets, and its values for off and on.
SWITCHES = {
    "enable_atomic_add": ("atomic", 0, 1),
    "enable_auto_fuse": ("merge_loops", 0, 1),
    "pragma_enable_tensor_core": ("tensor_core", 0, 1),
    "use_shared_memory": ("shared", 0, 1),
}
# The attrs that set no knob, each with the reason.
UNUSED = {
    "enable_double_buffer": "staged tiles always have two buffers or more",
    "enable_invariant_hoist": "the assembler always lifts what it can",
}
VECTOR_LOADS = {f"float{count}": 4 * count for count in (1, 2, 3, 4)}
_PRODUCT_TILES = ("rows", "columns", "depth")


def tiled_knobs(tiles: Sequence[int], group: Group) -> dict[str, int]:
    """Returns the knobs that the tile sizes of a `dim` attr set.

    Tiles apply by position, with the loops that are not reduced first. The last tile of a reduction
    is dropped, because a team of threads always reduces a whole row.
    """
    if group.anchor:
        return dict(zip(_PRODUCT_TILES, tiles[-3:], strict=False))
    if not group.axes:
        return {f"tile_{axis}": tile for axis, tile in enumerate(reversed(tiles))}
    kept = tiles[:-1] or tiles
    return {} if UNTILED in kept else {"rows": math.prod(kept)}


def entry_for(
    knobs: Mapping[str, Knob], grid: Sequence[int], block: Sequence[int]
) -> dict[str, Any]:
    """Returns the fields of a leaf that ask for this schedule, as far as AKG's attrs can."""
    values = {name: knob.value for name, knob in knobs.items()}
    tiles = [values[name] for name in _PRODUCT_TILES if name in values]
    tiles += [UNTILED] * (len(tiles) == 1)
    sides = [value for name, value in values.items() if name.startswith("tile_")]
    tiles += [max(side, 1) for side in reversed(sides)] * any(sides)
    attrs: dict[str, Any] = {
        attr: bool(values[knob])
        for attr, (knob, _, _) in SWITCHES.items()
        if knob in values and knob != "merge_loops"
    }
    attrs["vector_load_type"] = f"float{values['vector_bytes'] // 4}"
    return {
        "dim": " ".join(f"0 {axis} {tile} {tile}" for axis, tile in enumerate(tiles)),
        "bind_block": " ".join(str(max(size, 1)) for size in grid),
        "bind_thread": " ".join(map(str, block)),
        "attrs": attrs,
    }
