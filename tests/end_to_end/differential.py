"""Random graphs, compiled, against ONNX Runtime and onnx.reference.

python -m tests.end_to_end.differential --first 0 --count 10000 --processes 2
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from functools import partial
from multiprocessing.connection import wait
from typing import NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import SizeError, UnsupportedError
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.nets import graph_of
from tests.helpers.oracle_faults import aborts_onnxruntime, fault_at
from tests.helpers.wide_graphs import SEEDS_PER_OPSET, WideGraph

BOTH, NO_ORACLE, REFUSED = "agrees with both", "no oracle runs it", "refused"
FAILED, EXPLAINED = "FAILED", "explained"
PATIENCE_SECONDS = 120


class Verdict(NamedTuple):
    seed: int
    outcome: str
    detail: str = ""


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
    compiled, runs = kernweave.compile(model, threads=1), []
    for each in zip(*feeds, strict=True):
        pairs = zip(graphs, each, strict=True)
        runs.append(compiled.run({f"g{g.seed}_{k}": v for g, x in pairs for k, v in x.items()}))
    return [
        [{x.name: run[f"g{g.seed}_{x.name}"] for x in g.outputs} for run in runs] for g in graphs
    ]


def _compare(graphs, feeds):
    try:
        results = _run_together(graphs, feeds)
    except Exception as error:
        outcome = REFUSED if isinstance(error, UnsupportedError | SizeError) else FAILED
        if len(graphs) == 1:
            return [Verdict(graphs[0].seed, outcome, repr(error))]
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


def batches(seeds):
    """Seeds of one opset, which share a compile."""
    groups = {}
    for seed in seeds:
        groups.setdefault(seed // SEEDS_PER_OPSET, []).append(seed)
    return list(groups.values())


def _serve(pipe):
    with suppress(EOFError):
        while True:
            pipe.send(compare(pipe.recv()))


def compare_in_workers(seeds, processes):
    """Yields verdicts. A batch that kills or hangs its worker is tried again seed by seed."""
    waiting, busy, idle = batches(seeds)[::-1], {}, []
    context = multiprocessing.get_context("spawn")
    while waiting or busy:
        while waiting and len(busy) < processes:
            if not idle:
                pipe, far_end = context.Pipe()
                idle.append((pipe, context.Process(target=_serve, args=[far_end], daemon=True)))
                idle[0][1].start()
                far_end.close()
            pipe, worker = idle.pop()
            pipe.send(waiting[-1])
            busy[pipe] = worker, waiting.pop()
        ready = wait(busy, PATIENCE_SECONDS)
        for pipe in ready or list(busy):
            worker, batch = busy.pop(pipe)
            if not ready:
                worker.kill()
            try:
                yield from pipe.recv()
                idle.append((pipe, worker))
            except (EOFError, ConnectionError):
                worker.join()
                if len(batch) > 1:
                    waiting += [[seed] for seed in batch]
                else:
                    yield Verdict(batch[0], FAILED, f"the worker ended with {worker.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", help="these, instead of a range")
    parser.add_argument("--processes", type=int, default=1)
    options, tally = parser.parse_args(), Counter()
    seeds = options.seeds or range(options.first, options.first + options.count)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"KERNWEAVE_CACHE_DIR": folder, "OPENBLAS_NUM_THREADS": "1"}
        try:
            for verdict in compare_in_workers(seeds, options.processes):
                tally[verdict.outcome] += 1
                if verdict.detail or tally.total() % 500 == 0:
                    print(f"[{tally.total()}] seed", *verdict, flush=True)
        finally:
            for outcome, count in [*tally.most_common(), ("in all", tally.total())]:
                print(f"{count:6} {outcome}")
    return int(FAILED in tally)


if __name__ == "__main__":
    raise SystemExit(main())
