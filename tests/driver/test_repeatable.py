"""Compiling one model again gives the very same artifact, in any process."""

import hashlib
import os
from pathlib import Path

from kernweave.driver.compiling import build_artifact
from kernweave.driver.options import CompileOptions
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated


def digest_of(model, target, folder):
    build_artifact(model, path := Path(folder, "model.kw"), CompileOptions(target=target))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def digest_of_a_range(folder):
    net = Net()
    ends = (net.input([], "int32", name) for name in ("start", "limit", "delta"))
    return digest_of(net.model(net.Range(*ends)), "cpu", folder)


def test_the_hash_seed_does_not_order_requirements(tmp_path):
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "02"]
    assert len({call_isolated(digest_of_a_range, str(tmp_path), env=env) for env in seeds}) == 1


def test_addresses_in_memory_do_not_order_inlined_nodes(tmp_path):
    net = Net()
    pairs = ([net.Exp(net.input([name])) for name in pair] for pair in ("ab", "cd", "ef"))
    model = net.model(net.Concat(*(net.Tanh(net.Concat(*x, axis=0)) for x in pairs), axis=0))
    assert len({digest_of(model, "cuda:sm_80", tmp_path) for _ in range(8)}) == 1
