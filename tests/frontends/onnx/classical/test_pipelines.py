"""Models as skl2onnx and onnxmltools write them, against ONNX Runtime."""

import importlib

import numpy as np
import pytest

from tests.helpers.classical import check, strings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

rng = np.random.default_rng(0)
X = rng.standard_normal((120, 5)).astype(np.float32)
Y = X @ np.arange(5) + np.sin(3 * X[:, 0])
CLASSES = {2: (Y > 0).astype(int), 3: np.array(["low", "mid", "high"])[np.digitize(Y, [-2, 2])]}
FRESH = rng.standard_normal((37, 5)).astype(np.float32)


def sk(path, *arguments, **settings):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"sklearn.{module}"), name)(*arguments, **settings)


def converted(model, sample, **options):
    import skl2onnx

    return skl2onnx.to_onnx(model, sample, target_opset={"": 21, "ai.onnx.ml": 3}, **options)


@pytest.mark.parametrize(
    ("path", "settings", "classes"),
    [
        ("linear_model.LogisticRegression", {}, 3),
        ("svm.LinearSVC", {}, 2),
        ("svm.SVC", {"probability": True, "random_state": 0}, 3),
        ("ensemble.RandomForestClassifier", {"n_estimators": 7, "random_state": 0}, 2),
        ("ensemble.GradientBoostingClassifier", {"n_estimators": 7}, 3),
        ("ensemble.ExtraTreesRegressor", {"n_estimators": 7, "random_state": 0}, 0),
        ("svm.SVR", {"kernel": "poly"}, 0),
    ],
)
def test_estimators(path, settings, classes):
    model = sk(path, **settings).fit(X, CLASSES.get(classes, Y))
    check(converted(model, X), FRESH, FRESH[:1])


def test_neighbours_with_distances():
    model = sk("neighbors.KNeighborsRegressor").fit(X, Y)
    source = converted(model, X, options={"optim": "cdist"})
    assert "CDist" in {node.op_type for node in source.graph.node}
    check(source, FRESH)


def test_a_table_with_columns_of_strings():
    import pandas

    def table(x, cities):
        words = {name: strings(np.resize(cities, len(x))) for name in ("city", "kind")}
        return {"age": np.where(x[:, 1] > 1, np.nan, x[:, 0]), "fare": x[:, 2], **words}

    numeric = sk(
        "pipeline.make_pipeline", sk("impute.SimpleImputer"), sk("preprocessing.StandardScaler")
    )
    filled = sk("impute.SimpleImputer", missing_values="", strategy="constant", fill_value="none")
    one_hot = sk(
        "pipeline.make_pipeline", filled, sk("preprocessing.OneHotEncoder", handle_unknown="ignore")
    )
    ordinal = sk(
        "preprocessing.OrdinalEncoder", handle_unknown="use_encoded_value", unknown_value=-1
    )
    parts = (numeric, ["age", "fare"]), (one_hot, ["city", "kind"]), (ordinal, ["kind"])
    columns = sk("compose.make_column_transformer", *parts)
    frame = pandas.DataFrame(table(X, ["Oslo", "", "Köln"])).astype(
        {"city": object, "kind": object}
    )
    model = sk("pipeline.make_pipeline", columns, sk("linear_model.LogisticRegression"))
    feeds = {name: x[:, None] for name, x in table(FRESH, ["Köln", "Rome", "", "Oslo"]).items()}
    check(converted(model.fit(frame, CLASSES[3]), frame), feeds)


def test_a_text_pipeline():
    from skl2onnx.common.data_types import StringTensorType

    words = ["The", "cat", "sat", "on", "a", "mat,", "dogs", "bark!", "it's", "42"]
    texts = [" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(150)]
    counting = sk("feature_extraction.text.TfidfVectorizer", ngram_range=(1, 2), sublinear_tf=True)
    model = sk("pipeline.make_pipeline", counting, sk("naive_bayes.MultinomialNB"))
    model.fit(texts[:120], CLASSES[3])
    how = {"initial_types": [("text", StringTensorType([None]))]}
    source = converted(model, None, options={id(counting): {"locale": "C.UTF-8"}}, **how)
    check(source, strings([*texts[120:], "", "unseen words"]), strings(["CAT"]), strings(["?"]))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_boosted_forests_with_missing_values(library, classes):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    name = {"lightgbm": "LGBM", "xgboost": "XGB"}[library] + (
        "Classifier" if classes else "Regressor"
    )
    x, fresh = (np.where(rows > 1.2, np.nan, np.round(abs(rows) * 3)) for rows in (X, FRESH))
    y = np.unique(CLASSES[classes], return_inverse=True)[1] if classes else Y
    settings, fitting = {"n_estimators": 9, "n_jobs": 1}, {}
    if library == "lightgbm":
        settings |= {
            "verbose": -1,
            "min_child_samples": 3,
            "min_data_per_group": 2,
            "cat_smooth": 1,
        }
        fitting = {"categorical_feature": [3, 4]}
    model = getattr(importlib.import_module(library), name)(**settings).fit(x, y, **fitting)
    convert = getattr(onnxmltools, f"convert_{library}")
    source = convert(model, initial_types=[("x", FloatTensorType([None, 5]))])
    check(source, fresh, fresh[:1], compiled=classes == 2)
