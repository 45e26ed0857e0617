"""A reference that also records what a call does: its paths, its turns and its odd sizes.

The operators on tensors are those of `onnx.reference`. Its control flow and sequences have faults
(it misplaces stacked outputs and insertions, for example), so those are written out here from the
standard. Nothing here comes from Kernweave.
"""

from collections import ChainMap

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.helpers.oracle_faults import fault_on_the_way

MOST_STEPS, MOST_ELEMENTS = 1500, 600_000
LARGEST_VALUE = 2**20  # Sums of whole numbers are exact in any order, well beyond this.
LARGE_BYTES = 256 * 1024
MAY_BROADCAST = "may broadcast"  # the doc string of a node whose operands' open sizes may be 1
CONTROL = ("If", "Loop", "Scan", "SequenceMap")


class Unsuitable(Exception):
    """The call is not valid, or takes too long, or its result may depend on rounding."""


def _need(condition):
    if not condition:
        raise Unsuitable


def _place(items, position, spare=0):
    place = len(items) - 1 + spare if position is None else int(position)
    _need(-len(items) <= place < len(items) + spare)
    return place + len(items) * (place < 0)


def _inserted(items, x, position=None):
    place = _place(items, position, 1)
    return [*items[:place], x, *items[place:]]


def _erased(items, position=None):
    place = _place(items, position)
    return items[:place] + items[place + 1 :]


def _split(x, split=None, axis=0, keepdims=1):
    length = x.shape[axis]
    _need(length < MOST_STEPS or split is not None)
    if split is None or not split.ndim:
        step = 1 if split is None else int(split)
        sizes = [min(step, length - start) for start in range(0, length, step)]
    else:
        sizes = list(split)
    _need(sum(sizes) == length and len(sizes) < MOST_STEPS)
    parts = np.split(x, np.cumsum(sizes, dtype=int), axis)[:-1]
    return parts if keepdims or split is not None else [y.squeeze(axis) for y in parts]


def _joined(items, axis, new_axis=0):
    return (np.stack if new_axis else np.concatenate)(items, axis)


def _element(x):
    _need(x is not None)
    return x


WRITTEN_OUT = {
    "Identity": lambda x: x,
    "Optional": lambda x=None, type=None: x,
    "OptionalHasElement": lambda x: np.array(x is not None),
    "OptionalGetElement": _element,
    "SequenceEmpty": lambda dtype: [],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceLength": lambda items: np.array(len(items), np.int64),
    "SequenceAt": lambda items, position: items[_place(items, position)],
    "SequenceInsert": _inserted,
    "SequenceErase": _erased,
    "SplitToSequence": _split,
    "ConcatFromSequence": _joined,
}


