"""How many guesses the policy takes, for simulated models on a simulated clock."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from kernweave.generation.speculation.costs import Costs
from kernweave.generation.speculation.policy import Policy, Speculation
from kernweave.generation.speculation.source import MOST_GUESSES, Guess


@dataclass
class World:
    """A model and its drafter. Costs are in plain steps. The true text is 0, 1, 2..."""

    right: float = 0.8  # the chance of each guess
    row: float = 0.05
    guess: float = 0.15
    read: float = 0.005
    honest: bool = False  # whether confidence tells the right guesses from the wrong ones
    load: float = 1.0
    noise: float = 0.1
    now: float = 0.0
    known: int = 0  # tokens that the drafter has read
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __post_init__(self):
        self.policy, self.stall = Policy(lambda: self.now), 0

    def spend(self, cost):
        self.now += 0.01 * self.load * (cost * (1 + self.noise * self.rng.normal()) + self.stall)

    def unread(self, text):
        return max(len(text) - self.known, 1)

    def guesses(self, text, sample):
        self.spend(self.read * (self.unread(text) - 1))
        self.known = len(text)
        for ahead in range(99):
            self.spend(self.guess)
            is_right = self.rng.random() < self.right
            yield Guess(len(text) + ahead if is_right else -1, is_right if self.honest else 0.7)

    def reply(self, tokens, prompt=20, before_step=lambda length: None):
        """Returns the speed over that of plain steps."""
        speculation = Speculation(self.policy, self, list(range(prompt)), None)
        self.known, length, spent = 0, prompt, 0
        while (left := prompt + tokens - length) > 0:
            before_step(length - prompt)
            start, guesses = self.now, speculation.guesses(left - 1, left)
            assert len(guesses) <= min(left - 1, MOST_GUESSES)
            self.spend(1 + self.row * len(guesses))
            speculation.end_step(len(guesses))
            chosen = list(range(length, length + 1 + [*guesses, -1].index(-1)))
            speculation.score(chosen)
            speculation.extend(chosen)
            length, spent = length + len(chosen), spent + (self.now - start) / (0.01 * self.load)
        return tokens / spent

    def best(self):
        """The expected speed of the best fixed number of guesses."""
        counts = np.arange(MOST_GUESSES + 1)
        return max(np.cumsum(self.right**counts) / (1 + (self.row + self.guess) * counts))


@pytest.mark.parametrize(
    "settings",
    [{}, {"right": 0.97, "guess": 0.05}, {"right": 0.55}, {"row": 0.3}, {"noise": 0.25}],
    ids=str,
)
def test_it_comes_close_to_the_best_number_of_guesses(settings):
    world = World(**settings)
    assert world.best() > 1.25 and world.reply(1500) > 0.9 * world.best()


@pytest.mark.parametrize(
    "settings",
    [{"right": 0}, {"right": 0.15}, {"guess": 1.0}, {"guess": 3.0}, {"row": 1.0}],
    ids=str,
)
def test_it_turns_off_when_guesses_do_not_pay(settings):
    world = World(**settings)
    assert world.best() == 1 and world.reply(1000) > 0.96


def test_confidence_says_when_to_stop_guessing():
    assert World(right=0.7, honest=True).reply(1500) > 1.15 * World(right=0.7).reply(1500)


@pytest.mark.parametrize("bad", [{"right": 0}, {"guess": 2.0}, {"row": 1.0}], ids=str)
def test_it_turns_on_again_when_guesses_start_to_pay(bad):
    world = World(**bad)
    assert world.reply(500) < 1
    vars(world).update({name: getattr(World, name) for name in bad})
    world.reply(400)
    assert world.reply(600) > 0.9 * world.best()


def test_a_changing_load_and_a_stalled_step_do_not_mislead_it():
    world = World()

    def disturb(length):
        world.load, world.stall = [1, 3][length // 100 % 2], 4 * (length == 1)

    assert world.reply(1500, before_step=disturb) > 0.88 * world.best()


def test_the_drafter_does_not_read_a_long_prompt_for_a_short_reply():
    world = World(read=0.02)
    world.reply(50, prompt=200)
    world.reply(20, prompt=3000)
    assert world.known == 0
    assert world.reply(1000, prompt=3000) > 1.3


def test_noise_does_not_make_the_costs_drift_toward_overflow(rng):
    costs = Costs()
    for guesses in (rng.integers(0, 8, 30_000) * (rng.random(30_000) < 0.9)).tolist():
        costs.add_step((1 + 0.1 * guesses) * (1 + rng.exponential(0.5)), guesses)
    assert 0.25 < costs.steps()[0] < 4
