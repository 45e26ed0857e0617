"""Assignments into the caller's arrays."""

import numpy as np
import pytest

import kernweave
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import Kernel
from tests.helpers.descriptions import (
    Builder,
    check,
    check_model,
    compiled,
    constant,
    whole_numbers,
)

# Within one vector, and enough for several threads with a ragged end.
SIDES = (3, 517)


def test_what_each_assignment_returns():
    b = Builder()
    x, other = b.input("x", [4, 9]), b.input("other", [5], "float16")
    p, q, r, s = (b.input(name, [4, 9]) for name in "pqrs")
    b.op("Assign", p, x)
    b.op("InplaceAssign", q, x, other, fake_output=False)
    b.op("InplaceAssign", r, x, x, to=[4, 9], fake_output=True)
    b.op("InplaceAssign", s, constant(2.5), x, fake_output=False)
    got = check(b.finish())
    for name in ("p", "q", "r", "Assign_0", "InplaceAssign_3"):
        np.testing.assert_array_equal(got[name], got["x"], name)
        assert not np.shares_memory(got[name], got["x"])
    np.testing.assert_array_equal(got["InplaceAssign_1"], got["other"], strict=True)
    assert not got["InplaceAssign_2"].any() and (got["s"] == 2.5).all()
    assert not np.shares_memory(got["Assign_0"], got["p"])


