"""Plans a DynamicDispatch graph's scratch buffer, with the compiler's own arena planner."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.frontends.dynamic_dispatch.metadata import Subgraph, aligned
from kernweave.frontends.dynamic_dispatch.validation import lifetimes
from kernweave.plan.arena import Block, lower_bound, plan_arena


@dataclass(frozen=True)
class ScratchPlan:
    graph: Subgraph
    offsets: dict[str, int]
    size: int
    lower_bound: int

    def apply(self) -> None:
        """Writes the offsets and the size into the graph's JSON."""
        for name, offset in self.offsets.items():
            self.graph.tensors[name].place.value["offset"] = offset
        if "scratch" in self.graph.buffers:
            self.graph.buffers["scratch"].place.value["buffer_size"] = self.size


def plan_scratch(graph: Subgraph) -> ScratchPlan:
    """Plans for the file's own order of ops and declared sizes. No op works in place."""
    spans = lifetimes(graph)
    sizes = [(graph.tensors[name].size, span) for name, span in spans.items()]
    arena = plan_arena([Block(aligned(size), *span) for size, span in sizes])
    offsets, size = arena.offsets({})
    least = lower_bound([Block(size, *span) for size, span in sizes], {})
    return ScratchPlan(graph, dict(zip(spans, offsets, strict=True)), size, least)
