"""Checks matmul, convolution, pooling and attention at awkward sizes and every vector width."""

import itertools
import random

import numpy as np
import pytest

import kernweave
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import plan_program
from tests.helpers import layers
from tests.helpers.checks import check_compiled, optimised, products_in
from tests.helpers.nets import Net, graph_of

AWKWARD = [1, 2, 3, 5, 7, 9, 13, 16, 17, 25, 31, 33, 49, 65, 97]


def test_matmul_with_every_size_open(target):
    net = Net()
    y = net.MatMul(net.input(["b", "m", "k"]), net.input(["b", "k", "n"]))
    sizes = [(1, m, k, n) for m, k, n in itertools.product([0, 1, 7], repeat=3)]
    sizes += [(2, m, 5, n) for m in range(1, 14) for n in (3, 16, 17, 49, 65)]
    sizes += [(0, 2, 2, 2), (1, 263, 1031, 131), (3, 5, 2053, 9), (1, 1201, 33, 257)]
    feeds = [net.feeds(**dict(zip("bmkn", size, strict=True))) for size in sizes]
    check_compiled(net.model(y), feeds, target)


@pytest.mark.parametrize(("depth", "columns"), [(0, 5), (5, 0), (3, 1), (67, 97), (1031, 521)])
def test_packed_weights_with_open_rows(depth, columns, width):
    net = Net()
    y = net.Relu(layers.dense(net, net.input(["m", depth]), depth, columns))
    rows = [*range(20), 49, 127, 389]
    check_compiled(net.model(y), [net.feeds(m=m) for m in rows], width)


@pytest.mark.parametrize(
    ("knob", "depth", "columns"), [("dots", 99, 2), ("dots", 9001, 2), ("inline", 19, 71)]
)
def test_the_kinds_of_tile_for_few_columns_and_a_small_depth(knob, depth, columns, width):
    net = Net()
    x = net.input(["m", depth])
    model = net.model(
        net.Relu(layers.dense(net, x, depth, columns)), net.MatMul(x, net.input([depth, columns]))
    )
    steps = plan_program(optimised(model, width), resolve_target(width)).steps
    assert all(step.generated.knobs[knob].value for step in steps)
    check_compiled(model, [net.feeds(m=m) for m in (0, 1, 5, 17, 701)], width)


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint64"])
def test_products_of_wide_numbers_keep_every_bit(dtype, width):
    rng, net = np.random.default_rng(0), Net()

    def numbers(*shape):
        if dtype == "float64":  # The products are denormal, and their sums exact.
            return rng.integers(-99, 99, shape) * 2.0**-530
        return rng.integers(0, np.iinfo(dtype).max, shape, dtype)

    weights, x = numbers(1100, 21), net.input([2, "m", 1100], dtype, name="x")
    model = net.model(net.MatMul(x, weights), net.MatMul(x, net.input([2, 1100, "n"], dtype, "w")))
    assert len(products_in(optimised(model, width))) == 2
    compiled = kernweave.compile(model, threads=2, target=width)
    for m, n in [(1, 1), (13, 37), (150, 9)]:
        feeds = {"x": numbers(2, m, 1100), "w": numbers(2, 1100, n)}
        for found, right in zip(compiled.run(feeds).values(), (weights, feeds["w"]), strict=True):
            np.testing.assert_array_equal(found, feeds["x"] @ right, strict=True)


@pytest.mark.parametrize(("columns", "is_turned"), [(1, False), (1, True), (3, True)])
def test_few_columns_become_few_rows(columns, is_turned):
    net = Net()
    left = net.input([2, 70, "m"] if is_turned else [2, "m", 70])
    left = net.Transpose(left, perm=[0, 2, 1]) if is_turned else left
    model = net.model(net.Relu(net.MatMul(left, net.input([2, 70, columns]))))
    assert [x.shape[-2] for x in products_in(optimised(model))] == [columns]
    check_compiled(model, [net.feeds(m=m) for m in (0, 1, 9, 300)])


def test_a_right_operand_of_float16_is_widened_as_it_is_packed(width):
    net = Net()
    model = net.model(net.MatMul(net.input(["m", 300], "float16"), net.input([300, 77], "float16")))
    assert [x.inputs[1].op for x in products_in(optimised(model, width))] == ["input"]
    check_compiled(model, [net.feeds(m=m) for m in (1, 50, 200)], width)


def test_a_small_depth_with_open_rows_and_columns(width):
    net = Net()
    model = net.model(net.Relu(net.MatMul(net.input([2, "m", 5]), net.input([2, 5, "n"]))))
    sizes = [(5, 1), (7, 16), (13, 27), (200, 333), (6, 0)]
    check_compiled(model, [net.feeds(m=m, n=n) for m, n in sizes], width)


