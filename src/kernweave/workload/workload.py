"""A model and its inputs, as the command line describes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from kernweave.contract.container import is_artifact
from kernweave.contract.items import sequence_of
from kernweave.contract.layouts import Layout, flattened, visible_specs
from kernweave.contract.signature import TensorSpec
from kernweave.frontends.sources import Source
from kernweave.runtime.base import RuntimeModel
from kernweave.support.errors import InputError, ModelError, SizeError, UnsupportedError
from kernweave.workload.array_files import read_inputs
from kernweave.workload.random_feeds import Ranges, Shapes
from kernweave.workload.structured_feeds import structured_feeds

if TYPE_CHECKING:
    from kernweave.frontends.imported import Imported
    from kernweave.frontends.model_file import ModelFile
    from kernweave.ir.graph import Graph

Feeds: TypeAlias = dict[str, Any]  # for each input an array, a list of them, or None
Build = TypeVar("Build")
Result = TypeVar("Result")


def first_that_fits(
    usual: Build,
    general: Callable[[], Build] | None,
    attempt: Callable[[Build], Result],
    refusal: type[InputError] = SizeError,
) -> Result:
    """Tries a model's usual build and, if that refuses the call, the one that broadcasts."""
    try:
        return attempt(usual)
    except refusal:
        if general is None:
            raise
    return attempt(general())


