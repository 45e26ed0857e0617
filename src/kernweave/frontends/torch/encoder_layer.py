"""Decomposes the single operator that `nn.TransformerEncoderLayer` becomes in inference."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from kernweave.frontends.torch.program import all_nodes

_PADDING_MASK = 1  # the kind that has a row of keys for each item of the batch


def encoder_layer(
    x: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    uses_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Any,
    first_shift: Any,
    second_scale: Any,
    second_shift: Any,
    up_weight: Any,
    up_bias: Any,
    down_weight: Any,
    down_bias: Any,
    mask: Any = None,
    mask_kind: int | None = None,
) -> Any:
    def attend(x: Any) -> Any:
        qkv = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, width // heads))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        scores = q @ k.mT * (width // heads) ** -0.5
        if mask is not None:  # as in PyTorch's kernel, any number but 0 hides a key
            hidden = mask[:, None, None] if mask_kind == _PADDING_MASK else mask
            scores = scores.masked_fill(hidden.bool(), -math.inf)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return functional.linear(mixed, out_weight, out_bias)

    def feed_forward(x: Any) -> Any:
        activate = functional.gelu if uses_gelu else functional.relu
        wide = activate(functional.linear(x, up_weight, up_bias))
        return functional.linear(wide, down_weight, down_bias)

    blocks = [(attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)]
    for block, scale, shift in blocks:
        norm = ((width,), scale, shift, epsilon)
        change = block(functional.layer_norm(x, *norm) if norm_first else x)
        x = (x + change).to(change.dtype)  # PyTorch's kernel adds in place.
        x = x if norm_first else functional.layer_norm(x, *norm)
    return x


def spell_out_encoder_layers(module: Any) -> None:
    """Decomposes the layers of a graph from Dynamo, where autocast still reaches their products.

    In eager mode it reaches into the operator's kernel, but not into a later decomposition.
    """
    for owner, node in all_nodes(module):
        if node.target is torch._transformer_encoder_layer_fwd:
            node.target = encoder_layer
            owner.recompile()
