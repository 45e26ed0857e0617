"""Writing AKG kernel descriptions, and comparing compiled ones with the NumPy reference."""

import json

import numpy as np

import kernweave
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import NZ, Kernel, Op
from benchmarks.akg.reference import apply, evaluate

# Ops that move, choose or convert values, for which only one result is right.
EXACT_OPS = {
    *("Abs", "Assign", "BroadcastTo", "CImag", "CReal", "Cast", "Complex", "Concat", "ElemAny"),
    *("EquivFormat", "Gather", "InplaceAssign", "Maximum", "Minimum", "Neg", "OneHot", "PadAkg"),
    *("ReduceMax", "Reshape", "Select", "StridedSlice", "Tile", "TransData", "Transpose"),
    *("UnPadAkg", "ZerosLike"),
}


def constant(value, dtype="float32"):
    shape = [len(value)] if isinstance(value, list) else [1]
    return {"tensor_name": "constant", "shape": shape, "data_type": dtype, "value": value}


class Builder:
    """Tensors are their JSON objects. A result has the shape and type that NumPy gives it."""

    def __init__(self):
        self.inputs, self.ops = [], []

    def input(self, name, shape, dtype="float32", format="DefaultFormat"):
        tensor = {"tensor_name": name, "shape": list(shape), "data_type": dtype, "format": format}
        self.inputs.append(tensor)
        return tensor

    def op(self, name, *operands, to=None, dtype=None, format=None, **attrs):
        """A list of operands is one group, and a number is a constant. `to` is a result's shape."""
        like = next((x["data_type"] for x in operands[::-1] if isinstance(x, dict)), "float32")
        groups = [
            x if isinstance(x, list) else [x if isinstance(x, dict) else constant(x, like)]
            for x in operands
        ]
        flat = [x for group in groups for x in group]
        fractal = name not in ("ReduceSum", "ReduceMax") and NZ in [x.get("format") for x in flat]
        result = {
            "tensor_name": f"{name}_{len(self.ops)}",
            "shape": list(to or []),
            "data_type": dtype or flat[-1 if name == "InplaceAssign" else 0]["data_type"],
            "format": format or attrs.get("dst_format") or (NZ if fractal else "DefaultFormat"),
        }
        entry = {
            "name": name,
            "input_desc": groups,
            "output_desc": [result],
            "attr": [{"name": key, "value": value} for key, value in attrs.items()] or None,
        }
        if to is None:
            op = Op.of(entry)
            with np.errstate(all="ignore"):
                value = np.asarray(apply(op, [np.zeros(x.shape, x.dtype) for x in op.operands]))
            result["shape"] = list(value.shape) or [1]
            if not dtype and (value.dtype == bool or name in ("Select", "CReal", "CImag")):
                result["data_type"] = value.dtype.name
        self.ops.append(entry)
        return result

    def cast(self, x, dtype):
        return self.op("Cast", x, dtype=dtype, dst_type=dtype)

    def sum(self, x, axis, keep_dims=False, **attrs):
        return self.op("ReduceSum", x, axis=axis, keep_dims=keep_dims, **attrs)

    def store(self, destination, value):
        """An InplaceAssign whose result is a placeholder."""
        return self.op("InplaceAssign", destination, value, value, to=[1], fake_output=True)

    def finish(self, *outputs, **fields):
        """The description, sharing nothing. By default every result is an output."""
        description = {
            "op": "Fused_Test",
            "process": "cuda",
            "input_desc": [[x] for x in self.inputs] or None,
            "op_desc": self.ops,
            "output_desc": outputs or [op["output_desc"][0] for op in self.ops],
        }
        return json.loads(json.dumps(description | fields))


def compiled(description, **options):
    return kernweave.compile(json.dumps(description).encode(), **{"threads": 2, **options})


def whole_numbers(description, rng, limit=4):
    """Feeds whose sums and products are exact, in whatever order they are taken."""
    return {
        x.name: np.asarray(rng.integers(-limit, limit + 1, x.shape)).astype(x.dtype)
        for x in Kernel.of(description).inputs
    }


def _inexact(kernel):
    """The tensors that may differ from the reference by rounding."""
    names = set()
    for op in kernel.ops:
        if op.name not in EXACT_OPS or any(x.name in names for x in op.operands):
            names.add(op.result.name)
            if op.name.endswith("Assign"):
                names.update(kernel.views(op.operands[0].name))
    return names


def _assert_near(got, want, name):
    """Each element may be off in proportion to itself plus the typical one, for sums cancel.

    float32 gets 32 epsilons, for a few approximated functions or a long sum. float16 is rounded
    from such a result, so it is nearly always equal, and otherwise a step or two away.
    """
    half = want.dtype == np.float16
    allowed = (2 if half else 32) * float(np.finfo(want.dtype).eps)
    differs = got != want
    if not differs.any():
        return
    typical = np.abs(want[np.isfinite(want)]).sum(dtype=np.float64) / want.size
    found, expected = (x[differs].astype(np.result_type(x, np.float64)) for x in (got, want))
    np.testing.assert_allclose(found, expected, allowed, allowed * typical, err_msg=name)
    if half:
        assert np.count_nonzero(~np.isnan(expected)) <= 2 + want.size // 50, f"{name} is rounded"


def check_model(model, kernel, feeds, exact=False):
    """Compare the outputs, and every input after the call. Returns both, by name."""
    outputs, updated = evaluate(kernel, feeds)
    arrays = {name: array.copy() for name, array in feeds.items()}
    got = model.run(arrays)
    assert list(got) == list(outputs)
    inexact = set() if exact else _inexact(kernel)
    for found, wanted in ((got, outputs), (arrays, {**feeds, **updated})):
        for name, want in wanted.items():
            assert (found[name].dtype, found[name].shape) == (want.dtype, want.shape), name
            if name in inexact and want.dtype.kind in "fc":
                _assert_near(found[name], want, name)
            elif found[name].tobytes() != want.tobytes():
                np.testing.assert_array_equal(found[name], want, name)
    return arrays | got


def check(description, feeds=None, exact=False, **options):
    """Compile and compare. Inputs that `feeds` leaves out are drawn."""
    kernel = Kernel.of(description)
    feeds = make_inputs(kernel) | (feeds or {})
    return check_model(compiled(description, **options), kernel, feeds, exact)
