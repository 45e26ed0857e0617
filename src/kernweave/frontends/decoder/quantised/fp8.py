"""Eight-bit floats, with a scale for the tensor, for each row, or for each tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kernweave.frontends.decoder.options import check_off, one_of
from kernweave.frontends.decoder.storage import ScaledFloats, Shape, Stored
from kernweave.frontends.decoder.tensors import ReadRows, Tensors
from kernweave.frontends.safetensors_file import FLOAT8S, FLOATS
from kernweave.ir.graph import FLOAT32, FLOAT64
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field

Tile = tuple[int | None, int | None]  # the rows and depth that share a scale. None stands for all
WHOLE: Tile = None, None
ROW: Tile = 1, None
_GROUP_MULTIPLE = 4  # A product applies scales to no shorter runs of the depth.


def read_tile(option: Field) -> Tile:
    sizes = [x.integer(1) for x in option.elements()]
    return (sizes[0], sizes[1]) if len(sizes) == 2 else option.expect("two sizes")


def skip_activation_scales(tensors: Tensors, name: str) -> None:
    stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    tensors.unused -= {stem + x for x in ("activation_scale", "input_scale", "input_zero_point")}


def tile_scales(
    tensors: Tensors, name: str, shape: Shape, tiles: Sequence[Tile]
) -> tuple[int, ReadRows]:
    """Takes a weight's scales, which are for one of `tiles`.

    Returns the depth that each covers, and a reader that has a row for each row of the weight.
    """
    *outer, rows, depth = shape
    sizes = [(min(height or rows, rows), min(width or depth, depth)) for height, width in tiles]
    grids = {(h, w): (*outer, -(-rows // h), -(-depth // w)) for h, w in sizes}
    stored = tensors[name].shape
    fitting = [size for size, grid in grids.items() if grid == stored]
    fitting = fitting or [x for x, grid in grids.items() if math.prod(grid) == math.prod(stored)]
    if fitting[1:]:
        tensors.fail(name, "fits several of the config's schemes", UnsupportedError)
    height, width = size = (fitting or sizes)[0]
    read = tensors.scales(name, grids[size])

    def by_row(wanted: slice) -> np.ndarray:
        matrix, row = np.divmod(np.arange(wanted.start, wanted.stop), rows)
        places = matrix * grids[size][-2] + row // height
        return np.asarray(read(slice(int(places[0]), int(places[-1]) + 1))[places - places[0]])

    return width, by_row


def scaled_floats(
    tensors: Tensors, name: str, scales: str, shape: Shape, tiles: Sequence[Tile]
) -> Stored:
    codes = tensors.take(name, shape, FLOAT8S)
    group, read = tile_scales(tensors, scales, shape, tiles)
    if group < shape[-1] and group % _GROUP_MULTIPLE:
        problem = f"is for runs of {group} weights, which is no multiple of {_GROUP_MULTIPLE}"
        tensors.fail(scales, problem, UnsupportedError)
    skip_activation_scales(tensors, name)
    dtype = FLOAT32 if tensors[scales].dtype == FLOAT64 else tensors[scales].dtype
    form = ScaledFloats(codes.dtype, dtype, group)
    return Stored(form, [codes.read_rows, lambda rows: read(rows).astype(dtype)])


class Fp8:
    def __init__(self, config: Field) -> None:
        check_off(config, "kv_cache_scheme")
        one_of(config.get("activation_scheme", "dynamic"), ["dynamic", "static"])
        one_of(config.get("expert_dtype", "fp8"), ["fp8"])
        block = config.get("weight_block_size", [128, 128])
        self._tiles = [read_tile(block), WHOLE, ROW]

    def covers(self, tensors: Tensors, name: str) -> bool:
        if name not in tensors:
            return False
        has_scale = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
        return has_scale or tensors[name].type_name not in FLOATS

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        # Under either name, the stored numbers are multiplied by it.
        scales = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
        return scaled_floats(tensors, name, scales, shape, self._tiles)
