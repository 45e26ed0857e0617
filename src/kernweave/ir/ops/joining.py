"""A concat of so many tensors that a kernel cannot have code for each."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import total
from kernweave.ir.graph import Node
from kernweave.ir.op import Kind, Op, Typed
from kernweave.support.errors import check


def _rule(*parts: Node) -> Typed:
    """The parts are matrices, which are put side by side. Their rows have to be dense in memory."""
    kinds = {(x.dtype, x.shape[:-1]) for x in parts}
    check(len(kinds) == 1 and parts[0].rank == 2, "the parts must be matrices of one height")
    return parts[0].dtype, (parts[0].shape[0], total(x.shape[1] for x in parts))


OPS = [Op("join", Kind.STRUCTURED, _rule, lambda out, *x: np.hstack(x), takes_epilogue=False)]
