"""Seeded random configs of each family of language models, with every option that changes a sum."""

import copy

LAYERS, TRAINED = 4, 16  # TRAINED is the context before a rotary scaling
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
ACTIVATIONS = ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"]
ACTIVATIONS += ["quick_gelu", "relu", "relu2"]
ORIGINAL = "original_max_position_embeddings"


class Draw:
    """Collects a config. An option that is left out has to get its family's default."""

    def __init__(self, rng):
        self.rng, self.config = rng, {}

    def always(self, **choices):
        self.config |= {name: self.rng.choice(values) for name, values in choices.items()}

    def maybe(self, **choices):
        self.always(**{name: x for name, x in choices.items() if self.rng.random() < 0.6})

    def switches(self, *names):
        self.maybe(**dict.fromkeys(names, (False, True, True)))

    def for_each_layer(self, name, *values):
        """The first value is always among them."""
        listed = [values[0], *self.rng.choices(values, k=LAYERS - 1)]
        self.maybe(**{name: [self.rng.sample(listed, LAYERS)]})

    def scaling(self, kinds, share=1):
        inner = Draw(self.rng)
        inner.always(rope_type=kinds)
        kind, pairs = inner.config["rope_type"], int(self.config.get("head_dim", 8) * share) // 2
        if kind in ("linear", "llama3", "yarn"):
            inner.always(factor=[1.0, 2.0, 8.0])
        if kind == "llama3":
            inner.always(low_freq_factor=[1.0], high_freq_factor=[2.0, 4.0])
        if kind == "yarn":
            inner.maybe(beta_fast=[2, 32.0], beta_slow=[0.1, 1], mscale=[0.7], mscale_all_dim=[1.5])
        if kind in ("longrope", "su"):
            for name in ("short_factor", "long_factor"):
                inner.config[name] = [self.rng.uniform(1, 9) for _ in range(pairs)]
            inner.maybe(factor=[0.5, 4.0])
        if kind in ("yarn", "longrope"):
            inner.maybe(attention_factor=[0.8, None])
        if kind in ("llama3", "yarn", "longrope"):
            inner.maybe(**{ORIGINAL: [TRAINED, 4 * TRAINED]})
        return inner.config

    def rope(self, kinds=("default", "linear", "llama3", "yarn", "yarn", "longrope"), share=None):
        """Writes the parameters as transformers 4 or 5 does."""
        scaling, usual = self.scaling(kinds, share or 1), Draw(self.rng)
        usual.maybe(rope_theta=[50.0, 500000])
        if scaling["rope_type"] == "yarn":
            scaling |= self.rng.choice([{}, {"truncate": False}, {"truncate": True}])
        if share:
            usual.always(partial_rotary_factor=[share])
        if self.rng.random() < 0.5:
            self.config["rope_parameters"] = scaling | usual.config
            return
        scaling[self.rng.choice(["type", "rope_type"])] = kind = scaling.pop("rope_type")
        self.config |= usual.config | {"rope_scaling": None if kind == "default" else scaling}

    def experts(self, name, **sizes):
        self.always(**{name: [3, 5]}, num_experts_per_tok=[1, 2, 3], **sizes)


def _llama(draw):
    draw.switches("attention_bias", "mlp_bias")
    draw.rope()


def _olmo2(draw):
    draw.switches("attention_bias")
    draw.rope()


def _mistral(draw):
    draw.maybe(sliding_window=[None, 1, 5, 23])
    if draw.config.get("sliding_window") and "head_dim" in draw.config:
        draw.for_each_layer("layer_types", SLIDING, FULL)
    draw.rope()


def _mixtral(draw):
    draw.maybe(sliding_window=[None, 5])
    draw.experts("num_local_experts")
    draw.always(head_dim=[8, 12])  # without which transformers fails on YaRN
    draw.rope()


def _windows_on_request(draw):
    draw.switches("use_sliding_window")
    draw.always(sliding_window=[None, 5, 5, 9])
    if draw.config.get("use_sliding_window") and draw.config["sliding_window"]:
        draw.for_each_layer("layer_types", SLIDING, FULL)


def _qwen2(draw):
    _windows_on_request(draw)
    draw.maybe(max_window_layers=[0, 2])
    draw.rope()


def _qwen3(draw):
    draw.always(head_dim=[8, 12])
    draw.switches("attention_bias")
    _qwen2(draw)


def _some_layers_with_experts(draw):
    draw.switches("norm_topk_prob")
    draw.maybe(decoder_sparse_step=[1, 2], mlp_only_layers=[[], [1], None])


