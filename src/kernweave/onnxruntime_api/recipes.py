"""How a session gets each of its compiled models: from the cache, or else from the file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernweave.driver.deferring import completable
from kernweave.driver.lookup import cached_model, contents_digest
from kernweave.driver.options import CompileOptions
from kernweave.frontends.sources import Source
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.notes import read_note, write_note
from kernweave.support.errors import ModelError

if TYPE_CHECKING:
    from kernweave.frontends.onnx.reader import OnnxFile


class Variant(NamedTuple):
    """How a compiled model differs from the file."""

    outputs: frozenset[str] | None = None  # None for all
    fed: frozenset[str] = frozenset()  # the initializers that become inputs
    # The inputs that are declared as scalars, but come with axes. None is an open size.
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()


WHOLE = Variant()


@dataclass
class Recipe:
    """How to get a session's model again, with the changes that its options make."""

    source: Source
    sizes: tuple[Mapping[str, int], Mapping[str, int]] = ({}, {})  # by name and by denotation
    replaced: dict[str, np.ndarray] = field(default_factory=dict)
    digest: str | None = None  # of the model's files and the replaced weights, if it is known
    is_closed: bool = False  # whether the files are not kept open, and so may have changed

    @property
    def subject(self) -> str | None:
        """Names the model in the cache's notes. One with replaced weights has no notes."""
        return f"{self.digest} with {self.sizes}" if self.digest and not self.replaced else None

    def closed(self) -> Recipe:
        """Returns a recipe that holds none of the files open."""
        source = self.source
        content = source.content if isinstance(source.content, bytes) else source.content.absolute()
        folder = source.data_folder and source.data_folder.absolute()
        source = replace(source, content=content, data_folder=folder, _files={})
        return replace(self, source=source, is_closed=True)

    def opened(self) -> OnnxFile:
        from kernweave.frontends.onnx.reader import OnnxFile

        file = OnnxFile(replace(self.source, _files={}) if self.is_closed else self.source)
        file.replace_weights(self.replaced)
        if self.is_closed and contents_digest(file.source, file.contents()) != self.digest:
            raise ModelError(f"{self.source.label}: it has changed since the session was made")
        file.fix_sizes(*self.sizes)
        return file

    def _subject_of(self, variant: Variant) -> str:
        outputs = None if variant.outputs is None else sorted(variant.outputs)
        return f"variant {outputs, sorted(variant.fed), variant.shapes} of {self.subject}"

    def found(self, variant: Variant, threads: int | None) -> RuntimeModel | None:
        """Loads a variant if the cache has it. That reads none of the model's files."""
        digest = read_note(self._subject_of(variant)) if self.subject else None
        if not digest:
            return None
        options = CompileOptions(threads=threads)
        model = cached_model(digest.decode(), options, self._may_defer(variant))
        return model and self._completable(model, threads)

    def _may_defer(self, variant: Variant) -> bool:
        has_files = isinstance(self.source.content, Path) and not self.is_closed
        return variant == WHOLE and has_files and self.subject is not None

    def _completable(self, model: RuntimeModel, threads: int | None) -> RuntimeModel:
        return completable(
            model, self.source, lambda: self._compiled(WHOLE, threads, self.opened(), False)
        )

    def compiled(self, variant: Variant, threads: int | None, file: OnnxFile) -> RuntimeModel:
        """Compiles a variant of a file that is as `opened` returns it."""
        model = self._compiled(variant, threads, file, self._may_defer(variant))
        return self._completable(model, threads)

    def _compiled(
        self, variant: Variant, threads: int | None, file: OnnxFile, may_defer: bool
    ) -> RuntimeModel:
        from kernweave.driver.compiling import compile_file
        from kernweave.frontends.onnx.file import OnnxModelFile

        file.make_inputs(variant.fed)
        file.declare_shapes(dict(variant.shapes))
        if variant.outputs is not None:
            file.keep_outputs(variant.outputs)
        model = compile_file(OnnxModelFile(file), CompileOptions(threads=threads), None, may_defer)
        if self.subject and not model.compiles_at_calls:
            digest = contents_digest(file.source, file.contents())
            write_note(self._subject_of(variant), digest.encode())
        return model
