"""A session's compiled models: the whole one, and the variants that some calls need."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.compiling import compile_file, compile_source
from kernweave.driver.options import CompileOptions
from kernweave.frontends.onnx.file import OnnxModelFile
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.wiring import needed_nodes
from kernweave.frontends.sources import Source, locate
from kernweave.onnxruntime_api import errors, options
from kernweave.onnxruntime_api.describing import Description, describe, describe_compiled
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.saving import save_model
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.copies import keep_copy
from kernweave.support.errors import (
    KernweaveError,
    ModelError,
    UnsupportedError,
    memory_to_compile,
)
from kernweave.support.pinned_file import content_digest

_MOST_SUBSETS = 16  # of the outputs that get a compile of their own
_ORT_FORMAT = b"ORTM"  # at byte 4 of an `.ort` file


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
    # The digest of the files, if they are not kept open and so may have changed.
    digest: str | None = None
    replaced: dict[str, np.ndarray] = field(default_factory=dict)
    sizes: tuple[Mapping[str, int], Mapping[str, int]] = ({}, {})  # by name and by denotation

    def opened(self) -> OnnxFile:
        file = OnnxFile(replace(self.source, _files={}) if self.digest else self.source)
        if self.digest and _digest_of_files(file) != self.digest:
            raise ModelError(f"{self.source.label}: it has changed since the session was made")
        return self.applied(file)

    def applied(self, file: OnnxFile) -> OnnxFile:
        file.replace_weights(self.replaced)
        file.fix_sizes(*self.sizes)
        return file


def _digest_of_files(file: OnnxFile) -> str:
    return content_digest(x for x in file.contents() if not isinstance(x, bytes))


def _compile(file: OnnxFile, threads: int | None) -> RuntimeModel:
    return compile_file(OnnxModelFile(file), CompileOptions(threads=threads))


class Variants:
    """Compiles a variant when a call first needs it. Without a recipe there is only the whole."""

    def __init__(
        self, whole: RuntimeModel, description: Description, recipe: Recipe | None = None
    ) -> None:
        self.whole, self.description, self._recipe = whole, description, recipe
        self._models: dict[Variant, RuntimeModel | None] = {WHOLE: whole}
        self._chosen: dict[frozenset[str], frozenset[str] | None] = {}  # by the outputs asked for
        # The work for each set of outputs that has been chosen.
        self._works: dict[frozenset[str] | None, frozenset[str]] = {}
        if recipe and not recipe.digest:
            # After unpickling, this moves the files to a copy that this machine's processes share.
            keep_copy(recipe.source.opened_files())

    def __reduce__(self) -> tuple[Any, ...]:
        return Variants, (self.whole, self.description, self._recipe)

    @staticmethod
    def of_first_release(state: Mapping[str, Any]) -> Variants:
        """Returns the models of a session that the first release pickled."""
        recipe = Recipe(Source(state["_source"].label, state["_source"].content))
        variants = Variants(state["_models"][frozenset()], describe(state["_outline"]), recipe)
        variants._models |= {Variant(fed=fed): model for fed, model in state["_models"].items()}
        if state.get("_broadcasting") is not None:
            # That release's model cannot broadcast, so such a call needs today's compile.
            variants.whole.general = cache(partial(variants._compile, WHOLE))
        return variants

    @memory_to_compile
    def _compile(self, variant: Variant) -> RuntimeModel:
        assert self._recipe
        file = self._recipe.opened()
        file.make_inputs(variant.fed)
        file.declare_shapes(dict(variant.shapes))
        if variant.outputs is not None:
            file.keep_outputs(variant.outputs)
        return _compile(file, self.whole.requested_threads)

    def get(self, variant: Variant) -> RuntimeModel | None:
        """Returns None if the variant cannot be had, and a call has to do with a plainer one."""
        if variant not in self._models:
            model = None
            with suppress(KernweaveError):
                model = self._compile(variant) if self._recipe else None
            self._models[variant] = model
        return self._models[variant]

    def with_inputs(self, fed: frozenset[str]) -> RuntimeModel:
        """Returns the model with all outputs, in which these initializers are inputs."""
        if not (model := self._models.get(variant := Variant(fed=fed))):
            try:
                model = self._models[variant] = self._compile(variant)
            except KernweaveError as error:
                raise errors.translated(error) from None
        return model

    def _work(self, outputs: Iterable[str]) -> frozenset[str]:
        """Returns the tensors that have to be computed for these outputs."""
        nodes = needed_nodes(self.description.outline.graph.node, list(outputs))
        computing = (x for x in nodes if x.op_type not in ("Identity", "Constant"))
        return frozenset(name for node in computing for name in node.output)

    def outputs_to_compute(self, names: Iterable[str]) -> frozenset[str] | None:
        """Returns the outputs of the variant that gives the named ones, or None for all.

        Subsets that take the same work share a variant, which has every output that comes with that
        work. Past `_MOST_SUBSETS`, the smallest variant that does all of the work serves.
        """
        wanted, every = frozenset(names), self.description.output_names
        if not self._recipe or wanted.issuperset(every):
            return None
        if wanted not in self._chosen:
            work = self._work(wanted)
            works = {None: self._work(every), **self._works}
            enough = (x for x in works if work <= works[x] and (x is None or wanted <= x))
            chosen = min(enough, key=lambda x: len(works[x]))
            if works[chosen] != work and len(self._works) < _MOST_SUBSETS:
                nodes = self.description.outline.graph.node
                copies = (x for x in nodes if x.op_type == "Identity" and work.issuperset(x.input))
                free = work.union(*(x.output for x in copies))
                chosen = wanted | free.intersection(every)
                self._works[chosen] = work
            self._chosen[wanted] = chosen
        return self._chosen[wanted]


def _open_onnx(source: Source, given: Any) -> Variants:
    try:
        file = OnnxFile(source)
    except ModelError as error:
        if source.read(8)[4:] == _ORT_FORMAT:
            message = f"{source.label} is in the ORT format; use the .onnx file that it came from"
            raise UnsupportedError(message) from None
        raise failure(errors.InvalidProtobuf, error) from None
    recipe = Recipe(source, None, options.replaced_weights(given, file), options.fixed_sizes(given))
    recipe.applied(file)
    description = describe(file.proto)
    whole = _compile(file, options.threads(given))
    if given.optimized_model_filepath:
        save_model(recipe.opened(), given)
    if description.overridable or whole.compiles_at_calls:
        return Variants(whole, description, recipe)
    if len(description.output_names) == 1 and not description.scalars:
        return Variants(whole, description)
    # Calls can do without these variants, so no file stays open for them, and none is copied.
    content = source.content if isinstance(source.content, bytes) else source.content.absolute()
    folder = source.data_folder and source.data_folder.absolute()
    closed = replace(source, content=content, data_folder=folder, _files={})
    recipe = replace(recipe, source=closed, digest=_digest_of_files(file))
    return Variants(whole, description, recipe)


@memory_to_compile
def _open(model: Any, given: Any) -> Variants:
    options.check_options(given)
    try:
        source = replace(locate(model), data_folder=options.data_folder(given))
    except ModelError as error:
        if isinstance(model, str | os.PathLike):
            raise failure(errors.NoSuchFile, error) from None
        raise failure(errors.InvalidArgument, error, TypeError) from None
    try:
        start = source.read(len(MAGIC))
    except ModelError as error:
        is_missing = isinstance(source.content, Path) and not os.path.exists(source.content)
        raise failure(errors.NoSuchFile if is_missing else errors.InvalidProtobuf, error) from None
    if not is_artifact(start):
        return _open_onnx(source, given)
    options.check_fit_artifact(given, source.label)
    whole = compile_source(source, CompileOptions(threads=options.threads(given)))
    return Variants(whole, describe_compiled(whole))


def open_variants(model: Any, given: Any) -> Variants:
    """Compiles a model with the `given` session options, or loads an artifact."""
    try:
        return _open(model, given)
    except KernweaveError as error:
        raise errors.translated(error) from None
