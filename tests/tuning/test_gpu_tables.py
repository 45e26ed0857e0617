"""AKG's kernels and its GPU table, on a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest

import kernweave
from benchmarks import SHARED
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import Kernel
from kernweave.tuning.tables.lookup import parse_bind
from tests.frontends.akg.test_corpus import FILES, label
from tests.helpers.descriptions import Builder, check, check_model
from tests.helpers.skips import unsuitable

SAMPLE = SHARED / "samples/akg_repository_gpu.json"
_MOST_EMULATED = 2_000_000  # elements in a tensor; a real GPU takes all of the corpus
H, F = "float16", "float32"


def wired(inputs, ops, outputs):
    """Each op is a name, the distances back to its operands, and perhaps attrs."""
    b = Builder()
    tensors = [b.input(f"input_{n}", *x) for n, x in enumerate(inputs)]
    for name, *rest in ops:
        attrs = rest.pop() if isinstance(rest[-1], dict) else {}
        operands = [tensors[-distance] for distance in rest]
        attrs = {"to": attrs.get("to") or max((x["shape"] for x in operands), key=np.prod)} | attrs
        is_binary = name in ("Mul", "TensorAdd", "Sub", "GreaterEqual", "LessEqual")
        operands += [0.5] * (is_binary and len(operands) == 1)
        tensors.append(b.op(name, *([operands] if name == "AddN" else operands), **attrs))
    return b.finish(*(tensors[n] for n in outputs))


def cast(distance, dtype):
    return "Cast", distance, {"dtype": dtype, "dst_type": dtype}


def row_sums(*kept):
    return "ReduceSum", 1, {"axis": [len(kept)], "keep_dims": True, "to": [*kept, 1]}


def sample_kernels():
    """One with the keys of each entry, in the file's order."""
    mul, add, wide, rows = "Mul", "TensorAdd", (8192, 3072), (64, 128, 768)
    column = (64, 128, 1)
    gelu_gradient = [(mul, 1, 1), (mul, 1), (add, 1), (mul, 1), (mul, 4, 5), (mul, 1), (add, 1, 7)]
    gelu_gradient += [(mul, 1), ("Tanh", 1), (mul, 1, 1), ("Sub", 1), (mul, 12), (mul, 1, 2)]
    gelu_gradient += [(mul, 1, 10), (add, 6), (mul, 1), (add, 1, 3), (mul, 1, 19)]
    gelu = [cast(1, H), (add, 1, 3), (mul, 1, 1), (mul, 1, 2), (mul, 1), (add, 1, 4), (mul, 1)]
    gelu += [("Tanh", 1), (add, 1), (mul, 1, 8), (mul, 1)]
    heads = [cast(2, H), (add, 1, 2), ("Reshape", 1, {"to": [64, 128, 12, 64]})]
    heads += [("Transpose", 1, {"perm": [0, 2, 1, 3], "to": [64, 12, 128, 64]})]
    norm = [("GreaterEqual", 6), cast(1, F), ("LessEqual", 7), cast(1, F), ("AddN", 8, 7, 6, 5)]
    norm += [("Reshape", 1, {"to": rows}), cast(1, F), (mul, 1, 4), (mul, 1, 7), (mul, 1)]
    norm += [(mul, 1, 17), (mul, 1, 21), ("Sub", 20, 21), (mul, 1), (mul, 2, 25), (mul, 1, 4)]
    norm += [(mul, 1), row_sums(64, 128), (mul, 7, 30), (mul, 7, 31), (mul, 1, 10)]
    norm_inputs = [(x, F) for x in (column, column, (768,), rows, column, rows, rows, rows)]
    softmax_gradient = [(mul, 2), (mul, 1, 4), (mul, 1, 3), row_sums(64, 12, 128)]
    product = (
        "BatchMatMul",
        2,
        1,
        {"transpose_a": False, "transpose_b": False, "to": [3, 2, 128, 192]},
    )
    return [
        wired([(wide, H)] * 2, gelu_gradient, [19]),
        wired([(wide, H), ((3072,), F)], gelu, [3, 12]),
        wired([((64, 12, 128, 128), H)] * 3, softmax_gradient, [4, 6]),
        wired([((768,), F), ((8192, 768), H)], heads, [5]),
        wired([((3, 2, 128, 64), H), ((3, 2, 64, 192), H)], [product], [2]),
        wired(norm_inputs + [((8192, 768), H)] * 4, norm, [22, 23, 29, 24, 25, 30, 32]),
    ]


