"""Looks each element of a tensor up in a constant table."""

from __future__ import annotations

import numpy as np

from kernweave.ir.graph import INT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.ordered_keys import keys_of, keys_of_array
from kernweave.lowerings.terms import Term

# Keys index a table directly if that needs at most this many slots for each, or few in all.
_SLOTS_FOR_A_KEY, _FEW_SLOTS = 8, 1024
_NAN_KEY = 2**63 - 1


def picked(table: Array, places: Term) -> Term:
    """Returns `table[places]`."""
    b = places.b
    return Term(b, b.emit("gather", b.constant(table), places.node, axis=0))


def _search(x: Term, keys: Array) -> Term:
    """Returns the place of each element among the sorted keys, or their count if it is none."""
    levels = (len(keys) - 1).bit_length()
    table = np.pad(keys, (0, 2**levels - len(keys)), "edge")
    place = Term(x.b, x.b.broadcast(x.b.constant(0, INT64), x.node.shape))
    for level in reversed(range(levels)):
        further = place + 2**level
        place = (picked(table, further) <= x).select(further, place)
    return picked(table, place).eq(x).select(place.apply("min", len(keys) - 1), len(keys))


def looked_up(x: Term, keys: Array, values: Array, default: float) -> Node:
    """Returns the value of the first key that equals each element. NaN equals NaN."""
    if x.node.dtype.kind == "f":
        keys = np.where(np.isnan(keys), _NAN_KEY, keys_of_array(keys).astype(np.int64))
        x = x.eq(x).select(keys_of(x).to(INT64), _NAN_KEY)
    x, (keys, firsts) = x.to(INT64), np.unique(keys.astype(np.int64), return_index=True)
    if not keys.size:
        return x.b.broadcast(x.b.constant(default, values.dtype), x.node.shape)
    low, high = int(keys[0]), int(keys[-1])
    if high - low > max(_SLOTS_FOR_A_KEY * len(keys), _FEW_SLOTS):
        return picked(np.append(values[firsts], values.dtype.type(default)), _search(x, keys)).node
    table = np.full(high - low + 2, default, values.dtype)
    table[keys - low] = values[firsts]
    return picked(table, ((x >= low) & (x <= high)).select(x - low, len(table) - 1)).node
