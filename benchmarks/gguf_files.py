"""The GGUF files that the benchmarks run, made by llama.cpp's converter and quantiser."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks import llama_cpp
from benchmarks.downloads import cache_folder, making, run

_SAMPLE_ROWS = 64  # of each random matrix that the quantiser sees


@dataclass(frozen=True)
class RandomModel:
    """The sizes of a model with random weights and no tokenizer."""

    layers: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocabulary: int
    experts: int = 0
    chosen: int = 0
    width: int = 2048
    heads: int = 32

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, table = self.width, (self.vocabulary, self.width)
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        up, down = (self.mlp_width, width), (width, self.mlp_width)
        mlp = {"ffn_gate": up, "ffn_up": up, "ffn_down": down}
        shapes: dict[str, tuple[int, ...]] = {"token_embd": table, "output_norm": (width,)}
        layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,)}
        layer |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        layer |= {"attn_output": (width, queries)}
        if self.experts:
            shapes["output"] = table
            layer |= {f"{name}_exps": (self.experts, *shape) for name, shape in mlp.items()}
            layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (self.head_width,))
            layer["ffn_gate_inp"] = (self.experts, width)
        else:
            layer |= mlp
        shapes |= {f"blk.{n}.{name}": x for n in range(self.layers) for name, x in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def writer(self, path: Path) -> Any:
        writer = gguf.GGUFWriter(path, "qwen3moe" if self.experts else "llama")
        writer.add_context_length(32768)
        writer.add_embedding_length(self.width)
        writer.add_block_count(self.layers)
        writer.add_feed_forward_length(self.mlp_width)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_rope_freq_base(500_000.0)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(self.vocabulary)
        writer.add_tokenizer_model("none")
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.chosen)
            writer.add_expert_feed_forward_length(self.mlp_width)
        return writer


MODELS: dict[str, str | RandomModel] = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-350m": "ibm-granite/granite-4.0-350m",
    # The shape of Llama-3.2-1B, which has 1.24 billion weights.
    "dense-1b": RandomModel(16, kv_heads=8, head_width=64, mlp_width=8192, vocabulary=128256),
    # Four of Qwen3-30B-A3B's layers with half its experts, which make 1.42 billion weights.
    "moe": RandomModel(
        4, kv_heads=4, head_width=128, mlp_width=768, vocabulary=32768, experts=64, chosen=8
    ),
}


def _write(writer: Any, tensors: Iterable[tuple[str, np.ndarray, Any]]) -> None:
    for name, values, kind in tensors:
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantise(source: Path, path: Path, type: str) -> None:
    run(llama_cpp.program("llama-quantize"), source, path, type)


def _write_random(model: RandomModel, path: Path, type: str) -> None:
    """Quantises a few rows of each matrix, and fills the matrix with blocks drawn from those.

    That takes seconds, and each tensor gets the type that the quantiser chooses for it.
    """
    rng, shapes = np.random.default_rng(0), model.shapes()

    def sample(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        # The embedding outweighs what the layers add, so different tokens choose different experts.
        scale = 1.0 if model.experts and "token_embd" in name else shape[-1] ** -0.5
        rows = shape[-2] if "gate_inp" in name else _SAMPLE_ROWS
        return scale * rng.standard_normal((*[2] * (len(shape) - 2), rows, shape[-1]), np.float32)

    def filled(tensor: Any) -> np.ndarray:
        if tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            return np.array(tensor.data)
        shape, (count, size) = shapes[tensor.name], gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        blocks = np.array(tensor.data).reshape(-1, size)
        drawn = rng.integers(len(blocks), size=math.prod(shape) // count)
        return np.reshape(blocks.take(drawn, 0), (*shape[:-1], -1))

    plain, quantised = path.with_name("plain.gguf"), path.with_name("quantised.gguf")
    _write(model.writer(plain), [(name, sample(name, x), None) for name, x in shapes.items()])
    _quantise(plain, quantised, type)
    tensors = gguf.GGUFReader(quantised).tensors
    _write(model.writer(path), [(x.name, filled(x), x.tensor_type) for x in tensors])


def gguf_file(name: str, type: str) -> Path:
    """The cached file of one of `MODELS`, as BF16 or as a type that `llama-quantize` takes."""
    path, model = cache_folder() / "gguf" / f"{name}-{type}.gguf", MODELS[name]
    if not path.exists():
        print(f"making {path.name}", file=sys.stderr)
        with making(path) as made:
            if isinstance(model, RandomModel):
                _write_random(model, made, type)
            elif type == "BF16":
                wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
                folder = snapshot_download(model, allow_patterns=wanted)
                converter = llama_cpp.source() / "convert_hf_to_gguf.py"
                run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", made)
            else:
                _quantise(gguf_file(name, "BF16"), made, type)
    return path
