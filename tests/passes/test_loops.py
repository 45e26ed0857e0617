"""Hoisting, batching and pruning in loops, against the plain graph and ONNX Runtime."""

import numpy as np
import pytest

import kernweave
from kernweave.contract.symbolic import evaluate
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.passes.loops.pipeline import optimise_loops
from kernweave.support.errors import InputError
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.control_nets import branch, graphs_in, inner, loop, tensor
from tests.helpers.nets import Net, graph_of

WIDTH = 48


def tidied(model):
    return optimise_loops(graph_of(model), resolve_target("cpu"))


def loops_in(graph):
    return [node for x in graphs_in(graph) for node in x.nodes if node.op == "loop"]


def in_every_turn(graph, op):
    """The nodes of an op that the first loop's body computes outside any branch."""
    return [node for node in loops_in(graph)[0].attrs["graphs"][0].nodes if node.op == op]


def check(model, calls, compiled=False):
    graph = tidied(model)
    run = kernweave.compile(model).run if compiled else lambda feeds: interpret(graph, feeds)
    results = [run(feeds) for feeds in calls]
    for feeds, got in zip(calls, results, strict=True):
        assert_close(got, interpret(graph_of(model), feeds), scale=1.0)
    reference = onnxruntime_of(model)
    for feeds, got in zip(calls, results, strict=True):
        if all(x.size for x in got.values()):  # It gives an empty stack another shape.
            assert_close(got, reference(feeds), scale=1.0)
    return graph


def keras_cell(step=1):
    """A cell as tf2onnx writes it: the weights are states, and a counter ends the loop."""
    net = Net()
    x, h = net.input(["t", "n", WIDTH], name="x"), net.input(["n", WIDTH], name="h")
    first, end = net.input([], "int32", "first"), net.input([], "int32", "end")

    def goes_on(counter, end):
        return net.Less(counter, end) if step > 0 else net.Greater(counter, end)

    def body(turn, going, counter, unused, h, end, w, u):
        following = net.Add(counter, np.int32(step))
        new = net.Tanh(net.Add(net.MatMul(net.Gather(x, counter), w), net.MatMul(h, u)))
        return [goes_on(following, end), following, net.Exp(new), new, end, w, u, new]

    state = [first, h, h, end, *(net.weight(WIDTH, WIDTH, scale=0.1) for _ in range(2))]
    kinds = [tensor("int32", []), tensor(), tensor(), tensor("int32", []), tensor(), tensor()]
    results = loop(net, None, goes_on(first, end), state, body, 7, kinds)

    def feeds(t, n, first, end):
        return net.feeds(t=t, n=n) | {"first": np.array(first, "i4"), "end": np.array(end, "i4")}

    return net.model(*(results[n] for n in (2, 3, 6))), feeds


def test_a_keras_cell_keeps_only_its_recurrent_product():
    model, feeds = keras_cell()
    calls = [(150, 1, 0, 150), (9, 20, 2, 7), (5, 70, -5, 5), (4, 2, 9, 9), (0, 1, 0, 0)]
    graph = check(model, [feeds(*x) for x in calls], compiled=True)
    (product,) = in_every_turn(graph, "matmul")
    assert product.inputs[1].static and not in_every_turn(graph, "exp")
    assert loops_in(graph)[0].attrs["carried"] == 4  # counter, state, block and witness


def test_a_counter_may_fall_in_long_steps():
    model, feeds = keras_cell(-3)
    graph = check(model, [feeds(200, 2, 199, -1), feeds(7, 1, 6, -8), feeds(3, 0, 2, 0)])
    assert len(in_every_turn(graph, "matmul")) == 1


def test_a_bad_index_fails_in_its_own_turn_with_its_own_value():
    model, feeds = keras_cell()
    compiled = kernweave.compile(model)
    for bad in (feeds(5, 1, 2, 9), feeds(5, 1, -7, 0), feeds(0, 1, 0, 1)):
        with pytest.raises(InputError) as plain:
            interpret(graph_of(model), bad)
        with pytest.raises(InputError) as batched:
            compiled.run(bad)
        assert str(batched.value) == str(plain.value)


def test_a_block_is_short_however_long_the_input_is():
    graph = tidied(keras_cell()[0])
    (choice,) = in_every_turn(graph, "if")
    (block,) = choice.attrs["graphs"][0].results
    for t, n, rows in [(10**7, 1, 64), (10**7, 16, 64), (10**7, 500, 500), (65, 1, 33), (3, 1, 3)]:
        assert evaluate(block.size, {"t": t, "n": n}.__getitem__) == rows * WIDTH


def _normalised(net, row):
    return net.LayerNormalization(row, net.weight(WIDTH), net.weight(WIDTH))


