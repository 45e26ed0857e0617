"""Groups that differ only in the names of their sizes are generated once."""

from unittest import mock

import numpy as np
import pytest

import kernweave
from kernweave.driver.compiling import compile_graph
from kernweave.kernels import library
from kernweave.support.errors import InputError
from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net, graph_of


def compiled(model):
    with mock.patch.object(library, "generate", wraps=library.generate) as spy:
        return compile_graph(graph_of(model)), spy.call_count


def test_sizes_of_other_names_share_a_kernel_unless_they_are_estimated_differently():
    net = Net()
    shapes = [["a", "b"], ["b", "a"], ["c", "d"], ["batch", "e"]]
    model = net.model(*(net.Softmax(net.input(shape)) for shape in shapes))
    assert compiled(model)[1] == 2
    check_compiled(model, net.feeds(a=3, b=41, c=17, d=1, batch=2, e=9))


def test_a_bad_index_in_a_shared_kernel_names_its_own_node_and_size():
    net = Net()
    picks = [net.Gather(net.input([n]), net.input([k], "int64")) for n, k in ("ab", "cd")]
    model, generated = compiled(net.model(*picks))
    assert generated == 1
    feeds = {"x0": np.ones(9, "f"), "x1": np.array([8]), "x2": np.arange(3, dtype="f")}
    assert list(model.run(feeds | {"x3": np.array([2, -3])}).values())[1].tolist() == [2, 0]
    with pytest.raises(InputError, match=rf"{picks[1]}.*index 8 .* size 3"):
        model.run(feeds | {"x3": np.array([0, 8])})


def test_the_general_build_borrows_what_the_first_has_shared():
    net = Net()
    sums = [net.Exp(net.Add(net.input([n, 5]), net.input([m, 5]))) for n, m in ("ab", "cd")]
    model = kernweave.compile(net.model(*sums))
    for sizes in [(3, 3, 7, 7), (1, 4, 9, 1)]:
        a, b, c, d = (feeds := net.feeds(**dict(zip("abcd", sizes, strict=True)))).values()
        for result, total in zip(model.run(feeds).values(), (a + b, c + d), strict=True):
            np.testing.assert_allclose(result, np.exp(total), 1e-5)
