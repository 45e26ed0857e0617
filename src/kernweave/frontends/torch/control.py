"""Branches and loops: `torch.cond`, `while_loop`, `scan` and `map`.

PyTorch passes an inner graph everything that it reads, so its operands are all that it captures.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from kernweave.contract.symbolic import Dim
from kernweave.frontends.torch.examples import expression_of
from kernweave.frontends.torch.site import Complex, Site, mapped, nodes_in
from kernweave.frontends.torch.tensors import part_dtype_of
from kernweave.ir.builder import Builder
from kernweave.ir.control import numbered
from kernweave.ir.graph import BOOL, INT64, DType, Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.lowerings.control import keep_running
from kernweave.support.errors import UnsupportedError

# Converts an inner FX graph with a builder, for some operands, and returns its results.
Call: TypeAlias = Callable[[Builder, Any, Sequence[Any]], list[Any]]
_Slot: TypeAlias = tuple[DType, tuple[Dim | None, ...]]  # None is a size that only the run tells
_ENDLESS = 2**63 - 1


def _nodes(b: Builder, values: Sequence[Any]) -> list[Node]:
    """Returns the tensors that carry some values into or out of an inner graph."""
    present = (x for x in values if x is not None)
    tensors = (x if isinstance(x, Node | Complex) else b.sizes(x) for x in present)
    return [node for x in tensors for node in nodes_in(x)]


def _is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def _values(nodes: Iterator[Node], examples: Sequence[Any]) -> list[Any]:
    """Undoes `_nodes`. An integer stays a tensor, which the importer measures."""

    def value(example: Any) -> Node | Complex:
        return Complex(next(nodes), next(nodes)) if _is_complex(example) else next(nodes)

    return [None if x is None else value(x) for x in examples]


def _slots(s: Site, examples: Sequence[Any]) -> list[_Slot]:
    """Returns the type of each tensor that carries these results."""
    slots: list[_Slot] = []
    for x in examples:
        if isinstance(x, torch.Tensor):
            sizes = (
                s.sizes.dim(e) if s.sizes.knows(e) else None for e in map(expression_of, x.shape)
            )
            slots += [(part_dtype_of(x.dtype), tuple(sizes))] * (1 + _is_complex(x))
        elif isinstance(x, int | torch.SymInt):
            slots.append((INT64, ()))
        elif x is not None:
            raise UnsupportedError(f"a result of the type {type(x).__name__}")
    return slots


def _fitted(b: Builder, nodes: Sequence[Node], slots: Sequence[_Slot]) -> list[Node]:
    """Gives tensors the sizes that are expected of them outside their graph."""
    fitted = []
    for x, (_, outline) in zip(nodes, slots, strict=True):
        shape = [
            have if want is None else want for have, want in zip(x.shape, outline, strict=True)
        ]
        for have, want in zip(x.shape, shape, strict=True):
            b.require(have, "==", want, "the program was traced for other sizes")
        fitted.append(b.conform(x, shape))
    return fitted


def _results(b: Builder, control: Node, slots: Sequence[_Slot]) -> list[Node]:
    return [
        b.arriving("result", control, number=n, dtype=dtype, shape=outline)
        for n, (dtype, outline) in enumerate(slots)
    ]


def _condition(b: Builder, value: Any) -> Node:
    return (
        b.reshape(b.cast(value, BOOL), ()) if isinstance(value, Node) else b.constant(bool(value))
    )


class _Inner:
    """The graph of a branch or a loop body. Constants move into it, so that they are packed."""

    def __init__(self, around: Builder, operands: Sequence[Any]) -> None:
        self.b = b = around.nested()
        tensors = _nodes(around, [x for x in operands if isinstance(x, Node | Complex)])
        self.outer = list(dict.fromkeys(x for x in tensors if not x.static))
        self._captured = {
            x: b.input(f"{b.prefix}outer{n}", x.dtype, x.shape) for n, x in enumerate(self.outer)
        }
        self.operands = [mapped(lambda x: self._captured.get(x) or b.adopt(x), y) for y in operands]

    def finish(self, arguments: Sequence[Node], results: Sequence[Node]) -> Graph:
        inputs = {x.attrs["name"]: x for x in (*arguments, *self._captured.values())}
        return replace(self.b.graph(numbered(results)), inputs=inputs)


def _cond(
    s: Site, call: Call, which: Any, then: Any, otherwise: Any, operands: Sequence[Any]
) -> list[Any]:
    b, condition, examples = s.b, _condition(s.b, which), s.node.meta["val"]
    if condition.static:
        return call(b, then if static_value(condition) else otherwise, operands)
    slots, arms = _slots(s, examples), []
    for module in (then, otherwise):
        inner = _Inner(b, operands)
        arms.append(
            (inner, _fitted(inner.b, _nodes(inner.b, call(inner.b, module, inner.operands)), slots))
        )
    # If a branch has requirements, a last result witnesses that they have been checked.
    witnesses = [0] * any(inner.b.requirements for inner, _ in arms)
    graphs = tuple(x.finish([], [*nodes, *_nodes(x.b, witnesses)]) for x, nodes in arms)
    control = b.emit("if", condition, *arms[0][0].outer, graphs=graphs)
    results = _results(b, control, slots + _slots(s, witnesses))
    if witnesses:
        keep_running(b, results[-1])
    return _values(iter(results), examples)


# Builds one turn from a builder, the turn's number, the state and the fixed operands. It returns
# whether to go on, the next state, and the values to stack.
_Turn: TypeAlias = Callable[[Builder, Node, list[Any], list[Any]], tuple[Any, list[Any], list[Any]]]


def _loop(
    s: Site, most: Dim, going: Any, state: Sequence[Any], fixed: Sequence[Any], turn: _Turn
) -> list[Any]:
    """Returns the last state of a loop, and then its stacks."""
    inner, examples = _Inner(s.b, fixed), s.node.meta["val"]
    b, states, stacks = (
        inner.b,
        _slots(s, examples[: len(state)]),
        _slots(s, examples[len(state) :]),
    )
    initial = _fitted(s.b, _nodes(s.b, state), states)
    head = [b.input(f"{b.prefix}turn", INT64, ()), b.input(f"{b.prefix}going", BOOL, ())]
    carried = [
        b.arriving("input", name=f"{b.prefix}state{n}", dtype=dtype, shape=outline)
        for n, (dtype, outline) in enumerate(states)
    ]
    again, new, rows = turn(
        b, head[0], _values(iter(carried), examples[: len(state)]), inner.operands
    )
    outputs = [_condition(b, again), *_fitted(b, _nodes(b, new), states)]
    rows = _fitted(b, _nodes(b, rows), [(dtype, outline[1:]) for dtype, outline in stacks])
    if has_requirements := bool(b.requirements):  # The number of the last turn is the witness.
        states.append((INT64, ()))
        initial.append(s.b.constant(0, INT64))
        carried.append(b.input(f"{b.prefix}last_turn", INT64, ()))
        outputs.append(head[0])
    loop = s.b.emit(
        "loop",
        *(s.b.sizes(most), _condition(s.b, going), *initial, *inner.outer),
        graphs=(inner.finish([*head, *carried], [*outputs, *rows]),),
        carried=len(states),
        empties=tuple((dtype, (0, *(n or 0 for n in outline[1:]))) for dtype, outline in stacks),
        joined=(),
    )
    results = _results(s.b, loop, [*states, *((dtype, (None, *x[1:])) for dtype, x in stacks)])
    if has_requirements:
        keep_running(s.b, results.pop(len(states) - 1))
    return _values(iter(results), examples)


def _while_loop(
    s: Site, call: Call, test: Any, body: Any, state: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    def turn(
        b: Builder, number: Node, old: list[Any], others: list[Any]
    ) -> tuple[Any, list[Any], list[Any]]:
        new = call(b, body, [*old, *others])
        return call(b, test, [*new, *others])[0], new, []

    return _loop(s, _ENDLESS, call(s.b, test, [*state, *fixed])[0], state, fixed, turn)


def _scan(
    s: Site,
    call: Call,
    body: Any,
    state: Sequence[Any],
    scanned: Sequence[Any],
    fixed: Sequence[Any],
) -> list[Any]:
    def turn(
        b: Builder, number: Node, old: list[Any], others: list[Any]
    ) -> tuple[Any, list[Any], list[Any]]:
        rows = [
            mapped(lambda x: b.emit("gather", x, number, axis=0), y) for y in others[: len(scanned)]
        ]
        results = call(b, body, [*old, *rows, *others[len(scanned) :]])
        return True, results[: len(old)], results[len(old) :]

    length = s.b.agree(
        [x.shape[0] for x in _nodes(s.b, scanned)], "the scanned tensors must be equally long"
    )
    return _loop(s, length, True, state, [*scanned, *fixed], turn)


# The converters of PyTorch's higher-order operators. They take a `Call` after the site.
STRUCTURES: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda s, call, body, scanned, fixed: _scan(s, call, body, [], scanned, fixed),
    "invoke_subgraph": lambda s, call, body, name, *operands: call(s.b, body, operands),
}
