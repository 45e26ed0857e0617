"""Every AKG op, in descriptions written here, against the NumPy reference."""

import numpy as np
import pytest

from benchmarks.akg.kernel import NZ
from tests.helpers.descriptions import Builder, check, constant, whole_numbers

FLOATS = ("float32", "float16")
COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic(dtype):
    b = Builder()
    x, y = b.input("x", [5, 37], dtype), b.input("y", [5, 1], dtype)
    positive = b.input("positive", [37], dtype)
    for name in ("Abs", "Neg", "Exp", "Tanh", "ZerosLike"):
        b.op(name, x)
    for name in ("Log", "Sqrt", "Rsqrt", "Reciprocal"):
        b.op(name, positive)
    for name in ("Add", "TensorAdd", "Sub", "Mul", "Maximum", "Minimum"):
        b.op(name, y, x)
        b.op(name, 0.3, x)
    b.op("Add", [x, y])
    b.op("AddN", [x, x, b.op("Mul", x, x)])
    b.op("RealDiv", y, positive)
    b.op("RealDiv", x, 3.0)
    b.op("Pow", positive, y)
    b.op("Pow", 0.9, x)
    for exponent in (0.0, 1.0, 2.0, 3.0):
        b.op("Pow", x, exponent)
    for exponent in (-1.0, 0.5, -0.5, 1.7):
        b.op("Pow", positive, exponent)
    check(b.finish())


@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_and_nans(dtype):
    b = Builder()
    x, y = b.input("x", [7, 1], dtype), b.input("y", [7], dtype)
    for name in ("IsInf", "IsNan", "Abs", "Exp", "Log", "Sqrt", "Rsqrt", "Tanh", "ZerosLike"):
        b.op(name, x)
    for name in ("Add", "Mul", "RealDiv", "Maximum", "Minimum", *COMPARISONS):
        b.op(name, x, y)
    b.op("Mul", x, 0.0)
    b.op("ReduceMax", y, axis=[0], keep_dims=False)
    values = np.array([0, 1, -2, np.inf, -np.inf, np.nan, 65504], dtype)
    check(b.finish(), {"x": values[:, None], "y": values})


def test_float16_is_rounded_after_each_op_but_sums_in_float32():
    b = Builder()
    x, ones = b.input("x", [33], "float16"), b.input("ones", [1, 5000], "float16")
    lost = b.op("Sub", b.op("Add", x, 2048.0), 2048.0)
    overflowed = b.op("RealDiv", b.op("Mul", b.op("Add", x, 2.0), 60000.0), 60000.0)
    narrowed = b.cast(b.cast(b.op("Add", b.cast(x, "float32"), 2048.0), "float16"), "float32")
    total = b.sum(ones, [1])
    product = b.op("MatMul", ones, ones, transpose_a=False, transpose_b=True, dst_type="float16")
    feeds = {"x": np.full(33, 0.5, np.float16), "ones": np.ones((1, 5000), np.float16)}
    got = check(b.finish(), feeds, exact=True)
    results = (lost, overflowed, narrowed, total, product)
    assert [float(got[t["tensor_name"]].max()) for t in results] == [0, np.inf, 2048, 5000, 5000]


def test_comparisons_logic_and_select(rng):
    b = Builder()
    x, y, n = b.input("x", [9, 21]), b.input("y", [21]), b.input("n", [9, 21], "int32")
    masks = [b.op(name, x, y) for name in COMPARISONS]
    for name in COMPARISONS:
        b.op(name, n, 1)
        b.op("Select", b.op(name, x, 1.0, dtype="float32"), x, y)
    b.op("LogicalAnd", masks[1], b.op("LogicalNot", masks[2]))
    b.op("LogicalOr", masks[0], masks[4])
    b.op("Select", masks[2], 1.0, x)
    b.op("Select", masks[3], n, 7)
    b.op("Select", x, y, -1.0)  # negative numbers are true as well
    check(b.finish(), whole_numbers(b.finish(), rng, 2), exact=True)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_integers_wrap(dtype, rng):
    b = Builder()
    x, y = b.input("x", [3, 19], dtype), b.input("y", [19], dtype)
    for name in ("Add", "Sub", "Mul", "Maximum", "Minimum", "Less", "GreaterEqual"):
        b.op(name, x, y)
    b.op("Add", x, int(np.iinfo(dtype).max))
    b.sum(x, [1])
    b.op("ReduceMax", x, axis=[0], keep_dims=False)
    for other in ("float32", "int32", "int64", "uint32", "bool"):
        b.cast(x, other)
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, (4, 19), dtype)
    check(b.finish(), {"x": values[:3], "y": values[3]}, exact=True)


