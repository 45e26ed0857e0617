"""Loading and calling models on a GPU: a real one where there is one, or else the fake driver."""

import copy
import ctypes
import functools
import gc
import json
import os
import sys
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import kernweave
from kernweave.contract.container import write_artifact
from kernweave.runtime.cuda import dlpack, driver
from kernweave.runtime.cuda import model as cuda_model
from kernweave.runtime.cuda.array import DeviceArray
from kernweave.runtime.cuda.memory import Buffer, Stream
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.errors import ArtifactError, InputError, KernweaveError, UnsupportedError
from tests.helpers.checks import assert_close, assert_identical, only
from tests.helpers.descriptions import Builder
from tests.helpers.fake_driver import Misuse, emulated_gpu, gpu, has_real_gpu, real  # noqa: F401
from tests.helpers.nets import Net
from tests.helpers.processes import run_script
from tests.helpers.skips import unsuitable

# ruff: noqa: F811  (the fixtures are imported, and then named as arguments)


class OnGpu:
    """Another library's tensor. When it is shared, its upload is still queued on a stream."""

    def __init__(self, array, offset=0, within=None, ordinal=0):
        self.array, self.offset, self.ordinal = np.array(array, order="K"), offset, ordinal
        self.device, self.writable, self.shared = driver.device(), True, weakref.WeakSet()
        with self.device:
            if within:
                self.stream, self.buffer = within.stream, within.buffer
            else:
                self.stream = Stream(self.device)
                self.buffer = Buffer(self.device, offset + self.array.nbytes)
                self.stream.upload(self.address, self.array.ctypes.data, self.array.nbytes)
        # The stream must end first, if nothing ever waited for it.
        self.device.at_end(
            self,
            [("cuStreamSynchronize", self.stream.handle)],
            (self.stream, self.buffer, self.array),
        )

    @property
    def address(self):
        return self.buffer.address + self.offset

    def numpy(self):
        return self.stream.fetch(self.address, self.array.shape, self.array.dtype)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version):
        with self.device:
            event = self.device.call("cuEventCreate", 2)
            try:
                self.device.call("cuEventRecord", event, self.stream.handle)
                self.device.call("cuStreamWaitEvent", stream, event, 0)
            finally:
                self.device.call("cuEventDestroy", event)
        view, token = self.array.view(), Token()
        view.flags.writeable = self.writable
        self.shared.add(token)
        token.__array_interface__, token.view = view.__array_interface__, view
        capsule = np.asarray(token).__dlpack__(max_version=max_version)
        tensor, _ = dlpack.contents(capsule)
        tensor.data, tensor.byte_offset, tensor.device_type = self.buffer.address, self.offset, 2
        return capsule


class Token:
    """It lasts until the deleter of one capsule has run."""


def on_gpu(feeds):
    return {name: OnGpu(array) for name, array in feeds.items()}


def on_host(outputs):
    assert all(type(x) is DeviceArray for x in outputs.values())
    return {name: x.numpy() for name, x in outputs.items()}


def address_of(array):
    return dlpack.borrow(array, 1).address


@functools.cache
def layers():
    """Several kernels, with weights, an arena, two open-sized inputs and an index check."""
    net = Net()
    ids, extra = net.input(["n"], "int64", "ids"), net.input(["n", 8], name="extra")
    x = net.Gather(net.weight(10, 8), ids)
    for _ in range(3):
        x = net.Relu(net.MatMul(x, net.weight(8, 8)))
    return net.model(net.Add(x, extra)).SerializeToString()


def layer_feeds(n, seed=0):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(0, 10, n), "extra": rng.standard_normal((n, 8), np.float32)}


@functools.cache
def doubling():
    net = Net()
    x = net.input(["n"], name="x")
    return net.model(net.Add(x, x)).SerializeToString()


@functools.cache
def updates():
    """`p += x[rows]` and `q -= x`. The outputs are two placeholders and `-x`."""
    b = Builder()
    p, q, x = (b.input(name, [8]) for name in "pqx")
    picked = b.op("Gather", x, b.input("rows", [8], "int32"), axis=0)
    stored = b.store(p, b.op("Add", p, picked)), b.store(q, b.op("Sub", q, x))
    return json.dumps(b.finish(*stored, b.op("Neg", x))).encode()


