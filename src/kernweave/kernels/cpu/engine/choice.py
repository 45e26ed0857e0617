"""Decides whether a product or an attention runs on the target's matrix engine.

Packing has to be repaid by enough rows. Where the rows are an open size, both forms are generated,
and the sizes of each call leave one of them without tasks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kernweave.contract.symbolic import Dim, estimate, evaluate, minimum
from kernweave.ir.graph import DType
from kernweave.kernels.emitter import Context, Kernel
from kernweave.machine.micro_kernels import MatrixKernel


def engine_for(context: Context, left: DType, steps: Dim, columns: Dim) -> MatrixKernel | None:
    """Returns the matrix micro-kernel for operands of this type, depth and width, if any pays."""
    kernel = context.target.matrix_kernel(left)
    if kernel is None:
        return None
    pays = kernel.suits(estimate(steps), estimate(columns))
    return kernel if context.knobs.switch("matrix", pays) else None


def _only_if(flag: Dim, kernels: list[Kernel]) -> list[Kernel]:
    return [
        replace(x, tasks=x.tasks * flag, flops=x.flops * flag, is_used=x.is_used * flag)
        for x in kernels
    ]


def by_rows(
    rows: Dim,
    fewest: int,
    for_many: Callable[[], list[Kernel]],
    for_few: Callable[[], list[Kernel]],
) -> list[Kernel]:
    """Returns the first kernels from the `fewest` rows on, and the second below that."""
    if evaluate(rows, lambda name: 1) >= fewest:
        return for_many()
    if isinstance(rows, int):
        return for_few()
    are_many = minimum(rows // fewest, 1)
    return _only_if(1 - are_many, for_few()) + _only_if(are_many, for_many())
