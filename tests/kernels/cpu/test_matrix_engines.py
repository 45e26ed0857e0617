"""Products and attention on AMX and on Arm's matrix instructions.

They run on the portable stand-ins, on emulated processors, and on the hardware where there is any.
"""

import ctypes
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernweave
from kernweave.backend.codegen import assembly
from kernweave.contract.symbolic import evaluate
from kernweave.machine import target as targets
from kernweave.machine.target import OPTIONAL_FEATURES, host_features, resolve_target
from kernweave.plan.program import plan_program
from kernweave.support.difference import relative_error
from tests import ROOT
from tests.conftest import RUNNABLE
from tests.helpers.c_programs import Example
from tests.helpers.checks import assert_identical, compile_afresh, only, optimised
from tests.helpers.narrow_cases import Cases, convolved, dequantised, wide
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable
from tests.helpers.stand_ins import ENGINES, pretend_engine, pretend_micro_kernels

AMX, ARM = "x86-64-v4+amx", "aarch64+i8mm+bf16"
HERE = RUNNABLE[0]


def _has(name):
    return {*resolve_target(name).features} <= host_features()


def _hardware(name):
    absent = pytest.mark.skipif(not _has(name), reason=unsuitable(f"needs {name}"))
    return pytest.param(name, marks=absent)


def _target_for(engine, monkeypatch):
    if engine == AMX and ctypes.CDLL(None).syscall(158, 0x1023, 18):
        pytest.skip(unsuitable("the system refuses AMX"))
    if engine not in ENGINES:
        return engine
    pretend_engine(monkeypatch, engine)
    return HERE


@pytest.fixture(params=[*ENGINES, _hardware(AMX), _hardware(ARM)])
def engine(request, monkeypatch):
    """A target with a matrix engine: each stand-in, and each engine that this machine has."""
    return _target_for(request.param, monkeypatch)


@pytest.fixture(params=["amx", _hardware(AMX)])
def splitting(request, monkeypatch):
    """A target that splits float32 products."""
    return _target_for(request.param, monkeypatch)


def rounded(x):
    return wide(x.astype("bfloat16"))


def attended(net, q, k, v, *masks):
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), np.float32(0.125))
    return net.MatMul(net.Softmax(net.Add(scores, *masks) if masks else scores), v)


def attention_weights(q, k, mask=0):
    scores = q @ k.swapaxes(1, 2) * 0.125 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def add_float_cases(c, precision):
    """Products whose sizes end within a tile, a panel and a chunk, and an attention."""
    held = rounded if precision else wide

    def expect(y, apply, x, w):
        c.expect(y, apply(held(x), held(w)), within=5e-7 * apply(abs(wide(x)), abs(wide(w))))

    x, w = c.normal(49, 577), c.normal(577, 70)  # wide, so a kernel of its own packs the rows
    x *= np.exp2(c.rng.integers(-20, 20, (49, 1))).astype(np.float32)
    expect(c.MatMul(c.fed(x), w), np.matmul, x, w)
    x, w = c.normal(2, 32, 9, 8), c.normal(64, 32, 5, 2)  # tall, so each task packs its own
    y = c.Conv(c.fed(x), w, pads=[1] * 4)
    expect(y, lambda x, w: convolved(x, w, [1] * 4), x, w)
    q, k, v = c.normal(1, 49, 66), c.normal(1, 101, 66), c.normal(1, 101, 35)
    weights = attention_weights(held(q), held(k))
    bound = (2**-8 + 1e-4 if precision else 2e-6) * (weights @ abs(held(v)))
    c.expect(attended(c, *map(c.fed, (q, k, v))), weights @ held(v), within=bound)


def add_integer_cases(c):
    """Quantised products, which are exact even where the extreme codes meet."""
    x, w = c.codes("uint8", 37, 1100), c.codes("int8", 1100, 45)
    x[0], x[1], w[:, 0], w[:, 1] = 255, 0, -128, 127
    c.expect(c.MatMulInteger(c.fed(x), w, np.uint8(3)), (wide(x) - 3) @ wide(w), "int32")
    x, w = c.codes("int8", 1, 64, 9, 9), c.codes("int8", 32, 64, 3, 3)
    y = c.ConvInteger(c.fed(x), w, np.int8(-5), pads=[1] * 4)
    c.expect(y, convolved(wide(x) + 5, w, [1] * 4), "int32")


