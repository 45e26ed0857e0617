"""Operators that move elements: transposes, gathers, scatters, padding and joins."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]
_IMAGE, _PHOTO = (1, 64, 128, 128), (1, 480, 640, 3)
_FAR = 1 << 62  # a slice's end that lies beyond any axis


def _transpose(shape: Shape, order: Shape, free: Shape, dtype: DTypeLike = np.float32) -> Case:
    return lambda n: n.op("Transpose", n.input(*shape, dtype=dtype, free=free), perm=order)


def _pad(mode: str, shape: Shape, widths: Shape, dtype: DTypeLike = np.float32) -> Case:
    free = [axis for axis, width in enumerate(widths) if width]
    return lambda n: n.op(
        "Pad", n.input(*shape, dtype=dtype, free=free), n.ints(*widths, *widths), mode=mode
    )


def _concat(rows: int, widths: Shape, dtype: DTypeLike = np.float32, free: Shape = ()) -> Case:
    return lambda n: n.op(
        "Concat", *(n.input(rows, width, dtype=dtype, free=free) for width in widths), axis=1
    )


def _slice(shape: Shape, axes: Shape, start: int, end: int, step: int) -> Case:
    def build(n: Net) -> str:
        starts, ends, steps = (n.ints(*[x] * len(axes)) for x in (start, end, step))
        x = n.input(*shape, free=(1, 2) if shape == _PHOTO else None)
        return n.op("Slice", x, starts, ends, n.ints(*axes), steps)

    return build


def _split(shape: Shape, axis: int, sizes: Shape) -> Case:
    return lambda n: n.ops(len(sizes), "Split", n.input(*shape, free=()), n.ints(*sizes), axis=axis)


def _scatter_rows(n: Net) -> str:
    table, rows = n.input(10000, 128), n.feed(n.random.permutation(10000)[:2000, None], free=(0,))
    return n.op("ScatterND", table, rows, n.input(2000, 128, free=(0,)))


def _scatter_sums(n: Net) -> str:
    totals, rows = n.input(5000, 64), n.random.integers(0, 5000, (20000, 1))
    places, terms = n.feed(np.repeat(rows, 64, 1), free=(0,)), n.input(20000, 64, free=(0,))
    return n.op("ScatterElements", totals, places, terms, reduction="add")


CASES: dict[str, Case] = {
    "transpose_2d": _transpose((1024, 1024), (1, 0), free=(1,)),
    "transpose_to_nchw": _transpose((1, 640, 640, 3), (0, 3, 1, 2), free=(1, 2)),
    "transpose_to_nhwc": _transpose((1, 3, 640, 640), (0, 2, 3, 1), free=(2, 3)),
    "transpose_u8": _transpose((1, 640, 640, 3), (0, 3, 1, 2), free=(1, 2), dtype=np.uint8),
    "depth_to_space": lambda n: n.op(
        "DepthToSpace", n.input(1, 48, 128, 128), blocksize=4, mode="CRD"
    ),
    "gather_rows": lambda n: n.op("Gather", n.weights(10000, 384), n.indices(8, 128, below=10000)),
    "gather_last": lambda n: n.op("Gather", n.input(512, 2048), n.indices(512, below=2048), axis=1),
    "gather_elements": lambda n: n.op(
        "GatherElements", n.input(512, 2048), n.indices(512, 512, below=2048), axis=1
    ),
    "gather_nd": lambda n: n.op(
        "GatherND", n.input(128, 128, 64, free=(1,)), n.indices(5000, 2, below=128)
    ),
    "scatter_nd": _scatter_rows,
    "scatter_add": _scatter_sums,
    "pad_const": _pad("constant", _IMAGE, (0, 0, 1, 1)),
    "pad_reflect": _pad("reflect", _IMAGE, (0, 0, 3, 3)),
    "pad_edge": _pad("edge", _IMAGE, (0, 0, 3, 3)),
    "concat_last": _concat(25200, (2, 2, 81)),
    "concat_64": _concat(256, (16,) * 64),
    "tile": lambda n: n.op("Tile", n.input(1, 64, 100), n.ints(8, 2, 10)),
    "onehot": lambda n: n.op(
        "OneHot", n.indices(1024, below=1000), n.constant(1000, np.int64), n.floats(0, 1)
    ),
    "compress": lambda n: n.op(
        "Compress", n.input(25200, 85), n.feed(n.numbers(25200) > 2, free=(0,)), axis=0
    ),
    "pad_wrap": _pad("wrap", _IMAGE, (0, 0, 2, 2)),
    "pad_small_maps": _pad("constant", (1, 512, 14, 14), (0, 0, 1, 1)),
    "pad_nhwc": _pad("constant", _PHOTO, (0, 5, 5, 0)),
    "pad_nhwc_u8": _pad("constant", _PHOTO, (0, 5, 5, 0), np.uint8),
    "pad_nhwc_reflect": _pad("reflect", _PHOTO, (0, 5, 5, 0)),
    "pad_wave": _pad("reflect", (1, 1, 480000), (0, 0, 200)),
    "pad_1d": _pad("constant", (1, 256, 1001), (0, 0, 3)),
    "transpose_odd_out": _transpose((1, 57, 55, 147), (0, 3, 1, 2), free=(1, 2)),
    "transpose_odd_in": _transpose((1, 147, 57, 55), (0, 2, 3, 1), free=(2, 3)),
    "transpose_u8_wide": _transpose((1, 144, 56, 56), (0, 2, 3, 1), free=(2, 3), dtype=np.uint8),
    "transpose_u8_to_nhwc": _transpose((1, 3, 640, 640), (0, 2, 3, 1), (2, 3), np.uint8),
    "transpose_f16": _transpose((768, 1024), (1, 0), free=(1,), dtype=np.float16),
    "transpose_i64": _transpose((500, 600), (1, 0), free=(1,), dtype=np.int64),
    "transpose_heads": _transpose((4, 128, 12, 64), (0, 2, 1, 3), free=(1,)),
    "space_to_depth": lambda n: n.op("SpaceToDepth", n.input(1, 3, 640, 640), blocksize=2),
    "pixel_shuffle": lambda n: n.op("DepthToSpace", n.input(1, 64, 96, 96), blocksize=2),
    "slice_crop": _slice(_IMAGE, (2, 3), 3, -3, 1),
    "slice_step2": _slice((1, 3, 640, 640), (2, 3), 1, _FAR, 2),
    "slice_reverse": _slice((8, 64, 1001), (2,), -1, -_FAR, -1),
    "slice_bgr": _slice(_PHOTO, (3,), -1, -_FAR, -1),
    "split_channels": _split((1, 128, 80, 80), 1, (64, 64)),
    "split_boxes": _split((1, 25200, 85), 2, (2, 2, 81)),
    "concat_wide": _concat(64, (5001, 3002), free=(1,)),
    "concat_u8": _concat(1024, (500, 700), np.uint8, free=(1,)),
    "stack_last": _concat(200000, (1, 1, 1), free=(1,)),
    "expand_rows": lambda n: n.op("Expand", n.input(1, 1, 768), n.ints(8, 128, 768)),
    "expand_last3": lambda n: n.op("Expand", n.input(1, 480, 640, 1, free=(1, 2)), n.ints(3)),
    "expand_mask": lambda n: n.op(
        "Expand", n.feed(n.numbers(4, 1, 1, 509) > 0, free=(3,)), n.ints(1, 1, 509, 1)
    ),
    "gather_rows_u8": lambda n: n.op(
        "Gather", n.weights(10000, 768, dtype=np.uint8), n.indices(8, 128, below=10000)
    ),
    "gather_short_rows": lambda n: n.op("Gather", n.input(50000, 4), n.indices(40000, below=50000)),
    "triu": lambda n: n.op("Trilu", n.input(4, 384, 384, free=(1, 2))),
    "pad_f16": _pad("constant", _IMAGE, (0, 0, 1, 1), np.float16),
    "pad_channels": _pad("constant", _PHOTO, (0, 0, 0, 1)),
    "concat_channels": lambda n: n.op(
        "Concat", *(n.input(1, 64, 40, 40) for _ in range(4)), axis=1
    ),
    "concat_many": _concat(2000, (13,) * 20),
    "concat_cache": lambda n: n.op(
        "Concat", n.input(1, 12, 500, 64), n.input(1, 12, 1, 64), axis=2
    ),
    "transpose_small_squares": _transpose((4096, 7, 7), (0, 2, 1), free=()),
    "transpose_12_channels": _transpose((1, 12, 200, 200), (0, 2, 3, 1), free=(2, 3)),
    "transpose_u8_24": _transpose((1, 112, 112, 24), (0, 3, 1, 2), (1, 2), np.uint8),
    "gather_channels": lambda n: n.op("Gather", n.input(*_IMAGE), n.indices(32, below=64), axis=1),
    "gather_ids": lambda n: n.op("Gather", n.input(200000), n.indices(200000, below=200000)),
    "tile_short": lambda n: n.op("Tile", n.input(4096, 3), n.ints(1, 50)),
    "tile_u8": lambda n: n.op("Tile", n.input(512, 100, dtype=np.uint8), n.ints(4, 4)),
}
