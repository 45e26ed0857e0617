"""An attr that can change a result is honoured, or refused by name."""

import numpy as np
import pytest

from benchmarks.akg.kernel import NZ
from kernweave import KernweaveError
from tests.helpers.checks import only
from tests.helpers.descriptions import Builder, compiled, whole_numbers

SQUARES, IMAGE = [[4, 4], [4, 4]], [[1, 5, 5, 2], [3, 3, 3, 2]]


def one_op(name, shapes, to, **attrs):
    b = Builder()
    b.op(name, *(b.input(f"x{n}", shape) for n, shape in enumerate(shapes)), to=to, **attrs)
    return b.finish()


def result(description, rng):
    feeds = whole_numbers(description, rng)
    return only(compiled(description).run(feeds)), *feeds.values()


@pytest.mark.parametrize("names", ["transpose_x1 transpose_x2", "adj_x1 adj_x2", "trans_a trans_b"])
def test_ascends_names_for_the_transposes(names, rng):
    first, second = names.split()
    found, a, b = result(one_op("MatMul", SQUARES, [4, 4], **{first: True, second: False}), rng)
    np.testing.assert_array_equal(found, a.T @ b)
    found, a, b = result(one_op("BatchMatMul", SQUARES, [4, 4], **{second: True}), rng)
    np.testing.assert_array_equal(found, a @ b.T)


@pytest.mark.parametrize("name", ["pad", "pads"])
def test_padding_that_leaves_the_shape_as_it_is(name, rng):
    attrs = {"strides": [1, 1, 2, 2], name: [1, 0, 1, 0]}
    found, x, w = result(one_op("Conv2D", IMAGE, [1, 2, 2, 3], **attrs), rng)
    padded = np.pad(x[0], [(1, 0), (1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[::2, ::2]
    np.testing.assert_array_equal(found[0], np.einsum("hwcij,oijc->hwo", windows, w))


def test_skip_mode_reduces_nothing(rng):
    found, x = result(one_op("ReduceSum", [[3, 2]], [3, 2], axis=[], skip_mode=True), rng)
    np.testing.assert_array_equal(found, x)


def test_data_format_marks_a_fractal_operand(rng):
    shape, formats = [2, 1, 16, 16], [NZ, "DefaultFormat"]
    found, x, row = result(one_op("Mul", [shape, [32]], shape, data_format=formats), rng)
    np.testing.assert_array_equal(found, x * row.reshape(2, 1, 1, 16))


@pytest.mark.parametrize(
    ("name", "shapes", "to", "attrs"),
    [
        ("Exp", [[4]], [4], {"base": 2.0}),
        ("Log", [[4]], [4], {"shift": 1.0}),
        ("Add", [[4], [4]], [4], {"activation_type": 1}),
        ("Cast", [[4]], [4], {"round_mode": "floor"}),
        ("PadAkg", [[4]], [5], {"mode": "REFLECT", "head": [1], "tail": [0]}),
        ("MatMul", SQUARES, [4, 4], {"offset_x": 3}),
        ("MatMul", SQUARES, [4, 4], {"has_bias": True}),
        ("MatMul", SQUARES, [4, 4], {"right_format": "FRACTAL_Z"}),
        ("MatMul", SQUARES, [4, 4], {"transpose_x1": True, "transpose_a": False}),
        ("Conv2D", IMAGE, [1, 3, 3, 3], {"mode": 0}),
        ("Conv2D", IMAGE, [1, 3, 3, 3], {"pad": [1, 1, 1, 1], "pad_list": [0, 0, 0, 0]}),
    ],
)
def test_the_rest_are_refused_by_name(name, shapes, to, attrs):
    with pytest.raises(KernweaveError, match=rf"{name}.*\b{next(iter(attrs))}\b"):
        compiled(one_op(name, shapes, to, **attrs))


def test_neutral_values_and_bookkeeping_pass(rng):
    attrs = {"base": -1.0, "scale": 1.0, "shift": 0.0, "IsFeatureMapOutput": True}
    found, x = result(one_op("Exp", [[4]], [4], **attrs), rng)
    np.testing.assert_allclose(found, np.exp(x), rtol=1e-6)
