"""NVIDIA's own assembler takes every kernel, and keeps all of its values in registers."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest

from benchmarks.networks import siglip_layers
from kernweave.backend.emit import compile_program
from kernweave.machine.target import GPUS
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import Precision
from kernweave.plan.program import plan_program
from tests.frontends.akg.test_corpus import FILES, label
from tests.helpers import layers
from tests.helpers.nets import Net, graph_of

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
ARCHITECTURES = ["sm_80", "sm_90"]
PRODUCTS = {"matmul", "conv", "attention"}


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    spilled_bytes: int


def assemble(ptx, architecture, path):
    path.write_text(ptx)
    command = ["nvcc", "-cubin", f"-arch={architecture}", "-Xptxas", "-v", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def total(pattern):
        numbers = re.findall(pattern, done.stdout + done.stderr)
        assert numbers, f"ptxas did not report {pattern!r}: {done.stderr}"
        return sum(map(int, numbers))

    return Usage(*map(total, (r"(\d+) registers", r"(\d+) bytes stack", r"(\d+) bytes spill")))


def distinct_kernels(graph, architecture, precision=None):
    """Each kernel's PTX, with a step that runs it. No weight is evaluated."""
    target = GPUS[f"cuda:{architecture}"]
    program = plan_program(optimise(graph, target, Precision.of(precision)), target)
    manifest, objects = compile_program(program)
    pairs = zip(manifest["steps"], program.steps, strict=True)
    return {objects[entry["launch"]["module"]].decode(): step for entry, step in pairs}


def describe(step):
    schedule = {name: knob.value for name, knob in step.generated.knobs.items()}
    return f"{step.kernel.kind} {step.group.domain}, block {step.kernel.launch.block}, {schedule}"


def check_in_registers(kernels, architecture, folder):
    def usage(number, ptx):
        return assemble(ptx, architecture, folder / f"{number}.ptx")

    with ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        used = list(pool.map(usage, range(len(kernels)), kernels))
    faults = [
        f"{describe(step)}: {x}"
        for step, x in zip(kernels.values(), used, strict=True)
        if x.stack_bytes or x.spilled_bytes
    ]
    assert not faults, "\n".join(faults)


def bert():
    """Batch and length stay symbolic, as they are deployed."""
    net = Net()
    words = net.Gather(net.weight(1000, 768), net.input(["b", "s"], "int64"))
    x, mask = layers.layer_norm(net, words, 768), net.input(["b", 1, 1, "s"])
    return net.model(layers.encoder_layer(net, x, mask, heads=12, depth=64))


def vit():
    net = Net()
    image = net.input([1, 3, 224, 224])
    patches = layers.conv(net, image, 3, 768, (16, 16), strides=[16, 16], pads=[0] * 4)
    tokens = net.Transpose(net.Reshape(patches, [1, 768, 196]), perm=[0, 2, 1])
    x = net.Add(net.Concat(net.weight(1, 1, 768), tokens, axis=1), net.weight(1, 197, 768))
    return net.model(layers.encoder_layer(net, x, 0.0, heads=12, depth=64))


def resnet():
    """ResNet-50's stem and head, around the first block of each stage."""
    net, width = Net(), 64
    x = net.Relu(layers.conv(net, net.input([1, 3, 224, 224]), 3, width, (7, 7), strides=[2, 2]))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for narrow, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        y = net.Relu(layers.conv(net, x, width, narrow, (1, 1)))
        y = net.Relu(layers.conv(net, y, narrow, narrow, strides=[stride] * 2))
        shortcut = layers.conv(net, x, width, 4 * narrow, (1, 1), strides=[stride] * 2)
        x = net.Relu(net.Add(layers.conv(net, y, narrow, 4 * narrow, (1, 1)), shortcut))
        width = 4 * narrow
    return net.model(layers.dense(net, net.Flatten(net.GlobalAveragePool(x)), width, 1000))


MODELS = {"bert": bert, "vit": vit, "resnet": resnet, "siglip": siglip_layers}


@cache
def model_graph(name):
    return graph_of(MODELS[name]())


@pytest.fixture(scope="module", autouse=True)
def _free_the_weights():
    yield
    model_graph.cache_clear()


@pytest.mark.skipif(not FILES, reason="AKG's kernels are not in ../shared/corpus/akg")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("path", FILES, ids=label)
def test_akg_kernels_stay_in_registers(path, architecture, tmp_path):
    check_in_registers(distinct_kernels(graph_of(path), architecture), architecture, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", MODELS)
def test_model_kernels_stay_in_registers(name, precision, architecture, tmp_path):
    kernels = distinct_kernels(model_graph(name), architecture, precision)
    check_in_registers(kernels, architecture, tmp_path)
    products = [ptx for ptx, step in kernels.items() if step.kernel.kind in PRODUCTS]
    assert {"mma.sync" in ptx for ptx in products} == {precision == "f16"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_only_16_bit_products_use_tensor_cores(precision, architecture, tmp_path):
    net = Net()
    q, k, v = (net.input([2, 128, 64]) for _ in "qkv")
    model = net.model(
        layers.dense(net, net.input([128, 256]), 256, 256),
        layers.conv(net, net.input([1, 64, 28, 28]), 64, 64),
        net.MatMul(net.Softmax(layers.scores(net, q, k, rank=3)), v),
    )
    kernels = distinct_kernels(graph_of(model), architecture, precision)
    check_in_registers(kernels, architecture, tmp_path)
    operands = {
        step.kernel.kind: set(re.findall(r"mma\.sync\S*\.f32\.(\w+)\.\w+\.f32", ptx))
        for ptx, step in kernels.items()
        if "mma.sync" in ptx
    }
    assert operands == ({} if precision == "f32" else dict.fromkeys(PRODUCTS, {precision}))


def test_a_kernel_short_of_registers_is_caught(tmp_path):
    net = Net()
    model = net.model(net.MatMul(*(net.input([1024, 1024], "float16") for _ in "ab")))
    ((ptx, step),) = distinct_kernels(graph_of(model), "sm_80").items()
    starved = re.sub(r"\.minnctapersm \d+", ".maxnreg 32", ptx)
    with pytest.raises(AssertionError, match=r"matmul .*stack_bytes=[1-9].*spilled_bytes=[1-9]"):
        check_in_registers({starved: step}, "sm_80", tmp_path)
