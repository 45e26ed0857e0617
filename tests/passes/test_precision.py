"""`precision=` narrows a float model's layers, with no more error than each format implies."""

import numpy as np
import pytest

import kernweave
from kernweave.fusion.fuser import fuse
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError, UnsupportedError
from tests.helpers import layers
from tests.helpers.checks import (
    THREAD_COUNTS,
    assert_close,
    assert_identical,
    compile_afresh,
    only,
    optimised,
    products_in,
    stored_bytes,
)
from tests.helpers.narrow_cases import Cases, convolved, forms, wide
from tests.helpers.nets import Net, graph_of

FLOAT_FORMATS = ["f16", "bf16", "fp8", "bfp16"]
INTEGER_FORMATS = ["int8", "int4"]
FORMATS = [*FLOAT_FORMATS, *INTEGER_FORMATS, "int16"]
BITS = {"f16": 16, "bf16": 16, "int16": 16, "fp8": 8, "bfp16": 9, "int8": 8, "int4": 4.75}
# A whole network's relative error: a few times that of one rounded weight.
ERRORS = {"f16": 1e-3, "bf16": 1e-2, "fp8": 0.1, "bfp16": 0.03, "int8": 0.04, "int4": 0.3}
ERRORS["int16"] = 1e-3


def block_peaks(w, size):
    """The greatest magnitude in each element's block of rows."""
    return np.maximum.reduceat(np.abs(w), range(0, len(w), size)).repeat(size, 0)[: len(w)]


def stored(w, precision):
    """What the weights [depth, columns] become, and how far each may be from that."""
    peak = np.maximum(np.abs(w).max(0), np.float32(1e-30))
    if precision in ("f16", "bf16"):
        return wide(w.astype({"f16": "float16", "bf16": "bfloat16"}[precision])), 0 * w
    if precision == "fp8":
        scale = peak / np.float32(448)
        return wide((w / scale).astype("float8_e4m3fn")) * scale, 0 * w
    if precision == "bfp16":
        step = np.ldexp(1.0, np.frexp(block_peaks(w, 8))[1] - 7)
        return np.clip(np.rint(w / step), -127, 127) * step, 0 * w
    if precision in ("int8", "int16"):
        return wide(w), np.broadcast_to(peak / np.iinfo(precision).max / 2, w.shape)
    # A group's step is an eighth of its peak, to within a 64th of its column's. The far end of
    # the range has no code, so that a weight there is a whole step off.
    return wide(w), block_peaks(w, 32) / 8 + peak / 16


def uneven(c, *shape):
    """Columns of very different sizes, which one scale could not serve, and one of zeros."""
    w = c.normal(*shape) * np.exp2(c.rng.integers(-8, 8, shape[-1])).astype(np.float32)
    w[..., -1] = 0
    return w


def single_layers():
    """Each is its output, `apply(x, w)`, those operands, and the axes of `x` that are summed."""
    c, found = Cases(), []
    for rows, depth, columns in [((1,), 301, 70), ((2, 19), 1100, 37), ((5,), 11, 801)]:
        x, w = c.normal(*rows, depth), uneven(c, depth, columns)
        x *= np.exp2(c.rng.integers(-9, 9, (*rows, 1))).astype(np.float32)
        found.append((c.MatMul(c.fed(x), w), np.matmul, x, w, -1))
    for depth, size, attributes in [
        (80, 3, {"pads": [1, 1, 1, 1]}),
        (64, 2, {"pads": [1, 0, 0, 1], "strides": [2, 1], "group": 2}),
    ]:

        def filters(w, size=size):
            return w.reshape(size, size, -1, 38).transpose(3, 2, 0, 1)

        def apply(x, w, filters=filters, attributes=attributes):
            return convolved(x, filters(w), **attributes)

        x, w = c.normal(2, depth * attributes.get("group", 1), 7, 6), uneven(c, size**2 * depth, 38)
        x[1] *= 100
        found.append((c.Conv(c.fed(x), filters(w), **attributes), apply, x, w, (1, 2, 3)))
    return c, found


@pytest.mark.parametrize("precision", FLOAT_FORMATS)
def test_float_formats_multiply_by_the_rounded_weights(precision, width):
    c, found = single_layers()
    for y, apply, x, w, _ in found:
        c.expect(y, apply(x, stored(w, precision)[0]), within=2e-6 * apply(abs(x), abs(w)))
    c.check(width, precision)


