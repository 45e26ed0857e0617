"""The error's definition, the margin, the knapsack, the layers' times and the samples."""

import itertools
import math

import numpy as np
import pytest

from kernweave import KernweaveError
from kernweave.budget.error import call_error, skew, with_margin
from kernweave.budget.layers import Layer
from kernweave.budget.mixing import fastest_mixture
from kernweave.budget.speed import seconds_by_layer
from kernweave.contract.signature import TensorSpec
from kernweave.runtime.profile import StepRecord
from kernweave.workload.samples import GivenSamples


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([1000, 1001, 7, 8], [1000, 1000, 7, 8], 0.25),
        ([True, False], [True, True], 0.5),
        (["a", "b"], ["a", "c"], 0.5),
        ([np.nan, -np.inf, 1.1], [np.nan, -np.inf, 1.0], 0.1),
        ([np.nan, 1.0], [2.0, 1.0], math.inf),
        ([0.0], [0.0], 0),
        ([1e-20], [0.0], 1),
        ([1, 2], [1, 2, 3], math.inf),
    ],
)
def test_the_error_is_that_of_the_worst_output(found, expected, error):
    large = {"large": np.full(100, 1e9)}
    result = call_error(large | {"y": np.array(found)}, large | {"y": np.array(expected)})
    assert result == pytest.approx(error)


def test_a_sequence_of_another_length_is_infinitely_wrong():
    assert call_error({"s[0]": np.ones(1), "s[1]": np.ones(1)}, {"s[0]": np.ones(1)}) == math.inf


@pytest.mark.parametrize("count", [3, 12])
def test_the_margin_covers_nearly_all_further_samples(rng, count):
    errors = rng.lognormal(0, 0.25, (1000, count + 1))
    limits = np.array([with_margin(list(row[1:])) for row in errors])
    assert (errors[:, 0] > limits).mean() < 0.05 < (errors[:, 0] > errors[:, 1:].max(1)).mean()


def test_a_lucky_build_gets_the_margin_that_another_has_shown_to_be_needed():
    assert with_margin([1, 1, 1, 1]) < 1.5 < 2.5 < with_margin([1, 1, 1, 1], skew([4, 4, 10, 4]))


def test_the_mixture_is_near_the_best_of_all(rng):
    layers = np.arange(7)
    for _ in range(10):
        seconds = np.outer([4, 2, 1], rng.uniform(0.5, 1, 7))
        squares = np.array([[0], [0.05], [1]]) * rng.lognormal(0, 1, (3, 7))
        squares[2, 0] = math.inf
        every = np.array(list(itertools.product(range(3), repeat=7)))
        best = seconds[every, layers].sum(1)[squares[every, layers].sum(1) <= 3].min()
        rows = fastest_mixture(seconds, squares, 3)
        assert squares[rows, layers].sum() <= 3 and seconds[rows, layers].sum() < 1.1 * best


def test_each_step_counts_towards_one_layer_at_its_least_time():
    def call(*times):
        sources = ("norm",), ("a", "b"), ("b",), ("c",)
        steps = zip(sources, (1, 2, 3, 3), times, strict=True)
        return [StepRecord("", x, work, 0, 0, t * 10**9, 1, [], 0, 0, {}) for x, work, t in steps]

    layers = [Layer((name,), frozenset(name), False) for name in "abc"]
    assert list(seconds_by_layer([call(1, 90, 7, 8), call(2, 20, 9, 9)], layers)) == [21, 7, 7]


def shapes_of(given, **declared):
    specs = [TensorSpec(name, np.dtype(int), shape) for name, shape in declared.items()]
    samples = GivenSamples.read(given, list(declared)).split(specs, ())
    return [tuple(np.shape(sample[name]) for name in declared) for sample in samples]


def counting(*shape):
    return np.arange(math.prod(shape)).reshape(shape)


def test_the_first_axis_counts_the_samples():
    assert shapes_of({"x": counting(3, 5)}, x=("n", 5)) == [((1, 5),)] * 3
    assert shapes_of({"x": counting(3, 4, 5)}, x=("n", 5)) == [((4, 5),)] * 3
    assert shapes_of({"x": counting(6, 5)}, x=(2, 5)) == [((2, 5),)] * 3
    given = {"x": counting(2, 5), "scales": counting(3), "flag": np.array(1)}
    assert shapes_of(given, x=("n", 5), scales=(3,), flag=()) == [((1, 5), (3,), ())] * 2
    with pytest.raises(KernweaveError, match="'x' has 2 and 'y' has 3"):
        shapes_of({"x": counting(2), "y": counting(3)}, x=("n",), y=("m",))
    with pytest.raises(KernweaveError, match="hold no sample"):
        shapes_of({"x": counting(0, 5)}, x=("n", 5))


def test_each_item_of_a_list_and_each_of_several_files_is_one_call(tmp_path):
    calls = [{"x": counting(2, n), "y": counting(n)} for n in (3, 4)]
    expected = [((2, 3), (3,)), ((2, 4), (4,))]
    files, named = [], []
    for number, call in enumerate(calls):
        np.savez(path := tmp_path / f"{number}.npz", **call)
        files.append(path)
        named += [f"x={path}", f"y={path}"]
    for given in (calls, files, named):
        assert shapes_of(given, x=("n", "m"), y=("m",)) == expected
