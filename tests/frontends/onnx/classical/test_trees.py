"""Tree ensembles, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, ModelError
from tests.helpers.checks import assert_close, assert_identical, only, onnxruntime_of
from tests.helpers.classical import MODES, VALUES, check, random_forest, random_rows, single
from tests.helpers.nets import graph_of

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
SHAPES = {
    "one target": (1, lambda tree: [0]),
    "a target for each tree": (3, lambda tree: [tree % 3]),
    "all targets": (5, lambda tree: range(5)),
    "one target twice": (1, lambda tree: [0, 0]),
    "some targets twice": (2, lambda tree: [0, 1, 0]),
    "some targets": (3, lambda tree: [tree % 2, 2]),
}


def regressor(rng, shape="one target", dtype="float32", forest=None, **attributes):
    targets, targets_of = SHAPES[shape]
    attributes = random_forest(rng, "target", targets_of, **forest or {}) | attributes
    return single("TreeEnsembleRegressor", (["n", 5], dtype), n_targets=targets, **attributes)


def kernels_of(model):
    return {node.op for node in graph_of(model).nodes if node.op.endswith("_trees")}


@pytest.mark.parametrize("shape", ["a target for each tree", "all targets"])
def test_both_kernels_on_every_vector_width(shape, width):
    rng = np.random.default_rng(0)
    model = regressor(rng, shape, forest={"trees": 200 if "each" in shape else 70, "leaves": 70})
    assert kernels_of(model) == {"walk_trees", "sweep_trees"}
    compiled, oracle = kernweave.compile(model, threads=3, target=width), onnxruntime_of(model)
    x = random_rows(rng, 333)
    whole = compiled(x0=x)
    assert_close(whole, oracle({"x0": x}))
    for count in (0, 1, 7, 31, 32, 129):
        assert_close(compiled(x0=x[:count]), {name: y[:count] for name, y in whole.items()})


@pytest.mark.parametrize(
    ("shape", "dtype"), [("one target", "float32"), ("all targets", "float64")]
)
def test_deep_trees_for_any_number_of_rows_and_threads(shape, dtype):
    rng = np.random.default_rng(1)
    model = regressor(rng, shape, dtype, {"trees": 9, "leaves": 900})
    assert kernels_of(model) == {"walk_trees"}
    x = random_rows(rng, 2100, dtype=dtype)
    compiled = check(model, x[:1], x[:200], x)
    assert_identical(kernweave.compile(model, threads=5)(x0=x), compiled(x0=x))


@pytest.mark.parametrize("rows", [3, 64])
def test_a_fixed_number_of_rows(rows):
    rng = np.random.default_rng(rows)
    model, feeds = regressor(rng), {"x0": random_rows(rng, rows)}
    assert_close(kernweave.compile(model, {"n": rows}).run(feeds), onnxruntime_of(model)(feeds))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_mode(mode, dtype):
    rng = np.random.default_rng(2)
    model = regressor(rng, dtype=dtype, forest={"modes": [mode], "trees": 20})
    check(
        model, random_rows(rng, 5, dtype=dtype), random_rows(rng, 99, dtype=dtype), compiled=False
    )


def test_thresholds_of_double_precision_and_of_nan():
    rng = np.random.default_rng(3)
    forest = random_forest(rng, "target", lambda tree: [0], trees=30)
    thresholds = np.array(forest.pop("nodes_values")) * (1 + 1e-12)
    thresholds[::7] = np.nan
    forest["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    model = single("TreeEnsembleRegressor", (["n", 5], "float64"), n_targets=1, **forest)
    check(model, random_rows(rng, 99, dtype="float64"), compiled=False)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_and_transforms(shape, aggregate):
    rng = np.random.default_rng(4)
    for transform in TRANSFORMS:
        base = {"base_values": rng.random(SHAPES[shape][0]).tolist()} if transform < "P" else {}
        how = {"aggregate_function": aggregate, "post_transform": transform, **base}
        compiled = (shape, aggregate, transform) == ("some targets", "MIN", "NONE")
        check(
            regressor(rng, shape, **how),
            random_rows(rng, 3),
            random_rows(rng, 40),
            compiled=compiled,
        )


def test_probit():
    rng = np.random.default_rng(5)
    model = regressor(
        rng, forest={"least": 0}, aggregate_function="AVERAGE", post_transform="PROBIT"
    )
    check(model, random_rows(rng, 40), compiled=False, tolerance=1e-3)


def classifier(rng, labels, targets_of, least, dtype="float32", **attributes):
    forest = random_forest(rng, "class", targets_of, trees=3, least=least)
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    attributes |= forest | {f"classlabels_{kind}": labels}
    return single("TreeEnsembleClassifier", (["n", 5], dtype), outputs=2, **attributes)


@pytest.mark.parametrize("weighted", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("base", [[], [-0.9], [-0.7, 0.2]], ids=str)
@pytest.mark.parametrize("least", [0, -1])
def test_two_classes(weighted, base, least):
    rng = np.random.default_rng(6)
    for transform in TRANSFORMS:
        how = {"post_transform": transform} | ({"base_values": base} if base else {})
        # With weights for both classes, ONNX Runtime gives 0 or 1 whatever the integer labels are.
        for labels in (["no", "yes"], [7, 3] if len(weighted) == 1 else [0, 1]):
            model = classifier(rng, labels, lambda tree: weighted, least, **how)
            check(model, random_rows(rng, 30), compiled=False)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32"])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.3, -0.5, 0.0]}], ids=len)
def test_several_classes_of_which_some_may_have_no_weight(dtype, base):
    rng = np.random.default_rng(7)
    for targets_of in (lambda tree: [tree], lambda tree: range(4), lambda tree: [rng.integers(4)]):
        model = classifier(
            rng, [5, 1, 9, 2], targets_of, -3, dtype, post_transform="SOFTMAX", **base
        )
        check(model, random_rows(rng, 50, dtype=dtype), compiled=False)


def chain(true, false, **changes):
    """A tree whose node n has the given children. Nodes 3 and 4 are leaves."""
    attributes = {
        "nodes_treeids": [0] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4],
        "nodes_featureids": [0, 0, 1, 0, 0],
        "nodes_modes": ["BRANCH_EQ"] * 3 + ["LEAF"] * 2,
        "nodes_values": [1.0, 2.0, 3.0, 0.0, 0.0],
        "nodes_truenodeids": [*true, 0, 0],
        "nodes_falsenodeids": [*false, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [3, 4],
        "target_ids": [0, 0],
        "target_weights": [10.0, 20.0],
    }
    return single(
        "TreeEnsembleRegressor", (["n", "m"], "float32"), n_targets=1, **attributes | changes
    )


def test_branches_that_share_a_subtree():
    """LightGBM's categories are such chains."""
    x = np.array([[1, 3], [2, 3], [2, 0], [5, 3]] * 10, np.float32)
    compiled = kernweave.compile(chain([2, 2, 3], [1, 4, 4]))
    assert only(compiled(x0=x)).ravel().tolist() == [10, 10, 20, 20] * 10
    with pytest.raises(InputError, match="a tree reads feature 1"):
        compiled(x0=x[:, :1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_categories_do_not_each_take_a_key(dtype):
    rng, values = np.random.default_rng(0), [*VALUES, *range(4, 30), np.nan]
    nodes = random_forest(rng, "target", lambda tree: [0], 60, 30, modes=["EQ", "NEQ", "NEQ", "LT"])
    nodes["nodes_values"] = rng.choice(values, len(nodes["nodes_values"])).tolist()
    for n, (mode, child) in enumerate(
        zip(nodes["nodes_modes"], nodes["nodes_falsenodeids"], strict=True)
    ):
        sibling = n - nodes["nodes_nodeids"][n] + child
        if mode == "BRANCH_EQ" and nodes["nodes_modes"][sibling] == mode:
            nodes["nodes_truenodeids"][sibling] = nodes["nodes_truenodeids"][n]
    model = single("TreeEnsembleRegressor", (["n", 5], dtype), n_targets=1, **nodes)
    (walk,) = (x for x in graph_of(model).nodes if x.op == "walk_trees")
    assert walk.inputs[0].shape[1] <= 2 * 5 + 1
    check(model, rng.choice(values, (300, 5)).astype(dtype), compiled=dtype == "float32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [2, 0, 3, 0, 0]}, "node 0 of tree 0 lies on or below a cycle"),
        ({"nodes_truenodeids": [2, 2, 2, 0, 0]}, "node 2 of tree 0 lies on or below a cycle"),
        (
            {"nodes_truenodeids": [2, 9, 3, 0, 0]},
            "node 1 of tree 0 has a child that does not exist",
        ),
        ({"nodes_falsenodeids": [1, 4, -1, 0, 0]}, "node 2 of tree 0 has a child that does not"),
        ({"nodes_treeids": [0, 0, 0, 0, 1]}, "node 4 of tree 0, which does not exist"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "node 1 of tree 0 reads feature -1"),
        ({"nodes_featureids": [0, 2**40, 0, 0, 0]}, "node 1 of tree 0 reads feature 1099"),
        ({"nodes_nodeids": [0, 1, 1, 3, 4]}, "node 1 of tree 0 is listed twice"),
        ({"nodes_nodeids": [0, 1, 2, 3, 2**62]}, "has an id out of range"),
        ({"nodes_modes": ["BRANCH_EQ", "x", "LEAF", "LEAF", "LEAF"]}, "node 1 .* unknown mode"),
        ({"nodes_values": [1.0]}, "must have one length"),
        ({"nodes_values": ["a"] * 5}, "'nodes_values' is STRINGS"),
        ({"target_ids": [0, 1]}, "node 4 of tree 0 has a weight for target 1"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
    ],
)
def test_a_malformed_tree_is_named(changes, message):
    with pytest.raises(ModelError, match=f"TreeEnsembleRegressor.*{message}"):
        graph_of(chain([2, 2, 3], [1, 4, 4], **changes))


def test_links_that_need_more_than_32_bits():
    """Half of a link of 32 bits cannot span a level of 2**16 nodes."""
    branches, rng = np.arange(2**16 - 1), np.random.default_rng(8)
    ids, leaves, zeros = np.arange(2**17 - 1), np.arange(2**16 - 1, 2**17 - 1), [0] * 2**16
    model = single(
        "TreeEnsembleRegressor",
        (["n", 2**16], "float32"),
        n_targets=1,
        nodes_treeids=[0] * len(ids),
        nodes_nodeids=ids.tolist(),
        nodes_featureids=branches.tolist() + zeros,
        nodes_modes=[b"BRANCH_LT"] * len(branches) + [b"LEAF"] * len(leaves),
        nodes_values=[0.5] * len(ids),
        nodes_truenodeids=(2 * branches + 1).tolist() + zeros,
        nodes_falsenodeids=(2 * branches + 2).tolist() + zeros,
        target_treeids=zeros,
        target_nodeids=leaves.tolist(),
        target_ids=zeros,
        target_weights=leaves.astype(float).tolist(),
    )
    (walk,) = (node for node in graph_of(model).nodes if node.op == "walk_trees")
    assert walk.inputs[1].dtype == np.uint64
    check(model, rng.random((9, 2**16), np.float32))


def indexed(rng, dtype, **changes):
    """Two full trees of seven branches in TreeEnsemble's form, with every mode."""
    children = np.arange(14) % 7 * 2 + [[1], [2]]
    are_leaves, tree = children >= 7, np.arange(14) // 7
    ids = np.where(are_leaves, children - 7 + 8 * tree, children + 7 * tree)
    tensors = {
        "nodes_modes": np.array([6, 0, 1, 2, 3, 4, 5, 3, 6, 6, 0, 0, 1, 2], np.uint8),
        "nodes_splits": rng.choice(VALUES, 14).astype(dtype),
        "membership_values": np.array([1, 2, -1, np.nan, 3, np.nan, 0, 2, np.nan], dtype),
        "leaf_weights": rng.standard_normal(16).astype(dtype),
    }
    attributes = {name: numpy_helper.from_array(x) for name, x in tensors.items()} | {
        "tree_roots": [0, 7],
        "nodes_featureids": rng.integers(0, 5, 14).tolist(),
        "nodes_truenodeids": ids[0].tolist(),
        "nodes_falsenodeids": ids[1].tolist(),
        "nodes_trueleafs": are_leaves[0].astype(int).tolist(),
        "nodes_falseleafs": are_leaves[1].astype(int).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 14).tolist(),
        "leaf_targetids": rng.integers(0, 3, 16).tolist(),
    }
    return single("TreeEnsemble", (["n", 5], dtype), version=5, n_targets=3, **attributes | changes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aggregate", range(4))
def test_the_indexed_form(dtype, aggregate):
    rng = np.random.default_rng(aggregate)
    model = indexed(rng, dtype, aggregate_function=aggregate, post_transform=aggregate // 3 * 3)
    check(model, random_rows(rng, 200, dtype=dtype), compiled=False)


def test_the_indexed_form_numbers_its_transforms_as_the_standard_does():
    """ONNX Runtime swaps these two."""
    feeds = {"x0": random_rows(np.random.default_rng(0), 9)}
    models = (indexed(np.random.default_rng(0), "float32", post_transform=n) for n in range(3))
    raw, softmax, logistic = (only(interpret(graph_of(model), feeds)) for model in models)
    np.testing.assert_allclose(softmax, np.exp(raw) / np.exp(raw).sum(1, keepdims=True), 1e-5)
    np.testing.assert_allclose(logistic, 1 / (1 + np.exp(-raw)), 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tree_roots": [0, 14]}, "the root of tree 1 does not exist"),
        ({"nodes_trueleafs": [0] * 14}, "has a child that does not exist"),
        ({"nodes_truenodeids": [0] * 14}, "cycle"),
        ({"membership_values": numpy_helper.from_array(np.float32([1]))}, "needs a set for each"),
    ],
)
def test_a_malformed_indexed_tree(changes, message):
    with pytest.raises(ModelError, match=message):
        graph_of(indexed(np.random.default_rng(0), "float32", **changes))


def test_trees_that_are_single_leaves():
    rng = np.random.default_rng(9)
    model, feeds = regressor(rng, forest={"leaves": 1}), {"x0": random_rows(rng, 30)}
    assert_close(check(model, feeds).run(feeds), interpret(graph_of(model), feeds))
