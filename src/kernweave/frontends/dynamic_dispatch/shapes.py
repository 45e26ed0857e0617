"""Each op's shape rule, its count of operations, and which of its rows are only padding.

This needs no weights and builds no graph, so a file can be checked and costed in a moment.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from kernweave.frontends.dynamic_dispatch.metadata import Op, Subgraph, Tensor
from kernweave.frontends.dynamic_dispatch.validation import refuse, wiring_problems
from kernweave.support.errors import ModelError, check

CAST = "BF16_to_BFP16"
PRODUCTS = ("MatMul", "MatMul_Transpose")
CONVOLUTIONS = ("IConv", "Conv1x1")
NORMS = ("GroupNorm", "LayerNorm")


@dataclass(frozen=True)
class Padding:
    """Only the first `real` rows along `axis` hold data."""

    axis: int  # -2, or -1 once transposed
    real: int


@dataclass(frozen=True)
class Facts:
    """What a shape rule finds out about an op."""

    padding: Padding | None = None  # of the result
    flops: int = 0  # on real rows; only products count
    padded_flops: int = 0


class _Call:
    """One op's tensors, with the checks that the shape rules share."""

    def __init__(self, op: Op, graph: Subgraph, paddings: dict[str, Padding | None]) -> None:
        self.op = op
        self.inputs, self.constants, self.outputs = (
            [graph.tensors[name] for name in names]
            for names in (op.inputs, op.constants, op.outputs)
        )
        self.paddings = [paddings.get(name) for name in op.inputs]

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def takes(self, inputs: int, constants: int = 0) -> None:
        found = len(self.inputs), len(self.constants), len(self.outputs)
        check(
            found == (inputs, constants, 1),
            f"takes {inputs} inputs and {constants} constants for 1 output, "
            f"not {found[0]} and {found[1]} for {found[2]}",
        )
        for x in (*self.inputs, *self.constants, self.out):
            check(bool(x.shape) and x.elements > 0, f"{x.name!r} has the shape {list(x.shape)}")
        for x in self.constants:
            check(x.buffer == "const", f"the constant {x.name!r} lies in {x.buffer!r}")

    def fits(self, condition: bool) -> None:
        if not condition:
            shapes = ", ".join(str(list(x.shape)) for x in (*self.inputs, *self.constants))
            raise ModelError(f"cannot make {list(self.out.shape)} from {shapes}")

    def real(self, position: int, axis: int) -> int:
        """Returns the unpadded length of an input's axis. No other axis may be padded."""
        padding, x = self.paddings[position], self.inputs[position]
        check(not padding or padding.axis == axis, f"would sum over the padding of {x.name!r}")
        return padding.real if padding else (1, *x.shape)[axis]

    def unpadded(self) -> None:
        check(not any(self.paddings), "mixes rows, and some of its input's are padding")

    def yields(self, shape: tuple[int, ...], padding: Padding | None) -> Padding | None:
        """Checks that a result of this shape reshapes to the output, and returns its padding."""
        self.fits(math.prod(shape) == self.out.elements)
        check(not padding or shape[-2:] == self.out.shape[-2:], "reshapes its padded rows")
        return padding


def _elementwise(c: _Call, count: int) -> Facts:
    c.takes(count)
    c.fits(len({x.shape for x in c.inputs}) == 1)
    return Facts(c.yields(c.inputs[0].shape, _joint(c)))


def _joint(c: _Call) -> Padding | None:
    """Returns the padding that the inputs share, if any."""
    paddings = set(c.paddings) - {None}
    check(len(paddings) < 2, "its inputs are padded differently")
    return next(iter(paddings), None)


def _cast(c: _Call) -> Facts:
    c.takes(1)
    x, out = c.inputs[0], c.out
    if x.elements == out.elements:
        return Facts(c.yields(x.shape, c.paddings[0]))
    same_batch = math.prod(x.shape[:-2]) == math.prod(out.shape[:-2])
    c.fits(same_batch and x.shape[-1] == out.shape[-1] and out.rows > x.rows)
    return Facts(Padding(-2, c.real(0, -2)))


def product_rows(op: Op, graph: Subgraph) -> int:
    """Returns how many rows of each matrix a product keeps, as its output's size shows."""
    x, w, out = (graph.tensors[names[0]] for names in (op.inputs, op.constants, op.outputs))
    return out.elements // (w.shape[-1] * math.prod(x.shape[:-2]))


