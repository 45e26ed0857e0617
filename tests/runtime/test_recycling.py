"""Large outputs reuse memory, but never memory that the caller can still see."""

import gc
import pickle
import sys

import numpy as np
import pytest

import kernweave
from tests.helpers.checks import only
from tests.helpers.nets import Net


@pytest.fixture(scope="module")
def negate():
    net = Net()
    model = kernweave.compile(net.model(net.Neg(net.input(["n"]))))
    return lambda value, length=200_000: only(model(x0=np.full(length, value, np.float32)))


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[5:][::2], memoryview, lambda y: y.view(np.uint8).view("f4")]
)
def test_whatever_is_held_stays_as_it_was(negate, hold):
    held = [hold(negate(value)) for value in range(5)]
    gc.collect()
    for _ in range(3):
        negate(99)
    assert [set(np.asarray(x).tolist()) for x in held] == [{-value} for value in range(5)]


def test_a_dropped_output_is_used_again(negate):
    assert len({negate(value).ctypes.data for value in range(6)}) == 1


def test_sizes_may_change_and_the_arrays_are_ordinary(negate):
    for length in (200_000, 900_001, 70_000, 900_000):
        result = negate(2, length)
        result += 1
        assert result.flags.c_contiguous and type(result) is np.ndarray
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), np.full(length, -1))


def test_an_output_outlives_its_model():
    net = Net()
    model = kernweave.compile(net.model(net.Abs(net.input([300_000]))))
    result = only(model(x0=np.full(300_000, -3, np.float32)))
    del model
    gc.collect()
    assert (result == 3).all()


def test_dropping_an_output_runs_no_python_that_could_swallow_ctrl_c(negate):
    result, events = negate(1), []
    sys.setprofile(lambda frame, event, _: events.append(event))
    del result
    sys.setprofile(None)
    assert events and "call" not in events