def test_casts():
    b, dtypes = Builder(), (*FLOATS, "bool", "int32", "int64")
    for source in dtypes:
        x = b.input(source, [43], source)
        for dtype in dtypes:
            b.cast(x, dtype)
    check(b.finish())


def test_complex_numbers():
    b = Builder()
    z, w = b.input("z", [6, 11], "complex64"), b.input("w", [11], "complex64")
    real, imaginary = b.op("CReal", z), b.op("CImag", z)
    b.op("Complex", imaginary, real, dtype="complex64")
    b.op("Complex", [real, real], dtype="complex64")
    for name in ("Add", "Sub", "Mul", "RealDiv"):
        b.op("CImag", b.op(name, z, w))
    b.op("Neg", z)
    b.op("Transpose", z, perm=[1, 0])
    b.op("Reshape", z, to=[66])
    b.op("Concat", [z, z], axis=-1)
    b.op("Gather", z, b.input("indices", [3], "int32"), axis=-1)
    b.op("Select", b.input("mask", [6, 1], "bool"), z, w)
    b.sum(z, [-1])
    b.op("Assign", b.input("kept", [6, 11], "complex64"), b.op("Mul", z, z))
    check(b.finish())


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
def test_movement(dtype):
    b = Builder()
    x, y = b.input("x", [3, 5, 18], dtype), b.input("y", [3, 1, 18], dtype)
    b.op("Reshape", x, to=[15, 18])
    b.op("Reshape", x, to=[9, 30], shape=[-1, 30])
    b.op("EquivFormat", x, to=[270], shape=[270])
    b.op("EquivFormat", constant(3, dtype), to=[1], shape=[1])
    b.op("BroadcastTo", y, to=[2, 3, 4, 18], shape=[2, 3, 4, 18])
    b.op("BroadcastTo", constant(7, dtype), to=[4, 9], shape=[4, 9])
    for perm in ([2, 0, 1], [1, 0, 2], [0, 2, 1]):
        b.op("Transpose", x, perm=perm)
    b.op("Tile", y, multiples=[2, 3, 2])
    b.op("Tile", y, multiples=[2, 1, 1, 1])
    b.op("Concat", [x, y, x], axis=1)
    b.op("Concat", x, x, axis=-1)
    padded = b.op("PadAkg", x, head=[0, 2, 1], tail=[1, 0, 13], pad_val=5)
    b.op("UnPadAkg", padded, tail=[0, 3, 7])
    for axis in (0, 1, -1):
        b.op("Gather", x, b.input(f"indices{axis}", [2, 7], "int32"), axis=axis)
    b.op("Gather", x, b.input("long", [20], "int64"), axis=2)
    check(b.finish())


def test_one_hot():
    b = Builder()
    indices = b.input("indices", [2, 3], "int32")
    for axis, dtype in ((-1, "float32"), (0, "float16"), (1, "int32")):
        on, off = constant(5, dtype), constant(-1, dtype)
        b.op("OneHot", indices, on, off, dtype=dtype, depth=4, axis=axis)
    on, off = b.input("on", [1]), b.input("off", [])
    b.op("OneHot", indices, on, off, dtype="float32", depth=19, axis=-1)
    got = check(b.finish(), {"indices": np.array([[0, 3, 1], [-1, 4, 2]], np.int32)})
    assert got["OneHot_0"][1].tolist() == [[-1] * 4, [-1] * 4, [-1, -1, 5, -1]]