def _stacked(items, info):
    if items:
        return np.stack(items)
    kind = info.type.tensor_type  # Without a turn, only the declared type gives the other sizes.
    sizes = [x.dim_value for x in kind.shape.dim]
    return np.zeros([0, *sizes], helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _outline(x):
    return None if x is None else [y.shape for y in x] if isinstance(x, list) else x.shape


class TracedReference:
    """`run` gives the outputs, and a set of facts. A fact is a node's name, a topic and a value."""

    def __init__(self, model):
        self._graph, self._opsets = model.graph, {"": model.opset_import[0].version}
        self._constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        self._prepared = {}

    def run(self, feed):
        self._facts, self._steps, self._around = set(), 0, []
        graph, known = self._graph, ChainMap(self._constants)
        try:
            results = self._call(graph, known, [feed[x.name] for x in graph.input])
        except (ValueError, IndexError, TypeError, RuntimeError) as error:
            raise Unsuitable from error
        arrays = [y for x in results for y in (x if isinstance(x, list) else [x]) if y is not None]
        if any(x.nbytes > LARGE_BYTES for x in arrays):
            self._facts.add(("", "feature", "an output above 256 KB"))
        return {x.name: y for x, y in zip(graph.output, results, strict=True)}, self._facts

    def _call(self, graph, outer, operands):
        known = outer.new_child({x.name: y for x, y in zip(graph.input, operands, strict=True)})
        for node in graph.node:
            self._steps += 1
            _need(self._steps < MOST_STEPS)
            operands = [known[name] if name else None for name in node.input]
            outside = (x for x in node.input if x and x not in known.maps[0])
            self._feature(node, "a captured value", any(x not in self._constants for x in outside))
            results = self._apply(node, known, operands)
            self._observe(node, operands, results)
            known.update(zip(node.output, results, strict=True))
        return [known[x.name] for x in graph.output]

    def _apply(self, node, known, operands):
        op, name = node.op_type, node.output[0]
        if name not in self._prepared:
            given = {x.name: helper.get_attribute_value(x) for x in node.attribute}
            is_plain = op not in CONTROL and op not in WRITTEN_OUT
            self._prepared[name] = given, is_plain and ReferenceEvaluator(node, self._opsets)
        given, evaluator = self._prepared[name]
        if evaluator:
            results = evaluator.run(None, dict(zip(node.input, operands, strict=True)))
            return list(map(np.asarray, results))
        if op in WRITTEN_OUT:
            return [WRITTEN_OUT[op](*operands, **given)]
        self._feature(node, op)
        if self._around:
            self._feature(node, "nested control flow")
            self._feature(node, f"{op} in {self._around[-1]}")
        self._around.append(op)
        results = getattr(self, f"_{op.lower()}")(node, known, *operands, **given)
        self._around.pop()
        return results

    def _feature(self, node, name, holds=True):
        if holds:
            self._facts.add((node.output[0], "feature", name))

    def _observe(self, node, operands, results):
        op, first = node.op_type, results[0]
        if fault := fault_on_the_way(node, operands, results):
            self._facts.add((node.output[0], "fault", fault))
        for name, x in zip(node.output, results, strict=True):
            if isinstance(x, list):
                _need(sum(y.size for y in x) <= MOST_ELEMENTS)
                self._facts.add((name, "length", min(len(x), 3)))
                self._feature(node, "an empty sequence", not x)
            elif x is not None:
                _need(x.size <= MOST_ELEMENTS and np.abs(x).max(initial=0) <= LARGEST_VALUE)
                self._facts |= {(name, "rank", x.ndim), (name, "size", min(x.size, 2))}
            self._facts.add((name, "presence", x is not None))
        if op == "ReduceSum":  # Its terms may cancel, and leave a small result that is rounded.
            _need(np.abs(operands[0], dtype=np.float64).sum() <= 2**24)
        if op == "OptionalHasElement":
            self._facts.add((node.output[0], "presence", bool(first)))
        if op in ("NonZero", "Compress"):
            count = np.count_nonzero(operands[-1])
            self._feature(node, f"a size of {count} from data", count < 2)
        if op == "Reshape" and node.input[1] not in self._constants:
            self._feature(node, "a computed 0 in a Reshape", 0 in operands[1])
        if node.doc_string == MAY_BROADCAST:
            shapes = [tuple(operands[1])] if op == "Expand" else [x.shape for x in operands[1:]]
            self._feature(node, "a run-time broadcast", {*shapes} != {operands[0].shape})

    def _if(self, node, known, condition, then_branch, else_branch):
        self._facts.add((node.output[0], "path", condition.item()))
        return self._call(then_branch if condition.item() else else_branch, known, [])

    def _turned(self, node, turns, infos):
        """Stacks what the turns gave."""
        self._facts.add((node.output[0], "path", min(len(turns), 3)))
        self._feature(node, "zero turns", not turns)
        self._feature(node, "stacked outputs", infos)
        return [_stacked([x[n] for x in turns], info) for n, info in enumerate(infos)]

    def _loop(self, node, known, most, going, *state, body):
        turns, going = [], np.array(True) if going is None else going
        while going and (most is None or len(turns) < most):
            going, *results = self._call(body, known, [np.array(len(turns)), going, *state])
            changes = list(map(_outline, state)) != list(map(_outline, results[: len(state)]))
            self._feature(node, "state whose size changes", changes)
            state = results[: len(state)]
            turns.append(results[len(state) :])
        self._feature(node, "an early exit", turns and (most is None or len(turns) < most))
        return [*state, *self._turned(node, turns, body.output[1 + len(state) :])]

    def _scan(self, node, known, *operands, body, num_scan_inputs, **given):
        def setting(name, number):
            return given[f"scan_{name}"][number] if f"scan_{name}" in given else 0

        state, turns = operands[:-num_scan_inputs], []
        scanned = [
            np.moveaxis(x, setting("input_axes", n), 0)[:: 1 - 2 * setting("input_directions", n)]
            for n, x in enumerate(operands[-num_scan_inputs:])
        ]
        for rows in zip(*scanned, strict=True):
            results = self._call(body, known, [*state, *map(np.asarray, rows)])
            _need(list(map(_outline, state)) == list(map(_outline, results[: len(state)])))
            state = results[: len(state)]
            turns.append(results[len(state) :])
        return [*state] + [
            np.moveaxis(x[:: 1 - 2 * setting("output_directions", n)], 0, setting("output_axes", n))
            for n, x in enumerate(self._turned(node, turns, body.output[len(state) :]))
        ]

    def _sequencemap(self, node, known, items, *others, body):
        return [[self._call(body, known, [x, *others])[0] for x in items]]


VARYING = {
    "path": "feeds that take different paths",
    "rank": "a rank from data",
    "length": "a sequence of run-time length",
    "presence": "an optional, both present and absent",
}


def features_in(facts):
    """The names of what happened in the calls that gave these facts."""
    found, first = {value for _, topic, value in facts if topic == "feature"}, {}
    for name, topic, value in facts:
        if topic in VARYING and first.setdefault((name, topic), value) != value:
            found.add(VARYING[topic])
    return found
