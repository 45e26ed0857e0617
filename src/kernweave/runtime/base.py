"""What every implementation of `Model` shares, and what Kernweave's own code may ask of one."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.layouts import visible_specs
from kernweave.contract.signature import Signature, TensorSpec
from kernweave.runtime.model import Model
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import InputError, SizeError, memory_to
from kernweave.support.output_files import atomic_write
from kernweave.support.printable import printable

if TYPE_CHECKING:
    from kernweave.runtime.buffers import FeedsWithBuffers
    from kernweave.runtime.profile import StepRecord


class RuntimeModel(Model):
    """The base of every kind of compiled model.

    The members that it adds to `Model` are no part of the public interface.
    """

    # Whether a call may start a compile, which needs the model's source files.
    compiles_at_calls = False
    # Returns the build in which an open size of 1 broadcasts, if this one needs sizes to be equal.
    general: Callable[[], RuntimeModel] | None = None
    # Returns the model with all of its builds, if the compile has deferred one.
    completed: Callable[[], RuntimeModel] | None = None
    # The errors that may only mean that the call needs the general build.
    refusal: type[InputError] = SizeError

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        updated: Sequence[str],
        target: str,
        threads: int | None,
    ) -> None:
        self._inputs, self._outputs, self._updated_names = inputs, outputs, updated
        self._target, self._threads = target, thread_count(threads)
        self.requested_threads = threads  # A pickle keeps None, since machines differ in cores.

    @staticmethod
    def of(model: Model) -> RuntimeModel:
        """Checks that a model which came through the public interface is one of Kernweave's."""
        if not isinstance(model, RuntimeModel):
            raise InputError(f"the model comes from kernweave.compile or load; {model!r} does not")
        return model

    @abstractmethod
    def _call(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Checks the inputs and runs the model."""

    @property
    @abstractmethod
    def artifact(self) -> Artifact:
        """The artifact that holds the model's code and weights."""

    @abstractmethod
    def profile(self, feeds: Mapping[str, Any]) -> list[StepRecord]:
        """Runs the model, and returns the times of its steps."""

    @property
    def whole_artifact(self) -> Artifact:
        """The artifact to store or to send, which needs none of the model's own files."""
        return (self.completed() if self.completed else self).artifact

    @property
    def table_notes(self) -> list[str]:
        """What the compile took from its tuning table, and why it left anything."""
        return list(self.artifact.manifest["table_notes"])

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._outputs)

    @property
    def updated(self) -> list[str]:
        return list(self._updated_names)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._target

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        try:
            return self._call(feeds)
        except MemoryError:  # A `with` around the call would slow every call.
            with memory_to("run the model"):
                raise
        except self.refusal:
            if self.general is None:
                raise
        return self.general().run(feeds)

    def repeater(self, feeds: FeedsWithBuffers) -> Callable[[], dict[str, np.ndarray]] | None:
        """Returns a quicker way to call again with the same arrays, if the model has one."""
        return None

    def __call__(self, /, *positional: Any, **feeds: Any) -> dict[str, np.ndarray]:
        if positional:
            names = [spec.name for spec in self._inputs]
            raise InputError(f"inputs go by name, as keywords or through run(): {names}")
        try:  # This repeats `run`, to save the time of one more Python call.
            return self._call(feeds)
        except MemoryError:
            with memory_to("run the model"):
                raise
        except self.refusal:
            if self.general is None:
                raise
        return self.general().run(feeds)

    def save(self, path: str | os.PathLike[str]) -> None:
        pieces = self.whole_artifact.pieces()
        with atomic_write(Path(path)) as file:
            file.writelines(piece.data for piece in pieces)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in side) for side in (self.inputs, self.outputs))
        text = f"<kernweave model ({inputs}) -> ({outputs}), {self.target}, {self._runs_on()}>"
        return printable(text)

    def _runs_on(self) -> str:
        return f"{self.threads} threads"


class ArtifactModel(RuntimeModel):
    """A model that was loaded from an artifact, whose manifest describes it."""

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        self._artifact = artifact
        self.signature = signature = Signature.from_json(artifact.manifest["signature"])
        script = artifact.manifest.get("script", artifact.manifest)
        inputs = visible_specs([port.spec for port in signature.inputs], script.get("input_layout"))
        outputs = visible_specs([port.spec for port in signature.outputs], script.get("layout"))
        target = str(artifact.manifest["target"]["name"])
        super().__init__(inputs, outputs, signature.updated, target, threads)

    @property
    def artifact(self) -> Artifact:
        return self._artifact
