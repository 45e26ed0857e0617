"""Reading, writing and sharing tuning tables, and looking kernels up in them."""

import json
import math
import re
import subprocess
import sys

import pytest

from kernweave.support.errors import TableError
from kernweave.tuning.tables.keys import Keys
from kernweave.tuning.tables.lookup import Tile, look_up, parse_bind, parse_dim
from kernweave.tuning.tables.measurement import Measurement, Trial
from kernweave.tuning.tables.table import Table, editing
from tests import ROOT
from tests.helpers.table_files import (
    described,
    kernel,
    measured,
    op,
    product,
    product_table,
    sample_path,
    table_of,
    tensor,
    with_attrs,
)

KEYS = Keys("2.Mul12.2", "4_8--", "float32--")
LEAF = '["2.Mul12.2"]["4_8--"]["float32--"]'
# As version 1 was first written, with "note" wherever another writer might add a field.
VERSION_1 = """{
"note": 1,
"2.Mul12.2": {"note": [2], "metadata": {"note": 3}, "4_8--": {"note": null, "float32--": {
    "dim": "0 0 4 4", "note": "\\u00e9",
    "kernweave": {"version": 1, "note": 6, "measured": [{
        "kernel": "0123abcd", "kind": "loops", "cpu": "Test CPU 9", "target": "x86-64-v3",
        "threads": 2, "sizes": {"batch": 4}, "schedule": {"tile": 8}, "speedup": 1.25, "note": 7,
        "trials": [{"schedule": {"tile": 8}, "speedup": 1.25, "note": 8}]
    }]}
}}}}"""


def ordered(data):
    return json.loads(data, object_pairs_hook=list)


@pytest.mark.parametrize("name", ["ascend", "gpu"])
def test_samples_survive_a_round_trip(name):
    path = sample_path(name)
    assert ordered(Table.read(path).to_bytes()) == ordered(path.read_bytes())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_loads_and_is_written_back_whole(encoding):
    table = Table.from_json(VERSION_1.replace("\n", "\r\n").encode(encoding), "t")
    trials = (Trial({"tile": 8}, 1.25),)
    assert table.measurements(KEYS) == [
        Measurement(
            "0123abcd",
            "loops",
            "Test CPU 9",
            "x86-64-v3",
            2,
            {"batch": 4},
            {"tile": 8},
            1.25,
            trials,
        )
    ]
    assert table.measurements(Keys("2.Mul12.2", "4_9--", "float32--")) == []
    assert ordered(table.to_bytes()) == ordered(VERSION_1)


def test_unknown_fields_survive_a_new_measurement():
    table = Table.from_json(VERSION_1.encode(), "t")
    table.record(KEYS, measured(16, [(8, 1.1), (16, 1.25)], sizes={"batch": 4}))
    assert table.to_bytes().count(b'"note"') == VERSION_1.count('"note"')
    assert [found.schedule for found in table.measurements(KEYS)] == [{"tile": 16}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"0 0 4 4"', "[0, 0, 4, 4]", f"{LEAF}.dim: expected text, found [0, 0, 4, 4]"),
        ('{"note": 3}', '{"attrs": []}', '["2.Mul12.2"].metadata.attrs: expected an object'),
        ('"note": 1', '"1.Neg1.1": 1', '["1.Neg1.1"]: expected an object, found 1'),
        ('"note": [2]', '"4_9--": [2]', '["2.Mul12.2"]["4_9--"]: expected an object'),
        ('"note": null', '"int8--": "0 0 4 4"', '["int8--"]: expected an object'),
        ('"note": 1', '"2.Mul12.2": {}', "'2.Mul12.2' appears twice"),
        ('"threads": 2', '"threads": "2"', f"{LEAF}.kernweave.measured[0].threads: expected a"),
        ('"cpu"', '"CPU"', "measured[0]: 'cpu' is missing"),
        ('1.25, "note": 8', "NaN", "trials[0].speedup: expected a finite number"),
        ('"version": 1', '"version": 2', "upgrade Kernweave"),
        ('"2.Mul12.2"', '"op_desc"', "this is not a tuning table"),
        ('"note": 6,', '"note": 6', "line 5, column 43: not valid JSON"),
    ],
)
def test_faulty_table_is_reported_with_its_place(old, new, message):
    with pytest.raises(TableError, match=f"^t.json: .*{re.escape(message)}"):
        Table.from_json(VERSION_1.replace(old, new, 1).encode(), "t.json")