def update_feeds():
    values = np.arange(24, dtype=np.float32).reshape(3, 8)
    return dict(zip("pqx", values, strict=True)) | {
        "rows": np.arange(8, dtype=np.int32)[::-1].copy()
    }


def for_gpu(source):
    return kernweave.compile(source, target="cuda")


@functools.cache
def for_cpu(source):
    return kernweave.compile(source, threads=1)


def altered(model, edit):
    """The model, loaded again after `edit(manifest, objects)`."""
    old = model.artifact
    manifest, objects = copy.deepcopy(old.manifest), list(old.objects)
    edit(manifest, objects)
    weights = [(0, np.frombuffer(old.mapping, np.uint8)[old.weights_start :])]
    return model_of(uncached(lambda file: write_artifact(file, manifest, objects, weights)))


def calls_in(fake, action):
    before = Counter(fake.calls)
    action()
    return fake.calls - before


def message_of(action):
    with pytest.raises(InputError) as raised:
        action()
    return str(raised.value)


# Calls


def test_host_and_device_inputs_agree_with_the_cpu_at_every_size(gpu):
    model = for_gpu(layers())
    for n in (3, 70, 0, 3, 1):
        feeds = layer_feeds(n, seed=n)
        got = model.run(feeds)
        assert type(only(got)) is np.ndarray
        assert_close(got, for_cpu(layers()).run(feeds), 1e-4)
        assert_identical(on_host(model.run(on_gpu(feeds))), got)
        mixed = {"ids": feeds["ids"].tolist(), "extra": OnGpu(feeds["extra"])}
        assert_identical(on_host(model(**mixed)), got)


def test_a_saved_model_loads_for_the_gpu(gpu, tmp_path):
    for_gpu(doubling()).save(tmp_path / "model.kw")
    model = kernweave.load(tmp_path / "model.kw")
    assert isinstance(model, kernweave.Model) and driver.device().name in repr(model)
    assert only(model(x=[1.0, 2.5])).tolist() == [2, 5]


def test_device_outputs_belong_to_the_caller(gpu):
    model = for_gpu(doubling())
    results = [only(model(x=OnGpu(np.float32([1, 3]))))]
    for _ in range(4):
        results.append(only(model(x=results[-1])))
    held = dlpack.borrow(results.pop(), 1)  # only a consumer has it now
    for _ in range(3):
        model(x=results[0])
    del model
    assert [np.asarray(x).tolist() for x in results] == [[2, 6], [4, 12], [8, 24], [16, 48]]
    assert results[0]._stream.fetch(held.address, (2,), np.float32).tolist() == [32, 96]


