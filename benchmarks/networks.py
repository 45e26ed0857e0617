"""Networks built on the spot from seeded weights, in the form that exporters give them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class _Network:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"weight_{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape: int, deviation: float = 0.1, mean: float = 0.0) -> str:
        return self.constant(self._rng.normal(mean, deviation, shape))

    def conv(
        self, x: str, inputs: int, filters: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> str:
        # Scaled by fan-in, so that activations neither vanish into denormals nor overflow.
        shape = filters, inputs // groups, size, size
        kernel = self.weight(*shape, deviation=math.prod(shape[1:]) ** -0.5)
        pad = size // 2 if size % 2 else 0
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.op("Conv", x, kernel, self.weight(filters), group=groups, **window)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weight(inputs, outputs, deviation=inputs**-0.5))
        return self.op("Add", product, self.weight(outputs))

    def layer_norm(self, x: str, width: int) -> str:
        scale, shift = self.weight(width, mean=1.0), self.weight(width)
        return self.op("LayerNormalization", x, scale, shift, axis=-1, epsilon=1e-6)

    def gelu(self, x: str) -> str:
        erf = self.op("Erf", self.op("Div", x, self.constant(math.sqrt(2))))
        doubled = self.op("Mul", x, self.op("Add", erf, self.constant(1)))
        return self.op("Mul", doubled, self.constant(0.5))

    def tanh_gelu(self, x: str) -> str:
        cube = self.op("Mul", self.op("Mul", x, x), x)
        inner = self.op("Add", x, self.op("Mul", cube, self.constant(0.044715)))
        tanh = self.op("Tanh", self.op("Mul", inner, self.constant(math.sqrt(2 / math.pi))))
        doubled = self.op("Mul", x, self.op("Add", tanh, self.constant(1)))
        return self.op("Mul", doubled, self.constant(0.5))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def self_attention(self, x: str, tokens: int, width: int, heads: int) -> str:
        """Queries, keys and values come from one product."""
        all_three = self.reshape(self.dense(x, width, 3 * width), tokens, 3, heads, -1)
        q, k, v = (
            self.op("Gather", all_three, self.constant(n, np.int64), axis=1) for n in range(3)
        )
        q, v = (self.op("Transpose", part, perm=[1, 0, 2]) for part in (q, v))
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[1, 2, 0]))
        scaled = self.op("Mul", scores, self.constant((width // heads) ** -0.5))
        mixed = self.op("MatMul", self.op("Softmax", scaled), v)
        joined = self.reshape(self.op("Transpose", mixed, perm=[1, 0, 2]), tokens, width)
        return self.dense(joined, width, width)

    def channels_last(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, 2, 3, 1])

    def channels_first(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, 3, 1, 2])

    def pooled(self, x: str) -> str:
        return self.op("Flatten", self.op("GlobalAveragePool", x))

    def model(self, shape: Sequence[int | str], output: str, *sizes: int | str) -> onnx.ModelProto:
        """The output has the input's first axis, and then `sizes`."""
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [shape[0], *sizes])
        graph = helper.make_graph(self._nodes, "network", [x], [y], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mobilenet() -> onnx.ModelProto:
    """Inverted residual blocks with MobileNetV2's sizes, and batch norms already folded."""
    net = _Network()

    def relu6(x: str) -> str:
        return net.op("Clip", x, net.constant(0), net.constant(6))

    x, width = relu6(net.conv("x", 3, 32, 3, stride=2)), 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for stage, (filters, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            wide = 6 * width if stage else width
            y = relu6(net.conv(x, width, wide)) if stage else x
            y = relu6(net.conv(y, wide, wide, 3, 1 if block else stride, groups=wide))
            y = net.conv(y, wide, filters)
            x, width = net.op("Add", x, y) if block else y, filters
    features = net.pooled(relu6(net.conv(x, width, 1280)))
    return net.model([1, 3, 224, 224], net.dense(features, 1280, 1000), 1000)


def convnext() -> onnx.ModelProto:
    """7x7 depthwise convolutions and channels-last MLPs with ConvNeXt-T's sizes."""
    net = _Network()

    def channel_norm(x: str, width: int) -> str:
        return net.channels_first(net.layer_norm(net.channels_last(x), width))

    x = channel_norm(net.conv("x", 3, 96, 4, stride=4), 96)
    for stage, (width, blocks) in enumerate([(96, 3), (192, 3), (384, 9), (768, 3)]):
        if stage:
            x = net.conv(channel_norm(x, width // 2), width // 2, width, 2, stride=2)
        for _ in range(blocks):
            y = net.channels_last(net.conv(x, width, width, 7, groups=width))
            y = net.gelu(net.dense(net.layer_norm(y, width), width, 4 * width))
            y = net.op("Mul", net.dense(y, 4 * width, width), net.weight(width, mean=0.5))
            x = net.op("Add", x, net.channels_first(y))
    features = net.layer_norm(net.pooled(x), 768)
    return net.model([1, 3, 224, 224], net.dense(features, 768, 1000), 1000)


def siglip_layers(
    layers: int = 1, tokens: int = 729, width: int = 1152, heads: int = 16, hidden: int = 4304
) -> onnx.ModelProto:
    """Pre-norm encoder layers, by default with SigLIP So400m/14's sizes."""
    net, x = _Network(), "x"
    for _ in range(layers):
        x = net.op("Add", x, net.self_attention(net.layer_norm(x, width), tokens, width, heads))
        wide = net.tanh_gelu(net.dense(net.layer_norm(x, width), width, hidden))
        x = net.op("Add", x, net.dense(wide, hidden, width))
    return net.model([tokens, width], x, width)


def lstm(steps: int = 200, features: int = 80, hidden: int = 256) -> onnx.ModelProto:
    """Two bidirectional layers and a classifier over their mean, as in a small speech model."""
    net = _Network()
    x, width = net.op("Transpose", "x", perm=[1, 0, 2]), features
    for _ in range(2):
        w, r = (net.weight(2, 4 * hidden, n, deviation=n**-0.5) for n in (width, hidden))
        biases = net.weight(2, 8 * hidden)
        y = net.op("LSTM", x, w, r, biases, hidden_size=hidden, direction="bidirectional")
        x, width = net.reshape(net.op("Transpose", y, perm=[0, 2, 1, 3]), 0, 0, -1), 2 * hidden
    mean = net.op("ReduceMean", x, axes=[0], keepdims=0)
    return net.model([1, steps, features], net.dense(mean, width, 64), 64)


def small_encoder(layers: int = 1, width: int = 32, heads: int = 2) -> onnx.ModelProto:
    """Transformer layers over any batch and length, and the mean of their tokens."""
    net, x = _Network(), "x"
    for _ in range(layers):
        q, k, v = (
            net.op("Transpose", net.reshape(net.dense(x, width, width), 0, 0, heads, -1), perm=axes)
            for axes in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = net.op("MatMul", net.op("Softmax", net.op("MatMul", q, k)), v)
        joined = net.reshape(net.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, width)
        x = net.layer_norm(net.op("Add", x, net.dense(joined, width, width)), width)
        wide = net.gelu(net.dense(x, width, 2 * width))
        x = net.layer_norm(net.op("Add", x, net.dense(wide, 2 * width, width)), width)
    mean = net.op("ReduceMean", x, axes=[1], keepdims=0)
    return net.model(["batch", "length", width], mean, width)


def dense_chain(blocks: int, width: int = 16) -> onnx.ModelProto:
    net, x = _Network(), "x"
    for _ in range(blocks):
        x = net.op("Relu", net.dense(x, width, width))
    return net.model(["batch", width], x, width)


def hourglass(blocks: int, width: int = 16) -> onnx.ModelProto:
    """As in a U-Net, each block of the first half is needed again by its mirror image."""
    net, x, kept = _Network(), "x", []
    for _ in range(blocks // 2):
        kept.append(x := net.op("Relu", net.dense(x, width, width)))
    for skip in reversed(kept):
        x = net.op("Add", net.dense(x, width, width), skip)
    return net.model(["batch", width], x, width)


def unrolled(steps: int, width: int = 16) -> onnx.ModelProto:
    """A recurrence written out, with all its states joined at the end."""
    net, states = _Network(), ["x"]
    for _ in range(steps):
        states.append(net.op("Tanh", net.dense(states[-1], width, width)))
    return net.model(["batch", width], net.op("Concat", *states[1:], axis=1), steps * width)


def residual_blocks(blocks: int, width: int = 16) -> onnx.ModelProto:
    net, x = _Network(), "x"
    for _ in range(blocks):
        y = net.conv(net.op("Relu", net.conv(x, width, width, 3)), width, width)
        x = net.op("Relu", net.op("Add", x, y))
    return net.model(["batch", width, 32, 32], net.pooled(x), width)


def shrinking(
    blocks: int, layers: Sequence[str] = ("crop", "pool", "tile", "conv")
) -> onnx.ModelProto:
    """An image of open size, through layers that each change the formulas of its sizes.

    Layers of any one kind keep those formulas short. With all kinds in turn, they grow deep.
    """
    net, x, width = _Network(), "x", 4
    same = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}
    for layer in itertools.islice(itertools.cycle(layers), blocks):
        if layer == "crop":
            x = net.op("Slice", x, *(net.constant(n, np.int64) for n in ([1, 1], [-1, -1], [2, 3])))
        elif layer == "tile":
            x = net.op("Tile", x, net.constant([1, 1, 4, 4], np.int64))
        elif layer == "pool":
            x = net.op("MaxPool", x, **same)
        else:
            x = net.op("Conv", x, net.weight(width, width, 3, 3, deviation=1 / 6), **same)
    return net.model([1, width, "height", "width"], net.pooled(x), width)


def dilated_filter(width: int = 128, taps: int = 11, dilation: int = 5) -> onnx.ModelProto:
    """One convolution of a vocoder."""
    net, pads = _Network(), [taps // 2 * dilation] * 2
    y = net.op("Conv", "x", net.weight(width, width, taps), dilations=[dilation], pads=pads)
    return net.model([1, width, "samples"], y, width, "samples")


def feed_forward(width: int = 1024) -> onnx.ModelProto:
    net = _Network()
    y = net.dense(net.dense("x", width, 4 * width), 4 * width, width)
    return net.model(["tokens", width], y, width)


def tiny() -> onnx.ModelProto:
    """So little arithmetic that its time is the cost of a call."""
    net = _Network()
    return net.model([1, 16], net.op("Relu", net.dense("x", 16, 16)), 16)


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    "mobilenet": mobilenet,
    "convnext": convnext,
    "lstm": lstm,
    "tiny": tiny,
}
