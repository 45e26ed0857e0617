"""Gives products and attention 16-bit float operands, for processors that multiply those."""

from __future__ import annotations

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, with_views
from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.graph import FLOAT16, DType, Node
from kernweave.ir.indexing import view_chain
from kernweave.passes.precision.coded import as_coded
from kernweave.passes.precision.rounding import round_weights
from kernweave.passes.precision.whole_words import in_whole_words, summed_run

HALVES = {"f16": FLOAT16, "bf16": BFLOAT16}


def exact_half(b: Builder, x: Node) -> DType | None:
    """Returns the 16-bit type that a tensor was widened from, if it was."""
    coded = as_coded(b, x)
    is_half = coded and coded.scale is None and coded.codes.dtype in HALVES.values()
    return coded.codes.dtype if coded and is_half else None


def _halved(b: Builder, x: Node, dtype: DType) -> Node | None:
    """Casts `x` to a 16-bit type, or returns None for weights that the type cannot hold.

    The cast goes beneath any views, where it can fuse into the tensor's producer.
    """
    base, views = view_chain(x)
    if base.op == "cast" and base.inputs[0].dtype == dtype:
        result = base.inputs[0]
    elif not base.static or exact_half(b, base) == dtype:
        with b.attributed_to(base.origins):
            result = b.cast(base, dtype)
    else:
        name = next(name for name, half in HALVES.items() if half == dtype)
        if (coded := round_weights(b, base, name)) is None:
            return None
        result = coded.codes
    return with_views(b, result, views)


def multiplied_operands(node: Node) -> tuple[Node, ...]:
    """Returns the operands of a product or an attention that meet in its multiplications."""
    return node.inputs[: 3 if node.op == "attention" else 2]


def halved_operands(b: Builder, node: Node, dtype: DType) -> list[Node] | None:
    """Returns the node's operands with the multiplied ones cast, or None if one cannot be."""
    operands = multiplied_operands(node)
    halves = [half for x in operands if (half := _halved(b, x, dtype))]
    return [*halves, *node.inputs[len(halves) :]] if len(halves) == len(operands) else None


def in_bfloat16_pairs(b: Builder, node: Node) -> Node | None:
    """Returns a layer or an attention that multiplies two bfloat16 numbers in each lane.

    The result is None where the numbers do not pair up well enough to gain.
    """
    is_attention = node.op == "attention"
    run = estimate(node.inputs[0].shape[-1] if is_attention else summed_run(node))
    if run < 2 or (is_attention and run % 2):
        return None
    if (operands := halved_operands(b, node, BFLOAT16)) is None:
        return None
    if not is_attention:
        operands[:2] = (in_whole_words(b, node, operands[n], 2, is_left=n == 0) for n in (0, 1))
    return b.emit(node.op, *operands, **node.attrs)
