"""Lists the places at which a mask is true, which every selection by a mask begins with."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Dim
from kernweave.ir.graph import BOOL, INT64, Node
from kernweave.ir.op import Kind, Op, Typed
from kernweave.support.errors import check


def _rule(mask: Node, *, count: Dim) -> Typed:
    """The result holds the places in rising order. The caller has to have counted them."""
    check(mask.dtype == BOOL and mask.rank == 1, f"{mask} is not a vector of booleans")
    return INT64, (count,)


OPS = [Op("true_places", Kind.STRUCTURED, _rule, lambda out, mask, **_: np.flatnonzero(mask))]
