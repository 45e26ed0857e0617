"""`kernweave census`."""

from pathlib import Path

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import SHARED
from benchmarks.networks import siglip_layers
from kernweave.reports.census.file import Census, Line, parse_census
from tests.helpers.nets import Net

SAMPLE = SHARED / "samples/ipu_layer_census.txt"
needs_sample = pytest.mark.skipif(not SAMPLE.exists(), reason="the shared samples are absent")
OWN = """None {" copy_u64": 1}
Some((1, 2)) {"operation.0 fill_zero_u64": 3, "operation.0 layer_norm_f16": 3}
Some((1, 3)) {"operation.1 rearrange_x": 8, "operation.1 static_copy_u32": 2}
Some((1, 4)) {"operation.1 cast_f16_f8": 4, "operation.1 gemm_f8_a": 8}
"""


@needs_sample
def test_the_sample_is_counted_and_written_back(cli):
    report = cli(f"census {SAMPLE} -o copy.txt --json")
    assert (report["phases"], report["records"], report["movement_records"]) == (33, 77460, 44024)
    assert report["kinds"] == {"movement": 44024, "cast": 3282, "gemm": 8246, "arithmetic": 21908}
    assert report["movement_only_phases"] == [10, 14, 15, 16, 22, 28, 30, 35, 37]
    assert Path("copy.txt").read_bytes() == SAMPLE.read_bytes()


def test_phases_of_several_epochs_are_told_apart(cli):
    Path("one").write_text(OWN)
    Path("two").write_text(OWN + 'Some((7, 2)) {"operation.2 gemm_f8_a": 8}')
    assert cli("census one").split()[0] == "phase"
    heading, *_, last = cli("census two").splitlines()[:5]
    assert (heading.split()[:2], last.split()[:2]) == (["epoch", "phase"], ["7", "2"])


@pytest.mark.parametrize(
    "data",
    [OWN.encode(), OWN.replace("\n", "\r\n\r\n").encode("utf-8-sig"), OWN.encode("utf-16")],
    ids=["plain", "bom-crlf", "utf-16"],
)
def test_phases_that_move_or_idle_are_pointed_out(cli, data):
    Path("census").write_bytes(data)
    report = cli("census census --tiles 8 -o copy --json")
    assert (report["phases"], report["records"], report["movement_records"]) == (3, 29, 14)
    assert (report["movement_only_phases"], report["mostly_idle_phases"]) == ([3], [2])
    assert Path("copy").read_text() == OWN
    rows = cli("census census --tiles 8").splitlines()
    assert rows[1].endswith("most tiles idle") and rows[2].endswith("only moves data")


_NAMES = st.builds("{} k{}".format, st.from_regex(r"[\w.]*", fullmatch=True), st.text())
_KEYS = st.none() | st.tuples(st.integers(0, 9), st.integers(0, 999))


@given(st.dictionaries(_KEYS, st.dictionaries(_NAMES, st.integers(0, 2**64 - 1)), min_size=1))
def test_any_census_reads_back(lines):
    census = Census([Line(*line) for line in lines.items()], 4)
    assert parse_census(census.to_bytes(), "file", 4) == census


@pytest.mark.parametrize(
    "line, message",
    [
        ("Some((1, 5))", "line 5: expected a line like"),
        ('Some((1, 5)) {"a b": 1', "line 5, column 23: not valid JSON: Expecting ',' delimiter"),
        ('Some((1, 5)) {"a b": -1}', 'line 5: ["a b"]: expected a whole number of 0 or more'),
        ('Some((1, 5)) {"a b": 1, "a b": 2}', "'a b' appears twice"),
        ('Some((1, 5)) {"gemm": 1}', "an operation, a space and a kernel"),
        ("Some((1, 4)) {}", "line 5: Some((1, 4)) has had a line already"),
    ],
)
def test_a_bad_line_is_named(cli, line, message):
    Path("bad.txt").write_text(OWN + line)
    said = cli("census bad.txt -o copy", 1)
    assert "bad.txt" in said and message in said and not Path("copy").exists()


def test_two_are_compared(cli):
    Path("a").write_text(OWN)
    Path("b").write_text(OWN.replace("rearrange_x", "add_f16"))
    change = cli("census a b --json")["change"]
    assert change["kernels"] == {"add_f16": 8, "rearrange_x": -8}
    assert (change["records"], change["movement_records"]) == (0, -8)
    assert "movement records 14 6 -8" in " ".join(cli("census a b").split())


def test_a_mesh_plan_has_a_census(cli):
    onnx.save(siglip_layers(1, 40, 48, 3, 64), "m.onnx")
    options = "--target ipu21 --precision fp8 --grid 40x64x48=5x4x2"
    made = cli(f"census m.onnx {options} -o m.txt --json")
    assert made["phases"] == cli(f"plan m.onnx {options} --json")["phases"]
    assert made["kernels"]["gemm_f8_init_small_rows_interleaved_k32_c16_r8_r8"] == 40
    assert cli(f"census m.txt m.onnx {options} --json")["change"]["kernels"] == {}


def test_a_cpu_model_and_its_artifact_have_one_census(cli):
    net = Net()
    x = net.input(["n", 256])
    onnx.save(net.model(net.MatMul(x, net.weight(256, 256)), net.Transpose(x)), "m.onnx")
    cli("compile m.onnx -o m.kw")
    made = cli("census m.onnx m.kw --shape n=2048 --threads 2 --json")
    assert made["change"]["kernels"] == {} and set(made["kernels"]) == {"gemm", "copy"}
    assert len(made["movement_only_phases"]) == 1 and made["mostly_idle_phases"] == []
    assert cli("census m.kw --shape n=1 --threads 3 --json")["mostly_idle_phases"]
