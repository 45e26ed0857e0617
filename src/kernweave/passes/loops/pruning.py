"""Takes from a loop what it need not carry, compute or be given."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernweave.ir.builder import Builder, unbroadcast
from kernweave.ir.control import live_nodes, numbered
from kernweave.ir.graph import Graph, Node
from kernweave.passes.loops.loop import Loop, copy_nodes, rebuilt
from kernweave.support.errors import ModelError


def unchanged_states(loop: Loop) -> dict[int, Node]:
    """Returns the first values of the states that every turn passes on, by their numbers."""
    states = enumerate(zip(loop.initial, loop.states.items(), strict=True))
    return {n: x for n, (x, (now, then)) in states if then is now and now.shape == x.shape}


def _named_inputs(body: Graph) -> set[Node]:
    """Returns the inputs whose elements are sizes. The graph refers to those by name."""
    return {body.inputs[symbol.input] for symbol in body.value_symbols}


def pruned(
    loop: Loop, wanted: Collection[int], unchanged: dict[int, Node]
) -> tuple[Loop, list[int]]:
    """Keeps the `wanted` results and the states that they need, and returns their old numbers.

    The `unchanged` states become fixed operands, and must not be wanted.
    """
    count, inputs = len(loop.initial), loop.inputs
    again, *results = loop.body.results
    kept = sorted(wanted)
    while True:
        body = replace(loop.body, outputs=numbered([again, *(results[n] for n in kept)]))
        used = {*live_nodes(body)[0], *_named_inputs(body)}
        needed = {n for n in range(count) if inputs[2 + n] in used and n not in unchanged}
        if needed.issubset(kept):
            break
        kept = sorted({*kept, *needed})
    states, stacks = [n for n in kept if n < count], [n - count for n in kept if n >= count]
    fixed = {inputs[2 + n]: x for n, x in unchanged.items()}
    fixed |= zip(loop.fixed_inputs, loop.fixed, strict=True)
    fixed = {given: x for given, x in fixed.items() if given in used}
    left = [*inputs[:2], *(inputs[2 + n] for n in states), *fixed]
    smaller = replace(
        loop,
        initial=[loop.initial[n] for n in states],
        fixed=list(fixed.values()),
        body=replace(body, inputs={x.attrs["name"]: x for x in left}),
        empties=tuple(loop.empties[n] for n in stacks),
        joined=tuple(place for place, n in enumerate(stacks) if n in loop.joined),
    )
    return smaller, kept


def with_constants_inside(loop: Loop) -> Loop:
    """Moves constant operands into the body, where weights are packed and sizes are folded."""
    fixed, named = dict(zip(loop.fixed_inputs, loop.fixed, strict=True)), _named_inputs(loop.body)
    known = {
        given: x
        for given, x in fixed.items()
        if (unbroadcast(x).static or x.op == "sizes") and given not in named
    }
    if not known:
        return loop
    b, inputs = Builder(), [x for x in loop.inputs if x not in known]
    new = {given: b.adopt(x) for given, x in known.items()}
    try:
        copy_nodes(b, [*inputs, *live_nodes(loop.body)[0]], new)
    except ModelError:  # Folding has met a bad index, which is an error only if a turn is taken.
        return loop
    body = rebuilt(loop.body, b, new, [new[x] for x in inputs])
    return replace(loop, body=body, fixed=[x for given, x in fixed.items() if given not in known])
