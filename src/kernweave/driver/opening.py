"""Gives the model for anything that a user passes. Only a compile imports the compiler."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.deferring import completable
from kernweave.driver.lookup import cached_model, files_digest, note_files
from kernweave.driver.options import DEFAULTS, CompileOptions
from kernweave.frontends.formats import is_onnx, open_model_file
from kernweave.frontends.sources import Source, locate
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.collector import rare_collections
from kernweave.support.errors import UnsupportedError, memory_to_compile

if TYPE_CHECKING:
    from kernweave.support.progress import Progress


def compile_source(
    source: Any, options: CompileOptions = DEFAULTS, progress: Progress | None = None
) -> RuntimeModel:
    """Compiles anything that `kernweave.compile` takes. An artifact is simply loaded."""
    found = locate(source)
    if is_artifact(found.peek(len(MAGIC))):
        return _load_artifact(found, options)
    may_defer, digest = isinstance(found.content, Path), files_digest(found)
    model = cached_model(digest, options, may_defer) if digest else None
    model = model or _compiled(found, options, progress, may_defer)
    return completable(model, found, partial(_compiled, found, options, None, False))


@memory_to_compile
def _compiled(
    source: Source, options: CompileOptions, progress: Progress | None, may_defer: bool
) -> RuntimeModel:
    from kernweave.support.progress import compile_progress

    with rare_collections(), compile_progress():
        from kernweave.driver.compiling import compile_file

        file = open_model_file(source)
        model = compile_file(file, options, progress, may_defer)
    if is_onnx(source) and not model.compiles_at_calls:
        note_files(source, file.contents())
    return model


def _load_artifact(source: Source, options: CompileOptions) -> RuntimeModel:
    from kernweave.runtime.copies import open_artifact

    source.need_no_options("an artifact")
    if options.shapes or replace(options, shapes=None, threads=None) != DEFAULTS:
        raise UnsupportedError(f"{source.label} is already compiled; no option but threads applies")
    if isinstance(source.content, Path):
        return model_of(open_artifact(source.content, source.label), options.threads)
    return model_of(uncached(lambda file: file.writelines([source.read()])), options.threads)
