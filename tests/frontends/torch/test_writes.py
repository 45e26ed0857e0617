"""With default options, `torch.compile` sees every write to a weight and any shared memory."""

import ctypes
import os
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernweave import torch_backend
from kernweave.torch_backend import FallbackWarning
from tests.helpers.torch_compiling import compiled, fresh_compiler  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::kernweave.torch_backend.FallbackWarning")


@pytest.fixture(autouse=True)
def never_thawed(monkeypatch):
    """However often weights change, they stay compiled in, so that the comparison is tested."""
    monkeypatch.setattr(torch_backend, "_FEW_CALLS", 0)


def check_writes(layer, x, writes, **options):
    """Each write changes PyTorch's result, and the compiled one with it."""
    fast, before = compiled(layer, **options), layer(x)
    assert_close(fast(x), before)
    for name, write in writes.items():
        write()
        after = layer(x)
        assert (after - before).abs().max() > 0.01, name
        assert_close(fast(x), after, atol=1e-4, rtol=1e-4, msg=name)
        before = after


@pytest.fixture(params=["product", "convolution"])
def case(request):
    """A layer whose weight is an input, or one whose weight is compiled in, and its operand."""
    if request.param == "product":
        return nn.Linear(160, 128, bias=False), torch.rand(1, 160) + 1
    return nn.Conv1d(160, 128, 1, bias=False), torch.rand(1, 160, 1) + 1


def test_writes_to_pytorchs_own_memory(case):
    layer, x = case
    weight = layer.weight
    array, capsule = weight.detach().numpy().reshape(-1), np.from_dlpack(weight.detach())
    pointer = ctypes.c_float.from_address(weight.data_ptr() + 4 * (weight.numel() - 1))

    def optimise():
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], lr=0.01).step()

    writes = {
        "an earlier array": lambda: array[77:78].fill(1),
        "an earlier DLPack view": lambda: capsule[5, 6:7].fill(1),
        "an earlier pointer": lambda: setattr(pointer, "value", 1),
        "in place": lambda: weight[3, 5].add_(1),
        "data": lambda: weight.data[7].add_(1),
        "an optimiser": optimise,
        "new data": lambda: setattr(weight, "data", weight / 2),
        "a later array": lambda: weight.detach().numpy()[0, :1].fill(1),
        "set_": lambda: weight.set_(torch.randn_like(weight) / 8),
        "a state dict": lambda: layer.load_state_dict({"weight": weight / 2}),
        "a new parameter": lambda: layer.load_state_dict({"weight": weight / 2}, assign=True),
    }
    check_writes(layer, x, writes)


@pytest.mark.parametrize(("mode", "offset"), [("c", 0), ("r+", 0), ("r+", 2)])
def test_writes_to_a_mapped_file(case, mode, offset, tmp_path):
    (layer, x), path = case, tmp_path / "weights"
    path.write_bytes(bytes(offset) + layer.weight.detach().numpy().tobytes())
    mapped = np.memmap(path, np.float32, mode, offset, (layer.weight.numel(),))
    layer.weight = nn.Parameter(torch.frombuffer(mapped, dtype=torch.float32).view_as(layer.weight))

    def write_the_file():
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), np.float32(1).tobytes(), offset + 4 * 9001)

    writes = {"the file": write_the_file, "data": lambda: layer.weight.data[7, 1].fill_(1)}
    check_writes(layer, x, writes)


def test_another_process_writes_to_shared_memory(case):
    layer, x = case
    descriptor, _ = layer.share_memory().weight.untyped_storage()._share_fd_cpu_()
    code = f"import mmap, struct; struct.pack_into('f', mmap.mmap({descriptor}, 0), 4 * 9001, 1)"
    command = [sys.executable, "-S", "-c", code]
    writes = {"a child": lambda: subprocess.run(command, pass_fds=[descriptor], check=True)}
    check_writes(layer, x, writes)


def test_buffers_and_inference_tensors():
    with torch.inference_mode():
        layer = nn.Sequential(nn.Conv1d(3, 2000, 1), nn.BatchNorm1d(2000)).eval()
        array = np.ones(2000, np.float32)
        layer[1].running_var = torch.from_numpy(array)
        writes = {
            "in place": lambda: layer[1].running_mean[1].add_(1),
            "an array": lambda: array[1:2].fill(4),
        }
        check_writes(layer, torch.rand(1, 3, 2), writes)


def test_weights_of_another_precision_are_compared_too():
    layer, x = nn.Linear(256, 256), torch.ones(1, 256)
    array, fast = layer.weight.detach().numpy(), compiled(layer, precision="bf16")
    fast(x)
    array[1, 1] = 8
    assert 1e-5 < (fast(x) - layer(x)).abs().max() < 0.05


def test_only_a_change_to_a_compiled_in_weight_compiles_again(compiles):
    layers = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Conv1d(2, 2, 1))
    fast, ids = compiled(layers), torch.tensor([[3, 7]])
    layers[2].weight[0] = torch.nan  # which equals itself as bytes
    for changed, count in [(0, 1), (0, 1), (1, 1), (2, 2), (1, 2)]:
        layers[changed].weight.data[-2:] += 1
        assert_close(fast(ids), layers(ids), equal_nan=True)
        assert len(compiles) == count
    assert all(x.untyped_storage().resizable() for x in (ids, *layers.parameters()))


