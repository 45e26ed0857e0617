"""Converts between a sequence in blocks and the dense arrays that a snapshot holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from kernweave.frontends.decoder.caches import Cache
from kernweave.generation.blocks import Block, Pool, Table
from kernweave.generation.engine import Arrays, Engine
from kernweave.generation.held import Held, Mark
from kernweave.ir.graph import DType
from kernweave.ir.ops.caches import BLOCK
from kernweave.support.errors import InputError


def checked_part(arrays: Arrays, name: str, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    if arrays[name].dtype != dtype or arrays[name].shape != shape:
        raise InputError(f"damaged: {name!r} is not {dtype}{list(shape)}")
    return arrays[name]


def _saved_shape(cache: Cache, first: int, length: int) -> tuple[int, ...]:
    rows = length // cache.ratio - first // cache.ratio
    return (1, *cache.shape[:-2], rows, cache.shape[-1])


def _matching_rows(
    pool: Pool, cache: Cache, table: Table, length: int, saved: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields views of each block's valid rows, and of the same rows of the saved array."""
    first, end = table.first // cache.ratio, length // cache.ratio
    for number, block in enumerate(table.blocks):
        top, bottom = (n * BLOCK // cache.ratio for n in (number, number + 1))
        if block and (start := max(top, first)) < (stop := min(bottom, end)):
            held = pool.part(block, cache)[..., start - top : stop - top, :]
            yield held, saved[0, ..., start - first : stop - first, :]


def _table_arrays(pool: Pool, table: Table, length: int) -> Arrays:
    arrays: Arrays = {}
    for cache in pool.caches:
        saved = np.empty(_saved_shape(cache, table.first, length), cache.dtype)
        for rows, copy in _matching_rows(pool, cache, table, length, saved):
            copy[...] = rows
        arrays |= {cache.name: saved} if saved.size else {}
    return arrays


def _state_arrays(engine: Engine, checkpoints: Mapping[int, Block], length: int) -> Arrays:
    if not (engine.states and length):
        return {}
    return {x.name: engine.states.part(checkpoints[length], x) for x in engine.states.caches}


def to_arrays(engine: Engine, held: Held) -> Arrays:
    """Returns a sequence's arrays. A layer with a window has only its last rows."""
    arrays = {"tokens": np.array(held.tokens, np.int64)}
    for pool, table in zip(engine.pools.values(), held.tables, strict=True):
        arrays |= _table_arrays(pool, table, held.length)
    # As in a `QSACache`, a layer without an indexer has index keys of no width.
    for name, keys in [(x[: -len("keys")], y) for x, y in arrays.items() if x.endswith(".keys")]:
        if f"{name}raw" not in arrays:
            empty = np.empty((1, keys.shape[2], 0), keys.dtype)
            arrays |= {f"{name}raw": empty, f"{name}pooled": empty}
    arrays |= _state_arrays(engine, held.checkpoints, held.length)
    return arrays | ({"switches": np.array([held.switches], np.int64)} if engine.switches else {})


def marks_to_arrays(engine: Engine, held: Held) -> Arrays:
    """Returns what a sequence's marks add to its arrays: recurrent states, and windows' rows."""
    arrays = {"marks": np.array(list(held.marks), np.int64)}
    for length, (tables, checkpoints) in held.marks.items():
        own = _state_arrays(engine, checkpoints, length)
        for pool, table in zip(engine.pools.values(), tables, strict=True):
            own |= _table_arrays(pool, table, length) if pool.window else {}
        arrays |= {f"marks.{length}.{name}": array for name, array in own.items()}
    return arrays


def _restored_table(pool: Pool, arrays: Arrays, length: int) -> Table:
    keys = arrays[pool.caches[0].name]
    first = length - keys.shape[-2] if pool.window and keys.ndim > 1 else 0
    if not 0 <= first <= pool.first_seen(length):
        raise InputError(f"{pool.caches[0].name} holds {length - first} of {length} tokens")
    starts = range(0, length, BLOCK)
    table = Table.of([pool.take() if start + BLOCK > first else None for start in starts], first)
    for cache in (x for x in pool.caches if length >= x.ratio):
        saved = checked_part(arrays, cache.name, cache.dtype, _saved_shape(cache, first, length))
        for rows, copy in _matching_rows(pool, cache, table, length, saved):
            rows[...] = copy
    return table


def _restored_state(engine: Engine, arrays: Arrays, length: int) -> dict[int, Block]:
    if not engine.states:
        return {}
    block = engine.states.take()
    for x in engine.states.caches:
        engine.states.part(block, x)[...] = checked_part(arrays, x.name, x.dtype, x.shape)
    return {length: block}


def from_arrays(engine: Engine, tokens: list[int], arrays: Arrays) -> Held:
    """Returns the sequence that has these tokens, of which there is at least one, and arrays."""
    tables = tuple(_restored_table(pool, arrays, len(tokens)) for pool in engine.pools.values())
    checkpoints, switches = _restored_state(engine, arrays, len(tokens)), 0
    if engine.switches:
        switches = checked_part(arrays, "switches", np.dtype(np.int64), (1,)).item()
    return Held(len(tokens), tokens, tables, checkpoints, switches, {})


def with_marks(engine: Engine, held: Held, arrays: Arrays) -> Held:
    """Gives a restored sequence the marks that `marks_to_arrays` saved."""
    marks = {}
    for length in arrays["marks"].tolist():
        own = {
            name.removeprefix(f"marks.{length}."): array
            for name, array in arrays.items()
            if name.startswith(f"marks.{length}.")
        }
        tables = tuple(
            _restored_table(pool, own, length) if pool.window else table.up_to(length)
            for pool, table in zip(engine.pools.values(), held.tables, strict=True)
        )
        marks[length] = Mark(tables, _restored_state(engine, own, length))
    return held._replace(marks=marks)
