"""BFP16 blocks against known vectors, and against the format's rules in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from kernweave.contract.symbolic import Symbol
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.builder import Builder
from kernweave.ir.formats import bfp16
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import ModelError

MODES = ("trunc", "floor", "even", "bump")
EXACT = [1, -1, 0.5, -0.5, 0.25, 1.5, 0, -1.984375]
TIES = [100, -3.5, 2.5, 0.75, -0.25, 7, -100, 1.5]
EDGE = [1.9921875, -1.9921875, 1, 0.0234375, 0, 0, 0, 0]
VECTORS = [
    (EXACT, MODES, "7f 40 c0 20 e0 10 60 00 81", EXACT),
    ([0] * 8, MODES, "00 00 00 00 00 00 00 00 00", [0] * 8),
    (TIES, ["trunc"], "85 64 fd 02 00 00 07 9c 01", [100, -3, 2, 0, 0, 7, -100, 1]),
    (TIES, ["floor"], "85 64 fc 02 00 ff 07 9c 01", [100, -4, 2, 0, -1, 7, -100, 1]),
    (TIES, ["even", "bump"], "85 64 fc 02 01 00 07 9c 02", [100, -4, 2, 1, 0, 7, -100, 2]),
    (EDGE, ["trunc"], "7f 7f 81 40 01 00 00 00 00", [1.984375, -1.984375, 1, 0.015625, 0, 0, 0, 0]),
    (EDGE, ["floor"], "7f 7f 80 40 01 00 00 00 00", [1.984375, -2, 1, 0.015625, 0, 0, 0, 0]),
    (EDGE, ["even"], "7f 7f 81 40 02 00 00 00 00", [1.984375, -1.984375, 1, 0.03125, 0, 0, 0, 0]),
    (EDGE, ["bump"], "80 40 c0 20 01 00 00 00 00", [2, -2, 1, 0.03125, 0, 0, 0, 0]),
]


def encode_block(block, mode):
    exponent = int((block.view(np.uint32) >> 23 & 255).max())
    rule = {"trunc": math.trunc, "floor": math.floor}.get(mode, round)

    def mantissas():
        return [rule(Fraction(float(x)) / Fraction(2) ** (exponent - 133)) for x in block]

    if mode == "bump" and 128 in mantissas():
        exponent += 1
    codes = [max(-127, min(m, 127)) if mode == "even" else m for m in mantissas()]
    return [exponent, *(m & 255 for m in codes)]


def decode_blocks(packed):
    values = np.ldexp(packed[..., 1:].view(np.int8).astype(float), packed[..., :1] - np.int64(133))
    with np.errstate(over="ignore"):
        return values.astype(np.float32).reshape(len(packed), -1)


def engines(graph, target):
    return compile_graph(
        graph, CompileOptions(threads=2, target=target)
    ).run, lambda feeds: interpret(graph, feeds)


def round_trips(shape):
    b, outputs = Builder(), {}
    x = b.input("x", np.dtype("float32"), shape)
    for mode in MODES:
        outputs[mode] = bfp16.encode(b, x, mode)
        outputs[f"{mode} decoded"] = bfp16.decode(b, outputs[mode])
    return b.graph(outputs)


def hard_rows(rng, length):
    """Two rows for each exponent: one of half steps, and one of any bits and far smaller values."""
    exponents = np.arange(255)[:, None]
    halves = rng.integers(-255, 256, (255, length))
    halves[::3, 0], halves[1::3, -1] = 255, -255
    drops = rng.choice([0, 0, 1, 2, 7, 8, 30, 200], (255, length))
    bits = rng.integers(0, 2**32, (255, length)) & 0x807FFFFF
    bits |= np.maximum(exponents - drops, 0) << 23
    ties = np.ldexp(halves, exponents - 134).astype(np.float32)
    return np.concatenate([ties, bits.astype(np.uint32).view(np.float32)])


def test_known_vectors(width):
    x = np.array([row for row, *_ in VECTORS], np.float32)
    for run in engines(round_trips(x.shape), width):
        outputs = run({"x": x})
        for row, (_, modes, code, decoded) in enumerate(VECTORS):
            for mode in modes:
                assert outputs[mode][row].tobytes().hex(" ") == code, mode
                assert outputs[f"{mode} decoded"][row].tolist() == decoded, mode


def test_every_exponent_and_ragged_ends(rng):
    runs = engines(round_trips((Symbol("rows").expr, Symbol("length").expr)), "cpu")
    for length in (1, 8, 21):
        x = hard_rows(rng, length)
        blocks = np.pad(x, [(0, 0), (0, -length % 8)]).reshape(len(x), -1, 8)
        results = [run({"x": x}) for run in runs]
        for mode in MODES:
            want = np.array([[encode_block(block, mode) for block in row] for row in blocks], "u1")
            for outputs in results:
                np.testing.assert_array_equal(outputs[mode], want, mode, strict=True)
                decoded = outputs[f"{mode} decoded"].view(np.uint32)
                np.testing.assert_array_equal(decoded, decode_blocks(want).view(np.uint32), mode)


def test_every_exponent_with_every_mantissa_decodes(width):
    packed = np.empty((256, 32, 9), np.uint8)
    packed[..., 0], packed[..., 1:] = np.arange(256)[:, None], np.arange(256).reshape(32, 8)
    b = Builder()
    graph = b.graph({"y": bfp16.decode(b, b.input("x", packed.dtype, packed.shape))})
    for run in engines(graph, width):
        np.testing.assert_array_equal(run({"x": packed})["y"], decode_blocks(packed), strict=True)


def test_an_unknown_rounding_is_refused():
    b = Builder()
    with pytest.raises(ModelError, match="'up' is not one of"):
        bfp16.encode(b, b.input("x", np.dtype("float32"), (8,)), "up")