def test_a_write_during_the_compile_is_not_cached_under_the_old_values(monkeypatch):
    layer, x, real = (
        nn.Conv1d(5, 1, 1, bias=False),
        torch.ones(1, 5, 1),
        torch_backend._traced_model,
    )
    layer.weight.fill_(3)
    with monkeypatch.context() as patch:
        patch.setattr(
            torch_backend, "_traced_model", lambda *x: (layer.weight.fill_(4), real(*x))[1]
        )
        compiled(layer)(x)
    torch.compiler.reset()
    layer.weight.fill_(3)
    assert compiled(layer)(x) == 15


def test_a_negated_view_is_not_read_as_its_memory():
    layer, x = nn.Conv1d(2, 2, 1), torch.rand(1, 2, 1)
    layer.bias = nn.Parameter(torch._neg_view(torch.ones(2)))
    assert_close(compiled(layer)(x), layer(x))


def step(a, b):
    a.add_(1)
    return a * b, b[1:]


# How two arguments are made from 12 numbers, and whether they then have to run in PyTorch.
ARGUMENTS = {
    "separate": (lambda m: (m[:4].clone(), m[4:8].clone()), False),
    "overlapping": (lambda m: (m[:4], m[2:6]), True),
    "the other way": (lambda m: (m[3:7], m[:4]), True),
    "adjacent": (lambda m: (m[:4], m[4:8]), False),
    "interleaved": (lambda m: (m[:8:2], m[1:9:2]), False),
    "identical": (lambda m: (m[:4],) * 2, False),
    "equal views": (lambda m: (m[:4], m[:4]), True),
    "two storages": (lambda m: (m[:4], torch.from_numpy(m.numpy()[1:5])), True),
}


@pytest.mark.parametrize(
    ("first", "dynamic"), [("separate", False), ("overlapping", False), ("overlapping", True)]
)
def test_arguments_begin_and_cease_to_overlap(first, dynamic):
    fast = compiled(step, dynamic)
    for name in [first, *ARGUMENTS]:
        make, falls_back = ARGUMENTS[name]
        ours, theirs = torch.arange(12.0), torch.arange(12.0)
        with pytest.warns(FallbackWarning, match="shared") if falls_back else nullcontext():
            got = fast(*make(ours))
        assert_close((got, ours), (step(*make(theirs)), theirs), msg=name)


@pytest.mark.parametrize("shared", ["scale", "total"])
def test_an_argument_overlaps_a_parameter_or_a_buffer(shared):
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.total = nn.Parameter(torch.ones(3)), nn.Buffer(torch.ones(3))

        def forward(self, updated, read):
            updated += 1
            self.total.add_(2)
            return self.scale.exp() * read

    def calls(module, run):
        own, x = getattr(module, shared).data, torch.ones(3)
        pairs = [(x, x + 1), (own, x) if shared == "scale" else (x, own), (x, x + 1)]
        return [run(*pair) for pair in pairs], module.state_dict()

    ours, theirs = Module(), Module()
    with pytest.warns(FallbackWarning, match="shared"):
        assert_close(calls(ours, compiled(ours)), calls(theirs, theirs))


def test_parameters_that_are_parts_of_one_tensor_are_compiled():
    layer, flat = nn.Conv1d(2, 2, 1), torch.rand(7)
    layer.weight.data, layer.bias.data = flat[1:5].view(2, 2, 1), flat[5:]
    with torch.inference_mode():
        check_writes(layer, torch.ones(1, 2, 1), {"the whole": lambda: flat[4].add_(1)})


def test_an_argument_that_repeats_its_elements_is_updated():
    def function(x):
        x[0] += 1
        return x * 2

    with pytest.warns(FallbackWarning, match="shared"):
        assert compiled(function)(torch.zeros(1).expand(2, 1)).tolist() == [[2], [2]]


def test_as_strided_counts_from_the_start_of_the_storage():
    fast, memory = compiled(lambda x: x.as_strided((2,), (1,), 1) * 2), torch.arange(8.0)
    assert fast(memory[:4]).tolist() == [2, 4]
    with pytest.warns(FallbackWarning, match="as_strided"):
        assert fast(memory[3:7]).tolist() == [2, 4]


def test_a_call_that_fails_leaves_the_updates_that_pytorch_would():
    def function(x, index):
        picked = x.add_(1)[index]
        x.mul_(10)
        return picked

    fast, x = compiled(function), torch.zeros(2)
    assert fast(x, torch.tensor([1])) == 1
    with pytest.raises(IndexError, match="out of bounds"):
        fast(x, torch.tensor([2]))
    assert x.tolist() == [11, 11]


def test_overlap_is_an_error_without_fallback():
    memory = torch.zeros(6)
    with pytest.raises(Exception, match="memory is shared"):
        compiled(step, fallback=False)(memory[:4], memory[2:])
    assert not memory.any()
