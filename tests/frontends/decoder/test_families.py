"""Each family of language models against transformers: in prefill, in decode and after rollback."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import kernweave
from kernweave.frontends.decoder.families import read_config
from kernweave.frontends.sources import locate
from tests.helpers.checks import optimised, products_in
from tests.helpers.language_models import (
    FAMILIES,
    HYBRID,
    assert_logits,
    reference_logits,
    saved_model,
)

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# No size here is a multiple of a vector.
RAGGED = {"hidden_size": 21, "head_dim": 20, "num_attention_heads": 7, "num_key_value_heads": 1}
RAGGED |= {"indexer_head_dim": 17, "indexer_compress_ratio": 7, "indexer_budget": 21, "hc_count": 3}
RAGGED |= {"linear_key_head_dim": 5, "linear_value_head_dim": 37, "linear_conv_kernel_dim": 2}
RAGGED |= {"output_gate_type": "sigmoid", "attention_bias": True, "norm_topk_prob": False}
ONES = dict.fromkeys(["hc_lowrank", "linear_conv_kernel_dim", "linear_num_key_heads"], 1)
ONES |= {"num_experts": 1, "num_experts_per_tok": 1, "indexer_budget": 4, "num_key_value_heads": 4}
CASES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    ),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "qwen3-bfloat16": ("qwen3", {"dtype": torch.bfloat16, "vocab_size": 600}),
    "qwen4": ("qwen4", {}),
    "qwen4-hybrid": ("qwen4", HYBRID),
    "qwen4-blocks-of-one": ("qwen4", {"indexer_compress_ratio": 1, "indexer_n_heads": 1}),
    "qwen4-recurrent": ("qwen4", {"layer_types": ["linear_attention"] * 2}),
    "qwen4_exp": ("qwen4_exp", {}),
    "qwen4_exp-hybrid": ("qwen4_exp", HYBRID),
    "qwen4_exp-ones-float16": ("qwen4_exp", HYBRID | ONES | {"dtype": torch.float16}),
    "qwen4_exp-ragged": ("qwen4_exp", HYBRID | RAGGED | {"num_experts": 9}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_prefill_in_decode_and_after_rollback(case, tmp_path, rng):
    family, options = CASES[case]
    model = saved_model(tmp_path, family, **options)
    decoder = kernweave.Decoder(tmp_path, threads=2, chunk=128)
    tokens = rng.integers(0, 64, 300).tolist()  # the budget is 8, and the cache grows at 256
    want = reference_logits(model, tokens)
    assert_logits(decoder.start().feed(tokens, logits=300), want)
    assert_logits(decoder.start().feed(tokens, logits=50), want[-50:])

    state = decoder.start()
    assert_logits(np.concatenate([state.feed([token]) for token in tokens]), want)

    # Drafts that end inside blocks and across them, of which some or all are rejected.
    state = decoder.start()
    state.feed(tokens[:41])
    for draft, rejected in [(5, 2), (7, 7), (3, 0), (16, 15), (1, 1), (2, 23), (4, 999), (30, 1)]:
        state.feed(rng.integers(0, 64, draft), logits=draft)
        length = len(state)
        assert state.trim(rejected) == min(rejected, length) == length - len(state)
        got = state.feed(rng.integers(0, 64, 6), logits=6)
        assert_logits(got, reference_logits(model, state.tokens)[-6:])


def test_the_selection_matters_at_the_length_tested(tmp_path, rng):
    sparse = saved_model(tmp_path, "qwen4")
    dense = saved_model(tmp_path, "qwen4", indexer_budget=512)
    tokens = rng.integers(0, 64, 61)
    want, got = (
        reference_logits(sparse, tokens),
        kernweave.Decoder(tmp_path).start().feed(tokens, 61),
    )
    assert_logits(got, reference_logits(dense, tokens))
    assert_logits(got[:11], want[:11])  # up to the budget and a tail, QSA is dense attention
    assert np.abs(got[11:] - want[11:]).max() > 0.05


def test_every_vector_width(width, tmp_path, rng):
    model = saved_model(tmp_path, "qwen4_exp", **HYBRID | RAGGED)
    state = kernweave.Decoder(tmp_path, target=width).start()
    tokens = rng.integers(0, 64, 70)
    got = [state.feed(part, len(part)) for part in np.split(tokens, [61, 62, 65])]
    assert_logits(np.concatenate(got), reference_logits(model, tokens))


def test_experts_may_be_stacked_and_the_text_model_may_have_a_vision_tower(tmp_path, rng):
    model = saved_model(tmp_path, "qwen4_exp")
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in load_file(
        tmp_path / "model.safetensors"
    )
    stacked = {
        name.replace("model.", "model.language_model."): x.numpy()
        for name, x in model.state_dict().items()
    }
    save_file(stacked | {"model.visual.weight": np.ones(3)}, tmp_path / "model.safetensors")
    config = tmp_path / "config.json"
    config.write_text(f'{{"model_type": "qwen4_exp", "text_config": {config.read_text()}}}')
    tokens = rng.integers(0, 64, 30)
    got = kernweave.Decoder(tmp_path).start().feed(tokens, 30)
    assert_logits(got, reference_logits(model, tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_config_of_the_old_style_means_what_it_does_to_transformers(family):
    config_class = getattr(transformers, FAMILIES[family][0])
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    short = {"vocab_size": 9, "hidden_size": 128, "num_hidden_layers": 4, "intermediate_size": 5}
    short |= {"num_attention_heads": 32, "rope_theta": 5e5, "rope_scaling": scaling}
    if family == "qwen4_exp":  # whose indexer has no defaults
        short |= {name: x for name, x in FAMILIES[family][2].items() if name.startswith("indexer")}
        short |= {"partial_rotary_factor": 1 / 16}
    texts = [json.dumps(short | {"model_type": config_class.model_type})]
    texts.append(config_class(**short).to_json_string())
    ours, theirs = (vars(read_config(locate(text.encode()).json)) for text in texts)
    np.testing.assert_equal(ours, theirs)


def test_tied_weights_may_be_stored_under_the_heads_name(tmp_path):
    model = saved_model(tmp_path, "llama", tie_word_embeddings=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, path)
    got = kernweave.Decoder(tmp_path).start().feed([1, 2, 3], 3)
    assert_logits(got, reference_logits(model, [1, 2, 3]))


def test_a_sharded_checkpoint(tmp_path):
    model = saved_model(tmp_path / "whole", "llama")
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    got = kernweave.Decoder(tmp_path / "shards").start().feed([1, 2, 3], 3)
    assert_logits(got, reference_logits(model, [1, 2, 3]))


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"cache_dtype": "float16"}, 1e-6, 2e-3),
        ({"cache_dtype": "bfloat16"}, 1e-5, 2e-2),
        ({"precision": "bf16"}, 1e-5, 3e-2),
        ({"precision": "int8"}, 1e-4, 1e-1),
        ({"precision": "bfp16"}, 1e-4, 1e-1),
    ],
    ids=str,
)
def test_narrow_weights_and_caches_round_a_little(options, least, most, tmp_path, rng):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48}
    model = saved_model(tmp_path, "qwen4_exp", **HYBRID | sizes)
    state, tokens = kernweave.Decoder(tmp_path, **options).start(), rng.integers(0, 64, 50)
    got = np.concatenate([state.feed(part, len(part)) for part in np.split(tokens, [40, 41])])
    want = reference_logits(model, tokens)
    # The median, since a rounding can make a token choose another block or expert.
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert least < np.median(errors) < most


def test_results_do_not_depend_on_the_thread_count(tmp_path, rng):
    saved_model(tmp_path, "qwen4_exp", **HYBRID, indexer_budget=256, head_dim=32)
    tokens, results = rng.integers(0, 64, 700), []
    for threads in (1, 3, 8):
        state = kernweave.Decoder(tmp_path, threads=threads).start()
        results.append(np.concatenate([state.feed(tokens, 700), state.feed([5])]))
    assert all(np.array_equal(result, results[0]) for result in results)


def test_the_layers_that_choose_experts_and_blocks_keep_their_precision(tmp_path):
    saved_model(tmp_path, "qwen4_exp", num_experts=16)
    products = products_in(optimised(tmp_path / "config.json", precision="bf16"))
    products = [x for x in products if x.inputs[1].static]
    full = [x.where for x in products if x.inputs[1].dtype == "f4" and x.inputs[1].size >= 256]
    kinds = ("self_attn.indexer.index_qk_proj", "mlp.gate")
    deciding = [f"layers.{layer}.{kind}" for layer in (0, 1) for kind in kinds]
    assert all(name in sources for name, sources in zip(deciding, full, strict=True))
