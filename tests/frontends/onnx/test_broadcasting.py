"""Open sizes of 1 that broadcast, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import kernweave
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.support.errors import InputError, SizeError
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.control_nets import branch, index_before_broadcast, loop, tensor
from tests.helpers.nets import Net


def converted(model):
    return open_model_file(locate(model)).convert(None)


def general_graph(model):
    imported = converted(model)
    return imported.general() if imported.general else imported.graph


def every_call(net, sizes):
    names = sorted({n for shape, _ in net.inputs.values() for n in shape if isinstance(n, str)})
    for values in itertools.product(sizes, repeat=len(names)):
        yield net.feeds(**dict(zip(names, values, strict=True)))


def compare(run, reference, calls):
    """Both give the same result or both refuse. Returns the number of results."""
    count = 0
    for feeds in calls:
        try:
            expected = reference(feeds)
        except Exception:
            with pytest.raises(InputError):
                run(feeds)
            continue
        assert_close(run(feeds), expected, 1e-4, str([x.shape for x in feeds.values()]))
        count += 1
    return count


def interpreted(graph):
    return lambda feeds: interpret(graph, feeds)


def hits(net, name):
    """As many numbers as the input has, but with a count that comes from data."""
    x = net.input([name])
    return net.Compress(x, net.Less(x, 100.0), axis=0)


def in_a_branch(net):
    x, y = net.input("a"), net.input("b")
    is_long = net.Greater(net.Size(x), np.int64(1))
    return branch(net, is_long, lambda: [net.Add(x, y)], lambda: [net.Neg(y)])


def in_a_loop(net):
    x, y = net.input("a"), net.input("b")
    return loop(net, np.int64(5), None, [x], lambda turn, going, z: [going, net.Sub(z, y)], 1)


WITH_EMPTY_SIZES = {
    "Add": lambda n: n.Add(n.input("ab"), n.input("cd")),
    "constant": lambda n: n.Mul(n.input("ab"), n.weight(3, 1)),
    "two constants": lambda n: n.Concat(
        *(n.Add(n.input("a", name="x"), n.weight(k)) for k in (2, 3)), axis=0
    ),
    "Where": lambda n: n.Where(n.input("a", "bool"), n.input("b"), n.input("c")),
    "Sum": lambda n: n.Sum(n.input("a"), n.input(["b", 1]), n.input("cd")),
    "Less": lambda n: n.Less(n.input("a"), n.input("bc")),
    "Expand": lambda n: n.Expand(n.input("ab"), n.Shape(n.input("cd"))),
    "joined": lambda n: n.Add(n.Concat(x := n.input("a"), n.input("b"), axis=0), x),
    "halved": lambda n: n.Add(n.Slice(x := n.input("a"), [0], [99], [0], [2]), x),
    "measured": lambda n: n.Add(hits(n, "a"), hits(n, "b")),
    "branch": in_a_branch,
    "loop": in_a_loop,
}
# ONNX Runtime's own kernels for these do not all take empty tensors.
OTHERS = {
    "MatMul": lambda n: n.MatMul(n.input(["a", 2, "b"]), n.input(["c", "d", 2])),
    "Einsum": lambda n: n.Einsum(n.input(["a", 2]), n.input(["b", 2]), equation="ij,ij->i"),
    "Gemm": lambda n: n.Gemm(n.input(["a", 2]), n.input(["b", 2]), n.input("cd"), transB=1),
    "LayerNormalization": lambda n: n.LayerNormalization(n.input([3, 3]), n.input(["a", 3])),
    "Concat": lambda n: n.Concat(n.input("ab"), n.input("cd"), axis=0),
    "InstanceNormalization": lambda n: n.InstanceNormalization(
        n.input([1, 3, 4]), n.input("a"), n.input("b")
    ),
}


@pytest.mark.parametrize("name", [*WITH_EMPTY_SIZES, *OTHERS])
def test_an_operator_takes_the_sizes_that_onnx_runtime_takes(name):
    net = Net()
    model = net.model((WITH_EMPTY_SIZES | OTHERS)[name](net))
    calls = every_call(net, (1, 2, 3) if name in OTHERS else (0, 1, 2, 3))
    assert compare(interpreted(general_graph(model)), onnxruntime_of(model), calls)


def test_only_the_slope_of_a_prelu_broadcasts():
    net = Net()
    graph = general_graph(net.model(net.PRelu(net.input("a"), net.input("b"))))
    x, slope = np.float32([-1, 2, -3]), np.float32([0.5])
    assert only(interpret(graph, {"x0": x, "x1": slope})).tolist() == [-0.5, 2, -1.5]
    with pytest.raises(SizeError, match="PRelu"):
        interpret(graph, {"x0": slope, "x1": x})


def test_an_attention_mask():
    net = Net(opset=23)
    x = net.input([2, 2, 3, 4])
    model = net.model(net.Attention(x, x, x, net.input("abcd")))
    graph, reference = general_graph(model), onnxruntime_of(model)
    for shape in itertools.product((1, 2), (1, 2), (1, 3), (1, 3)):
        feeds = net.feeds(**dict(zip("abcd", shape, strict=True)))
        whole = feeds | {"x1": np.broadcast_to(feeds["x1"], (2, 2, 3, 3)).copy()}
        assert_close(interpret(graph, feeds), reference(whole))


def test_a_shape_that_arrives_as_an_input():
    net = Net()
    model = net.model(net.Expand(net.input("a"), net.input([1], "int64")))
    pairs = itertools.product((0, 1, 2, 3), repeat=2)
    calls = (net.feeds(a=a) | {"x1": np.int64([b])} for a, b in pairs)
    assert compare(interpreted(general_graph(model)), onnxruntime_of(model), calls) == 10


@pytest.mark.parametrize(
    "build",
    [
        lambda n, x: n.Add(x, n.Relu(x)),
        lambda n, x: n.Add(x, n.Slice(n.weight(9), [0], n.Shape(x))),
        lambda n, x: n.Add(n.Concat(x, x, axis=0), n.weight(4)),
        lambda n, x: n.Concat(x := n.input(["b", 2]), y := n.input(["c", 2]), n.Add(x, y), axis=1),
    ],
)
def test_there_is_one_build_if_no_size_can_stretch(build):
    net = Net()
    assert converted(net.model(build(net, net.input("a")))).general is None


def random_net(seed):
    """Tensors of [open, open, 4] that meet in broadcasts, with other layers between."""
    net = Net(seed=seed)
    tensors = [net.input([a, b, 4]) for a, b in ("ab", "cd", "ef")]
    steps = [
        lambda x, y: net.Add(x, y),
        lambda x, y: net.Max(x, net.ReduceMax(y, [2])),
        lambda x, y: net.Where(net.Less(x, 0.0), y, 1.0),
        lambda x, y: net.Mul(net.ReduceSum(x, [1]), y),
        lambda x, y: net.Tanh(net.MatMul(x, net.weight(4, 4))),
        lambda x, y: net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(y, perm=[0, 2, 1]))), y),
        lambda x, y: net.Transpose(x, perm=[1, 0, 2]),
        lambda x, y: net.Reshape(net.Neg(net.Reshape(x, [0, 0, 2, 2])), [0, 0, 4]),
        lambda x, y: net.Gather(net.weight(2), net.cast(net.Less(x, y), "int64")),
        lambda x, y: net.Sub(net.CumSum(x, np.int64(0)), y),
        lambda x, y: net.Expand(x, net.Shape(y)),
        lambda x, y: net.Add(net.Concat(x, x, axis=1), net.ReduceSum(y, [1])),
    ]
    for _ in range(6):
        other = tensors[net.rng.integers(len(tensors))]
        tensors.append(steps[net.rng.integers(len(steps))](tensors[-1], other))
    return net, net.model(tensors[-1], tensors[net.rng.integers(3, len(tensors) - 1)])


def random_calls(net, count):
    for _ in range(count):
        size = net.rng.choice([2, 5, 19])
        sizes = net.rng.choice([1, size, 3], 6, p=[0.45, 0.5, 0.05])
        yield net.feeds(**dict(zip("abcdef", sizes, strict=True)))


@pytest.mark.parametrize("seed", range(20))
def test_the_passes_keep_the_meaning_of_random_graphs(seed):
    net, model = random_net(seed)
    graph = optimise(general_graph(model), resolve_target("cpu"))
    verify_graph(graph)
    assert compare(interpreted(graph), onnxruntime_of(model), random_calls(net, 20))


@pytest.mark.parametrize("seed", range(3))
def test_compiled_random_graphs(seed):
    net, model = random_net(seed)
    assert compare(kernweave.compile(model).run, onnxruntime_of(model), random_calls(net, 30))


@pytest.mark.parametrize("name", ["Add", "constant", "measured", "loop"])
def test_compiled_with_empty_sizes(name):
    net = Net()
    model = net.model(WITH_EMPTY_SIZES[name](net))
    calls = every_call(net, (0, 1, 3, 21))
    assert compare(kernweave.compile(model).run, onnxruntime_of(model), calls)


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu():
    net = Net()
    y = net.Add(net.input("ab"), net.input("cd"))
    model = net.model(net.ReduceSum(net.MatMul(net.Unsqueeze(y, [2]), net.weight(1, 4)), [1]))
    compiled = kernweave.compile(model, target="cuda:sm_80")
    assert compare(compiled.run, onnxruntime_of(model), every_call(net, (1, 3))) == 16


def test_an_error_names_the_node_and_the_sizes():
    net = Net()
    model = kernweave.compile(net.model(net.Add(net.input("n"), net.input("n"))))
    with pytest.raises(SizeError, match=r"Add node 't0'.*cannot broadcast.* = 2 .* = 5 "):
        model(x0=np.zeros(2, "f4"), x1=np.zeros(5, "f4"))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_both_builds_share_their_weights(tmp_path, target):
    """The names give the builds different estimates of the rows, and so different best tiles."""
    net = Net()
    y = net.MatMul(net.input(["batch", 512]), net.weight(512, 384, scale=0.1))
    model = net.model(net.Add(y, net.input(["rows", 384])))
    kernweave.compile(model, target=target).save(path := tmp_path / "m.kw")
    assert path.stat().st_size < 1.5 * 512 * 384 * 4
    assert compare(kernweave.load(path).run, onnxruntime_of(model), [net.feeds(batch=1, rows=7)])


def test_a_borrowed_kernel_reports_a_bad_index():
    net = Net()
    y = net.MatMul(net.Add(net.input(["a", 4]), net.input(["b", 4])), net.weight(4, 4))
    picks = net.Add(net.ArgMax(y, axis=1), net.input([1], "int64"))
    model = net.model(y, net.Gather(net.weight(4), picks))
    compiled, feeds = kernweave.compile(model), net.feeds(a=1, b=5)
    assert compare(compiled.run, onnxruntime_of(model), [feeds | {"x2": np.int64([0])}])
    with pytest.raises(InputError, match=r"Gather node.*index 10\d"):
        compiled.run(feeds | {"x2": np.int64([100])})


def test_a_borrowed_kernel_whose_sizes_have_long_formulas():
    net = Net()
    x = net.CumSum(net.Add(net.input("a"), net.input("b")), np.int64(0))
    for _ in range(12):
        x = net.Slice(net.Concat(x, net.Neg(x), x, axis=0), [1], [40], [0], [2])
    model = net.model(net.CumSum(x, np.int64(0)))
    calls = every_call(net, (1, 2, 9))
    assert compare(kernweave.compile(model).run, onnxruntime_of(model), calls) == 7


def grown_in_a_branch(net, a, b):
    return branch(net, net.Greater(net.ReduceSum(net.Abs(a)), 0.0), *grown_or_not(net, a, b))


def grown_or_not(net, a, b):
    return lambda: [net.Add(a, b)], lambda: [net.Neg(a)]


def grown_in_a_loop(net, a, b):
    return loop(net, net.Size(b), True, [a], lambda turn, going, x: [going, net.Add(x, b)], 1)


def grown_in_a_branch_in_a_loop(net, a, b):
    def body(turn, going, x):
        return [going, branch(net, net.Equal(turn, 0), *grown_or_not(net, x, b))]

    return loop(net, net.Size(b), True, [a], body, 1)


def measured_in_a_branch(net, a, b):
    either = (lambda x=x: [net.Shape(*x())] for x in grown_or_not(net, a, b))
    return net.Expand(a, branch(net, net.Greater(net.ReduceSum(net.Abs(a)), 0.0), *either))


@pytest.mark.parametrize(
    "grow", [grown_in_a_branch, grown_in_a_loop, grown_in_a_branch_in_a_loop, measured_in_a_branch]
)
def test_a_branch_or_loop_of_which_only_the_shape_is_used(grow):
    net = Net()
    model = net.model(net.Shape(grow(net, net.input("a"), net.input("b"))))
    calls = every_call(net, (1, 3, 4))
    assert compare(kernweave.compile(model).run, onnxruntime_of(model), calls) == 7


def test_a_loop_does_not_start_with_a_size_that_is_yet_to_grow():
    """The loop counts down from the sum's length until it meets 2, which from 1 it never would."""
    net = Net()
    length = net.Gather(net.Shape(net.Add(net.input("n"), hits(net, "m"))), 0)

    def body(turn, going, count):
        return [net.Not(net.Equal(less := net.Sub(count, 1), 2)), less]

    last = loop(net, None, True, [length], body, 1, tensor("int64", []))
    assert only(kernweave.compile(net.model(last)).run(net.feeds(n=1, m=5))) == 2


def test_an_index_is_not_refused_for_a_size_that_is_yet_to_grow():
    model, feeds = index_before_broadcast()
    assert compare(kernweave.compile(model).run, onnxruntime_of(model), [feeds])
