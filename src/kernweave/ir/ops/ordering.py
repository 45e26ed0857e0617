"""Top-k, sorting and non-maximum suppression.

In all of them the two zeros are equal, NaN is the highest number, and the first of equals wins.
"""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Dim
from kernweave.ir.dtypes import INT32
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check


def _ranks(x: Array) -> Array:
    return np.unique(x, return_inverse=True)[1].reshape(x.shape)


def _top_k_rule(scores: Node, *, count: Dim, order: str | None = None) -> Typed:
    """The result holds the positions of each row's `count` highest scores, in rising order.

    With an `order` of "falling" or "rising", it holds the first `count` positions in that order of
    score instead. A row must have at least `count` scores.
    """
    check(scores.dtype.kind in "fiub" and scores.rank == 2, f"cannot rank {scores}")
    return INT32, (scores.shape[0], count)


def _top_k(out: Sizes, scores: Array, *, count: int, order: str | None = None) -> Array:
    ranks = _ranks(scores)
    places = np.argsort(ranks if order == "rising" else -ranks, kind="stable")[:, :count]
    return places if order else np.sort(places)


def _row_order_rule(x: Node) -> Typed:
    """The result holds the numbers of a matrix's rows, sorted lexicographically by row."""
    check(x.dtype.kind in "fiub" and x.rank == 2, f"cannot sort the rows of {x}")
    return INT64, x.shape[:1]


def _row_order(out: Sizes, x: Array) -> Array:
    return np.asarray(np.lexsort([np.arange(len(x)), *_ranks(x).T[::-1]]))


def _suppress_rule(boxes: Node, scores: Node, most: Node, overlap: Node, *, room: Dim) -> Typed:
    """The result lists the boxes that are kept for each image and class, padded with -1.

    `boxes` are [images, boxes, 4]: two low ends and then two high ones. `scores` are [images,
    classes, boxes], and NaN rules a box out. Going down the scores, a box is kept unless its
    intersection over union with a kept one exceeds `overlap`, up to `most` or `room` of them.
    """
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    fits = fits and boxes.dtype == scores.dtype == overlap.dtype == FLOAT32
    check(fits, f"boxes {boxes} and scores {scores} do not fit")
    check(most.rank == overlap.rank == 0 and most.dtype == INT64, "each limit must be one number")
    return INT32, (*scores.shape[:2], room)


def _suppress(
    out: Sizes, boxes: Array, scores: Array, most: Array, overlap: Array, *, room: int
) -> Array:
    result = np.full(out, -1)
    for image, kind in np.ndindex(*out[:2]):
        low, high, own = boxes[image, :, :2], boxes[image, :, 2:], scores[image, kind]
        areas, left = (high - low).prod(1), np.argsort(-own, kind="stable")
        left = left[~np.isnan(own[left])]
        for slot in range(min(room, int(most))):
            if not left.size:
                break
            best, left = left[0], left[1:]
            result[image, kind, slot] = best
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = np.maximum(sides, 0).prod(1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > overlap)]
    return result


OPS = [
    Op("top_k", Kind.STRUCTURED, _top_k_rule, _top_k, is_discontinuous=True),
    Op("row_order", Kind.STRUCTURED, _row_order_rule, _row_order, is_discontinuous=True),
    Op("suppress", Kind.STRUCTURED, _suppress_rule, _suppress, is_discontinuous=True),
]
