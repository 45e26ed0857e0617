"""Integer matmuls and convolutions are exact, in each form that a target can take."""

import itertools
import re

import numpy as np
import pytest

from kernweave.backend.codegen import assembly
from kernweave.ir.indexing import base_of
from kernweave.machine.target import TARGETS
from kernweave.plan.program import plan_program
from tests.helpers.checks import compile_afresh, optimised, products_in, stored_bytes
from tests.helpers.narrow_cases import Cases, clipped, convolved, forms, spread, wide

SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))
# Input shape, filter shape and attributes.
WINDOWS = [
    ((2, 20, 9, 7), (50, 20, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((1, 3, 11, 13), (17, 3, 5, 3), {"pads": [2, 0, 1, 2], "strides": [2, 1]}),
    ((1, 10, 8, 9), (12, 5, 2, 3), {"pads": [1, 2, 0, 2], "dilations": [1, 2], "group": 2}),
    ((2, 19, 6, 6), (19, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 19}),
    ((1, 4, 6, 6), (8, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 4}),
    ((2, 3, 310), (3, 1, 301), {"pads": [2, 1], "group": 3}),  # past float32's exact sums
    ((3, 7, 15), (9, 7, 4), {"strides": [3]}),
    ((2, 33, 5, 4), (21, 33, 1, 1), {}),
]


def matmul_integer(c, a, w, a_zero=None, w_zero=None, fed=""):
    """`fed` says which of the weights and the zero points come at run time."""
    zeros = [c.fed(x) if "zeros" in fed and x is not None else x for x in (a_zero, w_zero)]
    by_row = wide(a_zero).reshape(-1, 1) if np.ndim(a_zero) == 1 else wide(a_zero)
    y = c.MatMulInteger(c.fed(a), c.fed(w) if "weights" in fed else w, *zeros)
    c.expect(y, (wide(a) - by_row) @ (wide(w) - wide(w_zero)), "int32")


def test_the_extremes_do_not_saturate(integer_form):
    c, ends = Cases(), {"uint8": (0, 255), "int8": (-128, 127)}
    matmul_integer(c, np.full((2, 4), 255, "u1"), np.full((4, 2), 127, "i1"))
    assert (c.wanted["t0"][0] == 129540).all()
    for left, right in SIGNS:
        a = np.repeat(np.array(ends[left], left)[:, None], 4100, 1)
        w = np.repeat(np.array([ends[right]], right), 4100, 0)
        matmul_integer(c, a, w, fed="weights" * (left == right))
        matmul_integer(c, a, w, a[::-1, 0].copy(), w[0, ::-1].copy())
    c.check()


def test_weights_at_the_edge_of_saturating_16_bits(target):
    """Small weights may be multiplied into 16-bit sums. 255 times a total of 129 overflows one."""
    c = Cases()
    a = np.vstack([np.full(40, 255, np.uint8), c.codes("uint8", 2, 40)])
    for value in (32, -32, 64, -64):
        matmul_integer(c, a, np.full((40, 3), value, np.int8))
        for row in (0, 39) if value > 0 else (21,):
            w = np.full((40, 3), value, np.int8)
            w[row, 1] += np.sign(value)
            matmul_integer(c, a, w)
    matmul_integer(c, a[:, :37], c.codes("int8", 37, 20) // 4, c.codes("uint8"), np.int8(-100))
    matmul_integer(c, a, np.resize(np.int8([127, -128]), (3, 40)).T)
    # Each tap has an odd number of channels, so that rows of two taps could meet.
    x, w = np.full((1, 3, 4, 5), 255, np.uint8), np.zeros((2, 3, 3, 3), np.int8)
    w[0, ::2], w[1] = 127, -32
    for filters in (w, w[1:]):
        y = c.ConvInteger(c.fed(x), filters, np.uint8(3), pads=[1] * 4)
        c.expect(y, convolved(x - 3, filters, [1] * 4), "int32")
    c.check(target)


@forms(None, "uint8")
def test_signs_and_zero_points(integer_form):
    c = Cases()
    for number, (left, right) in enumerate(SIGNS):
        a, w = c.codes(left, 7, 131 + number), c.codes(right, 131 + number, 67)
        matmul_integer(c, a, w, c.codes(left), c.codes(right), "zeros" * (number % 2))
        matmul_integer(c, a, w, c.codes(left, 7), c.codes(right, 67), "zeros" * (number // 2))
        matmul_integer(c, a, w, None, c.codes(right, 67), "weights")
    c.check()


@forms(None, "int8")
def test_batches_vectors_and_nothing(integer_form):
    c = Cases()
    shapes = [((2, 3, 5, 9), (9, 4)), ((2, 1, 5, 9), (3, 9, 4)), ((9,), (2, 9, 4)), ((5, 9), (9,))]
    shapes += [((6,), (6,)), ((3, 1), (1, 18)), ((3, 0), (0, 4)), ((0, 5), (5, 4))]
    for number, (left, right) in enumerate(shapes):
        a, w = c.codes("uint8", *left), c.codes("int8", *right)
        matmul_integer(c, a, w, c.codes("uint8"), c.codes("int8"), "weights" * (number % 2))
    a, w = c.codes("int8", 3, 5, 70), c.codes("uint8", 3, 70, 41)
    for fed in ("", "weights and zeros"):
        matmul_integer(c, a, w, c.codes("int8", 3, 5, 1), c.codes("uint8", 3, 1, 41), fed)
    matmul_integer(c, a[0], w, c.codes("int8", 5))
    c.check()


@pytest.mark.slow
@forms(None, "int8")
def test_open_sizes(integer_form):
    c = Cases()
    a, w = c.input(["m", "k"], "uint8"), c.input(["k", "n"], "int8")
    zeros = c.input([], "uint8"), c.input(["n"], "int8")
    model = compile_afresh(c.model(c.MatMulInteger(a, w, *zeros)))
    for m, k, n in [(1, 1, 1), (2, 0, 3), (0, 3, 2), (7, 6, 33), (13, 1027, 17), (300, 2051, 300)]:
        arrays = c.codes("u1", m, k), c.codes("i1", k, n), c.codes("u1"), c.codes("i1", n)
        got = model.run(dict(zip((a, w, *zeros), arrays, strict=True)))["t0"]
        left, right, left_zero, right_zero = map(wide, arrays)
        np.testing.assert_array_equal(got, (left - left_zero) @ (right - right_zero))


@pytest.mark.slow
@forms(None, "int8")
def test_convolutions_pad_with_the_zero_point(integer_form):
    c = Cases()
    for number, (image, filters, attributes) in enumerate(WINDOWS):
        left, right = SIGNS[number % 4]
        x, w, zero = c.codes(left, *image), c.codes(right, *filters), c.codes(left)
        if filters[-1] > 300:
            x, w, zero = x | 112, w | 112, np.array(0, left)
        w_zero = [c.codes(right, len(w)), c.codes(right), c.codes(right, len(w)), None][number % 4]
        operands = (c.fed(w) if number == 6 else w, c.fed(zero) if number < 3 else zero, w_zero)
        want = convolved(wide(x) - wide(zero), wide(w) - spread(w_zero, w.shape, 0), **attributes)
        open_sizes = ["b", image[1], "h", "w"] if number == 0 else None
        c.expect(c.ConvInteger(c.fed(x, open_sizes), *operands, **attributes), want, "int32")
    c.check()


def expect_requantised(c, y, steps, zero):
    """Only a result that float32 cannot tell from a tie may round either way."""
    doubtful = np.abs(steps % 1 - 0.5) < 1e-3
    want = clipped(np.rint(steps) + wide(zero), zero.dtype)
    assert len(np.unique(want)) > 20
    c.expect(y, want, zero.dtype, doubtful)


def test_requantised_products():
    c = Cases()
    for (left, right), (image, filters, attributes) in zip(SIGNS, WINDOWS, strict=False):
        x, w = c.codes(left, *image), c.codes(right, *filters)
        zeros, bias = (c.codes(left), c.codes(right, len(w))), c.codes("i2", len(w)).astype("i4")
        scales, zero = (c.scales(), c.scales(len(w))), c.codes(left)
        sums = convolved(wide(x) - zeros[0], wide(w) - spread(zeros[1], w.shape, 0), **attributes)
        real = (sums + spread(bias, sums.shape)) * scales[0] * spread(scales[1], sums.shape)
        scale = np.float32(real.std() / 60)
        operands = (c.fed(x), scales[0], zeros[0], w, scales[1], zeros[1], scale, zero, bias)
        expect_requantised(c, c.QLinearConv(*operands, **attributes), real / scale, zero)
    for (left, right), rows, columns in zip(
        SIGNS[1:], [(), (), (9,)], [(), (70,), ()], strict=True
    ):
        a, w, zero = c.codes(left, 9, 130), c.codes(right, 130, 70), c.codes(right)
        first = a, c.scales(*rows), c.codes(left, *rows)
        second = w, c.scales(*columns), c.codes(right, *columns)
        real = (wide(a) - spread(first[2], a.shape, 0)) * spread(first[1], a.shape, 0)
        real = real @ ((wide(w) - second[2]) * second[1])
        scale = np.float32(real.std() / 60)
        y = c.QLinearMatMul(c.fed(a), *first[1:], *second, scale, zero)
        expect_requantised(c, y, real / scale, zero)
    c.check()


def test_a_row_that_ends_within_a_word_is_never_read_from_the_caller_s_memory(integer_form):
    c = Cases()
    for left in ("uint8", "int8"):
        matmul_integer(c, c.codes(left, 3, 67), c.codes("int8", 67, 9))
    graph = optimised(c.whole)
    assert "input" not in {base_of(x.inputs[0]).op for x in products_in(graph)}
    assert "pad" not in {x.op for x in graph.nodes}


def large_layers():
    c = Cases()
    matmul_integer(c, c.codes("u1", 12, 256), c.codes("u1", 256, 128), c.codes("u1"), c.codes("u1"))
    y = c.ConvInteger(c.fed(c.codes("u1", 1, 64, 6, 6)), c.codes("i1", 64, 64, 3, 3), c.codes("u1"))
    return c.model(*c.wanted, y)


def test_weights_stay_bytes_and_activations_take_the_target_s_form(integer_form):
    operands = {
        tuple(x.dtype.name for x in y.inputs) for y in products_in(optimised(large_layers()))
    }
    assert operands == {(integer_form or "int16", "int8")}
    assert stored_bytes(large_layers()) < 1.3 * (256 * 128 + 64 * 64 * 9)


def assembly_for(name):
    program = plan_program(optimised(large_layers(), name), TARGETS[name])
    return assembly([step.kernel.function for step in program.steps], TARGETS[name])


@pytest.mark.parametrize("name", ["x86-64-v3+vnni", "x86-64-v4+vnni"])
def test_vnni_takes_the_activations_as_its_unsigned_operand(name):
    # A word of activations is broadcast, and weights are loaded whole. AT&T reverses operands.
    source, checked = {}, 0
    for op, operands in re.findall(r"^\s+(?:\{vex\}\s+)?(v\w+)\s+(.*)", assembly_for(name), re.M):
        *inputs, result = re.split(r",\s+", operands.partition("#")[0].strip())
        if op == "vpdpbusd":
            assert "broadcast" in source[inputs[1]], operands
            assert "broadcast" not in source.get(inputs[0], "") and "{1to" not in inputs[0]
            checked += 1
        source[result] = op
    assert checked > 10


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_multiplies_with_its_exact_instruction(name):
    wanted = {"aarch64": "smull|smlal", "aarch64+dotprod": "sdot"}.get(name, "pmaddwd")
    text = assembly_for(name)
    assert re.search("vpdpbusd" if "vnni" in name else wanted, text)
    # These weights use all 8 bits, so the saturating instructions would be wrong.
    assert "pmaddubsw" not in text and "vpdpbusds" not in text
