"""Made-up speeds, so that no test depends on the clock."""

import numpy as np
import pytest

from kernweave.budget import search, speed


@pytest.fixture
def costs(monkeypatch):
    """The time of any layer in each format. The search tries only the formats that are listed."""
    costs = {"f32": 4.0, "int16": 2.0, "int8": 1.0}

    def layer_seconds(trials, samples, layers):
        return np.array([[costs[name] for name in trial.formats] for trial in trials])

    def call_seconds(trials, samples):
        return [1 + sum(costs[name] for name in trial.formats) for trial in trials]

    monkeypatch.setattr(search, "BITS", costs)
    monkeypatch.setattr(speed, "layer_seconds", layer_seconds)
    monkeypatch.setattr(speed, "call_seconds", call_seconds)
    return costs
