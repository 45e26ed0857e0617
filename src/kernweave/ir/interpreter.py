"""The NumPy interpreter: it folds constants, and is the oracle for passes and kernels."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from kernweave.contract.edges import Edges
from kernweave.contract.layouts import arranged, flattened
from kernweave.contract.looping import run_loop
from kernweave.contract.script import size_in
from kernweave.contract.signature import check_requirements
from kernweave.contract.symbolic import Expr, estimate, evaluate, symbols_of
from kernweave.contract.text_steps import run_text_step
from kernweave.ir import parts
from kernweave.ir.control import is_segmented, live_nodes
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.ir.op import IndexOutOfRange, Sizes
from kernweave.ir.ops.windows import Window
from kernweave.ir.registry import op_of
from kernweave.support.errors import InputError, ModelError, UnsupportedError
from kernweave.support.limits import GROWTH, MOST_FOLDED_ELEMENTS, check_limit


def _concrete(value: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(value, Expr):
        return evaluate(value, sizes.__getitem__)
    if isinstance(value, tuple):
        return tuple(_concrete(item, sizes) for item in value)
    if isinstance(value, Window):
        return replace(
            value, before=_concrete(value.before, sizes), after=_concrete(value.after, sizes)
        )
    return value


def apply_op(
    node: Node, operands: list[np.ndarray], sizes: Mapping[str, int], feeds: Mapping[str, Any]
) -> np.ndarray:
    attrs = {name: _concrete(value, sizes) for name, value in node.attrs.items()}
    if node.op == "input":
        attrs["feed"] = feeds[attrs["name"]]
    shape = _concrete(node.shape, sizes)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(op_of(node).meaning(shape, *operands, **attrs))
            result = result.astype(node.dtype, copy=False)
    except IndexOutOfRange as error:
        index, size = error.args
        raise InputError.out_of_range(node.where, index, size) from None
    except MemoryError:
        where, kind = node.where, UnsupportedError if node.static else InputError
        raise kind(
            f"{where or 'the model'}: there is not enough memory to compute {node}"
        ) from None
    assert result.shape == shape, f"{node} gave shape {result.shape}"
    return result


def evaluate_nodes(
    roots: Sequence[Node],
    sizes: Mapping[str, int] | None = None,
    feeds: Mapping[str, Any] | None = None,
) -> list[np.ndarray]:
    """Returns the roots' values. Intermediates are dropped after their last use."""
    nodes = ancestors(roots)
    uses = Counter([*roots, *(operand for node in nodes for operand in node.inputs)])
    values: dict[Node, np.ndarray] = {}
    for node in nodes:
        values[node] = apply_op(node, [values[x] for x in node.inputs], sizes or {}, feeds or {})
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[root] for root in roots]


def _rows_of(constant: Node, box: parts.Box) -> np.ndarray:
    """Reads a box of a constant, which has whole rows."""
    read, shape = constant.attrs["data"].read_rows, cast(Sizes, constant.shape[:-1])
    runs = [parts.flat_run(box[:-1], shape)]
    if len(runs[0]) > np.prod(parts.shape_of(box[:-1])):  # The rows do not follow one another.
        matrices = itertools.product(*([range(n, n + 1) for n in run] for run in box[:-2]))
        runs = [parts.flat_run((*matrix, box[-2]), shape) for matrix in matrices]
    rows = [read(slice(run.start, run.stop)) for run in runs]
    return np.reshape(np.concatenate(rows) if rows[1:] else rows[0], parts.shape_of(box))


def _computed_part(node: Node, part: parts.Part, operands: list[np.ndarray]) -> np.ndarray:
    if not all(part.box):
        return apply_op(node, operands, {}, {})
    if parts.reads_rows(node):
        return _rows_of(node, part.box)
    if node.op == "reshape":
        return parts.reshaped(node, part, *operands)
    attrs = node.attrs
    if node.op == "slice" and min(attrs["steps"], default=1) > 0:
        attrs = attrs | {"starts": (0,) * node.rank}  # The operand's part begins with the slice.
    return apply_op(replace(node, shape=parts.shape_of(part.box), attrs=attrs), operands, {}, {})


def evaluate_boxes(wanted: Sequence[tuple[Node, parts.Box]]) -> list[np.ndarray]:
    """Returns boxes of constant expressions, and computes little of what lies outside them."""
    roots = [node for node, _ in wanted]
    is_whole = all(box == parts.whole(node) for node, box in wanted)
    if is_whole and not any(map(parts.reads_rows, ancestors(roots))):
        return evaluate_nodes(roots)
    plan, values = parts.needed(wanted), dict[Node, np.ndarray]()
    uses = Counter(x for x, _ in itertools.chain(wanted, *(p.operands for p in plan.values())))

    def taken(node: Node, box: parts.Box) -> np.ndarray:
        uses[node] -= 1
        held = values[node] if uses[node] else values.pop(node)
        return np.asarray(held[parts.index_within(plan[node].box, box)])

    for node, part in plan.items():
        values[node] = _computed_part(node, part, [taken(*x) for x in part.operands])
    return [taken(*x) for x in wanted]


