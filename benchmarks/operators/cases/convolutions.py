"""Convolutions, transposed convolutions and pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]


def _conv(image: Shape, filters: Shape, pad: int = 0, op: str = "Conv", **attributes: Any) -> Case:
    pads = [pad] * 2 * (len(image) - 2)
    return lambda n: n.op(op, n.input(*image), n.weights(*filters), pads=pads, **attributes)


def _transposed(image: Shape, filters: Shape, stride: int, pad: int = 0, group: int = 1) -> Case:
    strides = [stride] * (len(image) - 2)
    return _conv(image, filters, pad, "ConvTranspose", strides=strides, group=group)


def _pool(
    op: str, image: Shape, size: int, stride: int = 1, pad: int = 0, results: int = 1
) -> Case:
    rank = len(image) - 2
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return lambda n: n.ops(results, op, n.input(*image), **window)


def _residual_blocks(outer: int, inner: int, groups: int) -> Case:
    """Has three blocks, so that the changes of layout at the graph's edges matter little."""

    def build(n: Net) -> str:
        x = n.input(1, outer, 56, 56)
        for _ in range(3):
            y = n.op("Relu", n.op("Conv", x, n.weights(inner, outer, 1, 1)))
            filters = n.weights(inner, inner // groups, 3, 3)
            y = n.op("Relu", n.op("Conv", y, filters, group=groups, pads=[1] * 4))
            x = n.op("Add", x, n.op("Conv", y, n.weights(outer, inner, 1, 1)))
        return x

    return build


def _filters_as_input(n: Net) -> str:
    image, filters = n.input(1, 64, 56, 56), n.input(64, 64, 3, 3, free=())
    return n.op("Conv", image, filters, pads=[1] * 4)


def _quantised(image: Shape, filters: Shape, pad: int, **attributes: Any) -> Case:
    def build(n: Net) -> str:
        def format_of(scale: float, zero: np.integer[Any]) -> tuple[str, str]:
            return n.constant(scale, np.float32), n.constant(zero)

        x = n.input(*image, dtype=np.uint8), *format_of(0.02, np.uint8(128))
        w = n.weights(*filters, dtype=np.int8), *format_of(0.01, np.int8(0))
        result = format_of(0.05, np.uint8(128))
        return n.op("QLinearConv", *x, *w, *result, pads=[pad] * 4, **attributes)

    return build


def _half(image: Shape, filters: Shape, group: int = 1) -> Case:
    def build(n: Net) -> str:
        x, w = n.input(*image, dtype=np.float16), n.weights(*filters, dtype=np.float16)
        return n.op("Conv", x, w, pads=[1] * 4, group=group)

    return build


def _byte_pool(n: Net) -> str:
    x = n.input(1, 64, 112, 112, dtype=np.uint8)
    return n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


CASES: dict[str, Case] = {
    "conv_dw3": _conv((1, 144, 56, 56), (144, 1, 3, 3), 1, group=144),
    "conv_dw5_s2": _conv((1, 240, 28, 28), (240, 1, 5, 5), 2, group=240, strides=[2, 2]),
    "conv_dw_mult2": _conv((1, 64, 56, 56), (128, 1, 3, 3), 1, group=64),
    "conv_group32": _conv((1, 128, 56, 56), (128, 4, 3, 3), 1, group=32),
    "block_resnext": _residual_blocks(256, 128, groups=32),
    "block_mobilenet": _residual_blocks(24, 144, groups=144),
    "conv_dilated": _conv((1, 128, 33, 33), (128, 128, 3, 3), 6, dilations=[6, 6]),
    "conv_1chan_blur": _conv((1, 1, 512, 512), (1, 1, 5, 5), 2),
    "conv_to3": _conv((1, 64, 128, 128), (3, 64, 3, 3), 1),
    "conv_dw3_small": _conv((1, 960, 7, 7), (960, 1, 3, 3), 1, group=960),
    "conv_dw3_s2": _conv((1, 96, 112, 112), (96, 1, 3, 3), 1, group=96, strides=[2, 2]),
    "conv_dw7": _conv((1, 384, 14, 14), (384, 1, 7, 7), 3, group=384),
    "conv_dw_dilated": _conv((1, 256, 33, 33), (256, 1, 3, 3), 6, group=256, dilations=[6, 6]),
    "conv_dw_mult3": _conv((2, 20, 45, 61), (60, 1, 5, 5), 2, group=20),
    "conv_dw_3d": _conv((1, 54, 8, 28, 28), (54, 1, 3, 3, 3), 1, group=54),
    "conv_group8": _conv((1, 256, 28, 28), (256, 8, 3, 3), 1, group=32),
    "conv_group16": _conv((1, 512, 14, 14), (512, 16, 3, 3), 1, group=32),
    "conv_group_1x1": _conv((1, 240, 28, 28), (60, 80, 1, 1), group=3),
    "conv_1x1": _conv((1, 24, 56, 56), (144, 24, 1, 1)),
    "conv_1x1_deep": _conv((1, 1024, 14, 14), (256, 1024, 1, 1)),
    "conv_1x1_s2": _conv((1, 256, 56, 56), (512, 256, 1, 1), strides=[2, 2]),
    "conv_1x1_to1": _conv((1, 32, 256, 256), (1, 32, 1, 1)),
    "conv_3x3": _conv((1, 64, 56, 56), (64, 64, 3, 3), 1),
    "conv_3x3_narrow": _conv((1, 16, 128, 128), (16, 16, 3, 3), 1),
    "conv_3x3_small": _conv((1, 512, 7, 7), (512, 512, 3, 3), 1),
    "conv_1x7": _conv((1, 128, 17, 17), (128, 128, 1, 7)),
    "conv_stem3": _conv((1, 3, 224, 224), (32, 3, 3, 3), 1, strides=[2, 2]),
    "conv_stem7": _conv((1, 3, 224, 224), (64, 3, 7, 7), 3, strides=[2, 2]),
    "conv_patches": _conv((1, 3, 224, 224), (384, 3, 16, 16), strides=[16, 16]),
    "conv_digits": _conv((64, 1, 28, 28), (6, 1, 5, 5)),
    "conv_1d_stft": _conv((1, 1, 48000), (258, 1, 256), strides=[128]),
    "conv_1d_to1": _conv((1, 32, 40000), (1, 32, 7), 3),
    "conv_1d_short": _conv((1, 128, 4), (128, 128, 3), 1),
    "conv_1d": _conv((1, 128, 2000), (128, 128, 7), 9, dilations=[3]),
    "conv_1d_dw31": _conv((1, 256, 500), (256, 1, 31), 15, group=256),
    "conv_1d_wave": _conv((1, 1, 16000), (512, 1, 10), strides=[5]),
    "conv_3d": _conv((1, 16, 16, 32, 32), (32, 16, 3, 3, 3), 1),
    "conv_weights_input": _filters_as_input,
    "convT_2d": _transposed((1, 128, 32, 32), (128, 64, 4, 4), stride=2, pad=1),
    "convT_1d": _transposed((1, 256, 200), (256, 128, 16), stride=8, pad=4),
    "convT_dw": _transposed((1, 64, 64, 64), (64, 1, 4, 4), stride=2, pad=1, group=64),
    "convT_istft": _transposed((1, 514, 200), (514, 1, 512), stride=128),
    "convT_2x2": _transposed((1, 24, 160, 160), (24, 24, 2, 2), stride=2),
    "convT_to3": _transposed((1, 64, 64, 64), (64, 3, 4, 4), stride=2, pad=1),
    "qconv_dw": _quantised((1, 144, 56, 56), (144, 1, 3, 3), 1, group=144),
    "qconv_dw_mult2": _quantised((1, 64, 56, 56), (128, 1, 3, 3), 1, group=64),
    "qconv_group32": _quantised((1, 128, 56, 56), (128, 4, 3, 3), 1, group=32),
    "qconv_3x3": _quantised((1, 64, 56, 56), (64, 64, 3, 3), 1),
    "qconv_1x1": _quantised((1, 96, 56, 56), (128, 96, 1, 1), 0),
    "qconv_stem": _quantised((1, 3, 224, 224), (32, 3, 3, 3), 1, strides=[2, 2]),
    "conv_half_group32": _half((1, 128, 56, 56), (128, 4, 3, 3), group=32),
    "conv_half_to3": _half((1, 64, 128, 128), (3, 64, 3, 3)),
    "maxpool_u8": _byte_pool,
    "maxpool": _pool("MaxPool", (1, 64, 112, 112), 3, stride=2, pad=1),
    "maxpool_spp13": _pool("MaxPool", (1, 256, 20, 20), 13, pad=6),
    "maxpool_indices": _pool("MaxPool", (1, 64, 112, 112), 2, stride=2, results=2),
    "maxpool_2x2": _pool("MaxPool", (1, 64, 112, 112), 2, stride=2),
    "maxpool_5x5": _pool("MaxPool", (1, 256, 20, 20), 5, pad=2),
    "maxpool_small": _pool("MaxPool", (1, 512, 14, 14), 2, stride=2),
    "maxpool_1d": _pool("MaxPool", (1, 128, 3000), 3, stride=3),
    "maxpool_3d": _pool("MaxPool", (1, 32, 16, 56, 56), 2, stride=2),
    "avgpool_2x2": _pool("AveragePool", (1, 128, 56, 56), 2, stride=2),
    "avgpool_7x7": _pool("AveragePool", (1, 1024, 7, 7), 7),
    "avgpool_8x8": _pool("AveragePool", (1, 128, 64, 64), 8, stride=8),
    "avgpool": _pool("AveragePool", (1, 192, 35, 35), 3, pad=1),
    "avgpool_1d": _pool("AveragePool", (8, 7, 720), 25, pad=12),
    "globalpool": lambda n: n.op("GlobalAveragePool", n.input(1, 2048, 7, 7)),
}
