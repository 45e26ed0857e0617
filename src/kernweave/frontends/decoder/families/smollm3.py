"""SmolLM3: Llama in which every fourth layer has no rotary embedding."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention, windowed
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import FULL, SLIDING, Options


def _rotating_layers(options: Options) -> list[bool]:
    if options.is_set("no_rope_layers"):  # in spite of the name, 1 marks a layer that rotates
        return [x.flag() for x in options.for_each_layer("no_rope_layers")]
    period = options.size("no_rope_layer_interval", 4)
    return [(number + 1) % period != 0 for number in range(options.size("num_hidden_layers"))]


class SmolLM3(DecoderConfig):
    defaults = DecoderConfig.defaults | {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def read_layers(self, options: Options) -> list[Layer]:
        rotates = _rotating_layers(options)
        if options.flag("use_sliding_window") and options.is_set("sliding_window"):
            kinds = options.layer_types(
                FULL, SLIDING, usual=lambda n: FULL if rotates[n] else SLIDING
            )
        else:
            kinds = options.layer_types(FULL)
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        mlp = replace(MLP.read(options), biased=options.flag("mlp_bias"))
        return [
            Layer(mixer if rotating else replace(mixer, rotary=None), mlp)
            for mixer, rotating in zip(windowed(options, attention, kinds), rotates, strict=True)
        ]