@dataclass
class Workload:
    """A model, with the files, shapes and ranges from which its inputs are made."""

    source: Source
    shapes: Shapes = field(default_factory=dict)
    files: Sequence[str] = ()  # arguments of the form FILE or NAME=FILE
    ranges: Ranges = field(default_factory=dict)
    seed: int = 0
    fixed: bool = False  # compile for these sizes alone
    _arrays: dict[str, np.ndarray] | None = None  # those in `files`, once they are read

    @property
    def path(self) -> Path:
        assert isinstance(self.source.content, Path)  # a command line cannot hold bytes
        return self.source.content

    @cached_property
    def is_artifact(self) -> bool:
        return is_artifact(self.source.peek(64))

    def need_source_model(self, purpose: str) -> None:
        """Refuses an artifact. `purpose` names the command or option that cannot use one."""
        if self.is_artifact:
            raise ModelError(
                f"{self.source.label} is already compiled; {purpose} needs the source model"
            )

    @cached_property
    def model_file(self) -> ModelFile:
        from kernweave.frontends.formats import open_model_file  # an artifact needs no frontend

        return open_model_file(self.source)

    @cached_property
    def _declared(self) -> tuple[dict[str, list[str] | None], list[str]]:
        """The inputs' axes, and the inputs that are sequences or optional, which only ONNX has."""
        from kernweave.driver.lookup import noted_fact

        def read() -> Any:
            from kernweave.frontends.onnx.file import OnnxModelFile

            file = self.model_file
            structured = file.structured_inputs() if isinstance(file, OnnxModelFile) else ()
            return file.axis_names(), sorted(structured)

        axes, structured = noted_fact(self.source, "inputs", read)
        return axes, structured

    @property
    def _axis_names(self) -> dict[str, list[str] | None]:
        return self._declared[0]

    def _arrays_from_files(self, inputs: Sequence[str]) -> dict[str, np.ndarray]:
        if self._arrays is None:
            self._arrays = read_inputs(self.files, inputs)
        return self._arrays

    def _known_shapes(self) -> Shapes:
        given = self._arrays_from_files(list(self._axis_names))
        known = dict(self.shapes) | {n: x.shape for n, x in given.items() if n in self._axis_names}
        return {name: shape for name, shape in known.items() if not self._is_structured(name)}

    def _is_structured(self, name: str) -> bool:
        """Tells whether it names a sequence, an item or an optional, whose sizes stay open."""
        return not {name, sequence_of(name)}.isdisjoint(self._declared[1])

    def named_sizes(self, shapes: Shapes) -> dict[str, int]:
        """Returns the sizes that these input shapes give to the axes that the file names."""
        return {
            axis: size
            for name, shape in shapes.items()
            for axis, size in zip(self._axis_names.get(name) or (), shape, strict=False)
            if axis and isinstance(size, int)
        }

    def compile_shapes(self) -> Mapping[str, Any] | None:
        """Returns the `shapes` argument for the compiler."""
        if self.fixed:
            self.need_source_model("compiling for fixed sizes")
        if self.is_artifact or not (self.shapes or self.files):
            return None
        known, declared = self._known_shapes(), self._axis_names
        if not self.fixed:
            # Sizes stay open, so that one cached compile serves them all; only ranks are needed.
            unranked = [name for name in known if declared.get(name, ()) is None]
            return {name: (None,) * len(known[name]) for name in unranked} or None
        # A size given for one input also fixes the axes of that name in inputs without a shape.
        others = {axis for name in declared if name not in known for axis in declared[name] or ()}
        shapes: dict[str, Any] = {a: n for a, n in self.named_sizes(known).items() if a in others}
        for name, shape in known.items():
            shapes[name] = shape[0] if name not in declared and len(shape) == 1 else shape
        return shapes

    def fixed_model(self, purpose: str) -> Imported:
        """Converts the model, and refuses it if the shape of any plain input is open."""
        if self.model_file.is_language_model:
            raise ModelError(
                f"{self.source.label} is a language model, whose sizes grow as it generates; "
                f"{purpose} needs fixed ones"
            )
        imported = self.model_file.convert(self.compile_shapes())
        layout = imported.graph.input_layout
        for spec in (port.spec for port in imported.graph.signature.inputs):
            is_plain = not layout or layout.get(spec.name) == spec.name
            if is_plain and not all(isinstance(size, int) for size in spec.shape):
                example = "x".join(str(n if isinstance(n, int) else 1) for n in spec.shape)
                raise ModelError(
                    f"input {spec.name!r} has the open shape {list(spec.shape)}; "
                    f"{purpose} needs its sizes, as in --shape {spec.name}={example}"
                )
        return imported

    def fixed_graph(self, purpose: str) -> Graph:
        """Returns the model's graph, and refuses it if its inputs leave any size open."""
        graph = self.fixed_model(purpose).graph
        if symbols := graph.value_symbols:
            raise ModelError(
                f"sizes depend on the values of input {symbols[0].input!r}; "
                f"{purpose} needs fixed ones"
            )
        return graph

    def feeds(self, inputs: Sequence[TensorSpec], layout: Layout | None = None) -> Feeds:
        """Returns a value for each input, from a file or drawn at random."""
        names = [spec.name for spec in inputs]
        # The symbols that the compiler has fixed are gone from the inputs.
        kept = {*names, *(size for spec in inputs for size in spec.shape)}
        shapes = {
            name: shape
            for name, shape in self.shapes.items()
            if not self.fixed or name in kept or sequence_of(name) in names
        }
        given = self._arrays_from_files(names)
        return structured_feeds(inputs, layout or {}, given, shapes, self.ranges, self.seed)

    def graph_feeds(self, graph: Graph) -> Feeds:
        if graph.edges and (graph.edges["has_steps"] or any(graph.edges["inputs"].values())):
            raise UnsupportedError(
                f"{self.source.label} takes strings or maps, or works on text or images; "
                "of the commands, only compile, run and bench take such a model"
            )
        specs, layout = [port.spec for port in graph.signature.inputs], graph.input_layout
        return self.feeds(visible_specs(specs, layout), layout)

    def on_graph(self, imported: Imported, use: Callable[[Graph, Feeds], Result]) -> Result:
        """Calls `use` with the graph that suits these inputs, and with the feeds.

        The sizes that need no run are checked first, so that bad inputs cost no slow work.
        """
        feeds = first_that_fits(imported.graph, imported.general, self.graph_feeds)

        def attempt(graph: Graph) -> Result:
            signature = graph.signature.before_running()
            signature.bind(signature.arrays(flattened(feeds, graph.input_layout)))
            return use(graph, feeds)

        return first_that_fits(imported.graph, imported.general, attempt, InputError)

    def model_feeds(self, model: RuntimeModel) -> Feeds:
        """Returns feeds for a compiled model. Its general build may keep more sizes apart."""
        manifest = {} if model.compiles_at_calls else model.artifact.manifest
        layout = manifest.get("script", manifest).get("input_layout")
        return first_that_fits(model, model.general, lambda x: self.feeds(x.inputs, layout))

    def is_random(self, name: str) -> bool:
        return name not in (self._arrays or ())