def test_every_truncation_is_reported_with_its_line():
    for length in range(1, len(VERSION_1)):
        line = VERSION_1.count("\n", 0, length) + 1
        with pytest.raises(TableError, match=f"^t: line {line}, column .*: not valid JSON"):
            Table.from_json(VERSION_1[:length].encode(), "t")


@pytest.mark.parametrize(
    "change",
    [{"kernel": "ff"}, {"cpu": "Other"}, {"target": "x86-64"}, {"threads": 1}, {"sizes": {"n": 1}}],
)
def test_measurements_of_another_identity_stand_side_by_side(change):
    table = Table.empty("t")
    both = [measured(8), measured(16, **change)]
    for measurement in both:
        table.record(KEYS, measurement)
    assert Table.from_json(table.to_bytes(), "t").measurements(KEYS) == both


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (measured(4, [(4, 1.25)]), measured(4, [(8, 1.25), (2, 0), (4, 1.25)])),
        (measured(None, [(4, 0.9)]), measured(8, [(8, 1.25), (2, 0), (4, 0.9)])),
        (measured(None, [(8, 0.9)]), measured(None, [(8, 0.9), (2, 0)])),
    ],
    ids=["a new winner", "the winner was not tried", "the winner lost"],
)
def test_recording_again(later, expected):
    table = Table.empty("t")
    table.record(KEYS, measured(8, [(8, 1.25), (2, 0)]))
    table.record(KEYS, later)
    assert table.measurements(KEYS) == [expected]


def test_what_could_not_be_read_back_is_not_recorded():
    table = Table.empty("t")
    with pytest.raises(TableError, match="speedup: expected a finite number"):
        table.record(KEYS, measured(8, speedup=math.inf))
    assert table.content == {}


def test_editing_keeps_a_link_and_the_mode(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text("{}")
    real.chmod(0o660)
    link.symlink_to(real.name)
    with editing(link) as table:
        table.record(KEYS, measured(8))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o660
    assert Table.read(real).measurements(KEYS) == [measured(8)]


@pytest.mark.parametrize("text", [VERSION_1[:-9], json.dumps(product()), "[]"], ids=range(3))
def test_editing_never_overwrites_what_it_cannot_read(tmp_path, text):
    path = tmp_path / "t.json"
    path.write_text(text)
    with pytest.raises(TableError, match="t.json: "), editing(path) as table:
        table.record(KEYS, measured(8))
    assert path.read_text() == text


def test_an_interrupted_edit_changes_nothing_and_frees_the_table(tmp_path):
    path = tmp_path / "t.json"
    path.write_text(VERSION_1)
    with pytest.raises(KeyboardInterrupt), editing(path) as table:
        table.content.clear()
        raise KeyboardInterrupt
    with editing(path) as table:
        assert table.content == json.loads(VERSION_1)


@pytest.mark.parametrize(("name", "reason"), [("a/t", "no folder"), (".", "not a regular file")])
def test_editing_a_hopeless_path(tmp_path, name, reason):
    with pytest.raises(TableError, match=reason), editing(tmp_path / name) as table:
        table.record(KEYS, measured(8))
    assert list(tmp_path.iterdir()) == []


WRITER = """
import sys, time
sys.path.append("..")
from tests.helpers.table_files import measured
from kernweave.tuning.tables.keys import Keys
from kernweave.tuning.tables.table import editing
print(flush=True)
input()
for number in range(1, 13):
    with editing(sys.argv[1]) as table:
        time.sleep(0.005)
        table.record(Keys("2.Mul12.2", "4_8--", "float32--"), measured(kernel=sys.argv[2] * number))
"""


def test_two_processes_share_a_table(tmp_path):
    path = tmp_path / "t.json"
    options = {"cwd": ROOT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, x], **options) for x in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=60)
        assert writer.returncode == 0
    kernels = [found.kernel for found in Table.read(path).measurements(KEYS)]
    assert sorted(kernels) == sorted({x * number for x in "ab" for number in range(1, 13)})


def test_leaf_attrs_replace_compute_attrs_and_are_never_merged():
    def found(leaf):
        result = look_up(table_of(product_table(leaf, **with_attrs(a=1))), described(product()))
        return result.attrs, result.origins, result.reached

    assert found(with_attrs(b=2)) == ({"b": 2}, {"b": "leaf attrs"}, "leaf")
    assert found(with_attrs()) == ({"a": 1}, {"a": "compute attrs"}, "leaf")
    assert found({}) == ({"a": 1}, {"a": "compute attrs"}, "compute")