def check_integer_layers(precision, target):
    """Rounding to a step adds noise of variance step**2 / 12 to each number in a sum."""
    c, found = single_layers()
    model = c.model(*(y for y, *_ in found))
    outputs = compile_afresh(model, target, precision).run(c.given)
    # Sums without VNNI need weights to give up as much as two bits.
    levels = {"int8": 32, "int4": 7}[precision]
    for y, apply, x, w, axes in found:
        x, w = wide(x), wide(w)
        x_step = np.broadcast_to(np.abs(x).max(axes, keepdims=True) / 100, x.shape)
        w_step = np.broadcast_to(np.abs(w).max(0) / levels, w.shape)
        noise = np.sqrt((apply(x_step**2, w**2) + apply(x**2, w_step**2)) / 12)
        errors = (outputs[y] - apply(x, w)) / np.maximum(noise, 1e-30)
        assert errors.std() < 1.1 and np.abs(errors).max() < 7, y
    graph = optimised(model, target, precision)
    assert {node.dtype.name for node in products_in(graph)} == {"int32"}
    assert sum(x.op == "block_product" for x in graph.nodes) == 2 * (precision == "int4")
    assert_close(outputs, interpret(graph, c.given), 1e-6)


@pytest.mark.parametrize("precision", INTEGER_FORMATS)
def test_integer_formats_add_only_rounding_noise(precision, target):
    check_integer_layers(precision, target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "integer_form"), [("int8", "uint8"), ("int4", "int8")], indirect=["integer_form"]
)
def test_integer_formats_with_quads(precision, integer_form):
    check_integer_layers(precision, "cpu")


@pytest.mark.parametrize("precision", FORMATS)
def test_tables_are_rounded_row_by_row(precision):
    c = Cases()
    for length, rows in [(45, [[0, -1, 7], [299, -300, 150]]), (128, 5)]:
        w, rows = uneven(c, length, 300), np.array(rows)
        rounded, slack = stored(w, precision)
        slack = slack + 2e-6 * np.abs(w)
        c.expect(c.Gather(w.T, c.fed(rows)), rounded.T[rows], within=slack.T[rows])
    c.check("cpu", precision)


@forms(None, "uint8")
@pytest.mark.parametrize("precision", INTEGER_FORMATS)
def test_the_largest_sums_do_not_overflow(precision, integer_form):
    c = Cases()
    for depth in (33008, 140000):
        # One of the two kinds of row stays at its peak throughout, whether or not it is rotated.
        kinds = np.stack([np.ones(depth), np.arange(depth) % 16 == 0]).astype(np.float32)
        x = np.vstack([kinds, -kinds])
        c.expect(c.MatMul(c.fed(x), x.T), x @ x.T, within=0.02 * np.abs(x @ x.T))
    c.check("cpu", precision)


def test_int16_adds_only_the_noise_of_its_steps(width):
    """A step is what brings a row's or a column's L2 norm to 46,000, or its peak to 32,767."""
    c, found = single_layers()
    outputs = compile_afresh(c.model(*(y for y, *_ in found)), width, "int16").run(c.given)
    for y, apply, x, w, axes in found:
        x, w = wide(x), wide(w)
        taps = len(w) // x.shape[1] if x.ndim == 4 else 1  # Groups only loosen the bound.
        norms = np.sqrt(max(taps, 4 * (x.ndim == 4)) * (x**2).sum(np.min(axes), keepdims=True))
        x_step = np.maximum(norms / 46000, np.abs(x) / 32767).max(axes, keepdims=True) + 0 * x
        w_step = np.maximum(np.linalg.norm(w, axis=0) / 46000, np.abs(w).max(0) / 32767) + 0 * w
        noise = np.sqrt((apply(x_step**2, w**2) + apply(x**2, w_step**2)) / 12)
        errors = (outputs[y] - apply(x, w)) / np.maximum(noise, 1e-30)
        assert 0.1 < errors.std() < 1.1 and np.abs(errors).max() < 7, y


def test_int16_sums_cannot_overflow_at_any_scale():
    """A row that equals a column gives the largest sum that their norms allow."""
    c = Cases()
    for depth, columns in [(2, 2048), (301, 40), (65536, 32)]:
        w = np.hstack([np.ones((depth, 1), "f4"), c.normal(depth, columns - 1)])
        scales = np.float32([1, -1, 1e-25, 1e-16, 1e-14, 1e19, 1e30])
        x = (scales[:, None, None] * w.T[:2]).reshape(-1, depth)
        bound = np.outer(np.linalg.norm(wide(x), axis=1), np.linalg.norm(w, axis=0))
        c.expect(c.MatMul(c.fed(x), w), wide(x) @ w, within=5e-3 * bound)
    x, w = np.ones((1, 8, 6, 6), "f4"), np.ones((32, 8, 4, 4), "f4")
    c.expect(c.Conv(c.fed(x), w), convolved(x, w), within=0.1)
    assert {x.dtype.name for x in products_in(optimised(c.whole, "cpu", "int16"))} == {"int32"}
    c.check("cpu", "int16")


