"""A session's compiled models: the whole one, and the variants that some calls need."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.lookup import contents_digest, files_digest, note_files
from kernweave.driver.opening import compile_source
from kernweave.driver.options import CompileOptions
from kernweave.frontends.sources import Source, locate
from kernweave.onnxruntime_api import errors, options
from kernweave.onnxruntime_api.describing import Description, describe, describe_compiled
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.recipes import WHOLE, Recipe, Variant
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.notes import read_note, write_note
from kernweave.support.errors import (
    KernweaveError,
    ModelError,
    UnsupportedError,
    memory_to_compile,
)

_MOST_SUBSETS = 16  # of the outputs that get a compile of their own
_ORT_FORMAT = b"ORTM"  # at byte 4 of an `.ort` file


class Variants:
    """Compiles a variant when a call first needs it. Without a recipe there is only the whole."""

    def __init__(
        self, whole: RuntimeModel, description: Description, recipe: Recipe | None = None
    ) -> None:
        self.whole, self.description, self._recipe = whole, description, recipe
        self._models: dict[Variant, RuntimeModel | None] = {WHOLE: whole}
        self._chosen: dict[frozenset[str], frozenset[str] | None] = {}  # by the outputs asked for
        # The work for each set of outputs that has been chosen.
        self._works: dict[frozenset[str] | None, int] = {}
        if recipe and not recipe.is_closed:
            from kernweave.runtime.copies import keep_copy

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
        threads = self.whole.requested_threads
        if model := self._recipe.found(variant, threads):
            return model
        from kernweave.support.progress import compile_progress

        with compile_progress():
            return self._recipe.compiled(variant, threads, self._recipe.opened())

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

    def _work(self, outputs: Iterable[str]) -> int:
        """Returns a bit for each tensor that has to be computed for these outputs."""
        return reduce(or_, map(self.description.works.__getitem__, outputs), 0)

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
            enough = (x for x in works if not work & ~works[x] and (x is None or wanted <= x))
            chosen = min(enough, key=lambda x: works[x].bit_count())
            if works[chosen] != work and len(self._works) < _MOST_SUBSETS:
                each = self.description.works
                chosen = wanted | {x for x in every if each[x] and not each[x] & ~work}
                self._works[chosen] = work
            self._chosen[wanted] = chosen
        return self._chosen[wanted]


def _found(recipe: Recipe, threads: int | None) -> tuple[RuntimeModel, Description] | None:
    """Returns the whole model and its description, if the cache has all of them."""
    outline, about = (read_note(f"{x} of {recipe.subject}") for x in ("outline", "metadata"))
    if outline and about and (whole := recipe.found(WHOLE, threads)):
        return whole, Description(outline, json.loads(about))
    return None


def _compiled(recipe: Recipe, given: Any) -> tuple[RuntimeModel, Description]:
    """Parses the model, completes the recipe, and returns what `_found` does."""
    from kernweave.frontends.onnx.reader import OnnxFile
    from kernweave.onnxruntime_api.given_weights import replaced_weights
    from kernweave.onnxruntime_api.saving import save_model

    source = recipe.source
    try:
        file = OnnxFile(source)
    except ModelError as error:
        if source.peek(8)[4:] == _ORT_FORMAT:
            message = f"{source.label} is in the ORT format; use the .onnx file that it came from"
            raise UnsupportedError(message) from None
        raise failure(errors.InvalidProtobuf, error) from None
    recipe.replaced = replaced_weights(given, file)
    file.replace_weights(recipe.replaced)  # The data files of these weights are never opened.
    recipe.digest = (contents_digest if recipe.replaced else note_files)(source, file.contents())
    file.fix_sizes(*recipe.sizes)
    description = describe(file.proto)
    whole = recipe.compiled(WHOLE, options.threads(given), file)
    if given.optimized_model_filepath:
        save_model(recipe.opened(), given)
    if recipe.subject and not whole.compiles_at_calls:
        write_note(f"outline of {recipe.subject}", description.outline_bytes)
        write_note(f"metadata of {recipe.subject}", json.dumps(description.about).encode())
    return whole, description


def _open_onnx(source: Source, given: Any) -> Variants:
    recipe, opened = Recipe(source, options.fixed_sizes(given)), None
    if not options.may_replace_weights(given) and not given.optimized_model_filepath:
        recipe.digest = files_digest(source)
        opened = _found(recipe, options.threads(given)) if recipe.digest else None
    if opened is None:
        from kernweave.support.progress import compile_progress

        with compile_progress():
            opened = _compiled(recipe, given)
    whole, description = opened
    if description.overridable or whole.compiles_at_calls:
        return Variants(whole, description, recipe)
    if len(description.output_names) == 1 and not description.scalars:
        return Variants(whole, description)
    # Calls can do without these variants, so no file stays open for them, and none is copied.
    return Variants(whole, description, recipe.closed())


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
        start = source.peek(len(MAGIC))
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
