"""The blocks of each quantised type, against the gguf package's own dequantisation."""

import gguf
import numpy as np
import pytest

from kernweave.frontends.gguf.tensor_types import QUANTISED


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize(("rows", "spans"), [(1, 1), (67, 3)])
def test_any_bytes_give_the_packages_values(name, rows, spans):
    kind, (format, _) = gguf.GGMLQuantizationType[name], QUANTISED[name]
    span, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(rows).integers(0, 256, (rows, spans * size), np.uint8)
    if name == "MXFP4":
        data[:, ::size] |= 1  # The least scale has a test of its own.
    blocks = QUANTISED[name].unpack(data)
    assert format.span == span and blocks.codes.max() < 1 << format.bits
    assert blocks.scales.dtype == format.scales
    with np.errstate(all="ignore"):
        got, want = blocks.values(format), gguf.quants.dequantize(data, kind)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def test_the_least_scale_of_mxfp4():
    data = np.array([[0, *range(0, 256, 17)]], np.uint8)
    got = QUANTISED["MXFP4"].unpack(data).values(QUANTISED["MXFP4"].format)
    want = gguf.quants.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
    assert np.abs(got.astype(float) - want).max() == 2.0**-128 and got.max() == want.max() > 0
