"""Reports what a model will cost, by type of op, without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from kernweave.contract.symbolic import evaluate
from kernweave.export.dynamic_dispatch.scratch import plan_scratch
from kernweave.frontends.dynamic_dispatch.metadata import Metadata, Subgraph
from kernweave.frontends.dynamic_dispatch.shapes import analyse
from kernweave.frontends.dynamic_dispatch.validation import layout_problems, refuse
from kernweave.plan.arena import lower_bound

if TYPE_CHECKING:
    from kernweave.plan.program import Program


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


def describe_program(program: Program, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Returns the report on a planned program. Its ops are the kernels after fusion."""
    costs: dict[str, Cost] = defaultdict(Cost)
    uncounted = {offset: weight.size for weight, offset in program.weights.items()}
    for step in program.steps:
        cost = costs[step.kernel.kind]
        cost.count += 1
        cost.flops = cost.padded_flops = cost.flops + evaluate(step.kernel.flops, sizes.__getitem__)
        for (node, _), place in zip(step.kernel.arguments, step.places, strict=True):
            if node.static:
                cost.constant_bytes += uncounted.pop(place.where, 0)
            else:
                cost.activation_bytes += (
                    evaluate(node.size, sizes.__getitem__) * node.dtype.itemsize
                )
    return {
        "target": program.target.name,
        **_totals(costs),
        "scratch_bytes": program.arena.offsets(sizes)[1],
        "lower_bound_bytes": lower_bound(program.arena.blocks, sizes),
    }
