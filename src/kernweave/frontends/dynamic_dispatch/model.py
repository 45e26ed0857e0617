"""A graph together with what the user gave for it, checked before anything is built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from kernweave.frontends.dynamic_dispatch.constants import (
    FLOATS,
    Constant,
    Constants,
    constants_in,
    constants_of,
)
from kernweave.frontends.dynamic_dispatch.metadata import BFP16, Metadata, Subgraph, Tensor
from kernweave.frontends.dynamic_dispatch.own_fields import OwnFields, PortLayout, own_fields
from kernweave.frontends.dynamic_dispatch.parameters import Parameters
from kernweave.frontends.dynamic_dispatch.shapes import Facts, analyse
from kernweave.frontends.imported import refusal
from kernweave.frontends.sources import Content, Source
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import UINT8
from kernweave.ir.formats import bfp16
from kernweave.ir.formats.quantised import dequantise, in_blocks
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.printable import lines


class DispatchModel:
    """One graph of a file, with the weights and parameters that were given for it."""

    def __init__(self, source: Source, metadata: Metadata) -> None:
        self.source, self.metadata = source, metadata

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.source.options.parameters)

    @cached_property
    def graph(self) -> Subgraph:
        return self.metadata.choose(self.parameters.subgraph)

    @cached_property
    def facts(self) -> dict[str, Facts]:
        return analyse(self.graph)

    @cached_property
    def own(self) -> OwnFields:
        """What Kernweave recorded if it wrote the graph, with the user's rounding applied."""
        own = own_fields(self.graph) or OwnFields()
        return replace(own, rounding=self.parameters.rounding or own.rounding)

    def layout(self, port: Tensor) -> PortLayout:
        return self.own.ports.get(port.name, PortLayout(port.shape, tuple(range(len(port.shape)))))

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            x.name: self.layout(x).shape for x in self.graph.tensors.values() if x.buffer == "in"
        }

    @contextmanager
    def labelled(self) -> Iterator[None]:
        """Makes any error that is raised within it name the file."""
        try:
            yield
        except (ModelError, UnsupportedError) as error:
            label = self.source.label
            raise (error if error.is_within(label) else error.within(label)) from None

    def _check_support(self) -> None:
        refused: dict[str, list[str]] = defaultdict(list)
        for op in self.graph.ops:
            if op.name not in self.facts:
                refused[op.type].append(op.name)
        for x in self.graph.tensors.values():
            if x.dtype != BFP16 and x.dtype not in FLOATS:
                refused[f"the type {x.dtype}"].append(x.name)
            elif x.buffer not in ("in", "out", "scratch", "const"):
                refused[f"the buffer {x.buffer}"].append(x.name)
        if refused:
            raise UnsupportedError(
                lines(refusal(refused), "`kernweave plan` can still plan the graph")
            )
        if not self.graph.packed_in("out"):
            raise ModelError("the graph has no outputs")

    @cached_property
    def constants(self) -> Constants:
        return constants_of(self.source, self.graph)

    def check(self) -> None:
        """Checks the ops and constants, so that a compile does not fail half way through."""
        with self.labelled():
            self._check_support()
            # Weights come first, as opaque weights are a more useful error than a missing file.
            for constant in sorted(constants_in(self.graph), key=lambda x: not x.is_weight):
                self.constants.check(constant)

    def contents(self) -> list[Content]:
        self.check()
        options = self.source.options
        settings = repr((list(options.parameters.items()), options.declared_types))
        return [self.source.pinned, settings.encode(), *self.constants.contents()]

    def stored(self, b: Builder, constant: Constant) -> Node:
        """Returns a constant as its source holds it."""
        x, read = constant.tensor, partial(self.constants.read, constant)
        if not self.constants.holds_declared_types:
            return b.weight(read, FLOAT32, constant.shape)
        if x.dtype == BFP16:
            return b.weight(read, UINT8, constant.packed_shape)
        return b.weight(read, FLOATS[x.dtype], constant.shape)

    def finite(self, b: Builder, constant: Constant) -> Node:
        """Returns a constant from a source of floats. Reading it fails on an infinity or NaN."""

        def read() -> np.ndarray:
            if not np.isfinite(values := self.constants.read(constant)).all():
                problem = f"the constant {constant.tensor.name!r} is not finite, as BFP16 has to be"
                raise ModelError(f"{self.source.label}: {problem}")
            return values

        return b.weight(read, FLOAT32, constant.shape)

    def value(self, b: Builder, constant: Constant, declared: bool) -> Node:
        """Returns a constant as float32, in a form that the passes can store narrow again."""
        dtype, last = constant.tensor.dtype, len(constant.shape) - 1
        is_narrow = self.constants.holds_declared_types
        if dtype != BFP16 or not (declared or is_narrow):
            stored = self.stored(b, constant)
            return b.cast(b.cast(stored, FLOATS[dtype]) if declared else stored, FLOAT32)
        if is_narrow:
            parts = bfp16.unpack(b, self.stored(b, constant))
        else:
            blocks = in_blocks(b, self.finite(b, constant), last, bfp16.BLOCK)
            parts = bfp16.split(b, blocks, last + 1, self.own.rounding)
        return dequantise(b, *bfp16.codes_and_steps(b, *parts, last, constant.shape[-1]), None)
