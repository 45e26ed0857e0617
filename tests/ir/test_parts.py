"""Constant expressions that are computed a part at a time, against the same computed whole."""

import math

import numpy as np
import pytest

from kernweave.ir import builder, parts
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import BFLOAT16, INT8
from kernweave.ir.formats.quantised import peak_bits, repeated
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import evaluate_boxes, evaluate_nodes, static_part, static_value
from kernweave.kernels.packing import Packing
from kernweave.passes.precision.rounding import scaled_columns
from kernweave.plan.program import StoredWeight


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(builder, "EAGER_ELEMENTS", 1)
    monkeypatch.setattr(parts, "MOST_HELD", 600)


class Source:
    """Makes constants, and notes the size of each read."""

    def __init__(self, seed=0):
        self.b, self.rng, self.reads = Builder(), np.random.default_rng(seed), []

    def constant(self, *shape, dtype=FLOAT32, has_rows=True):
        values = self.rng.normal(size=shape).astype(dtype)

        def read(rows=slice(None)):
            self.reads.append((part := values.reshape(-1, shape[-1])[rows]).size)
            return part

        return self.b.weight(read, values.dtype, shape, None, read if has_rows else None)

    def changed(self, x):
        b, rng = self.b, self.rng
        size = x.shape[axis := int(rng.integers(x.rank))]
        match rng.integers(9):
            case 0:
                return b.transpose(x, rng.permutation(x.rank).tolist())
            case 1:
                first = int(rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
                second = math.gcd(x.size // first, int(rng.integers(1, 13)))
                return b.reshape(x, (first, second, x.size // first // second))
            case 2:
                start, step = int(rng.integers(size)), int(rng.choice([1, 1, 2, -1]))
                return b.narrow(x, axis, start, len(range(size)[start::step]), step)
            case 3:
                return b.concat([x, self.constant(*x.shape, has_rows=size % 2), x], axis)
            case 4:
                return b.apply("sub", x, b.reduce("max", x, [axis]))
            case 5:
                return repeated(b, x, axis, 2, 2 * size - 1)
            case 6:
                return b.emit("gather", x, b.constant(rng.permutation(size)), axis=axis)
            case 7:
                after = tuple(2 * (n == axis) for n in range(x.rank))
                return b.emit("pad", x, b.constant(1, FLOAT32), before=(0,) * x.rank, after=after)
        return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def joined(weight):
    return b"".join(make().tobytes() for make in weight.pieces())


def test_any_box_of_a_random_expression():
    for seed in range(150):
        source = Source(seed)
        x, rng = source.constant(4, 6, 10), source.rng
        for _ in range(5):
            x = source.changed(x)
        (want,) = evaluate_nodes([x])
        starts = [int(rng.integers(n)) for n in x.shape]
        box = tuple(range(a, rng.integers(a, n) + 1) for a, n in zip(starts, x.shape, strict=True))
        np.testing.assert_array_equal(evaluate_boxes([(x, box)])[0], want[np.ix_(*box)])
        np.testing.assert_array_equal(static_value(x), want)
        np.testing.assert_array_equal(static_part(x, -1, starts[-1], 7), want[..., starts[-1] : 7])
        assert joined(StoredWeight(x, None)) == want.tobytes()


@pytest.mark.parametrize("experts", [1, 12])
@pytest.mark.parametrize("form", ["as stored", "by columns", "in groups"])
def test_experts_are_packed_a_few_panels_at_a_time(experts, form):
    source = Source()
    b, both = source.b, source.constant(experts, 2 * 70, 16, dtype=BFLOAT16)
    right = b.swap_last(b.narrow(both, 1, 70, 70))
    if form != "as stored":
        coded = scaled_columns(b, b.cast(right, FLOAT32), INT8)
        right, scales = coded.codes, b.narrow(coded.scale, 1, 0, 2, 8)
    if form == "in groups":
        right = b.emit("widen", right, scales, parts=("scale",), group=8, to=FLOAT32)
    weight = StoredWeight(right, Packing.of(right, 16, 1, 8, FLOAT32))
    want = weight.array().tobytes()
    source.reads.clear()
    assert joined(weight) == want and len(want) == weight.size
    assert max(source.reads) <= parts.MOST_HELD and sum(source.reads) == right.size


def test_a_peak_is_found_without_holding_the_weights():
    source = Source()
    x = source.b.swap_last(source.constant(12, 70, 16))
    peak = static_value(source.b.bitcast(peak_bits(source.b, x, [0, 1, 2]), FLOAT32))
    assert max(source.reads) <= parts.MOST_HELD and sum(source.reads) == x.size
    assert peak.item() == np.abs(evaluate_nodes([x])[0]).max()


def test_a_constant_that_can_only_be_read_whole_is_read_once():
    source = Source()
    x = source.b.apply("mul", source.constant(70, 64, has_rows=False), 2)
    joined(StoredWeight(x, Packing(16, 1, 8)))
    joined(StoredWeight(source.b.concat([source.constant(9, 64, has_rows=False), x], 0), None))
    assert source.reads == [70 * 64, 9 * 64, 70 * 64]
