"""Says which operands of which operators broadcast, and stretches them ahead of the converter.

Converters require open sizes to be equal, so an operator that is not listed here refuses an open
size of 1 where another size belongs. Einsum alone stretches its operands itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from kernweave.contract.symbolic import Dim, symbols_of
from kernweave.ir.broadcasting import may_stretch
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.stretching import common_shape, grown, stretched, stretched_together
from kernweave.support.errors import check

_FIRST_OPSET = 7  # the first that broadcasts as NumPy does


class Operands(Protocol):
    """The part of a `Site` that is needed here."""

    b: Builder
    opset: int
    inputs: list[Node | None]

    def __getitem__(self, position: int) -> Node: ...
    def optional(self, position: int) -> Node | None: ...
    def attr(self, name: str, default: Any = ...) -> Any: ...
    def sizes(self, position: int) -> list[Dim]: ...


def _stretch(s: Operands, position: int, *wanted: Dim | None) -> None:
    if x := s.optional(position):
        s.inputs[position] = stretched(s.b, x, wanted)


def _elementwise(s: Operands) -> None:
    s.inputs = [*stretched_together(s.b, [s[n] for n in range(max(len(s.inputs), 1))])]


def _onto_first(s: Operands, positions: tuple[int, ...]) -> None:
    for position in positions:
        _stretch(s, position, *s[0].shape)


def _batches(s: Operands, right: int = 1) -> None:
    s.inputs[0], s.inputs[right] = stretched_together(s.b, [s[0], s[right]], kept=2)


def _fused_matmul(s: Operands) -> None:
    if not s.attr("transBatchA", 0) and not s.attr("transBatchB", 0):
        _batches(s)


def _gemm(s: Operands) -> None:
    if s[0].rank >= 2 and s[1].rank == 2 and s.attr("beta", 1.0) != 0:
        rows = s[0].shape[-1 if s.attr("transA", 0) else -2]
        _stretch(s, 2, *s[0].shape[:-2], rows, s[1].shape[0 if s.attr("transB", 0) else 1])


def _expand(s: Operands) -> None:
    b, x, sizes = s.b, s[0], tuple(s.sizes(1))
    # The converter itself lets a size that was read from a tensor be 1.
    pairs = list(zip(reversed(x.shape), reversed(sizes), strict=False))
    computed = [
        (n, m) for m, n in pairs if not any(y.signed for y in symbols_of(n) - symbols_of(m))
    ]
    if any(may_stretch(*pair) for pair in (*pairs, *computed)):
        shape = common_shape(b, x.shape, sizes)
        if b.broadcasting.stretches:
            for size in sizes:
                b.require(size, ">=", 0, "a size cannot be negative")
            s.inputs = [stretched(b, x, shape), b.sizes(grown(b, sizes, shape))]


def _attention(s: Operands) -> None:
    if s.optional(3):
        q, k, past = s[0], s[1], s.optional(4)
        check(min(x.rank for x in (q, k, past or k)) >= 3, f"{q} and {k} need a batch and heads")
        heads = q.shape[1] if q.rank == 4 else s.attr("q_num_heads", 0)
        keys = k.shape[-2] + (past.shape[-2] if past else 0)
        # From opset 24, a mask that is short of keys is padded instead.
        _stretch(s, 3, q.shape[0], heads, q.shape[-2], keys if s.opset < 24 else None)


def _attention_bias(s: Operands, position: int) -> None:
    if s[0].rank:
        _stretch(s, position, s[0].shape[0], s.attr("num_heads"), None, None)


def _skip(s: Operands) -> None:
    if s[0].rank == 3:
        _stretch(s, 1, s[0].shape[0], None, None)


_ELEMENTWISE = "Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor BitShift BitwiseAnd"
_ELEMENTWISE += " BitwiseOr BitwiseXor Equal Less LessOrEqual Greater GreaterOrEqual"
_RULES: dict[str, Callable[[Operands], None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    "MatMul": _batches,
    "MatMulInteger": _batches,
    "QLinearMatMul": partial(_batches, right=3),
    "Gemm": _gemm,
    "Expand": _expand,
    "PRelu": partial(_onto_first, positions=(1,)),
    "LayerNormalization": partial(_onto_first, positions=(1, 2)),
    "RMSNormalization": partial(_onto_first, positions=(1,)),
    "SimplifiedLayerNormalization": partial(_onto_first, positions=(1,)),
    "Attention": _attention,
}
_MICROSOFT_RULES: dict[str, Callable[[Operands], None]] = {
    "FusedMatMul": _fused_matmul,
    "TransposeMatMul": _fused_matmul,
    "DynamicQuantizeMatMul": _batches,
    "MatMulIntegerToFloat": _batches,
    "Attention": partial(_attention_bias, position=5),
    "MultiHeadAttention": partial(_attention_bias, position=5),
    "DecoderMaskedMultiHeadAttention": partial(_attention_bias, position=4),
    "GroupQueryAttention": partial(_attention_bias, position=10),
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip,
}


def stretch_operands(s: Operands, domain: str, name: str) -> None:
    """Replaces a node's inputs with views whose open sizes agree wherever they broadcast."""
    rules = {"": _RULES, "ai.onnx": _RULES, "com.microsoft": _MICROSOFT_RULES}.get(domain, {})
    if name in rules and (s.opset >= _FIRST_OPSET or name == "MatMul"):
        rules[name](s)
