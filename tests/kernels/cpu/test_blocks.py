"""Layers on weights that are quantised in blocks, against the floats that those stand for."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from kernweave.backend import dots
from kernweave.backend.codegen import assembly
from kernweave.backend.emit import compile_program, no_progress, write_programs
from kernweave.contract.symbolic import Symbol
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Build, plan_graph
from kernweave.export.c.files import Files, write_export
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import BFLOAT16, POWER_OF_TWO, UINT8
from kernweave.ir.formats.blocks import BlockFormat, Blocks, block_weights
from kernweave.ir.graph import FLOAT16, FLOAT32, INT64
from kernweave.ir.interpreter import interpret
from kernweave.loopir.function import POINTER, Function
from kernweave.machine.target import host_architecture, resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import FULL
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers import c_programs
from tests.helpers.checks import assert_close
from tests.helpers.skips import unsuitable

ROWS, COLUMNS = Symbol("rows").expr, 107
WIDE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FLOAT_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FORMATS = {
    format.name: format
    for format in (
        BlockFormat("8 bits", 8, 32, 128),
        BlockFormat("4 bits", 4, 32, 8),
        BlockFormat("two levels", 5, 32, group=4, minima=FLOAT16),
        BlockFormat("short blocks", 6, 16, 32, group=8),
        BlockFormat("wide table", 4, 32, table=WIDE_TABLE, group=2),
        BlockFormat("powers of two", 4, 32, table=FLOAT_TABLE, scales=POWER_OF_TWO),
        BlockFormat("2 bits", 2, 16, group=3, minima=FLOAT16),
        BlockFormat("zero points", 3, 16, scales=BFLOAT16, minima=UINT8),
        BlockFormat("long blocks", 8, 128, scales=FLOAT32, minima=FLOAT32),
    )
}
UNLIKE = ["8 bits", "two levels", "wide table"]


def random_weights(b, format, *shape):
    """Returns the constant and its values. Its first rows hold only the extreme codes."""
    rng, (count, depth) = np.random.default_rng(shape), (np.prod(shape[:-1]), shape[-1])
    codes = rng.integers(0, 1 << format.bits, (count, depth), np.uint8)
    codes[0], codes[1] = 0, (1 << format.bits) - 1
    spans, steps = (count, depth // format.span), (count, depth // format.block)
    has_minima, has_steps = format.minima is not None, format.group > 1
    blocks = Blocks(
        codes,
        rng.uniform(0.5, 2, spans).astype(format.scales),
        rng.uniform(0, 7, spans).astype(format.minima) if has_minima else None,
        rng.integers(-128, 128, steps, np.int8) if has_steps else None,
        rng.integers(0, 256, steps, np.uint8) if has_steps and has_minima else None,
    )
    return block_weights(b, format, shape, blocks.rows), blocks.values(format).reshape(shape)


def compiled(graph, target="cpu", threads=2):
    return compile_graph(graph, CompileOptions(target=target, threads=threads))


def check_format(format, target):
    b, depth, columns = Builder(), 3 * max(format.span, 48 if format.block == 16 else 0), COLUMNS
    table, values = random_weights(b, format, columns, depth)
    product = b.emit("matmul", b.input("x", FLOAT32, (ROWS, depth)), b.swap_last(table))
    found = b.emit("gather", table, b.input("picks", INT64, (4,)), axis=0)
    graph = b.graph({"product": b.apply("neg", product), "found": found})
    model, lowered = compiled(graph, target), optimise(graph, resolve_target(target))
    x = np.random.default_rng(0).normal(size=(300, depth)).astype(FLOAT32)
    # Rows of equal numbers and of equal pairs come nearest to overflowing a 16-bit sum.
    x[0], x[1], x[2], x[3] = 1, -1, np.arange(depth) % 32 < 2, 0
    feed = {"x": x, "picks": np.array([COLUMNS - 1, 0, -2, 17])}
    got, want = model.run(feed), interpret(lowered, feed)
    assert_close(got, want)
    assert_close(got, {"product": -x @ values.T, "found": want["found"]}, 0.02)
    np.testing.assert_allclose(got["found"], values[feed["picks"]], 1e-6, 1e-4)
    for rows in (0, 1, 2, 3, 5, 6, 7, 9, 11, 13, 16, 19):
        np.testing.assert_array_equal(
            model.run(feed | {"x": x[:rows]})["product"], got["product"][:rows]
        )
    # A single 1 is rounded exactly, so the product has to give back the weights.
    exact = model.run(feed | {"x": np.eye(depth, dtype=FLOAT32)})["product"]
    assert_close({"w": exact}, {"w": -values.T}, 1e-6)
    return model, feed


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    model, feed = check_format(FORMATS[name], "cpu")
    feed["x"][5, 7], feed["x"][6, 40] = np.nan, np.inf
    is_finite = np.isfinite(model.run(feed)["product"][4:8])
    assert is_finite.sum(1).tolist() == [COLUMNS, 0, 0, COLUMNS]
    with pytest.raises(InputError, match=str(COLUMNS)):
        model.run(feed | {"picks": np.array([0, 1, 2, COLUMNS])})


def test_each_target(target):
    check_format(FORMATS["wide table"], target)


def test_experts():
    b = Builder()
    both, values = random_weights(b, FORMATS["4 bits"], 5, 2 * 24, 64)
    odd_rows = b.swap_last(b.narrow(both, 1, 1, 24, 2))
    x, picks = b.input("x", FLOAT32, (ROWS, 1, 64)), b.input("scores", FLOAT32, (ROWS, 5))
    picks = b.emit("top_k", picks, count=2)
    y = b.emit("routed_matmul", b.broadcast(x, (ROWS, 2, 64)), odd_rows, picks)
    model, rng = compiled(b.graph({"y": y})), np.random.default_rng(0)
    for rows in (1, 2, 7, 400):
        x, scores = (rng.normal(size=(rows, *n)).astype(FLOAT32) for n in ((1, 64), (5,)))
        want = (values[np.sort(np.argsort(-scores)[:, :2]), 1::2] * x[:, None]).sum(-1)
        assert_close(model.run({"x": x, "scores": scores}), {"y": want}, 0.02)


def test_joined_and_reordered_weights_are_read_as_stored():
    b, rng, target = Builder(), np.random.default_rng(0), resolve_target("x86-64-v3")
    names = ["4 bits", "4 bits", "8 bits"]
    parts, values = zip(
        *(random_weights(b, FORMATS[x], 32 + n, 64) for n, x in enumerate(names)), strict=True
    )
    rows, order = np.r_[rng.permutation(65), 65:99], rng.permutation(64)
    weights = b.emit("gather", b.concat(parts, 0), b.constant(rows), axis=0)
    weights = b.swap_last(b.emit("gather", weights, b.constant(order), axis=1))
    x = b.input("x", FLOAT32, (64, 64))
    graph = optimise(b.graph({"y": b.apply("mul", b.emit("matmul", x, weights), 3)}), target)
    assert sum(x.op == "block_product" for x in graph.nodes) == 2
    want = 3 * np.concatenate(values)[rows][:, order].T
    assert_close(interpret(graph, {"x": np.eye(64, dtype=FLOAT32)}), {"y": want}, 1e-6)
    with pytest.raises(UnsupportedError, match="cannot be read as stored"):
        optimise(b.graph({"y": b.emit("matmul", x, b.apply("exp", weights))}), target)


def test_a_tied_table_is_stored_once():
    b = Builder()
    table, _ = random_weights(b, FORMATS["4 bits"], 512, 64)
    found = b.emit("gather", table, b.input("picks", INT64, (ROWS,)), axis=0)
    graph = b.graph({"y": b.emit("matmul", found, b.swap_last(table))})
    program = plan_graph(graph, Build(resolve_target("x86-64-v3"), FULL))
    assert sum(weight.size for weight in program.weights) == 512 * 64 * 4.5 / 8


def several_formats(names=UNLIKE, rows=18):
    """Returns a graph with a product and a lookup in each of some formats, and its inputs."""
    b, outputs = Builder(), {}
    x, picks = b.input("x", FLOAT32, (rows, 128)), b.input("picks", INT64, (2,))
    for name in names:
        table, _ = random_weights(b, FORMATS[name], 40, 128)
        outputs[f"y{len(outputs)}"] = b.emit("matmul", x, b.swap_last(table))
        outputs[f"y{len(outputs)}"] = b.emit("gather", table, picks, axis=0)
    x = np.random.default_rng(0).normal(size=x.shape).astype(FLOAT32)
    return b.graph(outputs), {"x": x, "picks": np.array([39, 2])}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aarch64", "aarch64+dotprod"])
def test_arm_machine_code(name, tmp_path, monkeypatch):
    (graph, feed), target = several_formats(), resolve_target(name)
    plan = plan_graph(graph, Build(target, FULL))
    monkeypatch.setattr(
        c_programs,
        "export",
        lambda _, path, *__: write_export(plan, Files.named(path), "net", no_progress),
    )
    got = c_programs.Example(None, tmp_path, target=name).run(feed)
    assert_close(got, interpret(optimise(graph, target), feed))


@pytest.mark.skipif(host_architecture() != "x86_64", reason=unsuitable("needs x86"))
def test_sixteen_lanes(monkeypatch):
    """The widest panels run on portable code, and AVX-512's own instructions have to compile."""
    graph, feed = several_formats(["two levels"], rows=1)
    wide = replace(resolve_target("x86-64"), lanes=16)
    with monkeypatch.context() as patch:  # No register of that target could hold a pinned vector.
        patch.setattr(dots, "pinned", lambda _, type, sums: f"freeze <16 x i32> {sums}")
        model = model_of(
            uncached(partial(write_programs, [plan_graph(graph, Build(wide, FULL))])), 2
        )
    assert_close(model.run(feed), interpret(graph, feed), 0.02)
    graph, _ = several_formats(["wide table"])
    for name, opcode in (("x86-64-v4", b"\x04"), ("x86-64-v4+vnni", b"\x50")):
        _, objects = compile_program(plan_graph(graph, Build(resolve_target(name), FULL)))
        assert re.search(b"\x62..[\x40-\x4f]" + opcode, b"".join(objects), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "instruction"), [("x86-64-v3", "prefetchw"), ("x86-64", "prefetcht0")]
)
@pytest.mark.skipif(host_architecture() != "x86_64", reason=unsuitable("needs x86"))
def test_results_are_claimed_with_an_instruction_that_the_target_has(name, instruction):
    f = Function("claims", [POINTER])
    f.claim(f.parameters[0])
    assert instruction in assembly([f], resolve_target(name))
