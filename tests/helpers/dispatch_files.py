"""Small DynamicDispatch files, and their meaning in plain NumPy."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from benchmarks import SHARED
from examples.sdxl_graph import BF16, BFP16, Writer

SAMPLE = SHARED / "samples" / "sdxl_unet_meta.json"
needs_sample = pytest.mark.skipif(not SAMPLE.exists(), reason="AMD's sample file is not here")


class Graph(Writer):
    """`state` has the weights as PyTorch would hold them, under their constants' names."""

    def __init__(self, seed=0, dtype=None):
        super().__init__()
        self.rng, self.state, self.dtype = np.random.default_rng(seed), {}, dtype

    def tensor(self, name, shape, dtype=BF16, label="const"):
        return super().tensor(name, shape, self.dtype or dtype, label)

    def input(self, *shape):
        return self.tensor(f"x{len(self.tensors)}", list(shape), BF16, "in")

    def _constant(self, shape, stored, dtype, scale=1.0):
        name = self.tensor(f"c{len(self.tensors)}", shape, dtype)
        self.state[name] = (self.rng.standard_normal(stored) * scale).astype(np.float32)
        return name

    def dense(self, x, columns, shape=None, kind="MatMul", **options):
        *rows, depth = self.shape(x)
        w = self._constant([depth, columns], (columns, depth), BFP16, depth**-0.5)
        constants = w, self._constant([columns], columns, "float")
        own = [*rows, columns] if kind == "MatMul" else [rows[0], columns, rows[1]]
        return self.op(kind, [x], shape or own, constants=constants, **options)

    def conv(self, x, shape, side=3, **options):
        filters, channels = shape[-1], self.shape(x)[3]
        stored, scale = (filters, channels, side, side), channels**-0.5 / side
        w = self._constant([filters, side, side, channels], stored, BFP16, scale)
        constants = w, self._constant([filters], filters, "float")
        kind = "IConv" if side > 1 else "Conv1x1"
        return self.op(kind, [x], shape, constants=constants, **options)

    def norm(self, kind, x, shape=None, **options):
        channels = self.shape(x)[-1]
        constants = tuple(self._constant([channels], channels, BF16) for _ in range(2))
        return self.op(kind, [x], shape, constants=constants, **options)

    def attention(self, x, context, width, **options):
        q, k = self.dense(x, width, dtype=BFP16), self.dense(context, width, dtype=BFP16)
        v = self.dense(context, width, kind="MatMul_Transpose", dtype=BFP16)
        return self.op("MHA", [q, k, v], self.shape(q), **options)

    def feeds(self):
        names = self.buffers["in"]["packed_tensors"]
        return {x: self.rng.standard_normal(self.shape(x), np.float32) for x in names}

    def bytes(self):
        return json.dumps(self.graph()).encode()

    def save(self, path="meta.json"):
        Path(path).write_bytes(self.bytes())
        return Path(path)


def every_op(**options):
    """All fifteen types, with padded time and text."""
    g = Graph(**options)
    image, time, text = g.input(1, 6, 4, 16), g.input(1, 1, 24), g.input(1, 5, 40)
    x = g.norm("GroupNorm", image, groups=4, epsilon=0.01, activation=1, channels_last=1)
    x = g.conv(g.op("SILU", [x], dtype=BFP16), [1, 3, 2, 32])
    time = g.dense(g.op("BF16_to_BFP16", [time], [1, 16, 24], BFP16), 32, [1, 1, 1, 32])
    x = g.op("NNI", [g.op("BroadcastAdd", [time, x])], [1, 6, 4, 32])
    x = g.conv(g.op("Concat", [x, image], [1, 6, 4, 48], BFP16), [1, 6, 4, 64], side=1)
    tokens = g.norm("LayerNorm", g.norm("GroupNorm", x, [1, 24, 64]), dtype=BFP16)
    y = g.attention(tokens, g.op("BF16_to_BFP16", [text], [1, 16, 40], BFP16), 128, dtype=BFP16)
    y = g.op("ElwMul", [g.dense(y, 72), g.op("GELU", [g.dense(y, 72)])], dtype=BFP16)
    g.op("ElwAdd", [g.dense(y, 64, [1, 6, 4, 64]), x], result="y", label="out")
    return g


