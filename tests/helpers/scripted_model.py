"""A language model whose replies are known, because each token decides the next."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_WIDTH = 64


def save_lookup_model(folder, rows, head, context, dtype=np.float32):
    """Saves a model whose layer does nothing: its logits are `head` times a normalised row."""
    size, width = rows.shape
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    weights = {f"model.layers.0.{name}": np.zeros((width, width)) for name in layer}
    weights |= {f"model.{name}": np.ones(width) for name in norms}
    weights |= {"model.embed_tokens": rows, "lm_head": head}
    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": context,
    }
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"{name}.weight": x.astype(dtype) for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def save_scripted_model(folder, chains, template, context=2048):
    """Saves a model with a token for each byte, and for "<end>", "<think>" and "</think>".

    Each token of the texts `chains` is followed by the next one there, and any other by "<end>".
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    size = tokenizer.get_vocab_size()
    successors = np.full(size, tokenizer.token_to_id("<end>"))
    for chain in tokenizer.encode_batch(chains):
        successors[chain.ids[:-1]] = chain.ids[1:]
    # Every token that has a successor gets a direction of its own, and the others share one.
    leads = np.flatnonzero(successors != tokenizer.token_to_id("<end>"))
    rows = np.eye(_WIDTH)[np.zeros(size, int)]
    rows[leads] = np.eye(_WIDTH)[1 : 1 + len(leads)]
    head = np.zeros((size, _WIDTH))
    head[successors, rows.argmax(1)] = 1
    save_lookup_model(folder, rows, head, context)
    settings = {
        "eos_token": "<end>",
        "tokenizer_class": "TokenizersBackend",
        "chat_template": template,
    }
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
