"""Chooses which weights `torch.compile` freezes, that is, compiles in as constants.

Each call has to check that a frozen weight is unchanged, which reads the weight and a copy of it. A
product that packs a float32 weight as it goes, or a lookup in a table, reads less than that, so
such weights are better passed as inputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kernweave.frontends.torch.boundary import is_view

aten = torch.ops.aten

# Constant operands let the compiler fold batch norm and use Winograd's algorithm.
_NEED_CONSTANTS = (aten.convolution, aten._native_batch_norm_legit_no_training)
_PRODUCTS = (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm)


def _is_slow_as_input(weight: Any, user: Any) -> bool:
    operator = getattr(user.target, "overloadpacket", None)
    return operator in _NEED_CONSTANTS or (operator in _PRODUCTS and weight.dtype != torch.float32)


def worth_freezing(module: Any, weights: Mapping[int, Any]) -> list[int]:
    """Returns the positions of the weights to freeze. `weights` is keyed by argument position."""
    placeholders = module.graph.find_nodes(op="placeholder")
    # The nodes that depend on no other argument, each with the weights that it comes from.
    origins = {placeholders[n]: {n} for n in weights}
    chosen: set[int] = set()
    for node in module.graph.nodes:
        if node.op not in ("call_function", "get_attr"):
            continue
        used = {n for operand in node.all_input_nodes for n in origins.get(operand, ())}
        if all(operand in origins for operand in node.all_input_nodes):
            origins[node] = used
            if not is_view(node):  # the compiler computes it once
                chosen |= used
        else:
            chosen |= {n for n in used if _is_slow_as_input(weights[n], node)}
    return sorted(chosen)
