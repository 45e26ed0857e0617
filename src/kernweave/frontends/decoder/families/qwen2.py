"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention, windowed
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import FULL, SLIDING, Options


class Qwen2(DecoderConfig):
    defaults = DecoderConfig.defaults | {"sliding_window": 4096, "max_window_layers": 28}

    def read_attention(self, options: Options) -> Attention:
        return replace(Attention.read(options), biased=True)

    def read_layers(self, options: Options) -> list[Layer]:
        if options.flag("use_sliding_window") and options.is_set("sliding_window"):
            first = options.field("max_window_layers").integer()  # that has a window
            kinds = options.layer_types(
                FULL, SLIDING, usual=lambda n: FULL if n < first else SLIDING
            )
        else:
            kinds = options.layer_types(FULL)
        mlp = MLP.read(options)
        return [Layer(x, mlp) for x in windowed(options, self.read_attention(options), kinds)]