def test_a_device_array_describes_and_copies_itself(gpu):
    y = only(for_gpu(doubling())(x=OnGpu(np.float32([1, 2, 3]))))
    assert (y.shape, y.dtype, y.__dlpack_device__()) == ((3,), np.float32, (2, 0))
    assert repr(y) == "<kernweave array float32[3] on cuda:0>"
    capsule = y.__dlpack__(stream=None)
    assert dlpack.contents(capsule)[0].device_type == 2
    assert np.from_dlpack(y, device="cpu").tolist() == [2, 4, 6]
    capsule = y.__dlpack__(copy=True)
    address = dlpack.contents(capsule)[0].data
    assert address != address_of(y)
    assert y._stream.fetch(address, (3,), np.float32).tolist() == [2, 4, 6]
    for options in ({"dl_device": (2, 1)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError):
            y.__dlpack__(**options)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(y, copy=False)


@pytest.mark.parametrize("then", ["called again", "dropped"])
def test_a_consumer_may_still_be_reading_when_it_lets_go(emulated_gpu, then):
    model, seen = for_gpu(doubling()), np.zeros(2, np.float32)
    with driver.device():
        consumer = Stream(driver.device())
        held = dlpack.borrow(only(model(x=OnGpu(np.float32([1, 2])))), consumer.number)
        consumer.download(seen.ctypes.data, held.address, seen.nbytes)
    address = held.address
    del held
    if then == "dropped":
        del model
        assert address not in emulated_gpu.allocations
    else:
        assert address_of(only(model(x=OnGpu(np.float32([7, 7]))))) == address
    with consumer.finishing():
        pass
    assert seen.tolist() == [2, 4]


def test_a_consumers_writes_are_waited_for(emulated_gpu):
    model, written = for_gpu(doubling()), np.float32([5, 6])
    y = only(model(x=OnGpu(np.float32([1, 2]))))
    with driver.device():
        consumer = Stream(driver.device())
        consumer.upload(address_of(y), written.ctypes.data, written.nbytes)
    assert only(model(x=y)).numpy().tolist() == [10, 12]


def test_inputs_are_let_go_however_the_call_ends(gpu):
    model = for_gpu(layers())
    good, bad = on_gpu(layer_feeds(2)), on_gpu(layer_feeds(2) | {"ids": [0, 99]})
    model.run(good)
    assert "99" in message_of(lambda: model.run(bad))
    gc.collect()  # the error held the frames
    assert not any(x.shared for x in (*good.values(), *bad.values()))


def test_only_a_misaligned_tensor_is_copied(emulated_gpu):
    model = for_gpu(doubling())
    for offset, copies in ((32, 0), (4, 1)):
        x, before = OnGpu(np.float32([1, 2, 3]), offset), Counter(emulated_gpu.calls)
        y = only(model(x=x))
        moves = {k: n for k, n in (emulated_gpu.calls - before).items() if "Memcpy" in k}
        assert moves == ({"cuMemcpyDtoDAsync": 1} if copies else {})
        assert y.numpy().tolist() == [2, 4, 6]


def test_values_on_the_gpu_can_be_sizes(gpu):
    net = Net()
    x, shape = net.input([1], name="x"), net.input([2], "int64", "shape")
    model = for_gpu(net.model(net.Expand(x, shape)))
    for size in ([2, 3], [4, 1], [0, 2]):
        got = only(model(x=[1.0], shape=OnGpu(np.int64(size)))).numpy()
        np.testing.assert_array_equal(got, np.ones(size, np.float32), strict=True)
    for size in ([1 << 16, 1 << 15], [2**31 - 2**24 + 1, 1]):
        message = message_of(functools.partial(model, x=[1.0], shape=size))
        assert "can index at most 2130706432" in message and "t0" in message


def test_threads_may_share_a_model(gpu):
    model = for_gpu(doubling())

    def work(n):
        x = np.arange(n, n + 1 + n % 3, dtype=np.float32)
        return (np.asarray(only(model(x=OnGpu(x) if n % 2 else x))) == 2 * x).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(work, range(120)))
    finally:
        sys.setswitchinterval(interval)


# Updates


@pytest.mark.parametrize("place", ["host", "device", "misaligned", "mixed"])
def test_updated_inputs_change_where_they_lie(gpu, place):
    model, want = for_gpu(updates()), update_feeds()
    feeds = {
        "host": update_feeds,
        "device": lambda: on_gpu(want),
        "misaligned": lambda: {name: OnGpu(x, 4) for name, x in want.items()},
        "mixed": lambda: update_feeds() | {"q": OnGpu(want["q"])},
    }[place]()
    if place in ("host", "mixed"):
        feeds["p"] = np.repeat(want["p"], 2)[::2]

    def current():
        return {name: x.numpy() if type(x) is OnGpu else x for name, x in feeds.items()}

    for _ in range(2):
        got = {name: np.asarray(x) for name, x in model.run(feeds).items()}
        assert_identical(got, for_cpu(updates()).run(want))
        assert_identical(current(), want)
    assert "index 8" in message_of(lambda: model.run(feeds | {"rows": [8] * 8}))
    assert_identical(current(), want)


def test_a_placeholder_on_the_gpu_is_a_read_only_zero(gpu):
    placeholder, *_ = for_gpu(updates()).run(on_gpu(update_feeds())).values()
    held = dlpack.borrow(placeholder, 1)
    assert not held.writable
    assert placeholder._stream.fetch(held.address, (), np.float32) == 0


