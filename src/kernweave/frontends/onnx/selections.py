"""Operators that pick elements by their values."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import scalar_of
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.selections import compress, non_max_suppression, non_zero, unique
from kernweave.lowerings.sorting import top_k
from kernweave.support.errors import check


def _top_k(s: Site) -> Sequence[Node]:
    counts = s.sizes(1) if s.optional(1) else [s.attr("k")]
    check(len(counts) == 1, f"k must be one number, not {len(counts)}")
    s.attr("sorted", 1)  # sorted=0 allows any order, including the sorted one
    return top_k(s.b, s[0], s.attr("axis", -1), counts[0], bool(s.attr("largest", 1)))


def _compress(s: Site) -> Node:
    check(s[1].rank == 1, f"the condition {s[1]} must have one axis")
    return compress(s.b, s[0], s[1], s.attr("axis", None))


def _unique(s: Site) -> Sequence[Node]:
    return unique(s.b, s[0], s.attr("axis", None), bool(s.attr("sorted", 1)))


def _non_max_suppression(s: Site) -> Node:
    most, overlap = (
        s.optional(2) or s.b.constant(0, INT64),
        s.optional(3) or s.b.constant(0, FLOAT32),
    )
    check(0 <= (scalar_of(overlap) or 0) <= 1, "iou_threshold must lie between 0 and 1")
    centred = bool(s.attr("center_point_box", 0))
    return non_max_suppression(s.b, s[0], s[1], most, overlap, s.optional(4), centred)


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": lambda s: non_zero(s.b, s[0]),
    "TopK": _top_k,
    "Unique": _unique,
}
