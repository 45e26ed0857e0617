"""Sequences of run-time length and optionals, compiled ahead, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave import onnx_backend
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError
from tests.helpers.checks import only
from tests.helpers.control_nets import (
    agrees_ahead,
    branch,
    graphs_in,
    inner,
    loop,
    model_with,
    optional,
    sequence,
    tensor,
)
from tests.helpers.nets import Net, graph_of, random_array

TRUE = np.array(True)


def items_of(net, *shapes):
    return [random_array(net.rng, shape) for shape in shapes]


def mapped(net, build, dtypes, **operands):
    """A SequenceMap. ONNX Runtime needs the types of its body's outputs."""
    body = inner(net, build, **dict.fromkeys(operands, tensor()))
    for output, dtype in zip(body.output, dtypes, strict=True):
        output.type.CopyFrom(tensor(dtype))
    return net.node("SequenceMap", *operands.values(), outputs=len(dtypes), body=body)


@pytest.mark.parametrize("declared", [[2, 3], ["n", 3], ["n", "m"]])
def test_positions_come_from_data(declared):
    net = Net()
    x, place = net.input([2, 3]), net.input([], "int64")
    inserted, erased = net.SequenceInsert("s", x, place), net.SequenceErase("s", place)
    outputs = [inserted, erased, net.SequenceAt("s", place), net.SequenceErase("s")]
    outputs += [net.SequenceLength(inserted), net.SequenceAt(inserted, -1)]
    shapes = [[n if isinstance(n, int) else k for n in declared] for k in (2, 0, 4)]
    feeds = net.feeds() | {"s": items_of(net, *shapes)}
    calls = [feeds | {"x1": np.array(n)} for n in range(-3, 3)]
    agrees_ahead(model_with(net, outputs, s=sequence(shape=declared)), calls, declared == ["n", 3])


def test_a_list_takes_positions_from_data_and_items_of_several_ranks():
    net = Net()
    a, b, c, place = net.input(["n"]), net.input([2, 3]), net.input([]), net.input([], "int64")
    items = net.SequenceConstruct(a, b, c)
    outputs = [net.Neg(net.SequenceAt(items, place)), net.SequenceErase(items, place)]
    outputs += [net.SequenceInsert(items, b, place)]
    calls = [net.feeds(n=n) | {"x3": np.array(k)} for n in (0, 4) for k in range(-3, 3)]
    agrees_ahead(net.model(*outputs), calls)


@pytest.mark.parametrize(("axis", "is_new"), [*itertools.product(range(-1, 3), (0, 1)), (3, 1)])
@pytest.mark.parametrize("declared", [[2, 3, 4], ["a", "b", "c"]])
def test_items_join_on_any_axis(axis, is_new, declared):
    net = Net()
    joined = net.ConcatFromSequence("s", axis=axis, new_axis=is_new)
    calls = []
    for lengths in ([3], [2, 0, 0, 5, 1], [0, 2, 0]):
        shapes = np.tile([2, 3, 4], (len(lengths), 1))
        if not is_new and declared[0] == "a":
            shapes[:, axis] = lengths
        calls.append({"s": items_of(net, *shapes)})
    model = model_with(net, [joined], s=sequence(shape=declared))
    agrees_ahead(model, calls, (axis, is_new, declared[0]) == (1, 0, "a"))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_split_has_an_open_number_of_parts(axis):
    net = Net()
    x, lengths, step = net.input(["a", "b", "c"]), net.input(["k"], "int64"), net.input([], "int64")
    outputs = [net.SplitToSequence(x, axis=axis, keepdims=keeps) for keeps in (0, 1)]
    outputs += [net.SplitToSequence(x, how, axis=axis) for how in (lengths, step, 2)]
    ones = net.Expand([1], net.Gather(net.Shape(x), [axis]))
    outputs += [net.SplitToSequence(x, how, axis=axis, keepdims=0) for how in (ones, 1)]
    calls = [
        net.feeds(**dict(zip("abc", np.roll([sum(parts), 2, 3], axis), strict=True)), k=0)
        | {"x1": np.array(parts), "x2": np.array(3)}
        for parts in ([1], [2, 0, 4, 1], [0, 6, 0])
    ]
    agrees_ahead(net.model(*outputs), calls, axis == 1)


def test_a_long_split_is_not_written_out():
    net = Net()
    items = net.SplitToSequence(net.input([3, 500]), axis=1, keepdims=0)
    items = mapped(net, lambda item: [net.Relu(item)], ["float32"], item=items)
    model = net.model(net.ConcatFromSequence(items, axis=0))
    agrees_ahead(model, [net.feeds()])
    assert sum(len(x.nodes) for x in graphs_in(graph_of(model))) < 50
    net = Net()
    assert len(graph_of(net.model(net.SplitToSequence(net.input([10**9])))).outputs) == 2


