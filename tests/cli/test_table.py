"""`kernweave keys` and `kernweave table`, as a user types them."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernweave.cli import main
from kernweave.tuning.tables.keys import Keys
from kernweave.tuning.tables.table import Table, editing
from tests.helpers.processes import run_script
from tests.helpers.table_files import measured, product, product_table, sample_path, with_attrs

KEYS = Keys("2.Mul12.2", "4_8--", "float32--")
NATIVE = Keys("3.matmul23.add12.4", "?_8.8_8.8.?_8", "float32---")
TILED = {"dim": "0 0 4 4"}


def save(name, content):
    Path(name).write_text(json.dumps(content))


def record(name, keys, measurement):
    with editing(Path(name)) as table:
        table.record(keys, measurement)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("k.json", product())
    save("t.json", product_table(TILED, **with_attrs(enable_auto_fuse=True)))


@pytest.fixture
def command(capsys):
    def run(line, *paths):
        with pytest.raises(SystemExit) as stop:
            main([*shlex.split(line), *map(str, paths)])
        out, err = capsys.readouterr()
        report = json.loads(out) if "--json" in line else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, report=report)

    return run


def test_keys(command):
    expected = {"compute": "2.Mul12.2", "shape": "4_8--", "dtype": "float32--"}
    assert command("keys k.json --json").report == expected
    assert dict(map(str.split, command("keys k.json").out.splitlines())) == expected


def test_showing_a_table_needs_neither_onnx_nor_the_compiler():
    script = """
