"""Decides how many guesses each step checks, from measured costs and how often guesses are right.

Evidence fades and costs lapse, and both then give way to hopeful assumptions. A source that does
not pay is therefore off, but is tried again now and then.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import mul

from kernweave.generation.sampling import Sampler
from kernweave.generation.speculation.costs import Costs
from kernweave.generation.speculation.lookup import PromptLookup
from kernweave.generation.speculation.source import MOST_GUESSES, Drafter, Guess

_LEVELS = 8  # of confidence, which are counted apart
_HOPE = 0.9  # the chance of a guess from a source about which nothing is known
_FADING = 0.99  # the share of the evidence that outlasts a step
_CARRIED = 16  # the most guesses that the evidence of earlier replies counts for
_HORIZON = 128  # the tokens that a reply is expected to have left, or as many as it has so far


class Record:
    """How many of a source's recent guesses were right, by their confidence."""

    def __init__(self) -> None:
        self._right, self._seen = [0.0] * _LEVELS, [0.0] * _LEVELS

    @staticmethod
    def _level(guess: Guess) -> int:
        return min(int(guess.confidence * _LEVELS), _LEVELS - 1)

    def chance(self, guess: Guess | None = None) -> float:
        """The chance that a guess is right, given that those before it are."""
        overall = (sum(self._right) + _HOPE) / (sum(self._seen) + 1)
        if guess is None:
            return overall
        level = self._level(guess)
        return (self._right[level] + (overall + guess.confidence) / 2) / (self._seen[level] + 1)

    def _fade(self, share: float) -> None:
        self._right, self._seen = [share * x for x in self._right], [share * x for x in self._seen]

    def start_reply(self) -> None:
        self._fade(_CARRIED / max(sum(self._seen), _CARRIED))

    def add_step(self, guesses: Sequence[Guess], chosen: Sequence[int]) -> None:
        """Scores the guesses, including any that the step did not check but whose token it gave."""
        self._fade(_FADING)
        for guess, token in zip(guesses, chosen, strict=False):
            self._seen[self._level(guess)] += 1
            if guess.token != token:
                break
            self._right[self._level(guess)] += 1


class Policy:
    """What a decoder has learnt about speculation. Its replies share it, on any threads.

    Two threads may overwrite each other's samples, which does no harm.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.costs = clock, Costs()
        self.lookup, self.drafter = Record(), Record()


def _expected_tokens(chances: Iterable[float]) -> list[float]:
    """Returns how many tokens a step gives on average, if it checks 0, 1, 2... of the guesses."""
    return list(accumulate(accumulate(chances, mul), initial=1.0))


def _best(tokens: list[float], steps: list[float], worth: float) -> tuple[int, float]:
    """Returns the number of guesses to check, and the gain when each token is worth so much."""
    gains = [count * worth - cost for count, cost in zip(tokens, steps, strict=False)]
    return gains.index(max(gains)), max(gains)


class Speculation:
    """The guesses for one reply, from prompt lookup and from the drafter, if there is one."""

    def __init__(
        self, policy: Policy, drafter: Drafter | None, prompt: list[int], sample: Sampler
    ) -> None:
        self._policy, self._drafter, self._sample = policy, drafter, sample
        self._text, self._prompt_length, self._lookup = list(prompt), len(prompt), PromptLookup()
        self._lookup.extend(prompt)
        self._found: list[Guess] = []
        self._drafted: list[Guess] = []
        self._step_start = 0.0
        policy.lookup.start_reply()
        policy.drafter.start_reply()

    def extend(self, tokens: list[int]) -> None:
        self._text += tokens
        self._lookup.extend(tokens)

    def _drafting_cost(self, steps: list[float], left: int) -> float | None:
        """Returns the cost of a token with the drafter's help, or None if that does not pay."""
        if self._drafter is None:
            return None
        costs = self._policy.costs
        tokens = _expected_tokens([self._policy.drafter.chance()] * (len(steps) - 1))
        each = min((step + n * costs.guess()) / tokens[n] for n, step in enumerate(steps))
        saved = (steps[0] - each) * min(left, max(_HORIZON, len(self._text) - self._prompt_length))
        if saved <= 0:
            return None
        behind = max(self._drafter.unread(self._text) - MOST_GUESSES - 1, 0)
        return each if saved > behind * costs.read() else None

    def _draft(self, steps: list[float], worth: float) -> list[float]:
        """Takes guesses while more of them promise a gain. Returns the chance of each."""
        assert self._drafter
        policy, chances = self._policy, []
        unread, start = self._drafter.unread(self._text), policy.clock()
        for guess in self._drafter.guesses(self._text, self._sample):
            policy.costs.add_guess((now := policy.clock()) - start, unread)
            unread, start = 1, now
            self._drafted.append(guess)
            chances.append(policy.drafter.chance(guess))
            made, cost = len(chances), policy.costs.guess()
            tokens = _expected_tokens(chances + [policy.drafter.chance()] * MOST_GUESSES)
            further = [step + n * cost for n, step in enumerate(steps[made:])]
            if not _best(tokens[made:], further, worth)[0]:
                break
        self._drafted = self._drafted or [Guess(-1, 0)]  # Having no guess counts as a wrong one.
        return chances

    def _choose(self, most: int, left: int) -> list[Guess]:
        policy = self._policy
        if not (most and (self._found or self._drafter) and policy.costs.knows_plain_step):
            return []
        steps = policy.costs.steps()[: most + 1]
        drafting = self._drafting_cost(steps, left)
        found = _expected_tokens(map(policy.lookup.chance, self._found))
        count, gain = _best(found, steps, drafting or steps[0])
        if drafting is None or gain > 0:  # At that worth, the drafter's gain is 0.
            return self._found[:count]
        drafted = _expected_tokens(self._draft(steps, drafting))
        return self._drafted[: _best(drafted, steps, drafting)[0]]

    def guesses(self, most: int, left: int) -> list[int]:
        """Returns up to `most` guesses for a step to check, and starts to time that step.

        The reply has `left` tokens at most.
        """
        self._found, self._drafted = self._lookup.guesses(), []
        tokens = [guess.token for guess in self._choose(most, left)]
        self._step_start = self._policy.clock()
        return tokens

    def end_step(self, guesses: int) -> None:
        """Notes the time of the model's step, which has checked so many guesses."""
        self._policy.costs.add_step(self._policy.clock() - self._step_start, guesses)

    def score(self, chosen: list[int]) -> None:
        """Learns from the tokens that the model chose in that step."""
        self._policy.lookup.add_step(self._found, chosen)
        if self._drafter:
            self._policy.drafter.add_step(self._drafted, chosen)
