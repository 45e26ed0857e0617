"""One layer's cache for one sequence: keys, values, and the indexer's raw and pooled keys.

The reported capacities follow the growth rules of the MTPLX engine's cache. The real storage at
least doubles whenever it grows, so that no history is copied more than a few times.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernweave.contract.signature import cache_dtype_named
from kernweave.support.errors import InputError, memory_to, whole_number

_GRAIN = 256  # capacities grow in multiples of this many rows


class CacheState(NamedTuple):
    """The valid rows of a `QSACache`. A field is `None` until its buffer exists.

    Attributes:
        keys: The attention keys, `[1, kv_heads, offset, head_dim]`.
        values: The attention values, of the same shape.
        raw: The indexer's key for each token, `[1, offset, index_dim]`.
        pooled: The indexer's key for each whole block, `[1, pooled_len, index_dim]`. It is
            `None` while there is no whole block.
    """

    keys: np.ndarray | None
    values: np.ndarray | None
    raw: np.ndarray | None
    pooled: np.ndarray | None


def _whole_grains(rows: int) -> int:
    return -(-rows // _GRAIN) * _GRAIN


def _power_of_two_holding(*rows: int) -> int:
    return 1 << (max(_GRAIN, *rows) - 1).bit_length()


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


class _Buffer:
    """One growing array of the cache, of shape `[..., rows, width]`.

    `capacity` is the number of rows that the cache reports. Storage past it is all zeros.
    """

    def __init__(self, name: str, outer: tuple[int, ...], width: int, dtype: np.dtype[Any]) -> None:
        self.name, self.exists, self.capacity = name, False, 0
        self.storage = np.zeros((*outer, 0, width), dtype)

    def shape(self, rows: int) -> tuple[int, ...]:
        return (1, *self.storage.shape[:-2], rows, self.storage.shape[-1])

    def rows(self, start: int, end: int) -> np.ndarray:
        return self.storage[None, ..., start:end, :]

    def _zeros(self, rows: int) -> np.ndarray:
        try:
            return np.zeros(self.shape(rows)[1:], self.storage.dtype)
        except (MemoryError, ValueError, OverflowError):
            raise InputError(f"not enough memory for {rows} rows of {self.name}") from None

    def make_room(self, rows: int) -> None:
        """Grows the storage but not the capacity, so a failure here leaves the cache as it was."""
        if rows > (held := self.storage.shape[-2]):
            larger = self._zeros(max(rows, 2 * held))
            larger[..., : self.capacity, :] = self.storage[..., : self.capacity, :]
            self.storage = larger

    def holding(self, rows: np.ndarray | None) -> _Buffer:
        """Returns a new buffer like this one, which holds a copy of just these rows."""
        *outer, _, width = self.storage.shape
        new = _Buffer(self.name, tuple(outer), width, self.storage.dtype)
        if rows is not None:
            new.make_room(count := rows.shape[-2])
            new.exists, new.capacity = True, count
            new.rows(0, count)[...] = rows
        return new

    def checked(self, given: Any, rows: int | None = None) -> np.ndarray:
        """Returns `given` as an array that fits this buffer, with `rows` rows if that is given."""
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{self.name} is not an array: {error}") from None
        if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
            raise InputError(f"{self.name} must hold floats, not {array.dtype}")
        found = array.shape[-2] if array.ndim > 1 else 0
        if array.shape != (shape := self.shape(found if rows is None else rows)):
            raise InputError(f"{self.name} must have shape {list(shape)}, not {list(array.shape)}")
        return array


class QSACache:
    """The KV cache of one Qwen Sparse Attention (QSA) layer, for one sequence.

    Besides keys and values, it holds the keys of the indexer, which picks the blocks of tokens to
    attend to. The indexer has a raw key for each token, and a pooled key for each whole block. A
    call that fails raises `KernweaveError` and changes nothing.

    Args:
        kv_heads: The number of key and value heads.
        head_dim: The size of each head.
        index_dim: The size of the indexer's keys. With 0, the cache serves a dense layer.
        ratio: The number of tokens in a block.
        dtype: The type to store: `"float32"`, `"float16"` or `"bfloat16"`.
    """

    def __init__(
        self, *, kv_heads: int, head_dim: int, index_dim: int, ratio: int, dtype: Any = "float32"
    ) -> None:
        self._ratio = whole_number("ratio", ratio, 1)
        self._dtype = cache_dtype_named(dtype, floats_only=True)
        heads, width = whole_number("kv_heads", kv_heads, 1), whole_number("head_dim", head_dim, 1)
        index_width = whole_number("index_dim", index_dim)
        self._buffers = [_Buffer(name, (heads,), width, self._dtype) for name in ("keys", "values")]
        self._buffers += [_Buffer(name, (), index_width, self._dtype) for name in ("raw", "pooled")]
        self._offset = 0
        self._mirror = 0  # the mirror's capacity; see `capacities`
        self._reserved = [0, 0]  # the rows for raw keys, and for pooled keys

    @property
    def offset(self) -> int:
        """The number of tokens held."""
        return self._offset

    @property
    def pooled_len(self) -> int:
        """The number of whole blocks held."""
        return self._offset // self._ratio

    @property
    def capacities(self) -> list[int]:
        """The capacities of the keys, values, raw keys and pooled keys in rows, then the mirror's.

        They are the capacities that the MTPLX engine's cache would have. The mirror is that cache's
        stored copy of `view()`; here it has a capacity, but takes no memory.
        """
        return [*(buffer.capacity for buffer in self._buffers), self._mirror]

    @property
    def reserved(self) -> list[int]:
        """The rows that are reserved for raw keys and for pooled keys."""
        return self._reserved.copy()

    @property
    def nbytes(self) -> int:
        """The bytes of the four buffers at their `capacities`, without the mirror."""
        return sum(buffer.rows(0, buffer.capacity).nbytes for buffer in self._buffers)

    @property
    def total_nbytes(self) -> int:
        """The bytes that are really allocated, which can exceed `nbytes`."""
        return sum(buffer.storage.nbytes for buffer in self._buffers)

    def _whole_buffers(self) -> list[np.ndarray | None]:
        """Copies the four buffers and the mirror at their `capacities`, stale rows included."""
        arrays = [x.rows(0, x.capacity).copy() if x.exists else None for x in self._buffers]
        mirror = self._buffers[3].rows(0, self._mirror)[None].swapaxes(2, 3)
        return [*arrays, mirror.copy() if self._mirror else None]

    def _grow(self, wanted: Sequence[tuple[_Buffer, int]]) -> None:
        """Gives each buffer its wanted capacity, or none of them."""
        for buffer, rows in wanted:
            buffer.make_room(rows)
        for buffer, rows in wanted:
            buffer.exists, buffer.capacity = True, rows

    def _extend(self, tokens: int) -> None:
        """Counts more tokens, whose rows the caller then writes."""
        (keys, values, raw, pooled), end = self._buffers, self._offset + tokens
        blocks, wanted = end // self._ratio, []
        if end > raw.capacity or not raw.exists:
            wanted.append((raw, max(_whole_grains(end), 2 * raw.capacity, self._reserved[0])))
        completes_block = blocks > self._offset // self._ratio
        if completes_block and blocks > pooled.capacity:
            rows = max(_whole_grains(blocks), 2 * pooled.capacity, self._reserved[1])
            wanted.append((pooled, rows))
        if end > keys.capacity or not keys.exists:
            kept = self._offset if self._offset % _GRAIN else keys.capacity
            wanted += [(buffer, kept + _whole_grains(tokens)) for buffer in (keys, values)]
        self._grow(wanted)
        self._offset, self._mirror = end, pooled.capacity if completes_block else self._mirror

    @memory_to("append to the cache")
    def append(self, keys: Any, values: Any, raw: Any, pooled: Any = None) -> None:
        """Add `n` tokens. The arrays hold floats, which are rounded to the cache's dtype.

        Args:
            keys: The tokens' attention keys, `[1, kv_heads, n, head_dim]`.
            values: Their attention values, of the same shape.
            raw: Their raw keys for the indexer, `[1, n, index_dim]`.
            pooled: A pooled key for each block that the tokens complete, `[1, blocks, index_dim]`.
                By default a block gets the plain mean of its raw keys.
        """
        start, first, (*by_token, by_block) = self._offset, self.pooled_len, self._buffers
        tokens = by_token[0].checked(keys).shape[-2]
        given = [
            x.checked(new, tokens) for x, new in zip(by_token, (keys, values, raw), strict=True)
        ]
        blocks = (start + tokens) // self._ratio - first
        pooled = None if pooled is None else by_block.checked(pooled, blocks)
        self._extend(tokens)
        for buffer, new in zip(by_token, given, strict=True):
            buffer.rows(start, self._offset)[...] = new
        if pooled is None:
            members = by_token[2].rows(first * self._ratio, self.pooled_len * self._ratio)
            try:
                pooled = members.reshape(blocks, self._ratio, members.shape[2]).mean(1, np.float32)
            except MemoryError:
                self._offset = start
                raise
        by_block.rows(first, self.pooled_len)[...] = pooled

    def _reserve(self, rows: Sequence[int], creates: bool) -> None:
        """Reserves rows for raw and pooled keys. With `creates`, missing buffers are allocated."""
        indexed = zip(self._buffers[2:], rows, self._reserved, strict=True)
        wanted = [(buffer, max(new, old, buffer.capacity)) for buffer, new, old in indexed]
        self._grow([(buffer, count) for buffer, count in wanted if creates or buffer.exists])
        self._reserved = [count for _, count in wanted]

    def reserve(self, raw: int, pooled: int) -> None:
        """Reserve at least `raw` rows for raw keys, and `pooled` rows for pooled keys.

        A buffer that does not exist yet gets its rows when it is first written.
        """
        self._reserve([whole_number("raw", raw), whole_number("pooled", pooled)], creates=False)

    def ensure(self, tokens: int) -> None:
        """Allocate room for the raw and pooled keys of `tokens` more tokens.

        The rows of each buffer are rounded up to a power of two, and become its reservation.
        """
        end, blocks = self._offset + whole_number("tokens", tokens), -(-int(tokens) // self._ratio)
        needs = [(end, blocks * self._ratio), (end // self._ratio, blocks)]
        held = zip(needs, self._buffers[2:], self._reserved, strict=True)
        self._reserve(
            [_power_of_two_holding(*need, x.capacity, old) for need, x, old in held], creates=True
        )

    def trim(self, n: int) -> int:
        """Forget up to `n` of the last tokens, and return how many. No memory is touched."""
        trimmed = min(whole_number("n", n), self._offset)
        self._offset -= trimmed
        return trimmed

    def state(self) -> CacheState:
        """Return read-only views of the valid rows. Later writes to those rows show in them."""
        *by_token, by_block = self._buffers
        views = [_read_only(x.rows(0, self._offset)) if x.exists else None for x in by_token]
        pooled = _read_only(by_block.rows(0, self.pooled_len)) if self.pooled_len else None
        return CacheState._make([*views, pooled])

    @memory_to("copy the cache")
    def snapshot(self) -> CacheState:
        """Return a copy of the valid rows, which `restore` takes any number of times."""
        return CacheState._make(x if x is None else _read_only(x.copy()) for x in self.state())

    @memory_to("restore the cache")
    def restore(self, snapshot: CacheState) -> None:
        """Go back to a snapshot of this cache, or of another with the same sizes and dtype.

        The capacities shrink to the snapshot's lengths.
        """
        if not isinstance(snapshot, tuple) or len(snapshot) != len(self._buffers):
            raise InputError("restore takes what snapshot() gave: keys, values, raw and pooled")
        offset = 0 if snapshot[0] is None else self._buffers[0].checked(snapshot[0]).shape[-2]
        counts, restored = [offset, offset, offset, offset // self._ratio], []
        for buffer, saved, count in zip(self._buffers, snapshot, counts, strict=True):
            if saved is None and count:
                raise InputError(f"the snapshot has {offset} tokens, but lacks their {buffer.name}")
            rows = None if saved is None else buffer.checked(saved, count)
            if rows is not None and rows.dtype != self._dtype:
                raise InputError(f"the snapshot holds {rows.dtype}, but the cache {self._dtype}")
            restored.append(buffer.holding(rows))
        self._buffers, self._offset, self._mirror, self._reserved = restored, offset, 0, counts[2:]

    @memory_to("copy the pooled keys")
    def view(self) -> np.ndarray | None:
        """Return the pooled keys as float32 `[1, 1, index_dim, pooled_len]`, or `None` if empty.

        Each call makes a new array, so it is never out of date. The kernels do not need it, since
        they score the pooled keys where they lie.
        """
        pooled = self.state().pooled
        if pooled is None:
            return None
        if self._mirror < self.pooled_len:
            self._mirror = self._buffers[3].capacity
        return pooled.swapaxes(1, 2)[None].astype(np.float32, order="C")
