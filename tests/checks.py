"""The oracles, and comparisons with them."""

import numpy as np
from nets import graph_of

import kernweave
from kernweave.compiler import compile_graph
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision import Precision
from kernweave.plan.program import plan_program
from kernweave.target import resolve_target

THREAD_COUNTS = (1, 2, 3, 8, 64)


def onnxruntime_of(model):
    """ONNX Runtime without its own rewrites, as a function of the feeds."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def assert_close(got, want, tolerance=1e-5, note=""):
    """Equal names, dtypes and shapes. Floats may differ in proportion to the largest one."""
    assert list(got) == list(want)
    for name, expected in want.items():
        found, where = got[name], f"{name} {note}"
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if expected.dtype.kind == "f":
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
            allowed = max(tolerance, 2 * float(np.finfo(expected.dtype).eps)) * scale
            np.testing.assert_allclose(found, expected, rtol=0, atol=allowed, err_msg=where)
        else:
            np.testing.assert_array_equal(found, expected, where)


def assert_identical(got, want, note=""):
    assert list(got) == list(want)
    for name, expected in want.items():
        np.testing.assert_array_equal(got[name], expected, f"{name} {note}", strict=True)


def check_compiled(model, feeds, target="cpu", tolerance=1e-5):
    """Compile once, and compare with the interpreter on each of the feeds."""
    graph, compiled = graph_of(model), kernweave.compile(model, threads=2, target=target)
    for feed in [feeds] if isinstance(feeds, dict) else feeds:
        note = f"on {target} at {[array.shape for array in feed.values()]}"
        assert_close(compiled.run(feed), interpret(graph, feed), tolerance, note)
    return compiled


def compile_afresh(model, target="cpu", precision=None):
    return compile_graph(graph_of(model), 2, target, Precision.of(precision))


def optimised(model, target="cpu", precision=None, keep_float=None):
    graph = optimise(graph_of(model), resolve_target(target), Precision.of(precision, keep_float))
    verify_graph(graph)
    return graph


def products_in(graph):
    return [node for node in graph.nodes if node.op in ("matmul", "conv") and not node.static]


def stored_bytes(model, precision=None, keep_float=None):
    """The size of the weights in the model's artifact."""
    program = plan_program(optimised(model, "cpu", precision, keep_float), resolve_target("cpu"))
    return sum(weight.size for weight in program.weights)


def only(outputs):
    (value,) = outputs.values()
    return value
