"""Translates AKG's attrs into hints: values for a kernel's knobs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernweave.fusion.groups import Group
from kernweave.tuning.tables import gpu_hints
from kernweave.tuning.tables.lookup import parse_bind, parse_dim

_LAUNCH = "a CPU has no launch grid; tasks follow the thread count"
_DEVICE = "it concerns hardware that this target does not have"
_TAILS = "ragged ends always get code of their own"
_SHARING = "all outer loops are always shared among the threads"
# The attrs that set no knob, each with the reason.
_UNUSED = {
    "bind_block": _LAUNCH,
    "bind_thread": _LAUNCH,
    "enable_auto_inline": "intermediates always stay in registers where the kernel allows it",
    "enable_cover_protect_optimize": _DEVICE,
    "enable_post_poly_loop_partition": _TAILS,
    "enable_pre_poly_loop_partition": _TAILS,
    "enable_rewrite_scalar_compute": "it would change rounding, which no schedule may",
    "enable_tile_c0": _DEVICE,
    "enable_to_three_address": _DEVICE,
    "enable_variable_mask": _TAILS,
    "merge_outer_loop_for_multicore": _SHARING,
    "multicore_loop_switch_hoist": _SHARING,
    "pragma_allow_tail_tiling": _TAILS,
    "pragma_analyze_reuse_buffer": "buffers are always reused",
    "pragma_enable_matmul": "a product always has the blocked schedule",
    "pragma_enable_tensor_core": _DEVICE,
    "pragma_set_all_coincident": "declaring loops parallel without proof could corrupt results",
    "pragma_speedup_tiling": "default tiles come from a formula, not a search",
    "use_shared_memory": _DEVICE,
}
# The knob that each switch sets, and its values for off and on.
_SWITCHES = {
    "enable_atomic_add": ("parts", 1, 16),
    "enable_auto_fuse": ("merge_loops", 0, 1),
    "enable_double_buffer": ("fetch_results", 0, 1),
    "enable_invariant_hoist": ("hoist", 0, 1),
}
_VECTOR_LOADS = {f"float{count}": count for count in (1, 2, 3, 4)}


@dataclass(frozen=True)
class Hint:
    """A value that an attr gives to a knob, or else the reason why the attr is dropped."""

    attr: str
    knob: str = ""  # empty if the attr is dropped
    value: int = 0
    reason: str = ""


def _tiled_knobs(tiles: list[int], group: Group) -> dict[str, int]:
    """Returns the CPU knobs that the tile sizes of a `dim` attr set.

    Tiles apply by position: outer loops first, and kept loops before reduced ones.
    """
    if group.anchor:
        return dict(zip(("rows", "columns", "depth"), tiles[-3:], strict=False))
    if not group.axes:
        return dict(zip(("run", "rows"), tiles[::-1], strict=False))
    axes = [axis for axis, size in enumerate(group.domain) if size != 1]
    count = sum(axis not in group.axes for axis in axes)
    kept, reduced = tiles[:count], tiles[count:]
    if not axes or axes[-1] in group.axes:
        return {"rows": kept[-1]} if kept else {}
    return {"run": kept[-1]} | ({"depth": reduced[-1]} if reduced else {})


def _from_dim(text: str, group: Group, is_gpu: bool) -> list[Hint]:
    tiling = parse_dim(text)
    tiles = [tile.outer for tile in tiling if tile.band == 0]
    knobs = (gpu_hints.tiled_knobs if is_gpu else _tiled_knobs)(tiles, group) if tiles else {}
    hints = [Hint("dim", knob, value) for knob, value in knobs.items()]
    if spare := len(tiling) - len(knobs):
        reason = f"{spare} of its {len(tiling)} tiles are for loops that are not blocked here"
        hints.append(Hint("dim", reason=reason))
    return hints


def hints_for(attrs: Mapping[str, Any], group: Group, is_gpu: bool = False) -> list[Hint]:
    """Returns the hints that the attrs give to the group's kernel."""
    switches, unused = (gpu_hints.SWITCHES, gpu_hints.UNUSED) if is_gpu else (_SWITCHES, {})
    width, loads = (
        ("vector_bytes", gpu_hints.VECTOR_LOADS) if is_gpu else ("vectors", _VECTOR_LOADS)
    )
    hints = []
    for attr, value in attrs.items():
        if attr == "dim":
            hints += _from_dim(value or "", group, is_gpu)
        elif is_gpu and attr in gpu_hints.LAUNCH_KNOBS:
            sizes = zip(gpu_hints.LAUNCH_KNOBS[attr], parse_bind(value or ""), strict=True)
            hints += [Hint(attr, knob, size) for knob, size in sizes if value]
        elif attr in switches and isinstance(value, int):
            knob, off, on = switches[attr]
            hints.append(Hint(attr, knob, on if value else off))
        elif attr == "vector_load_type" and str(value) in loads:
            hints.append(Hint(attr, width, loads[value]))
        elif attr in switches or attr == "vector_load_type":
            hints.append(Hint(attr, reason=f"{value!r} is not one of its values"))
        else:
            reason = (_UNUSED | unused).get(attr, "Kernweave does not know it")
            hints.append(Hint(attr, reason=reason))
    return hints