def test_shape_metadata_and_any_shape_are_no_fallback():
    entry = {"4_8--": with_attrs(a=1), "any_shape": {"float32--": {"dim": "0 0 1 1"}}}
    assert look_up(table_of({"2.Mul12.2": entry}), described(product("cuda"))).attrs == {}


def test_only_a_truthy_value_of_the_caller_wins():
    table = table_of(product_table(with_attrs(a=1, b=1, c=1, d=0) | {"dim": "0 0 4 4"}))
    given = {"a": False, "b": 0, "c": "", "d": 2, "e": False, "dim": ""}
    found = look_up(table, described(product()), given)
    assert found.attrs == {"a": 1, "b": 1, "c": 1, "d": 2, "e": False, "dim": "0 0 4 4"}
    assert [name for name, origin in found.origins.items() if origin == "given"] == ["d", "e"]
    assert given["a"] is False


def test_dim_among_the_attrs_comes_before_the_leafs():
    table = table_of(product_table({"dim": "0 0 4 4"}, **with_attrs(dim="0 0 2 2")))
    assert look_up(table, described(product())).attrs == {"dim": "0 0 2 2"}


@pytest.mark.parametrize(("process", "taken"), [("cuda", 3), ("cpu", 1), ("aicore", 1)])
def test_launch_sizes_are_for_cuda_alone(process, taken):
    leaf = {"dim": "0 0 4 4", "bind_block": "2", "bind_thread": "4 8", "other": 1}
    found = look_up(table_of(product_table(leaf)), described(product(process)))
    assert found.attrs == dict(list(leaf.items())[:taken])


def batched(shape, process="cuda"):
    return described(kernel("ab", [op("BatchMatMul", "ab", "c")], [tensor("c", shape)], process))


@pytest.mark.parametrize("compute", ["2.BatchMatMul12.2", "2.BatchMatMul12_0_0.2"])
@pytest.mark.parametrize(
    ("shape", "synthesised"),
    [
        ([1, 8, 8], {}),
        ([1, 5, 8, 8], {"dim": "0 0 1 1 0 1 64 64 0 2 64 64 0 3 64 4", "bind_block": "1 5"}),
        (
            [3, 5, 8, 8],
            {"dim": "0 0 1 1 0 1 1 1 0 2 64 64 0 3 64 64 0 4 64 4", "bind_block": "5 3"},
        ),
    ],
)
def test_batched_products_use_any_shape(compute, shape, synthesised):
    table = table_of({compute: {"any_shape": {"float32--": with_attrs(a=1)}}})
    found = look_up(table, batched(shape))
    assert found.keys == Keys(compute, "any_shape", "float32--")
    assert found.attrs == {"a": 1, **synthesised}
    synthesised = {name: value for name, value in synthesised.items() if name == "dim"}
    assert look_up(table, batched(shape, "cpu")).attrs == {"a": 1, **synthesised}
    assert look_up(table, batched(shape, "aicore")).attrs == {}


def test_nothing_is_synthesised_from_compute_attrs():
    table = table_of({"2.BatchMatMul12.2": with_attrs(a=1)})
    assert look_up(table, batched([3, 8, 8])).attrs == {"a": 1}


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        ({"dim": "0 0 4"}, ".dim: '0 0 4' does not divide into tuples of 4"),
        ({"dim": "0 0 4 x"}, ".dim: 'x' is not a whole number"),
        ({"dim": "16 0 4 4"}, ".dim: band 16 is not between 0 and 15"),
        ({"dim": "0 0 4 4 b0 t3"}, ".dim: 't3' is not a mapping"),
        ({"bind_thread": "1 2 3 4"}, ".bind_thread: '1 2 3 4' is not up to three sizes"),
        (with_attrs(bind_block=4), ".metadata.attrs.bind_block: expected numbers in a text"),
    ],
)
def test_a_malformed_tiling_fails_only_the_kernel_that_hits_it(leaf, message):
    table = table_of(product_table(leaf))
    with pytest.raises(TableError, match=re.escape(f"t.json: {LEAF}{message}")):
        look_up(table, described(product("cuda")))
    assert look_up(table, batched([8, 8])).reached == "nothing"


def test_tilings():
    assert parse_dim(" 0 0 8 0  1 k -1 4") == (Tile(0, 0, 8, 65535), Tile(1, "k", 65535, 4))
    assert parse_dim("0 0 8 1 b0 - 0 1 4 2 - t1") == (Tile(0, 0, 8, 1), Tile(0, 1, 4, 2))
    assert parse_dim("") == ()
    assert parse_bind("32 4") == (32, 4, 1)
