"""Finds an ONNX model in the cache without parsing it, and so without onnx or the compiler.

The key is the one that a compile gives the model. Notes supply what would need the file's bytes:
the digest of a file that has not changed, and the names of the model's external data files. A
compile hashes the bytes that it reads, so no note can put a model under the wrong key.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from kernweave.driver.cache import found_in_cache
from kernweave.driver.deferring import FIRST_BUILD
from kernweave.driver.options import CompileOptions
from kernweave.frontends.file_digests import hash_and_note, noted_digest
from kernweave.frontends.formats import is_onnx
from kernweave.frontends.sources import Content, Source
from kernweave.passes.precision.request import MIXED
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import model_of
from kernweave.runtime.notes import noted_json, read_note, write_note
from kernweave.runtime.targets import runnable_target
from kernweave.support.errors import ModelError
from kernweave.support.limits import LARGEST_ONNX_BYTES
from kernweave.support.pinned_file import PinnedFile, digest_of, joined_digest
from kernweave.support.printable import printable


def _hashed(source: Source, content: Content) -> bytes:
    """Returns the digest of the very bytes, and notes it if they are a file's."""
    if isinstance(content, bytes):
        return source.digest if content is source.content else digest_of(content)
    return hash_and_note(content)


def _own_digest(source: Source) -> bytes:
    if isinstance(own := source.pinned, PinnedFile):
        if digest := noted_digest(own):
            return digest
        if own.size <= LARGEST_ONNX_BYTES:
            own.read_ahead()  # If the cache lacks the model, it is parsed next.
    return _hashed(source, own)


def _is_plain_onnx(source: Source) -> bool:
    return is_onnx(source) and source.options.weights is None and not source.options.parameters


def files_digest(source: Source) -> str | None:
    """Returns the digest of an ONNX model with its external data, or None if that is not known.

    If the names of the data files have not been noted, the digest lacks those files, and so nothing
    is stored under it.
    """
    if not _is_plain_onnx(source):
        return None
    try:
        own = _own_digest(source)
        locations = json.loads(read_note(f"data files of {own.hex()}") or "[]")
        files = [source.companion(location) for location in locations]
        return joined_digest([own, *(noted_digest(x) or _hashed(source, x) for x in files)])
    except (ModelError, OSError):  # The frontend has a better message, which names the tensor.
        return None


def note_files(source: Source, contents: Iterable[Content]) -> str:
    """Notes what `files_digest` needs, given the contents of an unedited model, and returns it."""
    own, *others = contents
    digests = [_hashed(source, x) for x in (own, *others)]
    if others:
        locations = [source.location_of(file) for file in others]
        write_note(f"data files of {digests[0].hex()}", json.dumps(locations).encode())
    return joined_digest(digests)


def contents_digest(source: Source, contents: Iterable[Content]) -> str:
    """Returns `content_digest(contents)`, without hashing a model in memory again."""
    return joined_digest(source.digest if x is source.content else digest_of(x) for x in contents)


def noted_fact(source: Source, name: str, work_out: Callable[[], Any]) -> Any:
    """Returns JSON that follows from the model's own file. An ONNX file is parsed for it once."""
    if not _is_plain_onnx(source):
        return work_out()
    return noted_json(f"{name} of {_own_digest(source).hex()}", work_out)


def cached_model(
    model_digest: str, options: CompileOptions, may_defer: bool = False
) -> RuntimeModel | None:
    """Loads a model if the cache has it. With `may_defer`, pass the result to `completable`."""
    if options.precision.name == MIXED:  # Every use of a choice gets the pipeline's warnings.
        return None
    runnable_target(options.target)
    artifact = found_in_cache(model_digest, options)
    if artifact is None and may_defer:
        artifact = found_in_cache(model_digest, options, FIRST_BUILD)
    if artifact is None:
        return None
    model = model_of(artifact, options.threads)
    for note in model.table_notes:
        import logging

        logging.getLogger("kernweave").info("table: %s", printable(note))
    return model
