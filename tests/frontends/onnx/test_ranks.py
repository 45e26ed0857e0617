"""Ranks that only a call settles, compiled ahead, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave.ir.control import is_segmented
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError, UnsupportedError
from tests.helpers.checks import only
from tests.helpers.control_nets import (
    agrees_ahead,
    branch,
    graphs_in,
    inner,
    loop,
    model_with,
    tensor,
)
from tests.helpers.nets import Net, graph_of

TRUE = np.array(True)


def squeeze_first(net, x):
    """What PyTorch exports for `x.squeeze(0)`."""
    single = net.Equal(net.Gather(net.Shape(x), [0]), [1])
    return branch(net, single, lambda: [net.Squeeze(x, [0])], lambda: [x])


def positives(net, x):
    return net.Compress(x, net.Greater(x, 0.0), axis=0)


def with_positives(*counts):
    return [{"x0": np.float32([n + 1 if n < count else -1 for n in range(5)])} for count in counts]


def size_of(model):
    return sum(len(graph.nodes) for graph in graphs_in(graph_of(model)))


@pytest.mark.parametrize("shape", [["a"], ["a", 1, 3], ["a", 3, "b"], ["a", "b", 2, "c"]])
def test_squeeze_drops_whichever_sizes_are_one(shape):
    net = Net()
    y = net.Squeeze(net.input(shape))
    model = net.model(y, net.Transpose(net.Relu(y)), net.Shape(y), net.ReduceSum(y, keepdims=0))
    sizes = itertools.product((0, 1, 4), (1, 5), (1, 6))
    agrees_ahead(model, [net.feeds(a=a, b=b, c=c) for a, b, c in sizes], shape == ["a", 3, "b"])


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_rank_comes_from_data(is_branch, tmp_path):
    net = Net()
    hits = positives(net, net.input([5]))
    y = squeeze_first(net, hits) if is_branch else net.Squeeze(hits)
    model = net.model(y, net.Unsqueeze(net.Exp(y), [0]))
    agrees_ahead(model, with_positives(3, 1, 0), compiled=True).__self__.save(tmp_path / "m.kw")
    loaded = kernweave.load(tmp_path / "m.kw")
    assert [x.name for x in loaded.outputs] == [x.name for x in model.graph.output]
    assert loaded.run(*with_positives(1))[y].shape == ()


def test_branches_compute_results_of_different_ranks():
    net = Net()
    x, flag = net.input(["n", 3]), net.input([], "bool")
    y = branch(
        net, flag, lambda: [net.ReduceSum(x, [0], keepdims=0)], lambda: [net.Squeeze(net.Neg(x))]
    )
    model = net.model(y, net.MatMul(y, net.weight(3, 2)))
    agrees_ahead(
        model, [net.feeds(n=n) | {"x1": np.array(x)} for n in (1, 2) for x in (True, False)]
    )


def test_a_shape_has_a_length_that_a_branch_settles():
    net = Net()
    x, flag = net.input(["n", 3]), net.input([], "bool")
    chosen = branch(net, flag, lambda: [net.Shape(x)], lambda: [net.Identity([3])])
    own = net.Shape(net.Squeeze(x))
    outputs = [net.ConstantOfShape(chosen), net.Expand(1.5, net.Concat([2], chosen, axis=0))]
    outputs += [net.Reshape(net.Squeeze(net.Reshape(x, [3, -1])), own)]
    calls = [net.feeds(n=n) | {"x1": np.array(x)} for n in (1, 2) for x in (True, False)]
    agrees_ahead(net.model(*outputs), calls)


@pytest.mark.parametrize("rejoins", [False, True])
def test_code_grows_in_proportion_to_the_squeezes(rejoins):
    def model(depth):
        net = Net()
        y = first = squeeze_first(net, net.input(["n", 3]))
        for _ in range(depth):
            y = net.Tanh(net.Add(y, first))
            y = squeeze_first(net, net.Reshape(y, [-1, 3])) if rejoins else net.Squeeze(y)
        return net, net.model(y)

    net, deep = model(12)
    agrees_ahead(deep, [net.feeds(n=n) for n in (1, 2)])
    assert size_of(deep) < 2.5 * size_of(model(6)[1])


def test_a_fork_ends_where_the_ranks_agree():
    net = Net()
    y = net.Reshape(net.Relu(net.Squeeze(net.input(["n", 3]))), [-1, 3])
    model = net.model(net.MatMul(y, net.weight(3, 3)))
    agrees_ahead(model, [net.feeds(n=n) for n in (1, 2)])
    products = [sum(x.op == "matmul" for x in g.nodes) for g in graphs_in(graph_of(model))]
    assert products == [1, 0, 0]


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_rank_that_cannot_run_is_an_error_of_the_call_and_costs_no_fork(is_branch):
    net = Net()
    x = net.Relu(net.input(["n", 3]))
    y = squeeze_first(net, x) if is_branch else net.Squeeze(x)
    model = net.model(net.Gemm(net.Neg(y), net.weight(3, 2), name="layer"))
    run = agrees_ahead(model, [net.feeds(n=n) for n in (2, 5)])
    assert not is_segmented(graph_of(model))
    with pytest.raises(InputError, match=r"has shape \[3\].*layer.*n = 1"):
        run(net.feeds(n=1))


def test_a_node_that_no_rank_suits_is_refused():
    net = Net()
    y = net.Transpose(net.Squeeze(net.input(["n"])), perm=[2, 1, 0], name="turn")
    with pytest.raises(ModelError, match="turn"):
        graph_of(net.model(y))


def test_a_branch_that_cannot_be_built_fails_only_when_it_is_taken():
    net = Net()
    x = net.input([5])
    is_positive = net.Greater(net.ReduceSum(x, keepdims=0), 0.0)
    y = branch(net, is_positive, lambda: [net.Reshape(x, [2, 2], name="bad")], lambda: [net.Neg(x)])
    graph = graph_of(net.model(y))
    assert only(interpret(graph, *with_positives(0))).tolist() == [1] * 5
    with pytest.raises(InputError, match="If node.*bad.*cannot reshape"):
        interpret(graph, *with_positives(5))


def test_too_many_combinations_are_refused():
    net = Net()
    x = net.input([5])
    parts = [net.Squeeze(positives(net, net.Sub(x, float(n)))) for n in range(30)]
    with pytest.raises(
        UnsupportedError, match="Sum with inputs whose ranks combine in more than 64"
    ):
        graph_of(net.model(net.Sum(*parts)))


def test_ranks_vary_within_a_loop_and_in_its_state():
    net = Net()
    x, most = net.input([5]), net.input([], "int64")
    outer = net.Squeeze(positives(net, x))

    def turn(number, going, state):
        kept = net.Squeeze(positives(net, net.Sub(x, net.cast(number, "float32"))))
        total = net.Add(net.ReduceSum(state, keepdims=0), net.ReduceSum(outer, keepdims=0))
        return going, net.Add(kept, total), net.Neg(outer)

    model = net.model(*loop(net, most, TRUE, [x], turn, 2))
    calls = [x | {"x1": np.array(n)} for x in with_positives(3, 1) for n in (1, 3, 5)]
    agrees_ahead(model, calls)


def test_a_scan_stacks_results_of_a_rank_that_the_call_settles():
    net = Net()
    body = inner(net, lambda row: [net.Squeeze(row)], row=tensor())
    y = net.Scan(net.input([4, "n"]), body=body, num_scan_inputs=1, scan_output_axes=[-1])
    graph = graph_of(net.model(y))
    for feeds in (net.feeds(n=1), net.feeds(n=3)):
        np.testing.assert_array_equal(
            only(interpret(graph, feeds)), feeds["x0"].squeeze().T, strict=True
        )


def test_a_state_whose_rank_grows_for_ever_follows_the_call():
    net = Net()
    x, most = net.input([2]), net.input([], "int64")
    y = loop(net, most, TRUE, [x], lambda number, going, y: (going, net.Unsqueeze(y, [0])), 1)
    assert only(kernweave.compile(net.model(y))(x0=[1, 2], x1=2)).shape == (1, 1, 2)


def test_an_input_with_no_rank_is_compiled_once_for_each_rank():
    net = Net()
    model = model_with(net, [net.Softmax("x")], x=tensor())
    compiled = kernweave.compile(model)
    for shape in [(2, 3), (5,), (4, 1)]:
        found = only(compiled(x=np.zeros(shape, np.float32)))
        np.testing.assert_allclose(found, np.full(shape, 1 / shape[-1]), 1e-6)
    assert len(compiled._variants) == 2
    with pytest.raises(UnsupportedError, match="no rank, which shapes="):
        graph_of(model)
    assert graph_of(model, {"x": ("n", 2)}).inputs["x"].rank == 2
