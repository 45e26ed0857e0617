"""Resizing, sampling at computed places, and Fourier transforms."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]


def boxes(n: Net, count: int, extent: int) -> np.ndarray:
    """Returns the two corners of random boxes that begin within a square."""
    corners = n.uniform(count, 2, high=extent)
    return np.hstack([corners, corners + n.uniform(count, 2, low=10, high=10 + extent / 6)])


def _resize(mode: str, shape: Shape, scales: tuple[float, ...], **attributes: Any) -> Case:
    free = [axis for axis, scale in enumerate(scales) if scale != 1]
    return lambda n: n.op(
        "Resize", n.input(*shape, free=free), "", n.floats(*scales), mode=mode, **attributes
    )


def _grid_sample(mode: str, channels: int, side: int) -> Case:
    def build(n: Net) -> str:
        image, grid = n.input(1, channels, side, side), n.uniform(1, side, side, 2, low=-1)
        return n.op("GridSample", image, n.feed(grid, free=(1, 2)), mode=mode)

    return build


def _roi_align(samples: int) -> Case:
    def build(n: Net) -> str:
        image, regions = n.input(1, 256, 50, 50), n.feed(boxes(n, 100, 40), free=(0,))
        owners = n.feed(np.zeros(100, np.int64), free=(0,))
        sizes = {"output_height": 7, "output_width": 7, "sampling_ratio": samples}
        return n.op("RoiAlign", image, regions, owners, **sizes)

    return build


def _short_time_transform(n: Net) -> str:
    hop, window = n.constant(128, np.int64), n.constant(np.hanning(512), np.float32)
    return n.op("STFT", n.input(1, 48000, 1, free=(1,)), hop, window)


CASES: dict[str, Case] = {
    "resize_nearest": _resize(
        "nearest",
        (1, 64, 80, 80),
        (1, 1, 2, 2),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    "resize_linear": _resize("linear", (1, 64, 80, 80), (1, 1, 2, 2)),
    "resize_cubic": _resize("cubic", (1, 3, 256, 256), (1, 1, 2, 2)),
    "resize_antialias": _resize("linear", (1, 3, 720, 1280), (1, 1, 0.25, 0.25), antialias=1),
    "resize_nhwc": _resize("linear", (1, 360, 640, 3), (1, 2, 2, 1)),
    "resize_trilinear": _resize("linear", (1, 8, 32, 32, 32), (1, 1, 2, 2, 2)),
    "resize_1d": _resize("nearest", (1, 192, 500), (1, 1, 8)),
    "gridsample": _grid_sample("linear", channels=32, side=128),
    "gridsample_cubic": _grid_sample("cubic", channels=3, side=256),
    "roialign": _roi_align(samples=2),
    "roialign_adaptive": _roi_align(samples=0),
    "stft": _short_time_transform,
    "dft": lambda n: n.op("DFT", n.input(16, 4096, 2, free=()), "", n.constant(1, np.int64)),
    "resize_nearest_by3": _resize("nearest", (1, 32, 67, 67), (1, 1, 3, 3)),
    "resize_nearest_down": _resize("nearest", (1, 16, 256, 256), (1, 1, 0.5, 0.5)),
    "resize_nearest_uneven": _resize("nearest", (1, 64, 50, 76), (1, 1, 1.75, 1.75)),
    "resize_nearest_nhwc": _resize("nearest", (1, 240, 320, 3), (1, 2, 2, 1)),
    "resize_linear_down": _resize("linear", (1, 3, 720, 1280), (1, 1, 0.3125, 0.3125)),
    "resize_linear_by8": _resize("linear", (1, 21, 33, 33), (1, 1, 8, 8)),
    "gridsample_rgb": _grid_sample("linear", channels=3, side=256),
    "gridsample_nearest": _grid_sample("nearest", channels=32, side=128),
    "resize_nearest_u8": lambda n: n.op(
        "Resize", n.input(1, 64, 80, 80, dtype=np.uint8), "", n.floats(1, 1, 2, 2)
    ),
    "resize_to_sizes": lambda n: n.op(
        "Resize", n.input(1, 128, 25, 38), "", "", n.ints(1, 128, 50, 75)
    ),
    "resize_nearest_by2": _resize("nearest", (1, 256, 20, 20), (1, 1, 2, 2), nearest_mode="floor"),
}
