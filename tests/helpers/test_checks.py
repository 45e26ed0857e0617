"""The tests' own comparisons fail when they should."""

import ml_dtypes
import numpy as np
import pytest

from kernweave.support.difference import agree
from tests.helpers.checks import assert_close

WIDE = [np.float64, np.float32, np.complex64, np.complex128]
NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def is_close(found, expected, dtype=np.float32, **options):
    try:
        assert_close({"y": np.array(found, dtype)}, {"y": np.array(expected, dtype)}, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("size", [1e-30, 1e-7, 1, 1e30])
def test_the_tolerance_follows_the_size_of_the_output(dtype, size):
    right = np.array([1, -0.5, 0]) * size
    assert is_close(right + 5e-6 * size, right, dtype)
    assert not is_close(right + 2e-5 * size, right, dtype)
    assert not is_close(0 * right, right, dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_float_may_be_a_step_off(dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    assert is_close([(1 + step) / 16, np.nan], [1 / 16, np.nan], dtype)
    assert not is_close([(1 + 3 * step) / 16], [1 / 16], dtype)


def test_each_8_bit_float_is_held_to_its_own_size():
    assert not is_close([256, 0], [256, 1], ml_dtypes.float8_e5m2)


@pytest.mark.parametrize("dtype", [*WIDE, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_nans_and_infinities_match_only_themselves(dtype):
    values = [np.nan, np.inf, -np.inf, 1]
    for i, found in enumerate(values):
        for j, expected in enumerate(values):
            assert is_close([found, 2], [expected, 2], dtype) == (i == j)
    assert not is_close([np.inf, 0], [np.inf, 2], dtype)


def test_both_parts_of_a_complex_number_count():
    assert not is_close([1 - 1j], [1 + 1j], np.complex64)
    assert not is_close([complex(np.nan, 1)], [complex(np.nan, 2)], np.complex64)


def test_zeros_are_exact_unless_the_test_states_a_scale():
    assert not is_close([1e-7], [0]) and is_close([1e-7], [0], scale=1)
    assert not is_close([1e-4], [0], scale=1)
    assert not is_close([10**9 + 1], [10**9], np.int64, scale=1e9)


def test_a_scale_is_computed_only_when_it_is_needed():
    assert is_close([1], [1], scale=lambda: 1 / 0) and is_close([1e-7], [0], scale=lambda: 1)


def test_verify_and_the_tuner_take_nothing_but_zeros_for_zeros():
    zeros = np.zeros(4, np.float32)
    assert agree(-zeros, zeros) and not agree(zeros + np.float32(1e-6), zeros)
