"""What the compiler needs from a model of any format. Each frontend's `file.py` implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.imported import Imported
from kernweave.frontends.sources import Content

# For each input, the name of each axis or "" for an unnamed one. None stands for an unknown rank.
AxisNames = dict[str, list[str] | None]


class ModelFile(ABC):
    """A model that has been parsed, but not yet converted to a graph."""

    # Whether the graph is one step of a decoder, whose caches and sampling are run from Python.
    is_language_model = False
    # Whether the cache keeps its large weights apart, for other graphs that have the same ones. The
    # values of each `Weight` must then either have a digest or be unable to change.
    shares_weights = False

    @property
    def shared_parts(self) -> frozenset[str]:
        """The names of any parts whose weights the cache keeps apart, though it keeps no others."""
        return frozenset()

    @abstractmethod
    def axis_names(self) -> AxisNames:
        """Returns the axes that the file declares for the inputs which a user may give shapes."""

    @abstractmethod
    def contents(self) -> list[Content]:
        """Returns everything that decides what the model computes. The cache key hashes it."""

    @abstractmethod
    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        """Builds the graph. `shapes` is the argument of `kernweave.compile`."""

    @property
    def is_slow_to_compile(self) -> bool:
        """Whether deferring the general build saves enough time to be worth a copy of the files."""
        return False

    def convert_without_general(self, shapes: Mapping[str, Any] | None) -> Imported:
        """Like `convert`, but may give `is_general_deferred` in place of `general`."""
        return self.convert(shapes)

    def metadata(self) -> Mapping[str, Any]:
        """Returns what the file says about itself, as JSON for the artifact to keep."""
        return {}


class SpecialisableFile(ModelFile):
    """A model whose `convert` may raise `NeedsCall`, because its graph depends on its inputs."""

    @abstractmethod
    def declared_ports(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """Returns the inputs and the outputs as the file declares them."""

    @abstractmethod
    def specialised(self, shown: Mapping[str, Any], key: str) -> ModelFile:
        """Returns the model for what one call has shown. `key` stands for that in the cache key."""
