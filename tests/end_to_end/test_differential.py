"""Random graphs, against ONNX Runtime and onnx.reference."""

import json
from collections import Counter

import pytest

from kernweave.support.errors import SizeError
from tests.end_to_end import dynamic_comparison, wide_comparison
from tests.end_to_end.differential import COMPARISONS, batches, main
from tests.helpers.dynamic_graphs import DynamicGraph
from tests.helpers.traced_reference import VARYING
from tests.helpers.verdicts import BOTH, FAILED, Verdict

BATCHES = [("wide", x) for x in batches(range(100))] + [("dynamic", x) for x in batches(range(50))]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seeds"), BATCHES, ids=[f"{k}-{x[0]}" for k, x in BATCHES])
def test_random_graphs_agree_with_the_oracles(kind, seeds):
    verdicts = COMPARISONS[kind](seeds)
    assert [x for x in verdicts if x.outcome == FAILED] == []
    assert sum(x.outcome == BOTH for x in verdicts) >= len(seeds) // 2


@pytest.mark.slow
def test_the_dynamic_graphs_have_every_feature():
    found = Counter()
    for seed in range(80):
        found.update(dynamic_comparison.chosen_calls(DynamicGraph(seed), seed % 4 == 0)[1])
    wanted = ["If in Loop", "Loop in Loop", "Scan", "a captured value", "zero turns"]
    wanted += ["an early exit", "stacked outputs", "state whose size changes"]
    wanted += ["a size of 0 from data", "a size of 1 from data", "a computed 0 in a Reshape"]
    wanted += ["a run-time broadcast", "an output above 256 KB", *VARYING.values()]
    assert [x for x in wanted if found[x] < 2] == []


def test_a_wrong_result_is_noticed(monkeypatch):
    def reversed_results(graphs, feeds, real=wide_comparison._run_together):
        return [runs[::-1] for runs in real(graphs, feeds)]

    monkeypatch.setattr(wide_comparison, "_run_together", reversed_results)
    assert [x.outcome for x in wide_comparison.compare([0, 1])] == [FAILED, FAILED]


def test_a_stale_result_and_a_refusal_are_noticed():
    def stale(model, threads):
        run, results = dynamic_comparison.TracedReference(model).run, []
        return lambda feed: results.append(run(feed)[0]) or results[0]

    def refusing(model, threads):
        raise SizeError("it does not fit")

    for prepare, detail in [(stale, "in call"), (refusing, "does not fit")]:
        (verdict,) = dynamic_comparison.compare([1], prepare)
        assert verdict.outcome == FAILED
        assert detail in verdict.detail


@pytest.mark.slow
def test_a_run_resumes_from_its_log(tmp_path, capsys):
    earlier = [Verdict(10, BOTH, "", ["a logged feature"]), Verdict(11, FAILED)]
    (log := tmp_path / "log").write_text("".join(json.dumps(x) + "\n" for x in earlier))
    assert main(["--first", "10", "--count", "2", "--log", str(log)]) == 0
    assert [json.loads(x)[0] for x in log.read_text().splitlines()] == [10, 11, 11]
    assert "1 a logged feature" in capsys.readouterr().out
