"""A model that has strings or maps, which Python converts around the compiled code."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from kernweave.contract.container import Artifact
from kernweave.contract.edges import Edges
from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.profile import StepRecord


class EdgedModel(ArtifactModel):
    def __init__(self, artifact: Artifact, threads: int | None, inner: ArtifactModel) -> None:
        super().__init__(artifact, threads)
        self._inner, self._edges = inner, Edges(artifact.manifest["edges"])
        self._inputs = self._edges.visible_specs("inputs", self._inputs)
        self._outputs = self._edges.visible_specs("outputs", self._outputs)
        self.refusal = inner.refusal
        self._run = partial(self._edges.call, inner._call)

    def _call(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._run(feeds)

    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        records: list[StepRecord] = []

        def run(tensors: Mapping[str, Any]) -> dict[str, Any]:
            records.extend(self._inner.profile(tensors))
            return self._inner.run(tensors)

        self._edges.call(run, feeds)
        return records
