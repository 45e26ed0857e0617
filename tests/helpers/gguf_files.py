"""Converts a tiny transformers model to GGUF, with the changes that llama.cpp's converter makes."""

import re

import gguf
import numpy as np

from fuzz.gguf_mutator import gguf_bytes

# Each pattern that matches a tensor's name is applied, in this order.
_NAMES = [
    (r"^model\.", ""),
    (r"^layers", "blk"),
    (r"^embed_tokens", "token_embd"),
    (r"^lm_head", "output"),
    (r"^norm", "output_norm"),
    (r"^hyper_connection_mixer\.", "output_hc_"),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"(?<=_)hc_(?=norm)|input_mix_weight_|block_(?=inject)|(?<=inject)_weight", ""),
    (r"self_attn\.indexer\.(.)_layernorm", r"indexer.\1_norm"),
    (r"self_attn\.indexer\.index_", "indexer."),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(\w+)_proj", r"attn_\1"),
    (r"self_attn\.sinks", "attn_sinks.weight"),
    (r"self_attn\.", "attn_"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"pre_feedforward_layernorm", "ffn_norm"),
    (r"post_feedforward_layernorm", "post_ffw_norm"),
    (r"block_sparse_moe", "mlp"),
    (r"mlp\.(gate|router)\.", "ffn_gate_inp."),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.shared_expert\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"shared_mlp\.input_linear", "ffn_gate_up_shexp"),
    (r"shared_mlp\.output_linear", "ffn_down_shexp"),
    (r"mlp\.experts\.(\w+)_proj_bias", r"ffn_\1_exps.bias"),
    (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
    (r"mlp\.(?:gate_(?=up))?(\w+)_proj", r"ffn_\1"),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.in_proj_ba", "ssm_ba"),
    (r"linear_attn\.in_proj_b", "ssm_beta"),
    (r"linear_attn\.in_proj_a", "ssm_alpha"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"linear_attn\.(\w+?)(_proj)?\.", r"ssm_\1."),
]
_LIKE_LLAMA = ("llama", "granite", "granitemoe", "smollm3")
_TILED = ("qwen35", "qwen35moe", "qwen4exp")
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def _tiled(x, config, width, axis=0):
    """The last value heads along the axis take turns among the key heads."""
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    order = np.arange(x.shape[axis])
    values = order[-heads * width :].reshape(groups, -1, width)
    order[-heads * width :] = values.swapaxes(0, 1).flatten()
    return x.take(order, axis)


def _changed(architecture, config, name, x):
    """Yields the tensors that the converter makes of one."""
    kind = name.split(".", 2)[-1].split(".")[0] if name.startswith("blk") else name.split(".")[0]
    if architecture in _LIKE_LLAMA and kind in ("attn_q", "attn_k"):
        x = x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    adds_one = architecture in (*_TILED, "qwen3next", "gemma2", "gemma3")
    if adds_one and name.endswith("norm.weight") and kind != "ssm_norm":
        x = x + 1
    if kind == "ssm_a":
        x = -np.exp(x)
    if architecture in _TILED and kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        x = _tiled(x, config, 1)
    if architecture in _TILED and kind in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
        x = _tiled(x, config, config.linear_value_head_dim, int(kind == "ssm_out"))
    if architecture == "gpt-oss" and kind.endswith("exps") and x.ndim == 3:
        x = x.swapaxes(1, 2)
    if kind == "attn_qkvz":
        key, heads = (
            config.linear_key_head_dim,
            x.reshape(config.linear_num_key_heads, -1, x.shape[1]),
        )
        parts = np.split(heads, [key, 2 * key, key + heads.shape[1] // 2], 1)
        *qkv, z = (part.reshape(-1, x.shape[1]) for part in parts)
        yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield name.replace("qkvz", "gate"), z
    elif "gate_up" in kind:
        halves = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else np.split(x, 2, -2)
        yield from zip((name.replace("gate_up", y) for y in ("gate", "up")), halves, strict=True)
    elif "qk_proj" in name:
        yield name.replace("qk_", "q_"), x[: -config.indexer_head_dim]
        yield name.replace("qk_", "k_"), x[-config.indexer_head_dim :]
    else:
        yield name, x.squeeze()


def tensors_of(model, architecture):
    tensors = {}
    for name, value in model.named_parameters():
        for pattern, new in _NAMES:
            name = re.sub(pattern, new, name)
        if architecture in (*_LIKE_LLAMA, "qwen2", "qwen3", "qwen3moe", "phi3"):
            name = name.replace("post_attention_norm", "ffn_norm")
        tensors |= _changed(architecture, model.config, name, value.detach().numpy())
    return tensors


def fused(tensors, whole, *parts):
    """Joins the rows of some tensors, in each layer that has them."""
    for name in [x for x in tensors if f".{parts[0]}." in x]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = np.concatenate(pieces, max(pieces[0].ndim - 2, 0))


def save_gguf(path, config, architecture, keys, tensors, kind="F32", floats="inp"):
    """Stores each matrix as that type, if its rows allow it and `floats` is not in its name."""
    own = {key: getattr(config, name) for key, name in _KEYS.items() if hasattr(config, name)}
    own = {f"{architecture}.{key}": value for key, value in (own | keys).items()}
    kind = gguf.GGMLQuantizationType[kind]
    stored = {
        name: (gguf.quants.quantize(np.ascontiguousarray(x), kind), kind)
        if x.ndim > 1 and x.shape[-1] % 32 == 0 and not name.endswith("bias") and floats not in name
        else (np.ascontiguousarray(x, np.float32), None)
        for name, x in tensors.items()
    }
    path.write_bytes(gguf_bytes({"general.architecture": architecture, **own}, stored))
    return path
