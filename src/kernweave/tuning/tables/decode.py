"""Decodes a table's keys into expressions, shapes and dtypes.

A compute key writes its numbers with no separator, so it may have several readings: ways to split
the digits. A reading is live if it uses every tensor.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernweave.support.errors import TableError
from kernweave.tuning.tables.vocabulary import GROUPED, OPERANDS, SOMETIMES_GROUPED, nearest
from kernweave.tuning.tables.wiring import Numbers, TooManyReadings, live_choices, splits

_MOST_TENSORS = 2000
_OP = re.compile(r"([A-Za-z](?:\w*?[A-Za-z])?)([0-9]*)(_[01]_[01])?", re.ASCII)
_SHAPE = re.compile(r"((0|[1-9][0-9]{0,18}|\?)(_(0|[1-9][0-9]{0,18}|\?))*)?")


@dataclass(frozen=True)
class Step:
    """One op of a compute key. Tensors are numbered: first the inputs, then each op's result."""

    result: int
    op: str
    suffix: str  # a matmul's transposes, such as "_0_1"
    operands: Sequence[Numbers]  # one for each reading; the nearest tensor comes first

    def _call(self, operands: Numbers) -> str:
        shown = [f"t{tensor}" for tensor in operands]
        shown += ["const"] * (_operand_counts(self.op)[0] - len(operands))
        if self.op in GROUPED and len(operands) == 1:
            shown.append("...")
        flags = zip("ab", self.suffix[1::2], strict=False)
        shown += [f"transpose_{side}" for side, flag in flags if flag == "1"]
        return f"{self.op}({', '.join(shown)})"

    def __str__(self) -> str:
        return f"t{self.result} = {' or '.join(map(self._call, self.operands))}"


@dataclass(frozen=True)
class Computation:
    """A decoded compute key, with all the readings that could not be ruled out."""

    inputs: int
    steps: tuple[Step, ...]
    outputs: Sequence[Numbers]  # one for each reading
    output_counts: frozenset[int]  # the number of outputs in every reading, live or not
    readings: int
    searched: bool = True  # False where there were too many readings to rule any out
    live: bool = True  # False where every reading leaves a tensor unused

    @property
    def ambiguous_at(self) -> list[str]:
        places = [f"t{step.result}" for step in self.steps if len(step.operands) > 1]
        return places + ["the outputs"] * (len(self.outputs) > 1)

    @property
    def unused(self) -> list[int]:
        """The tensors that no reading uses.

        They may still be used in a group of operands, of which a key shows only the first.
        """
        choices = [*self.outputs, *(x for step in self.steps for x in step.operands)]
        return sorted(set(range(self.inputs + len(self.steps))).difference(*choices))

    def lines(self) -> list[str]:
        outputs = (", ".join(f"t{tensor}" for tensor in choice) for choice in self.outputs)
        return [*map(str, self.steps), f"return {' or '.join(outputs)}"]


def is_native(key: str) -> bool:
    """Whether this is a key of Kernweave's own kernels, whose ops are in lower case."""
    return key.islower()


def _operand_counts(op: str) -> tuple[int, int | None]:
    """Returns the fewest and the most operands that an op can have. None means no limit."""
    if op.islower():
        # Kernweave's products may take more operands than AKG's, and its ops are not all AKG's.
        return OPERANDS.get(op.title().replace("_", ""), (0, None))
    return OPERANDS.get(op) or OPERANDS.get(nearest(op, OPERANDS) or "", (0, None))


def op_fields(key: str) -> tuple[int, list[tuple[str, str, str]], str]:
    """Splits a compute key into the input count, the ops, and the outputs' digits.

    Each op is its name, its digits and its suffix.
    """
    *fields, outputs = key.split(".")
    if not fields or not re.fullmatch("[0-9]+", outputs):
        raise TableError("it does not end with the numbers of the outputs")
    inputs = int(fields.pop(0)) if re.fullmatch("0|[1-9][0-9]{0,8}", fields[0]) else 0
    ops = []
    for field in fields:
        if not (match := _OP.fullmatch(field)):
            raise TableError(f"{field!r} is not an op's name followed by distances")
        ops.append((match[1], match[2], match[3] or ""))
    return inputs, ops, outputs


def _step(result: int, op: str, digits: str, suffix: str) -> Step:
    most = _operand_counts(op)[1]
    choices = splits(digits, 1, result, most)
    if not choices and op.islower():
        choices = splits(digits, 1, result, None)
    if not choices:
        limit = "" if most is None else f", {most} at most"
        raise TableError(
            f"t{result} = {op}{digits}: the digits are not rising distances to earlier tensors"
            + limit
        )
    return Step(result, op, suffix, [tuple(result - d for d in choice) for choice in choices])


def _keep_live(found: Computation) -> Computation:
    """Keeps only the readings that use every tensor, or marks the key as having none."""
    tensors = range(found.inputs + len(found.steps))
    # Kernels seldom return an input, or one tensor twice.
    usual = [x for x in found.outputs if len(set(x)) == len(x) and x[0] >= found.inputs]
    assigned = {step.result for step in found.steps if step.op.endswith("Assign")}
    # The strict rule comes first, so rare forms are assumed only if nothing else fits. A rule is
    # the outputs to consider, the ops that may hide operands, and the tensors that may go unused.
    rules: list[tuple[Sequence[Numbers], frozenset[str], set[int]]] = [
        (usual or found.outputs, GROUPED, set()),
        (found.outputs, GROUPED | SOMETIMES_GROUPED, assigned),
    ]
    for outputs, grouping, excused in rules:
        groups = (x for x in found.steps if x.op in grouping and 1 in map(len, x.operands))
        needed = set(tensors[max((x.result for x in groups), default=0) :]) - excused
        kept, readings = live_choices([*(x.operands for x in found.steps), outputs], needed)
        if readings:
            steps = (replace(x, operands=k) for x, k in zip(found.steps, kept, strict=False))
            return replace(found, steps=tuple(steps), outputs=kept[-1], readings=readings)
    return replace(found, live=False)


def decode_compute(key: str) -> Computation:
    """Decodes a compute key.

    Raises TableError if no kernel can have this key, and TooManyReadings if it is too large to
    decode.
    """
    inputs, ops, digits = op_fields(key)
    if (tensors := inputs + len(ops)) > _MOST_TENSORS:
        raise TooManyReadings
    steps = tuple(_step(result, *op) for result, op in enumerate(ops, inputs))
    if not (outputs := splits(digits, 0, tensors - 1, None)):
        raise TableError(f"the outputs {digits} are not rising numbers below {tensors}")
    readings = math.prod(len(step.operands) for step in steps) * len(outputs)
    found = Computation(inputs, steps, outputs, frozenset(map(len, outputs)), readings)
    try:
        return _keep_live(found)
    except TooManyReadings:
        return replace(found, searched=False)


def expand_runs(key: str) -> list[str]:
    """Returns the items of a shape key or a dtype key, with the repeats written out."""
    items = []
    for field in key.split("."):
        item = field.rstrip("-")
        items += [item] * (1 + len(field) - len(item))
    return items


def decode_shapes(key: str) -> list[list[int | str]]:
    """Returns the shapes in a shape key. An open (dynamic) size is "?"."""
    items = expand_runs(key)
    for item in items:
        if not _SHAPE.fullmatch(item):
            raise TableError(f"{item!r} is not sizes joined by '_'")
    return [[x if x == "?" else int(x) for x in item.split("_") if x] for item in items]
