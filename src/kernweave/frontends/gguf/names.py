"""Gives the GGUF name of each tensor of a checkpoint, and says which tensors may be fused."""

from __future__ import annotations

import re

import gguf

_IN_LAYER = re.compile(r"(mtp\.)?layers\.(\d+)\.(.*)")
_CONNECTION = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_HEAD_MODULES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    **{f"hyper_connection_mixer.{x}": f"nextn.hc_head_{y}" for x, y in _CONNECTION.items()},
}
# The names that the package's map lacks, since the converter renames them first or is newer.
_WITHIN_LAYER = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "ple.key_proj.weight": "ple_key.weight",
    "ple.value_proj.weight": "ple_value.weight",
    **{
        f"ple.{x}.weight": f"ple_{x}.weight"
        for x in ("norm_key", "norm_query", "norm_conv", "conv1d")
    },
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.indexer.index_qk_proj.weight": "indexer.qk_proj.weight",
    "self_attn.indexer.q_layernorm.weight": "indexer.q_norm.weight",
    "self_attn.indexer.k_layernorm.weight": "indexer.k_norm.weight",
    **{
        f"mlp.experts.{kind}_proj{ending}": f"ffn_{kind}_exps.{part}"
        for kind in ("gate", "up", "down", "gate_up")
        for ending, part in (("", "weight"), ("_bias", "bias"))
    },
    **{
        f"{block}_hyper_connection.{module}.weight": f"hc_{short}_{part}.weight"
        for block, short in (("attn", "attn"), ("mlp", "ffn"))
        for module, part in _CONNECTION.items()
    },
}
_OUTSIDE = {
    f"hyper_connection_mixer.{x}.weight": f"output_hc_{y}.weight" for x, y in _CONNECTION.items()
}
_NAMED_LIKE = {"qwen3next": "qwen35moe", "qwen4exp": "qwen35moe"}

# A file has either one of these tensors, or its parts, whose rows it holds one after another.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),  # In this one the two take turns, a key head at a time.
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


class Names:
    """Translates names for one model. A multi-token head is stored after its `layers` layers."""

    def __init__(self, architecture: str, layers: int) -> None:
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._map = gguf.TensorNameMap(known[_NAMED_LIKE.get(architecture, architecture)], 1)
        self._layers = layers

    def _mapped(self, name: str) -> str | None:
        found = (self._map.get_name(x, (".weight", ".bias")) for x in (f"model.{name}", name))
        return next(filter(None, found), None)

    def stored(self, name: str) -> str | None:
        """Returns the name that a file gives a tensor, if its architecture has such a tensor."""
        if found := _IN_LAYER.fullmatch(name):
            number, rest = int(found[2]) + self._layers * bool(found[1]), found[3]
            inner = _WITHIN_LAYER.get(rest) or self._mapped(f"layers.0.{rest}")
            return inner and f"blk.{number}.{inner.removeprefix('blk.0.')}"
        if name.startswith("mtp."):
            module = _HEAD_MODULES.get(name.removeprefix("mtp.").removesuffix(".weight"))
            return module and f"blk.{self._layers}.{module}.weight"
        return _OUTSIDE.get(name) or self._mapped(name)
