"""A concat along the vectorised axis is computed piece by piece."""

import pytest

from tests.helpers.checks import check_compiled
from tests.helpers.nets import Net


@pytest.mark.parametrize("widths", [(24, 24, 24), (1, 37, 0, 16, 5), (3,) * 12], ids=str)
def test_operands_that_end_inside_a_vector(widths, width):
    net = Net()
    parts = [net.Mul(net.input(["n", size]), net.weight(size)) for size in widths]
    joined = net.Concat(*parts, axis=1)
    # A second concat has its seams elsewhere, and a slice moves them.
    shifted = net.Concat(net.Slice(joined, [5], [sum(widths)], [1]), net.input(["n", 5]), axis=1)
    y = net.Add(shifted, net.weight(sum(widths)))
    check_compiled(net.model(y), [net.feeds(n=n) for n in (0, 1, 67)], width)