@pytest.mark.parametrize("path", FILES, ids=label)
def test_a_corpus_kernel_matches_the_reference(gpu, path):
    kernel = Kernel.read(path)
    if gpu and max(x.size for x in kernel.tensors()) > _MOST_EMULATED:
        pytest.skip(unsuitable("it has no GPU, and the kernel is too large to emulate"))
    check_model(kernweave.compile(path, target="cuda"), kernel, make_inputs(kernel))


@pytest.mark.slow
@pytest.mark.skipif(not SAMPLE.exists(), reason="the shared samples are absent")
@pytest.mark.parametrize("number", range(6))
def test_each_sample_entry_launches_with_its_sizes(gpu, number):
    description = sample_kernels()[number]
    (shapes,) = (
        x
        for key, x in [*json.loads(SAMPLE.read_text()).values()][number].items()
        if key != "metadata"
    )
    (leaf,) = shapes.values()
    # A batched product's grid follows from its batch axes.
    entry = {"bind_block": "2 3"} | leaf | leaf.get("metadata", {}).get("attrs", {})
    grid, block = (parse_bind(entry[name]) for name in ("bind_block", "bind_thread"))
    model = kernweave.compile(json.dumps(description).encode(), target="cuda", table=SAMPLE)
    manifest, kernel = model.artifact.manifest, Kernel.of(description)
    assert not [note for note in manifest["table_notes"] if "adjusted" in note]
    check_model(model, kernel, make_inputs(kernel))
    planned = [(tuple(x["launch"]["grid"]), tuple(x["launch"]["block"])) for x in manifest["steps"]]
    launched = [(x.grid, x.block) for x in gpu.launches] if gpu else planned
    assert (grid, block) in launched


@pytest.mark.parametrize(
    "attrs, present, absent",
    [
        ({}, ["mma.sync", "cp.async.cg"], []),
        ({"pragma_enable_tensor_core": False}, ["fma.rn.f32", "ld.shared"], ["mma.sync"]),
        ({"use_shared_memory": False}, ["fma.rn.f32"], ["ld.shared", "mma.sync"]),
        ({"vector_load_type": "float2"}, ["cp.async.ca"], ["cp.async.cg"]),
    ],
)
def test_attrs_change_a_products_code(gpu, cli, attrs, present, absent):
    description = sample_kernels()[4]
    leaf = {"metadata": {"attrs": attrs}}
    Path("t.json").write_text(json.dumps({"2.BatchMatMul12.2": {"any_shape": {"float16--": leaf}}}))
    Path("k.json").write_text(json.dumps(description))
    cli("compile k.json --target cuda:sm_90 --table t.json --emit-ptx out")
    code = Path("out/0000_matmul.ptx").read_text()
    assert ".target sm_90" in code
    assert all(x in code for x in present) and not any(x in code for x in absent)
    check(description, target="cuda", table="t.json")


def test_tuning_writes_entries_that_akg_reads(gpu, cli):
    description = wired([((96, 200), F)], [("Mul", 1, 1), row_sums(96)], [2])
    Path("k.json").write_text(json.dumps(description))
    report = cli("tune k.json --target cuda --table t.json --budget 3s --json")
    assert report["trials"] > 0 and not any(x["wrong"] for x in report["kernels"])
    table = json.loads(Path("t.json").read_text())
    leaf = table["1.Mul11.ReduceSum1.2"]["96_200.96_1"]["float32-"]
    assert leaf.pop("kernweave")["measured"][0]["target"] == report["target"]
    Path("akg.json").write_text(json.dumps(table))
    assert cli("table check akg.json --json")["findings"] == []
    measured, hinted = (
        kernweave.compile("k.json", target="cuda", table=name).artifact.manifest["steps"][0]
        for name in ("t.json", "akg.json")
    )
    for field, name in (("grid", "bind_block"), ("block", "bind_thread")):
        assert measured["launch"][field] == hinted["launch"][field] == list(parse_bind(leaf[name]))
    assert "bind_thread: threads_x" in cli("table lookup akg.json k.json --target cuda")
