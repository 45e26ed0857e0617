"""Tunes a model in two stages: the passes' choices, and then the kernels that those give."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from kernweave.backend.emit import Progress
from kernweave.frontends.akg.description import Description
from kernweave.tuning.tuner.layer_session import LayerSession
from kernweave.tuning.tuner.search import FEWEST_ROUNDS
from kernweave.tuning.tuner.session import Outcome, Session
from kernweave.tuning.tuner.workbench import WHOLE, Workbench


def tune_model(
    bench: Workbench,
    description: Description | None,
    table: Path,
    deadline: float,
    progress: Progress,
) -> Outcome:
    """Tunes until the deadline. The first stage gets at most half of the time."""
    layers = LayerSession(bench, table, (time.monotonic() + deadline) / 2, progress)
    earlier = sum(len(search.trials) for search in layers.searches)
    outcome = Outcome([], 0, [], interrupted=True)
    try:
        layers.run()
        kernels = Session(layers.best, description, table, deadline, progress)
        outcome = kernels.run()
        if layers.ratios and outcome.ratios:
            ratios = bench.race(bench.default, kernels.tuned, FEWEST_ROUNDS)[WHOLE]
            outcome = replace(outcome, ratios=ratios)
    except KeyboardInterrupt:
        outcome = replace(outcome, interrupted=True)
    searches = [*layers.searches, *outcome.searches]
    ratios = outcome.ratios or layers.ratios
    return Outcome(searches, earlier + outcome.earlier_trials, ratios, outcome.interrupted)
