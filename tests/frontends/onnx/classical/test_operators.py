"""The classical operators other than trees, one at a time, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError
from tests.helpers.classical import check, single, strings, with_map_input
from tests.helpers.nets import graph_of

ROWS = (["n", 4], "float32")
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def numbers(*shape, dtype="float32", seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * 2).astype(dtype)


def listed(count, seed=1):
    return (numbers(count, seed=seed) / 2).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("scores", "labels"), [(1, [4, 2]), (2, ["a", "b"]), (3, [3, 1, 2])])
def test_linear_classifier(scores, labels, transform):
    how = {"classlabels_ints" if isinstance(labels[0], int) else "classlabels_strings": labels}
    how |= {"coefficients": listed(4 * scores), "intercepts": listed(scores)}
    model = single("LinearClassifier", ROWS, outputs=2, post_transform=transform, **how)
    check(model, numbers(20, 4), compiled=False)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(targets, transform):
    how = {"coefficients": listed(4 * targets), "intercepts": listed(targets), "targets": targets}
    check(
        single("LinearRegressor", ROWS, post_transform=transform, **how),
        numbers(5, 4),
        compiled=False,
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_support_vector_machines(kernel, transform):
    how = {"kernel_type": kernel, "kernel_params": [0.1, 0.5, 2.0], "post_transform": transform}
    how["support_vectors"], x = listed(4 * 9), numbers(30, 4)
    for one_class in (0, 1):
        own = {"coefficients": listed(9), "rho": [0.2], "n_supports": 9, "one_class": one_class}
        check(single("SVMRegressor", ROWS, **how, **own), x, compiled=False)
    for counts in ([4, 5], [2, 3, 1, 3]):
        pairs = len(counts) * (len(counts) - 1) // 2
        own = {"coefficients": listed(9 * (len(counts) - 1)), "rho": listed(pairs, 2)}
        own |= {"vectors_per_class": counts, "classlabels_ints": [5, 3, 8, 1][: len(counts)]}
        for odds in ({}, {"prob_a": listed(pairs, 3), "prob_b": listed(pairs, 4)}):
            check(single("SVMClassifier", ROWS, outputs=2, **how, **own, **odds), x, compiled=False)


@pytest.mark.parametrize("classes", [2, 3])
def test_support_vector_machines_with_weights_alone(classes):
    how = {"coefficients": listed(4 * classes), "rho": [0.3], "kernel_params": [0.0] * 3}
    model = single(
        "SVMClassifier", ROWS, outputs=2, classlabels_strings=list("abc"[:classes]), **how
    )
    check(model, numbers(30, 4), compiled=False)
    how["coefficients"] = listed(4)
    check(single("SVMRegressor", ROWS, n_supports=0, **how), numbers(9, 4), compiled=False)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", [(4,), (6, 4)])
def test_scalers_and_normalisers(dtype, shape):
    x = numbers(*shape, dtype=dtype)
    x[0] = 0
    for count in (1, 4):
        how = {"offset": listed(count), "scale": listed(count, 2)}
        check(single("Scaler", (shape, dtype), **how), x, compiled=False)
    for norm in ("MAX", "L1", "L2"):
        check(single("Normalizer", (shape, dtype), norm=norm), x, -abs(x), compiled=False)


def test_imputer_binarizer_and_vectorizer():
    x = np.array([[1, np.nan, 0, 2], [np.nan, 2, 2, 0]], np.float32)
    for replaced, values in ((np.nan, listed(4)), (2.0, [9.0]), (0.0, [8.0, 7.0])):
        how = {"imputed_value_floats": values, "replaced_value_float": replaced}
        check(single("Imputer", ROWS, **how), x, compiled=False)
    whole = numbers(2, 4, dtype="int64")
    how = {"imputed_value_int64s": [5, 6, 7, 8], "replaced_value_int64": 0}
    check(single("Imputer", (["n", 4], "int64"), **how), whole, compiled=False)
    check(single("Binarizer", ROWS, threshold=1.0), np.nan_to_num(x), compiled=False)
    model = single("FeatureVectorizer", ROWS, ROWS, inputdimensions=[3, 6])
    check(model, {"x0": x, "x1": -x}, compiled=False)


@pytest.mark.parametrize("shape", [[4], [3, 4], [2, 3, 4]])
def test_array_feature_extractor(shape):
    model = single("ArrayFeatureExtractor", (shape, "float32"), ([2, 1], "int64"))
    feeds = {"x0": numbers(*shape), "x1": np.array([[3], [0]])}
    if compiled := check(model, feeds, compiled=len(shape) == 2):
        with pytest.raises(InputError, match=r"ArrayFeatureExtractor.*out of range"):
            compiled.run(feeds | {"x1": np.array([[-1], [0]])})


KEYS = {
    "int64s": ([3, -(2**63), 2**40, 7, 3, 2**63 - 1], [3, 7, 8, 2**40, -(2**63), 2**63 - 1, -5]),
    "floats": ([0.5, np.nan, -0.0, 1e30, -2.0], [0.5, np.nan, 0.0, -0.0, 1e30, -2.0, 2.0, np.inf]),
    "strings": (["a", "", "ü", "b", "a"], ["b", "zz", "", "ü", "a", "_Unused"]),
}
DTYPES = {"int64s": np.int64, "floats": np.float32, "strings": object}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("values", KEYS)
def test_label_encoder(keys, values):
    listed_keys, x = KEYS[keys][0][:5], np.array(KEYS[keys][1], DTYPES[keys])
    how = {f"keys_{keys}": listed_keys, f"values_{values}": KEYS[values][0][:5][::-1]}
    model = single("LabelEncoder", (["n"], DTYPES[keys]), version=4, **how)
    check(model, x, compiled=keys == values)


def test_label_encoder_with_tensors_and_in_its_first_form():
    tensors = {
        "keys": np.array([0.1, 0.2]),
        "values": strings(["x", "y"]),
        "default": strings(["?"]),
    }
    how = {f"{name}_tensor": numpy_helper.from_array(x) for name, x in tensors.items()}
    model = single("LabelEncoder", (["n"], "float64"), version=4, **how)
    check(model, np.array([0.2, 0.1, 0.1 + 1e-12]), compiled=False)
    for x in (strings(["b", "q", "a"]), np.array([1, 0, 5, -1])):
        spec, how = (["n"], x.dtype), {"default_int64": 9, "default_string": "none"}
        model = single("LabelEncoder", spec, version=1, classes_strings=["a", "b"], **how)
        check(model, x, compiled=False)
        model = single("CategoryMapper", spec, cats_strings=["a", "b"], cats_int64s=[5, 1], **how)
        check(model, x, compiled=False)


def test_one_hot_encoder():
    model = single("OneHotEncoder", (["n", 2], "float32"), cats_int64s=[0, 5, -1])
    check(model, np.array([[5.7, -1], [0.2, 9], [np.nan, 1e30]], np.float32), compiled=False)
    model = single("OneHotEncoder", (["n"], object), cats_strings=["a", "b"], zeros=0)
    compiled = check(model, strings(["b", "a", "b"]))
    with pytest.raises(InputError, match="OneHotEncoder"):
        compiled(x0=["c"])


def test_dict_vectorizer():
    model = single("DictVectorizer", ROWS, string_vocabulary=["b", "a", "c", "a"])
    model = with_map_input(model, TensorProto.STRING, TensorProto.FLOAT)
    compiled = check(model, {"x0": {"a": 1.5, "unknown": 3.0, "c": -1.0}})
    assert compiled(x0={})["t0"].tolist() == [[0] * 4]
    assert [(x.name, x.dtype, x.shape) for x in compiled.inputs] == [("x0", object, ())]
    for wrong, message in (([1.0], "is a map"), ({1: 1.0}, "keys"), ({"a": "b"}, "map to float32")):
        with pytest.raises(InputError, match=message):
            compiled(x0=wrong)


@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(to, form):
    model = single("CastMap", ROWS, cast_to=to, map_form=form, max_map=5)
    model = with_map_input(model, TensorProto.INT64, TensorProto.FLOAT)
    check(model, {"x0": {3: 2.5, 0: -1.0, 8: 7.0}}, compiled=False)


def test_maps_to_strings():
    """ONNX Runtime cannot be given one from Python."""
    for node, row in (
        (single("DictVectorizer", ROWS, int64_vocabulary=[9, 2]), ["", "4"]),
        (single("CastMap", ROWS, cast_to="TO_INT64"), [7, 4]),
    ):
        graph = graph_of(with_map_input(node, TensorProto.INT64, TensorProto.STRING))
        assert interpret(graph, {"x0": {2: "4", 1: "7"}})["t0"].tolist() == [row]


@pytest.mark.parametrize("labels", [[3, 1], ["c", "a", "b", "d"]])
def test_zip_map(labels):
    how = {"classlabels_int64s" if len(labels) == 2 else "classlabels_strings": labels}
    compiled = check(
        single("ZipMap", (["n", len(labels)], "float32"), **how), numbers(3, len(labels))
    )
    many = {"x0": numbers(50, len(labels))}
    assert compiled.run(many)["t0"] == [dict(zip(labels, row, strict=True)) for row in many["x0"]]
    assert compiled(x0=numbers(0, len(labels))) == {"t0": []}


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    model = single("CDist", ROWS, (["m", 4], "float32"), domain="com.microsoft", metric=metric)
    check(model, {"x0": numbers(5, 4), "x1": numbers(19, 4)}, compiled=False)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    ("shortest", "longest", "skips"), [(1, 1, 0), (1, 3, 2), (2, 3, 1), (3, 3, 0)]
)
def test_ngrams(mode, shortest, longest, skips):
    rng = np.random.default_rng(0)
    pool = [0, 1, 3, *(0, 1, 1, 1, 2, 0), *(0, 1, 2, 1, 1, 1, 3, 2, 0)]
    how = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
    how |= {"ngram_counts": [0, 3, 9], "ngram_indexes": rng.permutation(9).tolist()}
    how |= {"mode": mode, "weights": listed(9), "pool_int64s": pool}
    model = single("TfIdfVectorizer", (["n", "m"], "int64"), domain="", **how)
    rows = [rng.integers(0, 4, shape) for shape in ((3, 60), (2, 1))]
    check(model, *rows, compiled=(mode, skips) == ("TFIDF", 2))


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": listed(7), "targets": 2}, "7 coefficients"),
        ("LinearRegressor", {"coefficients": listed(3)}, "cannot multiply"),
        ("LinearClassifier", {"coefficients": listed(4)}, "no class labels"),
        ("SVMRegressor", {"support_vectors": listed(8), "n_supports": 2}, "coefficients has 0"),
        ("Scaler", {"offset": listed(3), "scale": listed(4)}, "each feature needs an offset"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "each column needs a label"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "must hold strings"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "one length"),
    ],
)
def test_a_malformed_node_is_named(op, attributes, message):
    with pytest.raises(ModelError, match=f"{op}.*{message}"):
        graph_of(single(op, ROWS, **attributes))


def test_a_model_that_is_compiled_as_it_is_called_takes_strings():
    model = single("LabelEncoder", (["n"], object), keys_strings=["a"], values_strings=["b"])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert kernweave.compile(model)(x0=[["a", "c"]])["t0"].tolist() == [["b", "_Unused"]]
