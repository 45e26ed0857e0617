"""gpt-oss's experts in MXFP4, as a tensor of blocks and a tensor of their scales."""

from __future__ import annotations

import numpy as np

from kernweave.frontends.decoder.quantised.groups import unpacked
from kernweave.frontends.decoder.storage import Codes, Shape, Stored
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.ir.formats.mxfp4 import MXFP4, block_codes, block_scales
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field


class Mxfp4:
    """The layers ask for [experts, depth, columns], but the blocks are stored a column to a row."""

    def __init__(self, config: Field) -> None:
        config.members()  # None of its settings changes how the tensors are read.

    def covers(self, tensors: Tensors, name: str) -> bool:
        return f"{name}_blocks" in tensors

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        (*experts, depth, columns), block = shape, MXFP4.block
        if depth % block or not experts:
            problem = f"has to hold experts whose depth is a multiple of {block}"
            tensors.fail(f"{name}_blocks", problem, UnsupportedError)
        grid = (*experts, columns, depth // block)
        pairs = tensors.take(f"{name}_blocks", (*grid, block // 2), ["U8"])
        pairs = pairs._replace(shape=(*grid[:-1], depth // 2))
        exponents = tensors.take(f"{name}_scales", grid, ["U8", "F8_E8M0"])

        def checked(rows: slice) -> np.ndarray:
            values = exponents.read_rows(rows).view(np.uint8)
            if values.max() == 255:
                tensors.fail(f"{name}_scales", "is damaged: it has a scale that is not finite")
            return values

        def codes(rows: slice) -> np.ndarray:
            return block_codes(unpacked(pairs.read_rows(rows), 4, depth), checked(rows))

        parts = [codes, lambda rows: block_scales(checked(rows))]
        return Stored(Codes(MXFP4, is_transposed=True), parts)
