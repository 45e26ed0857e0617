"""The cache against a plain list of rows, and on bad arguments."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kernweave import KernweaveError, QSACache

COUNTERS = ("offset", "pooled_len", "capacities", "reserved", "nbytes")


def storage_of(cache):
    return {buffer.name: buffer.storage for buffer in cache._buffers}


def small_cache(ratio=4, dtype="float32"):
    return QSACache(kv_heads=2, head_dim=3, index_dim=5, ratio=ratio, dtype=dtype)


def random_rows(rng, tokens, blocks):
    """Exact in every type."""
    shapes = [(1, 2, tokens, 3), (1, 2, tokens, 3), (1, tokens, 5), (1, blocks, 5)]
    return [rng.integers(-128, 128, shape) / 128 for shape in shapes]


class CacheMachine(RuleBasedStateMachine):
    """The model holds only the valid rows, and builds new arrays on every change."""

    counts = st.integers(0, 9) | st.sampled_from([255, 256, 257, 700])

    @initialize(ratio=st.integers(1, 7), dtype=st.sampled_from(["bfloat16", "float16", "float32"]))
    def begin(self, ratio, dtype):
        self.cache, self.ratio, self.dtype = small_cache(ratio, dtype), ratio, dtype
        self.rng, self.snapshots = np.random.default_rng(0), []
        self.rows = random_rows(self.rng, 0, 0)

    @property
    def length(self):
        return self.rows[2].shape[1]

    @rule(tokens=counts)
    def append(self, tokens):
        blocks = (self.length + tokens) // self.ratio - self.length // self.ratio
        new, reserved = random_rows(self.rng, tokens, blocks), self.cache.reserved
        self.cache.append(*new)
        self.rows = [np.concatenate(pair, -2) for pair in zip(self.rows, new, strict=True)]
        assert self.cache.reserved == reserved and self.cache.capacities[2] >= reserved[0]

    @rule(tokens=counts)
    def trim(self, tokens):
        left, capacities = max(self.length - tokens, 0), self.cache.capacities
        assert self.cache.trim(tokens) == self.length - left
        assert self.cache.capacities == capacities
        ends = [left, left, left, left // self.ratio]
        self.rows = [x[..., :end, :] for x, end in zip(self.rows, ends, strict=True)]

    @rule(raw=counts, pooled=counts)
    def reserve(self, raw, pooled):
        floors = np.maximum(self.cache.reserved, self.cache.capacities[2:4])
        self.cache.reserve(raw, pooled)
        assert self.cache.reserved == np.maximum(floors, [raw, pooled]).tolist()

    @rule(tokens=counts)
    def ensure(self, tokens):
        self.cache.ensure(tokens)
        raw, pooled = self.cache.capacities[2:4]
        assert raw.bit_count() == pooled.bit_count() == 1 and self.cache.reserved == [raw, pooled]
        assert raw >= self.length + tokens and pooled >= (self.length + tokens) // self.ratio

    @rule()
    def snapshot(self):
        self.snapshots.append((self.cache.snapshot(), self.rows))

    @precondition(lambda self: self.snapshots)
    @rule(choice=st.integers(0, 99), afresh=st.booleans())
    def restore(self, choice, afresh):
        saved, self.rows = self.snapshots[choice % len(self.snapshots)]
        self.cache = small_cache(self.ratio, self.dtype) if afresh else self.cache
        self.cache.restore(saved)
        assert self.cache.capacities == [*[self.length] * 3, self.length // self.ratio, 0]

    @rule()
    def view(self):
        view = self.cache.view()
        if self.length < self.ratio:
            assert view is None
        else:
            want = self.rows[3].swapaxes(1, 2)[None].astype(np.float32)
            np.testing.assert_array_equal(view, want, strict=True)
            assert self.cache.capacities[4] >= self.cache.pooled_len

    @invariant()
    def holds_the_valid_rows(self):
        cache, state = self.cache, self.cache.state()
        assert (cache.offset, cache.pooled_len) == (self.length, self.length // self.ratio)
        assert (state.pooled is None) == (cache.pooled_len == 0)
        for got, want in zip(state, self.rows, strict=True):
            assert not want.size if got is None else got.dtype.name == self.dtype
            assert got is None or np.array_equal(got.astype(float), want)
        keys, values, raw, pooled, _ = cache.capacities
        assert min(keys, raw) >= cache.offset and keys == values and pooled >= cache.pooled_len
        size = np.dtype(self.dtype).itemsize * (6 * (keys + values) + 5 * (raw + pooled))
        assert cache.nbytes == size <= cache.total_nbytes


TestRandomActions = CacheMachine.TestCase
TestRandomActions.settings = settings(max_examples=120, stateful_step_count=30)


def test_growth_copies_each_row_a_bounded_number_of_times(rng):
    cache, copied, rows = small_cache(), 0, random_rows(rng, 256, 64)
    for _ in range(1024):
        before, held = storage_of(cache), cache.offset
        cache.append(*rows)
        copied += sum(held for name, x in storage_of(cache).items() if x is not before[name])
    assert cache.capacities[0] == cache.offset == 262144  # though it was reported in steps of 256
    assert 0 < copied <= 4 * 2 * cache.offset and cache.total_nbytes <= 2 * cache.nbytes


def test_trim_moves_only_the_counters(rng):
    cache = small_cache()
    cache.append(*random_rows(rng, 11, 2))
    storage, contents = storage_of(cache), cache._whole_buffers()
    assert (cache.trim(5), cache.offset, cache.pooled_len) == (5, 6, 1)
    assert all(x is storage[name] for name, x in storage_of(cache).items())
    assert all(map(np.array_equal, cache._whole_buffers(), contents))


def test_all_four_arrays_are_written_from_one_offset_after_a_rewind_into_a_block(rng):
    cache, old, new = small_cache(), random_rows(rng, 9, 2), random_rows(rng, 2, 1)
    cache.append(*old)
    cache.trim(3)
    cache.append(*new)
    for got, before, after, kept in zip(cache.state(), old, new, (6, 6, 6, 1), strict=True):
        np.testing.assert_array_equal(got, np.concatenate([before[..., :kept, :], after], -2))


def test_the_view_keeps_old_blocks_after_a_restore(rng):
    cache, old, new = small_cache(), random_rows(rng, 8, 2), random_rows(rng, 4, 1)
    cache.append(*old)
    cache.restore(cache.snapshot())
    cache.append(*new)
    np.testing.assert_array_equal(cache.view()[0, 0].T, np.concatenate([old[3], new[3]], 1)[0])


def test_without_pooled_keys_a_block_gets_the_mean_of_its_raw_ones(rng):
    cache, (keys, values, raw, _) = small_cache(dtype=ml_dtypes.bfloat16), random_rows(rng, 9, 0)
    for part in (slice(0, 3), slice(3, 9)):
        cache.append(keys[:, :, part], values[:, :, part], raw[:, part])
    want = raw[:, :8].reshape(1, 2, 4, 5).mean(2).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(cache.state().pooled, want, strict=True)


ROWS = random_rows(np.random.default_rng(1), 4, 1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c: c.append(ROWS[0][0], *ROWS[1:]), r"keys must have shape \[1, 2, 4, 3\]"),
        (lambda c: c.append(*ROWS[:2], ROWS[2][:, :3]), r"raw must have shape \[1, 4, 5\]"),
        (lambda c: c.append(*ROWS[:3], ROWS[2]), r"pooled must have shape \[1, 1, 5\]"),
        (lambda c: c.append(ROWS[0], None, ROWS[2]), "values must hold floats"),
        (lambda c: c.append([[1.0], []], *ROWS[1:]), "keys is not an array"),
        (lambda c: c.trim(-1), "n must be a whole number of 0 or more"),
        (lambda c: c.reserve(5000, -1), "pooled must be a whole number"),
        (lambda c: c.reserve(5000, 1 << 60), "not enough memory"),
        (lambda c: c.ensure(1.5), "tokens must be a whole number"),
        (lambda c: c.restore(None), "restore takes what snapshot"),
        (lambda c: c.restore(c.snapshot()._replace(raw=None)), "lacks their raw"),
        (lambda c: c.restore(tuple(ROWS)), "holds float64, but the cache float32"),
        (lambda c: small_cache(ratio=2).restore(c.snapshot()), "pooled must have shape"),
        (lambda c: small_cache(ratio=0), "ratio must be a whole number of 1 or more"),
        (lambda c: small_cache(dtype="int8"), "one of float32, float16, bfloat16"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(action, message):
    cache = small_cache()
    cache.append(*ROWS)
    before = [getattr(cache, key) for key in COUNTERS], cache._whole_buffers()
    with pytest.raises(KernweaveError, match=message):
        action(cache)
    assert [getattr(cache, key) for key in COUNTERS] == before[0]
    assert all(map(np.array_equal, cache._whole_buffers(), before[1]))