def rounded(x, dtype, rule=np.rint):
    x = x.astype(np.float32)
    if dtype != BFP16:
        return x.astype(ml_dtypes.bfloat16 if dtype == BF16 else np.float32).astype(float)
    blocks = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)]).astype(float)
    blocks = blocks.reshape(*x.shape[:-1], -1, 8)
    step = 2.0 ** (np.frexp(np.abs(blocks).max(-1, keepdims=True))[1] - 7)
    values = np.clip(rule(blocks / step), -127 - (rule is np.floor), 127) * step
    return values.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def _convolved(x, w, stride, margin):
    padded = np.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1:3], (1, 2))
    return np.einsum("nhwcij,oijc->nhwo", windows[:, ::stride, ::stride], w)


def _standardised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def _attended(q, k, v, keys, head_size=64, scale=None, causal=0):
    result = np.empty_like(q)
    for start in range(0, q.shape[2], head_size):
        head = slice(start, start + head_size)
        scores = q[..., head] @ k[:, :keys, head].swapaxes(1, 2) * (scale or head_size**-0.5)
        weights = np.exp(scores - scores.max())
        weights = np.tril(weights) if causal else weights
        result[..., head] = (
            weights / weights.sum(-1, keepdims=True) @ v[:, head, :keys].swapaxes(1, 2)
        )
    return result


def _computed(kind, xs, constants, shape, keys, attrs):
    x, (w, bias) = xs[0], constants or (None, None)
    match kind:
        case "IConv" | "Conv1x1":
            stride = attrs.get("stride", -(-x.shape[1] // shape[1]))
            return _convolved(x, w, stride, attrs.get("padding", w.shape[1] // 2)) + bias
        case "MatMul":
            return (x @ w.T + bias).ravel()[: math.prod(shape)]
        case "MatMul_Transpose":
            return (x @ w.T + bias).swapaxes(1, 2)
        case "MHA":
            return _attended(*xs, **{"keys": keys, **attrs})
        case "GroupNorm":
            groups = attrs.get("groups", 32)
            grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
            return (
                _standardised(grouped, (1, 3), attrs.get("epsilon", 1e-5)).reshape(x.shape) * w
                + bias
            )
        case "LayerNorm":
            return _standardised(x, -1, attrs.get("epsilon", 1e-5)) * w + bias
        case "SILU":
            return x / (1 + np.exp(-x))
        case "GELU":
            return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
        case "ElwAdd" | "BroadcastAdd":
            return x + xs[1]
        case "ElwMul":
            return x * xs[1]
        case "Concat":
            return np.concatenate(xs, -1)
        case "NNI":
            return x.repeat(shape[1] // x.shape[1], 1).repeat(shape[2] // x.shape[2], 2)
    return np.pad(x, [(0, want - have) for want, have in zip(shape, x.shape, strict=True)])


def evaluate(g, feeds, declared=False, rule=np.rint, **overrides):
    """The outputs, with every padded row computed. An override is a dict of attrs for a type."""

    def stored(name, x):
        return rounded(x, g.tensors[name]["dtype"], rule) if declared else x.astype(float)

    weights = {name: x.transpose(0, 2, 3, 1) if x.ndim == 4 else x for name, x in g.state.items()}
    values = {name: stored(name, x) for name, x in (feeds | weights).items()}
    real = {name: x.shape[-2] for name, x in feeds.items()}
    for op in g.ops:
        kind, (out,), inputs = op["type"].removesuffix("_noqdq"), op["out_args"], op["in_args"]
        attrs = {name: json.loads(attr["value"][0]) for name, attr in op["attrs"].items()}
        xs, constants = [values[x] for x in inputs], [values[x] for x in op["const_args"]]
        keys = real[inputs[1]] if kind == "MHA" else None
        result = _computed(kind, xs, constants, g.shape(out), keys, attrs | overrides.get(kind, {}))
        values[out] = stored(out, result.reshape(g.shape(out)))
        keeps_rows = kind in ("BF16_to_BFP16", "MatMul", "LayerNorm", "GELU")
        real[out] = real[inputs[0]] if keeps_rows else g.shape(out)[-2]
    return {name: values[name].astype(np.float32) for name in g.buffers["out"]["packed_tensors"]}
