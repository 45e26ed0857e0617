"""Writes GGUF files with the gguf package, and changes their keys and tensors."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

import gguf
import numpy as np

from fuzz.values import other_bytes, other_float, other_integer, other_text

Tensors = Mapping[str, tuple[np.ndarray, Any]]  # floats with None, or blocks' bytes with their type

_ARCHITECTURE = gguf.Keys.General.ARCHITECTURE
_WORDS = [*gguf.MODEL_ARCH_NAMES.values(), "gpt2", "none", "yarn", "linear", "longrope", "tekken"]
_KEYS = [
    key
    for group in ("LLM", "Attention", "Rope", "SSM", "Tokenizer", "Split", "General")
    for name, key in vars(getattr(gguf.Keys, group)).items()
    if name.isupper()
]


def gguf_bytes(keys: Mapping[str, Any], tensors: Tensors) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "")
        writer.kv_data[0].clear()
        for key, value in keys.items():
            is_large = type(value) is int and abs(value) >= 1 << 31
            kind = gguf.GGUFValueType.INT64 if is_large else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _contents(data: bytes) -> tuple[dict[str, Any], dict[str, tuple[np.ndarray, Any]], int]:
    """The keys, the tensors and the header's length."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.gguf")).write_bytes(data)
        reader = gguf.GGUFReader(path)
        keys = {x: y.contents() for x, y in reader.fields.items() if not x.startswith("GGUF.")}
        tensors = {x.name: (np.array(x.data), x.tensor_type) for x in reader.tensors}
        return keys, tensors, int(reader.data_offset)


def _other(rng: Random, old: Any) -> Any:
    if rng.random() < 0.25:
        return rng.choice([True, False, 0, 2, 0.5, "a", [1], [1, 2], ["a"], [0.5], [old]])
    if isinstance(old, list):
        at = rng.randrange(len(old))
        new = rng.choice([[], [old[at]] * 2, [_other(rng, old[at])], [_other(rng, old[at])]])
        return old[:at] + new + old[at + 1 :]
    if isinstance(old, str):
        return other_text(rng, old, _WORDS)
    return other_float(rng) if isinstance(old, float) else other_integer(rng, old)


def _other_tensor(rng: Random, data: np.ndarray, kind: Any) -> tuple[np.ndarray, Any]:
    if rng.random() < 0.3:
        kind = rng.choice(list(gguf.GGMLQuantizationType))
        span, size = gguf.GGML_QUANT_SIZES[kind]
        shape = (*data.shape[:-1], max(32 // span, 1) * size)
        return np.random.default_rng(rng.randrange(9)).integers(0, 256, shape, np.uint8), kind
    if rng.random() < 0.3:
        return np.full(data.shape, other_float(rng)).astype(data.dtype), kind
    sizes = [rng.choice([n, n, 1, n + 1, 2 * n]) for n in data.shape]
    return np.resize(data, rng.choice([sizes, sizes[1:], [1, *sizes], [*sizes, 1]])), kind


def mutate_gguf(rng: Random, data: bytes) -> bytes:
    if len(data) > 1 << 20 or data[12:16].strip(b"\0") or data[20:24].strip(b"\0"):
        raise ValueError("the package's reader would trust these counts")
    keys, tensors, header = _contents(data)
    key, name, kind = rng.choice(list(keys)), rng.choice(list(tensors)), rng.randrange(10)
    if kind < 2:
        return other_bytes(rng, data[:header]) + data[header:]
    if kind < 6:
        keys[key] = _other(rng, keys[key])
    elif kind == 6:
        keys[rng.choice(_KEYS).format(arch=keys[_ARCHITECTURE])] = _other(rng, keys[key])
    elif kind == 7 and rng.random() < 0.5:
        del keys[key]
    elif kind == 7:  # The same keys, for another architecture.
        old, new = keys[_ARCHITECTURE], rng.choice([x for x in _WORDS if x.startswith(tuple("gq"))])
        keys = {x.replace(f"{old}.", f"{new}."): y for x, y in keys.items()} | {_ARCHITECTURE: new}
    elif kind == 8:
        tensors[name] = _other_tensor(rng, *tensors[name])
    else:
        names = [x.format(bid=0) + ".weight" for x in gguf.TENSOR_NAMES.values()]
        moved = tensors.pop(name) if rng.random() < 0.5 else tensors[name]
        tensors[other_text(rng, name, names)] = moved
    return gguf_bytes(keys, tensors)
