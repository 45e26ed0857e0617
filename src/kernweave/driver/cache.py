"""The compile cache. Its key covers the model, the options and the compiler itself."""

from __future__ import annotations

from dataclasses import fields

import llvmlite

from kernweave.contract.container import Artifact
from kernweave.driver.options import KEYED_BY, CompileOptions
from kernweave.runtime.store import Writer, cached, uncached
from kernweave.support.own_source import source_digest, was_upgraded
from kernweave.support.pinned_file import content_digest


def options_key(options: CompileOptions) -> str:
    """Returns text that differs between any two sets of options that may give different code."""
    parts = {}
    for field in fields(options):
        stand_in = field.metadata.get(KEYED_BY)
        parts[field.name] = stand_in(options) if stand_in else getattr(options, field.name)
    return repr(parts)


def compiled_once(model_digest: str, options: CompileOptions, write: Writer) -> Artifact:
    """Returns the artifact from the cache, calling `write` to compile it if it is not there."""
    if (source := source_digest()) is None:
        return uncached(write)
    parts = [source, str(llvmlite.__version__), options_key(options), model_digest]
    key = content_digest(part.encode() for part in parts)
    # After an upgrade, the stages that were imported during the compile may be the new release's.
    return cached(key, write, may_store=lambda: not was_upgraded())