def _qwen3_moe(draw):
    draw.experts(draw.rng.choice(["num_experts", "num_local_experts"]), moe_intermediate_size=[12])
    _some_layers_with_experts(draw)
    draw.switches("use_sliding_window")
    draw.maybe(sliding_window=[5])
    _olmo2(draw)


def _qwen3_5(draw):
    draw.always(head_dim=[16], linear_key_head_dim=[4, 6], linear_value_head_dim=[5, 8])
    draw.always(linear_num_key_heads=[1, 2], linear_num_value_heads=[2, 6])
    draw.maybe(linear_conv_kernel_dim=[2, 3], full_attention_interval=[1, 2])
    draw.switches("attention_bias")
    draw.for_each_layer("layer_types", FULL, LINEAR)
    draw.rope(("default", "yarn"), draw.rng.choice([None, 0.5, 1.0]))


def _qwen3_5_moe(draw):
    draw.experts("num_experts", moe_intermediate_size=[12], shared_expert_intermediate_size=[10])
    _qwen3_5(draw)


def _qwen3_next(draw):
    _some_layers_with_experts(draw)
    _qwen3_5_moe(draw)


def _phi3(draw):
    draw.config.pop("head_dim", None)
    draw.maybe(sliding_window=[None, 7], **{ORIGINAL: [TRAINED, 4 * TRAINED]})
    draw.rope(("default", "longrope", "longrope", "su"), draw.rng.choice([None, 0.75]))


def _smollm3(draw):
    _windows_on_request(draw)
    draw.for_each_layer("no_rope_layers", 0, 1)
    draw.maybe(no_rope_layer_interval=[2, 3])
    _llama(draw)


def _gemma(draw):
    draw.always(head_dim=[8, 12], sliding_window=[1, 6])
    draw.maybe(query_pre_attn_scalar=[3, 8], hidden_activation=ACTIVATIONS)
    draw.maybe(attn_logit_softcapping=[None, 1.5], final_logit_softcapping=[None, 2.0])
    draw.switches("attention_bias")
    draw.for_each_layer("layer_types", SLIDING, FULL)


def _gemma2(draw):
    _gemma(draw)
    draw.rope()


def _gemma3(draw):
    _gemma(draw)
    draw.maybe(sliding_window_pattern=[2, 3], rope_theta=[300.0], rope_local_base_freq=[20.0])
    kinds = ("default", "linear", "yarn")
    by_type = {x: draw.scaling(kinds) | {"rope_theta": 70.0} for x in (FULL, SLIDING)}
    draw.config |= draw.rng.choice(
        [{"rope_scaling": draw.scaling(kinds)}, {"rope_parameters": by_type}]
    )


def _granite(draw):
    draw.maybe(embedding_multiplier=[3], attention_multiplier=[0.125], logits_scaling=[4.0])
    draw.maybe(residual_multiplier=[0.22])
    _llama(draw)


def _granite_moe(draw):
    draw.experts("num_local_experts")
    _granite(draw)


def _granite4(draw):
    _granite_moe(draw)
    draw.always(layer_types=[["attention"] * LAYERS, [FULL] * LAYERS], mamba_n_heads=[4])
    draw.always(shared_intermediate_size=[20])
    draw.maybe(position_embedding_type=["rope", "rope", "nope"], num_local_experts=[0])


def _gpt_oss(draw):
    draw.always(head_dim=[8, 12], sliding_window=[1, 6])
    draw.experts(draw.rng.choice(["num_experts", "num_local_experts"]))
    draw.maybe(swiglu_limit=[0.5], swiglu_alpha=[1.0])
    draw.for_each_layer("layer_types", SLIDING, FULL)
    _olmo2(draw)


DRAWS = {
    "llama": _llama,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitemoehybrid": _granite4,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "smollm3": _smollm3,
}


def random_config(model_type, rng):
    """Returns the content of a config.json, as a publisher might have written it."""
    draw = Draw(rng)
    draw.config = {"model_type": model_type, "num_hidden_layers": LAYERS, "vocab_size": 64}
    draw.config |= {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4}
    draw.config |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    draw.always(num_key_value_heads=[1, 2, 4])
    draw.maybe(head_dim=[8, 12], rms_norm_eps=[0.01], hidden_act=ACTIVATIONS)
    draw.maybe(max_position_embeddings=[64, 200])
    draw.switches("tie_word_embeddings")
    DRAWS[model_type](draw)
    return copy.deepcopy(draw.config)
