"""Compares Kokoro in two halves, because its whole waveform cannot be compared.

The model takes the phase of a short-time Fourier transform (STFT), which jumps where the spectrum
is near zero. A change in the last bit of the weights therefore changes the waveform by tens of
percent, in ONNX Runtime too. So the model is cut after its STFT, and both engines get ONNX
Runtime's first half as the input of their second half. They also get the same rounded durations.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.models import Feeds

_FLOAT = onnx.TensorProto.FLOAT
_PHONEMES = "ðə tɹˈeɪn tə ðə kˈoʊst lˈiːvz æt hˈæf pˈæst sˈɛvən."
_MOST_SETTINGS = 64  # A tensor of so few numbers is no weight, and may have to be exact.


def _feeds(folder: Path) -> Feeds:
    from kokoro_onnx.tokenizer import Tokenizer

    tokens = np.array([[0, *Tokenizer().tokenize(_PHONEMES), 0]])
    with np.load(folder / "voices.npz") as voices:
        return {"input_ids": tokens, "style": voices["random"][0], "speed": np.ones(1, "f4")}


def _between_halves(graph: onnx.GraphProto) -> list[str]:
    """Returns the tensors that the STFT or its ancestors make, and that other nodes read."""
    needed, made, read = set[str](), set[str](), list[str]()
    for node in reversed(graph.node):
        if node.op_type == "STFT" or needed.intersection(node.output):
            needed.update(node.input)
            made.update(filter(None, node.output))
        else:
            read += node.input
    return [name for name in dict.fromkeys(read) if name in made]


def cut(source: Path, path: Path) -> Feeds:
    """Writes the model with its halves apart, and returns its inputs.

    The first output is the second half's result. The others are the first half's.
    """
    model, feeds = onnx.load(source), _feeds(source.parent)
    graph = model.graph
    (rounding,) = (node for node in graph.node if node.op_type == "Round")
    names = [*_between_halves(graph), rounding.output[0]]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feeds)
    del graph.output[1:]
    for name, value in zip(names, values, strict=True):
        if value.dtype != np.float32:
            continue
        feeds[given := f"given {name}"] = value
        graph.input.append(helper.make_tensor_value_info(given, _FLOAT, value.shape))
        for node in graph.node:
            node.input[:] = [given if x == name else x for x in node.input]
        result = rounding.input[0] if name in rounding.output else name
        graph.output.append(helper.make_tensor_value_info(result, _FLOAT, None))
    onnx.save(model, path)
    return feeds


def nudge(source: Path, path: Path, feeds: Feeds) -> Feeds:
    """Writes the model, and returns its inputs, with each float's last bit drawn at random."""
    model, rng = onnx.load(source), np.random.default_rng(0)

    def nudged(values: np.ndarray) -> np.ndarray:
        if values.dtype != np.float32 or values.size <= _MOST_SETTINGS:
            return values
        bits = values.view(np.uint32) ^ rng.integers(0, 2, values.shape, np.uint32) * (values != 0)
        return np.asarray(bits.view(np.float32))

    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(weight)), weight.name))
    onnx.save(model, path)
    return {name: nudged(values) for name, values in feeds.items()}
