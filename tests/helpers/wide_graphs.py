"""Seeded random models over most of the ONNX standard, valid and well conditioned."""

import random

import numpy as np
import onnx
from onnx import helper

from kernweave.support.errors import KernweaveError
from tests.helpers.nets import Net, code_of, graph_of
from tests.helpers.random_graphs import RandomGraph, Tensor

OPSETS = [21, 18, 23, 13, 21, 17, 22, 19]
SEEDS_PER_OPSET = 10  # neighbours can share a model
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 9, 17]
DTYPES = ["float32"] * 14 + ["int64", "int32", "int32", "uint8", "float64", "bool"]
MOST_ELEMENTS = 6000
LARGEST_OPEN_SIZE = 19

SMOOTH = ["Sin", "Cos", "Atan", "Asinh", "Tanh", "Erf", "Sigmoid", "Softplus", "Softsign", "Mish"]
SMOOTH += ["Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "HardSwish", "Gelu"]
# The range that an operand is first brought into.
DOMAINS = dict.fromkeys(["Asin", "Acos", "Atanh", "Tan"], (-0.9, 0.9))
DOMAINS |= dict.fromkeys(["Exp", "Sinh", "Cosh"], (-2, 2))
DOMAINS |= dict.fromkeys(["Log", "Sqrt", "Reciprocal"], (0.25, 9)) | {"Acosh": (1.25, 9)}


def is_fixed(*sizes):
    return all(isinstance(n, int) and n > 0 for n in sizes)


def on_floats(least_rank=0, most_rank=5):
    """Marks a move that takes float32 of these ranks, and rounds."""

    def mark(move):
        def guarded(self, x):
            if x.dtype != np.float32 or not least_rank <= len(x.shape) <= most_rank:
                return None
            self._rounds(x.dtype)
            return move(self, x)

        return guarded

    return mark


class WideGraph(RandomGraph):
    """A move gives the names of its results, or nothing. One that the opset lacks is undone."""

    def __init__(self, seed, steps=3):
        self.rng = rng = random.Random(seed)
        self.net, self.pool = Net(OPSETS[seed // SEEDS_PER_OPSET % len(OPSETS)], seed), []
        self.seed, self.open, self._bodies = seed, seed % 2 == 1, 0
        self._empties = seed % 8 == 1
        shape = [99] * 2
        while np.prod(shape) > 1000:
            shape = rng.choices(SIZES, k=rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4]))
        if self.open:
            shape[0] = "n"
            if len(shape) > 1 and rng.random() < 0.5:
                shape[rng.randrange(min(2, len(shape) - 1), len(shape))] = "m"
        self._keep([self.net.input(shape, rng.choice(DTYPES))], 0)
        made = 0
        # Without a shape there is no going on; compiling then reports what went wrong.
        while made < steps and self.pool[-1].shape is not None:
            made += self._try(rng.choice(self._moves()))
        used = {name for node in self.net.nodes for name in node.input}
        self.outputs = [x for x in self.pool[1:-1] if x.name not in used or rng.random() < 0.1]
        self.outputs.append(self.pool[-1])
        self.model = self._declared()

    def feeds(self):
        """Always three, so that graphs can share a model. The last may have no rows."""
        rng, most = random.Random(self.seed), LARGEST_OPEN_SIZE
        sizes = [(rng.randint(2, 5), rng.randint(6, most)), (rng.randint(6, most), 3)]
        sizes.append((0, 4) if self._empties else (1, 1))
        return [self.net.feeds(n=n, m=m) for n, m in sizes]

    def _moves(self):
        core = [self._unary, self._binary, self._binary, self._cast, self._select, self._transpose]
        core += [self._reshape, self._slice, self._expand, self._pad, self._concat, self._gather]
        core += [self._reduce, self._normalise, self._matmul, self._window]
        maths = [self._activation, self._activation, self._power, self._norm_of, self._cumulate]
        maths += [self._einsum, self._gemm, self._channel_norm, self._attention, self._recurrent]
        indexing = [self._top_k, self._elements, self._slices, self._triangle, self._one_hot]
        indexing += [self._non_zero, self._compress, self._range, self._split, self._blocks]
        images = [self._resize, self._convolve, self._pool] * 2
        return core + maths + indexing + images + [self._if, self._loop, self._scan]

    def _try(self, move):
        net = self.net
        x = self.pool[-1] if self.rng.random() < 0.8 else self.rng.choice(self.pool)
        before = len(net.nodes), len(net.initializers), dict(net.inputs)
        self._noise = x.noise
        names = move(x)
        names = [names] if isinstance(names, str) else names
        if names and self._is_valid(net.nodes[before[0] :]) and self._keep(names, self._noise):
            return True
        del net.nodes[before[0] :], net.initializers[before[1] :]
        net.inputs = before[2]
        return False

    def _is_valid(self, nodes):
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = 10, {"": self.net.opset}
        try:
            for node in nodes:
                if node.op_type not in ("If", "Loop", "Scan"):  # these need the names around them
                    onnx.checker.check_node(node, context)
            onnx.shape_inference.infer_shapes(self.net.model(), check_type=True, strict_mode=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return False
        return True

    def _keep(self, names, noise):
        try:
            nodes = graph_of(self.net.model(*names)).outputs
        except KernweaveError:
            self.pool.append(Tensor(names[0], None, None, noise))
            return True
        for node in nodes.values():
            sizes = [n if isinstance(n, int) else LARGEST_OPEN_SIZE for n in node.shape]
            if self.pool and (np.prod(sizes) > MOST_ELEMENTS or node.rank > 5):
                return False
        for name in reversed(names):
            x = nodes[name]
            self.pool.append(Tensor(name, x.dtype, x.shape, noise * (x.dtype.kind == "f")))
        return True

    def _declared(self):
        model = self.net.model(*(x.name for x in self.outputs))
        for output, x in zip(model.graph.output, self.outputs, strict=True):
            if x.shape is not None:
                output.CopyFrom(self._value(x.name, x.dtype, len(x.shape)))
        return model

    def _value(self, name, dtype, rank):
        return helper.make_tensor_value_info(name, code_of(dtype), [None] * rank)

    def _maybe(self, **choices):
        """Some of the attributes, each with one of its values."""
        return {k: self.rng.choice(v) for k, v in choices.items() if self.rng.random() < 0.6}

    def _is_filled(self, x):
        return all(is_fixed(n) or (str(n) in ("n", "m") and not self._empties) for n in x.shape)

    def _signed_axis(self, x):
        return self._axis(x) - len(x.shape) * self.rng.randint(0, 1)

    def _clipped(self, x, low, high):
        return self.net.Clip(x.name, self._number(x, low), self._number(x, high))

    def _weight(self, *shape, scale=1.0):
        if self.rng.random() < 0.15:
            return self.net.Mul(self.net.input(shape), float(scale))
        return self.net.weight(*shape, scale=scale)

    def _optional(self, *shape):
        return self._weight(*shape) if self.rng.random() < 0.6 else None

    def _index(self, array):
        """Indices as a constant, or as data that the compiler cannot see through."""
        if self.rng.random() < 0.5:
            return array
        flag = self.net.input([], "bool")
        return self.net.Add(array, self.net.cast(self.net.Xor(flag, flag), "int64"))

    # The core's moves, where those leave what the standard defines.

    def _binary(self, x):
        if x.dtype.kind not in "iu":
            return super()._binary(x)
        op = self.rng.choice(["Add", "Sub", "Mul", "Div", "Max", "Min", "Mod", "BitwiseXor"])
        y = self._partner(x)
        if op in ("Div", "Mod"):
            y = self.net.Where(self.net.Equal(y, self._number(x, 0)), self._number(x, 3), y)
        return self.net.node(op, x.name, y)

    def _pad(self, x):
        mode = self.rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
        if not x.shape or (mode == "wrap" and self.net.opset < 19):
            return None
        room = [3 if mode == "constant" else min(n - 1, 3) if is_fixed(n) else 0 for n in x.shape]
        pads = [self.rng.choice([0, self.rng.randint(0, n)]) for n in room * 2]
        return self.net.Pad(x.name, pads, self._number(x, 3), mode=mode)

    def _reduce(self, x):
        if not x.shape:
            return None
        axes = self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape)))
        ops = ["Sum"]
        if is_fixed(*(x.shape[axis] for axis in axes)):
            ops += ["Max", "Min"] + ["Mean"] * (x.dtype.kind == "f") + ["Arg"] * (x.noise == 0)
        op, keepdims = self.rng.choice(ops), self.rng.randint(0, 1)
        if op == "Arg":
            more = self._maybe(select_last_index=[0, 1])
            op = self.rng.choice(["ArgMax", "ArgMin"])
            return self.net.node(op, x.name, axis=axes[0], keepdims=keepdims, **more)
        if op in ("Mean", "Sum"):
            self._rounds(x.dtype)
        return self._reduction(op, x.name, axes, keepdims)

    def _reduction(self, op, name, axes, keepdims):
        if self.net.opset < 18 and op != "Sum":
            return self.net.node(f"Reduce{op}", name, axes=axes, keepdims=keepdims)
        return self.net.node(f"Reduce{op}", name, axes, keepdims=keepdims)

    def _normalise(self, x):
        if not x.shape or x.dtype.kind != "f":
            return None
        self._rounds(x.dtype)
        op = self.rng.choice(["Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"])
        axis = self._signed_axis(x)
        if "Softmax" in op:
            return self.net.node(op, self._clipped(x, -9, 9), axis=axis)
        if x.dtype != np.float32 or not is_fixed(*x.shape[axis:]):
            return None
        bias = [self._weight(*x.shape[axis:])] * ("Layer" in op and self.rng.random() < 0.5)
        scale = self._weight(*x.shape[axis:])
        return self.net.node(op, x.name, scale, *bias, axis=axis, epsilon=0.25)

    # Mathematics.

    @on_floats()
    def _activation(self, x):
        op = self.rng.choice([*SMOOTH, *DOMAINS, "PRelu", *["Shrink", "ThresholdedRelu"]])
        if op in DOMAINS:
            return self.net.node(op, self._clipped(x, *DOMAINS[op]))
        if op == "PRelu":
            return self.net.PRelu(x.name, self._partner(x))
        if op == "Shrink":
            return self.net.Shrink(x.name, lambd=0.75, bias=0.25 if x.noise == 0 else 0.75)
        if op == "ThresholdedRelu":
            return x.noise == 0 and self.net.ThresholdedRelu(x.name, **self._maybe(alpha=[0.5]))
        more = {}
        if op in ("Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid"):
            more = self._maybe(alpha=[0.25, 1.5])
        if op == "Gelu":
            more = self._maybe(approximate=["tanh", "none"])
        return self.net.node(op, self._clipped(x, -9, 9) if x.noise else x.name, **more)

    @on_floats()
    def _power(self, x):
        if self.rng.random() < 0.5:
            exponent = self.rng.choice([0, 1, 2, 3, 4, 0.0, 2.0, 3.0])
            return self.net.Pow(self._clipped(x, -2, 2), exponent)
        exponent = self.rng.choice([0.5, -0.5, -1.0, -2, 1.7, self.net.Tanh(self._partner(x))])
        return self.net.Pow(self._clipped(x, 0.5, 4), exponent)

    @on_floats(1)
    def _norm_of(self, x):
        op = self.rng.choice(["L1", "L2", "SumSquare", "LogSumExp", "LogSum", "Prod"])
        axis = self._signed_axis(x)
        if "Log" in op and not is_fixed(x.shape[axis]):
            return None
        name = self._clipped(x, 0.5, 1.1) if op in ("LogSum", "Prod") else x.name
        return self._reduction(op, name, [axis], self.rng.randint(0, 1))

    def _cumulate(self, x):
        self._rounds(x.dtype)
        more = self._maybe(exclusive=[0, 1], reverse=[0, 1])
        return x.shape and self.net.CumSum(x.name, self._signed_axis(x), **more)

    @on_floats(1, 4)
    def _einsum(self, x):
        rng, letters = self.rng, "abcd"[: len(x.shape)]
        sizes = dict(zip(letters, x.shape, strict=True)) | {"z": rng.choice(SIZES)}
        terms, operands = [letters], [x.name]
        if rng.random() < 0.8:
            fixed = [k for k, n in sizes.items() if is_fixed(n)]
            terms.append("".join(rng.sample(fixed, rng.randint(1, min(3, len(fixed))))))
            operands.append(self._weight(*(sizes[k] for k in terms[1]), scale=0.4))
        present = sorted(set("".join(terms)))
        result = "->" + "".join(rng.sample(present, rng.randint(0, len(present))))
        equation = ",".join(terms) + result * (rng.random() < 0.8)
        if rng.random() < 0.3 and "->a" in equation and all("a" not in t for t in terms[1:]):
            equation = equation.replace("a", "...")
        return self.net.Einsum(*operands, equation=equation)

    @on_floats(2)
    def _gemm(self, x):
        rng, name = self.rng, x.name if len(x.shape) == 2 else self.net.Flatten(x.name, axis=-1)
        flip_a, flip_b = len(x.shape) == 2 and rng.random() < 0.4, rng.random() < 0.5
        depth, columns = x.shape[0 if flip_a else -1], rng.choice(SIZES)
        if not is_fixed(depth):
            return None
        weights = self._weight(*[depth, columns][:: -1 if flip_b else 1], scale=depth**-0.5)
        bias = self._optional(*rng.choice([[columns], [1, columns], [1], []]))
        more = self._maybe(alpha=[0.5, -1.0], beta=[0.0, 2.0])
        return self.net.Gemm(name, weights, bias, transA=int(flip_a), transB=int(flip_b), **more)

    @on_floats(3)
    def _channel_norm(self, x):
        net, channels = self.net, x.shape[1]
        if not is_fixed(channels):
            return None
        operands = x.name, self._weight(channels), self._weight(channels)
        kind = self.rng.choice(["Batch", "Instance", "Group"][: 3 if net.opset >= 21 else 2])
        more = {"epsilon": 0.25}
        if kind == "Batch":
            operands += self._weight(channels), net.Abs(self._weight(channels))
        if kind == "Group":
            more["num_groups"] = self._divisor(channels)
        return net.node(f"{kind}Normalization", *operands, **more)

    def _divisor(self, size):
        return self.rng.choice([k for k in range(1, size + 1) if size % k == 0])

    @on_floats(3, 4)
    def _attention(self, x):
        """The operator, the pattern that is fused, or a pattern that is nearly it."""
        net, rng, rank, depth = self.net, self.rng, len(x.shape), x.shape[-1]
        if not is_fixed(depth):
            return None
        q = net.Tanh(x.name)
        k, v = (net.MatMul(q, self._weight(depth, depth, scale=depth**-0.5)) for _ in "kv")
        if rank == 4 and net.opset >= 23 and rng.random() < 0.7:
            return net.Attention(q, k, v, **self._maybe(is_causal=[1], scale=[0.3], softcap=[2.0]))
        perm = [*range(rank - 2), rank - 1, rank - 2]
        scores = net.MatMul(q, net.Transpose(k, perm=perm))
        for step in rng.sample(["Mul", "Div", "Tanh", "mask", "bias"], rng.randint(0, 2)):
            if step == "mask":
                ones = net.Expand(1.0, net.Shape(scores))
                scores = net.Where(net.cast(net.Trilu(ones, upper=0), "bool"), scores, -np.inf)
            elif step == "bias":
                keys = x.shape[-2]
                scores = net.Add(scores, self._weight(keys if is_fixed(keys) else 1))
            else:
                scores = net.node(step, scores, *[1.5] * (step != "Tanh"))
        weights = net.Softmax(scores, axis=rng.choice([-1, -1, -1, rank - 1, -2]))
        miss = rng.choice([None] * 4 + ["scaled", "transposed", "shared"])
        if miss == "scaled":
            weights = net.Mul(weights, weights)
        if miss == "transposed":
            weights = net.Transpose(weights, perm=perm)
        return [net.MatMul(weights, v)] + [weights] * (miss == "shared")

    @on_floats(3, 3)
    def _recurrent(self, x):
        rng, (_, batch, width) = self.rng, x.shape
        if not is_fixed(width):
            return None
        op, gates = rng.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
        direction = rng.choice(["forward", "forward", "reverse", "bidirectional"])
        ways, hidden = 1 + (direction == "bidirectional"), rng.choice(SIZES)
        operands = [self._weight(ways, gates * hidden, n, scale=0.5 / n) for n in (width, hidden)]
        operands += [self._optional(ways, 2 * gates * hidden), None]
        for _ in range(1 + (op == "LSTM")):
            operands.append(self._optional(ways, batch, hidden) if is_fixed(batch) else None)
        if op == "LSTM":
            operands.append(self._optional(ways, 3 * hidden))
        more = self._maybe(linear_before_reset=[1]) if op == "GRU" else {}
        more |= {"hidden_size": hidden, "direction": direction}
        return self.net.node(op, x.name, *operands, outputs=2 + (op == "LSTM"), **more)

    # Indexing.

    def _top_k(self, x):
        axis = x.shape and self._signed_axis(x)
        if not x.shape or not is_fixed(x.shape[axis]):
            return None
        k, more = self.rng.randint(1, x.shape[axis]), self._maybe(largest=[0, 1])
        return self.net.TopK(x.name, [k], axis=axis, outputs=2, **more)[: 1 if x.noise else 2]

    def _reduction_of_updates(self, x):
        known = ["none"] + ["add", "mul"] * (self.net.opset >= 16 and x.dtype.kind != "b")
        kind = self.rng.choice(known + ["max", "min"] * (len(known) > 1 and self.net.opset >= 18))
        if kind in ("add", "mul"):
            self._rounds(x.dtype)
        return {} if kind == "none" else {"reduction": kind}

    def _elements(self, x):
        net, rng = self.net, self.rng
        if not x.shape or not is_fixed(x.shape[axis := self._signed_axis(x)]):
            return None
        size, more = x.shape[axis], self._reduction_of_updates(x)
        shape = [n if is_fixed(n) else 1 for n in x.shape]
        order = np.argsort(net.rng.random(shape), axis)
        indices = order.take(range(rng.randint(1, size)), axis)
        gathers = rng.random() < 0.4
        if more or gathers:  # otherwise an index may not repeat
            indices = net.rng.integers(0, size, indices.shape)
        indices = self._index(indices - size * net.rng.integers(0, 2, indices.shape))
        if not is_fixed(*x.shape):
            others = [int(i != axis % len(shape)) for i in range(len(shape))]
            indices = net.Expand(indices, net.Where(np.array(others, bool), net.Shape(x.name), 1))
        picked = net.GatherElements(x.name, indices, axis=axis)
        if gathers:
            return picked
        updates = net.Not(picked) if x.dtype.kind == "b" else net.Sub(self._number(x, 1), picked)
        self._rounds(x.dtype)
        return net.ScatterElements(x.name, indices, updates, axis=axis, **more)

    def _slices(self, x):
        net, rng = self.net, self.rng
        depth = x.shape and rng.randint(1, len(x.shape))
        if not x.shape or not is_fixed(*x.shape[:depth]):
            return None
        if rng.random() < 0.4:
            batch = rng.randrange(depth)
            sizes = np.array(x.shape[batch:depth])
            shape = (*x.shape[:batch], *rng.choice([[], [3], [2, 2]]), len(sizes))
            indices = self._index(net.rng.integers(-sizes, sizes, shape))
            return net.GatherND(x.name, indices, batch_dims=batch)
        if not is_fixed(*x.shape):
            return None
        places, more = int(np.prod(x.shape[:depth])), self._reduction_of_updates(x)
        flat = net.rng.choice(places, rng.randint(1, min(places, 5)), replace=bool(more))
        indices = np.stack(np.unravel_index(flat, x.shape[:depth]), -1)
        updates = net.input([len(flat), *x.shape[depth:]], x.dtype)
        return net.ScatterND(x.name, self._index(indices), updates, **more)

    def _triangle(self, x):
        k = self.rng.choice([None, 0, 1, -2, 30, self.net.input([], "int64")])
        return len(x.shape) > 1 and self.net.Trilu(x.name, k, **self._maybe(upper=[0, 1]))

    def _one_hot(self, x):
        if x.noise:
            return None
        indices = self.net.cast(self._clipped(x, -7 * (x.dtype.kind != "u"), 7), "int64")
        axis = self.rng.randint(-1, len(x.shape))
        return self.net.OneHot(indices, self.rng.randint(2, 6), [-1.0, 2.0], axis=axis)

    def _non_zero(self, x):
        if x.noise or not x.shape:
            return None
        test = x.name if x.dtype.kind == "b" else self.net.Greater(x.name, self._number(x, 1))
        places = self.net.NonZero(test)
        if self.rng.random() < 0.5:
            return places
        return self.net.GatherND(x.name, self.net.Transpose(places))

    def _compress(self, x):
        if not x.shape or not is_fixed(size := x.shape[axis := self._signed_axis(x)]):
            return None
        keep = self.net.input([self.rng.choice([size, size, max(size - 1, 1)])], "bool")
        return self.net.Compress(x.name, keep, axis=axis)

    def _range(self, x):
        net = self.net
        if not x.shape or x.dtype.kind not in "fi":
            return None
        size, step = net.Gather(net.Shape(x.name), -1), self.rng.choice([1, 2, -1])
        start = self.rng.choice([0, 3, net.input([], "int64")])
        ramp = net.Range(start, net.Add(net.Mul(size, step), start), step)
        self._rounds(x.dtype)
        return net.Add(x.name, net.cast(ramp, x.dtype))

    def _split(self, x):
        if not x.shape or not is_fixed(size := x.shape[axis := self._signed_axis(x)]) or size < 2:
            return None
        if self.rng.random() < 0.3:
            return self.net.Split(x.name, axis=axis, num_outputs=2, outputs=2)
        cut = self.rng.randrange(1, size)
        return self.net.Split(x.name, [cut, size - cut], axis=axis, outputs=2)

    def _blocks(self, x):
        if len(x.shape) != 4:
            return None
        if is_fixed(x.shape[1]) and x.shape[1] % 4 == 0:
            return self.net.DepthToSpace(x.name, blocksize=2, **self._maybe(mode=["DCR", "CRD"]))
        even = is_fixed(*x.shape[2:]) and x.shape[2] % 2 == x.shape[3] % 2 == 0
        return even and self.net.SpaceToDepth(x.name, blocksize=2)

    # Images.

    @on_floats(3, 4)
    def _resize(self, x):
        rng, spatial = self.rng, x.shape[2:]
        mode = rng.choice(["nearest", "linear", "cubic"][: len(x.shape) - 1])
        transforms = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
        more = self._maybe(coordinate_transformation_mode=transforms)
        if mode == "nearest":
            more |= self._maybe(nearest_mode=["floor", "ceil", "round_prefer_ceil"])
        if mode == "cubic":
            more |= self._maybe(cubic_coeff_a=[-0.5], exclude_outside=[1])
        # The reference evaluator takes long over each element.
        if not is_fixed(x.shape[1]) or np.prod([n if is_fixed(n) else 9 for n in x.shape]) > 400:
            return None
        if is_fixed(*x.shape) and rng.random() < 0.5:
            sizes = [*x.shape[:2], *(rng.randint(1, 2 * n + 1) for n in spatial)]
            return self.net.Resize(x.name, None, None, sizes, mode=mode, **more)
        factors = [[1.0, 2.0, 1.5] + [0.5, 0.75] * (is_fixed(n) and n > 1) for n in spatial]
        scales = [1.0, 1.0, *map(rng.choice, factors)]
        return self.net.Resize(x.name, None, scales, mode=mode, **more)

    def _windows(self, x):
        """Attributes under which a window fits, whatever an open size is."""
        rng, rank = self.rng, len(x.shape) - 2
        kernel, dilations = rng.choices([1, 2, 3, 3], k=rank), rng.choices([1, 1, 1, 2], k=rank)
        more = {"kernel_shape": kernel, "strides": rng.choices([1, 1, 2, 3], k=rank)}
        if max(dilations) > 1:
            more["dilations"] = dilations
        elif rng.random() < 0.25:
            return more | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER"])}
        pads = [rng.randrange(k) for k in kernel * 2]
        for i, size in enumerate(x.shape[2:]):
            span, least = (kernel[i] - 1) * dilations[i] + 1, size if is_fixed(size) else 1
            if least + pads[i] + pads[i + rank] < span or least < dilations[i]:
                return None
        return more | {"pads": pads}

    @on_floats(3)
    def _convolve(self, x):
        rng, channels, more = self.rng, x.shape[1], self._windows(x)
        if not more or not is_fixed(channels):
            return None
        groups, each, kernel = self._divisor(channels), rng.choice([1, 2, 5]), more["kernel_shape"]
        groups = rng.choice([1, groups])
        scale, bias = (channels // groups * np.prod(kernel)) ** -0.5, self._optional(groups * each)
        if rng.random() < 0.4:
            weights = self._weight(groups * each, channels // groups, *kernel, scale=scale)
            return self.net.Conv(x.name, weights, bias, group=groups, **more)
        if "pads" in more:
            more["output_padding"] = [rng.randrange(step) for step in more["strides"]]
            more["pads"] = [
                min(n, (k - 1) // 2) for n, k in zip(more["pads"], kernel * 2, strict=True)
            ]
        weights = self._weight(channels, each, *kernel, scale=scale)
        return self.net.ConvTranspose(x.name, weights, bias, group=groups, **more)

    @on_floats(3)
    def _pool(self, x):
        op = self.rng.choice(["Max", "Max", "Average", "Average", "Lp", "Global"])
        if op == "Global":
            op = self.rng.choice(["GlobalMaxPool", "GlobalAveragePool"])
            return is_fixed(*x.shape[2:]) and self.net.node(op, x.name)
        if not (more := self._windows(x)):
            return None
        if "pads" in more:
            more |= self._maybe(ceil_mode=[1])
        if op == "Average":
            more |= self._maybe(count_include_pad=[1])
        return self.net.node(f"{op}Pool", x.name, **more)

    # Control flow.

    def _body(self, inputs, build):
        """A subgraph. Inputs are (dtype, rank), and `build` gives (name, dtype, rank) results."""
        net, start = self.net, len(self.net.nodes)
        self._bodies += 1
        prefix = f"b{self._bodies}_"
        names = [f"{prefix}in{i}" for i in range(len(inputs))]
        results = build(*names)
        nodes = net.nodes[start:]
        del net.nodes[start:]
        own = {name: prefix + name for node in nodes for name in node.output}
        for node in nodes:
            node.input[:] = [own.get(name, name) for name in node.input]
            node.output[:] = [own[name] for name in node.output]
        inputs = [self._value(name, *kind) for name, kind in zip(names, inputs, strict=True)]
        outputs = [self._value(own[name], *kind) for name, *kind in results]
        return helper.make_graph(nodes, prefix, inputs, outputs)

    def _step(self, state, other):
        op = self.rng.choice(["Add", "Sub", "Max"])
        squash = self.rng.choice(["Tanh", "Sigmoid", "Softsign"])
        return self.net.node(squash, self.net.node(op, state, other))

    @on_floats()
    def _if(self, x):
        net, kind = self.net, (x.dtype, len(x.shape))
        other, grows = self._partner(x), x.shape and self.rng.random() < 0.3
        test = self.rng.choice(["input", "input", "size", "constant"])
        if test == "input":
            condition = net.input([], "bool")
        else:
            condition = net.Greater(net.Size(x.name) if test == "size" else 30, 20 + self.seed % 20)

        def otherwise():
            return [(net.Concat(x.name, x.name, axis=0) if grows else net.Neg(x.name), *kind)]

        then = self._body([], lambda: [(self._step(x.name, other), *kind)])
        result = net.If(condition, then_branch=then, else_branch=self._body([], otherwise))
        if grows:  # the size may then be unknown, so it is summed away
            return net.ReduceSum(result, [0])
        return result

    @on_floats(0, 4)
    def _loop(self, x):
        net, rng, kind, other = self.net, self.rng, (x.dtype, len(x.shape)), self._partner(x)
        stacks, stops = rng.random() < 0.5, rng.random() < 0.4
        count = rng.randint(1, 4)
        if rng.random() < 0.5:
            count = net.Clip(net.input([], "int64"), int(stacks), 4)

        def build(i, going, state):
            going = net.Less(i, 2) if stops else net.Identity(going)
            state = self._step(net.Mul(state, 0.5), net.Add(other, net.cast(i, "float32")))
            return [(going, "bool", 0), (state, *kind)] + [(net.Neg(state), *kind)] * stacks

        body = self._body([("int64", 0), ("bool", 0), kind], build)
        return net.Loop(count, True, x.name, body=body, outputs=1 + stacks)

    @on_floats(1)
    def _scan(self, x):
        net, kind = self.net, (x.dtype, len(x.shape) - 1)
        axis = self.rng.choice([0, self._axis(x)])
        if not is_fixed(x.shape[axis]) or not self._is_filled(x):  # or ONNX Runtime crashes
            return None

        def build(state, row):
            state = self._step(state, row)
            return [(state, *kind), (net.Mul(state, row), *kind)]

        start = net.Gather(x.name, 0, axis=axis)
        more = self._maybe(scan_input_directions=[[1]], scan_output_axes=[[self._axis(x)]])
        more |= {"scan_input_axes": [axis], "body": self._body([kind, kind], build)}
        return net.Scan(start, x.name, num_scan_inputs=1, outputs=2, **more)[::-1]
