"""Which ATen operators have converters, and how PyTorch lowers the others to them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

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
from kernweave.frontends.torch.encoder_layer import encoder_layer
from kernweave.frontends.torch.site import Converter

aten = torch.ops.aten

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

# PyTorch would decompose these before it consults any table, in ways that hide what they are.
KEPT_WHOLE = [aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default]
KEPT_WHOLE += [attrgetter(name)(aten) for name in layers.RESIZERS]

# PyTorch has decompositions for these, but counts them as core operators and does not apply them.
_ALSO_LOWERED = """
    adaptive_max_pool2d diagonal_scatter masked_scatter _native_batch_norm_legit_functional
"""


def converter_for(target: Any, table: Mapping[str, Converter] = CONVERTERS) -> Converter | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = str(target).removeprefix("aten.")
    return table.get(name) or table.get(name.rpartition(".")[0])


@cache
def decompositions() -> dict[Any, Any]:
    """Returns the table by which PyTorch decomposes the operators that have no converter."""
    table = get_decompositions([getattr(aten, name) for name in _ALSO_LOWERED.split()])
    table |= _core_aten_decompositions_post_autograd()
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    return {op: lower for op, lower in table.items() if converter_for(op) is None}