@pytest.mark.parametrize("shift", [0, 4])
def test_an_input_under_an_updated_one_keeps_its_old_values(gpu, shift):
    b, shape = Builder(), (96, 96)
    stored = b.store(b.input("p", shape), b.op("Transpose", b.input("x", shape), perm=[1, 0]))
    values = np.arange(96 * 96 + 4, dtype=np.float32)
    whole, old = OnGpu(values), values[shift:][: 96 * 96].reshape(shape)
    p, x = OnGpu(old, 0, whole), OnGpu(old, 4 * shift, whole)
    for_gpu(json.dumps(b.finish(stored)).encode())(p=p, x=x)
    np.testing.assert_array_equal(p.numpy(), old.T)


def test_updates_that_cannot_be_made_are_refused(gpu):
    model, feeds = for_gpu(updates()), on_gpu(update_feeds())
    whole = OnGpu(np.zeros(16, np.float32))
    p, overlapping, beside = (OnGpu(np.zeros(8, np.float32), at, whole) for at in (0, 16, 32))
    model.run(feeds | {"p": p, "q": beside})
    message = message_of(lambda: model.run(feeds | {"p": p, "q": overlapping}))
    assert "'p' and 'q' share memory" in message
    feeds["x"].writable = False
    model.run(feeds)
    feeds["q"].writable = False
    assert "'q' is updated in place, but is read-only" in message_of(lambda: model.run(feeds))


# Bad input


@pytest.mark.parametrize(
    "feeds",
    [
        {"ids": np.int64([1])},
        layer_feeds(2) | {"other": np.float32([1])},
        layer_feeds(2) | {"ids": np.int64([[1, 2]])},
        layer_feeds(2) | {"extra": np.zeros((2, 7), np.float32)},
        layer_feeds(2) | {"ids": np.int32([1, 2])},
        layer_feeds(2) | {"ids": np.int64([1, 10])},
        layer_feeds(2) | {"ids": np.int64([-(1 << 40), 1])},
    ],
)
def test_bad_input_gets_the_cpus_message_and_leaves_the_model_usable(gpu, feeds):
    model, want = for_gpu(layers()), message_of(lambda: for_cpu(layers()).run(feeds))
    assert message_of(lambda: model.run(feeds)) == want
    assert message_of(lambda: model.run(on_gpu(feeds))) in (want, want.split("; convert")[0])
    assert_close(model.run(layer_feeds(2)), for_cpu(layers()).run(layer_feeds(2)), 1e-4)


def test_tensors_that_cannot_be_used_are_named(gpu):
    def needs_gradient(**options):
        raise BufferError("use tensor.detach()")

    model, feeds = for_gpu(layers()), layer_feeds(2)
    unshared = SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=needs_gradient)
    for extra, words in (
        (OnGpu(feeds["extra"], ordinal=1), "is on cuda:1"),
        (OnGpu(np.asfortranarray(feeds["extra"])), "is on the GPU but not contiguous"),
        (unshared, "cannot be shared by DLPack: use tensor.detach()"),
    ):
        call = functools.partial(model, ids=feeds["ids"], extra=extra)
        assert f"input 'extra' {words}" in message_of(call)
    assert "must be a mapping" in message_of(lambda: model.run([1]))


def test_a_grid_beyond_the_gpus_limits_is_refused(gpu):
    def edit(manifest, objects):
        manifest["steps"][0]["launch"]["grid"][1] = 65536

    message = message_of(lambda: altered(for_gpu(doubling()), edit)(x=[1.0]))
    assert "needs a grid of" in message and "Add" in message


# What a call costs


def test_a_steady_call_is_one_launch(emulated_gpu):
    model, x = for_gpu(doubling()), np.ones(5, np.float32)
    basics = ["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"]
    basics += ["cuThreadExchangeStreamCaptureMode"] * 2
    copies = ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"]
    for given, expected in ((x, basics + copies), (only(model(x=OnGpu(x))), basics)):
        call = functools.partial(model, x=given)
        call()
        assert calls_in(emulated_gpu, call) == Counter(expected)


def test_a_loop_that_keeps_its_last_result_allocates_nothing(emulated_gpu):
    model = for_gpu(doubling())
    y = OnGpu(np.ones(3, np.float32))
    for turn in range(8):
        if turn == 3:
            before = emulated_gpu.calls["cuMemAlloc"]
        y = only(model(x=y))
    assert emulated_gpu.calls["cuMemAlloc"] == before and y.numpy().tolist() == [256] * 3


