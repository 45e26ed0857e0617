"""Lends one build's kernels to another build of the same model, whose sizes have other formulas.

The build in which sizes of 1 stretch has mostly the same groups as the build for equal sizes, with
a joint size where that has a symbol. Such a group needs no code of its own. On a CPU it gets a
function of a few instructions, which works the sizes out and calls the other build's kernel. On a
GPU the sizes are parameters already.

Within one build, groups that differ only in the names of their sizes share a kernel likewise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

from kernweave.contract.abi import Frame
from kernweave.contract.symbolic import (
    Dim,
    Expr,
    Symbol,
    as_atom,
    estimate,
    is_nonnegative,
    substitute,
    symbols_of,
)
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels.emitter import Context, Kernel, KernelIndices, report_index
from kernweave.kernels.knobs import Schedule
from kernweave.loopir.function import I64, Function, Instruction
from kernweave.loopir.indices import THREADS

_WIDTH = "tile_vectors"  # the knob that decides how a product's weights are packed


@dataclass(frozen=True, eq=False)
class Original:
    """Kernels as they were generated, for the first group that had this description."""

    description: Hashable
    nodes: list[Node]  # that group's, in the description's order
    kernels: list[Kernel]
    context: Context
    source: Original | None = None  # if the kernels were adapted, from which


def _outline(value: Any, sizes: list[Expr]) -> Hashable:
    """Returns a description without its expressions, which it appends to `sizes`."""
    if isinstance(value, Expr):
        sizes.append(value)
        return Expr
    if not isinstance(value, tuple) and is_dataclass(value):
        value = (type(value).__name__, *(getattr(value, x.name) for x in fields(value)))
    if isinstance(value, tuple):
        value = tuple([x if isinstance(x, int | str) else _outline(x, sizes) for x in value])
    outline: Hashable = value
    return outline


def _matched(
    pattern: Sequence[Expr], sizes: Sequence[Expr], guesses: Mapping[Symbol, Dim]
) -> dict[Symbol, Dim] | None:
    """Returns the values of a pattern's open sizes that turn it into `sizes`, if it finds any.

    A symbol that is only ever part of a formula takes its value in `guesses`, or else stays.
    """
    pairs = dict.fromkeys(zip(pattern, sizes, strict=True))
    symbols = {symbol for old, _ in pairs for symbol in old.symbols}
    indices = {x: x.extent for x in symbols if x.extent is not None}
    symbols = symbols.union(*map(symbols_of, indices.values())) - indices.keys()
    values: dict[Symbol, Dim] = {x: guesses.get(x, x.expr) for x in symbols}
    for old, new in pairs:
        atom = as_atom(old)
        if isinstance(atom, Symbol) and atom in values and (atom.signed or is_nonnegative(new)):
            values[atom] = new
    renamed = {x: Symbol(x.name, substitute(n, values)).expr for x, n in indices.items()}
    return values if all(substitute(old, values | renamed) == new for old, new in pairs) else None


def _may_watch_frame(block: list[Instruction]) -> bool:
    """Tells whether the code has an atomic load, by which a long task sees Ctrl-C."""
    return any(
        (x.op == "atomic" and x.detail == "load") or _may_watch_frame([*x.body, *x.otherwise])
        for x in block
    )


def _places(context: Context) -> dict[str, int]:
    """Returns where the frame holds each symbol. As in `Indices`, a name's last place counts."""
    return {x: n for n, x in enumerate([THREADS.name, *context.symbols], Frame.THREADS)}


def _caller(kernel: Kernel, values: dict[Symbol, Dim], lender: Context, own: Context) -> Function:
    """Returns a function that lays the sizes out as the lender does, and then calls its kernel."""
    f = Function("kernel", [x.type for x in kernel.function.parameters])
    f.delegates = True
    frame, arguments, *others = f.parameters
    indices, places = KernelIndices(frame, arguments, own, 1), _places(lender)
    sizes = {places[x.name]: size for x, size in ({THREADS: THREADS.expr} | values).items()}
    new_frame, new_arguments = f.local(I64, max(sizes) + 1), arguments
    for place, size in sorted((sizes | {Frame.CHECK: 0}).items()):
        new_frame.set_word(place, indices.value(size))
    if kernel.long_sizes:
        before, count = max(kernel.long_sizes.values()) + 1, len(kernel.arguments)
        new_arguments = f.local(I64, before + count).at(before, I64)
        for call, number in kernel.long_sizes.items():
            new_arguments.set_word(-1 - number, indices.value(substitute(call.expr, values)))
        for number in range(count):
            new_arguments.set_word(number, arguments.word(number))
    f.call(kernel.function, new_frame, new_arguments, *others)
    if kernel.checks:
        with f.when((code := new_frame.word(Frame.CHECK)).ne(0)):
            report_index(frame, code, new_frame.word(Frame.INDEX))
    return f


