"""What each kernel fuses, and the fuser's reasons for each boundary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kernweave.explain.report import Boundary, Fusion, Op, tensor_type
from kernweave.frontends.formats import ModelFile
from kernweave.frontends.imported import Imported
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of, view_chain
from kernweave.passes.fusion import why_apart
from kernweave.passes.groups import Group


class Member(NamedTuple):
    """One of the kernels that a group runs as. Its last one stores the results."""

    group: Group
    sources: Sequence[str]
    arguments: Collection[Node] = ()  # where they are known, they tell which kernel reads what


def _sources_of(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(source for node in nodes for source in node.sources))


def source_ops(model: ModelFile, imported: Imported) -> list[str]:
    """The model's own ops, in order. A language model has no such list, so its modules serve."""
    if model.decoder:
        return _sources_of(imported.graph.nodes)
    return list(dict.fromkeys(label for label, _, _ in imported.results))


def _op(group: Group, node: Node, sizes: Mapping[str, int]) -> Op:
    result, stored = tensor_type(node.dtype, node.shape, sizes), node in group.stored
    if node in group.inlined:
        return Op(node.op, result, "inlined", stored, node.sources)
    if node is group.anchor:
        return Op(node.op, result, "anchor", stored, node.sources)
    return Op(node.op, result, "epilogue" if group.anchor else "member", stored, node.sources)


def _nodes(group: Group) -> list[Node]:
    return sorted([*group.members, *group.inlined], key=lambda node: node.serial)


def _boundaries(kernels: Sequence[Member], sizes: Mapping[str, int]) -> dict[int, list[Boundary]]:
    numbers: dict[Group, list[int]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        numbers[kernel.group].append(number)
    producers = {node: group for group in numbers for node in group.stored}
    boundaries: dict[int, list[Boundary]] = defaultdict(list)
    for consumer, own in numbers.items():
        first_readers: dict[Node, Node] = {}
        for node, operand in sorted(consumer.reads(), key=lambda use: use[0].serial):
            first_readers.setdefault(base_of(operand), node)
        for tensor, reader in first_readers.items():
            if producer := producers.get(tensor):
                refusals = why_apart(producer, tensor, consumer, reader)
                boundaries[numbers[producer][-1]].append(
                    Boundary(
                        tensor_type(tensor.dtype, tensor.shape, sizes),
                        next((n for n in own if tensor in kernels[n].arguments), own[0]),
                        reader.op,
                        reader.sources,
                        *([stop.name for stop in refusals] if refusals else [None] * 3),
                    )
                )
    return boundaries


def describe_fusion(kernels: Sequence[Member], sizes: Mapping[str, int]) -> list[Fusion]:
    boundaries, described = _boundaries(kernels, sizes), []
    for number, (group, sources, _) in enumerate(kernels):
        nodes = _nodes(group)
        views = (view for node in nodes for x in node.inputs for view in view_chain(x)[1][::-1])
        described.append(
            Fusion(
                list(sources),
                [source for source in _sources_of(views) if source not in sources],
                [_op(group, node, sizes) for node in nodes],
                boundaries[number],
                any(x.group is group for x in kernels[number + 1 : number + 2]),
            )
        )
    return described
