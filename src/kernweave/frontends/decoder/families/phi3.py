"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE for long contexts."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention, read_window
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import FULL, Options
from kernweave.frontends.decoder.rotary import SCALINGS

# The first configs gave LongRoPE other names.
_SCALINGS = {"default": SCALINGS["default"]}
_SCALINGS |= dict.fromkeys(("longrope", "su", "yarn"), SCALINGS["longrope"])


class Phi3(DecoderConfig):
    defaults = DecoderConfig.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def read_layers(self, options: Options) -> list[Layer]:
        window = read_window(options)
        attention = Attention.read(options, window=window, may_be_partial=True, scalings=_SCALINGS)
        mlp = replace(MLP.read(options), fused="gate_up_proj")
        return [Layer(replace(attention, fused="qkv_proj"), mlp) for _ in options.layer_types(FULL)]
