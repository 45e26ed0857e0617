"""Random graphs over most of the standard, against ONNX Runtime and onnx.reference."""

import pytest

from tests.end_to_end import differential
from tests.end_to_end.differential import BOTH, FAILED, batches, compare


@pytest.mark.slow
@pytest.mark.parametrize("seeds", batches(range(240)), ids=min)
def test_random_graphs_agree_with_the_oracles(seeds):
    verdicts = compare(seeds)
    assert [x for x in verdicts if x.outcome == FAILED] == []
    assert sum(x.outcome == BOTH for x in verdicts) >= len(seeds) // 2


def test_a_wrong_result_is_noticed(monkeypatch):
    def reversed_results(graphs, feeds, real=differential._run_together):
        return [runs[::-1] for runs in real(graphs, feeds)]

    monkeypatch.setattr(differential, "_run_together", reversed_results)
    assert [x.outcome for x in compare([0, 1])] == [FAILED, FAILED]
