"""Random descriptions against the reference, on whole numbers so that results must be equal."""

import math
import random

import numpy as np
import pytest

from tests.helpers.descriptions import Builder, check, whole_numbers

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 70)
LARGEST = 60000  # float16 does not overflow below this, and float32 is exact


def broadcasts(x, y):
    pairs = zip(x["shape"][::-1], y["shape"][::-1], strict=False)
    return all(m == n or 1 in (m, n) for m, n in pairs)


class RandomKernel:
    def __init__(self, seed):
        self.random, self.b = random.Random(seed), Builder()
        self.dtype = self.random.choice(["float32", "float32", "float16", "int32"])
        shape = self.random.choices(SIZES, k=self.random.randint(1, 3))
        thin = [size if self.random.random() < 0.5 else 1 for size in shape]
        shapes = [shape, shape, shape[::-1], thin]
        self.pool = [self.b.input(f"x{n}", x, self.dtype) for n, x in enumerate(shapes)]
        self.bounds = {x["tensor_name"]: 4 for x in self.pool}  # on the size of any element
        self.stores = []

    def bound(self, x):
        return self.bounds[x["tensor_name"]]

    def add(self, bound, name, *operands, **attrs):
        if bound <= LARGEST:
            result = self.b.op(name, *operands, **attrs)
            self.bounds[result["tensor_name"]] = bound
            if math.prod(result["shape"]) < 400_000:
                self.pool.append(result)

    def combine(self, x):
        y = self.random.choice([y for y in self.pool if broadcasts(x, y)])
        name = self.random.choice(["Add", "Sub", "Mul", "Maximum", "Select"])
        if math.prod(np.broadcast_shapes(x["shape"], y["shape"])) > 400_000:
            return
        m, n = self.bound(x), self.bound(y)
        if name == "Select":
            self.add(max(m, n), name, self.b.op("Greater", x, 0), y, x)
        else:
            self.add(m * n if name == "Mul" else m + n, name, x, y)

    def reduce(self, x):
        shape = x["shape"]
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        name = self.random.choice(["ReduceSum", "ReduceSum", "ReduceMax"])
        count = math.prod(shape[axis] for axis in axes) if name == "ReduceSum" else 1
        self.add(self.bound(x) * count, name, x, axis=axes, keep_dims=self.random.random() < 0.7)

    def move(self, x):
        shape, draw = x["shape"], self.random
        rank, few = len(shape), [draw.randint(0, 2) for _ in shape]
        starts, steps = [draw.randrange(n) for n in shape], [n + 1 for n in few]
        name, operand, attrs = draw.choice(
            [
                ("Transpose", x, {"perm": draw.sample(range(rank), rank)}),
                ("Reshape", x, {"to": draw.sample(shape, rank)}),
                ("Concat", [x, x], {"axis": draw.randrange(rank)}),
                ("Tile", x, {"multiples": [n % 2 + 1 for n in few]}),
                ("PadAkg", x, {"head": few, "tail": few[::-1], "pad_val": 1}),
                ("StridedSlice", x, {"begin": starts, "end": shape, "strides": steps}),
            ]
        )
        self.add(self.bound(x), name, operand, **attrs)

    def assign(self, _):
        a = self.random.choice(self.b.inputs)
        value = self.random.choice([x for x in self.pool if x["shape"] == a["shape"]][-3:])
        self.stores.append(self.b.store(a, value))
        self.bounds[a["tensor_name"]] = self.bound(value)

    def description(self):
        while len(self.pool) < 20:
            (step,) = self.random.choices(
                [self.combine, self.reduce, self.move, self.assign], [5, 2, 2, 1]
            )
            step(self.random.choice(self.pool[-6:]))
        results = self.pool[len(self.b.inputs) :]
        return self.b.finish(*self.random.sample(results[:-2], 3), *results[-2:], *self.stores)


@pytest.mark.parametrize("seed", range(24))
def test_random_description(seed):
    description = RandomKernel(seed).description()
    feeds = whole_numbers(description, np.random.default_rng(seed))
    check(description, feeds, exact=True, threads=1 + seed % 3)
