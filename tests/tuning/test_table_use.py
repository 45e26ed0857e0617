"""What `compile(table=...)` takes from a table, and what it says about the rest."""

import json
import logging
from dataclasses import asdict, replace

import pytest

import kernweave
from kernweave.frontends.akg.description import read_description
from kernweave.frontends.sources import locate
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import host_processor, resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import plan_program
from kernweave.tuning.tables.check import check_table
from kernweave.tuning.tables.kernel_keys import kernel_keys
from kernweave.tuning.tables.keys import description_keys
from kernweave.tuning.tables.listing import list_entries
from kernweave.tuning.tables.measurement import Measurement
from kernweave.tuning.tables.table import Table, editing
from tests.helpers.checks import assert_close
from tests.helpers.descriptions import Builder, check, compiled
from tests.helpers.nets import Net, graph_of


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, "kernweave")
    return lambda: "\n".join(caplog.messages)


@pytest.fixture
def table_for(tmp_path):
    def write(description, attrs=None, **leaf):
        keys = description_keys(read_description(locate(json.dumps(description).encode())))
        leaf["metadata"] = {"attrs": attrs or {}}
        path = tmp_path / "table.json"
        path.write_text(json.dumps({keys.compute: {keys.shape: {keys.dtype: leaf}}}))
        return path

    return write


def column_sum():
    b = Builder()
    return b.finish(b.sum(b.op("Mul", b.input("x", [4000, 200]), b.input("y", [200])), [0]))


def kinds(model):
    return [step["name"] for step in model.artifact.manifest["steps"]]


def test_hints_are_used_adjusted_or_dropped_with_a_reason(table_for, notes):
    attrs = {"enable_auto_fuse": False, "pragma_set_all_coincident": True, "novel": 1}
    attrs |= {"vector_load_type": "float9", "enable_double_buffer": True}
    table = table_for(column_sum(), attrs, dim="0 0 64 64 0 1 15 1 1 0 4 4", bind_thread="256")
    check(column_sum(), table=table)
    for expected in [
        "dim: run=64 is used",
        "dim: depth=15 is adjusted to 16, since this kernel takes 1, 2, 4",
        "dim: dropped, since 1 of its 3 tiles",
        "enable_auto_fuse: merge_loops=0 is used",
        "pragma_set_all_coincident: dropped, since declaring loops parallel",
        "novel: dropped, since Kernweave does not know it",
        "vector_load_type: dropped, since 'float9'",
        "enable_double_buffer: fetch_results=1 is dropped, since this kernel has no",
        "bind_thread: dropped, since a CPU has no launch grid",
    ]:
        assert expected in notes()


def test_a_hint_changes_the_code_and_an_edit_is_not_hidden_by_the_cache(table_for):
    for atomic, expected in ((False, ["reduce"]), (True, ["reduce", "combine"])):
        table = table_for(column_sum(), {"enable_atomic_add": atomic})
        assert kinds(compiled(column_sum(), table=str(table))) == expected


def test_a_product_takes_its_blocks_from_the_last_three_tiles(table_for, notes):
    b = Builder()
    b.op("MatMul", b.input("a", [200, 300]), b.input("b", [300, 512]))
    check(b.finish(), table=table_for(b.finish(), dim="0 0 65535 1 0 1 9999 1 0 2 128 4"))
    assert "rows=65535 is adjusted to" in notes() and "depth=128 is used" in notes()


def test_akgs_variable_names_the_table_unless_one_is_given(table_for, monkeypatch, tmp_path):
    table = table_for(column_sum(), {"enable_atomic_add": False})
    monkeypatch.setenv("MS_GRAPH_KERNEL_TILING", str(table))
    (tmp_path / "empty.json").write_text("{}")
    assert kinds(compiled(column_sum())) == ["reduce"]
    assert kinds(compiled(column_sum(), table=tmp_path / "empty.json")) == ["reduce", "combine"]


@pytest.mark.parametrize(
    ("table", "message"), [("absent.json", "absent.json: No such file"), (7, "given by its path")]
)
def test_a_table_that_is_not_there(table, message):
    with pytest.raises(kernweave.KernweaveError, match=message):
        compiled(column_sum(), table=table)


def dense_layer():
    net = Net()
    x = net.input(["n", 256])
    model = net.model(net.Relu(net.Add(net.MatMul(x, net.weight(256, 512)), net.weight(512))))
    return net, model


def test_the_keys_and_digest_of_a_kernel_stay_as_stored_tables_have_them():
    target = resolve_target("x86-64")
    (step,) = plan_program(optimise(graph_of(dense_layer()[1]), target), target).steps
    assert asdict(kernel_keys(step.group)) | {"kernel": step.generated.digest} == {
        "compute": "3.matmul23.add12.max1.copy1.6",
        "shape": "?_256.256_512.1_512.?_512",
        "dtype": "float32---",
        "kernel": "5b5c8c81c2029c6d",
    }


def test_measurements_go_by_processor_target_and_nearest_thread_count(tmp_path, notes):
    (net, model), target, path = dense_layer(), resolve_target("cpu"), tmp_path / "table.json"
    (step,) = plan_program(optimise(graph_of(model), target), target).steps
    here = Measurement(
        step.generated.digest, "matmul", host_processor(), target.name, 2, {}, {}, 1.2, ()
    )
    feeds = net.feeds(n=90)

    def tasks(*measurements, **options):
        with editing(path) as table:
            for measurement in measurements:
                table.record(kernel_keys(step.group), measurement)
        tuned = kernweave.compile(model, threads=2, table=path, **options)
        assert_close(tuned.run(feeds), interpret(graph_of(model), feeds))
        return tuned.profile(feeds)[0].tasks

    default, whole = tasks(), {"columns": 512, "tasks": 1, "rows": 96}
    assert tasks(replace(here, cpu="another", schedule=whole)) == default > 2
    assert "not used, since it was measured on another" in notes()
    assert tasks(target=target.name) == 2  # a named target is not tied to this processor
    assert tasks(replace(here, threads=16, schedule=whole)) == 2
    assert tasks(replace(here, threads=3)) == default
    # Tables from before there was a target for bfloat16 name the one without it.
    assert tasks(replace(here, target=target.name.removesuffix("+bf16"), schedule=whole)) == 2
    assert not check_table(Table.read(path))
    assert "matmul" in " ".join(list_entries(Table.read(path))[0]["expressions"])
