"""The folders of tiny language models."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fuzz.mutators import Files
from kernweave.ir.dtypes import FLOAT8

_WIDTH, _VOCABULARY = 8, 12
_COMMON = {"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 4, "head_dim": 4}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
_ROPE = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "rope_scaling": _ROPE, "rope_theta": 1e4}
_HYBRID = {
    "model_type": "qwen4_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_count": 2,
    "hc_lowrank": 2,
    "rms_norm_eps": 1e-6,
    "indexer_n_heads": 2,
    "indexer_head_dim": 4,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "linear_conv_kernel_dim": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 2,
}
_NGRAMS = {
    "model_type": "qwen4_exp_text",
    **dict.fromkeys(["num_experts", "num_experts_per_tok", "indexer_kv_heads"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 4),
    "ple_layer_ids": [1],
    "heads_per_ngram": 1,
    "eos_token_id": 2,
    "make_ngram_vocab_size_divisible_by": 4,
}
_MLP = {"mlp.gate_proj": (4, 8), "mlp.up_proj": (4, 8), "mlp.down_proj": (8, 4)}
_CACHED = {"self_attn.k_proj": (4, 8), "self_attn.v_proj": (4, 8), "self_attn.o_proj": (8, 8)}
_TEMPLATE = """{% for m in messages %}{% if m["role"] == "user" %}{{ m.content | trim }}{% endif %}
{% for n in range(2) %}{{ " a" * 2 ** n }}{% endfor %}{% endfor %}{{ eos_token }}"""

Shapes = dict[str, tuple[int, ...]]


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _llama_shapes() -> Shapes:
    norms = {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    layer: Shapes = {"self_attn.q_proj": (8, 8), **_CACHED, **_MLP, **norms}
    return {"norm": (8,), **_within("layers.0", layer)}


def _hybrid_shapes() -> Shapes:
    mixer: Shapes = {"hc_norm": (16,), "input_mix_weight_down": (2, 16)}
    mixer["input_mix_weight_up"] = (16, 2)
    common: Shapes = dict(_MLP)
    for kind in ("attn", "mlp"):
        common |= _within(f"{kind}_hyper_connection", mixer | {"block_inject_weight": (2, 16)})
    linear: Shapes = {"in_proj_qkv": (8, 8), "in_proj_z": (4, 8), "conv1d": (8, 1, 2)}
    linear |= {"in_proj_a": (2, 8), "in_proj_b": (2, 8), "norm": (2,), "out_proj": (8, 4)}
    linear |= {"A_log": (2,), "dt_bias": (2,)}
    sparse: Shapes = {"q_proj": (16, 8), "q_norm": (4,), "k_norm": (4,)}
    sparse |= _within(
        "indexer", {"index_qk_proj": (12, 8), "q_layernorm": (4,), "k_layernorm": (4,)}
    )
    return {
        **_within("hyper_connection_mixer", mixer),
        **_within("layers.0", common | _within("linear_attn", linear)),
        **_within("layers.1", common | _CACHED | _within("self_attn", sparse)),
    }


def _weights(shapes: Shapes) -> dict[str, np.ndarray]:
    rng, shapes = np.random.default_rng(0), shapes | {"embed_tokens": (_VOCABULARY, _WIDTH)}
    return {
        f"model.{name}" + ".weight" * (not name.endswith(("A_log", "dt_bias"))): rng.random(
            shape, np.float32
        )
        for name, shape in shapes.items()
    }


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()


def _config(own: dict[str, Any]) -> Files:
    return {"config.json": _json({**_COMMON, "tie_word_embeddings": True, **own})}


def hybrid() -> Files:
    weights = safetensors.numpy.save(_weights(_hybrid_shapes()))
    return _config(_HYBRID) | {"model.safetensors": weights}


def _with_ngrams() -> Files:
    shapes = {name: shape for name, shape in _hybrid_shapes().items() if ".mlp." not in name}
    mixture: Shapes = {"mlp.gate": (1, 8), "mlp.shared_expert_gate": (1, 8)}
    for expert in ("mlp.experts.0", "mlp.shared_expert"):
        mixture |= {name.replace("mlp", expert): shape for name, shape in _MLP.items()}
    ngrams: Shapes = {"key_proj": (16, 8), "value_proj": (8, 8), "conv1d": (16, 1, 4)}
    ngrams |= dict.fromkeys(["norm_key", "norm_query", "norm_conv"], (16,))
    ngrams |= {f"ple_embedding.ngram_embedding.shard_{n}": (4, 4) for n in (0, 1)}
    shapes |= _within("layers.0", mixture | _within("ple", ngrams)) | _within("layers.1", mixture)
    weights, module = _weights(shapes), "model.layers.0.ple.ple_embedding"
    weights[f"{module}.layer_multipliers"] = np.array([3, 5, 7])
    weights[f"{module}.ngram_heads_vocab_sizes"] = np.array([3, 5])
    weights[f"{module}.ngram_heads_offsets"] = np.array([0, 3])
    return _config(_HYBRID | _NGRAMS) | {"model.safetensors": safetensors.numpy.save(weights)}


def _quantised(settings: dict[str, Any], tensors: dict[str, np.ndarray]) -> Files:
    """Returns a model whose one quantised matrix, of 8 by 32, these tensors hold."""
    wide: Shapes = {f"layers.0.mlp.{kind}_proj": (32, 8) for kind in ("gate", "up")}
    weights, module = _weights(_llama_shapes() | wide), "model.layers.0.mlp.down_proj"
    del weights[f"{module}.weight"]
    weights |= {f"{module}.{name}": x for name, x in tensors.items()}
    config = _config(_LLAMA | {"intermediate_size": 32, "quantization_config": settings})
    return config | {"model.safetensors": safetensors.numpy.save(weights)}


def _quantised_models() -> list[Files]:
    words, order = partial(np.ones, dtype="i4"), np.arange(32, dtype="i4") % 2
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": True}
    by_columns = {"qzeros": words((2, 1)), "scales": np.ones((2, 8), "f2")}
    scheme = {"num_bits": 4, "group_size": 16, "symmetric": False, "actorder": "group"}
    compressed: dict[str, Any] = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    packed = {"weight_packed": words((8, 4)), "weight_zero_point": words((1, 2))}
    packed |= {"weight_scale": np.ones((8, 2), "f2"), "weight_g_idx": order}
    floats = {"weight": np.ones((8, 32), FLOAT8), "weight_scale_inv": np.ones((2, 2), "f4")}
    return [
        _quantised(gptq, by_columns | {"qweight": words((4, 8)), "g_idx": order}),
        _quantised(gptq | {"quant_method": "awq"}, by_columns | {"qweight": words((32, 1))}),
        _quantised(compressed | {"config_groups": {"all": {"weights": scheme}}}, packed),
        _quantised({"quant_method": "fp8", "weight_block_size": [4, 16]}, floats),
    ]


def decoders_and_weights() -> list[Files]:
    weights = _weights(_llama_shapes())
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    shards = {
        file: safetensors.numpy.save({x: weights[x] for x in homes if homes[x] == file})
        for file in homes.values()
    }
    index = {"model.safetensors.index.json": _json({"weight_map": homes})}
    whole = {"model.safetensors": safetensors.numpy.save(weights)}
    plain = [_config(_LLAMA) | whole, _config(_LLAMA) | index | shards, hybrid()]
    return [*plain, _with_ngrams(), *_quantised_models()]


def tokenizers_and_templates() -> list[Files]:
    vocabulary = {token: number for number, token in enumerate(["?", "a", "b", "ab", "▁", "▁a"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("▁", "a")], unk_token="?"))
    tokenizer.normalizer = normalizers.Replace("c", "b")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<end> $A", special_tokens=[("<end>", len(vocabulary))]
    )
    common = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "generation_config.json": _json({"eos_token_id": [1, 2]}),
    }
    listed = [{"name": "default", "template": _TEMPLATE}]
    settings = {"eos_token": {"content": "<end>"}, "chat_template": listed}
    apart = {"chat_template.jinja": _TEMPLATE.encode()}
    apart["special_tokens_map.json"] = _json({"eos_token": "<end>"})
    apart["added_tokens.json"] = _json({"<|a|>": 7})
    listed_token = {"content": "<|a|>", "lstrip": True, "normalized": False, "special": False}
    switches = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "add_prefix_space": True,
        "split_special_tokens": False,
        "clean_up_tokenization_spaces": True,
        "added_tokens_decoder": {"6": {"content": "<end>", "special": True}, "7": listed_token},
        "additional_special_tokens": ["<b>"],
        "extra_special_tokens": {"image_token": "<i>"},
        "chat_control_tokens": ["<|a|>"],
    }
    return [
        common | {"tokenizer_config.json": _json(settings)},
        apart | common,
        {"tokenizer_config.json": _json(settings | switches)} | common,
    ]