def test_an_assignment_that_no_output_needs_still_happens():
    b = Builder()
    x, a = b.input("x", [40]), b.input("a", [40])
    b.op("Assign", a, b.op("Mul", x, 2.0))
    got = check(b.finish(b.op("Neg", x)))
    np.testing.assert_array_equal(got["a"], 2 * got["x"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("side", SIDES)
def test_an_array_may_be_assigned_a_rearrangement_of_itself(side, dtype, rng):
    b = Builder()

    def shifted(a, head):
        return b.op("UnPadAkg", b.op("PadAkg", a, head=head, tail=[0, 0], pad_val=1), tail=head)

    def largest(a, axis):
        return b.op("ReduceMax", a, axis=axis, keep_dims=True)

    backwards = {"begin": [-1, -1], "end": [-side - 1] * 2, "strides": [-1, -1]}
    corner = {"begin": [0, 0], "end": [1, 1], "strides": [1, 1]}
    rows = b.input("rows", [side], "int32")
    values = {
        "transposed": lambda a: b.op("Transpose", a, perm=[1, 0]),
        "symmetric": lambda a: b.op("Add", a, b.op("Transpose", a, perm=[1, 0])),
        "right": lambda a: shifted(a, [0, 1]),
        "down": lambda a: shifted(a, [1, 0]),
        "reversed": lambda a: b.op("StridedSlice", a, **backwards),
        "less_corner": lambda a: b.op("Sub", a, b.op("StridedSlice", a, **corner)),
        "gathered": lambda a: b.op("Gather", a, rows, axis=0),
        "less_rows": lambda a: b.op("Sub", a, b.sum(a, [1], True)),
        "less_columns": lambda a: b.op("Sub", a, b.sum(a, [0], True)),
        "less_largest": lambda a: b.op("Sub", a, largest(a, [])),
        "itself": lambda a: a,
    }
    if dtype != "int32":
        values["squared"] = lambda a: b.op("MatMul", a, a, transpose_a=False, transpose_b=False)
    arrays = [(b.input(name, [side, side], dtype), value) for name, value in values.items()]
    description = b.finish(*[b.store(a, value(a)) for a, value in arrays])
    check(description, whole_numbers(description, rng) | {"rows": np.int32(rng.permutation(side))})


@pytest.mark.parametrize("side", SIDES)
def test_reads_before_see_the_old_value_and_reads_after_the_new(side, rng):
    b = Builder()
    a, x = b.input("a", [side, side]), b.input("x", [side, side])
    old, turned, total = b.op("Mul", a, 1.0), b.op("Transpose", a, perm=[1, 0]), b.sum(a, [0])
    b.store(a, b.op("Add", a, x))
    new = b.op("Mul", a, 1.0)
    late = [b.op("Sub", turned, a), b.op("Add", total, b.sum(a, [1]))]
    last = b.store(a, b.op("Mul", a, old))
    description = b.finish(old, new, *late, last, b.op("Neg", a))
    feeds = whole_numbers(description, rng)
    got = check(description, feeds, exact=True)
    np.testing.assert_array_equal(got[old["tensor_name"]], feeds["a"])
    np.testing.assert_array_equal(got[new["tensor_name"]], feeds["a"] + feeds["x"])
    np.testing.assert_array_equal(got["a"], (feeds["a"] + feeds["x"]) * feeds["a"])


@pytest.mark.parametrize("side", SIDES)
def test_arrays_swap_through_a_saved_value(side, rng):
    b = Builder()
    p, q, r, s = (b.input(name, [side, side]) for name in "pqrs")
    saved = b.op("Mul", p, 1.0)  # simplifying this away must not lose the old contents
    description = b.finish(b.store(p, q), b.store(q, saved), b.store(r, s), b.store(s, r))
    feeds = whole_numbers(description, rng)
    got = check(description, feeds, exact=True)
    for name, source in zip("pqrs", "qpss", strict=True):
        np.testing.assert_array_equal(got[name], feeds[source], name)


def test_assignment_reaches_an_input_through_reshapes():
    b = Builder()
    a, x = b.input("a", [6, 10]), b.input("x", [60])
    flat = b.op("Reshape", b.op("Reshape", a, to=[3, 20]), to=[60])
    stored = b.store(flat, b.op("Sub", x, flat))
    got = check(b.finish(stored, b.op("Neg", a), b.op("Neg", flat)), exact=True)
    np.testing.assert_array_equal(got["Neg_4"], -got["a"])


def test_a_computed_tensor_may_be_assigned_too():
    b = Builder()
    computed, y = b.op("Neg", b.input("x", [20])), b.input("y", [20])
    got = check(b.finish(b.store(computed, y), b.op("Neg", computed)))
    np.testing.assert_array_equal(got["Neg_2"], -got["y"])


def test_an_atomic_sum_overwrites_its_destination():
    b = Builder()
    x = b.input("x", [300, 200])
    targets = {"total": ([1], [0, 1]), "columns": ([200], [0]), "rows": ([300], 1)}
    stores = [
        b.store(b.input(name, shape), b.sum(x, axis, enable_atomic_add=True))
        for name, (shape, axis) in targets.items()
    ]
    got = check(b.finish(*stores), {"x": np.ones((300, 200), np.float32)}, exact=True)
    assert [np.unique(got[name]).tolist() for name in targets] == [[60000], [300], [200]]


def test_a_saved_optimizer_keeps_updating_in_place(tmp_path):
    b = Builder()
    weight, mean, square, gradient = (b.input(name, [301, 333]) for name in "wmvg")
    norm = b.op("Sqrt", b.sum(b.op("Mul", gradient, gradient), [], True))
    clipped = b.op("RealDiv", gradient, b.op("Maximum", norm, 1.0))
    first = b.op("Assign", mean, b.op("Add", b.op("Mul", mean, 0.9), b.op("Mul", clipped, 0.1)))
    grown = b.op("Add", b.op("Mul", square, 0.99), b.op("Mul", clipped, clipped))
    root = b.op("Add", b.op("Sqrt", grown), 1e-6)
    step = b.op("Mul", b.op("RealDiv", mean, root), b.input("rate", []))
    description = b.finish(
        first, b.store(square, grown), b.store(weight, b.op("Sub", weight, step))
    )
    compiled(description).save(tmp_path / "adam.kw")
    model, kernel = kernweave.load(tmp_path / "adam.kw", threads=3), Kernel.of(description)
    feeds = make_inputs(kernel)
    for _ in range(3):
        after = check_model(model, kernel, feeds)
        assert (after["w"] != feeds["w"]).mean() > 0.99
        feeds = {name: after[name] for name in feeds}


@pytest.fixture(scope="module")
def accumulate():
    """a += x transposed, and then b -= x."""
    b = Builder()
    first, second, x = (b.input(name, [40, 40]) for name in "abx")
    added = b.store(first, b.op("Add", first, b.op("Transpose", x, perm=[1, 0])))
    return compiled(b.finish(added, b.store(second, b.op("Sub", second, x))))


@pytest.fixture
def feeds(rng):
    return {name: rng.standard_normal((40, 40), np.float32) for name in "abx"}


@pytest.mark.parametrize("view", [np.s_[:40, :40], np.s_[::2, ::-2]], ids=["corner", "strided"])
def test_a_view_is_written_back_and_its_gaps_are_not(accumulate, feeds, rng, view):
    whole = rng.standard_normal((80, 80), np.float32)
    expected = whole.copy()
    expected[view] += feeds["x"].T
    accumulate.run(feeds | {"a": whole[view]})
    np.testing.assert_array_equal(whole, expected)


def test_column_major_and_unaligned_arrays_are_written_back(accumulate, feeds):
    a, b = np.asfortranarray(feeds["a"]), np.zeros(6401, np.uint8)[1:].view("f4").reshape(40, 40)
    accumulate(a=a, b=b, x=feeds["x"])
    np.testing.assert_array_equal(a, feeds["a"] + feeds["x"].T)
    np.testing.assert_array_equal(b, -feeds["x"])


@pytest.mark.parametrize("offset", [0, 7], ids=["same", "overlapping"])
def test_an_assigned_array_may_also_be_another_input(accumulate, feeds, rng, offset):
    memory = rng.standard_normal(1600 + offset, np.float32)
    a, x = memory[:1600].reshape(40, 40), memory[offset:].reshape(40, 40)
    expected = a + x.T, feeds["b"] - x
    accumulate(a=a, b=feeds["b"], x=x)
    np.testing.assert_array_equal((a, feeds["b"]), expected)


def test_assigned_arrays_may_be_neighbours(accumulate, feeds):
    both = np.zeros((2, 40, 40), np.float32)
    accumulate(a=both[0], b=both[1], x=feeds["x"])
    np.testing.assert_array_equal(both, (feeds["x"].T, -feeds["x"]))


def test_what_cannot_be_updated_is_refused_before_any_update(accumulate, feeds):
    before, frozen = feeds["a"].copy(), feeds["b"].copy()
    frozen.flags.writeable = False
    for unfit in (frozen, frozen.tolist(), feeds["a"], feeds["a"][::-1]):
        with pytest.raises(kernweave.KernweaveError, match="'b'"):
            accumulate.run(feeds | {"b": unfit})
    np.testing.assert_array_equal(feeds["a"], before)
    accumulate.run(feeds | {"x": frozen})  # only assigned inputs need to be writable
    np.testing.assert_array_equal(feeds["a"], before + frozen.T)
