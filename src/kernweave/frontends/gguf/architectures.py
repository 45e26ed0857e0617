"""Turns each architecture's metadata back into the config.json that describes the same model.

Where a file leaves something out, the default is llama.cpp's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from kernweave.frontends.gguf.metadata import Metadata
from kernweave.support.errors import UnsupportedError

Config = dict[str, Any]

_YARN_OPTIONS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}


class Architecture(NamedTuple):
    """How to read a config, and what llama.cpp's converter does to the tensors."""

    config: Callable[[Metadata], Config]
    pairs_neighbours: bool = False  # Q and K have their rotated pairs side by side.
    norms_plus_one: bool = False  # A norm's gain has the 1 added that the checkpoint leaves out.
    tiles_value_heads: bool = False  # DeltaNet's value heads take turns among the key heads.


def _head_width(m: Metadata) -> int:
    usual = max(m.size("embedding_length") // m.size("attention.head_count"), 1)
    width = m.size("attention.key_length", usual)
    if m.size("attention.value_length", usual) != width:
        problem = f"values of another width than the keys' {width} are not supported"
        m.field("attention.value_length", usual).fail(problem, UnsupportedError)
    return width


def _scaled_frequencies(m: Metadata, rotated: int) -> Config | None:
    """Returns the options for tensors that divide each frequency, if the file has those."""
    longest = m.size("context_length")
    if "rope_freqs.weight" in m.tensors:
        short = long = m.vector("rope_freqs.weight", rotated // 2)
    elif "rope_factors_short.weight" in m.tensors:
        short, long = (
            m.vector(f"rope_factors_{x}.weight", rotated // 2) for x in ("short", "long")
        )
        longest = m.size("rope.scaling.original_context_length", longest)
    else:
        return None
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": longest,
        "attention_factor": m.number("rope.scaling.attn_factor", 1),
    }


def _rope_scaling(m: Metadata, rotated: int) -> Config:
    kind = m.field("rope.scaling.type", "linear")
    if kind.text() not in ("none", "linear", "yarn", "longrope"):
        kind.fail(f"{kind.value!r} is not supported", UnsupportedError)
    given = m.number("rope.scaling.factor", m.number("rope.scale_linear", 1))
    factor = 1 if kind.value == "none" else given or 1
    if listed := _scaled_frequencies(m, rotated):
        if factor != 1 or kind.value == "yarn":
            kind.fail("scaling on top of a tensor of factors is not supported", UnsupportedError)
        return listed
    if kind.value == "longrope":
        kind.fail("it needs the tensor 'rope_factors_short.weight'")
    if kind.value != "yarn":
        return (
            {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
        )
    trained = m.size("rope.scaling.original_context_length", m.size("context_length"))
    options = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    if "rope.scaling.attn_factor" in m:
        usual = 1 + 0.1 * math.log(max(factor, 1))
        options["attention_factor"] = usual * m.number("rope.scaling.attn_factor")
    keys = {name: f"rope.scaling.{key}" for key, name in _YARN_OPTIONS.items()}
    return options | {name: m.field(key).value for name, key in keys.items() if key in m}


def _rope(m: Metadata) -> Config:
    width = _head_width(m)
    rotated = m.size("rope.dimension_count", width)
    if rotated % 2 or rotated > width:
        m.field("rope.dimension_count", width).expect(f"an even number, at most {width}")
    # The share is rounded up, because its product with the width is rounded down.
    share = 1 if rotated == width else (rotated + 0.5) / width
    options = {"rope_theta": m.number("rope.freq_base", 1e4), "partial_rotary_factor": share}
    return options | _rope_scaling(m, rotated)


def _has_tensor(m: Metadata, *endings: str) -> bool:
    return any(name.endswith(endings) for name in m.tensors)


def _common(m: Metadata, model_type: str) -> Config:
    heads = m.size("attention.head_count")
    config = {
        "model_type": model_type,
        "vocab_size": m.tensors["token_embd.weight"].shape[0],
        "hidden_size": m.size("embedding_length"),
        "num_hidden_layers": m.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": m.size("attention.head_count_kv", heads),
        "head_dim": _head_width(m),
        "max_position_embeddings": m.size("context_length"),
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(m),
        "tie_word_embeddings": "output.weight" not in m.tensors,
        "attention_bias": _has_tensor(m, "attn_q.bias", "attn_qkv.bias"),
        "mlp_bias": _has_tensor(m, "ffn_down.bias"),
    }
    if m.field("feed_forward_length", 0).value:  # A mixture of experts may leave it out.
        config["intermediate_size"] = m.size("feed_forward_length")
    return config


def _experts(m: Metadata, count_name: str = "num_experts") -> Config:
    return {count_name: m.size("expert_count"), "num_experts_per_tok": m.size("expert_used_count")}


def _windows(m: Metadata, period: int, usual: int = 0) -> Config:
    """Returns the options of a model in which all layers slide but the last of each period."""
    if not (window := m.field("attention.sliding_window", usual).integer(0)):
        return {"layer_types": ["full_attention"] * m.layers}
    sliding = m.pattern("attention.sliding_window_pattern", period)
    kinds = ["sliding_attention" if x else "full_attention" for x in sliding]
    return {"sliding_window": window, "layer_types": kinds}


def _llama(m: Metadata) -> Config:
    """Mistral's files are of this architecture too. They do not say if the model has a window."""
    if m.field("expert_count", 0).value:
        return _common(m, "mixtral") | _experts(m, "num_local_experts") | {"sliding_window": None}
    return _common(m, "llama")


def _qwen_experts(m: Metadata) -> Config:
    width = m.size("expert_feed_forward_length")
    return _experts(m) | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _gemma(m: Metadata, model_type: str, cap: float, largest: int) -> Config:
    """The file lacks the scale of attention, which is the usual one in all sizes but the largest.

    Like llama.cpp, this tells that size by its number of layers, `largest`.
    """
    config = _common(m, model_type)
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": share if m.layers == largest else config["head_dim"],
        "final_logit_softcapping": m.number("final_logit_softcapping", cap) or None,
    }


def _gemma2(m: Metadata) -> Config:
    cap = {"attn_logit_softcapping": m.number("attn_logit_softcapping", 50) or None}
    return _gemma(m, "gemma2", cap=30, largest=46) | _windows(m, 2, 4096) | cap


def _gemma3(m: Metadata) -> Config:
    m.field("attn_logit_softcapping", 0)  # Gemma 3 ignores it.
    local = {"rope_type": "default", "rope_theta": m.number("rope.freq_base_swa", 1e4)}
    ropes = {"rope_parameters": {"full_attention": _rope(m), "sliding_attention": local}}
    return _gemma(m, "gemma3_text", cap=0, largest=62) | _windows(m, 6) | ropes


def _phi3(m: Metadata) -> Config:
    config = _common(m, "phi3")
    trained = m.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = m.field("attention.sliding_window", 0).integer(0) or None
    return config | {"original_max_position_embeddings": trained, "sliding_window": window}


def _granite(m: Metadata) -> Config:
    """Granite 4 has this architecture too, if all its layers have attention."""
    if not (rotates := m.field("rope.scaling.finetuned", True)).flag():
        rotates.fail("a Granite without rotary embeddings is not supported", UnsupportedError)
    config = _common(m, "granite")
    shared = m.field("expert_shared_feed_forward_length", 0).integer(0)
    if m.field("expert_count", 0).value:
        config |= _experts(m, "num_local_experts") | {"model_type": "granitemoe"}
        if shared:
            config |= {"model_type": "granitemoehybrid", "shared_intermediate_size": shared}
            config |= {"layer_types": ["attention"] * m.layers, "position_embedding_type": "rope"}
    elif shared:
        config["intermediate_size"] = shared
    # Granite 4 gives the sizes of the Mamba layers that it lacks.
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        m.field(f"ssm.{key}", 0)
    return config | {
        "logits_scaling": m.number("logit_scale"),
        "residual_multiplier": m.number("residual_scale", 0) or 1,
        "embedding_multiplier": m.number("embedding_scale", 0) or 1,
        "attention_multiplier": m.number("attention.scale", 0) or config["head_dim"] ** -0.5,
    }


def _smollm3(m: Metadata) -> Config:
    rotates = m.pattern("attention.rope_pattern", 4)
    return _common(m, "smollm3") | {"no_rope_layers": [*map(int, rotates)]}


def _gpt_oss(m: Metadata) -> Config:
    config = _common(m, "gpt_oss") | _experts(m, "num_local_experts")
    return config | _windows(m, 2) | {"intermediate_size": m.size("expert_feed_forward_length")}


def _hybrid(m: Metadata, model_type: str, attention: str = "full_attention") -> Config:
    """Returns the options of a model with DeltaNet layers."""
    recurrent = m.pattern("attention.recurrent_layers", m.size("full_attention_interval", 4))
    value_heads = m.size("ssm.time_step_rank")
    if m.size("ssm.inner_size") % value_heads:
        m.field("ssm.inner_size").expect(f"a multiple of the {value_heads} value heads")
    return _common(m, model_type) | {
        "layer_types": ["linear_attention" if x else attention for x in recurrent],
        "linear_conv_kernel_dim": m.size("ssm.conv_kernel"),
        "linear_key_head_dim": m.size("ssm.state_size"),
        "linear_num_key_heads": m.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": m.size("ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": m.blocks - m.layers,
    }


def _with_shared_expert(m: Metadata) -> Config:
    width = m.size("expert_shared_feed_forward_length")
    return _qwen_experts(m) | {"shared_expert_intermediate_size": width}


def _qwen35_moe(m: Metadata) -> Config:
    """Qwen3-Next differs from it only in fusing projections, which the converter undoes."""
    return _hybrid(m, "qwen3_5_moe_text") | _with_shared_expert(m)


def _ngrams(m: Metadata) -> Config:
    """Returns the settings of n-gram embeddings, with the constants that a checkpoint stores."""
    if "ple.layers" not in m:
        return {}
    if len(layers := m.field("ple.layers").elements()) != 1:
        m.field("ple.layers").expect("one layer")
    longest, each = m.size("ple.ngram_size"), m.size("ple.heads_per_ngram")
    heads, width = (longest - 1) * each, m.size("embedding_length_per_layer_input")
    table = m.tensors.get(name := "per_layer_token_embd.weight")
    if table is None or table.shape[1:] != (width,):
        m.field("ple.layers").fail(f"it calls for a tensor {name!r} with rows of {width}")

    def integers(key: str, count: int) -> list[int]:
        numbers = [x.integer(0) for x in m.field(f"ple.{key}").elements()]
        if len(numbers) != count or max(numbers, default=0) >> 63:
            m.field(f"ple.{key}").expect(f"{count} numbers below 2**63")
        return numbers

    return {
        "ple_layer_ids": [layers[0].integer(0) + 1],
        "ple_embed_dim": heads * width,
        "ple_conv_kernel_size": m.size("ple.conv_kernel"),
        "ngram_size": longest,
        "heads_per_ngram": each,
        "eos_token_id": m.field("ple.eos_token_id").integer(0),
        "ngram_table": name,
        "layer_multipliers": integers("layer_multipliers", longest),
        "ngram_heads_vocab_sizes": integers("head_vocab_sizes", heads),
        "ngram_heads_offsets": integers("head_offsets", heads),
    }


def _qwen4_exp(m: Metadata) -> Config:
    config = _hybrid(m, "qwen4_exp_text", "indexed_attention") | _with_shared_expert(m)
    layers = zip(m.for_each_layer("attention.compress_ratios"), config["layer_types"], strict=True)
    ratios = {ratio.integer(1) for ratio, kind in layers if kind == "indexed_attention"}
    if len(ratios) != 1:
        m.field("attention.compress_ratios").expect("one ratio for all layers with attention")
    config |= _ngrams(m)
    return config | {
        "output_gate_type": "sigmoid",
        "hc_count": m.size("hyper_connection.count"),
        "hc_lowrank": m.size("hyper_connection.low_rank"),
        "indexer_n_heads": m.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": m.size("attention.indexer.key_length"),
        "indexer_budget": m.size("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_neighbours=True),
    "qwen2": Architecture(lambda m: _common(m, "qwen2")),
    "qwen3": Architecture(lambda m: _common(m, "qwen3")),
    "qwen3moe": Architecture(lambda m: _common(m, "qwen3_moe") | _qwen_experts(m)),
    "qwen3next": Architecture(_qwen35_moe, norms_plus_one=True),
    "qwen35": Architecture(
        lambda m: _hybrid(m, "qwen3_5_text"), norms_plus_one=True, tiles_value_heads=True
    ),
    "qwen35moe": Architecture(_qwen35_moe, norms_plus_one=True, tiles_value_heads=True),
    "qwen4exp": Architecture(_qwen4_exp, norms_plus_one=True, tiles_value_heads=True),
    "gemma2": Architecture(_gemma2, norms_plus_one=True),
    "gemma3": Architecture(_gemma3, norms_plus_one=True),
    "phi3": Architecture(_phi3),
    "olmo2": Architecture(lambda m: _common(m, "olmo2")),
    "granite": Architecture(_granite, pairs_neighbours=True),
    "granitemoe": Architecture(_granite, pairs_neighbours=True),
    "smollm3": Architecture(_smollm3, pairs_neighbours=True),
    "gpt-oss": Architecture(_gpt_oss),
}
