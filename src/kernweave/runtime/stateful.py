"""A model that keeps tensors from one call to the next, as a module keeps its buffers."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.profile import StepRecord
from kernweave.support.errors import InputError


class StatefulModel(ArtifactModel):
    """Hides the inputs and outputs that carry the state, and passes it on.

    Calls take turns, and one that fails leaves the state as it was.
    """

    def __init__(self, model: ArtifactModel) -> None:
        super().__init__(model.artifact, model.requested_threads)
        self._model, self._lock = model, threading.Lock()
        self._next: dict[str, str] = model.artifact.manifest["state"]
        carried = (x for x in model.inputs if x.name in self._next)
        self.state = {x.name: np.zeros(tuple(map(int, x.shape)), x.dtype) for x in carried}
        self._inputs = [x for x in model.inputs if x.name not in self._next]
        self._outputs = [x for x in model.outputs if x.name not in self._next.values()]

    def _with_state(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a mapping of name to array, not {type(feeds)}")
        return {**self.state, **feeds}

    def _call(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        with self._lock:
            outputs = self._model.run(self._with_state(feeds))
            self.state = {name: outputs.pop(new) for name, new in self._next.items()}
        return outputs

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        return self._model.profile(self._with_state(feeds))
