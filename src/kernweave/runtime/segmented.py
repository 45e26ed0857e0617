"""A model whose segments are models of their own, which Python joins by running a script.

Such are the models that work on text, and those with control flow for a GPU or of format 1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.layouts import arranged, flattened
from kernweave.contract.script import Segment, run_script
from kernweave.runtime.base import ArtifactModel, RuntimeModel
from kernweave.runtime.profile import StepRecord
from kernweave.runtime.sizing import remember
from kernweave.support.errors import memory_to


def _copy(name: str, result: np.ndarray) -> np.ndarray:
    with memory_to(f"copy output {name!r}"):
        return result.copy()


class SegmentedModel(ArtifactModel):
    def __init__(
        self, artifact: Artifact, threads: int | None, segments: Sequence[RuntimeModel]
    ) -> None:
        super().__init__(artifact, threads)
        self._segments, self._runs = segments, [segment.run for segment in segments]
        self._symbols: dict[Any, dict[str, int]] = {}  # by `Signature.sizes_key`

    def _call(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self._call_through(self._runs, feeds)

    def _call_through(
        self, runs: Sequence[Segment], feeds: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Runs the script, with one function standing for each segment."""
        signature, script = self.signature, self._artifact.manifest["script"]
        arrays = signature.arrays(flattened(feeds, script.get("input_layout")))
        if (symbols := self._symbols.get(key := signature.sizes_key(arrays))) is None:
            symbols = remember(self._symbols, key, signature.bind(arrays))
        results = run_script(script, runs, symbols, arrays)
        # A tensor may have passed straight through, but each output belongs to the caller.
        seen, outputs = set(map(id, arrays)), {}
        for port, result in zip(signature.outputs, results, strict=True):
            outputs[port.name] = _copy(port.name, result) if id(result) in seen else result
            seen.add(id(result))
        return arranged(outputs, script["layout"])

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        """Shows the segments as if they ran back to back. Each runs once more, for its results."""
        records: list[StepRecord] = []

        def run(segment: RuntimeModel, operands: Mapping[str, Any]) -> dict[str, np.ndarray]:
            steps, results = segment.profile(operands), segment.run(operands)
            delay = (records[-1].end if records else 0) - (steps[0].start if steps else 0)
            records.extend(step.delayed(delay) for step in steps)
            return results

        self._call_through([partial(run, segment) for segment in self._segments], feeds)
        return records
