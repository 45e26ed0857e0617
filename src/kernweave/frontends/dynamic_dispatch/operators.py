"""The converter of each op type. The rules in shapes.py have already checked the shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernweave.contract.symbolic import estimate, product
from kernweave.frontends.dynamic_dispatch.metadata import Op, Tensor
from kernweave.frontends.dynamic_dispatch.parameters import Parameters
from kernweave.frontends.dynamic_dispatch.shapes import CAST
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.windows import Window
from kernweave.lowerings.activations import gelu, silu, softmax
from kernweave.lowerings.normalisation import inverse_root, standardised
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_WRITTEN_OUT


@dataclass(frozen=True)
class Site:
    """What a converter gets: a builder `b`, and one op's operands, result and parameters."""

    b: Builder
    op: Op
    inputs: list[Node]
    constants: list[Node]  # a weight has a row for each output channel
    out: Tensor
    parameters: Parameters
    feeds_only_silu: bool
    in_own_file: bool  # whether Kernweave wrote the file

    def get(self, name: str, default: Any = None) -> Any:
        return self.parameters.get(self.op, name, default)


def _sizes(x: Node) -> list[int]:
    return [estimate(size) for size in x.shape]


def _biased(s: Site, x: Node) -> Node:
    bias = s.constants[1]
    return s.b.apply("add", x, bias) if static_value(bias).any() else x


def _matrix(s: Site) -> Node:
    w = s.constants[0]
    return s.b.swap_last(s.b.reshape(w, (w.shape[0], product(w.shape[1:]))))


def _product(s: Site) -> Node:
    return _biased(s, s.b.emit("matmul", s.inputs[0], _matrix(s)))


