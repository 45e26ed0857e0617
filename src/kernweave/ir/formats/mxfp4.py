"""MXFP4: blocks of 32 four-bit floats, each block with a power of two for its scale."""

from __future__ import annotations

import numpy as np

from kernweave.ir.dtypes import POWER_OF_TWO
from kernweave.ir.formats.blocks import BlockFormat

# The table holds twice the codes' values, which are then whole, so each scale is halved.
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
MXFP4 = BlockFormat("MXFP4", 4, 32, table=(*_DOUBLED, *(-x for x in _DOUBLED)), scales=POWER_OF_TWO)
_HALVED = np.array([0, 0, 1, 1, 2, 3, 4, 5, 8, 8, 9, 9, 10, 11, 12, 13], np.uint8)


def block_scales(exponents: np.ndarray) -> np.ndarray:
    """Turns the stored bytes into the scales of `MXFP4`."""
    return np.asarray((np.maximum(exponents, 1) - 1).view(POWER_OF_TWO))


def block_codes(codes: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """The least scale has no half. Its codes are halved instead, which errs by 2**-128 at most."""
    if exponents.all():
        return codes
    return np.where(np.repeat(exponents == 0, MXFP4.block, 1), _HALVED[codes], codes)