def _adapted(original: Original, values: dict[Symbol, Dim], own: Context) -> list[Kernel] | None:
    """Returns the kernels for other values of their symbols, or None if they cannot take those."""
    lender, places = original.context, _places(own)
    if any(x.name not in places for size in values.values() for x in symbols_of(size)):
        return None
    theirs = _places(lender)
    is_moved = any(places.get(str(size)) != theirs[x.name] for x, size in values.items())
    has_long_sizes = any(kernel.long_sizes for kernel in original.kernels)
    needs_caller = (is_moved or has_long_sizes) and not own.target.is_gpu
    if needs_caller and any(_may_watch_frame(kernel.function.body) for kernel in original.kernels):
        return None
    sized = partial(substitute, mapping=values)
    passed = {x for kernel in original.kernels for x, _ in kernel.arguments} - {*original.nodes}
    resized = {x: replace(x, shape=tuple(map(sized, x.shape))) for x in passed}
    kernels = []
    for kernel in original.kernels:
        function, launch = kernel.function, kernel.launch
        kernels.append(
            replace(
                kernel,
                function=_caller(kernel, values, lender, own) if needs_caller else function,
                arguments=[(resized.get(x, x), packing) for x, packing in kernel.arguments],
                checks=[(node, sized(limit)) for node, limit in kernel.checks],
                tasks=sized(kernel.tasks),
                scratch_bytes=sized(kernel.scratch_bytes),
                flops=sized(kernel.flops),
                is_used=sized(kernel.is_used),
                launch=launch
                and replace(
                    launch,
                    grid=tuple(map(sized, launch.grid)),
                    scalars=list(map(sized, launch.scalars)),
                    extents=list(map(sized, launch.extents)),
                ),
            )
        )
    return kernels


class Lender:
    """The kernels of a build that has been planned."""

    def __init__(self, originals: Mapping[Group, Original]) -> None:
        self._widths = {
            group.anchor.origins: {_WIDTH: x.context.knobs.chosen[_WIDTH].value}
            for group, x in originals.items()
            if group.anchor and _WIDTH in x.context.knobs.chosen
        }
        self._by_outline: dict[Hashable, list[tuple[Original, list[Expr]]]] = defaultdict(list)
        self._latest: dict[Symbol, Dim] = {}  # each symbol's value in the last match that had it
        for original in dict.fromkeys(x.source or x for x in originals.values()):
            self.add(original)

    def add(self, original: Original) -> None:
        sizes: list[Expr] = []
        outline = original.context.target, _outline(original.description, sizes)
        self._by_outline[outline].append((original, sizes))

    def _allows(self, values: Mapping[Symbol, Dim]) -> bool:
        return True

    def schedule(self, group: Group) -> Schedule:
        """Returns the knobs that make a product read its weights as the lender has packed them."""
        return self._widths.get(group.anchor.origins, {}) if group.anchor else {}

    def offers(self, description: Hashable, context: Context) -> Iterator[Original]:
        """Yields the kernels that compute a group of this description."""
        sizes: list[Expr] = []
        outline = context.target, _outline(description, sizes)
        for original, pattern in self._by_outline.get(outline, ()):
            values = _matched(pattern, sizes, self._latest)
            if values is None or not self._allows(values):
                continue
            if kernels := _adapted(original, values, context):
                self._latest |= values
                yield replace(original, kernels=kernels, source=original)


class Twins(Lender):
    """The kernels of the build being planned. It lends only what a generator would write."""

    def __init__(self) -> None:
        super().__init__({})

    def _allows(self, values: Mapping[Symbol, Dim]) -> bool:
        """Tells whether each size only gets another name, for which generators choose alike."""
        return len(set(values.values())) == len(values) and all(
            isinstance(new := as_atom(size), Symbol)
            and (new.signed, estimate(size)) == (old.signed, estimate(old.expr))
            for old, size in values.items()
        )
