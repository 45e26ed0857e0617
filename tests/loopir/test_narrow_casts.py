"""Casts to and from the narrow types give the bits that ml_dtypes gives."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError
from tests.helpers.checks import compile_afresh
from tests.helpers.nets import Net, code_of, graph_of
from tests.helpers.processes import run_script

FLOAT8S = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = ["float16", "bfloat16", *FLOAT8S]
NIBBLES = ["int4", "uint4"]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def patterns(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def assert_same_bits(got, want, note):
    """Any NaN stands for any other. Float64 holds each narrow value, and the sign of zero."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    got, want = (x.astype(np.float64) for x in (got, want))
    got, want = (np.where(np.isnan(x), np.nan, x).view(np.int64) for x in (got, want))
    np.testing.assert_array_equal(got, want, str(note))


def hard_values(dtype, source):
    """Every value of the type, every tie, the tie that overflows, and their nearest neighbours."""
    values = patterns(dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    limits = np.finfo(source)
    far = [np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 1e-30, 1e30]
    exact = np.concatenate([values, (values[1:] + values[:-1]) / 2, far]).astype(source)
    near = [np.nextafter(exact, exact.dtype.type(toward)) for toward in (0, np.inf)]
    # The NaN of least payload would turn into infinity if its low bits were only dropped.
    faint = (np.array([np.inf], source).view(f"u{exact.itemsize}") + 1).view(source)
    positive = np.concatenate([exact, *near, faint])
    return np.concatenate([positive, -positive])


class Casts:
    """Many casts in one model, each with its own input."""

    def __init__(self):
        self.net, self.feeds, self.wanted = Net(), {}, {}

    def add(self, values, dtype, want=None, saturate=0):
        x = self.net.input(values.shape, values.dtype)
        y = self.net.Cast(x, to=code_of(dtype), saturate=saturate)
        self.feeds[x], self.wanted[y] = values, values.astype(dtype) if want is None else want
        return y

    def check(self, target="cpu"):
        model = self.net.model(*self.wanted)
        engines = {
            "compiled": compile_afresh(model, target).run(self.feeds),
            "interpreted": interpret(graph_of(model), self.feeds),
        }
        for engine, outputs in engines.items():
            for name, want in self.wanted.items():
                assert_same_bits(outputs[name], want, (engine, name, want.dtype))


def test_every_pattern_decodes(target):
    casts = Casts()
    for dtype in FLOATS + NIBBLES:
        casts.add(patterns(dtype), "float32")
    casts.check(target)


def test_ties_overflow_and_denormals_encode(target):
    casts = Casts()
    for dtype in FLOATS:
        casts.add(hard_values(dtype, "float32"), dtype)
    casts.check(target)


def test_float64_is_rounded_once(width):
    casts = Casts()
    for dtype in FLOATS:
        casts.add(hard_values(dtype, "float64"), dtype)
    casts.check(width)


def test_integers_are_rounded_once():
    casts = Casts()
    ties = [2**power + 2 ** (power - 8) + step for power in range(8, 53) for step in (-1, 0, 1)]
    numbers = np.concatenate([np.arange(-70000, 70000), ties, np.negative(ties)])
    for dtype in FLOATS + NIBBLES:
        casts.add(numbers, dtype)
        casts.add(np.array([True, False, True]), dtype)
    for source in ("int32", "uint32", "int16", "uint8"):
        casts.add(numbers.astype(source), "bfloat16")
    casts.check()


def test_saturating_casts_stop_at_the_largest_value(width):
    casts = Casts()
    for dtype in FLOAT8S:
        largest = float(ml_dtypes.finfo(dtype).max)
        for values in (hard_values(dtype, "float32"), patterns("float16")):
            want = np.clip(values.astype(np.float32), -largest, largest).astype(dtype)
            casts.add(values, dtype, want, saturate=1)
    casts.add(hard_values("bfloat16", "float32"), "bfloat16", saturate=1)  # concerns float8 only
    casts.check(width)


def test_floats_truncate_to_four_bits_or_give_zero(width):
    casts = Casts()
    values = np.append(np.arange(-20, 20, 0.25), [np.nan, np.inf, -np.inf, 1e10])
    for dtype, low, high in (("int4", -8, 7), ("uint4", 0, 15)):
        whole = np.trunc(values)
        want = np.where((low <= whole) & (whole <= high), whole, 0).astype(int).astype(dtype)
        for source in ("float32", "float16", "bfloat16", "float64"):
            casts.add(values.astype(source), dtype, want)
    casts.check(width)


def test_casts_between_narrow_types_and_out_of_them():
    casts = Casts()
    for source, dtype in zip(FLOATS + NIBBLES, [*FLOATS[1:], *FLOATS[:3]], strict=True):
        values = patterns(source)
        wide = values.astype(np.float64)
        casts.add(values, dtype, wide.astype(np.float32).astype(dtype))
        casts.add(values, "float64", wide)
        casts.add(values, "bool", wide != 0)
        small = np.abs(wide) < 1e9
        casts.add(values[small], "int32", wide[small].astype(np.int32))
    casts.add(patterns("int4"), "uint4", patterns("uint4"))
    casts.check()


def test_a_round_trip_inside_one_kernel_still_rounds(width):
    net, feeds, wanted = Net(), {}, {}
    for dtype in FLOATS:
        values = hard_values(dtype, "float32")
        x = net.input(values.shape)
        y = net.cast(net.Cast(x, to=code_of(dtype), saturate=0), "float32")
        feeds[x], wanted[y] = values, values.astype(dtype).astype(np.float32)
    for name, got in compile_afresh(net.model(*wanted), width).run(feeds).items():
        assert_same_bits(got, wanted[name], name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fnuz", "int4"])
def test_narrow_tensors_are_moved_unchanged(dtype, rng):
    net, pool = Net(), patterns(dtype)
    table, fill = rng.choice(pool, (300, 37)), pool[5:6].reshape(())
    x, flags, rows = net.input(["n", 37], dtype), net.input(["n", 37], bool), net.input([5], "i8")
    outputs = [
        net.Transpose(x),
        net.Concat(x, table[:3], axis=0),
        net.Pad(x, [0, 2, 1, 0], fill),
        net.Where(flags, x, fill),
        net.Gather(table, rows),
    ]
    model = compile_afresh(net.model(*outputs))
    for n in (0, 1, 19, 8000):  # the last makes outputs large enough to be recycled
        data, mask = rng.choice(pool, (n, 37)), rng.random((n, 37)) < 0.5
        picks = rng.integers(-300, 300, 5)
        padded = np.full((n + 1, 39), fill)
        padded[:n, 2:] = data
        joined = np.concatenate([data, table[:3]])
        wanted = [data.T, joined, padded, np.where(mask, data, fill), table[picks]]
        results = model.run({x: data, flags: mask, rows: picks})
        for name, want in zip(outputs, wanted, strict=True):
            assert_same_bits(results[name], want, (name, n))
    with pytest.raises(InputError, match=f"must be {dtype}"):
        model.run({x: data.astype(np.float32), flags: mask, rows: picks})


LOAD = """
import json, sys
import numpy as np
import kernweave
model = kernweave.load(sys.argv[1])
feeds = {x.name: np.arange(7, dtype="f4").astype(x.dtype) for x in model.inputs}
print(json.dumps([[y.dtype.name, y.astype("f4").tolist()] for y in model.run(feeds).values()]))
"""


def test_an_artifact_with_narrow_ports_loads_in_a_fresh_process(tmp_path):
    net, sources = Net(), FLOATS + NIBBLES
    results = sources[1:] + sources[:1]
    pairs = zip(sources, results, strict=True)
    model = net.model(*(net.cast(net.input(["n"], source), dtype) for source, dtype in pairs))
    kernweave.compile(model).save(tmp_path / "narrow.kw")
    assert run_script(LOAD, tmp_path / "narrow.kw") == [[x, list(range(7))] for x in results]


@pytest.mark.parametrize("dtype", [*NIBBLES, "bfloat16", "float8_e4m3fn"])
def test_external_narrow_data(dtype, tmp_path, rng):
    net = Net()
    # Odd counts leave half a byte spare, between the tensors and at the file's end.
    tables = [rng.choice(patterns(dtype)[:16], shape) for shape in ((3, 5), (301, 37))]
    rows = net.input([3], "int64")
    model = net.model(*(net.cast(net.Gather(table, rows), "float32") for table in tables))
    path, data = tmp_path / "model.onnx", tmp_path / "data"
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    outputs = kernweave.compile(path).run({rows: np.array([0, 1, -1])})
    for got, table in zip(outputs.values(), tables, strict=True):
        assert_same_bits(got, table[[0, 1, -1]].astype(np.float32), dtype)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match="'c1' needs"):
        kernweave.compile(path)
