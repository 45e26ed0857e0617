"""Symbolic expressions against plain integers. Every address in a kernel rests on these."""

import itertools
import json
import math
import operator
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernweave.contract import formula_json, symbolic
from kernweave.contract.symbolic import Symbol, evaluate, floor_div, is_nonnegative, substitute
from kernweave.ir.indexing import generic_index, reshape_index

N, M, SIGNED = Symbol("n"), Symbol("m"), Symbol("s", signed=True)
n, m = N.expr, M.expr
INDICES = {"i": n, "j": 4, "k": n * m, "lane": 16}
SYMBOLS = {"n": N, "m": M, "s": SIGNED} | {x: Symbol(x, extent) for x, extent in INDICES.items()}
i, j, k, lane = (SYMBOLS[name].expr for name in INDICES)

# Each operation on expressions, and on integers.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (floor_div, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "ceil_div": (symbolic.ceil_div, lambda a, b: -(-a // b)),
    "min": (symbolic.minimum, min),
    "max": (symbolic.maximum, max),
    "at_least": (symbolic.at_least, lambda a, b: int(a >= b)),
}
DIVISORS = [1, 2, 3, 4, 6, 8, 16, 64, "n", "m", ("*", "n", "m"), ("*", 4, "m"), ("+", "n", 1)]
DIVISORS += [("+", "n", "m"), ("+", "j", 1), ("max", "s", 1), ("//", ("+", "n", 1), 2)]


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*SYMBOLS, *SYMBOLS, -7, -1, 0, 1, 2, 3, 4, 5, 16])
    op = rng.choice([*OPERATIONS, "+", "+", "-", "//", "scale", "scale"])
    left = random_tree(rng, depth - 1)
    if op == "scale":
        return "*", left, rng.choice(DIVISORS)
    divides = op in ("//", "%", "ceil_div")
    return op, left, rng.choice(DIVISORS) if divides else random_tree(rng, depth - 1)


def fold(tree, values, side):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][side](fold(tree[1], values, side), fold(tree[2], values, side))
    return values.get(tree, tree)


def expression(tree):
    return fold(tree, {name: symbol.expr for name, symbol in SYMBOLS.items()}, 0)


def random_point(rng):
    """Sizes, and indices that favour the ends of their ranges, where bounds are tight."""
    point = {name: rng.choice([1, 1, 2, 3, 4, 7, 16, 65]) for name in "nm"}
    point["s"] = rng.choice([-100, -3, -1, 0, 1, 2, 50])
    for name, extent in INDICES.items():
        last = evaluate(extent, point.__getitem__) - 1
        point[name] = rng.choice([0, last, rng.randint(0, last)])
    return point


def samples(seed, count=400):
    rng = random.Random(seed)
    for _ in range(count):
        tree = random_tree(rng, rng.randint(1, 4))
        yield tree, expression(tree), [random_point(rng) for _ in range(12)]


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_the_value(seed):
    for tree, value, points in samples(seed):
        for point in points:
            assert evaluate(value, point.__getitem__) == fold(tree, point, 1), (tree, point)


@pytest.mark.parametrize("seed", range(10, 14))
def test_nothing_negative_is_proved_nonnegative(seed):
    proofs = 0
    for tree, value, points in samples(seed):
        seen = [fold(tree, point, 1) for point in points]
        # The tightest false claims: one past the least and the greatest value seen.
        assert not is_nonnegative(value - min(seen) - 1), tree
        assert not is_nonnegative(max(seen) - 1 - value), tree
        proofs += is_nonnegative(value)
    assert proofs > 100


def test_proofs_hold_where_a_size_is_zero():
    rng = random.Random(1)
    checked = 0
    for _ in range(3000):
        value = expression(random_tree(rng, 3))
        if symbolic.symbols_of(value) <= {N, M, SIGNED, SYMBOLS["j"]}:
            for sizes in [(0, 0), (0, 3), (2, 0)]:
                point = random_point(rng) | dict(zip("nm", sizes, strict=True))
                assert not is_nonnegative(value - evaluate(value, point.__getitem__) - 1), value
                checked += 1
    assert checked > 1000


@pytest.mark.parametrize("seed", range(20, 23))
def test_substituting_numbers_is_evaluating(seed):
    for tree, value, points in samples(seed, 200):
        point = points[0]
        numbers = {SYMBOLS[name]: number for name, number in point.items()}
        assert substitute(value, numbers) == fold(tree, point, 1), (tree, point)
        partly = substitute(value, {symbol: numbers[symbol] for symbol in list(numbers)[::2]})
        assert evaluate(partly, point.__getitem__) == fold(tree, point, 1), (tree, point)


@pytest.mark.parametrize("seed", range(30, 33))
def test_substituting_expressions_keeps_the_value(seed):
    """As when a loop is split into tiles and lanes."""
    tile = Symbol("tile", extent=4)
    mapping = {SYMBOLS["lane"]: 4 * tile.expr + j, SIGNED: i - 2 * m, SYMBOLS["j"]: 3 - j}
    for tree, value, points in samples(seed, 200):
        replaced = substitute(value, mapping)
        for point in points:
            point["tile"] = point["lane"] // 4
            moved = {s.name: evaluate(x, point.__getitem__) for s, x in mapping.items()}
            assert evaluate(replaced, point.__getitem__) == fold(tree, point | moved, 1), tree


