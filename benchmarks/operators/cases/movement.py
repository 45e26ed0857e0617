"""Operators that move elements: transposes, gathers, scatters, padding and joins."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]


def _transpose(shape: Shape, order: Shape, free: Shape, dtype: DTypeLike = np.float32) -> Case:
    return lambda n: n.op("Transpose", n.input(*shape, dtype=dtype, free=free), perm=order)


def _pad(mode: str, width: int) -> Case:
    widths = (0, 0, width, width) * 2
    return lambda n: n.op("Pad", n.input(1, 64, 128, 128), n.ints(*widths), mode=mode)


def _concat(rows: int, widths: Shape) -> Case:
    return lambda n: n.op("Concat", *(n.input(rows, width) for width in widths), axis=1)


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
    "pad_const": _pad("constant", 1),
    "pad_reflect": _pad("reflect", 3),
    "pad_edge": _pad("edge", 3),
    "concat_last": _concat(25200, (2, 2, 81)),
    "concat_64": _concat(256, (16,) * 64),
    "tile": lambda n: n.op("Tile", n.input(1, 64, 100), n.ints(8, 2, 10)),
    "onehot": lambda n: n.op(
        "OneHot", n.indices(1024, below=1000), n.constant(1000, np.int64), n.floats(0, 1)
    ),
    "compress": lambda n: n.op(
        "Compress", n.input(25200, 85), n.feed(n.numbers(25200) > 2, free=(0,)), axis=0
    ),
}
