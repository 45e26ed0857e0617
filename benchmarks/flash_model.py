"""Writes a model of Qwen3.8-Flash-Next's form with random weights, and a multi-token head."""

from __future__ import annotations

import json
import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from safetensors.numpy import save_file

from kernweave.frontends.decoder.families import read_config
from kernweave.frontends.decoder.importer import import_decoder
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.multi_token_head import import_head
from kernweave.frontends.decoder.ngrams import table_module
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field

Shapes = dict[str, tuple[int, ...]]
# The published model's structure, at a fifth of its width and with 4 of its 48 layers.
CONFIG: dict[str, Any] = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 16384,
    "eos_token_id": 0,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 128,
    "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 160,
    "shared_expert_intermediate_size": 160,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1_000_000,
    "split_ngram_parts": 16,
}
_SPARE = 1 << 20  # random numbers, so that tensors of one size differ


class _Listed:
    """Stands in for a model's weights, and notes which ones its layers ask for."""

    def __init__(self, shapes: Shapes, b: Builder) -> None:
        self._b, self.label, self.unused, self._shapes = b, "", set[str](), shapes

    def __contains__(self, name: str) -> bool:
        return name.endswith(("experts.gate_up_proj", "mtp.pre_fc_norm_hidden.weight"))

    def __call__(self, name: str, shape: tuple[int, ...]) -> Node:
        self._shapes[name] = shape
        return self._b.broadcast(self._b.constant(1, FLOAT32), shape)


def tensors_of(settings: dict[str, Any]) -> tuple[Shapes, dict[str, np.ndarray]]:
    """Returns the shapes of a config's float tensors, and the constants of its n-grams' hashes."""
    config, shapes = read_config(Field(settings, "the config", ModelError)), Shapes()
    listed = partial(_Listed, shapes)
    model = cast(DecoderModel, SimpleNamespace(config=config, weights=listed, cache_dtype=FLOAT32))
    import_decoder(model, None)
    import_head(model)
    assert (ngrams := config.ngrams)
    sizes = settings["ngram_vocab_size_base"] + np.arange((ngrams.longest - 1) * ngrams.heads)
    rows, constants = -(-int(sizes.sum()) // ngrams.row_multiple) * ngrams.row_multiple, {}
    for module in map(table_module, ngrams.layers):
        multipliers = np.random.default_rng(0).integers(1 << 44, size=ngrams.longest)
        constants[f"{module}.layer_multipliers"] = multipliers
        constants[f"{module}.ngram_heads_vocab_sizes"] = sizes
        constants[f"{module}.ngram_heads_offsets"] = np.cumsum(sizes) - sizes
        for n, start in enumerate(
            range(0, rows, most := -(-rows // settings["split_ngram_parts"]))
        ):
            shape = min(most, rows - start), ngrams.width // len(sizes)
            shapes[f"{module}.ngram_embedding.shard_{n}.weight"] = shape
    return shapes, constants


def write_model(folder: Path, settings: dict[str, Any]) -> Shapes:
    """Writes the model in bfloat16, and returns its tensors' shapes.

    For speed, each tensor repeats a random run. Its length is a prime, so no two experts are equal.
    """
    (shapes, small), rng = tensors_of(settings), np.random.default_rng(0)
    pool, files = rng.standard_normal(1_000_003 + _SPARE, FLOAT32), dict[str, str]()
    for name, shape in shapes.items():
        run = pool[rng.integers(_SPARE) :][:1_000_003] * min(shape[-1] ** -0.5, 0.2)
        values = np.resize(run.astype(BFLOAT16), shape)
        if math.prod(shape) < _SPARE * 8:
            small[name] = values
        else:
            files[name] = f"model-{len(files) + 1}.safetensors"
            save_file({name: values}, folder / files[name])
    save_file(small, folder / "model-0.safetensors")
    files |= dict.fromkeys(small, "model-0.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(settings))
    return shapes