def _product(c: _Call) -> Facts:
    c.takes(1, 2)
    x, (w, bias) = c.inputs[0], c.constants
    c.fits(len(w.shape) == 2 and w.shape[0] == x.shape[-1] and bias.elements == w.shape[1])
    batch, given = math.prod(x.shape[:-2]), (1, *x.shape)[-2]
    rows = c.out.elements // (w.shape[1] * batch)
    c.fits(0 < rows <= given)
    real, transposed = min(c.real(0, -2), rows), c.op.kind == "MatMul_Transpose"
    padding = Padding(-1 if transposed else -2, real) if real < rows else None
    shape = (batch, w.shape[1], rows) if transposed else (batch, rows, w.shape[1])
    work = 2 * batch * w.elements
    return Facts(c.yields(shape, padding), work * real, work * given)


def _convolution(c: _Call) -> Facts:
    c.takes(1, 2)
    c.unpadded()
    x, (w, bias), out = c.inputs[0], c.constants, c.out
    c.fits(len(x.shape) == len(w.shape) == 4 and w.shape[3] == x.shape[3])
    c.fits(bias.elements == w.shape[0] and out.elements % (w.shape[0] * x.shape[0]) == 0)
    c.fits(c.op.kind == "IConv" or w.shape[1:3] == (1, 1))
    flops = 2 * w.elements * out.elements // w.shape[0]
    return Facts(None, flops, flops)


def _attention(c: _Call) -> Facts:
    c.takes(3)
    q, k, v = (x.shape for x in c.inputs)
    c.fits(len(q) == len(k) == 3 and q[::2] == k[::2] and v == (k[0], k[2], k[1]))
    keys, values = c.real(1, -2), c.real(2, -1)
    check(keys == values, f"has {keys} real keys but {values} real values")
    work = 4 * q[0] * q[2]
    return Facts(c.yields(q, c.paddings[0]), work * c.real(0, -2) * keys, work * q[1] * k[1])


def _norm(c: _Call) -> Facts:
    c.takes(1, 2)
    x = c.inputs[0]
    c.real(0, -2)
    if c.op.kind == "GroupNorm":
        c.unpadded()
        c.fits(len(x.shape) > 1)
    c.fits(all(parameter.elements == x.shape[-1] for parameter in c.constants))
    return Facts(c.yields(x.shape, c.paddings[0]))


def _broadcast_add(c: _Call) -> Facts:
    c.takes(2)
    small, large = sorted((x.shape for x in c.inputs), key=math.prod)
    pairs = zip(reversed(small), reversed((1,) * len(small) + large), strict=False)
    c.fits(all(n in (1, whole) for n, whole in pairs))
    return Facts(c.yields(large, _joint(c)))


def _concat(c: _Call) -> Facts:
    c.takes(max(len(c.inputs), 1))
    c.fits(len({x.shape[:-1] for x in c.inputs}) == 1)
    for position in range(len(c.inputs)):
        c.real(position, -2)
    shape = (*c.inputs[0].shape[:-1], sum(x.shape[-1] for x in c.inputs))
    # Any other last axis could just as well mean a join along another one.
    c.fits(shape[-1] == c.out.shape[-1])
    return Facts(c.yields(shape, _joint(c)))


def _upsample(c: _Call) -> Facts:
    c.takes(1)
    c.unpadded()
    x, out = c.inputs[0].shape, c.out.shape
    c.fits(len(x) == len(out) == 4 and x[::3] == out[::3] and out[1] % x[1] == out[2] % x[2] == 0)
    return Facts()


RULES: dict[str, Callable[[_Call], Facts]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(("SILU", "GELU"), lambda c: _elementwise(c, 1)),
    **dict.fromkeys(("ElwAdd", "ElwMul"), lambda c: _elementwise(c, 2)),
    "MHA": _attention,
    "BroadcastAdd": _broadcast_add,
    "Concat": _concat,
    "NNI": _upsample,
    CAST: _cast,
}


def type_of(kind: str) -> str:
    return kind if kind == CAST else f"{kind}_noqdq"


def is_known(op: Op) -> bool:
    """Returns whether an op has a rule.

    Without the suffix `_noqdq`, a type stands for a quantised kernel, which has other operands.
    """
    return op.kind in RULES and op.type == type_of(op.kind)


def analyse(graph: Subgraph) -> dict[str, Facts]:
    """Returns the facts of each known op, by name. Wrong wiring or shapes are an error."""
    refuse(graph, wiring_problems(graph))
    facts: dict[str, Facts] = {}
    paddings: dict[str, Padding | None] = {}
    problems = []
    for op in filter(is_known, graph.ops):
        try:
            facts[op.name] = RULES[op.kind](_Call(op, graph, paddings))
            paddings[op.outputs[0]] = facts[op.name].padding
        except ModelError as error:
            problems.append(f"{op.place.place}: {op.label} {error}")
    refuse(graph, problems)
    return facts
