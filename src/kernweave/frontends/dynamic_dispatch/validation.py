"""Checks of a graph's order and buffers, which do not depend on what its ops compute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from kernweave.frontends.dynamic_dispatch.metadata import Subgraph, Tensor, plain_bytes
from kernweave.support.errors import ModelError
from kernweave.support.printable import lines

_SHOWN = 12


def refuse(graph: Subgraph, problems: Iterable[str]) -> None:
    """Raises one error for all the problems, if there are any."""
    found = list(problems)
    if len(found) == 1:
        raise ModelError(f"{graph.place.label}: {found[0]}")
    if found:
        shown = found[:_SHOWN] + [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)
        heading = f"{graph.place.label}: {len(found)} problems"
        raise ModelError(lines(heading, *(f"  {problem}" for problem in shown)))


def _membership_problems(graph: Subgraph) -> Iterator[str]:
    listed = {label: set(buffer.tensors) for label, buffer in graph.buffers.items()}
    for label, buffer in graph.buffers.items():
        for name in buffer.tensors:
            if name not in graph.tensors:
                yield f"{buffer.place.place}: lists {name!r}, which tensor_map lacks"
            elif graph.tensors[name].buffer != label:
                owner = graph.tensors[name].buffer
                yield f"{buffer.place.place}: lists {name!r}, which belongs to {owner!r}"
    for x in graph.tensors.values():
        if x.name not in listed.get(x.buffer, ()):
            yield f"{x.place.place}: the buffer {x.buffer!r} does not list it"


def wiring_problems(graph: Subgraph) -> Iterator[str]:
    """Yields missing tensors and ops in the wrong order. Later checks rely on there being none."""
    yield from _membership_problems(graph)
    for name, count in Counter(op.name for op in graph.ops).items():
        if count > 1:
            yield f"{count} ops are named {name!r}"
    writer = {name: op for op in reversed(graph.ops) for name in op.outputs}
    ready = {x.name for x in graph.tensors.values() if x.buffer not in ("scratch", "out")}
    for op in graph.ops:
        where = f"{op.place.place}: {op.label}"
        for name in (*op.inputs, *op.constants, *op.outputs):
            if name not in graph.tensors:
                yield f"{where} uses {name!r}, which is missing from tensor_map"
        for name in (*op.inputs, *op.constants):
            if name in graph.tensors and name not in ready:
                why = f"before {writer[name].label} writes it" if name in writer else "unwritten"
                yield f"{where} reads {name!r} {why}"
        for name in op.outputs:
            if name in ready and name in graph.tensors:
                buffer = graph.tensors[name].buffer
                earlier = buffer in ("scratch", "out")
                why = f"{writer[name].label} wrote" if earlier else f"lies in {buffer!r}"
                yield f"{where} writes {name!r}, which {why}"
            ready.add(name)
    for x in graph.tensors.values():
        if x.buffer == "out" and x.name not in writer:
            yield f"{x.place.place}: no op writes this output"


def lifetimes(graph: Subgraph) -> dict[str, tuple[int, int]]:
    """Returns, for each scratch tensor, the numbers of the first and last ops that use it.

    A tensor that no op uses gets a moment of its own after the last op.
    """
    spans: dict[str, tuple[int, int]] = {}
    for number, op in enumerate(graph.ops):
        for name in (*op.inputs, *op.constants, *op.outputs):
            spans[name] = spans.get(name, (number,))[0], number
    scratch = enumerate(graph.packed_in("scratch"), len(graph.ops))
    return {x.name: spans.get(x.name, (spare, spare)) for spare, x in scratch}


def _overlaps(tensors: list[Tensor], spans: dict[str, tuple[int, int]]) -> Iterator[str]:
    """Yields overlaps between tensors that are live at once. With no `spans`, all are live."""
    always = not spans
    live: list[Tensor] = []
    for x in sorted(tensors, key=lambda x: x.offset if always else spans[x.name][0]):
        if always:
            live = [other for other in live if other.offset + other.size > x.offset]
        else:
            live = [other for other in live if spans[other.name][1] >= spans[x.name][0]]
        for other in live:
            start = max(x.offset, other.offset)
            if start < min(x.offset + x.size, other.offset + other.size):
                when = "" if always else f", and both are live at op {spans[x.name][0]}"
                yield f"{x.place.place}: overlaps {other.name!r} from byte {start}{when}"
                break
        live.append(x)


def layout_problems(graph: Subgraph) -> Iterator[str]:
    """Yields the problems with the tensors' sizes and offsets."""
    for x in graph.tensors.values():
        least, room = plain_bytes(x.dtype, x.elements) or 0, graph.buffers[x.buffer].size
        if x.size < least:
            yield f"{x.place.place}: {x.dtype}{list(x.shape)} takes {least} bytes, not {x.size}"
        if x.offset + x.size > room:
            end = x.offset + x.size
            yield f"{x.place.place}: ends at byte {end}, but {x.buffer!r} has the size {room}"
    for label in graph.buffers:
        yield from _overlaps(graph.packed_in(label), lifetimes(graph) if label == "scratch" else {})
