"""What all the layers of a step's graph share: its weights, sequences and common parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import accumulate

from kernweave.frontends.decoder.sequences import Sequences
from kernweave.frontends.decoder.weights import Weights
from kernweave.ir.builder import Builder
from kernweave.ir.graph import DType, Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.normalisation import rms_norm
from kernweave.support.errors import UnsupportedError


def width_of(x: Node) -> int:
    """Returns the length of the last axis, which is fixed throughout a language model."""
    width = x.shape[-1]
    assert isinstance(width, int)
    return width


class Step:
    """The graph of one step while it is built. Its methods add the parts that layers share."""

    def __init__(self, b: Builder, weights: Weights, cache_dtype: DType) -> None:
        self.b, self.weights, self.sequences = b, weights, Sequences(b, cache_dtype)
        self._weight = cache(weights)  # A tied table is asked for twice, and is one constant.

    def enter(self, module: str) -> None:
        """Attributes the nodes that are made next to a module."""
        self.b.origins = (Origin.part(module),)

    def weight(self, module: str, *shape: int, name: str = "weight") -> Node:
        """Enters a module, and returns its weight."""
        self.enter(module)
        return self._weight(f"{module}.{name}", shape)

    def check_all_used(self, layers: Sequence[str]) -> None:
        """An unused tensor means that a layer has a feature which the config did not reveal."""
        weights, starts = self.weights, tuple(f"{name}." for name in layers)
        if extra := [x for x in weights.unused if x.startswith(starts) and "rotary_emb" not in x]:
            raise UnsupportedError(f"{weights.label}: the config gives no use for {min(extra)!r}")

    def product(self, x: Node, matrix: Node) -> Node:
        """Multiplies [rows, depth] by a matrix that is stored as [columns, depth]."""
        return self.b.emit("matmul", x, self.b.swap_last(matrix))

    def linear(self, module: str, x: Node, columns: int, biased: bool = False) -> Node:
        result = self.product(x, self.weight(module, columns, width_of(x)))
        if not biased:
            return result
        return self.b.apply("add", result, self.weight(module, columns, name="bias"))

    def split_linear(self, module: str, x: Node, widths: Sequence[int]) -> list[Node]:
        """Applies several projections that a checkpoint stores as one matrix."""
        matrix = self.weight(module, sum(widths), width_of(x))
        return [
            self.product(x, self.b.narrow(matrix, 0, end - width, width))
            for end, width in zip(accumulate(widths), widths, strict=True)
        ]

    def convolved(self, module: str, history: str, x: Node, taps: int, dilation: int = 1) -> Node:
        """Applies a causal convolution to each channel. Its last rows are kept under `history`."""
        b, channels = self.b, width_of(x)
        weights = b.swap_last(b.reshape(self.weight(module, channels, 1, taps), (channels, taps)))
        distances = [tap * dilation for tap in reversed(range(taps))]
        rows = self.sequences.earlier_rows(history, x, distances)
        terms = [b.apply("mul", row, b.narrow(weights, 0, tap, 1)) for tap, row in enumerate(rows)]
        return reduce(partial(b.apply, "add"), terms)

    def heads(self, x: Node, count: int) -> Node:
        """Splits [rows, count * width] into [rows, count, width]."""
        return self.b.reshape(x, (x.shape[0], count, width_of(x) // count))

    def joined(self, x: Node) -> Node:
        """Joins [rows, count, width] into [rows, count * width]."""
        rows, count, width = x.shape
        return self.b.reshape(x, (rows, count * width))

    def scaled(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self.b.apply("mul", x, factor)


@dataclass(frozen=True)
class RMSNorm:
    epsilon: float
    gains_less_one: bool = False  # whether the checkpoint stores each gain less 1

    def __call__(self, step: Step, module: str, x: Node, groups: int = 1) -> Node:
        """Normalises the last axis. Each of `groups` along the axis before has its own gains."""
        b, width = step.b, width_of(x)
        gain = b.reshape(step.weight(module, groups * width), (groups, width))
        if self.gains_less_one:
            gain = b.apply("add", gain, 1)
        return rms_norm(b, x, gain, [x.rank - 1], self.epsilon)[0]
