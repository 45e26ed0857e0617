"""Which ATen operators have converters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.frontends.torch import (
    arithmetic,
    complex_numbers,
    indexing,
    layers,
    movement,
    reductions,
    selections,
    signals,
)
from kernweave.frontends.torch.program import names_of
from kernweave.frontends.torch.site import Converter

# A key names one overload, or all of an operator's.
CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **reductions.CONVERTERS,
    **movement.CONVERTERS,
    **indexing.CONVERTERS,
    **layers.CONVERTERS,
    **selections.CONVERTERS,
    **signals.CONVERTERS,
}
# For the nodes that take or give complex tensors.
COMPLEX_CONVERTERS: dict[str, Converter] = {
    **{
        name: complex_numbers.partwise(converter)
        for name, converter in CONVERTERS.items()
        if name.partition(".")[0] in complex_numbers.PARTWISE
    },
    **{
        name: complex_numbers.bilinear(CONVERTERS[name])
        for name in ("mm.default", "bmm.default", "matmul", "mv", "dot", "linear")
    },
    "linalg_vector_norm": complex_numbers.of_lengths(CONVERTERS["linalg_vector_norm"]),
    **complex_numbers.CONVERTERS,
    **signals.TRANSFORMS,
}


def converter_for(target: Any, table: Mapping[str, Converter] = CONVERTERS) -> Converter | None:
    return next((table[name] for name in names_of(target) if name in table), None)
