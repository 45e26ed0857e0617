"""The ways into a search under an error budget, and the cache of its results."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO

from kernweave.backend.emit import Progress, no_progress
from kernweave.budget.choice import PrecisionChoice, cautions, restored, stored_bytes
from kernweave.budget.request import Request
from kernweave.budget.search import Search
from kernweave.budget.trials import Trials
from kernweave.contract.container import MAGIC, is_artifact
from kernweave.driver.cache import cache_key, is_same_release
from kernweave.driver.compiling import compile_file
from kernweave.driver.options import CompileOptions, read_table
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.model_file import ModelFile
from kernweave.frontends.sources import Source, locate
from kernweave.machine.target import host_processor, missing_features
from kernweave.passes.precision.request import Precision
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.runtime.store import CHOICE_SUFFIX, cache_folder, make_entry, open_entry
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import ArtifactError, ModelError, UnsupportedError, memory_to_compile
from kernweave.support.json_fields import parse_json
from kernweave.support.own_source import source_digest
from kernweave.support.pinned_file import content_digest
from kernweave.support.progress import compile_progress
from kernweave.workload.samples import GivenSamples


def _check_target(options: CompileOptions) -> None:
    target, *others = options.targets()
    if target.is_gpu:
        raise UnsupportedError(
            "an error budget chooses among a CPU's formats; for a GPU, give f16 or bf16 as the "
            "precision, and check it with `kernweave verify`"
        )
    if others or missing_features(target.architecture, target.features):
        raise UnsupportedError(
            "an error budget runs the model, so it needs one target that this machine runs, not "
            f"{options.target}; search on each machine, and store the choice to reuse it"
        )


def _open(source: Source, options: CompileOptions) -> ModelFile:
    _check_target(options)
    if is_artifact(source.read(len(MAGIC))):
        raise ModelError(f"{source.label} is already compiled; an error budget needs the source")
    file = open_model_file(source)
    if file.is_language_model:
        raise UnsupportedError(
            f"{source.label} is a language model, whose error an error budget cannot measure; "
            "give it one precision"
        )
    return file


def _read_entry(file: BinaryIO, label: str) -> PrecisionChoice:
    return restored(parse_json(file.read(), label, ArtifactError))


def _choose(
    file: ModelFile, options: CompileOptions, request: Request, progress: Progress
) -> PrecisionChoice:
    """Returns the choice from the cache, and searches first if it is not there."""
    given = GivenSamples.read(request.samples, list(file.axis_names()))

    def digests() -> tuple[str, str]:
        return content_digest(file.contents()), given.digest()

    @cache
    def search() -> PrecisionChoice:
        with no_lost_interrupts():
            trials = Trials(file, options, given, request.keep_float, progress)
            choice = Search(trials, request.max_error).run()
        if digests() != before:
            raise ModelError("the weights or the samples changed during the search; try again")
        return choice

    before = digests()
    if (source := source_digest()) is None:
        return search()
    # Unlike compiled code, the fastest choice depends on the very processor and on the threads.
    rest = request.max_error, request.keep_float, host_processor(), thread_count(options.threads)
    key = cache_key(source, before[0], options, before[1], repr(rest))
    path = cache_folder() / f"{key}{CHOICE_SUFFIX}"
    try:
        return open_entry(path, _read_entry) or make_entry(
            path, lambda entry: _write_entry(entry, search()), _read_entry, is_same_release
        )
    except (OSError, ArtifactError) as error:
        warnings.warn(f"going on without the cache: {error}", RuntimeWarning, stacklevel=2)
        return search()


def _write_entry(file: BinaryIO, choice: PrecisionChoice) -> None:
    file.write(stored_bytes(choice))
    file.seek(0)


def compile_chosen(
    source: Source, options: CompileOptions, request: Request, progress: Progress = no_progress
) -> tuple[RuntimeModel, PrecisionChoice]:
    """Compiles the model within the budget. The result has the code that the search checked."""
    file = _open(source, options)
    choice = _choose(file, options, request, progress)
    return compile_file(file, replace(options, precision=Precision.of(choice)), progress), choice


def _warn_if_unchecked(choice: PrecisionChoice) -> None:
    if choice.held_out_error is None:
        for caution in cautions(choice):
            warnings.warn(caution, RuntimeWarning, stacklevel=2)


def compile_within(source: Source, options: CompileOptions, request: Request) -> RuntimeModel:
    """Serves `kernweave.compile`, which can only log the report."""
    with compile_progress() as progress:
        model, choice = compile_chosen(source, options, request, progress)
    logging.getLogger("kernweave").info("error budget:\n%s", choice)
    _warn_if_unchecked(choice)
    return model


@memory_to_compile
def choose_precision(
    source: Any,
    *,
    max_error: float,
    samples: Any,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    target: str = "cpu",
    keep_float: Sequence[str] | None = None,
    table: Any = None,
    weights: Any = None,
    parameters: Mapping[str, Any] | None = None,
) -> PrecisionChoice:
    """Pick for each layer the fastest format on this processor that keeps within an error budget.

    The search compiles and times the model several times. Its result is cached.

    Args:
        source: The model, in any form that `kernweave.compile` takes but an artifact.
        max_error: The largest relative L2 error that any output may have on any sample, against
            the model in float32.
        samples: Real inputs. Give a mapping from input names to arrays whose first axis counts the
            samples, the path of such a `.npz` file, or a list with a mapping or a path for each
            sample. A quarter of them are held out from the search, to check its result.
        shapes: As for `kernweave.compile`.
        threads: How many threads the formats are timed on.
        target: One CPU target that this machine runs.
        keep_float: Patterns for the node names of layers that have to stay as they are.
        table: As for `kernweave.compile`.
        weights: As for `kernweave.compile`.
        parameters: As for `kernweave.compile`.

    Returns:
        The choice, with its errors and its speed.

    Raises:
        KernweaveError: The model cannot be compiled, an option is invalid, a sample does not fit
            the model, or the model's error cannot be measured on this machine.
    """
    request = Request.of(max_error, samples, None, keep_float)
    options = CompileOptions(shapes=shapes, threads=threads, target=target, table=read_table(table))
    file = _open(locate(source).completed(weights, parameters, "f32"), options)
    with compile_progress() as progress:
        choice = _choose(file, options, request, progress)
    _warn_if_unchecked(choice)
    return choice
