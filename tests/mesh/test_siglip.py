"""One SigLIP So400m layer on all 1,472 cores."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.networks import siglip_layers
from benchmarks.tiles import PUBLISHED_GRIDS
from kernweave.ir.interpreter import interpret
from kernweave.mesh.holding import rounded_graph
from kernweave.mesh.planner import plan_mesh
from kernweave.reports.census.file import parse_census
from kernweave.reports.census.taking import census_of_plan
from kernweave.support.difference import relative_error
from tests.helpers.checks import only
from tests.helpers.mesh_machines import IPU21, check_plan
from tests.helpers.nets import graph_of
from tests.reports.test_census import SAMPLE, needs_sample


@pytest.fixture(scope="module")
def graph():
    return graph_of(siglip_layers())


@pytest.fixture(scope="module")
def own(graph):
    return plan_mesh(graph, IPU21, "fp8")


@pytest.fixture(scope="module")
def pinned(graph):
    return plan_mesh(graph, IPU21, "fp8", PUBLISHED_GRIDS)


@pytest.mark.slow
@needs_sample
def test_the_published_grids_give_the_samples_gemm_kernels(pinned):
    def gemms(census):
        phases = (
            Counter({name.split()[-1]: n for name, n in line.counts.items() if "gemm" in name})
            for line in census.lines
        )
        return [kernels for kernels in phases if kernels]

    expected = gemms(parse_census(SAMPLE.read_bytes(), "sample", 1472))
    assert len(expected) == 6 and gemms(census_of_plan(pinned)) == expected


@pytest.mark.slow
def test_the_planners_own_choice_saves_a_fifth(own, pinned):
    assert own.predicted_cycles <= 0.8 * pinned.predicted_cycles


@pytest.mark.slow
def test_the_simulated_layer_matches_the_interpreter(graph, own, rng):
    feeds = {"x": rng.normal(size=(729, 1152)).astype(np.float32)}
    found = only(check_plan(own, graph, feeds, 2e-2))
    rounded, exact = (only(interpret(x, feeds)) for x in (rounded_graph(own), graph))
    assert relative_error(found, rounded) < 0.5 * relative_error(found, exact) < 2e-2
