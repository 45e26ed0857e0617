"""What a driver for CUDA 12.0 allows: the size of a kernel's parameters, and its functions."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import kernweave
from tests.helpers.c_programs import tool
from tests.helpers.checks import assert_close, assert_identical, only
from tests.helpers.fake_driver import NEEDED_DRIVER, real
from tests.helpers.nets import Net
from tests.helpers.processes import run_script
from tests.runtime.cuda.test_model import OnGpu, on_gpu, on_host

WIDE = 600


def concat(net):
    parts = [net.input([2, 1 + n % 3]) for n in range(WIDE)]
    return [net.Concat(*parts, axis=1)], lambda xs: [np.concatenate(xs, 1)]


def wide_sum(net):
    return [net.Sum(*(net.input([3]) for _ in range(WIDE)))], lambda xs: [sum(xs)]


def many_outputs(net):
    x = net.input([3])
    results = [net.Add(x, 1.0) if n else net.Neg(x) for n in range(2)]
    results += [net.Identity(results[n % 2]) for n in range(WIDE)]
    return results, lambda xs: [-xs[0], xs[0] + 1] * (1 + WIDE // 2)


def fused_concats(net):
    """No node is wide, but one kernel computes them all."""
    rows = [net.Concat(*(net.input([1]) for _ in range(WIDE // 20)), axis=0) for _ in range(20)]
    return [net.Sum(*rows)], lambda xs: [np.reshape(xs, (20, -1)).sum(0)]


def many_symbols(net):
    """The kernel reads no tensor, but needs every size."""
    tensors = [net.input([f"n{n + axis}" for axis in range(10)]) for n in range(0, WIDE, 10)]
    shapes = map(net.Shape, tensors)
    return [net.Concat(*shapes, axis=0)], lambda xs: [np.ravel([x.shape for x in xs])]


@functools.cache
def built(build):
    net = Net()
    results, oracle = build(net)
    sizes = {f"n{n}": size for n, size in enumerate(net.rng.integers(1, 4, WIDE))}
    return net.model(*results), functools.partial(net.feeds, **sizes), results, oracle


@pytest.mark.slow
@pytest.mark.parametrize("build", [concat, wide_sum, many_outputs, fused_concats, many_symbols])
def test_a_model_of_hundreds_of_tensors_or_sizes_runs(gpu, build):
    source, random_feeds, results, oracle = built(build)
    feeds = random_feeds()
    expected = dict(zip(results, oracle(list(feeds.values())), strict=True))
    assert_close(kernweave.compile(source, target="cuda").run(feeds), expected, 1e-5)


def test_parameters_in_a_table_follow_a_tensor_that_moves(gpu):
    source, random_feeds, _, _ = built(fused_concats)
    model, feeds = kernweave.compile(source, target="cuda"), random_feeds()
    assert any("table_start" in step["launch"] for step in model.artifact.manifest["steps"])
    expected = model.run(feeds)
    ends = {name: feeds[name] for name in ("x0", f"x{WIDE - 1}")}
    held = [model.run(feeds | on_gpu(ends)) for _ in range(2)]  # so each has memory of its own
    moved = model.run(feeds | {name: OnGpu(x + 100) for name, x in ends.items()})
    assert_identical(on_host(held[0]), expected)
    assert_identical(on_host(held[1]), expected)
    changes = np.round(only(on_host(moved)) - only(expected))
    assert changes.tolist() == [100, *[0] * (WIDE // 20 - 2), 100]


# It has a function only if CUDA 12.0 has. Most of them succeed and do nothing.
OLDEST_DRIVER = r"""
#include <stdio.h>
#include <string.h>

static int succeed(void) { return 0; }
static int version(int *found) { *found = 12000; return 0; }
static int capability(int *found) { *found = 9; return 0; }
static int name(char *found) { *found = 0; return 0; }
static int handle(long *found) { static long last; *found = last += 256; return 0; }
static int elapsed(float *found, long start, long end) {
    *found = 0.25f;
    return start && start < end ? 0 : 400;
}

int cuDriverGetVersion(int *found) { return version(found); }

int cuGetProcAddress_v2(const char *symbol, void **found, int wanted, long flags, int *status) {
    fprintf(stdout, "%s %d\n", symbol, wanted);
    fflush(stdout);
    if (status) *status = 0;
    *found = succeed;
    if (!strcmp(symbol, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (!strcmp(symbol, "cuDriverGetVersion")) *found = version;
    if (!strcmp(symbol, "cuDeviceGetAttribute")) *found = capability;
    if (!strcmp(symbol, "cuDeviceGetName")) *found = name;
    if (!strcmp(symbol, "cuMemAlloc") || !strcmp(symbol, "cuEventCreate")) *found = handle;
    if (!strcmp(symbol, "cuEventElapsedTime")) *found = elapsed;
    if (wanted > 12000) *found = 0;
    return wanted > 12000;
}
"""


@pytest.fixture(scope="module")
def oldest_driver(tmp_path_factory):
    """The start of a script in which the real bindings find that driver."""
    if real is None or sys.platform != "linux":
        pytest.skip("needs cuda-bindings on Linux")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = [tool("cc"), "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-"]
    subprocess.run([*command, "-o", library], input=OLDEST_DRIVER, text=True, check=True)
    return f"import ctypes; ctypes.CDLL({json.dumps(str(library))})\n"


def test_the_real_bindings_make_every_call_on_the_oldest_driver(oldest_driver):
    script = """
import gc, json, sys
sys.path.append("..")
from kernweave.runtime.cuda import driver
from tests.runtime.cuda.test_model import OnGpu, altered, for_gpu, layer_feeds, layers, only

called, call = set(), driver.Device.call
driver.Device.call = lambda self, name, *rest: called.add(name) or call(self, name, *rest)
model = altered(for_gpu(layers()), lambda x, _: x["steps"][0]["launch"].update(shared_bytes=16))
feeds = layer_feeds(2)
times = [step.end - step.start for step in model.profile(feeds)]
for offset in (4, 16):
    only(model.run(feeds | {"extra": OnGpu(feeds["extra"], offset)})).__dlpack__()
del model
gc.collect()
print(json.dumps([times, sorted(called)]))
"""
    times, called = run_script(oldest_driver + script)
    assert set(times) == {250_000}
    others = {"cuInit", "cuGetProcAddress", "cuEventElapsedTime", "cuCtxGetCurrent"}
    assert set(called) == set(NEEDED_DRIVER) - others


def test_the_fake_driver_knows_the_versions_that_the_real_bindings_ask_for(oldest_driver):
    script = oldest_driver + "from cuda.bindings import driver; driver.cuInit(0)"
    lookups = subprocess.check_output([sys.executable, "-c", script], text=True)
    asked = {}
    for name, version in map(str.split, lookups.splitlines()):
        # Where there are two forms, the newer one has a Python name of its own.
        name = name.replace("InstantiateWithFlags", "Instantiate")
        asked[name] = min(int(version), asked.get(name, int(version)))
    if asked["cuEventElapsedTime"] == 2000:  # cuda-bindings 12
        asked["cuEventElapsedTime"] = 12080
    assert {name: asked[name] for name in NEEDED_DRIVER} == NEEDED_DRIVER
