"""Compiles a model in the formats that a search wants to try, and measures the errors of each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from kernweave.backend.emit import Progress
from kernweave.budget.error import Tensors, call_error, shows_errors
from kernweave.budget.layers import layers_of
from kernweave.budget.probe import build_probe
from kernweave.contract.items import tensors_in
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Compilation
from kernweave.frontends.model_file import ModelFile
from kernweave.ir.control import is_segmented
from kernweave.passes.precision.request import FULL, Precision
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.errors import InputError, UnsupportedError
from kernweave.workload.samples import GivenSamples
from kernweave.workload.workload import Feeds


@dataclass(eq=False)
class Trial:
    """One build of the model."""

    name: str  # a format, or MIXED
    formats: tuple[str, ...]  # for each layer
    model: RuntimeModel
    errors: dict[int, float] = field(default_factory=dict)  # by sample, as far as they are known


def own_feeds(model: RuntimeModel, sample: Feeds) -> Feeds:
    """Returns the sample with copies of the inputs that a call overwrites."""
    return sample | {name: np.array(sample[name]) for name in model.updated if name in sample}


def _results(model: RuntimeModel, sample: Feeds) -> Tensors:
    outputs = model.run(feeds := own_feeds(model, sample))
    return tensors_in({f"{x} after the call": feeds[x] for x in model.updated} | outputs)


class Trials:
    """A model with its samples and their float32 results. None of its builds enters the cache."""

    def __init__(
        self,
        file: ModelFile,
        options: CompileOptions,
        given: GivenSamples,
        keep_float: tuple[str, ...],
        progress: Progress,
    ) -> None:
        self._file, self._options, self.progress = file, options, progress
        compilation = Compilation(file, options)
        self.target, whole = compilation.target, compilation.convert()
        if whole.state:
            raise UnsupportedError(
                "the model keeps state from call to call, so samples cannot measure its error"
            )
        self.layers = layers_of(whole.graph, self.target, keep_float)
        # The build in which sizes of 1 broadcast takes time, and few samples need it.
        self._imported = replace(whole, general=None)
        progress("Compiling f32", 0, 1)
        model = self._compiled(FULL)
        layout = whole.graph.input_layout or {}
        structured = [name for name, entry in layout.items() if not isinstance(entry, str)]
        self.samples = given.split(model.inputs, structured)
        self._probed_graph = whole.graph
        try:
            self._expected = self._all_results(model)
        except model.refusal:
            if whole.general is None:
                raise
            self._imported, self._probed_graph = whole, whole.general()
            self._expected = self._all_results(model := self._compiled(FULL))
        if self.layers and not any(map(shows_errors, self._expected)):
            raise InputError(
                "on these samples every output is empty, zero or not finite, so no format would "
                "show its error; give real inputs"
            )
        exact = dict.fromkeys(range(len(self.samples)), 0.0)
        self.float32 = Trial("f32", ("f32",) * len(self.layers), model, exact)

    def _all_results(self, model: RuntimeModel) -> list[Tensors]:
        results = []
        for number, sample in enumerate(self.samples):
            self.progress("Running f32", number, len(self.samples))
            try:
                results.append(_results(model, sample))
            except InputError as error:
                raise error.within(f"sample {number + 1}") from None
        return results

    def _compiled(self, precision: Precision) -> RuntimeModel:
        compilation = Compilation(self._file, replace(self._options, precision=precision))
        write = partial(compilation.write, compilation.plan_builds(self._imported))
        return model_of(uncached(write), self._options.threads)

    def reached(self, numbers: Iterable[int]) -> list[bool]:
        """Tells of each layer whether it runs on any of these samples. A branch may not."""
        if not is_segmented(self._probed_graph):
            return [True] * len(self.layers)
        model = self.float32.model
        calls = (model.profile(own_feeds(model, self.samples[number])) for number in numbers)
        labels = {label for steps in calls for step in steps for label in step.sources}
        return [not labels.isdisjoint(layer.labels) for layer in self.layers]

    def by_name(self, formats: Sequence[str]) -> dict[str, str]:
        pairs = zip(self.layers, formats, strict=True)
        return {name: its_format for layer, its_format in pairs for name in layer.names}

    def build(self, name: str, formats: Sequence[str]) -> Trial:
        self.progress(f"Compiling {name}", 0, 1)
        model = self._compiled(Precision.by_layer(self.by_name(formats)))
        return Trial(name, tuple(formats), model)

    def error_of(self, model: RuntimeModel, number: int, more: Feeds | None = None) -> float:
        """Returns the error on one sample. It is infinite if rounding makes the call fail."""
        try:
            found = _results(model, self.samples[number] | (more or {}))
        except InputError:
            return math.inf
        return call_error(found, self._expected[number])

    def errors(self, trial: Trial, numbers: Iterable[int], most: float = math.inf) -> list[float]:
        """Returns the errors on these samples, up to the first one that is above `most`."""
        errors = []
        for number in numbers:
            if number not in trial.errors:
                self.progress(f"Running {trial.name}", number, len(self.samples))
                trial.errors[number] = self.error_of(trial.model, number)
            errors.append(trial.errors[number])
            if errors[-1] > most:
                break
        return errors

    def probe(self, name: str) -> RuntimeModel | None:
        self.progress(f"Compiling a probe of {name}", 0, 1)
        return build_probe(
            self._probed_graph, self.target, self._options.threads, name, self.layers
        )
