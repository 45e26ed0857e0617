"""An op's record is all that the compiler needs to know about it, apart from its generator."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import kernweave
from kernweave.contract.symbolic import Symbol
from kernweave.driver.compiling import compile_graph
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import interpret
from kernweave.ir.op import Kind
from kernweave.ir.registry import OPS
from kernweave.kernels.registry import GENERATORS
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import plan_program
from tests.docs.pages import python_blocks, read
from tests.helpers.processes import call_isolated


def test_the_structured_ops_are_exactly_those_with_a_generator():
    structured = [op for op in OPS.values() if op.kind is Kind.STRUCTURED]
    assert {op.name for op in structured if not op.is_second_result} == set(GENERATORS)


def use_the_new_op():
    """Runs in a copy of the package. It returns the kinds of the model's kernels."""
    b = Builder()
    x = b.input("x", FLOAT32, (Symbol("rows").expr, Symbol("columns").expr))
    graph = b.graph({"y": b.apply("mul", b.emit("difference", x), 2)})
    model = compile_graph(graph)
    for shape in [(3, 41), (1, 1), (2, 0), (300, 17)]:
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        for outputs in (model.run(feeds), interpret(graph, feeds)):
            np.testing.assert_array_equal(outputs["y"], 2 * np.diff(feeds["x"]))
    gpu, cpu = resolve_target("cuda"), resolve_target("cpu")
    with pytest.raises(kernweave.KernweaveError, match="difference is not supported on a GPU"):
        plan_program(optimise(graph, gpu), gpu)
    return [step.kernel.kind for step in plan_program(optimise(graph, cpu), cpu).steps]


def test_a_structured_op_needs_only_the_three_changes_that_the_docs_list(tmp_path):
    package = shutil.copytree(Path(kernweave.__file__).parent, tmp_path / "kernweave")
    page = read("docs/extending.md")
    _, record, generator = python_blocks(page)
    (line,) = (x for x in page.splitlines() if x.startswith('"difference":'))
    (package / "ir/ops/difference.py").write_text(record)
    (package / "kernels/cpu/loops/difference.py").write_text(generator)
    registry = package / "kernels/registry.py"
    entry = f"from kernweave.kernels.cpu.loops import difference\nGENERATORS = {{{line}"
    registry.write_text(registry.read_text().replace("GENERATORS = {", entry))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert call_isolated(use_the_new_op, env=environment) == ["difference"]