def test_a_map_takes_sequences_and_tensors():
    net = Net()
    x, weights = net.input([3]), net.weight(3, 2)

    def body(item, other, fixed):
        return net.MatMul(net.Add(item, fixed), weights), net.Squeeze(other), net.Shape(item)

    outputs = mapped(net, body, ["float32", "float32", "int64"], item="s", other="t", fixed=x)
    model = model_with(net, outputs, s=sequence(shape=["n", 3]), t=sequence(shape=["m"]))
    calls = [
        net.feeds() | {"s": items_of(net, *((n, 3) for n in x)), "t": items_of(net, *zip(x))}
        for x in ([2], [1, 0, 5])
    ]
    run = agrees_ahead(model, calls)
    assert list(run(calls[0] | {"s": [], "t": []}).values()) == [[], [], []]
    with pytest.raises(InputError, match="SequenceMap.*equally long.*3.*1"):
        run(calls[1] | {"t": calls[0]["t"]})


def test_a_loop_that_only_appends_carries_no_sequence(tmp_path):
    net = Net()
    x, most = net.input([9, 2]), net.input([], "int64")

    def turn(number, going, items):
        def inner_turn(step, again, more):
            rows = net.Slice(x, [0], net.Unsqueeze(step, [0]))
            return again, net.SequenceInsert(more, rows)

        def nested():
            return [loop(net, number, TRUE, [items], inner_turn, 1, sequence(), "b")]

        chosen = branch(net, net.Equal(net.Mod(number, 2), 1), nested, lambda: [items])
        return going, net.SequenceInsert(chosen, net.Neg(x))

    items = loop(net, most, TRUE, [net.SequenceConstruct(x)], turn, 1, sequence())
    model = net.model(items, net.ConcatFromSequence(items, axis=0))
    calls = [net.feeds() | {"x1": np.array(n)} for n in (0, 1, 6)]
    agrees_ahead(model, calls, compiled=True).__self__.save(tmp_path / "m.kw")
    assert len(kernweave.load(tmp_path / "m.kw").run(calls[2])[items]) == 16
    loops = [x for graph in graphs_in(graph_of(model)) for x in graph.nodes if x.op == "loop"]
    states = [state for x in loops for state in x.inputs[2 : 2 + x.attrs["carried"]]]
    assert len(loops) == 2 and all(state.shape == () for state in states)


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_reads_and_changes_its_sequence(grows):
    net = Net()
    x, most = net.input(["n", 2]), net.input([], "int64")

    def turn(number, going, items):
        last = net.SequenceAt(items, -1)
        item = net.Concat(last, x, axis=0) if grows else net.Add(last, net.SequenceAt(items, 0))
        items = net.SequenceInsert(net.SequenceInsert(items, item), net.Neg(item), number)
        return going, net.SequenceErase(items, 0), net.SequenceLength(items)

    outputs = loop(net, most, TRUE, [net.SequenceConstruct(x)], turn, 2, sequence())
    calls = [net.feeds(n=n) | {"x1": np.array(k)} for n, k in [(2, 1), (0, 2), (3, 5)]]
    agrees_ahead(net.model(*outputs), calls)


def test_an_inner_loop_reads_a_sequence_that_starts_empty():
    net = Net()
    x, most = net.input([2]), net.input([], "int64")

    def turn(number, going, items):
        def inner_turn(step, again, total):
            return again, net.Add(total, net.SequenceAt(items, step))

        total = loop(net, number, TRUE, [x], inner_turn, 1, suffix="b")
        return going, net.SequenceInsert(items, total)

    model = net.model(loop(net, most, TRUE, [net.SequenceEmpty()], turn, 1, sequence()))
    agrees_ahead(model, [net.feeds() | {"x1": np.array(n)} for n in (0, 1, 4)])


def test_branches_give_and_capture_sequences():
    net = Net()
    x, flag = net.input(["n"]), net.input([], "bool")
    empty = branch(net, flag, lambda: [net.SequenceEmpty()], lambda: [net.SequenceConstruct(x, x)])
    longer = branch(net, flag, lambda: [net.SequenceInsert("s", x)], lambda: ["s"])
    last = branch(net, flag, lambda: [x], lambda: [net.SequenceAt(empty, 1)])
    calls = [
        net.feeds(n=3) | {"x1": np.array(flag), "s": items_of(net, [2], [0])}
        for flag in (True, False)
    ]
    agrees_ahead(model_with(net, [empty, longer, last], s=sequence(shape=["m"])), calls)


@pytest.mark.parametrize(
    ("op", "shapes", "place", "message"),
    [
        ("SequenceAt", [[1], [2]], 2, "position.*= 2"),
        ("SequenceAt", [], 0, "empty"),
        ("SequenceErase", [[1], [2]], -3, "position.*= -3"),
        ("SequenceInsert", [[1]], 2, "position.*= 2"),
        ("ConcatFromSequence", [], 0, "empty"),
        ("ConcatFromSequence", [[5], [7]], 0, "differ in size on axis 0.*5.*7"),
    ],
)
def test_a_misused_sequence_names_its_node(op, shapes, place, message):
    net = Net()
    operands = [net.weight(2)] * (op == "SequenceInsert") + [net.input([], "int64")]
    how = {"axis": 0, "new_axis": 1} if op == "ConcatFromSequence" else {}
    result = net.node(op, "s", *operands * (not how), name="culprit", **how)
    graph = graph_of(model_with(net, [result], s=sequence(shape=["n"])))
    with pytest.raises(InputError, match=f"culprit.*{message}"):
        interpret(graph, {"s": items_of(net, *shapes), "x0": np.array(place)})