def test_strided_slices():
    values = np.arange(6 * 7 * 20, dtype=np.float32).reshape(6, 7, 20)
    cases = [
        (np.s_[1:5, 0:7:2, 3:99:5], [1, 0, 3], [5, 7, 99], [1, 2, 5], {}),
        (np.s_[-4:-1], [-4], [-1], [1], {}),
        (np.s_[5:0:-2, ::-1], [5, 0], [0, 0], [-2, -1], {"begin_mask": 2, "end_mask": 2}),
        (np.s_[:4, 2:], [3, 2], [4, 3], [1, 1], {"begin_mask": 1, "end_mask": 2}),
        (np.s_[1:3, -1], [1, -1], [3, 0], [1, 1], {"shrink_axis_mask": 2}),
        (np.s_[..., 2:9], [0, 2], [0, 9], [1, 1], {"ellipsis_mask": 1}),
        (np.s_[1:3, None, 4:6], [1, 0, 4], [3, 0, 6], [1, 1, 1], {"new_axis_mask": 2}),
    ]
    b = Builder()
    x = b.input("x", values.shape)
    for _, begin, end, strides, masks in cases:
        b.op("StridedSlice", x, begin=begin, end=end, strides=strides, **masks)
    got = check(b.finish(), {"x": values})
    for number, (index, *_) in enumerate(cases):
        np.testing.assert_array_equal(got[f"StridedSlice_{number}"], values[index], strict=True)


def test_version_2_passes_attrs_as_constants():
    def whole(value):
        return constant(value, "int64")

    b = Builder()
    x, indices = b.input("x", [4, 6]), b.input("indices", [5], "int32")
    b.op("Reshape", x, whole([2, -1]), to=[2, 12])
    b.op("BroadcastTo", x, whole([3, 4, 6]), to=[3, 4, 6])
    b.op("ReduceSum", x, whole(1), keep_dims=False)
    b.op("ReduceMax", x, whole([0, 1]), keep_dims=True)
    b.op("Transpose", x, whole([1, 0]))
    b.op("Tile", x, whole([2, 3]))
    b.op("Cast", x, whole(42), dtype="float16")  # MindSpore's number for that type
    b.op("Gather", x, indices, whole(1))
    b.op("OneHot", indices, whole(6), constant(1.0), constant(0.0), dtype="float32", axis=-1)
    b.op("StridedSlice", x, whole([1, 0]), whole([3, 6]), whole([1, 2]))
    b.op("StridedSlice", x, whole(1), whole(2), whole(1))
    check(b.finish(version=2))


def test_scalars_keep_their_top_level_shape():
    b = Builder()
    bare, boxed = b.input("bare", []), b.input("boxed", [1])
    product = b.op("Mul", bare | {"shape": [1]}, boxed)
    negated = b.op("Neg", boxed | {"shape": []}, to=[])
    got = check(b.finish(product | {"shape": []}, negated | {"shape": [1]}))
    assert [x.shape for x in got.values()] == [(), (1,), (), (1,)]