def test_a_right_operand_that_lies_transposed(width):
    net = Net()
    keys = net.Transpose(net.input([2, "n", "k"]), perm=[0, 2, 1])
    model = net.model(net.MatMul(net.input([2, "m", "k"]), keys))
    sizes = [(1, 1, 16), (1, 70, 64), (5, 33, 37), (9, 3, 5), (300, 130, 1100)]
    check_compiled(model, [net.feeds(m=m, n=n, k=k) for m, n, k in sizes], width)


def test_fixed_sizes_of_zero():
    net = Net()
    outputs = [
        net.MatMul(net.input(a), net.input(b))
        for a, b in [([0, 3], [3, 2]), ([0, 2, 3], [0, 3, 2]), ([2, 0], [0, 3])]
    ]
    image = net.input([0, 16, 4, "w"])
    outputs += [layers.conv(net, image, 16, 16), net.MaxPool(image, kernel_shape=[2, 2])]
    for queries, keys in [(0, 3), (3, 0)]:
        q, k = net.input([2, queries, 4]), net.input([2, keys, 4])
        outputs.append(net.MatMul(net.Softmax(layers.scores(net, q, k, rank=3)), k))
    check_compiled(net.model(*outputs), net.feeds(w=5))


@pytest.mark.parametrize("number", range(4))
def test_random_matmuls_of_fixed_size(number, target):
    rng, net = random.Random(f"{number}{target}"), Net()
    m, k, n = rng.choices([*AWKWARD, 257, 521, 1100], k=3)
    batches = rng.choice([([], []), ([3], []), ([2], [2]), ([2, 1], [3]), ([], [2])])
    operands = []
    for batch, sizes, constant in zip(batches, ([m, k], [k, n]), (0.15, 0.6), strict=True):
        turned, rank = rng.random() < 0.4, len(batch) + 2
        shape = batch + (sizes[::-1] if turned else sizes)
        x = net.weight(*shape) if rng.random() < constant else net.input(shape)
        operands.append(
            net.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2]) if turned else x
        )
    y = net.Add(net.MatMul(*operands), net.input(rng.choice([[n], [m, 1], [m, n]])))
    outputs = rng.choice([[y], [net.Transpose(y)], [y, net.Softplus(y)], [net.Flatten(y)]])
    check_compiled(net.model(*outputs), net.feeds(), target)


