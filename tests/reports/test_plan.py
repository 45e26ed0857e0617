"""`kernweave plan`, and writing a file back."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernweave.frontends.dynamic_dispatch.metadata import read_metadata
from kernweave.frontends.sources import locate
from kernweave.reports.plan import replan_dispatch
from tests.helpers.dispatch_files import SAMPLE, Graph, every_op, needs_sample
from tests.helpers.layers import dense
from tests.helpers.nets import Net


def run_on_tagged_bytes(graph):
    """Each op stamps its results' bytes. No stamp may be gone when it is read, or meanwhile."""
    tensors, size = graph["tensor_map"], graph["fused_tensors"]["scratch"]["buffer_size"]
    spans = {
        name: (x["offset"], x["offset"] + x["size_in_bytes"])
        for name, x in tensors.items()
        if x["packed_buffer_label"] == "scratch"
    }
    assert all(start % 4 == 0 and end <= size for start, end in spans.values())
    edges = sorted({edge for span in spans.values() for edge in span})
    cells = {name: slice(*np.searchsorted(edges, span)) for name, span in spans.items()}
    owner = np.full(len(edges), None)
    for op in graph["op_list"]:
        for name in set(op["out_args"]) & set(spans):
            owner[cells[name]] = name
        for name in {*op["in_args"], *op["out_args"]} & set(spans):
            assert (owner[cells[name]] == name).all(), f"{name} is overwritten at {op['name']}"


@needs_sample
def test_the_sample_is_written_back_byte_for_byte(cli):
    cli(f"export {SAMPLE} --format dispatch --no-constants -o copy.json")
    assert Path("copy.json").read_bytes() == SAMPLE.read_bytes()


@needs_sample
def test_the_sample_is_replanned_to_its_lower_bound(cli):
    report = cli(f"plan {SAMPLE} -o planned.json --json")
    assert (report["stated_scratch_bytes"], report["lower_bound_bytes"]) == (1681945472, 25946112)
    assert 25946112 <= report["scratch_bytes"] <= 1.01 * 25946112
    assert (report["ops"], report["flops"]) == (1723, 1588575436800)
    assert sum(x["padded_flops"] for x in report["op_types"].values()) == 1630902681600
    assert report["op_types"]["MatMul_noqdq"]["constant_bytes"] == 2296200960
    (planned,), (original,) = (
        json.loads(x.read_text()).values() for x in (Path("planned.json"), SAMPLE)
    )
    assert planned["fused_tensors"]["scratch"]["buffer_size"] == report["scratch_bytes"]
    run_on_tagged_bytes(planned)
    assert cli("plan planned.json --json")["stated_scratch_bytes"] == report["scratch_bytes"]
    for graph in (planned, original):
        del graph["fused_tensors"]["scratch"]["buffer_size"]
        for name in graph["fused_tensors"]["scratch"]["packed_tensors"]:
            del graph["tensor_map"][name]["offset"]
    assert planned == original


def test_the_check_of_overlaps_can_fail():
    g = every_op()
    run_on_tagged_bytes(g.graph())
    g.tensors[g.ops[1]["out_args"][0]]["offset"] = 4
    with pytest.raises(AssertionError, match="overwritten"):
        run_on_tagged_bytes(g.graph())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.lists(st.integers(0, 99))), min_size=1, max_size=25)
)
def test_any_graph_of_unknown_ops_gets_a_safe_plan(ops):
    g = Graph()
    names = [g.input(1)]
    for size, picks in ops:
        names.append(g.op("Mystery", [names[n % len(names)] for n in picks], [size]))
    metadata = read_metadata(locate(g.bytes()))
    report = replan_dispatch(metadata)
    run_on_tagged_bytes(json.loads(metadata.to_bytes()))
    live = [
        {x for op in g.ops[: n + 1] for x in op["out_args"]}
        & {x for op in g.ops[n:] for x in op["in_args"] + op["out_args"]}
        for n in range(len(g.ops))
    ]
    least = max(sum(g.tensors[x]["size_in_bytes"] for x in names) for names in live)
    assert least == report["lower_bound_bytes"] <= report["scratch_bytes"]
    assert not report["op_types"]["Mystery_noqdq"]["runnable"]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: json.dumps(x, separators=(",", ":")).encode(),
        lambda x: json.dumps(x).encode() + b"\n",
        lambda x: json.dumps(x, indent=2, ensure_ascii=False).encode(),
        lambda x: (json.dumps(x, indent="\t") + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda x: json.dumps(x, indent=4).encode("utf-16"),
    ],
)
def test_a_file_keeps_its_spelling_and_its_unknown_fields(spelling):
    graph = every_op().graph() | {"comment": "größe"}
    for data in (spelling(graph), spelling({"a": graph, "b": graph})):
        assert read_metadata(locate(data)).to_bytes() == data


