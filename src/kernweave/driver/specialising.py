"""A model whose very graph depends on a call: it is compiled for each kind of call that comes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.script import element_name
from kernweave.contract.signature import Port, TensorSpec, checked_array
from kernweave.frontends.formats import ModelFile
from kernweave.frontends.imported import NeedsCall
from kernweave.ir.size_folding import LIMIT
from kernweave.runtime.model import Model
from kernweave.support.errors import InputError, UnsupportedError

_KEPT = 64  # variants


class SpecialisingModel(Model):
    def __init__(
        self,
        file: ModelFile,
        need: NeedsCall,
        compile: Callable[[ModelFile], Model],
        target: str,
        threads: int,
    ) -> None:
        assert file.declared and file.specialised
        self._inputs, self._outputs = file.declared()
        self._specialised, self._compile, self._need = file.specialised, compile, need
        self._target, self._threads, self._lock = target, threads, threading.Lock()
        self._values, self._fixes_sizes = set(need.values), need.sizes
        self._variants: dict[str, Model] = {}

    @property
    def _artifact(self) -> Artifact:  # type: ignore[override]
        raise UnsupportedError(str(self._need))

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._outputs)

    @property
    def updated(self) -> list[str]:
        return []

    @property
    def target(self) -> str:
        return self._target

    def _taken_apart(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the compiler is shown, and the tensors that the compiled model is given."""
        given: dict[str, Any] = {}
        tensors = dict(feeds)
        for spec in self._inputs:
            name, value = spec.name, feeds.get(spec.name)
            is_structured = name in self._need.structured
            if name not in feeds and not is_structured:
                raise InputError(
                    f"missing input {name!r}; the model takes {[x.name for x in self._inputs]}"
                )
            if not (is_structured or name in self._values or self._fixes_sizes):
                continue
            port = Port(name, spec.dtype, ())
            tensors.pop(name, None)
            if is_structured and value is None:
                given[name] = None
            elif is_structured and isinstance(value, list | tuple):
                items = {element_name(name, n): checked_array(port, x) for n, x in enumerate(value)}
                given[name], tensors = [(x.dtype, x.shape) for x in items.values()], tensors | items
            elif name in self._values:
                if (array := checked_array(port, value)).size > LIMIT:
                    raise InputError(f"input {name!r} shapes the graph, and is too large for that")
                given[name] = array.copy()
            else:
                tensors[name] = array = checked_array(port, value)
                given[name] = array.dtype, array.shape
        return given, tensors

    def _variant(self, feeds: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
        while True:
            given, tensors = self._taken_apart(feeds)
            key = repr(
                {
                    k: (x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x
                    for k, x in given.items()
                }
            )
            try:
                found = self._variants.pop(key, None) or self._compile(
                    self._specialised(given, key)
                )
            except NeedsCall as need:
                if need.values <= self._values and need.sizes <= self._fixes_sizes:
                    raise
                self._values, self._fixes_sizes = (
                    self._values | need.values,
                    self._fixes_sizes | need.sizes,
                )
                continue
            self._variants = dict([*self._variants.items(), (key, found)][-_KEPT:])
            return found, tensors

    def _call(self, feeds: Mapping[str, Any], trace: int) -> dict[str, np.ndarray]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a mapping of name to array, not {type(feeds)}")
        with self._lock:
            model, tensors = self._variant(feeds)
        return model.run(tensors)
