"""Lists the layers of a model that a choice gives formats to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernweave.ir.graph import Graph, Node
from kernweave.machine.target import Target
from kernweave.passes.pipeline import STRUCTURE
from kernweave.passes.precision.layer_kinds import can_be_kept, check_kept_layers, is_layer
from kernweave.passes.precision.narrowing import Narrower
from kernweave.passes.precision.request import BITS, FULL, Precision, names_of
from kernweave.plan.segments import Segments, every_node


@dataclass(frozen=True)
class Layer:
    """Nodes that must share a format, because they are merged into one or have the same name."""

    names: tuple[str, ...]
    labels: frozenset[str]  # by which a profile's steps name them
    is_kept: bool  # whether `keep_float` names any of them


def _as_narrowed(graph: Graph, target: Target) -> Iterator[Node]:
    """Yields the nodes that any format applies to, in the form in which the pass meets them."""
    narrowers = [Narrower(target, Precision(name)) for name in BITS]
    for segment in Segments(graph, target, FULL).graphs:
        for transform in STRUCTURE:
            segment = transform(segment)
        yield from (x for x in segment.nodes if any(n.converts(x) for n in narrowers))


def _sharing_names(nodes: Iterable[Node], names: set[str]) -> list[list[Node]]:
    """Groups the nodes that have any of these names in common."""
    groups: list[list[Node]] = []
    number_of: dict[str, int] = {}
    for node in nodes:
        if not (own := names.intersection(names_of(node))):
            continue
        first, *others = sorted({number_of[x] for x in own if x in number_of}) or [len(groups)]
        groups.append([])
        joining = [node, *(member for other in others for member in groups[other])]
        groups[first] += joining
        for other in others:
            groups[other] = []
        number_of |= {name: first for x in joining for name in names.intersection(names_of(x))}
    return list(filter(None, groups))


def layers_of(graph: Graph, target: Target, keep_float: tuple[str, ...]) -> list[Layer]:
    """Returns the layers in the model's order. `graph` is as its frontend made it."""
    given, keeping = list(filter(can_be_kept, every_node(graph))), Precision(keep_float=keep_float)
    check_kept_layers(given, keeping)
    # A fused attention also carries the names of its softmax and its mask, which are not layers.
    known = {name for node in given for name in names_of(node)}
    layers = []
    for group in _sharing_names([*_as_narrowed(graph, target), *filter(is_layer, given)], known):
        names = dict.fromkeys(name for x in group for name in names_of(x) if name in known)
        labels = frozenset(
            origin.label for x in group for origin in x.origins if origin.name in names
        )
        layers.append(Layer(tuple(names), labels, any(map(keeping.patterns_for, group))))
    return layers
