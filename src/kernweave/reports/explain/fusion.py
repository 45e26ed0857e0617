"""Describes what each kernel fuses, and the fuser's reasons for each boundary between kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import ModelFile
from kernweave.fusion.fuser import why_apart
from kernweave.fusion.groups import Group
from kernweave.ir.control import live_nodes
from kernweave.ir.graph import Graph, Node, labels_of, origins_of
from kernweave.ir.indexing import base_of, view_chain
from kernweave.ir.origin import Origin
from kernweave.reports.explain.report import Boundary, Fusion, Op
from kernweave.support.printable import printable

TypeOf: TypeAlias = Callable[[Node], str]  # a tensor's dtype and shape, as the target holds it


class Member(NamedTuple):
    """One of the kernels that a group runs as. The group's last kernel stores its results."""

    group: Group
    sources: Sequence[str]
    arguments: Collection[Node] = ()  # the tensors that this kernel is passed, if they are known


def _inner_origins(graph: Graph) -> Iterator[Origin]:
    """Yields the origins of the nodes in a graph's branches and loops."""
    for inner in (x for node in live_nodes(graph)[0] for x in node.attrs.get("graphs", ())):
        yield from origins_of(live_nodes(inner)[0])
        yield from _inner_origins(inner)


def _all_origins(imported: Imported) -> list[Origin]:
    return [*(origin for origin, _, _ in imported.results), *_inner_origins(imported.graph)]


def source_ops(model: ModelFile, imported: Imported) -> list[str]:
    """Lists the model's own ops in order. A language model has none, so it lists its modules."""
    if model.is_language_model:
        return list(labels_of(imported.graph.nodes))
    return list(dict.fromkeys(origin.label for origin in _all_origins(imported)))


def origins_by_label(imported: Imported) -> dict[str, tuple[str, str]]:
    """Returns the kind and the name behind each label, which the page shows apart."""
    origins = [*_all_origins(imported), *origins_of(imported.graph.nodes)]
    return {origin.label: (printable(origin.kind), printable(origin.name)) for origin in origins}


def _op(group: Group, node: Node, type_of: TypeOf) -> Op:
    result, stored = type_of(node), node in group.stored
    if node in group.inlined:
        return Op(node.op, result, "inlined", stored, labels_of([node]))
    if node is group.anchor:
        return Op(node.op, result, "anchor", stored, labels_of([node]))
    return Op(node.op, result, "epilogue" if group.anchor else "member", stored, labels_of([node]))


def _boundaries(
    kernels: Sequence[Member], type_of: TypeOf, first: int
) -> dict[int, list[Boundary]]:
    """Returns, by kernel number, the tensors that the kernel stores for others to read."""
    numbers: dict[Group, list[int]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        numbers[kernel.group].append(number)
    producers = {node: group for group in numbers for node in group.stored}
    boundaries: dict[int, list[Boundary]] = defaultdict(list)
    for consumer, consumer_numbers in numbers.items():
        first_readers: dict[Node, Node] = {}
        for node, operand in sorted(consumer.reads(), key=lambda use: use[0].serial):
            first_readers.setdefault(base_of(operand), node)
        for tensor, reader in first_readers.items():
            if producer := producers.get(tensor):
                refusals = why_apart(producer, tensor, consumer, reader)
                boundaries[numbers[producer][-1]].append(
                    Boundary(
                        type_of(tensor),
                        first
                        + next(
                            (n for n in consumer_numbers if tensor in kernels[n].arguments),
                            consumer_numbers[0],
                        ),
                        reader.op,
                        labels_of([reader]),
                        *([stop.name for stop in refusals] if refusals else [None] * 3),
                    )
                )
    return boundaries


def describe_fusion(kernels: Sequence[Member], type_of: TypeOf, first: int = 0) -> list[Fusion]:
    """Returns a record for each kernel. The report numbers them from `first`."""
    boundaries, described = _boundaries(kernels, type_of, first), []
    # A view that a pass made has the origin of the op it replaced, so leave out ops that compute.
    computed = {source for kernel in kernels for source in kernel.sources}
    for number, (group, sources, _) in enumerate(kernels):
        nodes = group.nodes
        views = (view for node in nodes for x in node.inputs for view in view_chain(x)[1][::-1])
        described.append(
            Fusion(
                list(sources),
                [source for source in labels_of(views) if source not in computed],
                [_op(group, node, type_of) for node in nodes],
                boundaries[number],
                any(x.group is group for x in kernels[number + 1 : number + 2]),
            )
        )
    return described
