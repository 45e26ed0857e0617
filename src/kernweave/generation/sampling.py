"""Samples the next token from the logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernweave.generation.parts import Constraint
from kernweave.support.errors import InputError, ModelError, whole_number

_FORESEEN = 12  # A guess ignores tokens whose log-probability is this far below the best one.
_LARGEST = 1e9  # of a penalty, a bias or a temperature, so that float32 logits cannot overflow
_COLDEST = 1e-30  # Any lower temperature gives the same tokens.
_RUN = 256  # weights that are summed together, before one is picked from among them
_COLUMNS = 512  # into which the logits are dealt, to find a bound for top-k
_TINY, _LOWEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).min)
_BELOW_ONE = 1 - 1e-12


def _number(name: str, value: Any, demand: str, holds: Callable[[float], bool]) -> float:
    # NumPy would round the bounds to the value's own type, and warn that they overflow it.
    plain = float(value) if isinstance(value, np.integer | np.floating) else value
    if not isinstance(plain, int | float) or not holds(plain):
        raise InputError(f"{name} must be {demand}, not {value!r}")
    return float(value)


def optional_count(name: str, value: Any, least: int = 0) -> int | None:
    """Checks a whole number. As in llama.cpp, -1 and any others below `least` stand for None."""
    if value is None or (isinstance(value, int | np.integer) and -1 <= value < least):
        return None
    return whole_number(name, value, least)


def _token_number(key: Any) -> int:
    """The keys of a JSON object are strings, so people write a token's number as one."""
    is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
    return int(key) if is_digits else whole_number("a token of logit_bias", key)


def _checked_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InputError("logit_bias must map token numbers to numbers")
    demand = f"a number within {_LARGEST:g} of 0, or minus infinity"
    return {
        _token_number(token): _number(
            f"logit_bias[{token}]", bias, demand, lambda x: abs(x) <= _LARGEST or x == -math.inf
        )
        for token, bias in given.items()
    }


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. `Decoder.generate` describes the options, which are checked here."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        near_0 = f"a number within {_LARGEST:g} of 0", lambda x: abs(x) <= _LARGEST
        ranges: dict[str, tuple[str, Callable[[float], bool]]] = {
            "temperature": ("a number of 0 or more", lambda x: 0 <= x < 1e300),
            "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
            "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
            "repetition_penalty": (
                f"from {1 / _LARGEST:g} to {_LARGEST:g}",
                lambda x: 1 / _LARGEST <= x <= _LARGEST,
            ),
            "presence_penalty": near_0,
            "frequency_penalty": near_0,
        }
        checked: dict[str, Any] = {x: _number(x, getattr(self, x), *ranges[x]) for x in ranges}
        checked["top_k"] = optional_count("top_k", self.top_k, 1)
        checked["seed"] = optional_count("seed", self.seed)
        if self.logit_bias is not None:
            checked["logit_bias"] = _checked_bias(self.logit_bias)
        vars(self).update(checked)


class Score(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its place with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def _best(logits: np.ndarray) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise ModelError(
            f"the model gave the logit {logits[best]}: its weights are damaged, or its "
            "numbers overflow this precision or cache type"
        )
    return best


def score(logits: np.ndarray, token: int, count: int) -> Score:
    """Scores a token and the `count` likeliest by the model's own odds, which no option changes."""
    shifted = logits - logits[_best(logits)]
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    top = []
    if count := min(count, len(logits)):
        likely = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = likely[np.argsort(-shifted[likely], kind="stable")][:count].tolist()
    return Score(
        token, float(shifted[token]) - total, [(x, float(shifted[x]) - total) for x in top]
    )


def _place_at(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """Returns the place at which the running sum passes this share of the total, and the total."""
    is_long = len(weights) > _RUN
    runs = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)) if is_long else weights
    sums = runs.cumsum(dtype=np.float64)
    target = min(fraction, _BELOW_ONE) * sums[-1]
    place = int(sums.searchsorted(target, "right"))
    if is_long:
        within = (target - (sums[place - 1] if place else 0)) / runs[place]
        place = place * _RUN + _place_at(weights[place * _RUN :][:_RUN], within)[0]
    return place, float(sums[-1])


