"""Each architecture's GGUF file against the transformers model that it was converted from."""

import numpy as np
import pytest
import torch
import transformers

from kernweave.frontends.decoder.caches import blank_feeds
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.ir.builder import Builder
from kernweave.ir.interpreter import interpret, static_value
from tests.helpers.checks import optimised, products_in, stored_bytes
from tests.helpers.gguf_files import fused, save_gguf, tensors_of
from tests.helpers.language_models import assert_logits, reference_logits
from tests.helpers.nets import graph_of

TOKENS = np.random.default_rng(0).integers(3, 64, 14).tolist()
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SIZES |= {"max_position_embeddings": 32, "attn_implementation": "eager"}
SIZES |= {"experts_implementation": "eager", "bos_token_id": 1, "eos_token_id": 2}


def rope(kind="default", **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **options}}


def joined(*settings):
    """Each setting is a pair: the options of a config, and the keys that stand for them."""
    return [
        {k: v for part in side for k, v in part.items()} for side in zip(*settings, strict=True)
    ]


PLAIN = rope(), {}
BIASED = {"attention_bias": True}, {}
WINDOW = {"sliding_window": 5}, {"attention.sliding_window": 5}
LLAMA3 = (
    rope(
        "llama3",
        factor=8,
        low_freq_factor=1,
        high_freq_factor=4,
        original_max_position_embeddings=16,
    ),
    {},
)
LINEAR = (
    rope("linear", factor=2.0, rope_theta=50.0),
    {"rope.scale_linear": 2.0, "rope.freq_base": 50.0},
)
YARN = (
    rope("yarn", factor=4.0, original_max_position_embeddings=8, beta_slow=0.1, truncate=False),
    {
        f"rope.scaling.{x}": y
        for x, y in {"type": "yarn", "factor": 4.0, "yarn_beta_slow": 0.1}.items()
    }
    | {"rope.scaling.original_context_length": 8, "rope.scaling.yarn_truncate": False},
)
FACTORS = {"short_factor": [1.0, 2, 3, 4, 5, 6], "long_factor": [2.0, 3, 5, 7, 8, 9]}
LONGROPE = (
    rope("longrope", partial_rotary_factor=0.75, attention_factor=1.25, **FACTORS)
    | {"original_max_position_embeddings": 8},
    {"rope.dimension_count": 12, "rope.scaling.original_context_length": 8}
    | {"rope.scaling.attn_factor": 1.25},
)
EXPERTS = (
    {"num_local_experts": 4, "num_experts_per_tok": 2},
    {"expert_count": 4, "expert_used_count": 2},
)
EXPERT_WIDTH = {}, {"expert_feed_forward_length": 32}
QWEN_EXPERTS = joined(
    ({"num_experts": 4, "num_experts_per_tok": 2}, EXPERTS[1]),
    ({"moe_intermediate_size": 32, "norm_topk_prob": True}, EXPERT_WIDTH[1]),
)
SHARED = {"shared_expert_intermediate_size": 64}, {"expert_shared_feed_forward_length": 64}
DELTA = (
    rope(partial_rotary_factor=0.25)
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 16},
    {"rope.dimension_count": 4, "full_attention_interval": 2, "ssm.conv_kernel": 4}
    | {"ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.state_size": 8, "ssm.inner_size": 96},
)
QSA = (
    {"layer_types": ["linear_attention", "indexed_attention"], "output_gate_type": "sigmoid"}
    | {"hc_count": 2, "hc_lowrank": 32, "indexer_n_heads": 4, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 2},
    {"hyper_connection.count": 2, "hyper_connection.low_rank": 32}
    | {"attention.indexer.head_count": 4, "attention.indexer.key_length": 16}
    | {"attention.indexer.top_k": 4, "attention.compress_ratios": [0, 2]},
)
GRANITE = (
    {"logits_scaling": 2.0, "residual_multiplier": 0.5}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.125},
    {"logit_scale": 2.0, "residual_scale": 0.5, "embedding_scale": 3.0, "attention.scale": 0.125},
)
GRANITE4 = (
    {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
    | {"shared_intermediate_size": 64},
    SHARED[1] | {"attention.head_count_kv": [2, 2], "ssm.conv_kernel": 4},
)
GEMMA = (
    {"query_pre_attn_scalar": 16, "final_logit_softcapping": 9.0},
    {"final_logit_softcapping": 9.0},
)
GEMMA2 = {"attn_logit_softcapping": 2.0}, {"attn_logit_softcapping": 2.0}
GEMMA3 = {"num_hidden_layers": 6}, {"rope.freq_base": 1e6}
NO_ROPE = {"no_rope_layers": [0, 1]}, {"attention.rope_pattern": [False, True]}
# Each case is an architecture, a model type and settings.
CASES = {
    "llama3": ("llama", "llama", LLAMA3, ({"tie_word_embeddings": True}, {})),
    "llama-fused": ("llama", "llama", LINEAR, BIASED, ({"mlp_bias": True}, {})),
    "mixtral": ("llama", "mixtral", PLAIN, EXPERTS),
    "qwen2": ("qwen2", "qwen2", YARN),
    "qwen3": ("qwen3", "qwen3", PLAIN),
    "qwen3moe": ("qwen3moe", "qwen3_moe", PLAIN, QWEN_EXPERTS),
    "qwen3next": ("qwen3next", "qwen3_next", DELTA, QWEN_EXPERTS, SHARED),
    "qwen35": ("qwen35", "qwen3_5_text", DELTA),
    "qwen35moe-fused": ("qwen35moe", "qwen3_5_moe_text", DELTA, QWEN_EXPERTS, SHARED),
    "qwen4exp-fused": ("qwen4exp", "qwen4_exp_text", DELTA, QWEN_EXPERTS, SHARED, QSA),
    "gemma2": ("gemma2", "gemma2", GEMMA, GEMMA2, WINDOW),
    "gemma3": ("gemma3", "gemma3_text", GEMMA, GEMMA3, WINDOW),
    "phi3": ("phi3", "phi3", LONGROPE, WINDOW),
    "olmo2": ("olmo2", "olmo2", PLAIN),
    "granite": ("granite", "granite", GRANITE),
    "granitemoe": ("granitemoe", "granitemoe", GRANITE, EXPERTS),
    "granite4": ("granitemoe", "granitemoehybrid", GRANITE, EXPERTS, GRANITE4),
    "smollm3": ("smollm3", "smollm3", PLAIN, NO_ROPE),
    "gpt-oss": ("gpt-oss", "gpt_oss", YARN, EXPERTS, EXPERT_WIDTH, WINDOW),
}


def converted(case, **sizes):
    """Returns the model, and the arguments of `save_gguf` that follow the path."""
    architecture, model_type, *settings = CASES[case]
    options, keys = joined(*settings)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, x in model.named_parameters():
            x.normal_(float("norm" in name and x.mean() > 0.5), 0.1, generator=generator)
    tensors = tensors_of(model, architecture)
    if case == "llama3":
        unscaled = 1e4 ** -(np.arange(8) / 8)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq.numpy()
    if case == "phi3":
        tensors |= {f"rope_factors_{x[:-7]}.weight": np.array(y) for x, y in FACTORS.items()}
    if case == "llama-fused":
        fused(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    elif case.endswith("fused"):
        fused(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fused(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        fused(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        fused(tensors, "hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject")
    return model, (config, architecture, keys, tensors)


def logits_of(graph):
    return interpret(graph, blank_feeds(graph.signature, TOKENS, 0, len(TOKENS)))["logits"]


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_transformers(tmp_path, case):
    model, contents = converted(case)
    graph = graph_of(save_gguf(tmp_path / "m.gguf", *contents))
    assert_logits(logits_of(graph), reference_logits(model, TOKENS))


@pytest.mark.parametrize(
    "case", ["llama-fused", "qwen3next", "qwen4exp-fused", "gpt-oss", "granite4"]
)
def test_blocks_that_are_cut_up_or_reordered_are_multiplied_as_stored(tmp_path, case):
    path = save_gguf(tmp_path / "m.gguf", *converted(case, hidden_size=288)[1], "Q8_0")
    graph, exact = optimised(path), logits_of(graph_of(path))
    floats = [x for x in graph.nodes if x.op in ("matmul", "routed_matmul") and not x.static]
    # Only the routers and the streams' gates are left, which have at most four columns.
    assert all(sum(y.size for y in x.inputs if y.static) <= 4 * 288 for x in floats), floats
    assert np.median(np.abs(logits_of(graph) - exact)) < 0.05 * exact.std()


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_reordered_floats_stay_narrow(tmp_path, kind):
    *described, tensors = converted("llama-fused", hidden_size=512, num_hidden_layers=1)[1]
    path = save_gguf(tmp_path / "m.gguf", *described, tensors, kind)
    assert stored_bytes(path) < 2.1 * sum(x.size for x in tensors.values())


def test_floats_of_another_type_or_with_a_reordered_depth_stay_narrow(tmp_path):
    *described, tensors = converted("qwen35", hidden_size=288)[1]
    path = save_gguf(tmp_path / "m.gguf", *described, tensors, "BF16", floats="attn_v")
    graph = optimised(path)
    wide = [x for x in products_in(graph) if x.inputs[1].dtype == np.float32]
    assert [x.where for x in wide if x.shape[-1] > 6] == ["layers.1.self_attn.v_proj"]
    assert_logits(logits_of(graph), logits_of(graph_of(path)))


def test_a_multi_token_head_is_stored_after_the_layers(tmp_path):
    model, (config, architecture, keys, tensors) = converted("qwen35")
    head = {x.replace("blk.1", "blk.2"): y * 2 for x, y in tensors.items() if "blk.1" in x}
    head["blk.2.nextn.hnorm.weight"] = np.full(64, 3.0)
    keys = keys | {"block_count": 3, "nextn_predict_layers": 1}
    path = save_gguf(tmp_path / "m.gguf", config, architecture, keys, tensors | head)
    weights = DecoderModel(locate_config(path)).weights(Builder())
    assert (static_value(weights("mtp.pre_fc_norm_hidden.weight", (64,))) == 2).all()
    found = static_value(weights("mtp.layers.0.self_attn.o_proj.weight", (64, 64)))
    np.testing.assert_array_equal(found, head["blk.2.attn_output.weight"])
    assert "mtp.fc.weight" not in weights
    assert_logits(logits_of(graph_of(path)), reference_logits(model, TOKENS))
