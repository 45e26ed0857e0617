"""The back end behind `torch.compile(model, backend="kernweave")`."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

# This refuses an old PyTorch by name, before the imports of its internals can fail.
import kernweave.frontends.torch  # noqa: F401

# isort: split
import torch
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch.aot_autograd import aot_module_simplified
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from kernweave.driver.lookup import cached_model
from kernweave.driver.options import CompileOptions, read_table
from kernweave.frontends.torch.aliasing import Assumptions, separated
from kernweave.frontends.torch.boundary import Boundary
from kernweave.frontends.torch.encoder_layer import spell_out_encoder_layers
from kernweave.frontends.torch.freezing import worth_freezing
from kernweave.frontends.torch.lowering import decompositions, kept_whole
from kernweave.frontends.torch.program import Program, uses_autocast
from kernweave.frontends.torch.snapshot import Snapshot
from kernweave.frontends.torch.tensors import digests, is_readable
from kernweave.frontends.torch.watch import Watch
from kernweave.passes.precision.request import FULL, MIXED, Precision
from kernweave.runtime.model import Model
from kernweave.runtime.threads import thread_count
from kernweave.support.collector import rare_collections
from kernweave.support.errors import InputError, KernweaveError, ModelError, UnsupportedError
from kernweave.support.pinned_file import content_digest
from kernweave.support.printable import printable
from kernweave.support.progress import compile_progress

__all__ = ["backend"]

# Weights that are replaced this often in a row, each time after so few calls, become inputs.
_MOST_CHANGES, _FEW_CALLS = 3, 8


class FallbackWarning(UserWarning):
    """A graph runs in PyTorch, or more slowly than it could."""


@dataclass(frozen=True)
class _Options:
    """The `options` that a user gives to `torch.compile`."""

    precision: str | None = None
    keep_float: Sequence[str] | None = None
    table: Any = None
    threads: int | None = None
    freeze: bool | None = None
    fallback: bool = True

    @staticmethod
    def of(given: Mapping[str, Any]) -> _Options:
        if unknown := given.keys() - (known := _Options.__dataclass_fields__).keys():
            raise KernweaveError(f"unknown option {min(unknown)!r}; choose from {list(known)}")
        options = _Options(**given)
        if options.chosen_precision.name == MIXED:  # Its graphs are pieces, under other names.
            raise UnsupportedError(
                "torch.compile takes one format for all layers; for a choice of formats, "
                "export the module and pass the program to kernweave.compile"
            )
        thread_count(options.threads)
        if options.freeze not in (True, False, None):
            raise KernweaveError(f"freeze is True, False or None, not {options.freeze!r}")
        return options

    @property
    def chosen_precision(self) -> Precision:
        return Precision.of(self.precision, self.keep_float)

    def for_compiler(self, threads: int) -> CompileOptions:
        table = read_table(self.table)
        return CompileOptions(threads=threads, precision=self.chosen_precision, table=table)

    def thread_count(self) -> int:
        return self.threads or int(torch.get_num_threads())

    def fall_back(self, reason: str) -> None:
        """Warns that a graph runs in PyTorch, or raises an error if the user has forbidden that."""
        if not self.fallback:
            raise UnsupportedError(reason)
        warnings.warn(
            "this graph runs uncompiled. " + printable(reason), FallbackWarning, stacklevel=2
        )


class _NeedsEager(Exception):
    """PyTorch has to run this call on the original graph. No argument has been updated yet."""


@dataclass
class _Instance:
    """What has been compiled for one set of weight tensors."""

    watch: Watch | Snapshot
    digests: dict[int, bytes]  # by position among the arguments
    references: list[Any]
    models: dict[int, tuple[Any, list[tuple[str, int]]]] = field(default_factory=dict)  # by threads
    calls: int = 0


def _traced_model(program: Program, options: CompileOptions) -> Model:
    """Takes the model from the cache, or else imports the compiler and compiles it."""
    contents = [program.description(), *program.digests.values()]
    if model := cached_model(content_digest(contents), options):
        return model
    with compile_progress():
        from kernweave.driver.compiling import compile_file
        from kernweave.frontends.torch.file import TracedFile

        return compile_file(TracedFile(program, contents), options)


@cache
def _comparer(threads: int) -> Model:
    contents, options = [b"old weight", b"new weight"], CompileOptions(threads=threads)
    if model := cached_model(content_digest(contents), options):
        return model
    from kernweave.driver.compiling import compile_file
    from kernweave.frontends.torch.file import ComparisonFile

    return compile_file(ComparisonFile(contents), options)


def _can_be_constant(example: Any) -> bool:
    """Whether a weight's shape and strides are fixed, so that Dynamo checks them at each call."""
    return all(isinstance(n, int) for n in (*example.shape, *example.stride()))


