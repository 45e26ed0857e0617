"""Descriptions that are refused, and the place that each error names."""

import json

import numpy as np
import pytest

import kernweave
from benchmarks.akg.kernel import NZ
from kernweave import KernweaveError
from tests.helpers.descriptions import Builder, check, compiled, constant


def sound():
    b = Builder()
    x, y = b.input("x", [4, 6]), b.input("y", [6])
    scaled = b.op("Mul", b.op("Add", x, y), 2.0)
    total = b.sum(b.op("Transpose", scaled, perm=[1, 0]), [1])
    return b.finish(scaled, b.op("Assign", y, total))


@pytest.fixture
def refusal(tmp_path):
    """The message for a description or its bytes, which must name the file."""

    def message(content):
        path = tmp_path / "kernel.info"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        with pytest.raises(KernweaveError, match=r"kernel\.info") as caught:
            kernweave.compile(path)
        return str(caught.value).replace(str(tmp_path), "")

    return message


@pytest.mark.parametrize("process", ["aicore", "cuda", "cpu", "something_new"])
def test_any_process_and_unknown_fields_are_accepted(process):
    description = sound() | {"process": process, "buffer_stitch": {"stitch_op": [["Add_0"]]}}
    description["op_desc"][0]["attr"] = [{"name": "visited", "value": True}]
    check(description)


@pytest.mark.parametrize("suffix", [".info", ".json"])
def test_a_file_saved_on_windows_loads(suffix, tmp_path):
    path = tmp_path / f"kernel{suffix}"
    path.write_text(json.dumps(sound(), indent=2), encoding="utf-8-sig", newline="\r\n")
    x, y = np.ones((4, 6), np.float32), np.ones(6, np.float32)
    assert (kernweave.compile(path)(x=x, y=y)["Mul_1"] == 4).all() and (y == 16).all()


def test_custom_is_refused_and_never_executed(refusal, tmp_path):
    witness, b = tmp_path / "executed", Builder()
    source = f"open({str(witness)!r}, 'w').close()\ndef kernel(x):\n    return x\n"
    b.op("Custom", b.input("x", [4]), to=[4], func_source_str=source, func_name="kernel")
    assert "Custom" in refusal(b.finish())
    assert not witness.exists()


def test_unknown_ops_are_listed_together(refusal):
    description = sound()
    description["op_desc"][0]["name"], description["op_desc"][3]["name"] = "Frobnicate", "MUl"
    message = refusal(description)
    assert "Frobnicate" in message and "MUl" in message


def test_a_packed_operand_is_refused(refusal):
    b = Builder()
    x = b.input("x", [8, 8])
    b.op("MatMul", x, x, transpose_a=False, transpose_b=False, pack_b=True)
    message = refusal(b.finish(process="cpu"))
    assert "pack_b" in message and "op_desc[0]" in message


def test_a_truncated_file_names_the_line(refusal):
    text = json.dumps(sound(), indent=2).encode()
    for end in range(40, len(text), 397):
        kept = text[:end].rstrip()
        assert f"line {len(kept.splitlines())}" in refusal(kept)


MISSING = object()
# The keys that lead to a field, what it is set to, and the place that the error must name.
DAMAGE = [
    ("op_desc", {}, "op_desc"),
    ("output_desc", MISSING, "output_desc"),
    ("output_desc", [], "output_desc"),
    ("input_desc 0 0 shape", "4,6", "input_desc[0][0]"),
    ("input_desc 0 0 shape 1", -6, "input_desc[0][0]"),
    ("input_desc 0 0 shape 1", 6.5, "input_desc[0][0]"),
    ("input_desc 1 0 data_type", "flaot32", "input_desc[1][0]"),
    ("input_desc 1 0 tensor_name", "x", "input_desc[1][0]"),
    ("op_desc 1", None, "op_desc[1]"),
    ("op_desc 1 name", MISSING, "op_desc[1]"),
    ("op_desc 0 input_desc 1", MISSING, "op_desc[0]"),
    ("op_desc 0 input_desc 1 0 tensor_name", "nowhere", "op_desc[0]"),
    ("op_desc 0 input_desc 0 0 tensor_name", "Mul_1", "op_desc[0]"),
    ("op_desc 0 input_desc 0 0 shape", [4, 7], "op_desc[0]"),
    ("op_desc 0 input_desc 0 0 data_type", "int32", "op_desc[0]"),
    ("op_desc 0 output_desc 0 shape", [6, 4], "op_desc[0]"),
    ("op_desc 0 output_desc 0 data_type", "int32", "op_desc[0]"),
    ("op_desc 1 input_desc 1 0 value", "two", "op_desc[1]"),
    ("op_desc 1 output_desc 0 tensor_name", "Add_0", "op_desc[1]"),
    ("op_desc 2 attr", None, "op_desc[2]"),
    ("op_desc 2 attr 0 value", [0, 0], "op_desc[2]"),
    ("op_desc 2 attr 0 value", [2, 1, 0], "op_desc[2]"),
    ("op_desc 2 attr 0 value", "10", "op_desc[2]"),
    ("op_desc 3 attr 0 value", [2], "op_desc[3]"),
    ("op_desc 3 attr 0 value", [-3], "op_desc[3]"),
    ("op_desc 3 attr 0 value", [0], "op_desc[3]"),
    ("op_desc 3 attr 1 value", "no", "op_desc[3]"),
    ("output_desc 0 tensor_name", "nowhere", "output_desc[0]"),
    ("output_desc 0 shape", [4, 7], "output_desc[0]"),
    ("output_desc 1 data_type", "float16", "output_desc[1]"),
]


