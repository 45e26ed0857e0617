"""llama.cpp as a peer: a Llama checkpoint as a GGUF file, and `llama-bench` on it."""

from __future__ import annotations

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from kernweave.frontends.decoder.model import DecoderModel
from kernweave.support.errors import KernweaveError


def write_gguf(model: DecoderModel, path: Path, format: str) -> None:
    """Only for timing: it has no tokenizer, and its rotary pairs are left in the other order."""
    config, layers = model.config, len(model.config.layers)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.longest)
    writer.add_embedding_length(config.width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(model.checkpoint.shapes["model.layers.0.mlp.up_proj.weight"][0])
    writer.add_head_count(config.attentions[0].heads)
    writer.add_head_count_kv(config.attentions[0].kv_heads)
    writer.add_layer_norm_rms_eps(config.norm.epsilon)
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name in model.checkpoint.shapes:
        values = model.checkpoint.read(name).astype(np.float32)
        kind = gguf.GGMLQuantizationType[format if values.ndim > 1 else "F32"]
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class LlamaBench:
    program: str
    model: Path
    threads: int

    def rate(self, prompt: int, generated: int, depth: int, flash: bool) -> float:
        """Tokens a second in one run, after its own warm-up. One of the two counts is 0."""
        options = {"m": self.model, "t": self.threads, "p": prompt, "n": generated, "d": depth}
        options |= {"fa": int(flash), "r": 1, "o": "json"}
        command = [self.program, *(x for k, v in options.items() for x in (f"-{k}", str(v)))]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise KernweaveError(f"{self.program} failed: {done.stderr.strip()[-500:]}")
        return float(json.loads(done.stdout)[0]["avg_ts"])
