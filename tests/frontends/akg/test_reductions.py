"""Reductions over any axes, alone and together, on any number of threads."""

from itertools import combinations

import numpy as np
import pytest

import kernweave
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import Kernel
from tests.helpers.checks import assert_identical
from tests.helpers.descriptions import Builder, check, check_model, compiled, whole_numbers


def axis_subsets(rank):
    return [list(x) for count in range(rank) for x in combinations(range(rank), count + 1)]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 5, 2, 7), "float32"),
        ((9, 1, 33), "float16"),
        ((67, 129, 35), "float32"),
        ((100_003, 3), "float32"),
        ((3, 100_003), "int32"),
        ((1031, 517), "float16"),
    ],
    ids=str,
)
def test_every_subset_of_axes(shape, dtype, rng):
    b = Builder()
    x, y = b.input("x", shape, dtype), b.input("y", shape, dtype)
    for number, axes in enumerate(axis_subsets(len(shape))):
        b.sum(x, axes, number % 2 == 0)
        b.op("ReduceMax", y, axis=axes, keep_dims=number % 2 == 1)
    # Negative, so that a maximum which starts from zero, or reads past the end, is wrong.
    negative = rng.uniform(-60000, -1, shape).astype(dtype)
    check(b.finish(), whole_numbers(b.finish(), rng) | {"y": negative}, exact=True)


def test_the_ways_to_write_axes(rng):
    b = Builder()
    x = b.input("x", [4, 5, 6])
    for axis in (1, -1, [], [-1, 0], [2, 1]):
        b.sum(x, axis)
        b.sum(x, axis, True)
    got = check(b.finish(), whole_numbers(b.finish(), rng), exact=True)
    assert got["ReduceSum_5"].tolist() == [[[got["x"].sum()]]]


def test_long_sums_stay_accurate():
    b, count = Builder(), 1 << 22
    x = b.input("x", [count])
    b.sum(x, [0])
    b.sum(b.op("Reshape", x, to=[count // 4, 4]), [0])
    got = compiled(b.finish())(x=np.full(count, 0.1, np.float32))
    # One running float32 total would be out by 4%.
    np.testing.assert_allclose(got["ReduceSum_0"], 0.1 * count, rtol=1e-4)
    np.testing.assert_allclose(got["ReduceSum_2"], 0.1 * count / 4, rtol=1e-4)


def gradients(shape, axes):
    """As in a normalisation's backward pass: sums side by side, in a chain, and over other axes."""
    b = Builder()
    x, dy = b.input("x", shape), b.cast(b.input("dy", shape, "float16"), "float32")
    count = float(np.prod([shape[axis] for axis in axes]))
    centred = b.op("Sub", x, b.op("RealDiv", b.sum(x, axes, True), count))
    product = b.op("Mul", centred, dy)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    square = b.sum(b.op("Mul", centred, centred), axes, True)
    largest = b.op("ReduceMax", product, axis=axes, keep_dims=False)
    total = b.store(b.input("total", [1]), b.sum(b.op("Abs", product), [], enable_atomic_add=True))
    sums = b.sum(dy, axes), b.sum(product, axes), b.sum(product, others)
    return b.finish(*sums, largest, total, b.op("Mul", centred, b.op("Rsqrt", square)))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [([1201, 259], [0]), ([1201, 259], [1]), ([13, 3, 23, 21, 16], [0, 2, 3]), ([2, 150_001], [1])],
    ids=str,
)
def test_several_reductions_are_identical_on_any_threads(shape, axes, tmp_path):
    description = gradients(shape, axes)
    kernel, path = Kernel.of(description), tmp_path / "sums.kw"
    compiled(description).save(path)
    feeds = make_inputs(kernel)
    runs = {n: check_model(kernweave.load(path, threads=n), kernel, feeds) for n in (1, 2, 3, 8)}
    for threads, got in runs.items():
        assert_identical(got, runs[1], f"on {threads} threads")


def test_reductions_at_each_vector_width(width):
    check(gradients([45, 7, 37], [0, 2]), target=width)
