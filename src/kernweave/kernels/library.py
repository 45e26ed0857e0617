"""Generates the kernels for each group, and only once for groups that are alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeAlias

from kernweave.fusion.description import describe_group, kernel_digest
from kernweave.fusion.groups import Group
from kernweave.ir.registry import op_of
from kernweave.kernels.borrowing import Lender, Original, Twins
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.knobs import Knob, Knobs, Schedule
from kernweave.kernels.registry import generate

# Gives the knobs to override, for a group and its digest.
Scheduler: TypeAlias = Callable[[Group, str], Schedule]


@dataclass(frozen=True)
class Generated:
    """A group's kernels, with the schedule that was asked for and the knobs that were chosen."""

    digest: str  # equal for groups that are alike, in any model
    kernels: list[Kernel]  # to be run in this order
    wanted: Schedule
    knobs: Mapping[str, Knob]
    original: Original

    @property
    def kind(self) -> str:
        return next(kernel.kind for kernel in self.kernels if kernel.kind not in ("pack", "fill"))


def _generated(group: Group, context: Context) -> list[Kernel]:
    kernels = generate(group, context)
    is_product = group.anchor and op_of(group.anchor).is_product
    if is_product and not any(op_of(x).is_costly for x in group.nodes if x is not group.anchor):
        for kernel in kernels:
            kernel.function.delegates = "tile" in kernel.function.callees
    return kernels


class KernelLibrary:
    """Remembers the kernels of one program by their groups' descriptions.

    It generates only those that the `lender` and the `twins` lack.
    A borrowed kernel keeps its own schedule.
    """

    def __init__(
        self, context: Context, lender: Lender | None = None, twins: Twins | None = None
    ) -> None:
        self._context, self._lender = context, lender or Lender({})
        self._twins = None if context.target.is_gpu else twins
        self._known: dict[Hashable, Original] = {}
        self._digests: dict[Hashable, str] = {}

    def kernels_for(self, group: Group, scheduler: Scheduler | None = None) -> Generated:
        description, nodes = describe_group(group, self._context.strides, self._context.overwriting)
        if (digest := self._digests.get(description)) is None:
            digest = self._digests[description] = kernel_digest(description)
        wanted = scheduler(group, digest) if scheduler else self._lender.schedule(group)
        key = description, frozenset(wanted.items())
        if key not in self._known:
            context = replace(self._context, knobs=Knobs(wanted))
            twins = None if wanted else self._twins
            offers = (x.offers(description, context) for x in (self._lender, twins) if x)
            if (original := next(chain.from_iterable(offers), None)) is None:
                original = Original(description, nodes, _generated(group, context), context)
                if twins:
                    twins.add(original)
            self._known[key] = original
        original = self._known[key]
        kernels, counterpart = original.kernels, dict(zip(original.nodes, nodes, strict=True))
        # Tensors that pass between a group's kernels are no part of the graph, and are not shared.
        counterpart |= {
            x: replace(x) for k in kernels for x, _ in k.arguments if x not in counterpart
        }
        kernels = [
            replace(
                kernel,
                arguments=[(counterpart[node], packing) for node, packing in kernel.arguments],
                checks=[(counterpart[node], limit) for node, limit in kernel.checks],
            )
            for kernel in kernels
        ]
        return Generated(digest, kernels, wanted, original.context.knobs.chosen, original)