def code_of(model, target, precision=None):
    """The assembly of each product and attention, with the functions that it calls."""
    program = plan_program(optimised(model, target, precision), resolve_target(target))
    kernels = [x.kernel for x in program.steps if x.kernel.kind in ("matmul", "conv", "attention")]
    return [assembly([kernel.function], program.target) for kernel in kernels]


def test_bfloat16_and_integer_products(engine):
    c = Cases()
    add_float_cases(c, "bf16")
    add_integer_cases(c)
    c.check(engine, "bf16")


def test_any_sizes_with_both_operands_given_at_run_time(engine, rng):
    net = Net()
    x, w = net.input(["m", 13, "k"], "uint8"), net.input(["k", "n"], "int8")
    model = compile_afresh(net.model(net.MatMulInteger(x, w)), engine)

    @settings(max_examples=40)
    @given(st.integers(0, 9), st.integers(0, 1100), st.integers(0, 70))
    @example(23, 1024, 200)
    @example(3, 0, 40)
    def check(m, k, n):
        x, w = rng.integers(0, 256, (m, 13, k), "u1"), rng.integers(-128, 128, (k, n), "i1")
        np.testing.assert_array_equal(only(model.run({"x0": x, "x1": w})), wide(x) @ wide(w))

    check()


def test_split_products_with_any_weights(splitting):
    c = Cases()
    x = c.normal(50, 288)
    codes, scales = c.codes("int8", 288, 64), c.scales(9, 64)
    blocked = c.DequantizeLinear(codes, scales, axis=0, block_size=32)
    operands = [(blocked, dequantised(codes, scales, axis=0, block_size=32))]
    for dtype in ("bfloat16", "float16"):
        w = c.normal(288, 256, dtype=dtype)
        operands.append((c.Cast(w, to=onnx.TensorProto.FLOAT), wide(w)))
    for name, values in operands:
        y = c.MatMul(c.fed(x), name)
        c.expect(y, wide(x) @ values, within=3e-7 * (abs(wide(x)) @ abs(values)))
    x, w = c.normal(2, 50, 288), c.normal(2, 288, 65)
    c.expect(c.MatMul(c.fed(x), c.fed(w)), wide(x) @ w, within=3e-7 * (abs(x) @ abs(w)))
    x, w = c.normal(1, 22, 13, 11), c.normal(130, 11, 3, 2)  # Its runs end within a chunk.
    options = {"pads": [1, 2, 0, 1], "dilations": [1, 2], "strides": [2, 1], "group": 2}
    bound = 3e-7 * convolved(abs(x), abs(w), **options)
    c.expect(c.Conv(c.fed(x), w, **options), convolved(x, w, **options), within=bound)
    c.check(splitting)


def matmul_of_inputs():
    net = Net()
    return net.model(net.MatMul(net.input(["m", "k"]), net.input(["k", 64])))


@pytest.fixture(scope="module")
def on_vectors():
    model = compile_afresh(matmul_of_inputs(), HERE)
    return lambda x, w: only(model.run({"x0": x, "x1": w}))


@pytest.fixture
def when_split(on_vectors, splitting):
    model = compile_afresh(matmul_of_inputs(), splitting)
    return lambda x, w: only(model.run({"x0": x, "x1": w}))


def test_a_split_product_is_as_accurate_as_float32(on_vectors, when_split, rng):
    @settings(max_examples=25)
    @given(st.integers(48, 100), st.integers(16, 700), st.booleans(), st.integers(-30, 30))
    @example(48, 20_000, True, 0)
    def check(rows, depth, is_positive, exponent):
        x, w = (rng.standard_normal(x, np.float32) for x in [(rows, depth), (depth, 64)])
        x, w = (abs(x), abs(w)) if is_positive else (x, w)  # Any bias then adds up.
        x *= np.float32(2.0**exponent)
        split, plain = (
            relative_error(f(x, w), wide(x) @ wide(w)) for f in (when_split, on_vectors)
        )
        assert split != plain and split < 1.2 * plain

    check()
    x, w = rng.uniform(1, 2, (2, 64, 64)).astype(np.float32)
    assert abs(np.mean(when_split(x, w) / (wide(x) @ w)) - 1) < 1e-8  # It has no bias.
    x = rng.standard_normal((64, 64), np.float32)
    for operands in [(x, np.eye(64, dtype=np.float32)), (np.eye(64, dtype=np.float32), x)]:
        np.testing.assert_array_equal(when_split(*operands), x)  # No bit of either is lost.
    np.testing.assert_array_equal(when_split(x[:47], x), on_vectors(x[:47], x))


