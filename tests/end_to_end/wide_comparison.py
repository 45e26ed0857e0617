"""Compares a batch of random models over most of the standard against two references."""

import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from kernweave.ir.interpreter import interpret
from kernweave.support.errors import KernweaveError
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.nets import graph_of
from tests.helpers.oracle_faults import aborts_onnxruntime, fault_at
from tests.helpers.verdicts import BOTH, EXPLAINED, FAILED, NO_ORACLE, Verdict, compiled_ahead
from tests.helpers.wide_graphs import WideGraph

REFUSED = "refused, for a limit that the docs give"
LIMITS = [
    "SAME padding with a stride beyond the kernel",
    "dilations, ceil_mode and count_include_pad",
    "the window is larger than the padded input",  # which ONNX Runtime refuses too
]


def reference_of(model):
    evaluator = ReferenceEvaluator(model)

    def run(feed):
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            values = map(np.asarray, evaluator.run(None, feed))
        return dict(zip(evaluator.output_names, values, strict=True))

    return run


ORACLES = {"onnxruntime": onnxruntime_of, "reference": reference_of}


def _attempt(function, argument):
    try:
        return function and function(argument)
    except Exception:  # each oracle lacks some operators, types and attributes
        return None


def _difference(got, want, graph, feed):
    scale = partial(graph.cancelled, feed)
    for x in graph.outputs:
        try:
            assert_close({x.name: got[x.name]}, {x.name: want[x.name]}, x.noise, scale=scale)
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
    return None


def _explain(graph, feed, oracle):
    """The oracle's known fault, if there is one at the first node where it departs from us."""
    nodes = graph.net.nodes
    model = graph.net.model(*(name for node in nodes for name in node.output))
    ours, theirs = interpret(graph_of(model), feed), ORACLES[oracle](model)(feed)
    known = {x.name: onnx.numpy_helper.to_array(x) for x in graph.net.initializers} | feed | ours
    scale = partial(graph.cancelled, feed)
    for node in nodes:
        dtype = ours[node.output[0]].dtype
        noise = max((x.noise for x in graph.pool if x.dtype == dtype), default=1e-5)
        try:
            assert_close(
                *({x: side[x] for x in node.output} for side in (ours, theirs)), noise, scale=scale
            )
        except AssertionError:
            operands = [known.get(name) for name in node.input]
            shapes = [getattr(x, "shape", None) for x in operands]
            where = f"{onnx.helper.printable_node(node)} on {shapes}, opset {graph.net.opset}"
            return fault_at(oracle, node, operands, ours[node.output[0]], graph.net.opset), where
    return None, "no single node"


def _judge(graph, feeds, results):
    engines = {name: _attempt(prepare, graph.model) for name, prepare in ORACLES.items()}
    agreed, faults = set(), set()
    for feed, got in zip(feeds, results, strict=True):
        spared = "onnxruntime" if aborts_onnxruntime(graph.net, feed) else None
        answers = {name: _attempt(run, feed) for name, run in engines.items() if name != spared}
        found = {k: _difference(got, want, graph, feed) for k, want in answers.items() if want}
        agreed |= found.keys()
        for name in filter(found.get, found):
            fault, where = _explain(graph, feed, name)
            if not fault:
                sides = [k for k in found if not found[k]]
                detail = f"differs from {name} (agrees with {sides}) at {where}: {found[name]}"
                return Verdict(graph.seed, FAILED, detail)
            faults.add(fault)
        # A fault must not hide a wrong kernel when no oracle is left.
        if all(found.values()):
            want = interpret(graph_of(graph.model), feed)
            if difference := _difference(got, want, graph, feed):
                return Verdict(graph.seed, FAILED, f"differs from the interpreter: {difference}")
    if faults:
        return Verdict(graph.seed, f"{EXPLAINED}: {'; '.join(sorted(faults))}")
    if len(agreed) == 1:
        return Verdict(graph.seed, f"agrees with {agreed.pop()}, which alone runs it")
    return Verdict(graph.seed, BOTH if agreed else NO_ORACLE)


def _rename(graph, prefix):
    """onnx.compose misses the initializers that a subgraph takes from around it."""
    for x in (*graph.input, *graph.output, *graph.initializer):
        x.name = prefix + x.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, prefix)
    return graph


def _run_together(graphs, feeds):
    """Each graph's results for each of its feeds, from one compile."""
    model = graphs[0].net.model()
    model.graph.Clear()
    for graph in graphs:
        model.graph.MergeFrom(_rename(deepcopy(graph.model.graph), f"g{graph.seed}_"))
    run, runs = compiled_ahead(model, threads=1), []
    for each in zip(*feeds, strict=True):
        pairs = zip(graphs, each, strict=True)
        runs.append(run({f"g{g.seed}_{k}": v for g, x in pairs for k, v in x.items()}))
    return [[{x.name: y[f"g{g.seed}_{x.name}"] for x in g.outputs} for y in runs] for g in graphs]


def _compare(graphs, feeds):
    try:
        results = _run_together(graphs, feeds)
    except Exception as error:
        if len(graphs) == 1:
            is_limit = isinstance(error, KernweaveError) and any(x in str(error) for x in LIMITS)
            return [Verdict(graphs[0].seed, REFUSED if is_limit else FAILED, repr(error))]
        apart = [_compare([g], [x])[0] for g, x in zip(graphs, feeds, strict=True)]
        if not any(x.outcome in (REFUSED, FAILED) for x in apart):
            apart[0] = Verdict(graphs[0].seed, FAILED, f"only with its neighbours: {error!r}")
        return apart
    for graph in graphs:
        onnx.checker.check_model(graph.model, full_check=True)
    return list(map(_judge, graphs, feeds, results))


def compare(seeds):
    """A verdict for each seed of one batch."""
    graphs = [WideGraph(seed) for seed in seeds]
    return _compare(graphs, [graph.feeds() for graph in graphs])