import contextlib, io, json, sys
from kernweave.cli import main
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    main(["table", "show", sys.argv[1]])
heavy = ["onnx", "kernweave.kernels", "kernweave.driver.pipeline", "kernweave.backend"]
print(json.dumps([name for name in heavy if name in sys.modules]))
"""
    assert run_script(script, Path("t.json").resolve()) == []


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("keys absent.json", 1, "absent.json: No such file"),
        ("keys t.json", 1, "not an AKG kernel description"),
        ("table show k.json", 1, "not a tuning table"),
        ("table check .", 1, "Is a directory"),
        ("table lookup t.json k.json --attr dim=4", 1, "the given dim: '4' does not divide"),
        ("table lookup t.json k.json --attr dim", 2, "should look like"),
        ("table lookup t.json k.json --attr a=1 --attr a=2", 2, "given twice"),
        ("table merge t.json -o k.json", 1, "not a tuning table"),
        ("table merge t.json absent.json -o new.json", 1, "absent.json: No such file"),
    ],
)
def test_mistakes_get_a_message_and_change_no_file(command, line, status, message):
    before = {path: path.read_bytes() for path in Path().glob("*.json")}
    done = command(line)
    assert (done.status, done.out) == (status, "")
    assert message in done.err
    assert {path: path.read_bytes() for path in Path().glob("*.json")} == before


def test_show_decodes_entries_and_names_the_cpu(command):
    record("t.json", NATIVE, measured(8, [(8, 1.25)], sizes={"batch": 4}))
    assert command("table show t.json").out.splitlines() == [
        "entry 1: 2.Mul12.2",
        "    t2 = Mul(t1, t0)",
        "    return t2",
        "  attrs: enable_auto_fuse=true",
        "  float32[4,8], float32[4,8] -> float32[4,8]",
        "    dim: 0 0 4 4",
        "",
        "entry 2: 3.matmul23.add12.4",
        "    t3 = matmul(t1, t0)",
        "    t4 = add(t3, t2)",
        "    return t4",
        "  float32[?,8], float32[8,8], float32[8] -> float32[?,8]",
        "    loops 0123abcd on Test CPU 9 (x86-64-v3, 2 threads, batch=4): "
        "1.25x with tile=8, after 1 trial",
        "",
        "2 entries, 2 leaves",
    ]
    assert command("table check t.json --json").report["findings"] == []


def test_show_lists_an_entry_that_it_cannot_decode(command):
    save("t.json", {"1.Neg7.1": {"4x8": {"float32-": TILED}}})
    done = command("table show t.json")
    assert done.status == 0
    assert "cannot be decoded: t1 = Neg7" in done.out and "of 4x8\n    dim: 0 0 4 4" in done.out


@pytest.mark.parametrize(
    ("name", "entries", "leaves", "ambiguous", "dead", "suspicious"),
    [("ascend", 32, 77, 2, [9, 10, 23], [17]), ("gpu", 6, 6, 1, [], [])],
)
def test_samples(command, name, entries, leaves, ambiguous, dead, suspicious):
    path = sample_path(name)
    shown = command("table show", path).out
    assert shown.endswith(f"{entries} entries, {leaves} leaves\n")
    assert (shown.count("    return t"), shown.count("ambiguous")) == (entries, ambiguous)
    done = command("table check --json", path)
    assert done.status == (3 if dead else 0)
    for severity, numbers in {"dead": dead, "suspicious": suspicious}.items():
        assert [x["entry"] for x in done.report["findings"] if x["severity"] == severity] == numbers
    assert command("table merge --json -o m.json", path, path).report["conflicts"] == []
    assert Table.read("m.json").to_bytes() == Table.read(path).to_bytes()


def test_lookup(command):
    line = "table lookup t.json k.json --attr enable_auto_fuse=False --attr mode=Fast --attr n=2"
    report = command(f"{line} --json").report
    assert report["attrs"] == {"enable_auto_fuse": True, "mode": "Fast", "n": 2, **TILED}
    assert list(report["origins"].values()) == ["compute attrs", "given", "given", "leaf"]
    assert 'dim "0 0 4 4" leaf' in " ".join(command(line).out.split())


def entry(compute=KEYS.compute, shape=KEYS.shape, dtype=KEYS.dtype, leaf=TILED):
    return {compute: {shape: {dtype: leaf}}}


@pytest.mark.parametrize(
    ("severity", "content", "problem"),
    [
        ("dead", entry("2.MUl12.2"), "'MUl' is not a known op; did you mean 'Mul'?"),
        ("dead", entry("2.Mul13.2"), "cannot be decoded: t2 = Mul13"),
        ("dead", entry("2.MatMul12.2"), "lacks its transposes"),
        ("dead", entry("2.Mul12_0_0.2"), "has no transposes"),
        ("dead", entry(shape="4_8-", dtype="float32-"), "3 inputs and outputs, but the shapes"),
        ("dead", entry(dtype="float32-"), "the shapes number 3, but the dtypes 2"),
        ("dead", entry(shape="4_8.4_8-"), "would be '4_8--'"),
        ("dead", entry(shape="4x8--"), "'4x8' is not sizes"),
        ("dead", entry(shape="?_8--"), "no open sizes"),
        ("dead", entry(shape="any_shape"), "no wildcard"),
        ("dead", entry("2.BatchMatMul12.2", "any_shape", "float16-"), "but the dtypes number 2"),
        ("dead", entry(dtype="flaot32--"), "did you mean 'float32'?"),
        ("dead", entry(leaf={"dim": "0 0 4"}), "does not divide"),
        ("dead", entry(leaf=with_attrs(bind_thread="0")), "sizes of 1 or more"),
        ("suspicious", entry("2.Neg1.2"), "leaves a tensor unused"),
        ("suspicious", entry("2.mul12.2"), "none is measured"),
        ("suspicious", entry(leaf={}), "sets nothing"),
        ("suspicious", entry(leaf={"dims": "0 0 4 4"}), "did you mean 'dim'?"),
        ("suspicious", entry(leaf={"metadata": TILED}), "attrs belong in metadata.attrs"),
        ("suspicious", entry(leaf=with_attrs(dim="0 0 1 1") | TILED), "never used"),
        ("suspicious", entry(leaf=with_attrs(enable_autofuse=True)), "'enable_auto_fuse'?"),
        ("suspicious", entry(leaf=with_attrs(enable_auto_fuse="false")), "expected true, false"),
        ("suspicious", {"2.Mul12.2": {"4_8--": with_attrs(), **with_attrs(**TILED)}}, "ignored"),
    ],
)
def test_check(command, severity, content, problem):
    save("t.json", content)
    done = command("table check t.json --json")
    (finding,) = done.report["findings"]
    assert (finding["severity"], done.status) == (severity, 3 if severity == "dead" else 0)
    assert problem in finding["problem"]
    assert finding["place"].startswith(json.dumps(list(content)))
    assert f"{severity}: entry 1: {finding['problem']}" in command("table check t.json").out


def test_merge_onto_an_input(command):
    later = product_table({"dim": "0 0 2 2", "note": 1}, **with_attrs(enable_atomic_add=True))
    save("u.json", later | entry("2.Sub12.2"))
    record("t.json", KEYS, measured(8, [(8, 1.25)]))
    record("t.json", KEYS, measured(8, cpu="Other"))
    record("u.json", KEYS, measured(4, [(4, 1.25)]))
    report = command("table merge t.json u.json -o t.json --json").report
    assert [(x["kept"], x["dropped"], x["kept_from"]) for x in report["conflicts"]] == [
        ("0 0 2 2", "0 0 4 4", "u.json"),
        ({"tile": 4}, {"tile": 8}, "u.json"),
    ]
    merged = Table.read("t.json")
    assert list(merged.content) == ["2.Mul12.2", "2.Sub12.2"]
    assert list(merged.leaf(KEYS).value) == ["dim", "kernweave", "note"]
    assert merged.measurements(KEYS) == [
        measured(4, [(8, 1.25), (4, 1.25)]),
        measured(8, cpu="Other"),
    ]
    assert command("table lookup t.json k.json --json").report["attrs"] == {
        "enable_auto_fuse": True,
        "enable_atomic_add": True,
        "dim": "0 0 2 2",
    }


@pytest.mark.parametrize(
    ("earlier", "later", "conflicts"),
    [
        (with_attrs(dim="0 0 1 1"), TILED, "1 conflict\n"),
        (TILED, {"dim": "", "metadata": None}, "0 conflicts\n"),
        ({"dim": None}, TILED, "0 conflicts\n"),
    ],
    ids=["from among the attrs", "later is empty", "earlier is empty"],
)
def test_the_last_dim_given_is_the_one_looked_up(command, earlier, later, conflicts):
    save("t.json", product_table(earlier))
    save("u.json", product_table(later))
    assert command("table merge t.json u.json -o m.json").out.endswith(conflicts)
    assert command("table lookup m.json k.json --json").report["attrs"] == TILED
