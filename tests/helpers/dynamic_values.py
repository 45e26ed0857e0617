"""The values of a random model whose sizes come from data, and the operators on its tensors.

Every tensor holds small whole numbers, so that each engine must give exactly the same result, and
a branch may depend on any of them.
"""

import random
from itertools import count
from typing import NamedTuple

import numpy as np

from tests.helpers.nets import Net
from tests.helpers.traced_reference import MAY_BROADCAST

TENSOR, SEQUENCE, OPTIONAL = "tensor", "sequence", "optional"
SHAPES = [("n",), ("n",), ("n", 3), ("n", 3), ("n", "m"), ("n", "m"), (3, "m"), (4,), ("n", 2, "m")]
DTYPES = ["float32"] * 12 + ["int64", "int32", "float64"]


class Value(NamedTuple):
    """`shape` is that of the tensor, or of those within. It is None if the rank is open.

    A number in it is certain. Sizes of one name are meant to be equal, and "*" varies by item.
    """

    name: str
    shape: tuple | None
    kind: str = TENSOR


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_fixed(shape):
    return shape is not None and all(isinstance(n, int) for n in shape)


class TensorMoves:
    """A move takes a tensor and gives a value, or gives nothing and adds no node."""

    def __init__(self, seed):
        self.rng, self.net = random.Random(seed), Net([21, 18][seed % 2], seed)
        self.dtype, self._numbers = self.rng.choice(DTYPES), count()
        self.visible, self.turns = [], []  # the values and turn numbers that a node here can use

    def _fresh(self, prefix="s"):
        return f"{prefix}{next(self._numbers)}"

    def _chance(self, share):
        return self.rng.random() < share

    def _axis(self, x):
        return self.rng.randrange(len(x.shape))

    def _number(self, value):
        return np.asarray(value, self.dtype)

    def _size(self, x, axis):
        return self.net.Gather(self.net.Shape(x.name), axis)

    def _listed(self, scalar):
        return self.net.Unsqueeze(scalar, [0])

    def _digest(self, x, modulus):
        """An int64 scalar from 0 up to the modulus, which depends on every element."""
        total = self.net.ReduceSum(x.name, keepdims=0)
        return self.net.Mod(self.net.cast(total, "int64"), modulus)

    def _count(self, x, most):
        """An int64 scalar from 0 to `most`, from an input, a size, the data or a turn's number."""
        net = self.net
        source = self.rng.choice(["input", "input", "size", "data", *["turn"] * len(self.turns)])
        if source == "turn":
            return net.Mod(self.rng.choice(self.turns), most + 1)
        if source == "input" or x.kind != TENSOR:
            return net.input([], "int64", self._fresh(f"upto{most}_"))
        if source == "size":
            size = self._size(x, self._axis(x)) if x.shape else net.Size(x.name)
            return net.node(*self.rng.choice([("Min", size, most), ("Mod", size, most + 1)]))
        return self._digest(x, most + 1)

    def _condition(self, x):
        return (
            self.net.input([], "bool") if self._chance(0.3) else self.net.Less(self._count(x, 1), 1)
        )

    def _partner(self, x):
        """The name of something that broadcasts to `x`. In a body it is often captured."""

        def fits(y):
            if y.kind != TENSOR or y.name == x.name or None in (x.shape, y.shape):
                return False
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return len(y.shape) <= len(x.shape) and all(a in (1, b) for a, b in pairs)

        if (known := list(filter(fits, self.visible))) and self._chance(0.7):
            return self.rng.choice(known).name
        if self.turns and self._chance(0.5):
            return self.net.cast(self.rng.choice(self.turns), self.dtype)
        return self.net.input([], self.dtype) if self._chance(0.5) else self._number(1)

    # Moves that keep the shape, whatever the rank.

    def _unary(self, x):
        return x._replace(name=self.net.node(self.rng.choice(["Neg", "Abs"]), x.name))

    def _binary(self, x):
        op = self.rng.choice(["Add", "Add", "Sub", "Mul", "Max"])
        return x._replace(name=self.net.node(op, x.name, self._partner(x)))

    # Moves whose sizes follow from their operands' sizes.

    def _product(self, x):
        if not x.shape or not isinstance(depth := x.shape[-1], int):
            return None
        weights = self._number(self.net.rng.integers(-1, 2, (depth, depth)))
        return x._replace(name=self.net.MatMul(x.name, weights))

    def _sum(self, x):
        axis, keeps = self._axis(x), self.rng.randint(0, 1)
        name = self.net.ReduceSum(x.name, [axis], keepdims=keeps)
        return Value(name, replaced(x.shape, axis, *[1] * keeps))

    def _transpose(self, x):
        return len(x.shape) > 1 and Value(self.net.Transpose(x.name), x.shape[::-1])

    def _double(self, x):
        axis = self._axis(x)
        name = self.net.Concat(x.name, self.net.Neg(x.name), axis=axis)
        return Value(name, replaced(x.shape, axis, self._fresh()))

    # Moves whose sizes come from data.

    def _compress(self, x):
        axis, net = self._axis(x), self.net
        others = [a for a in range(len(x.shape)) if a != axis]
        sums = net.ReduceSum(x.name, others, keepdims=0) if others else x.name
        name = net.Compress(x.name, net.Greater(sums, self._number(0)), axis=axis)
        return Value(name, replaced(x.shape, axis, self._fresh()))

    def _non_zero(self, x):
        net = self.net
        places = net.Transpose(net.NonZero(net.Greater(x.name, self._number(0))))
        if self._chance(0.5):
            return Value(net.cast(places, self.dtype), (self._fresh(), len(x.shape)))
        return Value(net.GatherND(x.name, places), (self._fresh(),))

    def _resize_axis(self, x):
        net, axis, amount = self.net, self._axis(x), self._listed(self._count(x, 2))
        mask = np.arange(len(x.shape)) == axis
        name = self.rng.choice(
            [
                lambda: net.Slice(x.name, [0], amount, [axis]),
                lambda: net.Slice(x.name, amount, [2**62], [axis]),
                lambda: net.Tile(x.name, net.Where(mask, amount, [1])),
                lambda: net.Pad(x.name, net.Concat([0], amount, axis=0), None, [axis]),
            ]
        )()
        return Value(name, replaced(x.shape, axis, self._fresh()))

    def _broadcast(self, x):
        """Combines `x` with a tensor of which one open size is either that of `x` or 1."""
        net, axis = self.net, self._axis(x)
        if {n for n in x.shape if isinstance(n, str)} <= {"n", "m"} and self._chance(0.6):
            size = self._fresh(f"like_{x.shape[axis]}_")
            other = net.input(replaced(x.shape, axis, size), self.dtype)
        else:
            end = net.Where(self._condition(x), [1], [2**40])
            other = net.Slice(x.name, [0], end, [axis])
        op = self.rng.choice(["Add", "Sub", "Mul", "Max", "Where", "Expand"])
        operands = self.rng.sample([x.name, other], 2)
        if op == "Where":
            operands.insert(0, net.Greater(self.rng.choice(operands), self._number(0)))
        if op == "Expand":
            operands = [other, net.Shape(x.name)]
        name = net.node(op, *operands, doc_string=MAY_BROADCAST)
        return Value(
            name, replaced(x.shape, axis, self._fresh()) if x.shape[axis] == 1 else x.shape
        )

    def _reshape(self, x):
        """A Reshape whose shape is computed, and is 0 in some calls."""
        net, form = self.net, self.rng.choice(["rest", "rest", "own", "reversed"])
        if form == "reversed":
            shape = net.Gather(net.Shape(x.name), list(range(len(x.shape)))[::-1])
            return Value(net.Reshape(x.name, shape, allowzero=1), x.shape[::-1])
        if self._chance(0.4):
            factor = net.Shape(net.input([self._fresh("upto1_")], self.dtype))
        else:
            factor = self._listed(self._count(x, 1))
        if form == "own":
            return x._replace(name=net.Reshape(x.name, net.Mul(net.Shape(x.name), factor)))
        name = net.Reshape(x.name, net.Concat(factor, [-1], axis=0))
        return Value(name, (self._fresh(), self._fresh()))

    # Moves to and from an open rank.

    def _squeeze(self, x):
        return not is_fixed(x.shape) and Value(self.net.Squeeze(x.name), None)

    def _flatten(self, x):
        return Value(self.net.Reshape(x.name, [-1]), (self._fresh(),))

    def _unsqueeze(self, x):
        # A loop's state may take only a few ranks, which is a limit that the docs give.
        if self.turns if x.shape is None else len(x.shape) > 2:
            return None
        return Value(self.net.Unsqueeze(x.name, [0]), None if x.shape is None else (1, *x.shape))

    def _with_shape(self, x):
        sizes = self.net.cast(self.net.Shape(x.name), self.dtype)
        return Value(self.net.Concat(sizes, self._flatten(x).name, axis=0), (self._fresh(),))
