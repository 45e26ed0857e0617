"""Packed weights that several of the cache's artifacts read, each from a file of its own.

A process maps each such file once, however many of its models use the weight. The files are
ordinary entries. If one is evicted or damaged, the artifacts that link to it count as missing, and
the next compile packs only that weight again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from kernweave.contract.container import Artifact, read_weight, write_weight
from kernweave.runtime.store import (
    is_sealed,
    make_entry,
    mark_used,
    open_entry,
    read_entry,
    weight_path,
)
from kernweave.support.errors import ArtifactError

_mapped: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()


def _read(file: BinaryIO, label: str) -> np.ndarray:
    return read_weight(file, label, is_whole=is_sealed(file.fileno()))


def _found(key: str) -> np.ndarray | None:
    """Returns a weight that this process or the cache has."""
    if (weight := _mapped.get(key)) is not None:
        mark_used(weight_path(key))
        return weight
    weight = open_entry(weight_path(key), _read)
    return None if weight is None else _mapped.setdefault(key, weight)


def read_linked(file: BinaryIO, label: str) -> Artifact:
    """Reads an entry of the cache, with the weights that it links to."""
    artifact, weights = read_entry(file, label), []
    for link in artifact.outside:
        if (weight := _found(link.key)) is None:
            raise ArtifactError(f"{label}: its weight {link.key} is missing or damaged")
        weights.append(weight)
    return artifact.with_shared(file, weights) if weights else artifact


class Shelf:
    """Stores the large weights of one compile. While it lives, no eviction takes them from it."""

    def __init__(self, compiler: str, may_store: Callable[[], bool]) -> None:
        """`compiler` identifies the code that packs. `may_store` is as for `make_entry`."""
        self._compiler, self._may_store = compiler.encode(), may_store
        self._held: list[np.ndarray] = []

    def add(self, recipe: bytes, pack: Callable[[], Iterable[np.ndarray]]) -> str:
        """Returns the key of the weight with this recipe. Only a new one is packed, in pieces."""
        key = hashlib.sha256(self._compiler + recipe).hexdigest()
        known, path = _found(key), weight_path(key)

        def write(file: BinaryIO) -> None:
            write_weight(file, pack() if known is None else [known])

        if known is None or not path.exists():  # A weight that is in use may have been evicted.
            known = _mapped.setdefault(key, make_entry(path, write, _read, self._may_store))
        self._held.append(known)
        return key
