"""Every family's options, in the spellings and layouts that are published, against transformers.

Most of these graphs run in the interpreter, which is much faster than compiling them.
"""

import json
import random
import re

import numpy as np
import pytest
import torch
import transformers

import kernweave
from kernweave.frontends.decoder.caches import blank_feeds
from kernweave.frontends.decoder.families import FAMILIES, read_config
from kernweave.frontends.sources import locate
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import KernweaveError
from tests.helpers.checks import graph_of, stored_bytes
from tests.helpers.language_models import assert_logits, reference_logits, saved_from_config
from tests.helpers.random_configs import DRAWS, random_config

SIZES = {"vocab_size": 64, "hidden_size": 1024, "intermediate_size": 24, "num_hidden_layers": 12}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
SIGLIP |= {"num_attention_heads": 1, "patch_size": 14, "model_type": "siglip_vision_model"}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 16, "long_factor": [2] * 16}


def config_of(options):
    return read_config(locate(json.dumps(options).encode()).json)


def assert_as_transformers(folder, config, rng, original_layout):
    model, tokens = saved_from_config(folder, config, original_layout), rng.choices(range(64), k=30)
    graph = graph_of(folder / "config.json")
    got = interpret(graph, blank_feeds(graph.signature, np.array(tokens), 0, len(tokens)))["logits"]
    assert_logits(got, reference_logits(model, tokens))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model_type", DRAWS)
def test_any_mixture_of_options_gives_transformers_logits(model_type, seed, tmp_path):
    rng = random.Random(f"{model_type} {seed}")
    assert_as_transformers(tmp_path, random_config(model_type, rng), rng, seed % 2 == 0)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "qwen3_next"])
def test_the_compiled_model_agrees_in_prefill_and_in_decode(model_type, tmp_path):
    rng = random.Random(model_type)
    model = saved_from_config(tmp_path, random_config(model_type, rng))
    state, tokens = kernweave.Decoder(tmp_path, chunk=16).start(), rng.choices(range(64), k=50)
    got = [state.feed(tokens[:40], 30), *(state.feed([token]) for token in tokens[40:])]
    assert_logits(np.concatenate(got), reference_logits(model, tokens)[10:])


@pytest.mark.parametrize("original_layout", [True, False])
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_one_with_a_vision_tower_runs(model_type, original_layout, tmp_path):
    rng = random.Random(f"{model_type} {original_layout}")
    text = random_config(f"{model_type}_text", rng)
    config = {"model_type": model_type, "text_config": text, "mm_tokens_per_image": 4}
    config["vision_config"] = SIGLIP if model_type == "gemma3" else QWEN_VISION
    assert_as_transformers(tmp_path, config, rng, original_layout)


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) - {"qwen4_text", "qwen4_exp_text"}))
def test_an_option_that_is_left_out_has_transformers_default(model_type):
    short = {} if model_type.startswith("gemma") else SIZES.copy()
    if model_type == "granitemoehybrid":
        short["layer_types"] = ["attention"] * 12
    if model_type.startswith("qwen"):  # as it gives the defaults of a window something to do
        short |= {"use_sliding_window": True, "num_hidden_layers": 30}
    whole = transformers.AutoConfig.for_model(model_type, **short).to_json_string(use_diff=False)
    ours = config_of(short | {"model_type": model_type})
    assert vars(ours) == vars(config_of(json.loads(whole)))


def test_yarn_lengthens_a_context_that_the_config_leaves_as_it_was():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert config_of(SIZES | {"model_type": "qwen3", "rope_scaling": yarn}).longest == 131072


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("granitemoehybrid", {}, "layer_types: Mamba layers are not supported"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "layer_types[1]: Mamba"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention: this"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window: expected a size"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta: this"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping: expected a positive"),
        ("mistral", {"sliding_window": 0}, "sliding_window: expected a whole number of 1 or more"),
        ("mistral", {"is_causal": False}, "is_causal: this option is not supported"),
        ("olmo2", {"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config: this option"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 12}, "[0]: 'sliding_attention' is not"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts_per_tok: expected at most the 4 experts"),
        ("qwen3_moe", {"mlp_only_layers": [0] * 2000}, "mlp_only_layers: it lists too many"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers: it lists 2 layers"),
        ("phi3", {"rope_scaling": {"type": "linear"}}, "type: 'linear' is not supported"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1]}}, "each of the 16 rotated pairs"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1e-60] * 16}}, "too large for float"),
        ("gpt_oss", {"rope_theta": 1}, "YaRN needs a rope_theta of more than 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model_type, options, message):
    with pytest.raises(KernweaveError, match=re.escape(message)):
        config_of(SIZES | {"model_type": model_type} | options)


def test_multipliers_do_not_widen_16_bit_weights(tmp_path):
    config = SIZES | {"model_type": "granite", "hidden_size": 256, "num_hidden_layers": 1}
    config |= {"residual_multiplier": 0.22, "logits_scaling": 6, "intermediate_size": 256}
    saved_from_config(tmp_path, config).to(torch.bfloat16).save_pretrained(tmp_path)
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert stored_bytes(tmp_path / "config.json") < 1.05 * stored