def test_int16_stores_nothing_to_find_its_scales_and_keeps_winograd():
    groups = fuse(optimised(two_layers()[1], "x86-64-v3", "int16"))
    assert [len(group.stored) for group in groups if group.anchor] == [1, 1]
    net = Net()
    x = net.Conv(net.input([1, 64, 28, 28]), net.weight(64, 64, 3, 3), pads=[1] * 4)
    graph = optimised(net.model(net.Conv(x, net.weight(64, 64, 1, 1))), "x86-64-v3", "int16")
    assert [x.dtype.name for x in products_in(graph) if x.inputs[1].rank == 2] == ["int32"]
    assert any(x.op == "from_tiles" for x in graph.nodes)


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def transformer():
    net = Net()
    x = net.Gather(net.weight(200, 60), net.input(["b", "s"], "int64"))
    return net, net.model(layers.encoder_layer(net, x, net.input(["b", 1, 1, "s"]), 3, 20))


def residual():
    net = Net()
    return net, net.model(layers.residual_network(net, 80))


@pytest.mark.slow
@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("build", [transformer, residual])
def test_whole_networks(build, precision, tmp_path):
    net, model = build()
    compiled = kernweave.compile(model, precision=precision)
    graph, narrowed = graph_of(model), optimised(model, precision=precision)
    for batch, size in [(1, 1), (1, 2), (1, 7), (2, 13), (3, 34)]:
        feeds = net.feeds(b=batch, s=size, h=size, w=size + 3)
        got = only(compiled.run(feeds))
        assert 1e-5 < relative_error(got, only(interpret(graph, feeds))) < ERRORS[precision]
        # An activation near a tie may round either way.
        allowed = {"int8": 0.01, "int4": 0.01, "int16": 2e-4}.get(precision, 1e-5)
        if precision == "bf16" and compiled.target.endswith("+bf16"):
            allowed = ERRORS["bf16"] / 3
        assert relative_error(got, only(interpret(narrowed, feeds))) < allowed
    compiled.save(tmp_path / "model.kw")
    for threads in THREAD_COUNTS:
        again = kernweave.load(tmp_path / "model.kw", threads).run(feeds)
        np.testing.assert_array_equal(only(again), got)
    assert only(compiled.run(net.feeds(b=0, s=4, h=4, w=4))).shape[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfp16", "int16", "int8", "int4"])
def test_odd_layers_agree_with_float32(precision):
    net = Net()
    x, image, line = net.input([3, "n", 50]), net.input([1, 70, 6, 5]), net.input([2, 80, "n"])
    outputs = [
        net.MatMul(x, net.weight(3, 50, 61)),
        net.MatMul(x, net.weight(50, 7)),
        net.Conv(image, net.weight(14, 70, 3, 3), pads=[1, 1, 1, 1]),
        net.Conv(image, net.weight(140, 1, 3, 3), group=70),
        net.Conv(line, net.weight(40, 80, 3), pads=[2, 0]),
    ]
    model, feeds = net.model(*outputs), net.feeds(n=9)
    want = interpret(graph_of(model), feeds)
    for name, got in compile_afresh(model, "cpu", precision).run(feeds).items():
        assert relative_error(got, want[name]) < ERRORS[precision] / 2, name


@pytest.mark.parametrize("precision", FORMATS)
def test_rows_are_independent(precision):
    net = Net()
    model = net.model(net.MatMul(net.input(["n", 150]), net.weight(150, 70)))
    compiled, x = compile_afresh(model, "cpu", precision), net.feeds(n=100)["x0"]
    tiny = 2.0**-40 if precision == "int16" else 2.0**-60  # Below that it bounds norms by peaks.
    x[2], x[3], x[4], x[5] = 0, x[0] * 2.0**60, x[0] * tiny, -np.abs(x[5])
    x[6, 149], x[7, 0], x[8, 70] = np.nan, np.inf, -np.inf
    y = only(compiled(x0=x))
    for rows in (1, 2, 7, 13):
        np.testing.assert_array_equal(only(compiled(x0=x[:rows])), y[:rows])
    np.testing.assert_array_equal(y[2:5], [y[0] * 0, y[0] * 2.0**60, y[0] * tiny])
    assert np.isnan(y[6]).all() and not np.isfinite(y[7:9]).any()
    assert np.isfinite(np.delete(y, [6, 7, 8], 0)).all()


@pytest.mark.parametrize("precision", FORMATS)
def test_weights_that_a_format_cannot_hold_stay_float(precision):
    c = Cases()
    for bad in [np.nan, -np.inf, 3.4e38, *[7e4] * (precision == "f16")]:
        x, w = c.normal(3, 40) / 10, c.normal(40, 300)
        w[17, 3] = bad
        want = wide(x) @ w
        c.expect(
            c.MatMul(c.fed(x), w), want, within=np.nan_to_num(1e-5 * (1 + abs(want)), posinf=0)
        )
        c.expect(c.Gather(w, c.fed(np.array([17, 0]))), w[[17, 0]])
    c.check("cpu", precision)


def two_layers():
    net = Net()
    x = net.MatMul(net.input(["n", 256]), net.weight(256, 512), name="/block.0/up[1]")
    return net, net.model(net.MatMul(net.Relu(x), net.weight(512, 256), name="/block.0/down"))


@pytest.mark.parametrize("precision", FORMATS)
def test_weights_take_their_format_s_size(precision):
    net = Net()
    x = net.Gather(net.weight(1000, 256), net.input([1, 4, 4], "int64"))
    x = net.Transpose(net.MatMul(x, net.weight(256, 192)), perm=[0, 3, 1, 2])
    model = net.model(net.Conv(x, net.weight(192, 192, 3, 3), pads=[1, 1, 1, 1]))
    count = 1000 * 256 + 256 * 192 + 192 * 192 * 9
    assert 1 <= stored_bytes(model, precision) / (count * BITS[precision] / 8) < 1.1


@pytest.mark.slow
def test_named_layers_are_kept_in_float(cache_dir, tmp_path):
    net, model = two_layers()
    feeds, sizes, weights = net.feeds(n=3), [], []
    for kept in ([], ["/block.0/up[1]"], "*down", ["/block.0/*"]):
        compiled = kernweave.compile(model, precision="int8", keep_float=kept)
        compiled.save(tmp_path / "model.kw")
        sizes.append((tmp_path / "model.kw").stat().st_size / (256 * 512))
        weights.append(stored_bytes(model, "int8", kept) / (256 * 512))
    assert weights == pytest.approx([2.25, 5.25, 5.25, 8.25], abs=0.25)  # panels are padded
    # A file also holds code, whose size depends on the target.
    assert [size - sizes[0] for size in sizes] == pytest.approx([0, 3, 3, 6], abs=0.5)
    assert_identical(compiled.run(feeds), kernweave.compile(model).run(feeds))
    graph = optimised(model, precision="int8", keep_float=["*down"])
    assert [node.dtype.name for node in products_in(graph)] == ["int32", "float32"]


def test_an_index_out_of_range_is_still_an_error():
    net = Net()
    y = net.Gather(net.weight(300, 64), net.input([2], "int64"), name="words")
    with pytest.raises(InputError, match=r"words.*300"):
        kernweave.compile(net.model(y), precision="int4")(x0=np.array([0, 300]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int3"}, UnsupportedError, "'int3' is not one of"),
        ({"precision": ["int8"]}, UnsupportedError, "is not one of"),
        ({"keep_float": ["*"]}, UnsupportedError, "only with a narrower"),
        ({"precision": "int8", "keep_float": [3]}, UnsupportedError, "list of node names"),
        ({"precision": "int8", "keep_float": 3}, UnsupportedError, "list of node names"),
        ({"precision": "int8", "keep_float": ["*down", "side"]}, ModelError, "named 'side'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        kernweave.compile(two_layers()[1], **options)


def test_an_artifact_cannot_be_narrowed(tmp_path):
    kernweave.compile(two_layers()[1]).save(tmp_path / "model.kw")
    with pytest.raises(UnsupportedError, match="already compiled"):
        kernweave.compile(tmp_path / "model.kw", precision="f16")


@pytest.mark.parametrize("name", ["it's", 'say "it\'s"', "back\\slash"])
def test_a_layer_is_kept_by_its_name_whatever_characters_that_holds(name):
    net = Net()
    y = net.MatMul(net.input([2, 64]), net.weight(64, 64), name=name)
    graph = optimised(net.model(y), precision="int8", keep_float=[name])
    assert [node.dtype.name for node in products_in(graph)] == ["float32"]