def test_a_kernel_may_have_no_inputs():
    b = Builder()
    b.op("BroadcastTo", b.op("Sqrt", b.op("Add", 7.0, 2.0)), to=[3, 50], shape=[3, 50])
    assert (check(b.finish())["BroadcastTo_2"] == 3).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_trans_data_pads_and_crops(dtype):
    b = Builder()
    for shape, plain in (([2, 20, 35], "DefaultFormat"), ([1, 2, 32, 48], "NCHW")):
        x = b.input(plain, shape, dtype)
        packed = b.op("TransData", x, src_format=plain, dst_format=NZ)
        shifted = b.op("Add", packed, 1.0)  # fills the padding, which must not come back
        b.op("TransData", shifted, src_format=NZ, dst_format=plain, output_shape=shape)
    got = check(b.finish())
    values, packed = got["DefaultFormat"], got["TransData_0"]
    m, n = np.indices((20, 35))
    np.testing.assert_array_equal(packed[:, n // 16, m // 16, m % 16, n % 16], values)
    assert np.count_nonzero(packed) == values.size


def test_plain_operands_broadcast_against_the_logical_matrix():
    b = Builder()
    packed = b.op("TransData", b.input("x", [2, 32, 48]), src_format="DefaultFormat", dst_format=NZ)
    shapes = {"row": [2, 1, 48], "column": [2, 32, 1], "each": [2, 1, 1], "vector": [48], "1": [1]}
    back = {"src_format": NZ, "dst_format": "DefaultFormat", "output_shape": [2, 32, 48]}
    results = {}
    for name, shape in shapes.items():
        other = b.input(name, shape)
        results[name] = b.op("TransData", b.op("Sub", other, packed), **back)["tensor_name"]
        b.op("Mul", packed, other)
    got = check(b.finish())
    for name, result in results.items():
        np.testing.assert_array_equal(got[result], got[name] - got["x"], name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "batch"), [("MatMul", []), ("BatchMatMul", [2, 3])])
def test_products(name, batch, dtype):
    b = Builder()
    bias = b.input("bias", [21], dtype)
    for flip_a, flip_b in np.ndindex(2, 2):
        x = b.input(f"x{flip_a}{flip_b}", batch + ([35, 13] if flip_a else [13, 35]), dtype)
        y = b.input(f"y{flip_a}{flip_b}", batch + ([21, 35] if flip_b else [35, 21]), dtype)
        attrs = {"transpose_a": bool(flip_a), "transpose_b": bool(flip_b)}
        result = "float32" if flip_a else dtype
        b.op(name, x, y, *[bias] * flip_b, dtype=result, dst_type=result, **attrs)
    check(b.finish())


@pytest.mark.parametrize(("name", "batch"), [("MatMul", []), ("BatchMatMul", [2])])
def test_fractal_products(name, batch, rng):
    b, results = Builder(), {}
    plain = {
        "x": rng.integers(-3, 4, [*batch, 32, 80]).astype(np.float16),
        "y": rng.integers(-3, 4, [*batch, 80, 48]).astype(np.float16),
    }
    feeds = {"bias": rng.integers(-3, 4, 48).astype(np.float16)}
    bias = b.input("bias", [48], "float16")
    back = {"src_format": NZ, "dst_format": "DefaultFormat", "output_shape": [*batch, 32, 48]}
    for flips in np.ndindex(2, 2):
        operands = []
        for (side, array), flip in zip(plain.items(), flips, strict=True):
            label = f"{side}{flips}"
            feeds[label] = array.mT.copy() if flip else array
            x = b.input(label, feeds[label].shape, "float16")
            operands.append(b.op("TransData", x, src_format="DefaultFormat", dst_format=NZ))
        attrs = {"transpose_a": bool(flips[0]), "transpose_b": bool(flips[1])}
        product = b.op(name, *operands, bias, left_format=NZ, right_format=NZ, **attrs)
        results[flips] = b.op("TransData", product, **back)["tensor_name"]
    got = check(b.finish(), feeds, exact=True)
    for result in results.values():
        np.testing.assert_array_equal(got[result], plain["x"] @ plain["y"] + feeds["bias"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_convolutions(dtype, rng):
    b = Builder()
    x = b.input("x", [2, 11, 14, 5], dtype, "NHWC")
    cases = [([3, 3], [1, 1], [1, 1]), ([3, 2], [2, 3], [1, 1]), ([2, 3], [1, 2], [3, 2])]
    for number, (window, stride, dilation) in enumerate(cases):
        filters = b.input(f"filters{number}", [19, *window, 5], dtype, "NHWC")
        steps = {"stride": [1, 1, *stride], "dilation": [1, 1, *dilation]}
        b.op("Conv2D", x, filters, format="NHWC", pad_list=[0] * 4, **steps)
    got = check(b.finish(), whole_numbers(b.finish(), rng))
    taps = got["x"][1, 2:6:3, 6:11:2]
    assert got["Conv2D_2"][1, 2, 3, 7] == pytest.approx((taps * got["filters2"][7]).sum(), abs=1e-3)


def test_elem_any_looks_for_one_positive_element():
    b = Builder()
    x = b.input("x", [70, 1001])
    b.op("Assign", b.input("flag", [1]), b.op("ElemAny", x, dtype="float32", dst_type="float32"))
    for place in (None, 0, 35_000, -1):
        values = -np.arange(70 * 1001, dtype=np.float32)
        if place is not None:
            values[place] = 0.5
        assert check(b.finish(), {"x": values.reshape(70, 1001)})["flag"] == (place is not None)