def _in_parts(node: Node, box: parts.Box) -> np.ndarray:
    """Computes a box of a constant expression a small part at a time."""
    boxes = parts.boxes_of(node, box)
    if boxes[1:]:
        result = np.empty(parts.shape_of(box), node.dtype)
        for small in boxes:
            result[parts.index_within(box, small)] = evaluate_boxes([(node, small)])[0]
        return result
    if node.op == "reduce" and node.size == 1 and node.attrs["kind"] in ("max", "min"):
        (x,), everything = node.inputs, tuple(range(node.rank))
        extremes = [
            apply_op(node, evaluate_boxes([(x, small)]), {}, {})
            for small in parts.boxes_of(x, parts.whole(x))
        ]
        over_all = replace(node, attrs=node.attrs | {"axes": everything})
        return apply_op(over_all, [np.concatenate(extremes)], {}, {}) if everything else extremes[0]
    return evaluate_boxes([(node, box)])[0]


def check_foldable(root: Node) -> None:
    """Refuses a constant expression that is far larger than the data that it is made from.

    A few bytes of a file could otherwise describe a constant that fills any memory or disk.
    """
    if root.op == "constant":
        return
    nodes = ancestors([root])
    if (largest := max(estimate(x.size) for x in nodes)) > MOST_FOLDED_ELEMENTS:
        stored = sum(estimate(x.size) for x in nodes if x.op == "constant")
        most = max(MOST_FOLDED_ELEMENTS, GROWTH * stored)
        check_limit(largest, most, "computing a constant takes a tensor of {} elements")


def check_stored(node: Node) -> None:
    """Does what `check_foldable` does, with an error that names the node."""
    try:
        check_foldable(node)
    except ModelError as error:
        raise ModelError(f"{node.where or node}: {error}") from None


def static_value(node: Node) -> np.ndarray:
    """Computes a constant expression."""
    assert node.static
    if isinstance(data := node.attrs.get("data"), bytes):  # the commonest case by far
        return np.frombuffer(data, node.dtype).reshape(cast(Sizes, node.shape))
    check_stored(node)
    if sum(estimate(x.size) for x in ancestors([node])) <= parts.MOST_HELD:
        return evaluate_nodes([node])[0]
    return _in_parts(node, parts.whole(node))


def static_part(node: Node, axis: int, start: int, stop: int) -> np.ndarray:
    """Computes the run from `start` to `stop` of one axis of a constant expression."""
    box = parts.whole(node)
    return _in_parts(node, parts.along(box, axis % node.rank, box[axis][start:stop]))


def static_pieces(node: Node) -> Iterator[np.ndarray]:
    """Yields all the values of a constant expression, in small pieces of no set shape or order."""
    for box in parts.boxes_of(node, parts.whole(node)):
        yield evaluate_boxes([(node, box)])[0]


def _run_with_control_flow(
    graph: Graph, outer: Mapping[str, int], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Runs a graph that may have branches, loops and sizes that come from its data."""
    feeds, sizes = dict(zip(graph.inputs, inputs, strict=True)), dict(outer)
    sizes |= {
        x.name: size_in(feeds[x.input], x.position, False, True, "") for x in graph.value_symbols
    }
    values: dict[Node, Any] = {}
    unchecked, (nodes, measured) = list(graph.requirements), live_nodes(graph)
    for node in nodes:
        if due := [x for x in unchecked if all(y.name in sizes for y in symbols_of(x.gap))]:
            check_requirements(due, sizes, {})
            unchecked = [x for x in unchecked if x not in due]
        operands, source = [values[x] for x in node.inputs], node.where
        if node.op == "if":
            values[node] = _run_with_control_flow(
                node.attrs["graphs"][not operands[0].item()], sizes, operands[1:]
            )
        elif node.op == "loop":
            empties = [np.zeros(_concrete(shape, sizes), t) for t, shape in node.attrs["empties"]]
            body = partial(_run_with_control_flow, node.attrs["graphs"][0], sizes)
            carried, joined = node.attrs["carried"], node.attrs.get("joined", ())
            values[node] = run_loop(body, operands, carried, empties, source, joined)
        elif node.op == "text":
            settings = dict(node.attrs["settings"])
            values[node] = run_text_step(node.attrs["step"], settings, operands, source)
        elif node.op == "result":
            values[node] = operands[0][node.attrs["number"]]
        elif node.op == "input":
            values[node] = feeds[node.attrs["name"]]
        else:
            values[node] = apply_op(node, operands, sizes, feeds)
        for x in (graph.measured[name] for name in measured if graph.measured[name].node is node):
            sizes[x.name] = size_in(values[node], x.position, x.of_shape, x.is_signed, source)
    check_requirements(unchecked, sizes, {})
    return [values[node] for node in graph.results]


def interpret(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Runs the graph and returns its outputs. As in compiled code, updated inputs change."""
    if graph.edges:
        return Edges(graph.edges).call(partial(interpret, replace(graph, edges=None)), feeds)
    signature = graph.signature
    arrays = signature.arrays(flattened(feeds, graph.input_layout))
    if is_segmented(graph):
        results = _run_with_control_flow(
            graph, replace(signature, requirements=()).bind(arrays), arrays
        )
        return arranged(dict(zip(graph.outputs, results, strict=True)), graph.layout)
    checked = dict(zip(graph.inputs, arrays, strict=True))
    roots = [*graph.outputs.values(), *graph.updates.values()]
    values = evaluate_nodes(roots, signature.bind(arrays), checked)
    if graph.updates:
        values = [value.copy() for value in values]  # any may be a view of an updated input
    for name, value in zip(graph.updates, values[len(graph.outputs) :], strict=True):
        feeds[name][...] = value
    return dict(zip(graph.outputs, values, strict=False))