def test_only_the_nodes_that_touch_a_moved_port_are_updated(emulated_gpu):
    model, feeds = for_gpu(layers()), on_gpu(layer_feeds(4))
    model.run(feeds)
    steps = model.artifact.manifest["steps"]
    users = sum([0, 0] in step["launch"]["places"] for step in steps)
    moved = feeds | {"ids": OnGpu(np.arange(4))}
    calls = calls_in(emulated_gpu, lambda: model.run(moved))
    assert 0 < calls["cuGraphExecKernelNodeSetParams"] == users < len(steps)
    assert not calls["cuGraphInstantiate"]


def test_the_least_recently_used_graphs_go(emulated_gpu, monkeypatch):
    monkeypatch.setattr(cuda_model, "REMEMBERED_GRAPHS", 3)
    model = for_gpu(doubling())
    for n in (1, 2, 1, 3, 1, 4, 1, 5, 1):
        assert only(model(x=[1.0] * n)).tolist() == [2] * n
    assert emulated_gpu.calls["cuGraphInstantiate"] == 5
    assert emulated_gpu.live()["CUgraphExec"] == 3


def test_everything_goes_with_the_model_except_its_results(emulated_gpu):
    model = for_gpu(layers())
    model.profile(layer_feeds(3))
    results = [model.run(on_gpu(layer_feeds(3))) for _ in range(3)]
    del results[1:], model
    assert emulated_gpu.live() == {"memory": 1, "CUstream": 1}
    del results
    assert not emulated_gpu.live()


def test_a_large_shared_memory_is_opted_into(gpu):
    def edit(manifest, objects):
        manifest["steps"][0]["launch"]["shared_bytes"] = 96 << 10

    assert only(altered(for_gpu(doubling()), edit)(x=[1.0])) == 2


@pytest.mark.parametrize("version", [12000, 12070, 12080, 13000])
def test_a_profile_times_each_step(gpu, version):
    if gpu:
        gpu.version = version
    model, feeds = for_gpu(layers()), layer_feeds(300)
    for given in (feeds, on_gpu(feeds)):
        records = model.profile(given)
        assert [x.name for x in records] == [x["name"] for x in model.artifact.manifest["steps"]]
        assert [x.start for x in records] == [0] + [x.end for x in records[:-1]]
        assert all(x.end > x.start and x.spans == [(0, 0, x.start, x.end)] for x in records)
        if gpu:
            blocks = [np.prod(launch.grid) for launch in gpu.launches[-len(records) :]]
            assert [x.tasks for x in records] == blocks
            assert [x.end - x.start for x in records] == [2000 + 1000 * n for n in blocks]
    assert {(x.tasks, x.end) for x in for_gpu(doubling()).profile({"x": []})} == {(0, 0)}


# The driver


def test_use_of_the_cpu_imports_nothing_of_cuda():
    script = """
import json, sys, kernweave, kernweave.runtime.profile
from tests.helpers.nets import Net
net = Net()
kernweave.compile(net.model(net.Neg(net.input([1]))))(x0=[1.0])
print(json.dumps([x for x in sys.modules if x.startswith(("cuda", "kernweave.runtime.cuda"))]))
"""
    assert run_script(script) == []


@pytest.mark.skipif(real is None, reason="needs cuda-bindings")
@pytest.mark.skipif(has_real_gpu(), reason=unsuitable("it has a GPU"))
def test_the_real_bindings_without_a_gpu_give_one_message():
    with pytest.raises(UnsupportedError, match="needs an NVIDIA GPU"):
        for_gpu(doubling())


def test_a_missing_extra_is_named(emulated_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(UnsupportedError, match=r"pip install 'kernweave\[cuda\]'"):
        for_gpu(doubling())


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("NO_DEVICE", "the driver finds none"),
        ("STUB_LIBRARY", "no driver is installed"),
        ("NOT_INITIALIZED", "forked"),
        ("SYSTEM_DRIVER_MISMATCH", "did not start: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_a_driver_that_does_not_start_says_why(emulated_gpu, code, words):
    emulated_gpu.fail("cuInit", f"CUDA_ERROR_{code}")
    with pytest.raises(UnsupportedError, match=words):
        driver.device()


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"version": 11080}, UnsupportedError, r"supports CUDA 11\.8, which is too old"),
        ({"newest_ptx": (6, 0)}, UnsupportedError, r"(?s)too old for the PTX.*Unsupported \.vers"),
        ({"capability": (7, 5)}, ArtifactError, "Emulated GPU is only sm_75"),
        ({"capacity": 64}, ArtifactError, "more than is free"),
    ],
)
def test_a_machine_that_falls_short_says_how(emulated_gpu, settings, error, words):
    vars(emulated_gpu).update(settings)
    with pytest.raises(error, match=words):
        for_gpu(layers())


