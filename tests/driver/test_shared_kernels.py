"""The cache's compiled kernels, which all models share."""

from unittest import mock

import numpy as np
import pytest

import kernweave
from kernweave.backend import codegen
from kernweave.runtime import store
from tests.helpers.checks import only
from tests.helpers.nets import Net


def compiles(factor):
    """Checks a model with weights of its own. Returns how many functions went to LLVM."""
    net = Net()
    model = net.model(net.Mul(net.input(["n", 5]), np.full(5, factor, np.float32)))
    with mock.patch.object(codegen, "_object_code", wraps=codegen._object_code) as spy:
        compiled = kernweave.compile(model)
    assert only(compiled(x0=np.ones((2, 5), np.float32))).tolist() == [[factor] * 5] * 2
    return spy.call_count


def test_a_model_with_other_weights_needs_no_llvm(cache_dir):
    assert compiles(2) == len(list(cache_dir.glob("*.code"))) > 0
    assert compiles(3) == 0


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:99] + x[:98:-1]])
def test_a_damaged_kernel_is_compiled_again_and_replaced(cache_dir, damage):
    count = compiles(2)
    for path in cache_dir.glob("*.code"):
        path.write_bytes(damage(path.read_bytes()))
    assert (compiles(3), compiles(4)) == (count, 0)


def test_the_number_of_kernels_is_bounded(cache_dir, monkeypatch):
    monkeypatch.setattr(store, "_MOST_KERNELS", 2)
    assert compiles(2) > 2 == len(list(cache_dir.glob("*.code")))