class _Runner:
    """Compiles and runs one ATen graph.

    Dynamo passes weights as arguments, and may reuse the graph for another module with other
    weights. Each set of weights therefore gets its own `_Instance`.
    """

    _boxed_call = True  # the arguments arrive as one list

    def __init__(
        self, options: _Options, autocasts: bool, module: Any, examples: Sequence[Any]
    ) -> None:
        self._autocasts = autocasts
        facts = torch._guards.TracingContext.get().fw_metadata
        self._updated = {n for n, info in enumerate(facts.input_info) if info.mutates_data}
        self._assumptions = Assumptions(module, self._updated)
        static = facts.static_input_indices if options.freeze or options.freeze is None else ()
        self._frozen = [
            n for n in static if n not in self._updated and _can_be_constant(examples[n])
        ]
        self._options, self._module, self._lock = options, module, threading.RLock()
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._dropped: _Instance | None = None  # the last whose tensors were freed
        self._changes = 0
        self._boundary: Boundary | None = None
        self._is_refused = False

    def __call__(self, arguments: list[Any]) -> Any:
        if reason := self._assumptions.broken_by(arguments):
            self._options.fall_back(reason)
            raise _NeedsEager
        try:
            return self._results(arguments)
        except (InputError, IndexError, RuntimeError) as error:
            if self._updated:  # PyTorch makes the updates that precede the failure
                raise _NeedsEager from error
            raise

    def _results(self, arguments: list[Any]) -> Any:
        if self._is_refused:
            return self._module(*arguments)
        try:
            with self._lock:
                boundary = self._boundary or self._prepare(arguments)
            compiled = self._model(boundary, arguments) if boundary.computes else None
        except (UnsupportedError, ModelError) as error:
            self._options.fall_back(str(error))
            self._is_refused = True
            return self._module(*arguments)
        if compiled is None:
            return boundary.results(arguments, {})
        model, positions = compiled
        return boundary.results(arguments, model.run(boundary.feeds(positions, arguments)))

    def _prepare(self, arguments: list[Any]) -> Boundary:
        """Settles which weights are compiled in, now that the real tensors are at hand."""
        weights = {n: arguments[n] for n in self._frozen if is_readable(arguments[n])}
        # Only a constant can be rounded to another precision.
        if self._options.freeze or self._options.chosen_precision != FULL:
            self._frozen = list(weights)
        else:
            self._frozen = worth_freezing(self._module, weights)
        self._boundary = Boundary(self._module)
        return self._boundary

    def _model(self, boundary: Boundary, arguments: list[Any]) -> tuple[Any, Any]:
        """Returns the model for these weights and threads, and its inputs' argument positions."""
        weights = [arguments[n] for n in self._frozen]
        instance = self._instances.get(tuple(map(id, weights)))
        # This may read many weights, so other threads' calls do not wait for it.
        is_stale = instance is None or instance.watch.is_disturbed(weights)
        threads = self._options.thread_count()
        with self._lock:
            if instance is None or is_stale:
                instance = self._renewed(arguments)
            instance.calls += 1
            if threads not in instance.models:
                instance.models[threads] = self._compiled(boundary, instance, arguments, threads)
            return instance.models[threads]

    def _compiled(
        self, boundary: Boundary, instance: _Instance, arguments: list[Any], threads: int
    ) -> tuple[Any, Any]:
        if isinstance(watch := instance.watch, Snapshot):
            values = [copy.tensor for copy in watch.copies]
        else:
            values = [arguments[n] for n in instance.digests]
        program = boundary.program(dict(zip(instance.digests, values, strict=True)))
        program.digests = dict(zip(program.weights, instance.digests.values(), strict=True))
        program.rounds_results = self._autocasts
        model = _traced_model(program, self._options.for_compiler(threads))
        return model, boundary.positions(list(program.inputs))

    def _renewed(self, arguments: list[Any]) -> _Instance:
        """Returns an instance for weights that are new, or that may have changed."""
        options, weights = self._options, [arguments[n] for n in self._frozen]
        key = tuple(map(id, weights))
        watch: Watch | Snapshot
        if options.freeze:
            watch, found = Watch(weights), digests(weights)
        else:
            watch = Snapshot(weights, lambda: _comparer(options.thread_count()))
            found = [copy.digest for copy in watch.copies]
        new_digests = dict(zip(self._frozen, found, strict=True))
        old = self._instances.get(key)
        if old and old.digests == new_digests:
            old.watch = watch
            return old
        old, self._dropped = old or self._dropped, None
        self._changes = self._changes + 1 if old and old.calls < _FEW_CALLS else 0
        if old and self._changes >= _MOST_CHANGES:
            kept = [n for n in self._frozen if new_digests[n] == old.digests.get(n)]
            self._thaw(kept if len(kept) < len(new_digests) else [])
            return self._renewed(arguments)
        references = [weakref.ref(tensor, partial(self._drop, key)) for tensor in weights]
        self._instances[key] = _Instance(watch, new_digests, references)
        return self._instances[key]

    def _thaw(self, kept: list[int]) -> None:
        """Turns the frozen weights that are not in `kept` into inputs."""
        warnings.warn(
            f"{len(self._frozen) - len(kept)} parameters or buffers keep changing, so they are no "
            "longer compiled in as constants, and calls may be slower",
            FallbackWarning,
            stacklevel=2,
        )
        self._frozen, self._changes = kept, 0
        self._instances.clear()

    def _drop(self, key: tuple[int, ...], reference: Any) -> None:
        """Forgets an instance when one of its weights is freed, keeping only its digests."""
        if instance := self._instances.pop(key, None):
            self._dropped = _Instance(Watch([]), instance.digests, [], calls=instance.calls)