def test_callers_see_the_models_own_inputs_and_outputs():
    net = Net()
    grown = net.SequenceInsert("s", net.input([4, 3]))
    model = model_with(
        net, [grown, net.Identity("o")], s=sequence(shape=["n", 3]), o=optional(tensor(shape=[2]))
    )
    compiled, feeds = kernweave.compile(model), net.feeds() | {"s": items_of(net, [1, 3])}
    assert [(x.name, x.shape) for x in compiled.inputs] == [
        ("x0", (4, 3)),
        ("s", ("n", 3)),
        ("o", (2,)),
    ]
    assert [(x.name, x.shape) for x in compiled.outputs] == [(grown, ("?", 3)), ("t1", (2,))]
    for items, absent in (
        compiled.run(feeds).values(),
        kernweave.InferenceSession(model).run(None, feeds),
        onnx_backend.prepare(model).run([*feeds.values(), None]),
    ):
        assert [x.shape for x in items] == [(1, 3), (4, 3)] and absent is None
    for wrong, message in [
        (
            feeds | {"s": items_of(net, [1, 3], [3])},
            r"'s\[1\]' must have shape \['n', 3\], but has \[3\]",
        ),
        (feeds | {"s": [np.zeros((1, 3))]}, r"'s\[0\]' must be float32"),
        (feeds | {"s": feeds["x0"]}, "'s' is a sequence"),
        (net.feeds(), r"missing input 's'; the model takes \['x0', 's', 'o'\]"),
    ]:
        with pytest.raises(InputError, match=message):
            compiled.run(wrong)


def test_items_and_squeezed_tensors_broadcast():
    net = Net()
    total = net.Add(net.SequenceAt("s", 0), net.input(["n"]))
    model = model_with(
        net, [net.Squeeze(total), net.SequenceInsert("s", total)], s=sequence(shape=["m"])
    )
    calls = [net.feeds(n=n) | {"s": items_of(net, [m], [2])} for n in (1, 3) for m in (1, 3)]
    agrees_ahead(model, calls, compiled=True)


def test_reading_the_items_of_a_sequence_with_no_rank_waits_for_a_call():
    net = Net()
    compiled = kernweave.compile(model_with(net, [net.Neg(net.SequenceAt("s", 0))], s=sequence()))
    for items in (items_of(net, [2], [3, 1]), items_of(net, [2, 2])):
        np.testing.assert_array_equal(only(compiled(s=items)), -items[0])


@pytest.mark.parametrize("shape", [[], [2, 3], ["n", 3]])
def test_an_optional_tensor_is_settled_by_the_call(shape):
    net = Net()
    x, flag = net.input([3]), net.input([], "bool")
    added = branch(
        net,
        net.OptionalHasElement("o"),
        lambda: [net.Add(net.OptionalGetElement("o"), x)],
        lambda: [x],
    )
    made = branch(net, flag, lambda: [net.Optional(x)], lambda: [net.Optional(type=tensor())])
    passed = branch(net, flag, lambda: [made], lambda: ["o"])
    model = model_with(net, [added, made, passed], o=optional(tensor(shape=shape)))
    given = random_array(net.rng, [2 if n == "n" else n for n in shape])
    calls = [
        net.feeds() | {"x1": np.array(x), "o": y} for x in (True, False) for y in (given, None)
    ]
    agrees_ahead(model, calls, compiled=not shape)


def test_optionals_are_a_loops_state():
    net = Net()
    x, most = net.input([2]), net.input([], "int64")

    def turn(number, going, total, items):
        has = net.OptionalHasElement(total)
        summed = branch(net, has, lambda: [net.Add(net.OptionalGetElement(total), x)], lambda: [x])
        grown = branch(
            net,
            net.OptionalHasElement(items),
            lambda: [net.SequenceInsert(net.OptionalGetElement(items), summed)],
            lambda: [net.SequenceEmpty()],
        )
        return going, net.Optional(summed), net.Optional(grown)

    kinds = [optional(tensor()), optional(sequence())]
    state = loop(net, most, TRUE, [net.Optional(type=tensor()), "o"], turn, 2, kinds)
    model = model_with(net, state, o=optional(sequence(shape=["n"])))
    calls = [
        net.feeds() | {"x1": np.array(n), "o": x}
        for n in (1, 3)
        for x in (None, items_of(net, [5]))
    ]
    run = agrees_ahead(model, calls)
    assert list(run(net.feeds() | {"x1": np.array(0)}).values()) == [None, None]


def test_an_empty_optional_names_the_node_that_reads_it():
    net = Net()
    model = model_with(
        net, [net.OptionalGetElement("o", name="get")], o=optional(tensor(shape=[2]))
    )
    with pytest.raises(InputError, match="get.*the optional is empty"):
        interpret(graph_of(model), {"o": None})
