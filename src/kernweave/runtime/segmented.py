"""A model of several segments, each of which is an ordinary model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.script import Segment, arranged, run_script
from kernweave.runtime.model import Model, Sizing
from kernweave.support.errors import memory_to


def _copy(name: str, result: np.ndarray) -> np.ndarray:
    with memory_to(f"copy output {name!r}"):
        return result.copy()


class SegmentedModel(Model):
    def __init__(self, artifact: Artifact, threads: int | None, segments: list[Model]) -> None:
        super().__init__(artifact, threads)
        self._segments, self._runs = segments, [segment.run for segment in segments]

    def _load(self, weights: np.ndarray) -> None:
        pass  # it has no code of its own

    def _call(self, feeds: Mapping[str, Any], trace: int) -> dict[str, np.ndarray]:
        return self._call_through(self._runs, feeds)

    def _symbols(self, arrays: list[np.ndarray]) -> dict[str, int]:
        return (self._sizings.get(self._key(arrays)) or self._new_sizing(arrays)).symbols

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        return Sizing(symbols, (), [], {}, 0)  # the segments size their own memory

    def _call_through(
        self, runs: Sequence[Segment], feeds: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        signature, script = self._signature, self._artifact.manifest["script"]
        arrays = signature.arrays(feeds)
        results = run_script(script, runs, self._symbols(arrays), arrays)
        # A tensor may have passed straight through, but each output belongs to the caller.
        seen, outputs = set(map(id, arrays)), {}
        for port, result in zip(signature.outputs, results, strict=True):
            outputs[port.name] = _copy(port.name, result) if id(result) in seen else result
            seen.add(id(result))
        return arranged(outputs, script["layout"])
