"""A quantised graph keeps its tensors as codes, and rounds them as its file says."""

import numpy as np
import pytest

from kernweave.backend.codegen import Modules
from kernweave.fusion.fuser import fuse
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.plan.program import plan_program
from tests.helpers.checks import compile_afresh, optimised, stored_bytes
from tests.helpers.narrow_cases import Cases, clipped, convolved, forms, wide


class Quantised(Cases):
    """Builds a QDQ graph. A tensor is its name with its value in float64."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = np.dtype(dtype)

    def image(self, *shape):
        x = self.normal(*shape)
        return self.coded(self.fed(x), wide(x))

    def coded(self, name, value, coding=None):
        low, high = min(value.min(), 0), max(value.max(), 0)
        scale = np.float32((high - low) / 240)
        zero = self.dtype.type(np.iinfo(self.dtype).min - round(low / scale))
        scale, zero = self.coding = coding or (scale, zero)
        codes = self.QuantizeLinear(name, scale, zero)
        steps = clipped(np.rint(value / scale) + zero, self.dtype) - zero
        return self.DequantizeLinear(codes, scale, zero), steps * scale

    def conv(self, x, filters, size, relu=True, **window):
        shape = (filters, x[1].shape[1] // window.get("group", 1), size, size)
        w = np.clip(self.normal(*shape) * 35, -127, 127).astype(np.int8)
        scales, bias, window["pads"] = self.scales(filters), self.normal(filters), [size // 2] * 4
        y = self.Conv(x[0], self.DequantizeLinear(w, scales, axis=0), bias, **window)
        value = convolved(x[1], wide(w) * scales[:, None, None, None], **window)
        value += bias[:, None, None]
        return self.coded(self.Relu(y), np.maximum(value, 0)) if relu else self.coded(y, value)

    def block(self, x):
        channels = x[1].shape[1]
        y = self.conv(self.conv(self.conv(x, 32, 1), 32, 3, group=32), channels, 1, relu=False)
        return self.coded(self.Add(x[0], y[0]), x[1] + y[1])

    def max_pool(self, x):
        batch, channels, height, width = x[1].shape
        value = x[1].reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))
        return self.coded(
            self.MaxPool(x[0], kernel_shape=[2, 2], strides=[2, 2]), value, self.coding
        )

    def assert_rounds_like_the_file(self, name, value):
        """A tie may go either way, and later layers spread that step a little."""
        steps = np.abs(compile_afresh(self.model(name)).run(self.given)[name] - value)
        steps /= self.coding[0]
        assert len(np.unique(value)) > 50 and steps.max() < 2.5 and (steps > 0.01).mean() < 0.02


def stored_types(model, target="cpu"):
    return [x.dtype.name for group in fuse(optimised(model, target)) for x in group.stored]


@pytest.mark.parametrize(
    ("dtype", "integer_form"),
    [("uint8", None), ("int8", "uint8"), ("uint8", "int8")],
    indirect=["integer_form"],
)
def test_residuals_pools_and_depthwise_layers_pass_codes(dtype, integer_form):
    c = Quantised(dtype)
    y = c.block(c.max_pool(c.block(c.conv(c.image(2, 5, 10, 12), 24, 3, strides=[1, 1]))))
    c.assert_rounds_like_the_file(*y)
    *inner, output = stored_types(c.model(y[0]))
    assert output == "float32" and set(inner) <= {integer_form or "int16", dtype}


@forms(None, "uint8")
def test_products_of_two_activations_are_integer_products_without_copies(integer_form):
    c = Quantised("uint8")
    left, right = c.image(3, 9, 37), c.image(3, 37, 21)
    y = c.coded(c.MatMul(left[0], right[0]), left[1] @ right[1])
    c.assert_rounds_like_the_file(*y)
    graph = optimised(c.model(y[0]))
    assert {x.dtype.name for x in graph.nodes if x.op == "matmul"} == {"int32"}
    assert "pad" not in {x.op for x in graph.nodes}


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4+vnni"])
def test_layers_that_differ_only_in_their_scales_share_kernels(target):
    c = Quantised("uint8")
    x = c.image(1, 24, 6, 6)
    for _ in range(10):
        x = c.block(x)
    program = plan_program(optimised(c.model(x[0]), target), resolve_target(target))
    modules = Modules(program.target)
    symbols = {modules.add(step.kernel.function) for step in program.steps}
    assert len(program.steps) > 30 and len(symbols) < 15


def test_the_caller_s_numbers_are_divided_as_the_standard_says():
    c, scale = Cases(), np.float32(0.3)
    x = (np.arange(-120, 120, dtype=np.float32) + 0.5) * scale
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    c.expect(c.QuantizeLinear(c.fed(x), scale, np.int8(3)), np.rint(x / scale) + 3, "int8")
    c.check()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_exact_ties_go_to_even_before_the_zero_point_is_added(dtype):
    c, codes, zero = Cases(), np.arange(256).astype(dtype), np.array(7, dtype)
    x = c.DequantizeLinear(c.fed(codes), np.float32(0.25), zero)
    for scale in np.float32([0.5, 0.25, 0.125, -0.5, 1e-38, 3e38]):
        want = clipped(np.rint((wide(codes) - 7) / 4 / scale) + 7, dtype)
        c.expect(c.QuantizeLinear(x, scale, zero), want, dtype)
    c.check()


def test_large_parts_that_cancel_are_not_multiplied_out():
    c, steps, zero = Cases(), np.arange(70), np.uint8(9)
    for start in (15_000_001, 16_000_003):
        x, y = (c.Cast(c.fed(np.int32(start + n * steps)), to=1) for n in (1, 0))
        for gap in (c.Sub(x, np.float32(start)), c.Sub(x, y)):
            code = c.QuantizeLinear(gap, np.float32(0.3), zero)
            c.expect(code, np.rint(steps / 0.3) + 9, "uint8")
    codes = c.codes("uint8", 70)
    x, y = (c.DequantizeLinear(c.fed(codes), np.float32(0.25), zero) for _ in range(2))
    c.expect(c.QuantizeLinear(c.Sub(x, y), np.float32(1.1e-7), zero), np.full(70, 9), "uint8")
    c.check()


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(-128)])
def test_a_code_never_stands_for_a_negative_zero(zero):
    c, scale = Cases(), np.float32(0.5)
    codes = c.QuantizeLinear(c.fed(np.float32([-0.1, -0.0, 0.1, 1])), scale, zero)
    c.expect(c.Reciprocal(c.DequantizeLinear(codes, scale, zero)), [np.inf] * 3 + [1])
    c.check()


def test_no_kernel_is_left_where_all_readers_dequantise_for_themselves():
    c = Cases()
    codes = c.codes("uint8", 4, 8)
    x, value = c.DequantizeLinear(c.fed(codes), np.float32(0.5), np.uint8(3)), (wide(codes) - 3) / 2
    c.expect(c.Concat(x, x, axis=1), np.hstack([value, value]))
    assert len(fuse(optimised(c.whole))) == 1
    c.check()


def test_an_empty_constant_can_be_folded_before_a_rounding():
    c, scale, zero = Cases(), np.float32(0.5), np.uint8(3)
    x = c.DequantizeLinear(c.fed(c.codes("uint8", 2, 0, 3), ("n", 0, 3)), scale, zero)
    y = c.QuantizeLinear(c.Mul(x, np.zeros((1, 0, 1), "f4")), scale, zero + 1)
    c.expect(y, np.zeros((2, 0, 3)), "uint8")
    c.check()


def test_constants_along_different_axes_stay_small():
    c, scale, zero = Cases(), np.float32(0.5), np.uint8(3)
    x = c.DequantizeLinear(c.input([300, 400], "uint8"), scale, zero)
    y = c.QuantizeLinear(c.Add(c.Mul(x, c.normal(300, 1)), c.normal(400)), scale, zero)
    assert stored_bytes(c.model(y)) < 4000


def test_a_rounding_that_changes_no_code_is_dropped():
    c, scale, zero = Cases(), np.float32(0.1), np.uint8(9)
    codes = c.codes("uint8", 6, 8)
    x = c.Transpose(c.DequantizeLinear(c.fed(codes), scale, zero))
    c.expect(c.QuantizeLinear(x, scale, zero), codes.T, "uint8")
    assert "round" not in {x.op for x in optimised(c.whole).nodes}
    c.expect(c.QuantizeLinear(x, scale, zero + 1), np.minimum(wide(codes.T) + 1, 255), "uint8")
    c.check()


@forms("uint8")
def test_each_image_is_padded_with_its_own_zero_point(integer_form):
    c = Cases()
    x, w, zeros = c.codes("uint8", 3, 8, 5, 5), c.codes("int8", 4, 8, 3, 3), c.codes("uint8", 3)
    left = c.DequantizeLinear(c.fed(x), np.ones(3, "f4"), zeros, axis=0)
    y = c.Conv(left, c.DequantizeLinear(w, np.float32(1)), pads=[1] * 4)
    c.expect(y, convolved(wide(x) - zeros[:, None, None, None], w, [1] * 4))
    c.check()


def with_ballast(c):
    """Adds weights, so that the model is large enough to afford transformed filters."""
    ballast = c.MatMulInteger(c.fed(c.codes("uint8", 1, 2048)), c.codes("int8", 2048, 2048))
    return c.model(*c.wanted, ballast)


def tile_sides(graph):
    return [len(x.attrs["matrix"]) for x in graph.nodes if x.op == "from_tiles"]


def test_winograd_s_integer_sums_are_exact(width):
    c = Cases()
    for shape, zero, deviation in [
        ((1, 48, 17, 19), 0, 9),
        ((2, 64, 6, 6), 200, 90),
        ((1, 80, 90), 3, 90),
    ]:
        x, rank = c.rng.choice(np.uint8([0, 1, 254, 255]), shape), len(shape) - 2
        w = np.clip(c.normal(112, shape[1], *[3] * rank) * deviation, -128, 127).astype(np.int8)
        w[0], w[1] = w.max(), w.min()
        y = c.ConvInteger(c.fed(x), w, np.uint8(zero), pads=[1] * 2 * rank)
        c.expect(y, convolved(wide(x) - zero, w, [1] * 2 * rank), "int32")
    model = with_ballast(c)
    graph = optimised(model, width)
    assert len(tile_sides(graph)) >= 2 and 4 in tile_sides(graph)
    c.compare(interpret(graph, c.given), "interpreted")
    c.compare(compile_afresh(model, width).run(c.given), "compiled")


def test_winograd_takes_small_tiles_where_large_ones_would_overflow():
    c, x = Cases(), np.full((1, 128, 24, 24), 255, np.uint8)
    for weight in (114, 115):  # 255 * 1152 * 115 is past 2**25.
        w = np.full((64, 128, 3, 3), weight, np.int8)
        c.expect(c.ConvInteger(c.fed(x), w), convolved(x, w), "int32")
    model = with_ballast(c)
    assert tile_sides(optimised(model, "x86-64")) == [4, 2]
    assert tile_sides(optimised(model, "x86-64-v3+vnni")) == []
    c.compare(compile_afresh(model, "x86-64").run(c.given), "compiled")


def test_float_winograd_takes_weights_that_are_stored_as_codes():
    c = Cases()
    x, w = c.normal(1, 32, 24, 24), np.clip(c.normal(32, 32, 3, 3) * 40, -127, 127).astype("i1")
    x[0, 3, 5, 5] = np.inf
    with np.errstate(invalid="ignore"):
        want = convolved(x, w) / 64
    c.expect(c.Conv(c.fed(x), c.DequantizeLinear(w, np.float32(1 / 64))), want, within=0.05)
    model = with_ballast(c)
    assert tile_sides(optimised(model))
    c.compare(compile_afresh(model).run(c.given), "compiled")
