"""Element-wise kernels, value by value: accuracy in ulp, special values and casts."""

import math

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from tests.helpers.checks import assert_identical
from tests.helpers.nets import Net, graph_of
from tests.helpers.random_graphs import DTYPES

# The exact function, and the largest error allowed in units in the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Tanh": (np.tanh, 7),
    "Erf": (np.vectorize(math.erf), 4),
}


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            7.25,
            2047,
            info.max,
            info.tiny,
            info.smallest_subnormal,
        ]
        sizes = np.array([*sizes, np.inf, np.nan, 1 / info.eps + 1, 0.5 - info.eps / 4], dtype)
        return np.concatenate([sizes, -sizes])
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, info.max, info.max - 1, info.max // 2 + 1]
    return np.array(values + [-1, -2, -7, info.min] * (dtype.kind == "i"), dtype)


def both(net, outputs, feeds, target):
    model = net.model(*outputs)
    return kernweave.compile(model, target=target).run(feeds), interpret(graph_of(model), feeds)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_error_in_ulp(op, target, rng):
    exact, allowed = FUNCTIONS[op]
    every_exponent = rng.integers(0, 1 << 32, 100_000, np.uint32).view(np.float32)
    ranges = [np.linspace(-end, end, 50_001) for end in (2, 10, 105)]
    x = np.concatenate([every_exponent, *ranges, edge_values("float32")], dtype=np.float32)
    net = Net()
    y = net.node(op, net.input(["n"]))
    got = kernweave.compile(net.model(y), target=target)(x0=x)[y]
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64))
        rounded = want.astype(np.float32)
        errors = np.abs(got - want) / np.spacing(np.abs(rounded))
    special = ~np.isfinite(rounded) | ~np.isfinite(x) | (x == 0)
    np.testing.assert_array_equal(got[special], rounded[special])
    assert (np.signbit(got) == np.signbit(rounded))[x == 0].all()
    assert errors[~special].max() <= allowed, x[~special][errors[~special].argmax()]


def ulps(got, want):
    """Returns the errors in ulp, once infinities, NaN and the signs of zeros have matched."""
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        errors = np.abs(got - want) / np.spacing(np.abs(rounded))
    special = ~np.isfinite(rounded)
    np.testing.assert_array_equal(got[special], rounded[special])
    assert (np.signbit(got) == np.signbit(rounded))[want == 0].all()
    return errors[~special]


@pytest.mark.parametrize("op", ["Exp", "Log", "Tanh"])
def test_float64_error_in_ulp(op, target, rng):
    every_exponent = rng.integers(0, 1 << 64, 20_000, np.uint64).view(np.float64)
    ranges = [np.linspace(-end, end, 20_001) for end in (2, 30, 750)]
    x, net = np.concatenate([every_exponent, *ranges, edge_values("float64")]), Net()
    y = net.node(op, net.input(["n"], "float64"))
    got = kernweave.compile(net.model(y), target=target)(x0=x)[y]
    with np.errstate(all="ignore"):
        assert ulps(got, FUNCTIONS[op][0](x.astype(np.longdouble))).max() <= 4


def test_a_power_is_within_an_ulp(target, rng):
    bases = np.concatenate([np.exp(rng.uniform(-100, 88, 300)), rng.uniform(-3, 3, 300)])
    exponents = np.concatenate([rng.uniform(-2, 2, 100), np.arange(-130, 130, 3.5), [2**23 + 1]])
    x, y = (np.concatenate([z, edge_values("f4")], dtype="f4") for z in (bases, exponents))
    net = Net()
    z = net.Pow(net.input(["n", 1]), net.input(["m"]))
    got = kernweave.compile(net.model(z), target=target)(x0=x[:, None], x1=y)[z]
    with np.errstate(all="ignore"):
        assert ulps(got, np.power(x[:, None].astype("f8"), y.astype("f8"))).max() <= 0.55


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "int64"])
def test_exact_operators_on_every_pair_of_edge_values(dtype, target):
    net, values, kind = Net(), edge_values(dtype), np.dtype(dtype).kind
    a, b = net.input(["n", 1], dtype), net.input(["m"], dtype)
    binary = ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "LessOrEqual", "Equal"]
    unary = ["Abs", "Sign", "Relu"] + ["Neg"] * (kind != "u")
    unary += ["Floor", "Ceil", "Round", "Sqrt", "IsNaN", "IsInf"] * (kind == "f")
    # One output, and so one kernel, for each arity.
    binary = [net.node(op, a, b) for op in binary + ["Pow"] * (kind != "f")]
    outputs = [
        net.Concat(*(net.Unsqueeze(net.cast(y, dtype), [0]) for y in results), axis=0)
        for results in (binary, [net.node(op, b) for op in unary])
    ]
    assert_identical(*both(net, outputs, {a: values[:, None], b: values}, target))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int16", "uint16", "uint8"])
def test_quotients_and_remainders_are_exact(dtype, rng):
    values = rng.integers(0, 256, 1200, np.uint8).view(dtype)
    small = rng.uniform(0, 100, 200).astype(dtype)
    x, net = np.concatenate([small, values, edge_values(dtype)]), Net()
    a, b = net.input(["n", 1], dtype), net.input(["m"], dtype)
    assert_identical(
        *both(net, [net.Div(a, b), net.Mod(a, b, fmod=1)], {a: x[:, None], b: x}, "cpu")
    )


@pytest.mark.parametrize("source", ["float32", *DTYPES])
def test_casts_between_all_types(source):
    net, values = Net(), edge_values(source)
    x = net.input(["n"], source)
    # A float outside an integer type's range has no defined result.
    small = (
        net.Where(net.Less(net.Abs(x), values[8:9] / 20), x, values[:1]) if "float" in source else x
    )
    safe = {"i": small, "u": net.Abs(small) if "float" in source else x}
    outputs = [net.cast(safe.get(np.dtype(to).kind, x), to) for to in ["float32", *DTYPES]]
    assert_identical(*both(net, outputs, {x: values}, "cpu"))


def test_every_float16_and_every_tie_between_two(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = np.concatenate([(finite[1:] + finite[:-1]) / 2, [65520, -65520]])
    near = np.concatenate([ties, ties * (1 + 2e-7), ties * (1 - 2e-7), ties * (1 + 1e-12)])
    net = Net()
    inputs = [net.input([dtype], dtype) for dtype in ("float16", "float32", "float64")]
    outputs = [net.cast(inputs[0], "float32"), *(net.cast(x, "float16") for x in inputs[1:])]
    feeds = dict(zip(inputs, (halves, near.astype(np.float32), near), strict=True))
    assert_identical(*both(net, outputs, feeds, target))


def test_nan_survives_a_reduction_from_any_place(target):
    net = Net()
    x = net.input(["n", "m"])
    outputs = [net.node(op, x, [axis]) for op in ("ReduceMax", "ReduceMin") for axis in (0, 1)]
    values = np.where(np.eye(75, 71), np.nan, net.feeds(n=75, m=71)[x]).astype(np.float32)
    assert_identical(*both(net, outputs, {x: values}, target))


def test_a_long_sum_keeps_its_accuracy(rng):
    net = Net()
    y = net.ReduceMean(net.input(["n"]))
    got, want = both(net, [y], {"x0": rng.uniform(1, 2, 1 << 22).astype(np.float32)}, "cpu")
    np.testing.assert_allclose(got[y], want[y], rtol=1e-4)
