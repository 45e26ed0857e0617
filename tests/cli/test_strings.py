"""The commands, on models with strings and dictionaries."""

import numpy as np
import onnx

from tests.helpers.classical import ML, single, versioned
from tests.helpers.nets import Net


def test_a_classifier_with_string_labels_and_dictionaries(cli):
    net, labels = Net(), {"classlabels_strings": ["left", "right"], **ML}
    fitted = {"coefficients": [-1.0, 1.0], "intercepts": [0.0, 0.0]}
    label, scores = net.LinearClassifier(net.input(["n", 1]), outputs=2, **fitted, **labels)
    onnx.save(versioned(net.model(label, net.ZipMap(scores, **labels))), "m.onnx")
    np.savez("given.npz", x0=np.float32([[2], [-3]]))
    cli("run m.onnx -i given.npz -o results.npz")
    with np.load("results.npz") as results:
        assert [x.tolist() for x in results.values()] == [["right", "left"], [[-2, 2], [3, -3]]]
    assert "agrees with the interpreter" in cli("verify m.onnx -i given.npz")
    assert "holds strings or maps" in cli(
        "export m.onnx --format dispatch -o m.json --shape n=2", 1
    )


def test_strings_from_a_file(cli):
    onnx.save(single("StringSplit", (["n"], object), outputs=2, domain=""), "m.onnx")
    np.savez("given.npz", x0=["a b", "c"])
    cli("run m.onnx -i given.npz -o results.npz")
    with np.load("results.npz") as results:
        assert results["t0"].tolist() == [["a", "b"], ["c", ""]]
    assert "takes strings or maps" in cli("verify m.onnx -i given.npz", 1)