def random_window(rng, net, channels, open_sizes):
    """An input, a window's attributes, and the sizes to run at."""
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel = rng.choices([1, 2, 3, 3, 5] + [13] * (rank == 1), k=rank)
    dilations = rng.choices([1, 1, 2], k=rank)
    pads = [rng.randrange(size) for size in kernel * 2] if rng.random() < 0.7 else [0] * 2 * rank
    strides = rng.choices([1, 1, 2, 3], k=rank)
    least = [
        max((k - 1) * d + 1 - pads[a] - pads[rank + a], 1)
        for a, (k, d) in enumerate(zip(kernel, dilations, strict=True))
    ]
    names = "nhwd"[: rank + 1]
    sizes = [[0, *least], [1, *least]]
    sizes += [[b, *(n + rng.choice(AWKWARD[: 12 // rank + 2]) for n in least)] for b in (1, 3, 2)]
    sizes = [dict(zip(names, size, strict=True)) for size in sizes]
    shape = list(names) if open_sizes else list(sizes[-1].values())
    x = net.input([shape[0], channels, *shape[1:]])
    attributes = {"pads": pads, "strides": strides, "dilations": dilations}
    return x, kernel, attributes, sizes if open_sizes else [{}]


@pytest.mark.parametrize("open_sizes", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("kind", ["dense", "few channels", "grouped", "depthwise"])
def test_random_convolutions(kind, open_sizes, width):
    check_convolution(random.Random(f"{kind}{open_sizes}{width}"), kind, open_sizes, width)


def check_convolution(rng, kind, open_sizes, target):
    net, (per_group, filters) = Net(), rng.choices(AWKWARD, k=2)
    group, per_group, filters = {
        "dense": (1, per_group + 15, filters),
        "few channels": (1, rng.randint(1, 4), filters),
        "grouped": (rng.choice([2, 3]), rng.choice([1, 4, 17]), filters),
        "depthwise": (filters, 1, 1),
    }[kind]
    x, kernel, attributes, sizes = random_window(rng, net, group * per_group, open_sizes)
    y = layers.conv(net, x, group * per_group, group * filters, kernel, group, **attributes)
    check_compiled(net.model(net.LeakyRelu(y)), [net.feeds(**size) for size in sizes], target)


@pytest.mark.parametrize("open_sizes", [False, True], ids=["fixed", "open"])
def test_three_by_three_convolutions(open_sizes, width):
    """These convolutions may take Winograd's method, which needs fewer multiplications."""
    check_three_by_three(random.Random(f"{open_sizes}{width}"), open_sizes, width)


def check_three_by_three(rng, open_sizes, target):
    net, widths = Net(), [16, 17, 32, 48, 64, 67, 128]
    channels, middle = rng.choices(widths, k=2)
    sizes = [(0, 3, 3), (1, 3, 3), (2, 4, 7), (1, 9, 6), (3, 14, 14), (1, 29, 31)]
    shape = "nhw" if open_sizes else rng.choice(sizes[3:])
    x = net.input([shape[0], channels, *shape[1:]])
    y = net.Relu(layers.conv(net, x, channels, middle))
    y = net.Relu(net.Add(layers.conv(net, y, middle, channels), x))
    if not open_sizes:
        y = layers.conv(net, y, channels, 64, pads=rng.choice([[0, 0, 0, 0], [2, 0, 1, 1]]))
    feeds = [net.feeds(**dict(zip("nhw", size, strict=True))) for size in sizes]
    check_compiled(net.model(y), feeds if open_sizes else feeds[0], target, tolerance=5e-5)


@pytest.mark.parametrize(("image", "points"), [((7, 9), 16), ((29, 26), 36)])
def test_both_winograd_tiles_at_ragged_edges(image, points, width):
    net = Net()
    model = net.model(layers.conv(net, net.input([1, 131, *image]), 131, 127))
    products = [
        x
        for x in optimise(graph_of(model), resolve_target("cpu")).nodes
        if x.op == "matmul" and not x.static
    ]
    assert [x.shape[0] for x in products] == [points]
    check_compiled(model, net.feeds(), width, tolerance=5e-5)


def test_winograd_keeps_infinity_and_nan_to_the_outputs_that_see_them(width):
    net = Net()
    model = net.model(layers.conv(net, net.input([1, 65, 27, 29]), 65, 67))
    assert "from_tiles" in [
        node.op for node in optimise(graph_of(model), resolve_target("cpu")).nodes
    ]
    feeds = net.feeds()
    feeds["x0"][0, 0, 9, 9], feeds["x0"][0, 64, 26, 28] = np.inf, np.nan
    check_compiled(model, feeds, width, tolerance=5e-5)


@pytest.mark.parametrize("group", [1, 2, 18])
def test_convolution_weights_that_are_inputs(group):
    net = Net()
    x, w = net.input([2, 18, "h", 7]), net.input([18, 18 // group, 3, 3])
    check_compiled(net.model(net.Conv(x, w, group=group, pads=[1] * 4)), net.feeds(h=5))


@pytest.mark.parametrize("open_sizes", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_random_pools(op, open_sizes, width):
    check_pool(random.Random(f"{op}{open_sizes}{width}"), op, open_sizes, width)


def check_pool(rng, op, open_sizes, target):
    net = Net()
    x, kernel, attributes, sizes = random_window(rng, net, rng.choice(AWKWARD), open_sizes)
    if op == "AveragePool":
        attributes["count_include_pad"] = rng.randint(0, 1)
    y = net.node(op, x, kernel_shape=kernel, ceil_mode=rng.randint(0, 1), **attributes)
    feeds = [net.feeds(**size) for size in sizes]
    feeds[-1][x].flat[::53] = np.nan
    check_compiled(net.model(y), feeds, target)


MASKS = {
    "none": lambda net, s, q, k: s,
    "padding": lambda net, s, q, k: net.Add(s, net.Mul(net.input([2, 1, 1, k]), 30.0)),
    "full": lambda net, s, q, k: net.Add(s, net.input([3, q, k])),
    "boolean": lambda net, s, q, k: net.Where(net.input([q, k], "bool"), s, -np.inf),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask, width):
    check_attention(random.Random(f"{mask}{width}"), mask, width)


def check_attention(rng, mask, target):
    net, (depth, features) = Net(), rng.choices([1, 3, 8, 17, 32, 64, 72], k=2)
    sizes = [(0, 3), (3, 0), (1, 1), (1, 67), (17, 5), (16, 133), (65, 66), (131, 269)]
    fixed = rng.random() < 0.4
    queries, keys = rng.choice(sizes[3:]) if fixed else "qk"
    q, k, v = (net.input([2, 3, *s]) for s in [(queries, depth), (keys, depth), (keys, features)])
    scores = MASKS[mask](net, net.Div(layers.scores(net, q, k), depth**0.5), queries, keys)
    y = net.Transpose(net.MatMul(net.Softmax(scores), v), perm=[0, 2, 1, 3])
    feeds = [net.feeds(q=a, k=b) for a, b in sizes[: 1 if fixed else None]]
    check_compiled(net.model(y), feeds, target, tolerance=2e-5)


def test_causal_attention_with_a_past_and_shared_heads(width):
    net = Net(23)
    q, k, v = (net.input(["b", "s", heads * 12]) for heads in (4, 2, 2))
    past = [net.input(["b", 2, "p", 12]) for _ in "kv"]
    y = net.Attention(q, k, v, None, *past, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3)
    feeds = [net.feeds(b=2, s=s, p=p) for s, p in [(1, 0), (1, 140), (19, 0), (150, 3)]]
    check_compiled(net.model(*y), feeds, width)