class Sampler:
    """Chooses one reply's tokens, and remembers them for the penalties.

    Each token takes one random number, so speculation does not change what a seed gives.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocabulary: int,
        constraint: Constraint | None = None,
    ) -> None:
        self._options, self._constraint = sampling, constraint
        self._temperature = min(max(sampling.temperature, _COLDEST), _LARGEST)
        self._random = np.random.default_rng(sampling.seed)
        self._drawn: list[float] = []  # the random numbers of the next tokens
        bias = sampling.logit_bias or {}
        if max(bias, default=0) >= vocabulary:
            raise InputError.unknown_token("logit_bias", max(bias), vocabulary)
        self._biased, self._bias = np.array(list(bias), int), np.array(list(bias.values()))
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        self._penalises = any(penalties) or sampling.repetition_penalty != 1
        # The tokens that have occurred, and how often the reply has had each of them.
        self._seen = np.unique(np.array(prompt if sampling.repetition_penalty != 1 else [], int))
        self._counts = np.zeros(len(self._seen))

    def _adjusted(self, raw: np.ndarray) -> np.ndarray:
        logits, options = raw.copy(), self._options
        logits[self._biased] += self._bias
        if self._penalises:
            seen, factor = logits[self._seen], options.repetition_penalty
            logits[self._seen] = (
                np.where(seen < 0, seen * factor, seen / factor)
                - options.frequency_penalty * self._counts
                - options.presence_penalty * (self._counts > 0)
            )
        if self._constraint:
            self._constraint.restrict(logits)
        return logits

    def _count(self, token: int) -> None:
        place = np.searchsorted(self._seen, token)
        if token not in self._seen[place : place + 1]:
            self._seen = np.insert(self._seen, place, token)
            self._counts = np.insert(self._counts, place, 0)
        self._counts[place] += 1

    def _shortlist(self, logits: np.ndarray, best: int) -> np.ndarray | None:
        """Returns a few tokens among which are all that can be chosen, if that is quick to tell.

        This spares the exponentials of a whole vocabulary, which would take longer than the rest.
        """
        top_k, min_p = self._options.top_k, self._options.min_p
        if top_k and top_k < len(logits):
            # The top k of the columns' maxima are k logits, so none of the true top k is lower.
            columns = _COLUMNS if top_k <= _COLUMNS <= len(logits) else len(logits)
            maxima = logits[: len(logits) // columns * columns].reshape(-1, columns).max(0)
            maxima.partition(-top_k)
            lowest = float(maxima[-top_k])
        elif min_p and self._options.top_p == 1:
            lowest = float(logits[best]) + self._temperature * (math.log(min_p) - 1)
        else:
            return None
        return (logits >= max(lowest, _LOWEST)).nonzero()[0]

    def _candidates(self, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the tokens that top-k, then top-p and then min-p leave, likeliest first."""
        top_k, top_p, min_p = self._options.top_k, self._options.top_p, self._options.min_p
        total = 0.0
        if top_k:  # A high temperature can round different logits to the same weight.
            order = (-logits).argsort(kind="stable")[:top_k]
        else:
            # Only tokens that could be kept are sorted. Top-p drops those that are so unlikely that
            # even a whole vocabulary of them would weigh less than 1 - top_p.
            total = float(weights.sum(dtype=np.float64))
            order = (weights >= max(min_p, (1 - top_p) * total / len(weights), _TINY)).nonzero()[0]
            # Sorting values is far quicker than sorting indices, and shows where top-p ends.
            falling = np.sort(weights[order])[::-1]
            last = int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total))
            order = order[weights[order] >= falling[min(last, len(falling) - 1)]]
            order = order[(-weights[order]).argsort(kind="stable")]
        kept = weights[order]
        sums = kept.cumsum(dtype=np.float64)
        count = sums.searchsorted(top_p * (total or sums[-1])) + 1
        return order[:count][kept[:count] >= min_p]

    def _pick(self, logits: np.ndarray, weights: np.ndarray, ahead: int) -> tuple[int, float]:
        """Returns the token for the random number of a later place, and its probability.

        The largest weight is 1.
        """
        while len(self._drawn) <= ahead:
            self._drawn.append(self._random.random())
        options = self._options
        is_cut = options.top_k or options.top_p < 1 or options.min_p
        order = self._candidates(logits, weights) if is_cut else None
        place, total = _place_at(weights if order is None else weights[order], self._drawn[ahead])
        token = place if order is None else int(order[place])
        return token, float(weights[token]) / total

    def __call__(self, logits: np.ndarray) -> int:
        token = _best(logits)
        if self._penalises or self._constraint or self._biased.size:
            logits = self._adjusted(logits)
            if logits[token := int(logits.argmax())] == -math.inf:
                raise InputError("no token may come next: logit_bias forbids all that are allowed")
        if self._options.temperature:
            best, likely = logits[token], self._shortlist(logits, token)
            logits = logits if likely is None else logits[likely]
            with np.errstate(over="ignore"):
                weights = logits - best
                weights /= self._temperature
            place, _ = self._pick(logits, np.exp(weights, out=weights), 0)
            token = place if likely is None else int(likely[place])
            del self._drawn[0]
        if self._penalises:
            self._count(token)
        return token

    def foresee(self, logits: np.ndarray, ahead: int) -> tuple[int, float] | None:
        """Returns what these logits would give after `ahead` other tokens, and its probability.

        This takes the random number that the model will take there, so logits that are like the
        model's mostly give the model's token. Logits that are not finite give None.
        """
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return None
        temperature = self._temperature if self._options.temperature else 1.0
        likely = np.flatnonzero(logits >= np.float64(logits[best]) - _FORESEEN * temperature)
        weights = np.exp((logits[likely].astype(np.float64) - logits[best]) / temperature)
        if not self._options.temperature:
            return best, 1 / float(weights.sum())
        place, probability = self._pick(logits[likely], weights, ahead)
        return int(likely[place]), probability
