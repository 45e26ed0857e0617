"""Compiling one model again gives the very same artifact."""

import hashlib
from pathlib import Path

from kernweave.driver.compiling import build_artifact
from kernweave.driver.options import CompileOptions
from tests.helpers.nets import Net


def digest_of(model, target, folder):
    build_artifact(model, path := Path(folder, "model.kw"), CompileOptions(target=target))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_addresses_in_memory_do_not_order_inlined_nodes(tmp_path):
    net = Net()
    pairs = ([net.Exp(net.input([name])) for name in pair] for pair in ("ab", "cd", "ef"))
    model = net.model(net.Concat(*(net.Tanh(net.Concat(*x, axis=0)) for x in pairs), axis=0))
    assert len({digest_of(model, "cuda:sm_80", tmp_path) for _ in range(8)}) == 1
