"""Kernel descriptions to keys, and keys back to expressions."""

import json
import re
import time
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernweave.frontends.akg.description import read_description
from kernweave.frontends.sources import Source, locate
from kernweave.support.errors import ModelError, TableError
from kernweave.tuning.tables.decode import decode_compute, decode_shapes, expand_runs
from kernweave.tuning.tables.keys import Keys, compute_key, description_keys, early_keys, run_key
from kernweave.tuning.tables.listing import list_entries
from kernweave.tuning.tables.table import Table
from tests.helpers.table_files import described, kernel, op, product, sample_path, shared, tensor

ZERO = tensor("zero", [1], value=0)


def test_corpus_gives_akgs_keys_and_each_decodes():
    folder = shared("corpus/akg")
    expected = json.loads((folder / "keys.json").read_text())
    assert len(expected) == 60
    for name, keys in expected.items():
        description = read_description(locate(folder / name))
        assert asdict(description_keys(description)) == keys, name
        found = decode_compute(keys["compute"])
        assert found.live and found.searched, name
        assert len(description.outputs) in map(len, found.outputs), name


@pytest.mark.parametrize(
    ("inputs", "ops", "outputs", "key"),
    [
        ("ab", [op("Sub", "ba", "c"), op("Mul", "cc", "d")], "dc", "2.Sub12.Mul11.23"),
        ("a", [op("Maximum", ["a", ZERO], "b")], "b", "1.Maximum1.1"),
        ("abc", [op("AddN", [["a", "b", "c"]], "d")], "d", "3.AddN3.3"),
        (None, [op("BroadcastTo", [ZERO], "a")], "a", "BroadcastTo.0"),
        ([], [op("BroadcastTo", [ZERO], "a")], "a", "0.BroadcastTo.0"),
        ("a", [op("Custom", [], "b"), op("Add", "ab", "c")], "c", "1.Custom.Add12.2"),
        ("a", [op("Custom", "a", "b c"), op("Neg", "b", "d")], "cd", "1.Custom1.Neg2.23"),
        ("ab", [op("MatMul", "ab", "c", transpose_b=True)], "c", "2.MatMul12_0_1.2"),
        ("abcdefghij", [op("Add", "ai", "k")], "kc", "10.Add210.210"),
    ],
)
def test_compute_key(inputs, ops, outputs, key):
    assert description_keys(described(kernel(inputs, ops, outputs))).compute == key


def test_batched_product_has_two_spellings():
    found = described(kernel("ab", [op("BatchMatMul", "ab", "c", transpose_a=True)], "c"))
    assert description_keys(found).compute == "2.BatchMatMul12_1_0.2"
    assert early_keys(found).compute == "2.BatchMatMul12.2"


def test_shapes_and_dtypes_run_from_inputs_into_outputs():
    inputs = [tensor("a", [], "float16"), tensor("b", []), tensor("c", [1]), tensor("d")]
    found = described(kernel(inputs, [op("Neg", "d", "e")], "e"))
    assert description_keys(found) == Keys("4.Neg1.4", "-.1.4_8-", "float16.float32---")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_description_saved_on_windows(encoding):
    data = json.dumps(product(), indent=1).replace("\n", "\r\n").encode(encoding)
    assert description_keys(read_description(Source("k", data))).compute == "2.Mul12.2"


def test_sizes_written_with_a_point():
    data = json.dumps(product()).replace("[4, 8]", "[4.0, 8e0]").encode()
    assert description_keys(read_description(Source("k", data))).shape == "4_8--"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4, 8]", '[4, "8"]', "input_desc[0][0].shape[1]: expected a whole number"),
        ('"name": "Mul"', '"name": 3', "op_desc[0].name: expected text, found 3"),
        ('"b"', '"a"', "input_desc[1][0]: 'a' is already defined at input_desc[0][0]"),
        ('"c"', '"x"', "output_desc[0]: no input or earlier op defines 'c'"),
        ('"op_desc"', '"ops"', "not an AKG kernel description"),
        ('"op":', '"op": 1, "op":', "'op' appears twice"),
        ('"fused"', '"\\ud800"', "op: half of a surrogate pair"),
        ("[4, 8]", "[4, 8,]", "not valid JSON"),
        ("[4, 8]", "[4.5, 8]", "expected a whole number of 0 or more, found 4.5"),
        ("{", "// mine\n{", "line 1, column 1: not valid JSON: Expecting value"),
        ("{", "\b\b{", "line 1, column 1: not valid JSON"),
    ],
)
def test_faulty_description_is_reported_with_its_place(old, new, message):
    data = json.dumps(product()).replace(old, new, 1).encode()
    with pytest.raises(ModelError, match=f"^k.json: .*{re.escape(message)}"):
        read_description(Source("k.json", data))


@given(st.lists(st.lists(st.sampled_from([0, 1, 16, "?"]), max_size=2), min_size=1, max_size=6))
@settings(max_examples=60)
def test_shape_keys_lose_nothing(shapes):
    items = ["_".join(map(str, shape)) for shape in shapes]
    assert expand_runs(run_key(items)) == items
    assert decode_shapes(run_key(items)) == shapes


