"""How PyTorch lowers a graph to the operators that have converters.

`torch.compile` lowers every graph before it can look in the cache. The converters import the
compiler, so their names come from a note.
"""

from __future__ import annotations

from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from kernweave.frontends.torch.encoder_layer import encoder_layer
from kernweave.frontends.torch.program import names_of
from kernweave.runtime.notes import noted_json

aten = torch.ops.aten

# PyTorch has decompositions for these, but counts them as core operators and does not apply them.
_ALSO_LOWERED = """
    adaptive_max_pool2d diagonal_scatter masked_scatter _native_batch_norm_legit_functional
"""


@cache
def _names() -> dict[str, list[str]]:
    def listed() -> dict[str, list[str]]:
        from kernweave.frontends.torch.layers import RESIZERS
        from kernweave.frontends.torch.registry import CONVERTERS

        return {"converted": list(CONVERTERS), "resizers": list(RESIZERS)}

    return dict(noted_json("names of the converters for PyTorch", listed))


def kept_whole() -> list[Any]:
    """Returns the operators that PyTorch would decompose before it consults any table.

    It does so in ways that hide what they are.
    """
    products = [aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default]
    return products + [attrgetter(name)(aten) for name in _names()["resizers"]]


@cache
def decompositions() -> dict[Any, Any]:
    """Returns the table by which PyTorch decomposes the operators that have no converter."""
    table = get_decompositions([getattr(aten, name) for name in _ALSO_LOWERED.split()])
    table |= _core_aten_decompositions_post_autograd()
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    converted = set(_names()["converted"])
    return {op: lower for op, lower in table.items() if converted.isdisjoint(names_of(op))}
