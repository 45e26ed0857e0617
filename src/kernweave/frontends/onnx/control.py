"""If, Loop and Scan.

They become control nodes, which run graphs of their own. They are written out instead, as one
inlined branch or an unrolled loop, where the condition or count is known at compile time, or has to
be known because ranks or sequences depend on it. A turn is one iteration of a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx

from kernweave.contract.symbolic import Dim, Symbol, substitute, symbols_of
from kernweave.frontends.onnx.scope import Scope, Structure, Value
from kernweave.frontends.onnx.sequences import tensors
from kernweave.frontends.onnx.site import NotConstant, Site
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, INT64, DType, Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit

_ENDLESS = 2**63 - 1
_MOST_UNROLLED_TURNS = 4  # a loop of at most this many turns is written out


class _Varying(Exception):
    """Raised when a rank, a type or a sequence depends on the path that is taken."""


class _Subgraph:
    """A branch or a loop body while it is built, with a builder of its own.

    The outer tensors that it captures become its last inputs.
    """

    def __init__(
        self, scope: Scope, captured: dict[Node, str], aliases: Mapping[Symbol, Dim] | None = None
    ) -> None:
        self._scope, self._captured, self.b = scope, captured, scope.b.nested()
        self._aliases = dict(aliases or {})
        for symbol, size in self._aliases.items():
            self.b.require(symbol.expr, "==", size, "these axes have one name, and are used as one")

    def brought_in(self, x: Node) -> Node:
        """Returns the counterpart of an outer tensor: a copy of a constant, or a new input."""
        if x.static or x.op == "sizes":
            return self.b.adopt(x)
        name = self._captured.setdefault(x, f"{self.b.prefix}outer{len(self._captured)}")
        shape = [substitute(size, self._aliases) for size in x.shape]
        return self.b.conform(self.b.input(name, x.dtype, x.shape), shape)

    def with_namesakes_merged(self) -> _Subgraph | None:
        """Returns a subgraph to build afresh, if this one requires like-named input axes to match.

        The axes are merged only within the subgraph. They may still differ in a call that does not
        run it, as the dummy past of a decoder's first step does.
        """
        aliases, names = dict(self._aliases), self._scope.axis_names
        for rule in self.b.requirements.values():
            used = [x for x in names if x in symbols_of(rule.gap) and x not in aliases]
            firsts = {names[x]: x for x in reversed(used)} if rule.relation == "==" else {}
            fresh = {x: firsts[names[x]].expr for x in used if firsts.get(names[x], x) != x}
            aliases = {x: substitute(size, fresh) for x, size in aliases.items()} | fresh
        return _Subgraph(self._scope, self._captured, aliases) if aliases != self._aliases else None

    def _outer(self, name: str) -> Value:
        x = self._scope[name]
        return list(map(self.brought_in, x)) if isinstance(x, list) else x and self.brought_in(x)

    def call(self, graph: onnx.GraphProto, arguments: Sequence[Node]) -> list[Node]:
        results = self._scope.call(graph, arguments, self.b, self._outer)
        if not all(isinstance(x, Node) for x in results):
            raise _Varying
        return tensors(results)

    def finish(self, arguments: Sequence[Node], results: Sequence[Node]) -> Graph:
        outer = (self.b.input(name, x.dtype, x.shape) for x, name in self._captured.items())
        inputs = {x.attrs["name"]: x for x in (*arguments, *outer)}
        return replace(self.b.graph({str(n): x for n, x in enumerate(results)}), inputs=inputs)

    def shows(self, size: Dim) -> bool:
        """Returns whether the outer graph can compute this size."""
        inner_symbols = {*self.b.measurements, *self.b.value_symbols}
        return inner_symbols.isdisjoint(symbol.name for symbol in symbols_of(size))


def _results(
    b: Builder, control: Node, types: Sequence[tuple[DType, Sequence[Dim | None]]]
) -> list[Node]:
    """Returns a node for each result of a control node. A size of None is measured at run time."""
    return [
        b.arriving("result", control, number=n, dtype=dtype, shape=shape)
        for n, (dtype, shape) in enumerate(types)
    ]


def _scalar(b: Builder, x: Node, dtype: DType) -> Node:
    check(x.dtype == dtype, f"expected one {dtype}, not {x}")
    return b.reshape(x, ())


def _if_node(scope: Scope, condition: Node, graphs: Sequence[onnx.GraphProto]) -> list[Node]:
    """Builds both branches and the `if` node. A size on which they differ is left dynamic."""
    captured: dict[Node, str] = {}
    inners, outputs = [], []
    for graph in graphs:
        attempt: _Subgraph | None = _Subgraph(scope, captured)
        while attempt:
            inner, results = attempt, attempt.call(graph, [])
            attempt = inner.with_namesakes_merged()
        inners.append(inner)
        outputs.append(results)
    first, second = outputs
    check(len(first) == len(second), "its branches have different numbers of outputs")
    types = []
    for x, y in zip(first, second, strict=True):
        if (x.dtype, x.rank) != (y.dtype, y.rank):
            raise _Varying
        sizes = zip(x.shape, y.shape, strict=True)
        types.append((x.dtype, [m if m == n and inners[0].shows(m) else None for m, n in sizes]))
    built = tuple(inner.finish([], x) for inner, x in zip(inners, (first, second), strict=True))
    return _results(scope.b, scope.b.emit("if", condition, *captured, graphs=built), types)


def _if(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    condition, graphs = _scalar(s.b, s[0], BOOL), (s.attr("then_branch"), s.attr("else_branch"))
    if condition.static:
        return scope.call(graphs[not static_value(condition)], [])
    try:
        return _if_node(scope, condition, graphs)
    except (_Varying, NotConstant):
        raise NotConstant(condition, "branches of different structure") from None
    except ModelError as error:  # perhaps in a branch that is never taken
        raise NotConstant(condition, f"a branch that cannot be built ({error})") from None


# Builds a loop's body from its subgraph, the turn's number, the condition and the carried values.
# It returns the next condition, the next carried values, and the values to stack.
Turn = Callable[[_Subgraph, Node, Node, list[Node]], list[Node]]


def _loop_node(scope: Scope, most: Node, going: Node, state: list[Node], turn: Turn) -> list[Node]:
    """Builds a `loop` node of at most `most` turns, which runs while `going` holds.

    A size of a carried value that a turn changes becomes a symbol, and the body is then built
    again.
    """
    shapes: list[list[Dim | None]] = [list(x.shape) for x in state]
    while True:
        captured: dict[Node, str] = {}
        inner = _Subgraph(scope, captured)
        b = inner.b
        head = [b.input(f"{b.prefix}turn", INT64, ()), b.input(f"{b.prefix}going", BOOL, ())]
        carried = [
            b.arriving("input", name=f"{b.prefix}state{n}", dtype=x.dtype, shape=shape)
            for n, (x, shape) in enumerate(zip(state, shapes, strict=True))
        ]
        again, *results = turn(inner, head[0], head[1], carried)
        check(len(results) >= len(state), "its body has too few outputs")
        if any(
            (x.dtype, x.rank) != (y.dtype, y.rank) for x, y in zip(state, results, strict=False)
        ):
            raise _Varying
        steady = [
            [m if m == n else None for m, n in zip(shape, y.shape, strict=True)]
            for shape, y in zip(shapes, results, strict=False)
        ]
        if steady == shapes:
            break
        shapes = steady
    stacked = [
        (x.dtype, [None, *(n if inner.shows(n) else None for n in x.shape)])
        for x in results[len(state) :]
    ]
    empties = tuple((dtype, tuple(n or 0 for n in shape)) for dtype, shape in stacked)
    body = inner.finish([*head, *carried], [_scalar(b, again, BOOL), *results])
    loop = scope.b.emit(
        "loop", most, going, *state, *captured, graphs=(body,), carried=len(state), empties=empties
    )
    types = [(x.dtype, shape) for x, shape in zip(state, shapes, strict=True)]
    return _results(scope.b, loop, [*types, *stacked])


def _unrolled(
    scope: Scope, body: onnx.GraphProto, most: Node, going: Node, state: list[Value]
) -> list[Value]:
    """Unrolls a loop whose count and conditions are known at compile time."""
    b, turns = scope.b, []

    def known(x: Node) -> int:
        if not x.static:
            raise NotConstant(x, "sequences or changing ranks, and a count that is not known")
        return int(static_value(x).item())

    for turn in range(known(most)):
        if not known(going):
            break
        if turn == MOST_WRITTEN_OUT:
            raise UnsupportedError(f"sequences or changing ranks over more than {turn} turns")
        again, *results = scope.call(body, [b.constant(turn, INT64), going, *state])
        going, state = _scalar(b, tensors([again])[0], BOOL), results[: len(state)]
        turns.append(tensors(results[len(state) :]))
    if not turns and len(body.output) > 1 + len(state):
        raise UnsupportedError("sequences, stacked outputs and no turns")
    stacks = ([b.reshape(x, (1, *x.shape)) for x in stack] for stack in zip(*turns, strict=True))
    return [*state, *(b.concat(stack, 0) for stack in stacks)]


def _loop(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    b, body, state = s.b, s.attr("body"), operands[2:]
    most = _scalar(b, s.optional(0) or b.constant(_ENDLESS, INT64), INT64)
    going = _scalar(b, s.optional(1) or b.constant(True), BOOL)

    def turn(inner: _Subgraph, number: Node, condition: Node, carried: list[Node]) -> list[Node]:
        return inner.call(body, [number, condition, *carried])

    if most.static and 0 < static_value(most) <= _MOST_UNROLLED_TURNS:
        try:
            return _unrolled(scope, body, most, going, state)
        except NotConstant:
            pass
    if all(isinstance(x, Node) for x in state):
        try:
            return _loop_node(scope, most, going, tensors(state), turn)
        except (_Varying, NotConstant):
            pass
    return _unrolled(scope, body, most, going, state)


def _leading(b: Builder, x: Node, axis: int) -> Node:
    return b.transpose(x, [axis, *(a for a in range(x.rank) if a != axis)])


def _reversed(b: Builder, x: Node) -> Node:
    return b.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _scanned(scope: Scope, s: Site, operands: list[Node], forwards: Sequence[bool]) -> list[Node]:
    """Scans the first axis of the last `len(forwards)` operands. The others are carried."""
    b, body, carried = s.b, s.attr("body"), len(operands) - len(forwards)
    rows = [
        x if is_forward else _reversed(b, x)
        for x, is_forward in zip(operands[carried:], forwards, strict=True)
    ]
    length = b.agree([x.shape[0] for x in rows], "the scanned inputs must be equally long")

    def turn(inner: _Subgraph, number: Node, condition: Node, state: list[Node]) -> list[Node]:
        slices = (inner.b.emit("gather", inner.brought_in(x), number, axis=0) for x in rows)
        return [condition, *inner.call(body, [*state, *slices])]

    try:
        results = _loop_node(scope, b.sizes(length), b.constant(True), operands[:carried], turn)
    except (_Varying, NotConstant):
        raise UnsupportedError("a body whose structure is not fixed") from None
    return [*results[:carried], *(b.conform(x, (length, *x.shape[1:])) for x in results[carried:])]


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
        b.concat([b.reshape(x, (1, *x.shape)) for x in stack], 0)
        for stack in zip(*per_item, strict=True)
    ]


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
        order = list(range(1, x.rank))
        order.insert(axis_in(axis, x.rank), 0)
        results[number] = b.transpose(_reversed(b, x) if is_backward else x, order)
    return results


STRUCTURES: dict[str, Structure] = {"If": _if, "Loop": _loop, "Scan": _scan}
