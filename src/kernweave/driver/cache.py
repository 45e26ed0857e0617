"""The compile cache. Its key covers the model, the options and the compiler itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import BinaryIO

import llvmlite

from kernweave.contract.container import Artifact
from kernweave.driver.options import KEYED_BY, CompileOptions
from kernweave.runtime.notes import known_source
from kernweave.runtime.shared_weights import Shelf, read_linked
from kernweave.runtime.store import artifact_path, cached, limit_bytes, open_entry, seal, uncached
from kernweave.support.own_source import source_digest, was_upgraded
from kernweave.support.pinned_file import content_digest


def options_key(options: CompileOptions) -> str:
    """Returns text that differs between any two sets of options that may give different code."""
    parts = {}
    for field in fields(options):
        stand_in = field.metadata.get(KEYED_BY)
        parts[field.name] = stand_in(options) if stand_in else getattr(options, field.name)
    return repr(parts)


def is_same_release() -> bool:
    """After an upgrade, the stages that were imported during a compile may be the new release's."""
    return not was_upgraded()


def cache_key(source: str, model_digest: str, options: CompileOptions, *more: str) -> str:
    """Returns an entry's key. `source` is the digest of Kernweave's own source."""
    parts = [source, str(llvmlite.__version__), options_key(options), model_digest, *more]
    return content_digest(part.encode() for part in parts)


def found_in_cache(model_digest: str, options: CompileOptions, *more: str) -> Artifact | None:
    limit_bytes()  # A wrong setting is refused, whether or not the cache has the model.
    if (source := known_source()) is None:
        return None
    return open_entry(artifact_path(cache_key(source, model_digest, options, *more)), read_linked)


def compiled_once(
    model_digest: str,
    options: CompileOptions,
    write: Callable[[BinaryIO, Shelf | None], object],
    shares_weights: bool,
    *more: str,
) -> Artifact:
    """Returns the artifact from the cache, calling `write` to compile it if it is not there."""
    source = source_digest()
    shelf = Shelf(source, is_same_release) if source and shares_weights else None

    def write_whole(file: BinaryIO) -> None:
        write(file, None)

    def write_entry(file: BinaryIO) -> None:
        write(file, shelf)
        file.flush()
        seal(file.fileno())  # Its checksum has only just been computed.

    if source is None:
        return uncached(write_whole)
    key = cache_key(source, model_digest, options, *more)
    return cached(key, write_entry, is_same_release, read_linked, write_whole)