def test_values_that_cannot_be_split_give_what_vectors_give(on_vectors, when_split, rng):
    x, w = (rng.standard_normal(x, np.float32) for x in [(64, 300), (300, 64)])
    usual, largest = when_split(x, w), np.finfo(np.float32).max
    for value in (np.inf, -np.inf, np.nan, largest, -1e36, 1e-32, -1e-42):
        odd_x, odd_w = x.copy(), w.copy()
        odd_x[40, 7] = odd_w[7, 40] = value
        got = when_split(odd_x, w)
        np.testing.assert_array_equal(got[32:], on_vectors(odd_x, w)[32:], str(value))
        np.testing.assert_array_equal(got[:32], usual[:32], str(value))
        got = when_split(x, odd_w)
        np.testing.assert_array_equal(got[:, 32:], on_vectors(x, odd_w)[:, 32:], str(value))
        np.testing.assert_array_equal(got[:, :32], usual[:, :32], str(value))
    # Each of these operands could be split, but their products would vanish or overflow.
    for scale in np.float32([1e-18, 1e19]):
        operands = x * scale, w * scale
        np.testing.assert_array_equal(when_split(*operands), on_vectors(*operands))
    # Here the products are of an ordinary size, but the parts of one operand are not.
    for x_scale, w_scale in np.float32([(1e-34, 1e30), (0, 1e-10)]):
        operands = x * x_scale if x_scale else np.full_like(x, largest), w * w_scale
        np.testing.assert_array_equal(when_split(*operands), on_vectors(*operands))


def test_a_later_block_keeps_a_denormal_sum(splitting):
    c = Cases()
    x, w = np.zeros((48, 512), np.float32), np.ones((512, 64), np.float32)
    x[:, 0] = 1e-40
    c.expect_near(c.Log(c.MatMul(c.fed(x), w)), np.log(wide(x) @ w))
    c.check(splitting)


