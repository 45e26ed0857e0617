"""Seeded random models with nested control flow, sequences, optionals and ranks from data."""

import numpy as np
from onnx import helper

from tests.helpers.control_nets import optional, sequence, tensor
from tests.helpers.dynamic_sequences import SequenceMoves
from tests.helpers.dynamic_values import (
    OPTIONAL,
    SEQUENCE,
    SHAPES,
    TENSOR,
    Value,
    is_fixed,
    replaced,
)
from tests.helpers.nets import code_of

DEEPEST = 3
LARGE_INPUT = 70_000  # elements


class DynamicGraph(SequenceMoves):
    """A chain of moves, some of which hold chains of their own. Most feeds are valid for it."""

    def __init__(self, seed, moves=None):
        super().__init__(seed)
        self._left, self._depth = moves or self.rng.choice([2, 3, 3, 4]), 0
        kind = self.rng.choice([TENSOR] * 12 + [SEQUENCE, OPTIONAL])
        shape = self.rng.choice(SHAPES)
        first = Value(self.net.input(shape, self.dtype), shape, kind)
        self._first = x = first._replace(shape=("*", *shape[1:])) if kind == SEQUENCE else first
        self.visible.append(x)
        self._also = []  # further outputs
        while self._left > 0:
            x = self._step(x)
        outputs = [x, *(y for y in self.visible[1:-1] if self._chance(0.2)), *self._also]
        outputs = {y.name: y for y in outputs}.values()
        self.net.nodes = [node for node in self.net.nodes if node]
        self.model = self.net.model()
        self.model.graph.output.extend(self._info(y._replace(shape=None)) for y in outputs)
        if kind != TENSOR:
            self.model.graph.input[0].CopyFrom(self._info(self._first))

    def feed(self, is_large=False):
        """Another random feed. The name of a count or a size says which values it may take."""
        rng, first = self.rng, self._first
        sizes = {name: rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 9, 19]) for name in "nm"}
        if is_large and (names := [n for n in first.shape if n in sizes]):
            sizes = {"n": 2, "m": 2, rng.choice(names): LARGE_INPUT + rng.randrange(9)}

        def size_of(name):
            if name not in sizes and str(name).startswith("upto"):
                sizes[name] = rng.randint(0, int(name[4]))
            elif name not in sizes and str(name).startswith("like"):
                model = name.split("_")[1]
                usual = sizes[model] if model in sizes else int(model)
                sizes[name] = rng.choice([1, usual if usual != 1 else 3])
            return rng.randint(0, 3) if name == "*" else sizes.get(name, name)

        def array(name, shape, dtype):
            if name.startswith("upto"):
                return np.array(size_of(name))
            low, high = (0, 2) if dtype == "bool" else rng.choice([(-3, 4), (-3, 4), (-3, 2)])
            return np.asarray(self.net.rng.integers(low, high, list(map(size_of, shape))), dtype)

        feed = {name: array(name, *kind) for name, kind in self.net.inputs.items()}
        if first.kind == SEQUENCE:
            feed[first.name] = [array("", first.shape, self.dtype) for _ in range(rng.randrange(4))]
        if first.kind == OPTIONAL and self._chance(0.4):
            feed[first.name] = None
        return feed

    def _type(self, x):
        shape = None if x.shape is None else [n if isinstance(n, int) else None for n in x.shape]
        if x.kind == SEQUENCE:
            return sequence(self.dtype, shape)
        return (optional if x.kind == OPTIONAL else lambda y: y)(tensor(self.dtype, shape))

    def _info(self, x):
        return helper.make_value_info(x.name, self._type(x))

    def _moves(self, x):
        nests = self._depth < DEEPEST
        if x.kind == OPTIONAL:
            return [self._unwrapped] * 4 + [self._if, self._loop] * nests
        if x.kind == SEQUENCE:
            moves = [self._insert, self._erase, self._item, self._joined] * 2
            return moves + [self._map, self._if, self._loop, self._loop] * nests
        moves = [self._unary, self._binary, self._unsqueeze, self._construct]
        moves += [self._if, self._if, self._loop, self._loop, self._wrapped] * nests
        moves += [self._if, self._loop, self._loop] * (nests and self._depth > 0)
        if x.shape is None:
            return moves + [self._binary, self._flatten, self._with_shape] * 2
        if x.shape:
            moves += [self._product, self._sum, self._transpose, self._double, self._resize_axis]
            moves += [self._compress, self._non_zero, self._broadcast, self._reshape] * 2
            moves += [self._broadcast, self._squeeze, self._squeeze, self._split, self._split]
            moves += [self._if, self._loop, self._loop, *[self._scan] * 4, self._drop_axis] * nests
            moves += [self._shape_of_branch] * nests
        return moves

    def _step(self, x):
        self._left -= 1
        while not (result := self.rng.choice(self._moves(x))(x)):
            pass
        self.visible.append(result)
        return result

    def _chain(self, x):
        """Some of the moves that are left, or else at most one cheap one."""
        if self._left <= 0 and x.kind == TENSOR and self._chance(0.6):
            return self._binary(x)
        while self._left > 0:
            x = self._step(x)
            if self._chance(0.6):
                break
        return x

    def _body(self, build, *inputs, declares=True):
        """A subgraph, and the values that `build` gives. A bare name is a loop's condition."""
        net, start, seen = self.net, len(self.net.nodes), len(self.visible)
        self.visible += [x for x in inputs if isinstance(x, Value)]
        self._depth += 1
        results = build()
        self._depth -= 1
        outputs = [
            helper.make_value_info(net.Identity(x), tensor("bool", []))
            if isinstance(x, str)
            else self._info(Value(net.Identity(x.name), x.shape if declares else None, x.kind))
            for x in results
        ]
        nodes = [node for node in net.nodes[start:] if node]
        net.nodes[start:] = [None] * (len(net.nodes) - start)  # so that no name is used again
        del self.visible[seen:]
        infos = [self._info(x) if isinstance(x, Value) else x for x in inputs]
        return helper.make_graph(nodes, self._fresh("body"), infos, outputs), results

    # Conversions, which make a result fit its place.

    def _as_tensor(self, x):
        convert = {SEQUENCE: self._item, OPTIONAL: self._unwrapped}.get(x.kind)
        return convert(x) if convert else x

    def _as_kind(self, x, kind):
        if x.kind == kind:
            return x
        x = self._as_tensor(x)
        op = {SEQUENCE: "SequenceConstruct", OPTIONAL: "Optional"}.get(kind)
        return Value(self.net.node(op, x.name), x.shape, kind) if op else x

    def _shaped_like(self, x, model):
        """A tensor that depends on `x`, and has the shape of the model."""
        if (x := self._as_tensor(x)).shape == model.shape and x.shape is not None:
            return x
        digest = self.net.cast(self._digest(x, 5), self.dtype)
        return model._replace(name=self.net.Sub(digest, model.name))

    def _common(self, kind, *shapes):
        if None in shapes or len(set(map(len, shapes))) > 1:
            return None
        sizes = (set(x) for x in zip(*shapes, strict=True))
        return tuple(
            x.pop() if len(x) == 1 else "*" if kind == SEQUENCE else self._fresh() for x in sizes
        )

    # Control flow.

    def _branch(self, condition, then, otherwise):
        yes, (a,) = self._body(lambda: [then()], declares=False)
        no, (b,) = self._body(lambda: [self._as_kind(otherwise(), a.kind)], declares=False)
        name = self.net.If(condition, then_branch=yes, else_branch=no)
        return Value(name, self._common(a.kind, a.shape, b.shape), a.kind)

    def _if(self, x):
        return self._branch(self._condition(x), lambda: self._chain(x), lambda: self._chain(x))

    def _drop_axis(self, x):
        """PyTorch's `squeeze(axis)`."""
        if isinstance(x.shape[axis := self._axis(x)], int):
            return None
        return self._branch(
            self.net.Equal(self._size(x, axis), 1),
            lambda: Value(self.net.Squeeze(x.name, [axis]), replaced(x.shape, axis)),
            lambda: x,
        )

    def _shape_of_branch(self, x):
        """A tensor that takes only its shape from a branch, in which a size of 1 may grow."""
        y = self._branch(self._condition(x), lambda: self._broadcast(x), lambda: x)
        value = self.net.cast(self._digest(x, 5), self.dtype)
        return y._replace(name=self.net.Expand(value, self.net.Shape(y.name)))

    def _pick(self, results):
        """One of a node's results. Outside any body, the others become outputs."""
        self._also += results * (self._depth == 0)
        return self.rng.choice(results)

    def _stack_of(self, name, item, length, axis=0, may_be_empty=True):
        """The sizes of a stack of no items are defined only where the body's type gives them."""
        if item.shape is None or (may_be_empty and not is_fixed(item.shape)):
            return self._flatten(Value(name, None))
        return Value(name, (*item.shape[:axis], length, *item.shape[axis:]))

    def _loop(self, x):
        net, rng, turn, going = self.net, self.rng, self._fresh("turn"), self._fresh("going")
        keeps_shape = x.kind == TENSOR and x.shape is not None and self._chance(0.55)
        stacks, appends = keeps_shape and self._chance(0.6), self._chance(0.2)
        end = rng.choice(["count", "count", "count", "either", "either", "condition"])
        always_turns = self._chance(0.3)
        most = None
        if end != "condition":
            most = rng.choice([2, 5]) if self._chance(0.2) else self._count(x, 3)
            most = net.Add(most, 1) if always_turns else most
        starts = True if always_turns or end == "count" else self._condition(x)
        shape = x.shape
        if not keeps_shape and shape is not None:
            shape = tuple("*" if x.kind == SEQUENCE else self._fresh() for _ in shape)
        state = [Value(self._fresh("state"), shape, x.kind)]
        state += [Value(self._fresh("state"), None, SEQUENCE)] * appends
        initial = [x.name] + [net.SequenceEmpty(dtype=code_of(self.dtype)) for _ in state[1:]]

        def build():
            self.turns.append(turn)
            if keeps_shape and self._chance(0.3):  # Work on `x` is the same in every turn.
                made = self._shaped_like(self._chain(x), state[0])
                made = made._replace(name=net.Sub(made.name, state[0].name))
            else:
                made = self._chain(state[0])
            made = made if keeps_shape or made.kind != TENSOR else self._changed(made)
            results = [self._shaped_like(made, state[0]) if keeps_shape else self._carried(made, x)]
            if appends:
                item = self._as_tensor(made)
                shape = item.shape and tuple(n if isinstance(n, int) else "*" for n in item.shape)
                results.append(Value(net.SequenceInsert(state[1].name, item.name), shape, SEQUENCE))
            results += [self._binary(rng.choice([state[0], results[0]])) for _ in range(stacks)]
            self.turns.pop()
            again = going if end == "count" else net.Less(turn, self._count(made, 3))
            return [again, *results]

        ports = [(turn, tensor("int64", [])), (going, tensor("bool", []))]
        ports = [helper.make_value_info(*y) for y in ports]
        body, (_, *ends) = self._body(build, *ports, *state, declares=keeps_shape)
        names = net.Loop(most, starts, *initial, body=body, outputs=len(ends))
        names = [names] if isinstance(names, str) else names
        results = [Value(names[0], shape, x.kind)]
        results += [ends[1]._replace(name=names[1])] if appends else []
        if stacks:
            results.append(self._stack_of(names[-1], ends[-1], self._fresh(), 0, not always_turns))
        return self._pick(results)

    def _changed(self, x):
        """Often, a tensor with another size."""
        moves = [self._double, self._resize_axis, self._compress]
        return self.rng.choice(moves)(x) if x.shape and self._chance(0.5) else x

    def _carried(self, x, model):
        """`x` as a loop's next state, which has the kind and the rank of the model."""
        if model.shape is None or (x.shape is not None and len(x.shape) == len(model.shape)):
            return self._as_kind(x, model.kind)
        x = self._as_tensor(x)
        if model.shape:
            name = self.net.Reshape(x.name, [-1] + [1] * (len(model.shape) - 1))
        else:
            name = self.net.cast(self._digest(x, 5), self.dtype)
        return self._as_kind(Value(name, None), model.kind)

    def _scan(self, x):
        net, rng, axis = self.net, self.rng, self._axis(x)
        shape = replaced(x.shape, axis)
        state, row = (Value(self._fresh(name), shape) for name in ("state", "row"))
        start = net.ReduceSum(x.name, [axis], keepdims=0)

        def build():
            term = (self._chance(0.6) and self._product(row)) or row
            made = self._chain(state._replace(name=net.Sub(term.name, state.name)))
            made = self._shaped_like(made, state)
            return [made, rng.choice([made, state])]

        place = rng.choice([0, self._axis(x)])
        more = {"scan_input_axes": [axis], "scan_output_axes": [place]}
        more |= {f"scan_{side}_directions": [rng.randint(0, 1)] for side in ("input", "output")}
        body, _ = self._body(build, state, row)
        last, rows = net.Scan(start, x.name, body=body, num_scan_inputs=1, outputs=2, **more)
        stack = self._stack_of(rows, state, x.shape[axis], place, not is_fixed([x.shape[axis]]))
        return self._pick([Value(last, shape), stack])
