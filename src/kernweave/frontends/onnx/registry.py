"""Every operator's converter, by its name. One of another domain is named `domain.Op`."""

from __future__ import annotations

from kernweave.frontends.onnx import (
    arithmetic,
    attention,
    einsum,
    movement,
    normalisation,
    products,
    quantisation,
    resize,
    scans,
    scatters,
)
from kernweave.frontends.onnx.site import Converter

OLDEST_OPSET, NEWEST_OPSET = 11, 29
CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **attention.CONVERTERS,
    **einsum.CONVERTERS,
    **movement.CONVERTERS,
    **normalisation.CONVERTERS,
    **products.CONVERTERS,
    **quantisation.CONVERTERS,
    **resize.CONVERTERS,
    **scans.CONVERTERS,
    **scatters.CONVERTERS,
}