def test_a_coefficient_is_the_step_everywhere():
    found = 0
    for tree, value, points in samples(40, 1000):
        step = symbolic.coefficient(value, SYMBOLS["lane"])
        if step is not None:
            found += step != 0
            for point in points:
                low, high = (fold(tree, point | {"lane": x}, 1) for x in (0, point["lane"]))
                assert high - low == point["lane"] * evaluate(step, point.__getitem__), tree
    assert found > 30


def test_json_round_trip_keeps_the_value():
    for tree, value, points in samples(50):
        loaded = formula_json.from_json(json.loads(json.dumps(formula_json.to_json(value))))
        for point in points:
            assert evaluate(loaded, point.__getitem__) == fold(tree, point, 1), tree


def test_the_printed_form_is_python_with_the_same_value():
    for tree, value, points in samples(60):
        assert eval(str(value), {}, points[0]) == fold(tree, points[0], 1), (tree, value)


@settings(max_examples=300)
@given(
    factors=st.lists(st.integers(-70, 70), min_size=4, max_size=4),
    first=st.integers(1, 70),
    second=st.integers(1, 9),
)
def test_division_of_linear_addresses_at_every_index(factors, first, second):
    a, b, c, d = factors
    value = (a * j + b * lane + c * n + d) // first // second
    for x, y, size in itertools.product(range(4), range(16), (0, 5)):
        got = evaluate(value, {"j": x, "lane": y, "n": size}.__getitem__)
        assert got == (a * x + b * y + c * size + d) // first // second


@pytest.mark.parametrize(
    ("value", "simplest"),
    [
        ((n + m) * (n - m), n * n - m * m),
        (n - n, 0),
        ((n * m * 12) // (n * 3), 4 * m),
        ((n * m + n) // (m + 1), n),
        ((16 * i + lane) // 16, i),
        ((16 * i + lane) % 16, lane),
        ((16 * i + lane) // 64, i // 4),
        ((j * n + i) // n, j),
        (k // m * m + k % m, k),
        (n // 2 // 3, n // 6),
        (symbolic.minimum(i, n), i),
        (symbolic.maximum(n, 0), n),
        (symbolic.minimum(n, m), symbolic.minimum(m, n)),
        (symbolic.minimum(symbolic.minimum(n, 512), n), symbolic.minimum(n, 512)),
    ],
)
def test_simplifications_that_fusion_relies_on(value, simplest):
    assert value == simplest
    assert hash(value) == hash(simplest)


def test_an_index_is_told_apart_by_its_range():
    assert Symbol("i", 4) != Symbol("i", 5) != Symbol("i") != Symbol("i", signed=True)


def regrouped(rng, factors):
    """A shape with the factors' product: shuffled or not, merged at random, with stray ones."""
    shape = []
    for factor in rng.sample(factors, len(factors)) if rng.random() < 0.4 else factors:
        if shape and rng.random() < 0.4:
            shape[-1] = shape[-1] * factor
        else:
            shape += [1, factor] if rng.random() < 0.15 else [factor]
    return tuple(shape)


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_reshapes_and_transposes_against_numpy(seed):
    rng = random.Random(seed)
    for _ in range(60):
        factors = rng.choices([1, 2, 2, 3, 4, 5, n, m, n + 1], k=rng.randint(0, 4))
        shapes = [regrouped(rng, factors) for _ in range(rng.randint(2, 4))]
        perms = [rng.sample(range(len(shape)), len(shape)) for shape in shapes]
        index, shape = generic_index(shapes[0]), shapes[0]
        for new, perm in zip(shapes[1:], perms[1:], strict=True):
            index = reshape_index(index, shape, new)
            index, shape = (tuple(x[axis] for axis in perm) for x in (index, new))
        for sizes in [{"n": 1, "m": 2}, {"n": 3, "m": 1}, {"n": 2, "m": 3}]:
            first, *rest = ([evaluate(x, sizes.__getitem__) for x in s] for s in shapes)
            start = end = np.arange(math.prod(first)).reshape(first)
            for new, perm in zip(rest, perms[1:], strict=True):
                end = end.reshape(new).transpose(perm)
            for place in np.ndindex(*first):
                point = sizes | {f"i{axis}": x for axis, x in enumerate(place)}
                found = tuple(evaluate(x, point.__getitem__) for x in index)
                assert min(found, default=0) >= 0 and end[found] == start[place], (shapes, perms)


def test_unravelling_then_ravelling_cancels():
    rng = random.Random(0)
    for _ in range(200):
        shape = tuple(rng.choices([1, 2, 3, 16, n, m, n + 1], k=rng.randint(1, 4)))
        (offset,) = generic_index((symbolic.product(shape),))
        assert symbolic.ravel(symbolic.unravel(offset, shape), shape) == offset, shape