def test_split_attention_for_any_lengths_and_threads(splitting, rng, tmp_path):
    net = Net()
    shapes = [2, "q", 64], [2, "k", 64], [2, "k", 20], ["q", "k"]
    model = compile_afresh(net.model(attended(net, *map(net.input, shapes))), splitting)
    model.save(tmp_path / "m.kw")
    with_more_threads = kernweave.load(tmp_path / "m.kw", 5)

    @settings(max_examples=12)
    @given(st.integers(40, 150), st.integers(1, 210), st.sampled_from([1.0, 1e-35, np.inf]))
    def check(queries, keys, value):
        feeds = net.feeds(q=queries, k=keys)
        feeds["x3"] = np.triu(np.full((queries, keys), -np.inf, np.float32), 1 + keys // 2)
        feeds["x2"][1, :, 3] *= np.float32(value)
        (q, k, v, mask), outputs = map(wide, feeds.values()), model.run(feeds)
        with np.errstate(invalid="ignore"):
            weights, got = attention_weights(q, k, mask), only(outputs)
            want, bound = weights @ v, 2e-6 * (weights @ abs(v)) + 1e-36
            is_close = np.isfinite(want) & (abs(got - want) <= bound)
            np.testing.assert_array_equal(np.where(is_close, want, got), want)
        assert_identical(with_more_threads.run(feeds), outputs)

    check()


def test_few_rows_and_many_read_the_same_weights():
    net = Net()
    model = net.model(net.MatMul(net.input(["m", 256]), net.weight(256, 192)))
    program = plan_program(optimised(model, AMX), resolve_target(AMX))
    assert [x.kernel.kind for x in program.steps] == ["matmul", "pack", "matmul"]
    assert [weight.size for weight in program.weights] == [4 * 256 * 192]
    for rows, are_used in [(47, [True, False, False]), (48, [False, True, True])]:
        for step, is_used in zip(program.steps, are_used, strict=True):
            amounts = step.kernel.tasks, step.bytes_touched
            assert [evaluate(x, lambda _, n=rows: n) > 0 for x in amounts] == [is_used] * 2


def test_amx_code_has_the_expected_instructions():
    def matmul(rows, dtype="float32"):
        c = Cases()
        weights = c.normal(256, 256, dtype=dtype).astype(np.float32)
        return c.model(c.MatMul(c.input([rows, 256]), weights))

    # The code has a tile of two registers of sums, and one of four.
    for model, precision, instruction, count in [
        (matmul(64), None, "tdpbf16ps", 6 * 6),
        (matmul(64, "bfloat16"), None, "tdpbf16ps", 3 * 6),
        (matmul(64), "bf16", "tdpbf16ps", 6),
        (matmul(64), "int8", "tdpbusd", 6),
    ]:
        (code,) = code_of(model, AMX, precision)
        assert re.findall(r"\ttdp\w+", code) == [f"\t{instruction}"] * count
        assert code.count("ldtilecfg") == code.count("tilerelease") == 1
    assert "tmm" not in code_of(matmul(8), AMX)[0]


@pytest.mark.slow
@pytest.mark.skipif(
    "x86-64-v3" not in RUNNABLE or "amx-tile" in host_features(),
    reason=unsuitable("needs an x86 processor on which AMX is illegal"),
)
@pytest.mark.parametrize(("precision", "base"), [(None, "x86-64-v4"), ("bf16", "x86-64-v3")])
def test_amx_machine_code_on_an_emulator(monkeypatch, tmp_path, precision, base):
    """The target has the lanes and the loops of the base, but LLVM spells its vectors in AVX2."""
    features = (*targets.BASES["x86-64-v3"].features, *OPTIONAL_FEATURES)
    emulated = replace(targets.BASES[base], name="x86-64-v3", features=features)
    monkeypatch.setitem(targets.BASES, "x86-64-v3", emulated)
    pretend_micro_kernels(monkeypatch, ENGINES["amx"][1], keep=lambda kernel: kernel.dot < 4)
    c = Cases()
    add_float_cases(c, precision)
    if precision:
        add_integer_cases(c)
    wrapping = "-Wl,--wrap=syscall,--wrap=sigfillset"
    emulator = ROOT / "tests/helpers/amx_emulator.c", "-mfma", wrapping
    options = ["--precision", precision or "f32"]
    program = Example(c.whole, tmp_path, *options, target="x86-64-v3", linked=emulator)

    def run(threads):
        c.compare(outputs := program.run(c.given, threads), "emulated")
        return outputs, [int(x) for x in (tmp_path / "amx_counts").read_text().split()]

    granted, (_, unreleased, float_products, byte_products) = run(threads=3)
    assert not unreleased and float_products and bool(byte_products) == bool(precision)
    monkeypatch.setenv("REFUSE_AMX", "1")
    refused, counts = run(threads=1)
    assert counts == [1, 0, 0, 0]
    if precision is None:  # In this process it is Linux itself that refuses.
        assert_identical(compile_afresh(c.whole, "x86-64-v3").run(c.given), refused)
        return
    # The stand-in gives the very bits that the emulator does.
    monkeypatch.setitem(targets.BASES, "x86-64-v3", replace(emulated, features=features[:-2]))
    pretend_engine(monkeypatch, "amx")
    assert_identical(compile_afresh(c.whole, "x86-64-v3", precision).run(c.given), granted)


@pytest.mark.slow
@pytest.mark.skipif(HERE.startswith("aarch64"), reason=unsuitable("emulates Arm"))
def test_arm_machine_code_under_qemu(tmp_path):
    c = Cases()
    add_float_cases(c, "bf16")
    add_integer_cases(c)
    x, w = c.normal(3, 70), c.normal(70, 40)  # So few rows take `bfdot`.
    c.expect_near(c.MatMul(c.fed(x), w), rounded(x) @ rounded(w))
    program = Example(c.whole, tmp_path, "--precision", "bf16", target=ARM)
    emulator = program.launcher
    program.launcher = [*emulator, "-cpu", "max"]
    c.compare(program.run(c.given), "emulated")
    program.launcher = [*emulator, "-cpu", "cortex-a76"]
    assert "this machine lacks i8mm, bf16" in program.refusal(c.given)
    words = np.frombuffer((tmp_path / "net.o").read_bytes(), "<u4") & 0xFFE0FC00
    assert {0x4E80A400, 0x6E40EC00, 0x6E40FC00} <= {*words.tolist()}  # smmla, bfmmla and bfdot


def test_winograd_competes_with_the_engine():
    net = Net()
    y = net.Conv(net.input([1, 192, 28, 28]), net.weight(192, 192, 3, 3), pads=[1] * 4)

    def is_transformed(target, precision):
        return any(x.op == "to_tiles" for x in optimised(net.model(y), target, precision).nodes)

    assert is_transformed("x86-64-v4+bf16", "bf16") and is_transformed(AMX, None)
    assert not is_transformed(AMX, "bf16")
