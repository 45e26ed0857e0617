"""Reductions, normalisations, running sums, and operators that order or select elements."""

from __future__ import annotations

from benchmarks.operators.cases.resampling import boxes
from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]


def _reduce(op: str, shape: Shape, *axes: int) -> Case:
    return lambda n: n.op(op, n.input(*shape), *([n.ints(*axes)] if axes else []))


def _along(op: str, shape: Shape, axis: int) -> Case:
    return lambda n: n.op(op, n.input(*shape), axis=axis)


def _layer_norm(rows: int, length: int) -> Case:
    return lambda n: n.op(
        "LayerNormalization", n.input(rows, length), n.weights(length), n.weights(length)
    )


def _running_sum(shape: Shape, axis: int) -> Case:
    return lambda n: n.op("CumSum", n.input(*shape, free=(axis,)), n.constant(axis, "int64"))


def _top_k(shape: Shape, k: int) -> Case:
    return lambda n: n.ops(2, "TopK", n.input(*shape), n.ints(k))


def _suppression(count: int, classes: int, most: int, least_score: float, power: int = 1) -> Case:
    """Uniform scores are raised to `power`, so that a large one leaves few candidates."""

    def build(n: Net) -> str:
        corners = n.feed(boxes(n, count, 600)[None], free=(1,))
        scores = n.feed(n.uniform(1, classes, count) ** power)
        limits = n.ints(most), n.floats(0.5), n.floats(least_score)
        return n.op("NonMaxSuppression", corners, scores, *limits)

    return build


CASES: dict[str, Case] = {
    "reduce_axis0": _reduce("ReduceSum", (64, 128, 256), 0),
    "reduce_axis1": _reduce("ReduceMean", (64, 128, 256), 1),
    "reduce_axis2": _reduce("ReduceMax", (64, 128, 256), 2),
    "reduce_all": _reduce("ReduceSum", (64, 128, 256)),
    "reduce_last3": _reduce("ReduceSum", (300000, 3), 1),
    "reduce_tall": _reduce("ReduceSum", (300000, 3), 0),
    "argmax_last": _along("ArgMax", (32, 50257), 1),
    "argmax_chan": _along("ArgMax", (1, 21, 256, 256), 1),
    "softmax_chan": _along("Softmax", (1, 21, 256, 256), 1),
    "softmax_axis0": _along("Softmax", (1024, 1024), 0),
    "softmax_last2": _along("Softmax", (200000, 2), -1),
    "softmax_one_row": _along("LogSoftmax", (1, 128000), -1),
    "instancenorm": lambda n: n.op(
        "InstanceNormalization", n.input(1, 64, 128, 128), n.weights(64), n.weights(64)
    ),
    "lrn": lambda n: n.op("LRN", n.input(1, 96, 55, 55), size=5),
    "cumsum_last": _running_sum((64, 8192), 1),
    "cumsum_first": _running_sum((2048, 256), 0),
    "topk_vocab": _top_k((1, 128000), 50),
    "topk_1000": _top_k((1, 200000), 1000),
    "topk_rows": _top_k((4096, 64), 2),
    "topk_sort": _top_k((1, 32000), 32000),
    "nonzero": lambda n: n.op("NonZero", n.feed(n.numbers(1000, 1000) > 1.5, free=(1,))),
    "unique": lambda n: n.ops(4, "Unique", n.indices(100000, below=5000)),
    "nms": _suppression(5000, classes=1, most=300, least_score=0.05),
    "nms_80class": _suppression(8400, classes=80, most=100, least_score=0.25, power=400),
    "reduce_max_short": _reduce("ReduceMax", (25200, 80), 1),
    "reduce_max_axis0": _reduce("ReduceMax", (512, 2048), 0),
    "reduce_max_all": _reduce("ReduceMax", (512, 2048)),
    "reduce_sum_short": _reduce("ReduceSum", (50000, 17), 1),
    "reduce_l2": _reduce("ReduceL2", (2048, 384), 1),
    "argmax_short": _along("ArgMax", (25200, 80), 1),
    "softmax_rows": _along("Softmax", (12, 197, 197), -1),
    "softmax_short": _along("Softmax", (192, 49, 49), -1),
    "softmax_long": _along("Softmax", (32, 32000), -1),
    "logsoftmax_rows": _along("LogSoftmax", (512, 1000), -1),
    "layernorm": _layer_norm(512, 768),
    "layernorm_short": _layer_norm(16384, 24),
    "reduce_mean_nhwc": _reduce("ReduceMean", (1, 56, 56, 96), 1, 2),
    "reduce_outer_and_inner": _reduce("ReduceSum", (32, 64, 49), 0, 2),
    "reduce_middle_narrow": _reduce("ReduceMax", (2000, 64, 4), 1),
    "reduce_logsumexp": _reduce("ReduceLogSumExp", (512, 1000), 1),
    "softmax_10": _along("Softmax", (20000, 10), -1),
    "softmax_boxes": _along("Softmax", (1, 4, 16, 8400), 2),
    "cumsum_short": _running_sum((40000, 8), 1),
    "cumsum_narrow": _running_sum((100000, 3), 0),
}
