"""Compile a sentence encoder, embed a few sentences, and print how alike they are."""

from __future__ import annotations

import statistics
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from tokenizers import Tokenizer

import kernweave

Tokenize: TypeAlias = Callable[[str], list[int]]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is sleeping on the sofa.",
    "A kitten is napping on the couch.",
    "Interest rates rose again this quarter.",
    "This quarter borrowing became more expensive again.",
]


def minilm() -> tuple[str, Tokenize] | None:
    try:
        vocabulary = hf_hub_download(REPOSITORY, "tokenizer.json")
        model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    except Exception as error:  # the hub client's errors share no base class with its transport's
        print(f"The model hub is out of reach ({type(error).__name__}).")
        return None
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    return model, lambda text: tokenizer.encode(text).ids


def generated_encoder(words: int = 4096, width: int = 128) -> tuple[onnx.ModelProto, Tokenize]:
    """One attention layer with random weights, over hashed words."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{kind}_{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def constant(value: Any, dtype: Any = np.float32) -> str:
        weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"weight_{len(weights)}"))
        return str(weights[-1].name)

    def dense(x: str, deviation: float = width**-0.5) -> str:
        return op("MatMul", x, constant(rng.normal(0, deviation, (width, width))))

    x = op("Gather", constant(rng.normal(size=(words, width))), "input_ids")
    present = op("Cast", "attention_mask", to=onnx.TensorProto.BOOL)
    scores = op("MatMul", dense(x, 1 / width), op("Transpose", dense(x), perm=[0, 2, 1]))
    scores = op("Where", op("Unsqueeze", present, constant([1], np.int64)), scores, constant(-1e9))
    x = op("Add", x, op("MatMul", op("Softmax", scores), dense(x)))
    x = op("LayerNormalization", op("Add", x, dense(op("Tanh", dense(x)))), constant([1] * width))
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "length"])
        for name in ("input_ids", "attention_mask")
    ]
    output = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", "length", width])
    graph = helper.make_graph(nodes, "encoder", inputs, [output], weights)

    def tokenize(text: str) -> list[int]:
        return [zlib.crc32(word.encode()) % words for word in text.lower().rstrip(".").split()]

    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tokenize


def main() -> None:
    source: str | onnx.ModelProto
    if downloaded := minilm():
        name, (source, tokenize) = REPOSITORY, downloaded
    else:
        print("Using a small generated encoder: it sees shared words, not meaning.\n")
        name, (source, tokenize) = "the generated encoder", generated_encoder()

    start = time.perf_counter()
    model = kernweave.compile(source)
    print(f"Compiled {name} for {model.target} in {time.perf_counter() - start:.1f} s.")

    encoded = [tokenize(sentence) for sentence in SENTENCES]
    ids = np.zeros((len(encoded), max(map(len, encoded))), np.int64)
    mask = np.zeros_like(ids)
    for row, tokens in enumerate(encoded):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    feeds = {spec.name: known[spec.name] for spec in model.inputs}

    times = []
    for _ in range(20):
        start = time.perf_counter()
        states = model(**feeds)[model.outputs[0].name]
        times.append(time.perf_counter() - start)
    print(
        f"Embedded {len(SENTENCES)} sentences in {statistics.median(times) * 1e3:.2f} ms "
        f"(median of {len(times)} calls; threads: {model.threads}).\n"
    )

    embeddings = (states * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("Cosine similarity")
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), f" {sentence}")


if __name__ == "__main__":
    main()
