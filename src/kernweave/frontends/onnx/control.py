"""Loop and Scan.

They become `loop` nodes, which run graphs of their own. A loop is unrolled instead if its count is
known and small, or if its body can be built only for one turn at a time. A turn is one iteration.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import onnx

from kernweave.frontends.onnx.branches import for_each_rank
from kernweave.frontends.onnx.loops import Ending, loop_node
from kernweave.frontends.onnx.packing import chained
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.sequences import LONGEST_LIST, concatenated, sequence, singleton
from kernweave.frontends.onnx.site import NotConstant, Site
from kernweave.frontends.onnx.subgraphs import Subgraph, scalar
from kernweave.frontends.onnx.values import Packed, Value, tensors
from kernweave.frontends.onnx.wiring import only_appends
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit

_ENDLESS = 2**63 - 1
_MOST_UNROLLED_TURNS = 4  # a loop of at most this many turns is written out


def _condition(scope: Scope, value: Value) -> Node:
    return tensors([for_each_rank(scope, value, partial(scalar, dtype=BOOL))])[0]


def _stackable(inner: Subgraph, values: Sequence[Value]) -> list[Value]:
    """Has the loop collect each tensor whose rank is a choice in a sequence, for `_stack`."""
    return [x if isinstance(x, Node) else singleton(inner.scope, x) for x in values]


def _stack(scope: Scope, value: Value) -> Value:
    return value if isinstance(value, Node) else concatenated(scope, sequence(value), 0, True)


def _unrolled(
    scope: Scope, body: onnx.GraphProto, most: Node, going: Node, state: list[Value]
) -> list[Value]:
    """Unrolls a loop whose count and conditions are known at compile time."""
    b, turns = scope.b, []

    def known(x: Node) -> int:
        if not x.static:
            raise NotConstant(x, "a body whose structure is not fixed, and an unknown count")
        return int(static_value(x).item())

    for turn in range(known(most)):
        if not known(going):
            break
        if turn == MOST_WRITTEN_OUT:
            raise UnsupportedError(f"a body whose structure changes over more than {turn} turns")
        again, *results = scope.call(body, [b.constant(turn, INT64), going, *state])
        going, state = _condition(scope, again), results[: len(state)]
        turns.append([singleton(scope, x) for x in results[len(state) :]])
    if not turns and len(body.output) > 1 + len(state):
        raise UnsupportedError("a body whose structure is not fixed, stacked outputs and no turns")
    return [*state, *(_stack(scope, chained(b, *stack)) for stack in zip(*turns, strict=True))]


def _rolled(
    scope: Scope, body: onnx.GraphProto, most: Node, going: Node, state: list[Value]
) -> list[Value]:
    """Builds a `loop` node.

    A sequence that the body only appends to is not carried, which would copy it in every turn. The
    body gets an empty one, and the loop chains what the turns make of that.
    """
    places = range(len(state))
    grown = [n for n in places if isinstance(state[n], list | Packed) and only_appends(body, n)]
    carried = [n for n in places if n not in grown]

    def turn(inner: Subgraph, number: Node, condition: Node, values: list[Value]) -> Ending:
        given = dict(zip(carried, values, strict=True))
        again, *results = inner.call(body, [number, condition, *(given.get(n, []) for n in places)])
        check(len(results) >= len(state), "its body has too few outputs")
        collected = [*(results[n] for n in grown), *_stackable(inner, results[len(state) :])]
        again, stacked = _condition(inner.scope, again), body.output[1 + len(state) :]
        return Ending(again, [results[n] for n in carried], collected, stacked)

    results = loop_node(scope, most, going, [state[n] for n in carried], turn)
    last = dict(zip([*carried, *grown], results, strict=False))
    last |= {n: chained(scope.b, sequence(state[n]), sequence(last[n])) for n in grown}
    return [*(last[n] for n in places), *(_stack(scope, x) for x in results[len(state) :])]


def _loop(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    b, body, state = s.b, s.attr("body"), operands[2:]
    most = scalar(b, s.optional(0) or b.constant(_ENDLESS, INT64), INT64)
    going = scalar(b, s.optional(1) or b.constant(True), BOOL)
    has_list = any(isinstance(x, list) for x in state)
    is_short = most.static and 0 < static_value(most) <= (
        LONGEST_LIST if has_list else _MOST_UNROLLED_TURNS
    )
    if is_short and going.static and (static_value(going) or len(body.output) == 1 + len(state)):
        with suppress(NotConstant):
            return _unrolled(scope, body, most, going, state)
    try:
        return _rolled(scope, body, most, going, state)
    except ModelError as error:
        # The body may suit only later turns of a loop around this one, as when it reads a sequence
        # that starts empty. Where it does not suit, this loop has to take no turns.
        turns = b.apply("select", going, most, 0)
        if len(body.output) != 1 + len(state) or not (scope.depth or turns.static):
            raise
        scope.count_graph()  # A limit that was reached is not put off until the call.
        (count,) = b.measured(turns, signed=True)
        b.require(0, ">=", count, f"its body cannot run ({error})")
        return state
    except UnsupportedError as error:
        try:
            return _unrolled(scope, body, most, going, state)
        except NotConstant as need:
            raise (
                need if isinstance(error, NotConstant) else NotConstant(need.node, str(error))
            ) from None


def _leading(b: Builder, x: Node, axis: int) -> Node:
    return b.transpose(x, [axis, *(a for a in range(x.rank) if a != axis)])


def _reversed(b: Builder, x: Node) -> Node:
    return b.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _scanned(scope: Scope, s: Site, operands: list[Node], forwards: Sequence[bool]) -> list[Value]:
    """Scans the first axis of the last `len(forwards)` operands. The others are carried."""
    b, body, carried = s.b, s.attr("body"), len(operands) - len(forwards)
    rows = [
        x if is_forward else _reversed(b, x)
        for x, is_forward in zip(operands[carried:], forwards, strict=True)
    ]
    length = b.agree([x.shape[0] for x in rows], "the scanned inputs must be equally long")

    def turn(inner: Subgraph, number: Node, condition: Node, state: list[Value]) -> Ending:
        slices = (inner.b.emit("gather", inner.tensor(x), number, axis=0) for x in rows)
        results = inner.call(body, [*state, *slices])
        collected = _stackable(inner, results[carried:])
        return Ending(condition, results[:carried], collected, body.output[carried:])

    try:
        results = loop_node(scope, b.sizes(length), b.constant(True), operands[:carried], turn)
    except NotConstant:
        raise UnsupportedError("a body whose structure is not fixed") from None
    stacks = (_stack(scope, x) for x in results[carried:])
    conformed = (b.conform(x, (length, *x.shape[1:])) if isinstance(x, Node) else x for x in stacks)
    return [*results[:carried], *conformed]


def _batched_scan(scope: Scope, s: Site, count: int) -> list[Node]:
    """Converts the Scan of opset 8, whose operands have a batch axis before all others."""
    b, operands = s.b, [s[n] for n in range(1, len(s.inputs))]
    if s.optional(0):
        raise UnsupportedError("sequence_lens")
    if not isinstance(batch := operands[0].shape[0], int):
        raise NotConstant(b.sizes(batch), "an open batch")
    check_limit(batch, MOST_WRITTEN_OUT, "a batch of {} is written out")
    forwards = [not x for x in s.attr("directions", [0] * count)]
    per_item = [
        _scanned(
            scope, s, [b.reshape(b.narrow(x, 0, n, 1), x.shape[1:]) for x in operands], forwards
        )
        for n in range(batch)
    ]
    return [
        b.concat([b.reshape(x, (1, *x.shape)) for x in tensors(stack)], 0)
        for stack in zip(*per_item, strict=True)
    ]


def _along(b: Builder, x: Node, axis: int, is_backward: bool) -> Node:
    """Moves the axis along which a Scan's output is stacked to where the node wants it."""
    order = list(range(1, x.rank))
    order.insert(axis_in(axis, x.rank), 0)
    return b.transpose(_reversed(b, x) if is_backward else x, order)


def _scan(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    b, count = s.b, s.attr("num_scan_inputs")
    check(0 < count <= len(s.inputs), f"it cannot scan {count} of {len(s.inputs)} inputs")
    if s.opset < 9:
        return _batched_scan(scope, s, count)
    state, rows = s.operands[:-count], s.operands[-count:]
    axes = zip(rows, s.attr("scan_input_axes", [0] * count), strict=True)
    rows = [_leading(b, x, axis_in(axis, x.rank)) for x, axis in axes]
    forwards = [not x for x in s.attr("scan_input_directions", [0] * count)]
    results = _scanned(scope, s, [*state, *rows], forwards)
    stacks = results[len(state) :]
    wanted = (s.attr(f"scan_output_{x}", [0] * len(stacks)) for x in ("axes", "directions"))
    for number, (x, axis, is_backward) in enumerate(zip(stacks, *wanted, strict=True), len(state)):
        results[number] = for_each_rank(
            scope, x, partial(_along, axis=axis, is_backward=is_backward)
        )
    return results


STRUCTURES: dict[str, Structure] = {"Loop": _loop, "Scan": _scan}
