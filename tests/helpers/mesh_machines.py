"""Small meshs, and the check of a plan against the interpreter."""

from dataclasses import replace

from kernweave.ir.interpreter import interpret
from kernweave.mesh.checking import Checker
from kernweave.mesh.holding import rounded_graph
from kernweave.mesh.machine import find_mesh
from kernweave.mesh.simulator import Simulator
from tests.helpers.checks import assert_close

IPU21 = find_mesh("ipu21")


def small_mesh(cores, core_bytes=1 << 23, **changes):
    """Calls and barriers cost so little that even tiny tensors are worth spreading."""
    cheap = {"barrier_cycles": 2, "call_cycles": 1, "gemm_call_cycles": 1, "panel_load_cycles": 2}
    formats = {
        name: replace(x, panel_depth=x.panel_depth // 4) for name, x in IPU21.formats.items()
    }
    own = {"cores": cores, "core_bytes": core_bytes, "panel_columns": 4, "formats": formats}
    return replace(IPU21, name="small", **cheap | own | changes)


def check_plan(plan, graph, feeds, tolerance, scale=0):
    """Also each phase's values, and that the exchanges which were costed are those that ran."""
    simulator = Simulator(plan)
    checker = Checker(plan, simulator, feeds)
    found = simulator.run(feeds, checker.after_phase)
    assert checker.fault is None
    expected = interpret(graph if plan.precision == "f32" else rounded_graph(plan), feeds)
    assert_close(found, expected, tolerance, scale=scale)
    assert plan.max_core_bytes <= plan.mesh.core_bytes
    return found
