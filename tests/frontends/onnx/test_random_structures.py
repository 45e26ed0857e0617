"""Random programs over sequences and varying ranks, against the same programs in NumPy."""

import os
import random

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from tests.helpers.control_nets import assert_same, branch, loop, sequence, tensor
from tests.helpers.nets import Net, graph_of

SEEDS = range(int(os.environ.get("KERNWEAVE_STRUCTURE_SEEDS", "30")))


class Program:
    """Adds random steps to a net, and returns each as a NumPy function too.

    A step maps a state, which is two tensors and a sequence, to the next. No step can fail.
    """

    def __init__(self, seed):
        self.net, self.rng, self.loops = Net(seed=seed), random.Random(seed), 0

    def _number(self, x, below):
        """A whole number that comes from a tensor's elements."""
        net = self.net
        return net.Mod(net.cast(net.ReduceSum(x, keepdims=0), "int64"), below)

    def squeeze(self, x, y, s, depth):
        return (self.net.Squeeze(x), y, s), lambda x, y, s: (x.squeeze(), y, s)

    def squeeze_last(self, x, y, s, depth):
        net = self.net
        last = net.Gather(net.Concat([0], net.Shape(x), axis=0), -1)
        z = branch(net, net.Equal(last, 1), lambda: [net.Squeeze(x, [-1])], lambda: [x])
        return (z, y, s), lambda x, y, s: (x[..., 0] if x.shape[-1:] == (1,) else x, y, s)

    def swap(self, x, y, s, depth):
        return (self.net.Transpose(y), x, s), lambda x, y, s: (y.T, x, s)

    def mix(self, x, y, s, depth):
        net = self.net
        z = net.Sub(net.Mod(net.Add(x, net.ReduceSum(y, keepdims=0)), 5.0, fmod=1), 1.0)
        return (z, y, s), lambda x, y, s: (np.fmod(x + y.sum(), 5) - 1, y, s)

    def select(self, x, y, s, depth):
        net = self.net
        z = net.Compress(net.Reshape(x, [-1]), net.Reshape(net.Greater(x, 0.0), [-1]), axis=0)
        return (z, y, s), lambda x, y, s: (x[x > 0].reshape(-1), y, s)

    def column(self, x, y, s, depth):
        return (self.net.Reshape(x, [-1, 1]), y, s), lambda x, y, s: (x.reshape(-1, 1), y, s)

    def append(self, x, y, s, depth):
        return (x, y, self.net.SequenceInsert(s, x)), lambda x, y, s: (x, y, [*s, x])

    def exchange(self, x, y, s, depth):
        net = self.net
        grown = net.SequenceInsert(s, x, self._number(y, net.Add(net.SequenceLength(s), 1)))
        place = self._number(x, net.SequenceLength(grown))

        def function(x, y, s):
            s = list(s)
            s.insert(int(y.sum()) % (len(s) + 1), x)
            return s.pop(int(x.sum()) % len(s)), y, s

        return (net.SequenceAt(grown, place), y, net.SequenceErase(grown, place)), function

    def choose(self, x, y, s, depth):
        net, functions = self.net, []
        is_odd = net.Equal(self._number(y, 2), 1)

        def arm():
            state, function = self.steps((x, y, s), depth + 1)
            functions.append(function)
            return state

        state = branch(net, is_odd, arm, arm, outputs=3)
        return state, lambda x, y, s: functions[int(y.sum()) % 2 == 0](x, y, s)

    def repeat(self, x, y, s, depth):
        self.loops += 1
        functions, kinds = [], [tensor(), tensor(), sequence()]

        def turn(number, going, *state):
            state, function = self.steps(state, depth + 1)
            functions.append(function)
            return going, *state

        def function(*state):
            for _ in range(int(state[1].sum()) % 4):
                state = functions[0](*state)
            return state

        most, going = self._number(y, 4), np.array(True)
        return loop(self.net, most, going, [x, y, s], turn, 3, kinds, f"_{self.loops}"), function

    def steps(self, state, depth=0):
        kinds = [self.squeeze, self.squeeze_last, self.swap, self.mix, self.select, self.column]
        kinds += [self.append, self.exchange, *[self.choose, self.repeat] * (depth < 2)]
        functions = []
        for _ in range(self.rng.randint(1, 3 if depth else 8)):
            state, function = self.rng.choice(kinds)(*state, depth)
            functions.append(function)

        def run(*state):
            for function in functions:
                state = function(*state)
            return state

        return state, run


def check(seed, load):
    program = Program(seed)
    net = program.net
    state, function = program.steps((net.input(["n", "m"]), net.input(["k"]), net.SequenceEmpty()))
    outputs = [net.Identity(x) for x in state]
    run = load(net.model(*outputs))
    for _ in range(6):
        sizes = {name: program.rng.choice([0, 1, 1, 2, 3]) for name in "nmk"}
        feeds = {name: np.round(2 * x) for name, x in net.feeds(**sizes).items()}
        assert_same(run(feeds), dict(zip(outputs, function(*feeds.values(), []), strict=True)))


def interpreted(model):
    graph = graph_of(model)
    return lambda feeds: interpret(graph, feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_interpreted(seed):
    check(seed, interpreted)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::15])
def test_compiled(seed):
    check(seed, lambda model: kernweave.compile(model).run)