def test_bindings_newer_than_the_driver_are_explained(emulated_gpu):
    def absent(*arguments):
        raise RuntimeError('Function "cuGraphUpload_v2" not found')

    emulated_gpu.cuGraphUpload = absent
    with pytest.raises(UnsupportedError, match="too old for cuGraphUpload"):
        for_gpu(doubling()).profile({"x": [1.0]})


def test_the_log_of_a_failed_load_is_shown(gpu):
    def edit(manifest, objects):
        objects[0] = objects[0].replace(b".version", b"//")

    with pytest.raises(ArtifactError, match=r"(?s)cannot load its code.*ptxas"):
        altered(for_gpu(doubling()), edit)


def test_a_call_too_large_for_the_gpu_leaves_the_model_usable(emulated_gpu):
    model, emulated_gpu.capacity = for_gpu(doubling()), 1 << 12
    assert "not enough memory for the sizes" in message_of(lambda: model(x=[1.0] * 1000))
    emulated_gpu.capacity += 100
    assert only(model(x=[1.0])) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_frees_nothing(emulated_gpu):
    held = [for_gpu(doubling())]
    held.append(only(held[0](x=OnGpu(np.float32([1])))))
    if not (child := os.fork()):
        status = 1
        try:
            before = Counter(emulated_gpu.calls)
            for action in (driver.device, lambda: held[0](x=[1.0]), lambda: held[1].numpy()):
                with pytest.raises(UnsupportedError, match="forked"):
                    action()
            held.clear()
            gc.collect()
            status = int(emulated_gpu.calls != before)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_the_callers_context_is_restored(gpu):
    model, current = for_gpu(layers()), functools.partial(driver.device().call, "cuCtxGetCurrent")

    def around_calls():
        model.run(layer_feeds(1))
        message_of(lambda: model.run(layer_feeds(1) | {"ids": [99]}))
        without = int(current())
        with driver.device():
            model.run(layer_feeds(1))
            return without, bool(int(current()))

    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(around_calls).result() == (0, True)


def test_another_threads_capture_goes_on_while_a_model_loads_runs_and_goes(emulated_gpu):
    def use():
        outputs = for_gpu(layers()).run(layer_feeds(3))
        gc.collect()
        return outputs, emulated_gpu.capture_mode()

    with emulated_gpu.capturing() as capture, ThreadPoolExecutor(1) as other:
        outputs, mode = other.submit(use).result()
    assert capture.is_valid and mode == emulated_gpu.capture_mode()
    assert_close(outputs, for_cpu(layers()).run(layer_feeds(3)), 1e-4)


def test_a_capture_survives_a_model_that_is_collected_during_it(emulated_gpu):
    model = for_gpu(doubling())
    model(x=[1.0])
    with emulated_gpu.capturing() as capture:
        del model
    assert capture.is_valid and not emulated_gpu.live()


def test_a_call_that_this_threads_capture_would_miss_is_refused(emulated_gpu):
    model = for_gpu(doubling())
    with emulated_gpu.capturing(), pytest.raises(KernweaveError, match="is capturing a CUDA graph"):
        model(x=[1.0])
    assert only(model(x=[1.0])) == 2


def test_shared_memory_that_a_capture_kept_from_being_freed_goes_later(emulated_gpu):
    first, second = (only(for_gpu(doubling())(x=OnGpu(np.float32([1])))) for _ in range(2))
    address, _ = address_of(first), address_of(second)
    with emulated_gpu.capturing(), pytest.warns(RuntimeWarning, match="is capturing"):
        del first
    assert address in emulated_gpu.allocations
    assert second.numpy() == 2
    assert address not in emulated_gpu.allocations


