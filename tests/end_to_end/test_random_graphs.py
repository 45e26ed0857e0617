"""Random models, compiled at every vector width, against the interpreter."""

import pytest

from tests.conftest import RUNNABLE
from tests.helpers.checks import check_compiled
from tests.helpers.random_graphs import RandomGraph

PER_TARGET = 12


@pytest.mark.parametrize("number", range(PER_TARGET))
def test_random_graph(number, target):
    seed = RUNNABLE.index(target) * 1000 + number
    sample = RandomGraph(seed, products=number >= 10)
    check_compiled(sample.model, sample.feeds(), target, sample.tolerance, sample.cancelled)
