"""The blocks that real models are made of, spelled as exporters spell them."""

import numpy as np


def dense(net, x, depth, columns):
    product = net.MatMul(x, net.weight(depth, columns, scale=max(depth, 1) ** -0.5))
    return net.Add(product, net.weight(columns))


def layer_norm(net, x, width):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, spread), net.weight(width)), net.weight(width))


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


def scores(net, q, k, rank=4):
    return net.MatMul(q, net.Transpose(k, perm=[*range(rank - 2), rank - 1, rank - 2]))


def encoder_layer(net, x, mask, heads, depth):
    width = heads * depth
    q, k, v = (net.Reshape(dense(net, x, width, width), [0, 0, heads, depth]) for _ in "qkv")
    q, k, v = (net.Transpose(t, perm=[0, 2, 1, 3]) for t in (q, k, v))
    weights = net.Softmax(net.Add(net.Div(scores(net, q, k), depth**0.5), mask))
    mixed = net.Reshape(net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, width])
    x = layer_norm(net, net.Add(dense(net, mixed, width, width), x), width)
    hidden = gelu(net, dense(net, x, width, 2 * width))
    return layer_norm(net, net.Add(dense(net, hidden, 2 * width, width), x), width)


def encoder(net, layers=1, heads=3, depth=8):
    x, mask = net.input(["b", "s", heads * depth]), net.input(["b", 1, 1, "s"])
    for _ in range(layers):
        x = encoder_layer(net, x, mask, heads, depth)
    return x


def conv(net, x, channels, filters, kernel=(3, 3), group=1, **attributes):
    shape = (filters, channels // group, *kernel)
    weights = net.weight(*shape, scale=np.prod(shape[1:]) ** -0.5)
    attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
    return net.Conv(x, weights, net.weight(filters), group=group, **attributes)


def batch_norm(net, x, channels):
    variance = net.rng.uniform(0.5, 2, channels).astype(np.float32)
    return net.BatchNormalization(x, *(net.weight(channels) for _ in range(3)), variance)


def residual_network(net, channels=16):
    x = conv(net, net.input(["b", 3, "h", "w"]), 3, channels, (7, 7), strides=[2, 2])
    x = net.Relu(batch_norm(net, x, channels))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.Relu(batch_norm(net, conv(net, x, channels, channels), channels))
    y = net.Clip(conv(net, y, channels, channels, group=channels), 0.0, 6.0)
    y = batch_norm(net, conv(net, y, channels, channels, (1, 1)), channels)
    return dense(net, net.Flatten(net.GlobalAveragePool(net.Relu(net.Add(x, y)))), channels, 10)
