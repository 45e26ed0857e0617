"""Tiny GGUF files: dense, hybrid and split, with both kinds of tokenizer."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np

from fuzz.gguf_mutator import Tensors, gguf_bytes
from fuzz.mutators import Files

Shapes = dict[str, tuple[int, ...]]

_SIZES = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
_SIZES |= {"attention.head_count": 2, "attention.head_count_kv": 1}
_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
SENTENCEPIECE: dict[str, Any] = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0x63>", "a", "b", "▁", "▁a"],
    "tokenizer.ggml.token_type": [2, 3, 3, 6, 1, 1, 1, 1],
    "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, -3.0, -4.0, -2.0, -1.0],
    "tokenizer.chat_template": _TEMPLATE,
}
_BYTE_LEVEL: dict[str, Any] = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": ["a", "b", "c", "Ġ", "Ġa", "<b>", "<|im_end|>", "[PAD7]"],
    "tokenizer.ggml.token_type": [1, 1, 1, 1, 1, 4, 3, 5],
    "tokenizer.ggml.merges": ["Ġ a"],
    "tokenizer.ggml.bos_token_id": 6,
    "tokenizer.ggml.eos_token_id": 6,
    "tokenizer.chat_template": _TEMPLATE,
}
_ATTENTION: Shapes = {"attn_k": (16, 32), "attn_v": (16, 32), "attn_output": (32, 32)}


def _keys(architecture: str, own: dict[str, Any]) -> dict[str, Any]:
    sizes = _SIZES | own | {"attention.layer_norm_rms_epsilon": 1e-5}
    named = {f"{architecture}.{key}": value for key, value in sizes.items()}
    return {"general.architecture": architecture, **named}


def _tensors(*layers: Shapes) -> dict[str, tuple[np.ndarray, Any]]:
    shapes: Shapes = {"token_embd": (8, 32), "output_norm": (32,)}
    shapes |= {f"blk.{n}.{name}": x for n, layer in enumerate(layers) for name, x in layer.items()}
    rng, kind, tensors = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_0, {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / 4
        values = -abs(values) if name.endswith("ssm_a") else values
        is_matrix = len(shape) > 1 and shape[-1] == 32
        stored = (gguf.quants.quantize(values, kind), kind) if is_matrix else (values, None)
        tensors[name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"] = stored
    return tensors


def llama() -> tuple[dict[str, Any], dict[str, tuple[np.ndarray, Any]]]:
    layer: Shapes = dict.fromkeys(["attn_q", "ffn_gate", "ffn_up", "ffn_down"], (32, 32))
    tensors = _tensors(layer | _ATTENTION | {"attn_norm": (32,), "ffn_norm": (32,)})
    tensors["rope_freqs.weight"] = np.arange(1, 9, dtype=np.float32), None
    return _keys("llama", {"rope.freq_base": 1e4, "rope.dimension_count": 16}), tensors


def _hybrid() -> tuple[dict[str, Any], Tensors]:
    common: Shapes = {"attn_norm": (32,), "post_attention_norm": (32,), "ffn_gate_inp": (2, 32)}
    common |= {"ffn_gate_up_exps": (2, 64, 32), "ffn_down_exps": (2, 32, 32)}
    common |= {f"ffn_{x}_shexp": (32, 32) for x in ("gate", "up", "down")}
    common["ffn_gate_inp_shexp"] = (32,)
    linear: Shapes = {"attn_qkv_gate": (72, 32), "ssm_beta_alpha": (8, 32), "ssm_conv1d": (40, 2)}
    linear |= {"ssm_a": (4,), "ssm_dt.bias": (4,), "ssm_norm": (8,), "ssm_out": (32, 32)}
    full = _ATTENTION | {"attn_q": (64, 32), "attn_q_norm": (16,), "attn_k_norm": (16,)}
    own: dict[str, Any] = {"block_count": 2, "attention.recurrent_layers": [True, False]}
    own |= {"expert_count": 2, "expert_used_count": 1, "rope.dimension_count": 4}
    own |= {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32}
    own |= {"ssm.conv_kernel": 2, "ssm.state_size": 2, "ssm.group_count": 2}
    own |= {"ssm.time_step_rank": 4, "ssm.inner_size": 32}
    own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}
    return _keys("qwen35moe", own), _tensors(common | linear, common | full)


def split(keys: dict[str, Any], tensors: Tensors, count: int) -> Files:
    files = {}
    for number in range(count):
        own = {"split.no": number, "split.count": count, "split.tensors.count": len(tensors)}
        share = dict(list(tensors.items())[number::count])
        name = f"model-{number + 1:05}-of-{count:05}.gguf"
        files[name] = gguf_bytes(own if number else keys | own, share)
    return files


def models() -> list[Files]:
    (keys, tensors), (hybrid_keys, hybrid_tensors) = llama(), _hybrid()
    return [
        {"model.gguf": gguf_bytes(keys | SENTENCEPIECE, tensors)},
        {"model.gguf": gguf_bytes(hybrid_keys | _BYTE_LEVEL, hybrid_tensors)},
        split(keys | _BYTE_LEVEL, tensors, 2),
    ]