def test_the_failure_of_any_driver_call_is_reported_and_survived(emulated_gpu):
    fake, feeds = emulated_gpu, layer_feeds(2)
    fake.version = 13000  # so that every call goes through the bindings
    want = for_cpu(layers()).run(feeds)
    artifact = altered(for_gpu(layers()), lambda manifest, objects: None).artifact
    artifact.manifest["steps"][0]["launch"]["shared_bytes"] += 16
    with driver.device():
        stream, buffer = Stream(driver.device()), Buffer(driver.device(), 256)
    with stream.finishing():
        stream.upload(buffer.address + 4, feeds["extra"].ctypes.data, 64)
    view = dlpack.Borrowed(buffer.address + 4, (2, 8), "float32", True, True, buffer)
    misaligned = SimpleNamespace(
        __dlpack_device__=lambda: (2, 0),
        __dlpack__=lambda **options: dlpack.export(view, (2, 0), None),
    )

    def use(models):
        driver._open.cache_clear()
        models.append(model := model_of(artifact))
        model.profile(feeds)
        for _ in range(2):
            y = only(model.run(feeds | {"extra": misaligned}))
            y.__dlpack__()
            y.numpy()
            del y
        model.run(feeds)

    counts, held = calls_in(fake, lambda: use([])), fake.live()
    assert len(counts) >= 30
    for function, count in counts.items():
        for after in sorted({*range(min(count, 6)), count - 1}):
            fake.fail(function, after=after)
            models, reports = [], []
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    use(models)
                except KernweaveError as error:
                    reports.append(str(error))
                if models and fake.failures == {}:
                    assert_close(models[0].run(feeds), want, 1e-4)
                models.clear()
            reports += [str(warning.message) for warning in caught]
            assert len(reports) == 1 and "CUDA_ERROR_UNKNOWN" in reports[0], (function, after)
            assert function in reports[0] or function == "cuInit"
            if function == "cuCtxPopCurrent":
                fake._stack().pop()
            if function == "cuThreadExchangeStreamCaptureMode":
                vars(fake._threads).pop("capture_mode", None)
            if caught:  # what could not be freed stays
                held = fake.live()
            assert fake.live() == held, (function, after)
    # Forget what the failed finalisers left, keeping only this test's own.
    fake.handles = {stream.number: fake.handles[stream.number]}
    fake.allocations = {buffer.address: fake.allocations[buffer.address]}


def test_a_graph_left_half_updated_is_not_trusted(emulated_gpu):
    model, first, second = for_gpu(layers()), on_gpu(layer_feeds(4)), on_gpu(layer_feeds(4, 1))
    want = on_host(model.run(first))
    emulated_gpu.fail("cuGraphExecKernelNodeSetParams", after=1)
    with pytest.raises(driver.DriverError):
        model.run(second)
    gc.collect()  # so that the same output buffer is used again
    assert_identical(on_host(model.run(first)), want)


def test_an_interrupted_call_leaves_no_failure_behind(emulated_gpu):
    model, wait = for_gpu(layers()), emulated_gpu.cuStreamSynchronize

    def interrupted(stream):
        emulated_gpu.cuStreamSynchronize = wait
        raise KeyboardInterrupt

    emulated_gpu.cuStreamSynchronize = interrupted
    with pytest.raises(KeyboardInterrupt):
        model.run(layer_feeds(1) | {"ids": [99]})
    assert emulated_gpu.launches, "work stayed queued on memory that is gone"
    assert_close(model.run(layer_feeds(1)), for_cpu(layers()).run(layer_feeds(1)), 1e-4)


def test_the_fake_driver_objects_to_misuse(emulated_gpu):
    device, host = driver.device(), (ctypes.c_char * 64)()
    with pytest.raises(Misuse, match="no context"):
        device.call("cuMemAlloc", 16)
    with device:
        stream, buffer = Stream(device), Buffer(device, 32)
        with pytest.raises(Misuse, match="outside any allocation"):
            stream.download(ctypes.addressof(host), buffer.address, 33)
        stream.clear(buffer)
        del buffer
        with pytest.raises(Misuse, match="outside any allocation"):
            stream.wait()
    assert len(emulated_gpu.misuses) == 3
    emulated_gpu.misuses.clear()