@pytest.mark.parametrize(("keys", "value", "place"), DAMAGE, ids=[x[0] for x in DAMAGE])
def test_damage_is_reported_with_its_place(keys, value, place, refusal):
    holder = description = sound()
    *path, last = (int(key) if key.isdigit() else key for key in keys.split())
    for key in path:
        holder = holder[key]
    if value is MISSING:
        del holder[last]
    else:
        holder[last] = value
    assert place in refusal(description)


UNFLIPPED = {"transpose_a": False, "transpose_b": False}
STEPS = {"stride": [1] * 4, "dilation": [1] * 4, "pad_list": [0] * 4}
# An op, its operands by name, and its declared shape and attrs.
INCONSISTENT = [
    ("Add", "x four", {"to": [4, 6]}),
    ("Add", "x x x", {"to": [4, 6]}),
    ("Add", "packed square", {"to": [2, 2, 16, 16]}),
    ("Reshape", "x", {"to": [5, 5]}),
    ("BroadcastTo", "x", {"to": [4, 12]}),
    ("Cast", "x", {"to": [4, 6], "dst_type": "float16"}),
    ("Concat", "x square", {"to": [36, 6], "axis": 0}),
    ("Concat", "x x", {"to": [8, 6], "axis": 2}),
    ("Tile", "x", {"to": [4, 6], "multiples": [-1, 1]}),
    ("Gather", "x four", {"to": [4, 6], "axis": 0}),
    ("Gather", "x indices", {"to": [4, 6], "axis": 5}),
    ("StridedSlice", "four", {"to": [4], "begin": [0], "end": [4], "strides": [0]}),
    ("StridedSlice", "x", {"to": [4, 6], "begin": [0, 0], "end": [4], "strides": [1, 1]}),
    ("PadAkg", "x", {"to": [4, 8], "head": [0], "tail": [0, 2], "pad_val": 0}),
    ("UnPadAkg", "x", {"to": [4, 1], "tail": [0, 7]}),
    ("OneHot", "indices one one", {"to": [4, 3], "dtype": "float32", "depth": -3, "axis": -1}),
    ("CReal", "indices", {"to": [4], "dtype": "float32"}),
    ("MatMul", "x x", {"to": [4, 6], **UNFLIPPED}),
    ("MatMul", "square square four", {"to": [32, 32], **UNFLIPPED}),
    ("MatMul", "x x", {"to": [4, 6], "left_format": NZ, "right_format": NZ, **UNFLIPPED}),
    ("Conv2D", "x x", {"to": [4, 6], **STEPS}),
    ("Conv2D", "image image", {"to": [1, 1, 1, 1], **STEPS, "stride": [1, 1, 0, 0]}),
    ("TransData", "x", {"to": [4, 6], "src_format": "NHWC", "dst_format": "NC1HWC0"}),
    ("TransData", "x", {"to": [4, 6], "src_format": NZ, "dst_format": "DefaultFormat"}),
    ("Assign", "four x", {"to": [4, 6]}),
    ("Assign", "four indices", {"to": [4]}),
    ("Assign", "one one", {"to": [1]}),
]


@pytest.mark.parametrize(("name", "operands", "attrs"), INCONSISTENT)
def test_an_inconsistent_op_is_reported_with_its_place(name, operands, attrs, refusal):
    b = Builder()
    shapes = {"x": [4, 6], "four": [4], "square": [32, 32], "image": [1, 3, 3, 2]}
    tensors = {label: b.input(label, shape) for label, shape in shapes.items()}
    tensors |= {
        "indices": b.input("indices", [4], "int32"),
        "packed": b.input("packed", [2, 2, 16, 16], format=NZ),
        "one": constant(1.0),
    }
    b.op("Neg", tensors["x"])
    b.op(name, *(tensors[label] for label in operands.split()), **attrs)
    assert "op_desc[1]" in refusal(b.finish())


def test_an_index_out_of_range_is_an_error_at_the_call():
    b = Builder()
    b.op("Gather", b.input("x", [5, 3]), b.input("indices", [2], "int32"), axis=0)
    with pytest.raises(KernweaveError, match="977"):
        compiled(b.finish())(x=np.ones((5, 3), np.float32), indices=np.array([1, 977], np.int32))