def _convolution(s: Site) -> Node:
    x, (filters, *sizes, _) = s.inputs[0], _sizes(s.constants[0])
    images, high, wide, _ = _sizes(x)
    pixels = s.out.elements // (images * filters)
    padding = s.get("padding")
    margins = tuple(size // 2 if padding is None else padding for size in sizes)

    def window(stride: int) -> Window:
        return Window(tuple(sizes), (stride, stride), (1, 1), margins, margins)

    longest = min(max(high, wide), MOST_WRITTEN_OUT)
    # Unless it is given, the stride is the least that gives the output's shape. Dividing the
    # heights would not find it, as an odd height is no multiple of its stride.
    strides = [stride] if (stride := s.get("stride")) else range(1, longest + 1)
    for stride in strides:
        spatial = window(stride).output((high, wide))
        fits = s.out.shape[1:3] == spatial if len(s.out.shape) == 4 else product(spatial) == pixels
        if fits and product(spatial) == pixels and min(map(estimate, spatial)) > 0:
            return _biased(s, s.b.emit("conv", x, _matrix(s), window=window(stride), groups=1))
    raise UnsupportedError(f"a padding of {margins[0]} and no stride that gives its output's shape")


def _attention(s: Site) -> Node:
    b, (q, k, v) = s.b, s.inputs
    (batch, queries, width), keys = _sizes(q), s.get("keys", _sizes(k)[1])
    heads = s.get("num_heads")
    size = s.get("head_size", width // heads if heads else 64)
    whole = size > 0 and width % size == 0 and heads in (None, width // size)
    check(whole, f"{width} channels are not heads of {size}; set the parameter head_size")
    check(keys <= _sizes(k)[1], f"it has {k.shape[1]} keys, not {keys}")

    def by_head(x: Node, rows: int) -> Node:
        split = b.reshape(b.narrow(x, 1, 0, rows), (batch, rows, width // size, size))
        return b.transpose(split, [0, 2, 1, 3])

    scores = b.emit("matmul", by_head(q, queries), b.swap_last(by_head(k, keys)))
    scores = b.apply("mul", scores, s.get("scale", 1 / math.sqrt(size)))
    if s.get("causal", False):
        seen = b.apply("le", b.iota((queries, keys), 1), b.iota((queries, keys), 0))
        scores = b.apply("select", seen, scores, -math.inf)
    mixed = b.emit("matmul", softmax(b, scores, [3]), by_head(b.swap_last(v), keys))
    return b.transpose(mixed, [0, 2, 1, 3])


def _affine(s: Site, x: Node) -> Node:
    return s.b.apply("add", s.b.apply("mul", x, s.constants[0]), s.constants[1])


def _layer_norm(s: Site) -> Node:
    x = s.inputs[0]
    return _affine(s, standardised(s.b, x, [x.rank - 1], s.get("epsilon", 1e-5))[0])


def _group_norm(s: Site) -> Node:
    b, (batch, *_, channels), groups = s.b, _sizes(s.inputs[0]), s.get("groups", 32)
    if not s.get("channels_last", True):
        raise UnsupportedError("channels first")
    check(channels % groups == 0, f"{channels} channels do not make {groups} groups")
    x = b.reshape(s.inputs[0], (batch, s.inputs[0].size // (batch * channels), channels))

    def group_mean(values: Node) -> Node:
        """Averages each group. Channels are summed first, as a group is too short for vectors."""
        sums = b.reshape(b.reduce("sum", values, [1]), (batch, groups, channels // groups))
        means = b.apply("div", b.reduce("sum", sums, [2]), estimate(x.size) // (batch * groups))
        return b.emit("copy", b.reshape(b.broadcast(means, sums.shape), (batch, 1, channels)))

    centred = b.apply("sub", x, centre := group_mean(x))
    inverse = inverse_root(b, group_mean(b.apply("mul", centred, centred)), s.get("epsilon", 1e-5))
    # Spelt as a sum, so that the centred values are computed again and not stored.
    y = _affine(s, b.apply("mul", b.apply("add", x, b.apply("neg", centre)), inverse))
    if not s.get("activation", False) or s.feeds_only_silu:
        return y  # AMD's converter leaves the attr behind when it splits the SiLU off
    check(
        s.in_own_file or s.parameters.override(s.op, "activation") is not None,
        "activation=1 is ambiguous unless a SILU op alone follows; "
        "set the parameter activation to 1 to apply SiLU here, or to 0",
    )
    return silu(b, y)


def _upsample(s: Site) -> Node:
    b, (batch, high, wide, channels) = s.b, _sizes(s.inputs[0])
    spaced = b.reshape(s.inputs[0], (batch, high, 1, wide, 1, channels))
    down, across = s.out.shape[1] // high, s.out.shape[2] // wide
    return b.broadcast(spaced, (batch, high, down, wide, across, channels))


def _cast(s: Site) -> Node:
    """Converts BF16_to_BFP16, which may add rows of padding. The importer does the rounding."""
    b, x = s.b, s.inputs[0]
    if x.size == s.out.elements:
        return x
    rows, columns = (1, *x.shape)[-2:]
    x, zero = b.reshape(x, (product(x.shape[:-2]), rows, columns)), b.constant(0, FLOAT32)
    return b.emit("pad", x, zero, before=(0, 0, 0), after=(0, s.out.shape[-2] - rows, 0))


CONVERTERS: dict[str, Callable[[Site], Node]] = {
    "IConv": _convolution,
    "Conv1x1": _convolution,
    "MatMul": _product,
    "MatMul_Transpose": lambda s: s.b.swap_last(_product(s)),
    "MHA": _attention,
    "GroupNorm": _group_norm,
    "LayerNorm": _layer_norm,
    "SILU": lambda s: silu(s.b, s.inputs[0]),
    "GELU": lambda s: gelu(s.b, s.inputs[0], s.get("approximate", "none")),
    "ElwAdd": lambda s: s.b.apply("add", *s.inputs),
    "ElwMul": lambda s: s.b.apply("mul", *s.inputs),
    "BroadcastAdd": lambda s: s.b.apply("add", *s.inputs),
    "Concat": lambda s: s.b.concat(s.inputs, s.inputs[0].rank - 1),
    "NNI": _upsample,
    CAST: _cast,
}
