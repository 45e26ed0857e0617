"""Samples the next token from the logits."""

from __future__ import annotations

import math

import numpy as np

from kernweave.support.errors import InputError, ModelError, whole_number

_NUMBER = int | float | np.number
_FORESEEN = 12  # A guess ignores tokens whose log-probability is this far below the best one.


class Sampler:
    """Chooses tokens greedily, or by temperature, top-k and top-p.

    Each token takes one random number, so speculation does not change what a seed gives.
    """

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be a number of 0 or more, not {temperature!r}")
        if not isinstance(top_p, _NUMBER) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._top_k = None if top_k is None else whole_number("top_k", top_k, 1)
        self._random = np.random.default_rng(None if seed is None else whole_number("seed", seed))
        self._drawn: list[float] = []  # the random numbers of the next tokens

    def _candidates(self, weights: np.ndarray) -> np.ndarray:
        """Returns the tokens that top-k and then top-p leave, likeliest first."""
        count = min(self._top_k or len(weights), len(weights))
        # Only tokens that could be kept are sorted. Top-p drops those that are so unlikely that
        # even a whole vocabulary of them would weigh less than 1 - top_p.
        lightest = np.partition(weights, -count)[-count] if self._top_k else 0
        total = 0 if self._top_k else weights.sum()
        order = np.flatnonzero(weights >= max(lightest, (1 - self._top_p) * total / count))
        order = order[np.argsort(-weights[order], kind="stable")][:count]
        sums = np.cumsum(weights[order])
        return order[: np.searchsorted(sums, self._top_p * (total or sums[-1])) + 1]

    def _pick(self, weights: np.ndarray, ahead: int) -> tuple[int, float]:
        """Returns the token for the random number of a later place, and its probability."""
        while len(self._drawn) <= ahead:
            self._drawn.append(self._random.random())
        order = self._candidates(weights) if self._top_k or self._top_p < 1 else None
        sums = np.cumsum(weights if order is None else weights[order])
        place = int(np.searchsorted(sums, self._drawn[ahead] * sums[-1], "right"))
        token = place if order is None else int(order[place])
        return token, float(weights[token] / sums[-1])

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ModelError(
                f"the model gave the logit {logits[best]}: its weights are damaged, or its "
                "numbers overflow this precision or cache type"
            )
        if self._temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        token, _ = self._pick(weights, 0)
        del self._drawn[0]
        return token

    def foresee(self, logits: np.ndarray, ahead: int) -> tuple[int, float] | None:
        """Returns what these logits would give after `ahead` other tokens, and its probability.

        This takes the random number that the model will take there, so logits that are like the
        model's mostly give the model's token. Logits that are not finite give None.
        """
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return None
        temperature = self._temperature or 1.0
        likely = np.flatnonzero(logits >= np.float64(logits[best]) - _FORESEEN * temperature)
        weights = np.exp((logits[likely].astype(np.float64) - logits[best]) / temperature)
        if not self._temperature:
            return best, 1 / float(weights.sum())
        place, probability = self._pick(weights, ahead)
        return int(likely[place]), probability
