"""Reports what a model will cost, by type of op, without compiling it to code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kernweave.backend.emit import with_weights_in
from kernweave.export.dynamic_dispatch.scratch import plan_scratch
from kernweave.frontends.dynamic_dispatch.metadata import Metadata, Subgraph
from kernweave.frontends.dynamic_dispatch.shapes import analyse
from kernweave.frontends.dynamic_dispatch.validation import layout_problems, refuse
from kernweave.plan.arena import lower_bound
from kernweave.plan.program import Planned, StoredWeight
from kernweave.plan.sharing import WeightStore
from kernweave.reports.segments import runs_by_interpreter


@dataclass
class Cost:
    """The total cost of all the ops of one type."""

    count: int = 0
    flops: int = 0
    padded_flops: int = 0
    constant_bytes: int = 0
    activation_bytes: int = 0  # read and written
    runnable: bool = True


def _totals(costs: Mapping[str, Cost]) -> dict[str, Any]:
    ranked = sorted(costs.items(), key=lambda item: (-item[1].flops, -item[1].activation_bytes))
    return {
        "ops": sum(cost.count for cost in costs.values()),
        "flops": sum(cost.flops for cost in costs.values()),
        "constant_bytes": sum(cost.constant_bytes for cost in costs.values()),
        "op_types": {name: asdict(cost) for name, cost in ranked},
    }


def _add_costs(graph: Subgraph, costs: Mapping[str, Cost]) -> None:
    facts = analyse(graph)
    refuse(graph, layout_problems(graph))
    counted: set[str] = set()
    for op in graph.ops:
        cost = costs[op.type]
        cost.count += 1
        cost.runnable = op.name in facts
        if cost.runnable:
            cost.flops += facts[op.name].flops
            cost.padded_flops += facts[op.name].padded_flops
        for x in (graph.tensors[name] for name in (*op.inputs, *op.constants, *op.outputs)):
            if x.buffer != "const":
                cost.activation_bytes += x.size
            elif x.name not in counted:
                cost.constant_bytes += x.size
                counted.add(x.name)


def replan_dispatch(metadata: Metadata) -> dict[str, Any]:
    """Checks each DynamicDispatch graph, replans its scratch buffer, and returns the report.

    A new plan that is smaller than the file's is written into `metadata`.
    """
    costs: dict[str, Cost] = defaultdict(Cost)
    graphs = {}
    for name, graph in metadata.graphs.items():
        _add_costs(graph, costs)
        stated = graph.buffers["scratch"].size if "scratch" in graph.buffers else 0
        plan = plan_scratch(graph)
        # A file that was planned better already keeps its plan.
        if plan.size < stated:
            plan.apply()
        graphs[name] = {
            "stated_scratch_bytes": stated,
            "scratch_bytes": min(plan.size, stated),
            "lower_bound_bytes": plan.lower_bound,
        }
    sums = {key: sum(x[key] for x in graphs.values()) for key in next(iter(graphs.values()))}
    return {**_totals(costs), **sums, "graphs": graphs}


def describe_plan(plan: Planned, feeds: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the report on a planned model. Its ops are the kernels after fusion.

    FLOPs and activations are summed over each time that the feeds make a kernel run. The scratch
    memory is that of the segment which needs the most.
    """
    with_weights_in(store := WeightStore(), plan)
    segments = runs_by_interpreter(plan, feeds)
    costs: dict[str, Cost] = defaultdict(Cost)
    uncounted = {weight: weight.size for weight, _ in store.placed}
    for segment in segments:
        for step in segment.program.steps:
            cost = costs[step.kernel.kind]
            cost.count += 1
            cost.flops = cost.padded_flops = cost.flops + segment.total(step.kernel.flops)
            for node, packing in step.kernel.arguments:
                if node.static:
                    cost.constant_bytes += uncounted.pop(StoredWeight(node, packing), 0)
                else:
                    cost.activation_bytes += segment.total(node.size) * node.dtype.itemsize
    runs = [(x.program.arena, sizes) for x in segments for sizes in x.distinct_sizes]
    return {
        "target": plan.target.name,
        **_totals(costs),
        "scratch_bytes": max((arena.offsets(sizes)[1] for arena, sizes in runs), default=0),
        "lower_bound_bytes": max((lower_bound(x.blocks, sizes) for x, sizes in runs), default=0),
        "segments": [
            asdict(x.summary()) | {"flops": sum(x.total(y.kernel.flops) for y in x.program.steps)}
            for x in segments
        ],
    }