@given(st.randoms(use_true_random=False), st.integers(1, 12), st.integers(1, 30))
@settings(max_examples=100)
def test_decoding_keeps_the_true_wiring(random, inputs, length):
    ops, wiring = [], []
    for result in range(inputs, inputs + length):
        name, most = random.choice([("Exp", 1), ("Mul", 2), ("Select", 3)])
        operands = [random.randrange(result) for _ in range(random.randint(1, most))]
        wiring.append(tuple(sorted(operands, reverse=True)))
        ops.append((name, [result - operand for operand in operands], ""))
    # Spare inputs are consumed, and spare results returned, so that every tensor is live.
    for spare in sorted(set(range(inputs)).difference(*wiring)):
        ops.append(("Neg", [inputs + len(ops) - spare], ""))
        wiring.append((spare,))
    outputs = tuple(sorted(set(range(inputs + len(ops))).difference(*wiring)))
    found = decode_compute(compute_key(inputs, ops, outputs))
    assert found.live and outputs in found.outputs
    assert all(true in step.operands for true, step in zip(wiring, found.steps, strict=True))
    assert (found.readings > 1) == bool(found.ambiguous_at)


@pytest.mark.parametrize(
    ("key", "lines"),
    [
        ("2.Neg2.Mul12.23", "t2 = Neg(t0); t3 = Mul(t2, t1); return t2, t3"),
        ("BroadcastTo.0", "t0 = BroadcastTo(const); return t0"),
        ("3.AddN3.Sub1.4", "t3 = AddN(t0, ...); t4 = Sub(t3, const); return t4"),
        ("2.MatMul12_0_1.2", "t2 = MatMul(t1, t0, transpose_b); return t2"),
        ("2.Conv2D12.2", "t2 = Conv2D(t1, t0); return t2"),
        ("3.conv123.reduce_sum1.4", "t3 = conv(t2, t1, t0); t4 = reduce_sum(t3); return t4"),
    ],
)
def test_expressions(key, lines):
    assert "; ".join(decode_compute(key).lines()) == lines


def test_liveness_settles_a_split_or_says_that_it_cannot():
    chain = "1" + ".Neg1" * 11
    assert decode_compute(f"{chain}.Mul12.12").lines()[-2:] == ["t12 = Mul(t11, t10)", "return t12"]
    found = decode_compute(f"{chain}.Mul12.1112")
    assert str(found.steps[-1]) == "t12 = Mul(t11, t10) or Mul(t0, const)"
    assert (found.ambiguous_at, found.readings) == (["t12"], 2)


@pytest.mark.parametrize(
    "key", ["", "Mul", "1.Neg2.1", "2.Neg12.2", "1.Neg1.2", "1..1", "1.Neg0.1"]
)
def test_keys_that_no_kernel_has(key):
    with pytest.raises(TableError):
        decode_compute(key)


@pytest.mark.parametrize(
    "key",
    [
        "1" + ".Neg1" * 124 + ".Select123" * 600 + ".724",
        "999.Custom" + "1" * 20_000 + ".999",
        "999999999.Neg1.5",
        "1" + ".Neg1" * 50_000 + ".50000",
    ],
    ids=["ambiguous throughout", "one long field", "many inputs", "many ops"],
)
def test_vast_keys_are_given_up_quickly(key):
    start = time.process_time()
    (entry,) = list_entries(Table({key: {}}, "t"))
    assert time.process_time() - start < 5
    assert entry["readings"] is None and re.search("too (long|many)", entry["notes"][0])


def decoded_sample(name):
    return dict(enumerate(map(decode_compute, Table.read(sample_path(name)).content), 1))


def test_only_three_sample_keys_are_ambiguous():
    ambiguous = {
        (name, number): (found.ambiguous_at, found.readings)
        for name in ("ascend", "gpu")
        for number, found in decoded_sample(name).items()
        if found.readings != 1 or not found.live
    }
    assert ambiguous == {
        ("ascend", 14): (["t15"], 2),
        ("ascend", 15): (["t17"], 2),
        ("gpu", 1): (["t11", "t13"], 4),
    }


@pytest.mark.parametrize(
    ("name", "number", "distances", "outputs", "unused"),
    [
        ("ascend", 12, {12: (1, 2)}, (13,), []),
        ("ascend", 17, {18: (12,), 23: (1, 8, 19), 24: (1, 15, 23)}, (17, 24), []),
        ("ascend", 18, {16: (1, 1, 11)}, (16,), []),
        ("ascend", 21, {3: (3,)}, (3, 6), [1]),
        ("ascend", 28, {18: (12,), 20: (1, 5, 16), 21: (1, 12, 20)}, (17, 21), []),
        ("ascend", 30, {2: ()}, (5,), []),
        ("gpu", 1, {14: (1, 2), 18: (1, 3)}, (19,), []),
        ("gpu", 6, {19: (1, 4), 20: (1, 7), 27: (1, 4)}, (22, 23, 24, 25, 29, 30, 32), [9, 10, 11]),
    ],
)
def test_doubtful_sample_fields(name, number, distances, outputs, unused):
    found = decoded_sample(name)[number]
    for result, expected in distances.items():
        assert found.steps[result - found.inputs].operands == [tuple(result - d for d in expected)]
    assert (found.outputs, found.unused) == ([outputs], unused)
