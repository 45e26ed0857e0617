"""A PyTorch program as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kernweave.contract.symbolic import Symbol
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source
from kernweave.frontends.torch.archive import read_archive
from kernweave.frontends.torch.exported import Exported
from kernweave.frontends.torch.importer import import_program
from kernweave.frontends.torch.program import Program
from kernweave.ir.builder import Builder


class ExportedFile(ModelFile):
    """A program from `torch.export`, in memory or in a `.pt2` file."""

    shares_weights = True

    def __init__(self, source: Source) -> None:
        self._source, self._is_in_memory = source, source.exported is not None
        self._program = (
            Exported(source.exported, source.label) if self._is_in_memory else read_archive(source)
        )

    def axis_names(self) -> AxisNames:
        return self._program.axis_names

    def contents(self) -> list[Content]:
        if self._is_in_memory:
            return self._program.contents()
        # A file stands for its program, which then need not be lowered to be found in the cache.
        return [self._source.pinned, torch.__version__.encode()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        return self._program.convert(shapes)


class TracedFile(ModelFile):
    """A graph that `torch.compile` has traced. Its `contents` are a description and digests."""

    shares_weights = True

    def __init__(self, program: Program, contents: Sequence[bytes]) -> None:
        self._program, self._contents = program, contents

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return list(self._contents)

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        return import_program(self._program, shapes)


class ComparisonFile(ModelFile):
    """A graph whose output `difference` is 0 only if `old` and `new` hold equal bytes."""

    def __init__(self, contents: Sequence[bytes]) -> None:
        self._contents = contents

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return list(self._contents)

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        b, shape = Builder(), (Symbol("size").expr,)
        old, new = (b.input(name, np.dtype(np.uint8), shape) for name in ("old", "new"))
        return Imported(b.graph({"difference": b.reduce("max", b.apply("xor", old, new), [0])}), [])
