"""Byte products without VNNI are exact, however the weights spill and the activations stray."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernweave.passes.precision import integer_products
from kernweave.passes.precision.headroom import Fit, _measured, fastest_fit, split
from tests.conftest import RUNNABLE
from tests.helpers.checks import compile_afresh, optimised, products_in
from tests.helpers.narrow_cases import Cases, convolved, wide

FITS = {"pairs": Fit(1), "fours": Fit(2), "outliers": Fit(2, 0, 1)}
WITHOUT_VNNI = [x for x in ("x86-64-v2", "x86-64-v3", "x86-64-v4") if x in RUNNABLE]


def bell(rng, deviation, *shape, centre=0, dtype="int8"):
    limits = np.iinfo(dtype)
    return np.clip(rng.normal(centre, deviation, shape), limits.min, limits.max).astype(dtype)


def worst_sum(weights, steps):
    """The most by which a 16-bit sum of so many steps can multiply a code."""
    rows = np.pad(wide(weights), [(0, -len(weights) % (4 * steps)), (0, 0)])
    rows = rows.reshape(-1, steps, 2, 2, weights.shape[1])
    return max(np.maximum(sign * rows, 0).sum((1, 3)).max(initial=0) for sign in (1, -1))


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([10, 50, 1000]),
    st.sampled_from(list(FITS.values())),
    st.sampled_from([4, 8, 16]),
)
def test_the_kept_and_the_spilled_add_up_and_cannot_saturate(depth, columns, spread, fit, lanes):
    weights = bell(np.random.default_rng(depth), spread, depth, columns)
    kept, spills = split(weights, fit, lanes)
    assert worst_sum(kept, fit.headroom) * (127 if fit.outliers else 255) < 2**15
    total = np.pad(wide(kept), [(0, 8), (0, lanes)])
    for vector, step, words in zip(*spills, strict=True):
        assert words.any() and worst_sum(words.T, 1) * 255 < 2**15
        total[4 * step :, lanes * vector :][:4, :lanes] += words.T
    np.testing.assert_array_equal(total, np.pad(weights, [(0, 8), (0, lanes)]))
    assert (np.diff(spills.vectors) >= 0).all()


def test_the_fit_follows_from_how_fully_the_weights_use_their_range(rng):
    def fit(weights, has_outliers=True):
        return fastest_fit(weights, 2, 8, has_outliers)

    assert fit(bell(rng, 6, 512, 256)) == Fit(2)
    assert fit(bell(rng, 18, 512, 256), False) == Fit(2, 1)
    assert fit(bell(rng, 35, 512, 256)) == Fit(2, 1, 1)
    assert fit(np.full((512, 256), 127, np.int8)) == Fit()
    # The sample that picks the fit misses these columns, and their spills still get room.
    weights = bell(rng, 6, 512, 2048)
    weights[:, 9::256] = 127
    assert fit(weights, False) == Fit(2, 1)


def codes_of_every_kind(rng, rows, depth):
    kinds = [
        bell(rng, 12, rows, depth, centre=128, dtype="uint8"),
        bell(rng, 45, rows, depth, centre=190, dtype="uint8"),
        bell(rng, 50, rows, depth, dtype="uint8"),
        rng.integers(0, 256, (rows, depth), np.uint8),
        rng.choice(np.uint8([0, 255]), (rows, depth)),
        np.full((rows, depth), 255, np.uint8),
    ]
    return np.stack(kinds)[np.arange(rows) % len(kinds), np.arange(rows)]


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("target", WITHOUT_VNNI)
def test_every_fit_gives_the_exact_sums(name, target, monkeypatch, rng):
    def forced(weights, most, lanes, has_outliers):
        usable = FITS[name].headroom <= most and FITS[name].outliers <= has_outliers
        return _measured(weights, FITS[name] if usable else Fit(1), lanes)

    monkeypatch.setattr(integer_products, "fastest_fit", forced)
    c, zero = Cases(), np.uint8(77)
    for rows, depth, columns, deviation in [(13, 7, 50, 60), (26, 2851, 27, 45), (9, 64, 8, 1e4)]:
        x, w = codes_of_every_kind(rng, rows, depth), bell(rng, deviation, depth, columns)
        codes = c.QuantizeLinear(c.fed(x.astype("f4")), np.float32(1), np.uint8(0))
        c.expect(c.MatMulInteger(codes, w, zero), (wide(x) - zero) @ w, "int32")
    x, w = codes_of_every_kind(rng, 16, 99).reshape(1, 16, 9, 11), bell(rng, 50, 20, 16, 3, 2)
    window = {"pads": [1, 0, 2, 1], "strides": [2, 1]}
    y = c.ConvInteger(c.fed(x), w, zero, **window)
    c.expect(y, convolved(wide(x) - zero, w, **window), "int32")
    fits = [Fit.of(x.attrs) for x in products_in(optimised(c.whole, target))]
    assert sum(x._replace(spills=0) == FITS[name] and x.spills > 0 for x in fits) >= 3
    c.compare(compile_afresh(c.whole, target).run(c.given), "compiled")
