"""A model whose graph depends on its inputs, and which is compiled for each kind of call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.layouts import element_name
from kernweave.contract.signature import Port, checked_array
from kernweave.frontends.imported import NeedsCall
from kernweave.frontends.model_file import ModelFile, SpecialisableFile
from kernweave.ir.size_folding import LIMIT
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.model import Model
from kernweave.runtime.profile import StepRecord
from kernweave.support.errors import InputError, UnsupportedError

_KEPT_VARIANTS = 64


class SpecialisingModel(RuntimeModel):
    """Compiles a variant of the graph when a call needs one, and keeps the latest variants.

    There is no single artifact, so the model can be run but not saved, pickled or profiled.
    """

    compiles_at_calls = True

    def __init__(
        self,
        file: SpecialisableFile,
        need: NeedsCall,
        compile: Callable[[ModelFile], Model],
        target: str,
        threads: int | None,
    ) -> None:
        inputs, outputs = file.declared_ports()
        super().__init__(inputs, outputs, (), target, threads)
        self._file, self._compile, self._need, self._lock = file, compile, need, threading.Lock()
        # What a call has to show the compiler. A variant's compile may ask for more.
        self._shown_values, self._shows_sizes = set(need.values), need.sizes
        self._variants: dict[str, Model] = {}  # The most recently used is last.

    @property
    def artifact(self) -> Artifact:
        raise UnsupportedError(str(self._need))

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        raise UnsupportedError(str(self._need))

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(str(self._need))

    @property
    def table_notes(self) -> list[str]:
        return []

    def _call(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a mapping of name to array, not {type(feeds)}")
        with self._lock:
            model, tensors = self._variant_for(feeds)
        return model.run(tensors)

    def _variant_for(self, feeds: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
        """Returns the variant that suits this call, and the tensors to run it on."""
        while True:
            shown, tensors = self._split_feeds(feeds)
            key = _key_of(shown)
            try:
                variant = self._variants.pop(key, None) or self._compile(
                    self._file.specialised(shown, key)
                )
            except NeedsCall as need:
                if need.values <= self._shown_values and need.sizes <= self._shows_sizes:
                    raise
                self._shown_values |= need.values
                self._shows_sizes |= need.sizes
                continue
            self._variants = dict([*self._variants.items(), (key, variant)][-_KEPT_VARIANTS:])
            return variant, tensors

    def _split_feeds(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what the compiler is shown (see `NeedsCall`), and what the variant is fed."""
        shown: dict[str, Any] = {}
        tensors = dict(feeds)
        for spec in self._inputs:
            name, value = spec.name, feeds.get(spec.name)
            is_structured = name in self._need.structured
            if name not in feeds and not is_structured:
                raise InputError(
                    f"missing input {name!r}; the model takes {[x.name for x in self._inputs]}"
                )
            port = Port(name, spec.dtype, ())
            if not (is_structured or name in self._shown_values or self._shows_sizes):
                if name in self._need.unranked:
                    shown[name] = checked_array(port, value).ndim
                continue
            tensors.pop(name, None)
            if is_structured and value is None:
                shown[name] = None
            elif is_structured and isinstance(value, list | tuple):
                items = {element_name(name, n): checked_array(port, x) for n, x in enumerate(value)}
                shown[name] = [(x.dtype, x.shape) for x in items.values()]
                tensors |= items
            elif name in self._shown_values:
                if (array := checked_array(port, value)).size > LIMIT:
                    raise InputError(f"input {name!r} shapes the graph, and is too large for that")
                shown[name] = array.copy()
            else:
                tensors[name] = array = checked_array(port, value)
                shown[name] = array.dtype, array.shape
        return shown, tensors


def _key_of(shown: Mapping[str, Any]) -> str:
    return repr(
        {
            name: (fact.shape, fact.tobytes()) if isinstance(fact, np.ndarray) else fact
            for name, fact in shown.items()
        }
    )
