"""Checks each phase of a simulated plan: the bytes that it moves, and every value that it writes.

A phase is judged on the operands that the cores really had. So errors do not add up over a model,
and a narrow precision needs no more tolerance than its own roundings cause.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.mesh.grid import COLUMNS, DEPTH
from kernweave.mesh.holding import Holding
from kernweave.mesh.intervals import Interval, intervals_of
from kernweave.mesh.plan import MeshPlan, Phase, Tensor
from kernweave.mesh.simulator import Simulator
from kernweave.mesh.splits import Split


@dataclass(frozen=True)
class Fault:
    phase: int
    core: int | None  # None if no single core is at fault
    tensor: str
    problem: str


class Checker:
    """Checks a simulator's run. Pass `after_phase` to `Simulator.run`, and then read `fault`.

    `fault` is the first fault that was found, or None.
    """

    def __init__(
        self, plan: MeshPlan, simulator: Simulator, feeds: Mapping[str, np.ndarray]
    ) -> None:
        self._plan, self._simulator, self._feeds = plan, simulator, feeds
        self._partial_dtype = Holding(plan.graph, plan.mesh, plan.precision).other.dtype
        self._computed: dict[Tensor, np.ndarray] = {}  # the checked values of each live tensor
        self._phase_number = 0
        self._faults = self._all_faults()
        self.fault: Fault | None = None

    def after_phase(self, number: int) -> None:
        if self.fault is None:
            self._phase_number = number
            with np.errstate(all="ignore"):
                self.fault = self._traffic_fault() or next(self._faults)
                if number == len(self._plan.phases) - 1:
                    self.fault = self.fault or self._overwritten_result()

    def _fault(self, core: int | None, tensor: str, problem: str) -> Fault:
        return Fault(self._phase_number, core, tensor, problem)

    def _name(self, *tensors: Tensor) -> str:
        """Names tensors for a fault. Those with no name of their own are named after the step."""
        step = ", ".join(self._plan.steps[self._plan.phases[self._phase_number].step].sources[-1:])
        names = (
            x.name if x.node and x.name else f"{x.name or 'a tensor'} of {step}" for x in tensors
        )
        return "; ".join(dict.fromkeys(names))

    def _traffic_fault(self) -> Fault | None:
        """Compares the bytes that the simulator has moved with those that the plan claims."""
        phase, simulator = self._plan.phases[self._phase_number], self._simulator
        fetched = [x for x in phase.fetched if not x.is_resident]
        names = self._name(*(x.access.tensor for x in fetched))
        # The plan counts all of a spread constant, though a core may hold a little of it already.
        spread = [x for x in fetched if x.access.tensor.is_constant]
        homes = [self._plan.homes[x.access.tensor] for x in spread]
        for verb, claimed, moved, counted_in_full in (
            ("receives", phase.received, simulator.received[-1], spread),
            ("sends", phase.sent, simulator.sent[-1], homes),
        ):
            wrong = (claimed < moved) | (claimed > moved + sum(x.sizes for x in counted_in_full))
            if wrong.any():
                core = int(wrong.argmax())
                problem = f"it {verb} {moved[core]:,} bytes, and the plan claims {claimed[core]:,}"
                return self._fault(core, names, problem)
        cycles = int(self._plan.mesh.exchange_cycles(max(phase.received.max(), phase.sent.max())))
        if phase.exchange_cycles != cycles:
            claim = f"the plan claims {phase.exchange_cycles:,}"
            return self._fault(None, names, f"the exchange takes {cycles:,} cycles, and {claim}")
        return None

    def _all_faults(self) -> Iterator[Fault | None]:
        """Yields a fault or None for each phase. Advance it just after that phase has run."""
        plan = self._plan
        last_steps = {x.access.tensor: phase.step for phase in plan.phases for x in phase.fetched}
        for number, (step, phases) in enumerate(
            zip(plan.steps, plan.phases_by_step(), strict=True)
        ):
            tensors = {x.access.tensor for phase in phases for x in phase.fetched}
            known = {x.node: self._operand(x, x.node) for x in tensors if x.node}
            for phase, splits in zip(phases[:-1], self._splits(phases), strict=False):
                expected = [x for split in splits for x in split.partials(known)]
                yield self._wrong_value(phase, expected)
                held = [
                    Interval.exactly(self._computed.pop(x.access.tensor)) for x in phase.results
                ]
                for position, split in enumerate(splits):
                    # An anchor has all of the phase's results; each reduction has one of them.
                    partials = held if step.group.anchor else [held[position]]
                    known[split.node] = split.merged(partials)
            if (anchor := step.group.anchor) and anchor not in known:  # its depth was not split
                ((split,),) = self._splits(phases)
                known[anchor] = split.merged(split.partials(known))
            stored = [x.access.tensor.node for x in phases[-1].results if x.access.tensor.node]
            yield self._wrong_value(phases[-1], intervals_of(stored, known))
            for tensor in tensors:
                if last_steps[tensor] == number and tensor.node not in plan.graph.results:
                    self._computed.pop(tensor, None)

    def _splits(self, phases: list[Phase]) -> list[list[Split]]:
        """Returns, for each phase of a split step, the nodes whose partial results it computes."""
        group, edges = self._plan.steps[phases[0].step].group, phases[0].grid.edges
        if group.anchor:
            return [[Split(group.anchor, edges[DEPTH], self._partial_dtype)]]
        reductions = [x for x in group.members if x.op == "reduce"]
        return [
            [Split(x, edges[COLUMNS], x.dtype) for x in reductions if group.stage[x] == stage]
            for stage in sorted({group.stage[x] for x in reductions})
        ]

    def _operand(self, tensor: Tensor, node: Node) -> Interval:
        """Returns an operand's values as they were computed or given.

        They are not read from the cores' memory, where something may have overwritten them.
        """
        if tensor in self._computed:
            values = self._computed[tensor]
        else:
            given = static_value(node) if node.static else self._feeds[node.attrs["name"]]
            values = self._simulator.rounded(tensor, np.asarray(given, node.dtype))
        return Interval.exactly(values.reshape(tuple(map(estimate, node.shape))))

    def _wrong_value(self, phase: Phase, expected: list[Interval]) -> Fault | None:
        """Checks that the phase wrote every element, and within its expected interval."""
        for buffer, ends in zip(phase.results, expected, strict=True):
            tensor, is_written = buffer.access.tensor, np.zeros(buffer.access.tensor.size, bool)
            low, high = (self._simulator.rounded(tensor, end).ravel() for end in ends)
            for core, elements, found in self._simulator.blocks(buffer):
                is_written[elements] = True
                if not (holds := Interval(low[elements], high[elements]).holds(found)).all():
                    at = holds.argmin()
                    element = int(elements.flat[at])
                    right = " to ".join(dict.fromkeys(str(end[element]) for end in (low, high)))
                    problem = f"element {element:,} is {found.flat[at]!s}, and should be {right}"
                    return self._fault(core, self._name(tensor), problem)
            if not is_written.all():
                return self._fault(
                    None, self._name(tensor), f"no tile writes element {is_written.argmin():,}"
                )
            self._computed[tensor] = self._simulator.value(tensor)
        return None

    def _overwritten_result(self) -> Fault | None:
        """Checks that the graph's results still have the values that were computed for them."""
        for tensor, values in self._computed.items():
            if tensor.node in self._plan.graph.results:
                for core, elements, found in self._simulator.blocks(self._plan.homes[tensor]):
                    if not Interval.exactly(values[elements]).holds(found).all():
                        return self._fault(
                            core, self._name(tensor), "this result has been overwritten"
                        )
        return None
