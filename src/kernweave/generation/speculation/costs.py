"""Measures what steps and guesses cost, while a decoder generates."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import accumulate, pairwise

from kernweave.generation.speculation.source import MOST_GUESSES

_SAMPLES = 5  # the latest, which are kept for each cost
_LIFETIMES = (8, 64, 256)  # for how many steps a cost holds after one, two and more samples
# What is not known is assumed to be cheap, as a share of a plain step, so that it gets tried.
_ROW, _GUESS = 0.05, 0.1
_READ = 1 / 16  # for a token that is read with many others, as a share of a guess
_DRIFT = 4  # the factor by which a plain step's cost may stray from 1


def _low_median(values: Iterable[float]) -> float:
    """Noise only ever adds time, so the lower of two middle values is the better one."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


class _Cost:
    """The median of recent samples, which lapses unless it is measured again."""

    def __init__(self) -> None:
        self.samples: list[float] = []
        self.value, self.until, self._count = 0.0, 0, 0

    def add(self, sample: float, now: int) -> None:
        kept = _SAMPLES - 1 if now < self.until else 1
        self.samples = [*self.samples[-kept:], sample]
        self.value = _low_median(self.samples)
        self.until = now + _LIFETIMES[min(self._count, len(_LIFETIMES) - 1)]
        self._count += 1

    def divide(self, factor: float) -> None:
        self.samples, self.value = [x / factor for x in self.samples], self.value / factor


class Costs:
    """Times in a common unit, which follows the machine's load and the context's length.

    Costs that were measured at different moments can therefore be compared.
    """

    def __init__(self) -> None:
        self._steps = [_Cost() for _ in range(MOST_GUESSES + 1)]  # by the number of guesses
        self._guess, self._read = _Cost(), _Cost()
        self._units: deque[float] = deque(maxlen=3)  # in seconds, as the last steps showed it
        self._now = self._last = self._repeats = 0

    @property
    def knows_plain_step(self) -> bool:
        return self._now < self._steps[0].until

    def steps(self) -> list[float]:
        """The cost of a step by its number of guesses. Those not measured lie on straight lines."""
        plain = self._steps[0].value
        known = {0: plain} | {n: x.value for n, x in enumerate(self._steps) if self._now < x.until}
        most = max(known)
        slope = max((known[most] - plain) / most, 0) if most else _ROW * plain
        known[MOST_GUESSES] = known[most] + slope * (MOST_GUESSES - most)
        costs = [
            low + (high - low) * (n - start) / (end - start)
            for (start, low), (end, high) in pairwise(known.items())
            for n in range(start, end)
        ]
        # A step costs no more than one with more rows, whatever the noise says.
        return list(accumulate(reversed(costs), min, initial=known[MOST_GUESSES]))[::-1]

    def guess(self) -> float:
        return self._guess.value if self._now < self._guess.until else _GUESS * self._steps[0].value

    def read(self) -> float:
        """The cost of each token that the drafter has to catch up on."""
        return self._read.value if self._now < self._read.until else _READ * self.guess()

    def add_guess(self, seconds: float, tokens_read: int) -> None:
        cost = seconds / _low_median(self._units or [1])
        if tokens_read > MOST_GUESSES + 1:
            self._read.add(cost / tokens_read, self._now)
        else:
            self._guess.add(cost, self._now)

    def add_step(self, seconds: float, guesses: int) -> None:
        seconds, cost = max(seconds, 1e-9), self._steps[guesses]
        self._now += 1
        self._repeats, self._last = (self._repeats + 1) * (guesses == self._last), guesses
        sample = seconds / _low_median(self._units or [seconds])
        if self._repeats >= 3 and len(cost.samples) >= 3:
            sample = cost.value  # The unit comes from such steps alone, so they show only noise.
        cost.add(sample, self._now)
        self._units.append(seconds / cost.value)
        if not guesses and not 1 / _DRIFT < cost.value < _DRIFT:
            self._rescale(cost.value)

    def _rescale(self, plain: float) -> None:
        """Makes a plain step the unit again. Noise moves the unit, which would end in overflow."""
        for cost in (*self._steps, self._guess, self._read):
            cost.divide(plain)
        self._units = deque([x * plain for x in self._units.copy()], self._units.maxlen)
