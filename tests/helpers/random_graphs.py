"""Seeded random models of element-wise ops, views and reductions, and optionally products."""

import random
from dataclasses import dataclass

import numpy as np

from kernweave.contract.symbolic import evaluate
from kernweave.ir.interpreter import interpret
from tests.helpers.nets import Net, graph_of

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["bool", "float16", "float64"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 67]
OPEN_SIZES = [{"n": n, "m": m} for n, m in [(1, 1), (0, 3), (2, 0), (3, 17), (16, 5), (37, 2)]]
MOST_ELEMENTS = 200_000
ADDING = {"Add", "Sub", "Sum", "Mean", "ReduceSum", "ReduceMean", "CumSum", "AveragePool", "Resize"}
ADDING |= {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "GlobalAveragePool"}
ADDING |= {f"{kind}Normalization" for kind in ("Layer", "Instance", "Group", "Batch")}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple
    noise: float  # the error that rounding may have caused; a step function needs 0


class RandomGraph:
    def __init__(self, seed, steps=12, products=False):
        self.rng, self.net, self.pool = random.Random(seed), Net(seed=seed), []
        rng, self.open = self.rng, seed % 2 == 1
        shape = rng.choices(SIZES, k=rng.randint(1, 3))
        for axis, name in zip(rng.sample(range(len(shape)), len(shape)), "nm", strict=False):
            shape[axis] = name if self.open else shape[axis]
        dtype = "float32" if products or rng.random() < 0.5 else rng.choice(DTYPES)
        self._add(self.net.input(shape, dtype), 0)
        moves = [self._unary, self._binary, self._binary, self._binary, self._cast, self._select]
        moves += [self._transpose, self._reshape, self._slice, self._expand, self._pad]
        moves += [self._concat, self._gather, self._reduce, self._reduce, self._normalise]
        moves += [self._matmul, self._window] * 3 * products
        while len(self.pool) <= steps:
            x = self.pool[-1] if rng.random() < 0.75 else rng.choice(self.pool)
            self._noise = x.noise
            if name := rng.choice(moves)(x):
                self._add(name, self._noise)
        used = {name for node in self.net.nodes for name in node.input}
        self.outputs = [x for x in self.pool if x.name not in used or rng.random() < 0.1]
        self.outputs = self.outputs or self.pool[-1:]
        self.model = self.net.model(*(x.name for x in self.outputs))
        self.tolerance = max(x.noise for x in self.outputs)

    def feeds(self):
        return [self.net.feeds(**sizes) for sizes in (OPEN_SIZES if self.open else [{}])]

    def cancelled(self, feed):
        """The size of the largest terms that cancel on this feed, or 0 if none do.

        Random graphs take the mean of a normalised row, say, and that is all rounding error. Terms
        cancel where a node that adds or subtracts gives less than a tenth of its operands' size.
        """
        model = self.net.model(*(name for node in self.net.nodes for name in node.output))
        floats = (feed | interpret(graph_of(model), feed)).items()
        sizes = {
            k: np.abs(x[np.isfinite(x)]).max(initial=0) for k, x in floats if x.dtype.kind == "f"
        }
        adding = [x for x in self.net.nodes if x.op_type in ADDING and x.output[0] in sizes]
        terms = [(max(sizes.get(name, 0) for name in x.input), sizes[x.output[0]]) for x in adding]
        return float(max((size for size, result in terms if result < size / 10), default=0))

    def _add(self, name, noise):
        node = graph_of(self.net.model(name)).outputs[name]
        largest = max(evaluate(node.size, lambda n, s=s: s[n[0]]) for s in OPEN_SIZES)
        if not self.pool or (largest <= MOST_ELEMENTS and node.rank <= 5):
            self.pool.append(Tensor(name, node.dtype, node.shape, noise))

    def _rounds(self, dtype):
        if dtype.kind == "f":
            self._noise = max(self._noise, {2: 2e-2, 4: 1e-4, 8: 1e-12}[dtype.itemsize])

    def _number(self, x, value):
        return np.asarray(value).astype(x.dtype)

    def _axis(self, x):
        return self.rng.randrange(len(x.shape))

    def _partner(self, x):
        """Something that broadcasts to `x`: an earlier tensor, an input or a constant."""
        rng = self.rng

        def fits(y):
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return len(y.shape) <= len(x.shape) and all(a in (1, b) for a, b in pairs)

        if rng.random() < 0.6:
            y = rng.choice([y for y in self.pool if y.dtype == x.dtype and fits(y)])
            self._noise = max(self._noise, y.noise)
            return y.name
        shape = [n if rng.random() < 0.6 else 1 for n in x.shape[rng.randint(0, len(x.shape)) :]]
        if rng.random() < 0.5:
            shape = [n if isinstance(n, int) else str(n) if str(n) in "nm" else 1 for n in shape]
            return self.net.input(shape, x.dtype)
        shape = [n if isinstance(n, int) else 1 for n in shape]
        return self._number(x, self.net.rng.integers(-3, 4, shape))

    def _unary(self, x):
        exact = {"b": ["Not"], "u": ["BitwiseNot", "Sign"], "i": ["Neg", "Abs", "Relu", "Sign"]}
        steps = ["Floor", "Ceil", "Round", "Sign"] * (x.noise == 0)
        smooth = ["Tanh", "Erf", "Sigmoid", "Gelu", "Softplus", "Sin", "HardSwish"]
        op = self.rng.choice(exact.get(x.dtype.kind, ["Neg", "Abs", "Relu", *steps, *smooth]))
        if op in smooth:
            self._rounds(x.dtype)
        return self.net.node(op, x.name)

    def _binary(self, x):
        net, y = self.net, self._partner(x)
        if x.dtype.kind == "b":
            return net.node(self.rng.choice(["And", "Or", "Xor", "Equal"]), x.name, y)
        ops = ["Add", "Sub", "Mul", "Div", "Max", "Min"]
        op = self.rng.choice(ops + ["Mod", "BitwiseXor"] * (x.dtype.kind != "f"))
        if op not in ("Max", "Min"):
            self._rounds(x.dtype)
        if x.dtype.kind == "f" and op == "Div":
            return net.Div(x.name, net.Add(net.Abs(y), self._number(x, 1)))
        if x.dtype.kind == "f" and op == "Mul":
            y = net.Clip(y, self._number(x, -2), self._number(x, 2))
        return net.node(op, *self.rng.sample([x.name, y], 2))

    def _cast(self, x):
        dtype, name = np.dtype(self.rng.choice(DTYPES + ["float32"] * 6)), x.name
        if x.noise and dtype.kind != "f":
            return None
        if x.dtype.kind != "b" and (x.dtype.kind == "f") != (dtype.kind == "f"):
            low = 0 if "u" in (x.dtype.kind, dtype.kind) else -9
            name = self.net.Clip(name, self._number(x, low), self._number(x, 9))
        if x.noise:
            self._rounds(dtype)
        return self.net.cast(name, dtype)

    def _select(self, x):
        other = self._partner(x)
        if self._noise or x.dtype.kind == "b":
            return None
        test = self.net.node(self.rng.choice(["Less", "Equal", "GreaterOrEqual"]), x.name, other)
        return self.net.Where(test, self._partner(x), x.name)

    def _transpose(self, x):
        rank = len(x.shape)
        return rank > 1 and self.net.Transpose(x.name, perm=self.rng.sample(range(rank), rank))

    def _reshape(self, x):
        net = self.net
        if not x.shape or self.rng.random() < 0.2:
            return net.Unsqueeze(x.name, [self.rng.randint(0, len(x.shape))])
        start = self._axis(x)
        end, size = start + 1, x.shape[start]
        factors = [k for k in (2, 3, 4, 8) if size % k == 0]
        if factors and self.rng.random() < 0.6:
            k = self.rng.choice(factors)
            parts = self.rng.sample([[k], net.Div(net.Shape(x.name, start=start, end=end), [k])], 2)
        else:
            end += 1
            parts = [net.ReduceProd(net.Shape(x.name, start=start, end=end))]
        parts = [net.Shape(x.name, end=start), *parts, net.Shape(x.name, start=end)]
        return net.Reshape(x.name, net.Concat(*parts, axis=0), allowzero=1)

    def _slice(self, x):
        bounds = [(1, 2**62, 1), (0, -1, 1), (0, 2**62, 2), (-1, -(2**62), -1), (-5, 40, 1)]
        start, end, step = self.rng.choice([*bounds, (30, 0, -3), (0, 1, 1)])
        return x.shape and self.net.Slice(x.name, [start], [end], [self._axis(x)], [step])

    def _expand(self, x):
        if x.shape and self.rng.random() < 0.4:
            return self.net.Tile(x.name, self.rng.choices([1, 1, 2, 3], k=len(x.shape)))
        shape = [self.rng.choice(SIZES) if n == 1 else 1 for n in x.shape]
        return self.net.Expand(x.name, [2] * (self.rng.random() < 0.3) + shape)

    def _pad(self, x):
        pads = self.rng.choices([0, 0, 0, 1, 2, 9], k=2 * len(x.shape))
        filled = all(isinstance(n, int) and n > 0 for n in x.shape)
        mode = self.rng.choice(["constant"] * 3 + ["edge", "reflect", "wrap"] * filled)
        return x.shape and self.net.Pad(x.name, pads, self._number(x, 3), mode=mode)

    def _concat(self, x):
        if not x.shape:
            return None
        axis = self._axis(x)

        def rest(y):
            return y.dtype, len(y.shape), y.shape[:axis], y.shape[axis + 1 :]

        parts = [x, *self.rng.choices([y for y in self.pool if rest(y) == rest(x)], k=2)]
        parts = self.rng.sample(parts, self.rng.randint(2, 3))
        self._noise = max(y.noise for y in parts)
        return self.net.Concat(*(y.name for y in parts), axis=axis)

    def _gather(self, x):
        if not x.shape:
            return None
        net, axis = self.net, self._axis(x)
        size, shape = x.shape[axis], self.rng.choice([[], [1], [5], [19], [2, 3]])
        if not isinstance(size, int) or size == 0:
            indices = net.Range(net.Neg(net.Gather(net.Shape(x.name), axis)), 0, 2)
        elif self.rng.random() < 0.4:
            indices = np.asarray(net.rng.integers(-size, size, shape))
        else:
            dtype = self.rng.choice(["int32", "int64"])
            indices = net.Mod(net.input(shape, dtype), np.asarray(size, dtype), fmod=1)
        return net.Gather(x.name, indices, axis=axis)

    def _reduce(self, x):
        if not x.shape:
            return None
        axes = self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape)))
        keepdims, filled = self.rng.randint(0, 1), all(isinstance(n, int) and n for n in x.shape)
        more = {"f": ["Mean", "Mean"] + ["Sum"] * filled, "b": []}.get(
            x.dtype.kind, ["Sum", "Prod"]
        )
        op = self.rng.choice(["Max", "Min", *more])
        if op == "Max" and filled and x.noise == 0 and x.dtype.kind != "b":
            return self.net.ArgMax(x.name, axis=axes[0], keepdims=keepdims)
        if op in ("Mean", "Sum"):
            self._rounds(x.dtype)
        name = self.net.node(f"Reduce{op}", x.name, axes, keepdims=keepdims)
        return self.net.Tanh(name) if op == "Sum" and x.dtype.kind == "f" else name

    def _normalise(self, x):
        if not x.shape or x.dtype.kind != "f":
            return None
        self._rounds(x.dtype)
        if self.rng.random() < 0.5:
            return self.net.Softmax(x.name, axis=self._axis(x))
        scale = self._number(x, 2)
        return self.net.LayerNormalization(x.name, scale, axis=self._axis(x), epsilon=0.5)

    def _matmul(self, x):
        if not x.shape or x.dtype != np.float32:
            return None
        self._rounds(x.dtype)
        net, depth, rank = self.net, x.shape[-1], len(x.shape)
        if isinstance(depth, int) and depth < 500 and self.rng.random() < 0.7:
            weights = net.weight(depth, self.rng.choice(SIZES), scale=(depth + 1) ** -0.5)
            return net.MatMul(x.name, weights)
        perm = [*range(rank - 2), rank - 1, rank - 2]
        return rank > 1 and net.Softsign(net.MatMul(x.name, net.Transpose(x.name, perm=perm)))

    def _window(self, x):
        rank = len(x.shape) - 2
        fixed = rank > 0 and isinstance(x.shape[1], int) and 0 < x.shape[1] < 200
        if not fixed or x.dtype != np.float32:
            return None
        self._rounds(x.dtype)
        rng, channels = self.rng, x.shape[1]
        kernel = rng.choices([1, 2, 3], k=rank)
        attributes = {"strides": rng.choices([1, 1, 2], k=rank), "pads": [2] * rank + [1] * rank}
        if rng.random() < 0.3:
            attributes |= {"kernel_shape": [3] * rank, "count_include_pad": 1}
            return self.net.AveragePool(x.name, **attributes)
        groups = rng.choice([1, 1, channels])
        shape = (channels if groups > 1 else rng.choice(SIZES), channels // groups, *kernel)
        weights = self.net.weight(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self.net.Conv(x.name, weights, self.net.weight(shape[0]), group=groups, **attributes)