def _rearranged(net, row):
    halves = net.Transpose(net.Reshape(row, [-1, 2, WIDTH // 2]), perm=[0, 2, 1])
    return net.Reshape(halves, [-1, WIDTH])


def _joined(net, row):
    return net.Concat(net.Slice(row, [-1], [7], [1], [-1]), net.weight(2, 8), axis=1)


def _shuffled(net, row):
    return net.Gather(row, net.rng.permutation(WIDTH), axis=1)


@pytest.mark.parametrize("seed", range(12))
def test_products_are_batched_through_other_ops(seed):
    net = Net(seed=seed)
    x, ids = net.input([2, "t", WIDTH]), net.input(["t", 2], "int64", "ids")
    most, w = net.input([], "int64", "most"), net.input([WIDTH, WIDTH])

    def body(turn, going, h):
        row = [
            lambda: net.Gather(x, turn, axis=1),
            lambda: net.Gather(x, net.Sub(np.int64(-1), turn), axis=1),
            lambda: net.Gather(net.weight(10, WIDTH), net.Gather(ids, turn)),
            lambda: net.Sin(net.Mul(net.cast(turn, "float32"), net.weight(2, WIDTH))),
        ][seed % 4]()
        for step in net.rng.choice([_normalised, _rearranged, _joined, _shuffled], 2):
            row = step(net, row)
        row = net.Add(net.MatMul(row, net.Mul(w, np.float32(0.1))), net.weight(WIDTH))
        new = net.Tanh(net.Add(h, net.Relu(row)))
        return [going, new, row]

    model = net.model(*loop(net, most, np.array(True), [net.weight(2, WIDTH)], body, 2))
    calls = [net.feeds(t=t) | {"most": np.array(n)} for t, n in [(70, 70), (40, 3), (2, 0)]]
    calls[1]["ids"][3:] = 99  # Only turns that are not taken would read these.
    assert not in_every_turn(check(model, calls, compiled=seed == 2), "matmul")


def test_a_scan_is_batched_in_both_directions():
    net = Net()
    x, w = net.input(["t", 1, WIDTH]), net.weight(WIDTH, WIDTH, scale=0.1)

    def body(h, ahead, back):
        new = net.Tanh(net.Add(net.Mul(h, net.MatMul(ahead, w)), net.MatMul(back, w)))
        return [new, new]

    graph = inner(net, body, h=tensor(), ahead=tensor(), back=tensor())
    attributes = {"num_scan_inputs": 2, "scan_input_directions": [0, 1], "outputs": 2}
    model = net.model(*net.Scan(net.weight(1, WIDTH), x, x, body=graph, **attributes))
    assert not in_every_turn(check(model, [net.feeds(t=1), net.feeds(t=131)]), "matmul")


def test_invariant_work_runs_once_and_not_at_all_without_a_turn():
    net = Net()
    a, b = net.input([WIDTH, "k"]), net.input(["m", WIDTH])
    most, pick = net.input([], "int64", "most"), net.input([], "int64", "pick")

    def body(turn, going, h):
        return [going, net.Tanh(net.Add(h, net.Gather(net.MatMul(a, b), pick)))]

    model = net.model(loop(net, most, np.array(True), [net.weight(WIDTH)], body, 1))

    def feeds(m, most, pick):
        return net.feeds(k=5, m=m) | {"most": np.array(most), "pick": np.array(pick)}

    graph = check(model, [feeds(5, 3, 1), feeds(5, 0, 99), feeds(6, 0, 1)], compiled=True)
    assert not in_every_turn(graph, "matmul") and not in_every_turn(graph, "gather")
    for bad, message in [(feeds(5, 1, 99), "99"), (feeds(6, 1, 1), "MatMul")]:
        with pytest.raises(InputError, match=message):
            kernweave.compile(model).run(bad)


def test_an_expansion_is_not_kept():
    net = Net()
    row, column = net.input([1, 300]), net.input([300, 1])

    def body(turn, going, h):
        return [going, net.ReduceMax(net.Mul(net.Sin(net.Add(row, column)), h), [0])]

    model = net.model(loop(net, np.int64(5), np.array(True), [row], body, 1))
    assert in_every_turn(check(model, [net.feeds()]), "sin")


def test_random_numbers_are_drawn_in_each_turn():
    net = Net()
    w = net.input([WIDTH, WIDTH])

    def body(turn, going):
        return [going, net.MatMul(net.RandomUniform(shape=[20, WIDTH]), w)]

    (stack,) = interpret(
        tidied(net.model(loop(net, np.int64(6), np.array(True), [], body, 1))), net.feeds()
    ).values()
    assert len(np.unique(stack[:, 0, 0])) == 6


def test_a_carried_constant_with_a_bad_index_fails_only_if_a_turn_is_taken():
    net = Net()
    most = net.input([], "int64", "most")

    def body(turn, going, h, pick):
        return [going, net.Add(h, net.Gather(net.weight(3), pick)), pick]

    kinds = [tensor(), tensor("int64", [])]
    last, _ = loop(net, most, np.array(True), [net.weight(2), np.int64(7)], body, 2, kinds)
    graph = check(net.model(last), [{"most": np.array(0)}])
    with pytest.raises(InputError, match="7"):
        interpret(graph, {"most": np.array(1)})


def test_nested_loops_and_sizes_from_data_are_built_again():
    net = Net()
    x, w = net.input(["t", WIDTH]), net.input([WIDTH, WIDTH])
    most, flag = net.input([], "int64", "most"), net.input([], "bool", "flag")

    def innermost(turn, going, total):
        return [going, net.Add(total, net.MatMul(net.Gather(x, turn), net.Tanh(w)))]

    def outer(turn, going, grown, dead):
        total = loop(net, turn, going, [net.weight(WIDTH)], innermost, 1, suffix="b")
        picked = net.Compress(total, net.Greater(net.ReduceSum(w, [0], keepdims=0), 0.0))
        return [going, net.Concat(grown, picked, axis=0), net.Neg(dead), total, picked]

    def looping():
        state = [net.weight(1), net.weight(2)]
        grown, _, _, picked = loop(net, most, np.array(True), state, outer, 4)
        return [net.Concat(grown, net.Reshape(picked, [-1]), axis=0)]

    model = net.model(branch(net, flag, looping, lambda: [net.weight(3)]))
    calls = [net.feeds(t=4) | {"most": np.array(5), "flag": np.array(x)} for x in (True, False)]
    assert len(loops_in(check(model, calls, compiled=True))[0].attrs["empties"]) == 1
