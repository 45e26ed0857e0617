"""Branches, loops, sequences and sizes that come from data, against ONNX Runtime."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.driver import pipeline
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.control_nets import branch, inner, loop, tensor
from tests.helpers.nets import Net, graph_of


def check(net, outputs, calls, target="cpu"):
    model = net.model(*outputs)
    compiled, reference, graph = (
        kernweave.compile(model, target=target),
        onnxruntime_of(model),
        graph_of(model),
    )
    for feeds in calls:
        expected = reference(feeds)
        assert_close(compiled.run(feeds), expected)
        assert_close(interpret(graph, feeds), expected)
    return compiled


def branching_net():
    net = Net()
    x, weights = net.input(["n", 8]), net.weight(8, 8)
    y, positive = net.Tanh(x), net.Greater(net.ReduceSum(x, keepdims=0), 0.0)
    chosen = branch(
        net, positive, lambda: [net.MatMul(y, weights)], lambda: [net.Concat(x, y, axis=0)]
    )
    calls = [{"x0": sign * abs(net.feeds(n=n)["x0"])} for sign in (1, -1) for n in (0, 3)]
    return net, [net.Relu(chosen), y], calls


def test_branches_may_differ_in_size():
    check(*branching_net())


def test_segments_run_on_a_gpu(gpu):
    check(*branching_net(), target="cuda")


def test_only_the_branch_that_is_taken_is_checked():
    net = Net()
    x, index, flag = net.input([4]), net.input([], "int64"), net.input([], "bool")
    picked = branch(
        net,
        flag,
        lambda: [net.Gather(x, index, name="pick")],
        lambda: [net.ReduceMax(x, keepdims=0)],
    )
    feeds = net.feeds() | {"x1": np.array(9), "x2": np.array(False)}
    compiled = check(net, [picked], [feeds])
    with pytest.raises(InputError, match="pick.*9"):
        compiled.run(feeds | {"x2": np.array(True)})


def test_namesakes_have_to_agree_only_in_the_branch_that_ties_them():
    net = Net()
    x, past, flag = net.input(["n", 2]), net.input(["n", 2]), net.input([], "bool")
    chosen = branch(net, flag, lambda: [net.Add(x, past)], lambda: [net.Neg(x)])
    same = net.feeds(n=3) | {"x2": np.array(True)}
    dummy = {"x1": np.zeros((0, 2), np.float32)}
    compiled = check(net, [chosen], [same, same | dummy | {"x2": np.array(False)}])
    with pytest.raises(InputError, match="Add node.*cannot broadcast"):
        compiled.run(same | dummy)


def growing_net():
    net = Net()
    x, most = net.input(["n", 2]), net.input([], "int64")

    def turn(number, going, rows):
        last = net.Slice(rows, [-1], [2**62], [0])
        grown = net.Concat(rows, net.Add(net.Abs(last), net.cast(number, "float32")), axis=0)
        return net.Less(net.ReduceMax(grown, keepdims=0), 20.0), grown, net.ReduceSum(x, [0])

    outputs = loop(net, most, np.array(True), [x], turn, 2)
    return (
        net,
        outputs,
        [net.feeds(n=n) | {"x1": np.array(k)} for n, k in [(1, 1), (3, 4), (2, 99)]],
    )


def test_a_loop_grows_its_state_and_stops_by_its_data():
    net, outputs, calls = growing_net()
    state, stacked = check(net, outputs, calls).run(calls[0] | {"x1": np.array(0)}).values()
    assert np.array_equal(state, calls[0]["x0"]) and not np.shares_memory(state, calls[0]["x0"])
    assert stacked.shape == (0, 1, 2)


def test_an_artifact_of_segments_needs_no_compiler(tmp_path, monkeypatch):
    net, outputs, calls = growing_net()
    model = net.model(*outputs)
    kernweave.compile(model).save(tmp_path / "m.kw")
    monkeypatch.delattr(pipeline, "plan_program")
    loaded, failures = kernweave.load(tmp_path / "m.kw"), []

    def call(feeds):
        expected = onnxruntime_of(model)(feeds)
        for _ in range(20):
            found = loaded.run(feeds)
            failures.extend(
                x for x in expected if not np.allclose(found[x], expected[x], atol=1e-5)
            )

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(call, calls))
    assert not failures


def test_loops_nest_with_branches_and_sizes_from_data():
    net = Net()
    x, weights = net.input(["n"]), net.weight(3)

    def outer_turn(number, going, total):
        def inner_turn(step, again, value):
            odd = net.Equal(net.Mod(step, 2), 1)
            return again, branch(net, odd, lambda: [net.Add(value, x)], lambda: [net.Neg(value)])

        y = loop(net, number, going, [total], inner_turn, 1, suffix="b")
        kept = net.Compress(y, net.Greater(y, 0.0), axis=0)
        return going, net.Add(y, net.Add(net.ReduceSum(kept), net.ReduceMin(weights)))

    check(net, [loop(net, 6, np.array(True), [x], outer_turn, 1)], [net.feeds(n=n) for n in (1, 9)])


def test_scan_takes_any_axis_and_direction():
    net = Net()
    start, rows = net.input([3]), net.input([3, "n"])
    body = inner(
        net,
        lambda total, row: [net.Add(total, row), net.Mul(total, row)],
        total=tensor(),
        row=tensor(),
    )
    ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    outputs = net.node(
        "Scan",
        start,
        rows,
        outputs=2,
        body=body,
        num_scan_inputs=1,
        scan_output_directions=[1],
        **ways,
    )
    check(net, outputs, [net.feeds(n=n) for n in (1, 7)])


def test_sizes_from_data_never_recompile(monkeypatch):
    net = Net()
    lengths = net.input(["n"])
    count = net.cast(net.ReduceSum(net.Ceil(net.Abs(lengths)), keepdims=0), "int64")
    steps = net.cast(net.Range(0, count, 1), "float32")
    places = net.NonZero(net.Greater(net.Sin(steps), 0.0))
    model = net.model(net.Mul(steps, net.ReduceMax(lengths)), places)
    compiled = kernweave.compile(model)
    monkeypatch.delattr(pipeline, "plan_program")
    for feeds in (net.feeds(n=n) for n in (1, 5, 40)):
        assert_close(compiled.run(feeds), onnxruntime_of(model)(feeds))


def test_a_negative_size_from_data_names_its_node():
    net = Net()
    model = net.model(net.ConstantOfShape(net.cast(net.input([2]), "int64"), name="fill"))
    assert only(kernweave.compile(model)(x0=np.float32([2, 3]))).shape == (2, 3)
    with pytest.raises(InputError, match="fill.*negative"):
        kernweave.compile(model)(x0=np.float32([2, -3]))


def test_axes_that_arrive_as_an_input_follow_the_call(tmp_path):
    net = Net()
    compiled = kernweave.compile(
        net.model(net.ReduceSum(net.input(["n", 4]), net.input([1], "int64")))
    )
    x = net.feeds(n=3)["x0"]
    for axis in (0, 1, -2):
        np.testing.assert_allclose(
            only(compiled(x0=x, x1=[axis])), x.sum(axis, keepdims=True), 1e-5
        )
    assert [spec.name for spec in compiled.inputs] == ["x0", "x1"]
    with pytest.raises(InputError, match="missing input 'x1'"):
        compiled(x0=x)
    with pytest.raises(UnsupportedError, match="compiled as it is called(.|\n)*ReduceSum"):
        compiled.save(tmp_path / "m.kw")
    assert not list(tmp_path.iterdir())
    for refused in (pickle.dumps, lambda model: model.profile({"x0": x, "x1": [1]})):
        with pytest.raises(UnsupportedError, match="compiled as it is called"):
            refused(compiled)
    with pytest.raises(InputError, match="inputs go by name"):
        compiled(x, [1])


def test_an_unknown_operator_in_a_branch_is_listed_with_the_rest():
    net = Net()
    x = net.input([3])
    chosen = branch(net, net.input([], "bool"), lambda: [net.Unheard(x)], lambda: [x])
    with pytest.raises(UnsupportedError, match="Unheard(.|\n)*Strange"):
        kernweave.compile(net.model(net.Strange(chosen)))


def test_the_commands_take_segments(cli):
    net, outputs, _ = branching_net()
    onnx.save(net.model(*outputs), "m.onnx")
    assert cli("verify m.onnx --shape n=3 --json")["agrees"]
    assert cli("census m.onnx --shape n=3 --json")["phases"] >= 3
    cli("compile m.onnx --target cuda --emit-ptx out -o m.kw")
    assert "at If node" in cli("plan m.onnx --target ipu21 --shape n=3", 1)


@pytest.mark.parametrize(("going", "declared"), [(False, 4), ("input", 4), ("input", None)])
def test_a_stack_of_no_turns_has_the_sizes_that_the_body_declares(going, declared):
    net = Net()
    x, end, flag = net.input([4]), net.input([1], "int64"), net.input([], "bool")

    def build(turn, going, state):
        return [going, state, net.Slice(state, [0], net.Add(end, turn))]

    _, stack = loop(net, 2, going and flag, [x], build, 2, tensor(shape=[4]))
    item = net.nodes[-1].attribute[0].g.output[2]
    item.type.CopyFrom(tensor(shape=[declared]))
    feeds = {x: np.ones(4, "f"), end: np.array([4]), flag: np.array(False)}
    assert only(check(net, [stack], [feeds]).run(feeds)).shape == (0, declared or 0)
