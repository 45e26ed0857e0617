"""Tiny random language models, saved as transformers saves them, and its logits for them."""

import contextlib
import json
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}
DENSE = COMMON | {"intermediate_size": 48}
QSA = COMMON | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "head_dim": 16,
    "layer_types": ["indexed_attention"] * 2,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
HYBRID = {"layer_types": ["linear_attention", "indexed_attention"]}
FAMILIES = {
    "llama": ("LlamaConfig", "LlamaForCausalLM", DENSE),
    "qwen2": ("Qwen2Config", "Qwen2ForCausalLM", DENSE),
    "qwen3": ("Qwen3Config", "Qwen3ForCausalLM", DENSE | {"head_dim": 16}),
    "qwen4": ("Qwen4TextConfig", "Qwen4ForCausalLM", QSA | {"intermediate_size": 48}),
    "qwen4_exp": ("Qwen4ExpTextConfig", "Qwen4ExpForCausalLM", QSA | EXPERTS),
}


def saved_model(folder, family, seed=0, dtype=torch.float32, **options):
    """Returns the model in float32, with the values that were saved."""
    config_class, model_class, defaults = FAMILIES[family]
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = getattr(transformers, config_class)(**defaults | options | plainly)
    model = getattr(transformers, model_class)(config).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(0, 0.2, generator=generator)
            parameter += "norm" in name and not family.startswith("qwen4")
            parameter.copy_(parameter.to(dtype))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to(dtype).save_pretrained(folder)
    model.float()
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])  # the rotary frequencies were rounded too
    return model


def edit_config(folder, **options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


@contextlib.contextmanager
def _ties_to_the_lowest_block(model):
    """The oracle leaves ties to chance, unless its own stable selection is switched on."""
    module = sys.modules[type(model).__module__]
    if not model.config.model_type.startswith("qwen4"):
        yield
        return
    select = module.select_topk_indices

    def stable(scores, budget):
        # Nor may the cutoff fall between two scores so close that a rounding could swap them.
        pairs = scores.sort(descending=True).values[..., budget - 1 : budget + 1]
        gaps = -pairs.diff() / pairs[..., :1]
        assert not ((gaps > 0) & (gaps < 5e-6)).any()
        return select(scores, budget, True)

    with mock.patch.object(module, "select_topk_indices", stable):
        yield


def reference_logits(model, tokens):
    """From one fresh pass over all the tokens, with no cache."""
    with torch.no_grad(), _ties_to_the_lowest_block(model):
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def assert_logits(got, want, tolerance=1e-4):
    assert got.shape == want.shape and np.ptp(want) > 100 * tolerance
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


def save_byte_tokenizer(folder, **settings):
    """A token for each byte, and 256 for "<end>"."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"} | settings))
    return tokenizer


def saved_from_config(folder, config, original_layout=True):
    """Saves this config.json as it is, with random weights, and returns transformers' model.

    The tensors have the published layout, or else that of transformers' own modules.
    """
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(text := json.dumps(config))
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    read = transformers.AutoConfig.from_pretrained(folder)
    kind = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(read, **plainly).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = "norm" in name and parameter.mean() > 0.5
            parameter.normal_(float(is_gain), 0.2, generator=generator)
    model.save_pretrained(folder, save_original_format=original_layout)
    (folder / "config.json").write_text(text)
    return model
