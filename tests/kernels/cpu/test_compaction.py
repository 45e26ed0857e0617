"""The kernel that lists a mask's true places, against NumPy."""

import numpy as np
import pytest

import kernweave
from tests.helpers.checks import only
from tests.helpers.nets import Net


def masks(length):
    rng = np.random.default_rng(length)
    return [rng.random(length) < share for share in (0, 0.02, 0.5, 1)]


def test_an_open_mask_of_any_length_and_density(width):
    net = Net()
    model = kernweave.compile(
        net.model(net.NonZero(net.input(["n"], "bool"))), threads=2, target=width
    )
    for length in (0, 1, 7, 8, 9, 2047, 2048, 2049, 32767, 32768, 100_003, 9_000_001):
        for mask in masks(length)[length > 10**6 :: 1 + 2 * (length > 10**6)]:
            np.testing.assert_array_equal(only(model.run({"x0": mask})), np.nonzero(mask))


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (301, 333)])
def test_a_fixed_mask_that_is_a_view(shape):
    net = Net()
    flags = net.Transpose(net.input(shape, "bool"))
    model = kernweave.compile(net.model(net.NonZero(flags)), threads=2)
    for mask in (x.reshape(shape) for x in masks(np.prod(shape))):
        for given in (mask, (mask * np.uint8(6)).view(bool)):  # Any byte but 0 is true.
            np.testing.assert_array_equal(only(model.run({"x0": given})), np.nonzero(mask.T))


def test_a_mask_that_repeats_one_flag():
    net = Net()
    model = kernweave.compile(net.model(net.NonZero(net.Expand(net.input([1], "bool"), [21]))))
    for flag in (False, True):
        np.testing.assert_array_equal(only(model.run({"x0": np.array([flag])})), [range(21 * flag)])
