"""Kernels stay inside their buffers, and memory does not grow with sizes, calls or processes."""

import ctypes
import math
import mmap
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.driver.compiling import build_artifact
from kernweave.ir.interpreter import interpret
from kernweave.runtime import cpu as runtime
from kernweave.runtime import linking
from tests.helpers import layers
from tests.helpers.checks import assert_close
from tests.helpers.nets import Net, graph_of
from tests.helpers.processes import call_isolated
from tests.helpers.skips import unsuitable

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason=unsuitable("reads /proc"))


def fenced(shape, dtype, at_end):
    """An array that touches an unreadable page, filled with bytes that read as NaN."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    pages[:] = 0xFF
    for offset in (0, page + room):
        address = ctypes.c_void_p(pages.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - size) * at_end
    return pages[start : start + size].view(dtype).reshape(shape)


def run_fenced(model, feeds, at_end):
    """Run with a guard page at one end of each input, each output and the workspace."""

    class Workspace:
        def __init__(self, size):
            self.pages = fenced([size], np.uint8, at_end)
            self.size, self.address = size, self.pages.ctypes.data

    copies = {name: fenced(x.shape, x.dtype, at_end) for name, x in feeds.items()}
    for name, x in feeds.items():
        copies[name][...] = x
    numpy = mock.Mock(wraps=np, ndarray=np.ndarray)
    numpy.empty.side_effect = lambda shape, dtype: fenced(shape, dtype, at_end)
    model._idle.clear()
    exact = {"Memory": Workspace, "with_room_to_grow": int}
    with mock.patch.object(runtime, "np", numpy), mock.patch.multiple(linking, **exact):
        outputs = model.run(copies)
    assert numpy.empty.call_count == len(outputs)
    return outputs


def ragged_models():
    net = Net()
    square, bytes_ = net.input([66, 66]), net.input(["n", 3], "int8")
    outputs = [net.ReduceSum(net.Transpose(square), [axis]) for axis in (0, 1)]
    outputs += [net.Pad(net.Neg(bytes_), [1, 2, 0, 1]), net.Gather(square, [65, -66, 3], axis=1)]
    outputs.append(net.Softmax(net.Concat(net.input(["n"]), net.input([5]), axis=0)))
    yield net, outputs, [{"n": 1}, {"n": 67}]
    net = Net()
    x = net.input([1, "h", "w", 19])
    image = net.Transpose(x, perm=[0, 3, 1, 2])  # so that windows read the input in place
    outputs = [layers.conv(net, image, 19, 19, group=group) for group in (1, 19)]
    outputs.append(net.MaxPool(image, kernel_shape=[2, 3], pads=[1] * 4))
    outputs.append(net.MatMul(x, net.input([19, "w"])))
    outputs.append(net.MatMul(net.Softmax(layers.scores(net, x, x)), x))
    yield net, outputs, [{"h": 1, "w": 1}, {"h": 5, "w": 23}]


def count_fenced_runs(target):
    runs = 0
    for net, outputs, sizes in ragged_models():
        model = net.model(*outputs)
        compiled = kernweave.compile(model, threads=2, target=target)
        for feeds in (net.feeds(**size) for size in sizes):
            for at_end in (True, False):
                assert_close(run_fenced(compiled, feeds, at_end), interpret(graph_of(model), feeds))
                runs += 1
    return runs


@pytest.mark.slow
def test_no_access_past_any_buffer(width):
    assert call_isolated(count_fenced_runs, width) == 8


def megabytes(field, process="self"):
    report = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(re.search(rf"^{field}: +(\d+)", report, re.MULTILINE)[1]) / 1024


def growth_over_many_sizes():
    net = Net()
    y = net.Relu(layers.conv(net, net.input(["n", 3, "h", "w"]), 3, 8))
    model, held = kernweave.compile(net.model(y)), []
    sizes = [(n, h, w) for n in (1, 2) for h in range(40, 65) for w in range(40, 60)]
    with mock.patch("llvmlite.binding.parse_assembly", side_effect=AssertionError("recompiled")):
        for fifth in np.split(net.rng.permutation(sizes), 5):
            for n, h, w in fifth:
                assert model(x0=np.ones((n, 3, h, w), "f"))[y].shape == (n, 8, h, w)
            held.append(megabytes("Rss"))
    return len(sizes), held[-1] - held[0]


@needs_proc
def test_a_thousand_sizes_neither_recompile_nor_pile_up():
    calls, growth = call_isolated(growth_over_many_sizes)
    assert calls == 1000 and growth < 8


def test_the_arena_is_reused_along_a_chain():
    def workspace(blocks):
        net = Net()
        x = net.input([512, 64])
        for _ in range(blocks):
            x = layers.dense(net, x, 64, 64)
        model = kernweave.compile(net.model(x), threads=1)
        return model._sizing(model.signature.bind(list(net.feeds().values()))).workspace_bytes

    assert workspace(20) == workspace(3)


HOLDER = """
import sys, numpy, kernweave
print(flush=True); input()
model = kernweave.load(sys.argv[1], threads=1)
print(model(x0=numpy.ones((1, 8192), "f"))["t0"].min(), flush=True); input()
"""


@pytest.mark.slow
@needs_proc
def test_processes_share_one_copy_of_the_weights(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input([1, 8192]), "w"))
    weight = model.graph.initializer.add(name="w", dims=[8192, 8192], data_type=1)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    values = np.ones((8192, 8192), "f")
    values[:, 0] = 4 / 3  # Weights that all fit in 16 bits would be stored in 16.
    values.tofile(tmp_path / "w.bin")
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    build_artifact(tmp_path / "big.onnx", tmp_path / "big.kw")
    command, pipe = [sys.executable, "-c", HOLDER, tmp_path / "big.kw"], subprocess.PIPE
    with ExitStack() as stack:
        holders = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for _ in range(4)
        ]
        assert [holder.stdout.readline() for holder in holders] == ["\n"] * 4
        before = sum(megabytes("Pss", holder.pid) for holder in holders)
        for holder in holders:
            print(file=holder.stdin, flush=True)
            assert float(holder.stdout.readline()) == 8192
        after = sum(megabytes("Pss", holder.pid) for holder in holders)
        for holder in holders:
            holder.communicate("\n")
    for name in ("w.bin", "big.kw"):
        (tmp_path / name).unlink()
    assert 240 < after - before < 340
