"""Picks a format for each layer, given the time and the error that each format gives it."""

from __future__ import annotations

import numpy as np

# A gain has to be this share of its layer's time and of an average layer's, or it may be noise.
_LEAST_GAIN = 0.03


def fastest_mixture(seconds: np.ndarray, squares: np.ndarray, allowance: float) -> np.ndarray:
    """Returns a row for each layer. The squared errors of these rows add up to `allowance` at most.

    Both tables have a column for each layer and a row for each format. The first row is float32's.
    This is a knapsack problem, and the greedy answer is close when the layers are many: it keeps
    making the change that saves the most time for the error that it adds.
    """
    layers = np.arange(seconds.shape[1])
    rows = np.zeros_like(layers)
    while True:
        now, spent = seconds[rows, layers], squares[rows, layers]
        saved, added = now - seconds, squares - spent
        possible = (saved > _LEAST_GAIN * np.maximum(now, now.mean())) & (
            added <= allowance - spent.sum()
        )
        if not possible.any():
            return rows
        with np.errstate(over="ignore"):
            worth = np.where(possible, saved / np.maximum(added, 1e-300), -1)
        row, layer = np.unravel_index(worth.argmax(), worth.shape)
        rows[layer] = row