def _needs_gradients(module: Any) -> bool:
    """Whether any value that the graph computes needs a gradient.

    A parameter always says that it does, so the parameters themselves tell nothing.
    """
    computed = (node for node in module.graph.nodes if node.op.startswith("call"))
    examples = tree_leaves([node.meta.get("example_value") for node in computed])
    return any(getattr(x, "grad_fn", None) is not None for x in examples)


def backend(
    module: Any,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end that `torch.compile(module, backend="kernweave")` calls for each graph.

    PyTorch finds it by name, so you need not import or call it.

    Args:
        module: The graph that PyTorch has traced.
        examples: Example values for the graph's arguments.
        options: The `options` that were given to `torch.compile`: `precision`, `keep_float`,
            `table`, `threads`, `freeze` and `fallback`.
        mode: Inductor's `mode`, which is accepted and changes nothing.

    Returns:
        A function that runs the graph. It compiles the graph at its first call.

    Raises:
        KernweaveError: An option is unknown or invalid, or `fallback` is false and the graph
            needs gradients.
    """
    chosen = _Options.of(options or {})
    _LazyGraphModule.force_recompile(module)  # Or a failing first call would print its source.
    uncompiled: Callable[..., Any] = module.forward
    if _needs_gradients(module):
        chosen.fall_back(
            "Kernweave computes no gradients: call the model under torch.no_grad() or "
            "torch.inference_mode()"
        )
        return uncompiled
    preserved = dict.fromkeys(kept_whole(), _special_op_to_preserve_cia)
    examples = separated(module, examples)
    if autocasts := torch.is_autocast_enabled("cpu") or uses_autocast(module):
        spell_out_encoder_layers(module)
    runner = partial(_Runner, chosen, autocasts)
    with rare_collections(), _override_composite_implicit_decomp(preserved):
        compiled = aot_module_simplified(module, examples, runner, decompositions=decompositions())

    def run(*arguments: Any) -> Any:
        with suppress(_NeedsEager):
            return compiled(*arguments)
        return uncompiled(*arguments)

    untraced: Callable[..., Any] = torch._dynamo.disable(run)
    return untraced
