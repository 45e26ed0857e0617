"""Every operator's converter, by name. An operator outside the standard domain is `domain.Op`."""

from __future__ import annotations

from kernweave.frontends.onnx import (
    arithmetic,
    attention,
    block_formats,
    blocked_channels,
    casts,
    einsum,
    experts,
    group_query_attention,
    low_bit_weights,
    microsoft,
    microsoft_attention,
    microsoft_quantised,
    movement,
    normalisation,
    optimizers,
    products,
    quantisation,
    random_numbers,
    recurrent,
    resize,
    sampling,
    scans,
    scatters,
    selections,
    signals,
    text,
)
from kernweave.frontends.onnx.legacy import with_older_forms
from kernweave.frontends.onnx.site import Converter

OLDEST_OPSET, NEWEST_OPSET = 1, 29
_CURRENT: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **block_formats.CONVERTERS,
    **blocked_channels.CONVERTERS,
    **casts.CONVERTERS,
    **optimizers.CONVERTERS,
    **random_numbers.CONVERTERS,
    **signals.CONVERTERS,
    **attention.CONVERTERS,
    **einsum.CONVERTERS,
    **experts.CONVERTERS,
    **group_query_attention.CONVERTERS,
    **low_bit_weights.CONVERTERS,
    **microsoft.CONVERTERS,
    **microsoft_attention.CONVERTERS,
    **microsoft_quantised.CONVERTERS,
    **movement.CONVERTERS,
    **normalisation.CONVERTERS,
    **products.CONVERTERS,
    **quantisation.CONVERTERS,
    **recurrent.CONVERTERS,
    **resize.CONVERTERS,
    **sampling.CONVERTERS,
    **scans.CONVERTERS,
    **scatters.CONVERTERS,
    **selections.CONVERTERS,
    **text.CONVERTERS,
}
CONVERTERS = {name: with_older_forms(name, converter) for name, converter in _CURRENT.items()}