def test_wrapped_graphs_are_all_planned_and_one_is_run(cli):
    graph = every_op().graph()
    Path("two.json").write_text(json.dumps({"a": graph, "b": graph}))
    report = cli("plan two.json --json")
    assert report["scratch_bytes"] == 2 * report["graphs"]["b"]["scratch_bytes"]
    assert "['a', 'b']; choose one" in cli("run two.json --random-weights", status=1)
    assert cli("run two.json --random-weights --set subgraph=b --json")["outputs"][0]["name"] == "y"


def test_an_older_file_has_one_list_of_arguments_and_no_version(cli):
    g = every_op()
    expected = cli(f"plan {g.save()} --json")
    graph = {name: value for name, value in g.graph().items() if "version" not in name}
    for op in graph["op_list"]:
        op["args"] = op.pop("in_args") + op.pop("const_args") + op.pop("out_args")
    Path("old.json").write_text(json.dumps(graph))
    assert cli("plan old.json --json") | {"seconds": 0} == expected | {"seconds": 0}


FAULTS = {
    "overlaps 'GroupNorm_0.out' from byte 4, and both are live at op 1": lambda g: g.tensors[
        "SILU_1.out"
    ].update(offset=4),
    "overlaps 'c3' from byte 2": lambda g: g.tensors["c4"].update(offset=2),
    "takes 768 bytes, not 700": lambda g: g.tensors["x0"].update(size_in_bytes=700),
    "but 'out' has the size 8": lambda g: g.buffers["out"].update(buffer_size=8),
    "before GroupNorm_noqdq op 'GroupNorm_0' writes it": lambda g: g.ops.insert(1, g.ops.pop(0)),
    "uses 'x1', which is missing from tensor_map": lambda g: g.tensors.pop("x1"),
    "reads 'GroupNorm_0.out' unwritten": lambda g: g.ops.pop(0),
    "no op writes this output": lambda g: g.ops.pop(),
    "2 ops are named 'SILU_1'": lambda g: g.ops[0].update(name="SILU_1"),
    "writes 'x0', which lies in 'in'": lambda g: g.ops[1]["out_args"].append("x0"),
    "the buffer 'in' does not list it": lambda g: g.buffers["in"]["packed_tensors"].pop(),
    "cannot make [1, 6, 4, 15]": lambda g: g.tensors["SILU_1.out"].update(shape=[1, 6, 4, 15]),
    "takes 1 inputs and 2 constants": lambda g: g.ops[0]["const_args"].pop(),
    "op_list[2]: 'out_args' is missing": lambda g: g.ops[2].pop("out_args"),
    "tensor_map.x0.offset: expected a whole number": lambda g: g.tensors["x0"].update(offset=-4),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(cli, message):
    FAULTS[message](g := every_op())
    error = cli(f"plan {g.save()} -o planned.json", status=1)
    assert message in error and "meta.json" in error and not Path("planned.json").exists()


def test_an_onnx_model_is_planned(cli):
    net = Net()
    x = net.input(["n", 96], name="x")
    for _ in range(4):
        x = dense(net, x, 96, 96)
    onnx.save(net.model(x), "m.onnx")
    report = cli("plan m.onnx --shape x=10x96 --json")
    assert report["flops"] == 4 * 2 * 10 * 96 * 96 and report["op_types"]["matmul"]["count"] == 4
    assert report["constant_bytes"] == pytest.approx(4 * 4 * 97 * 96, rel=0.35)
    assert report["scratch_bytes"] == report["lower_bound_bytes"] == 2 * 4 * 10 * 96
    assert "--shape x=1x96" in cli("plan m.onnx", status=1)
    assert "only a DynamicDispatch graph" in cli("plan m.onnx -o p.json", status=1)
