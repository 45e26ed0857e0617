"""Compares random models with control flow against two references, exactly."""

from contextlib import suppress

from tests.helpers.checks import assert_identical, onnxruntime_of
from tests.helpers.control_nets import as_tensors
from tests.helpers.dynamic_graphs import DynamicGraph
from tests.helpers.oracle_faults import fault_in_loading
from tests.helpers.traced_reference import TracedReference, Unsuitable, features_in
from tests.helpers.verdicts import BOTH, EXPLAINED, FAILED, NO_ORACLE, Verdict, compiled_ahead

TRIED_FEEDS, KEPT_FEEDS = 10, 6
LARGE_EVERY = 4  # graphs


def chosen_calls(graph, with_large):
    """Valid feeds with their outputs and facts. Each does something that no earlier one does."""
    reference, calls = TracedReference(graph.model), []
    for number in range(TRIED_FEEDS):
        feed = graph.feed(is_large=with_large and number < 2)
        with suppress(Unsuitable):
            calls.append((feed, *reference.run(feed)))
    kept, seen = [], set()
    while calls and len(kept) < KEPT_FEEDS:
        kept.append(calls.pop(max(range(len(calls)), key=lambda n: len(calls[n][2] - seen))))
        seen |= kept[-1][2]
    graph.rng.shuffle(kept)
    return kept, features_in(seen)


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _check_onnxruntime(model, calls):
    """Holds ONNX Runtime against the other reference. Returns the faults that spare it a feed."""
    try:
        run, spared = onnxruntime_of(model), set()
    except Exception as error:
        if fault := fault_in_loading(error):
            return {fault}
        raise
    for number, (feed, want, facts) in enumerate(calls):
        if faults := {value for _, topic, value in facts if topic == "fault"}:
            spared |= faults
        else:
            assert_identical(as_tensors(run(feed)), as_tensors(want), f"on feed {number}")
    return spared


def _verdict(seed, prepare):
    graph, is_large = DynamicGraph(seed), seed % LARGE_EVERY == 0
    calls, features = chosen_calls(graph, is_large)
    if not calls:
        return Verdict(seed, NO_ORACLE)
    try:
        faults = _check_onnxruntime(graph.model, calls)
    except Exception as error:
        return Verdict(seed, FAILED, f"the references disagree: {_summary(error)}")
    try:
        run = prepare(graph.model, threads=1 + is_large)
        # A second call has other memory than the first, and must leave earlier results alone.
        results = [run(feed) for feed, _, _ in calls * 2]
        for number, (got, (_, want, _)) in enumerate(zip(results, calls * 2, strict=True)):
            assert_identical(as_tensors(got), as_tensors(want), f"in call {number}")
    except Exception as error:
        return Verdict(seed, FAILED, _summary(error))
    outcome = f"{EXPLAINED}: {'; '.join(sorted(faults))}" if faults else BOTH
    return Verdict(seed, outcome, features=tuple(sorted(features)))


def compare(seeds, prepare=compiled_ahead):
    """A verdict for each seed. Each graph is compiled alone, so that it picks its own build."""
    return [_verdict(seed, prepare) for seed in seeds]
