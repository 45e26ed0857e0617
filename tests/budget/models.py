"""A model in which one layer decides nearly all of the output, with its meaning in NumPy."""

import numpy as np

from tests.helpers.nets import Net

LOUD, QUIET = np.random.default_rng(1).standard_normal((2, 32, 32), np.float32)
FAINT = np.float32(0.01)
MIXTURE = {"loud": "int16", "quiet": "int8"}  # the fastest that has an error below 1e-3


def both_layers(net, x, z, names=("loud", "quiet")):
    loud = net.MatMul(x, LOUD, name=names[0])
    return net.Add(loud, net.MatMul(z, QUIET * FAINT, name=names[1]))


def loud_and_quiet(names=("loud", "quiet")):
    net = Net()
    x, z = (net.input([1, 32], name=name) for name in "xz")
    return net.model(net.Identity(both_layers(net, x, z, names)))


def rows(count, seed=0):
    return dict(
        zip("xz", np.random.default_rng(seed).standard_normal((2, count, 32), "f4"), strict=True)
    )


def outputs(model, feeds, **more):
    """Calls the model on each row."""
    calls = (
        model(x=x[None], z=z[None], **more) for x, z in zip(feeds["x"], feeds["z"], strict=True)
    )
    return np.concatenate([y for call in calls for y in call.values()])


def worst_error(model, feeds, **more):
    """The largest relative error of any row, against float64."""
    expected = feeds["x"].astype(float) @ LOUD + feeds["z"].astype(float) @ (QUIET * FAINT)
    errors = np.linalg.norm(outputs(model, feeds, **more) - expected, axis=1)
    return (errors / np.linalg.norm(expected, axis=1)).max()
