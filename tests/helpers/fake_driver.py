"""A strict stand-in for `cuda.bindings.driver`, whose kernels run in the PTX emulator.

Enums, handles and structures are the real package's. Device memory is host memory. A stream does
nothing until something waits for it, so a missing wait shows. A broken precondition raises
`Misuse`, where the real driver might return an error or might corrupt memory.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import re
import struct
import sys
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from kernweave.runtime.cuda import driver
from kernweave.runtime.cuda.array import DeviceArray
from kernweave.runtime.cuda.model import CudaModel
from kernweave.support.errors import UnsupportedError

try:
    from cuda.bindings import driver as real
except ImportError:
    real = None

CONTEXT = 0xC0
GARBAGE = 0xFF  # a NaN in every float type
DEFAULT_SHARED_BYTES, MOST_SHARED_BYTES = 48 << 10, 99 << 10  # the least of any GPU since sm_80
MOST_PARAMETER_BYTES = 4096  # before CUDA 12.1, and for PTX before 8.1
# The driver that each function needs, as cuda-bindings 13 looks it up. Releases 12.8 and 12.9 ask
# for the same, except that they use the first form of cuEventElapsedTime, which any driver has.
_BY_VERSION = {
    2000: "cuInit cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuCtxSynchronize cuEventCreate "
    "cuEventRecord cuModuleGetFunction cuModuleUnload cuStreamCreate cuStreamSynchronize",
    2010: "cuModuleLoadDataEx",
    2020: "cuDriverGetVersion",
    3020: "cuMemAlloc cuMemFree cuMemcpyDtoDAsync cuMemcpyDtoHAsync cuMemcpyHtoDAsync "
    "cuMemsetD8Async cuStreamWaitEvent",
    4000: "cuCtxGetCurrent cuCtxPopCurrent cuCtxPushCurrent cuEventDestroy cuStreamDestroy",
    7000: "cuDevicePrimaryCtxRetain",
    9000: "cuFuncSetAttribute",
    10000: "cuGraphCreate cuGraphDestroy cuGraphExecDestroy cuGraphLaunch",
    10010: "cuThreadExchangeStreamCaptureMode",
    11010: "cuGraphAddEventRecordNode cuGraphUpload",
    11040: "cuGraphInstantiate",
    12000: "cuGetProcAddress cuGraphAddKernelNode cuGraphExecKernelNodeSetParams",
    12080: "cuEventElapsedTime",
}
NEEDED_DRIVER = {name: version for version, names in _BY_VERSION.items() for name in names.split()}
# Whether these may be called during a capture depends on the calling thread's mode.
_UNSAFE_IN_CAPTURE = {"cuMemAlloc", "cuMemFree", "cuStreamSynchronize", "cuModuleUnload"}
_EventTime = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p
)
_NEED_NO_CONTEXT = {
    "cuGetProcAddress",
    "cuInit",
    "cuDriverGetVersion",
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuCtxPushCurrent",
    "cuCtxGetCurrent",
}


class Misuse(AssertionError):
    """A call broke a documented precondition."""


class _Refusal(Exception):
    """A call returns this CUresult, by name."""


def require(condition, message):
    if not condition:
        raise Misuse(message)


class Launch(NamedTuple):
    entry: str
    grid: tuple
    block: tuple
    shared_bytes: int


class _Kernel(NamedTuple):
    function: int
    launch: Launch
    parameters: bytes


@dataclass
class _Graph:
    nodes: dict = field(default_factory=dict)  # a _Kernel, or an event's handle
    source: int = 0  # of an instance


@functools.lru_cache(maxsize=256)
def _parse(ptx):
    from tests.helpers import emulator

    return emulator.Module(ptx)


def _entry_point(method):
    """Counts, checks the context, fails on request, and answers as the bindings do."""
    name, oldest = method.__name__, NEEDED_DRIVER[method.__name__]
    returns = inspect.signature(method).return_annotation is not None

    @functools.wraps(method)
    def call(self, *arguments):
        if self.version < oldest:
            raise RuntimeError(f'Function "{name}" not found')
        with self._lock:
            self.calls[name] += 1
            try:
                require(self._started or name in ("cuInit", "cuDriverGetVersion"), "no cuInit")
                require(name in _NEED_NO_CONTEXT or self._stack(), "no context is current")
                if code := self.failures.pop((name, self.calls[name]), None):
                    raise _Refusal(code)
                self._check_capture(name)
                result, value = "CUDA_SUCCESS", method(self, *arguments)
            except _Refusal as refusal:
                result, value = refusal.args[0], None
            except Misuse as misuse:
                self.misuses.append(f"{name}: {misuse}")  # a finaliser would swallow it
                raise
            values = value if type(value) is tuple else [value] * returns
            return (getattr(real.CUresult, result), *values)

    return call


class FakeDriver:
    """An entry point annotated `-> None` returns only its status."""

    def __init__(self):
        self.launches, self.calls, self.seed = [], Counter(), 0
        self.capability, self.version, self.newest_ptx = (9, 0), 12000, (8, 0)  # the oldest driver
        self.capacity = 4 << 30
        self.failures, self.misuses = {}, []
        self.allocations = {}  # by address
        self.handles = {}  # the kind of each and its object, by number
        self._numbers = itertools.count(0x1000, 0x10)
        self._lock, self._threads = threading.RLock(), threading.local()
        self._started = self._retained = False
        self._clock = 0.0  # milliseconds
        self._capture = None
        self._older_event_time = _EventTime(self._write_event_time)

    def __getattr__(self, name):
        if not name.startswith("CU"):
            raise AttributeError(f"the fake driver lacks {name}")
        return getattr(real, name)

    def fail(self, function, code="CUDA_ERROR_UNKNOWN", after=0):
        """Makes one call of a function fail, once `after` more have succeeded."""
        self.failures[function, self.calls[function] + after + 1] = code

    def live(self):
        """How many resources of each kind have not been destroyed."""
        kinds = [kind for kind, _ in self.handles.values() if kind != "CUfunction"]
        return Counter(kinds + ["memory"] * len(self.allocations))

    @contextlib.contextmanager
    def capturing(self):
        """As if another library captured a stream on this thread, in the default, global mode."""
        self._capture = SimpleNamespace(thread=threading.get_ident(), is_valid=True)
        try:
            yield self._capture
        finally:
            self._capture = None

    def capture_mode(self):
        default = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        return getattr(self._threads, "capture_mode", default)

    def _check_capture(self, function):
        if not self._capture:
            return
        mode = self.capture_mode().name.removeprefix("CU_STREAM_CAPTURE_MODE_")
        is_own = self._capture.thread == threading.get_ident()
        is_watched = mode == "GLOBAL" or (mode == "THREAD_LOCAL" and is_own)
        if function == "cuCtxSynchronize" or (is_watched and function in _UNSAFE_IN_CAPTURE):
            self._capture.is_valid = False
            raise _Refusal("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")

    # Handles and memory

    def _stack(self):
        return self._threads.__dict__.setdefault("stack", [])

    def _new(self, kind, content):
        number = next(self._numbers)
        self.handles[number] = kind, content
        return getattr(real, kind)(number)

    def _get(self, kind, handle):
        require(isinstance(handle, int | getattr(real, kind)), f"{handle!r} is no {kind}")
        found, content = self.handles.get(int(handle), (None, None))
        require(found == kind, f"{handle!r} is no live {kind}")
        return content

    def _destroy(self, kind, handle):
        self._get(kind, handle)
        del self.handles[int(handle)]

    def _allocation_at(self, address):
        for start, memory in self.allocations.items():
            if start <= address <= start + memory.size:
                return start, memory.size
        return None

    def _check_device(self, address, size):
        require(isinstance(address, int | real.CUdeviceptr), f"{address!r} is no device address")
        start, length = self._allocation_at(int(address)) or (0, 0)
        require(size > 0 and int(address) + size <= start + length, "outside any allocation")

    def _check_host(self, address):
        require(type(address) is int and address, f"{address!r} is no host address")
        require(not self._allocation_at(address), "device memory given as the host's")

    # The device and its context

    @_entry_point
    def cuInit(self, flags) -> None:
        require(flags == 0, "flags must be 0")
        self._started = True

    @_entry_point
    def cuDriverGetVersion(self):
        return self.version

    @_entry_point
    def cuGetProcAddress(self, name, version, flags):
        require(version <= self.version, "a version that is newer than the driver")
        require(name == b"cuEventElapsedTime" and version < 12080 and flags == 0, "not modelled")
        found = real.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS
        return ctypes.cast(self._older_event_time, ctypes.c_void_p).value, found

    @_entry_point
    def cuThreadExchangeStreamCaptureMode(self, mode):
        require(isinstance(mode, real.CUstreamCaptureMode), "no mode")
        earlier, self._threads.capture_mode = self.capture_mode(), mode
        return earlier

    @_entry_point
    def cuDeviceGet(self, ordinal):
        require(ordinal == 0, "there is one device")
        return real.CUdevice(0)

    @_entry_point
    def cuDeviceGetName(self, length, device):
        require(isinstance(device, real.CUdevice), "no device")
        return b"Emulated GPU\0".ljust(length, b" ")  # the bindings return the whole buffer

    @_entry_point
    def cuDeviceGetAttribute(self, attribute, device):
        require(isinstance(attribute, real.CUdevice_attribute), "no attribute")
        require(isinstance(device, real.CUdevice), "no device")
        part = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return self.capability[("MAJOR", "MINOR").index(part)]

    @_entry_point
    def cuDevicePrimaryCtxRetain(self, device):
        require(isinstance(device, real.CUdevice), "no device")
        self._retained = True
        return real.CUcontext(CONTEXT)

    @_entry_point
    def cuCtxPushCurrent(self, context) -> None:
        require(self._retained and int(context) == CONTEXT, "not a retained context")
        self._stack().append(context)

    @_entry_point
    def cuCtxPopCurrent(self):
        return self._stack().pop()

    @_entry_point
    def cuCtxGetCurrent(self):
        return self._stack()[-1] if self._stack() else real.CUcontext(0)

    @_entry_point
    def cuCtxSynchronize(self) -> None:
        for kind, queue in list(self.handles.values()):
            if kind == "CUstream":
                self._drain(queue)

    # Streams and events

    def _drain(self, queue, done=lambda: False):
        try:
            while queue and not done():
                queue.popleft()()
        except BaseException:
            queue.clear()
            raise

    @_entry_point
    def cuStreamCreate(self, flags):
        require(flags == 1, "only streams that ignore the default one are modelled")
        return self._new("CUstream", deque())

    @_entry_point
    def cuStreamSynchronize(self, stream) -> None:
        self._drain(self._get("CUstream", stream))

    @_entry_point
    def cuStreamDestroy(self, stream) -> None:
        self._drain(self._get("CUstream", stream))  # its work still runs
        self._destroy("CUstream", stream)

    @_entry_point
    def cuEventCreate(self, flags):
        require(flags in (0, 2), "only CU_EVENT_DISABLE_TIMING is modelled")
        return self._new("CUevent", SimpleNamespace(timed=not flags, record=None))

    def _record(self, event, queue):
        self._get("CUevent", event).record = record = SimpleNamespace(queue=queue, time=None)
        queue.append(lambda: setattr(record, "time", self._clock))

    @_entry_point
    def cuEventRecord(self, event, stream) -> None:
        self._record(event, self._get("CUstream", stream))

    @_entry_point
    def cuStreamWaitEvent(self, stream, event, flags) -> None:
        if record := self._get("CUevent", event).record:
            wait = functools.partial(self._drain, record.queue, lambda: record.time is not None)
            self._get("CUstream", stream).append(wait)

    @_entry_point
    def cuEventElapsedTime(self, start, end):
        first, last = self._get("CUevent", start), self._get("CUevent", end)
        require(all(x.timed and x.record for x in (first, last)), "untimed, or never recorded")
        if None in (first.record.time, last.record.time):
            raise _Refusal("CUDA_ERROR_NOT_READY")
        return last.record.time - first.record.time

    def _write_event_time(self, milliseconds, start, end):
        """The first form of cuEventElapsedTime, as a C function."""
        try:
            milliseconds[0] = FakeDriver.cuEventElapsedTime.__wrapped__(self, start, end)
        except _Refusal as refusal:
            return int(getattr(real.CUresult, refusal.args[0]))
        except Misuse as misuse:
            self.misuses.append(f"cuEventElapsedTime: {misuse}")
        return 0

    @_entry_point
    def cuEventDestroy(self, event) -> None:
        self._destroy("CUevent", event)

    # Memory

    @_entry_point
    def cuMemAlloc(self, size):
        require(type(size) is int and 0 < size < 1 << 64, f"cannot allocate {size!r} bytes")
        if size + sum(memory.size for memory in self.allocations.values()) > self.capacity:
            raise _Refusal("CUDA_ERROR_OUT_OF_MEMORY")
        block = np.full(size + 512, GARBAGE, np.uint8)
        memory = block[256 - block.ctypes.data % 256 :][:size]
        self.allocations[memory.ctypes.data] = memory
        return real.CUdeviceptr(memory.ctypes.data)

    @_entry_point
    def cuMemFree(self, address) -> None:
        """It does not wait, as the driver only may. Queued work will find the memory gone."""
        require(int(address) in self.allocations, "not an allocation")
        del self.allocations[int(address)]

    def _queue(self, stream, work, size, *device_addresses):
        def check():
            for address in device_addresses:
                self._check_device(address, size)

        check()
        self._get("CUstream", stream).extend([check, work])

    def _queue_copy(self, target, source, size, stream, *device_addresses):
        copy = functools.partial(ctypes.memmove, int(target), int(source), size)
        self._queue(stream, copy, size, *device_addresses)

    @_entry_point
    def cuMemcpyHtoDAsync(self, target, source, size, stream) -> None:
        self._check_host(source)
        self._queue_copy(target, source, size, stream, target)

    @_entry_point
    def cuMemcpyDtoHAsync(self, target, source, size, stream) -> None:
        self._check_host(target)
        self._queue_copy(target, source, size, stream, source)

    @_entry_point
    def cuMemcpyDtoDAsync(self, target, source, size, stream) -> None:
        require(abs(int(target) - int(source)) >= size, "the ranges overlap")
        self._queue_copy(target, source, size, stream, target, source)

    @_entry_point
    def cuMemsetD8Async(self, target, value, size, stream) -> None:
        require(0 <= value < 256, "not a byte")
        self._queue(stream, lambda: ctypes.memset(int(target), value, size), size, target)

    # Modules

    @_entry_point
    def cuModuleLoadDataEx(self, image, count, options, values):
        require(isinstance(image, bytes) and image.endswith(b"\0"), "PTX must end with a NUL")
        require(count == len(options) == len(values), "the count of options is wrong")
        require(all(isinstance(option, real.CUjit_option) for option in options), "no option")
        given = {option.name: value for option, value in zip(options, values, strict=True)}
        log = given.get("CU_JIT_ERROR_LOG_BUFFER", bytearray())
        room = given.get("CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES", 0)
        require(isinstance(log, bytearray) and room <= len(log), "the log is not writable")

        def refuse(code, message):
            text = f"ptxas fatal   : {message}".encode()[: max(room - 1, 0)]
            log[: len(text)] = text
            raise _Refusal(code)

        ptx = image[:-1].decode("ascii")
        header = re.search(r"\.version (\d+)\.(\d+)\s+\.target sm_(\d+)", ptx)
        if not header:
            refuse("CUDA_ERROR_INVALID_PTX", "Missing .version directive at start of file")
        major, minor, architecture = map(int, header.groups())
        if (major, minor) > self.newest_ptx:
            refuse("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", f"Unsupported .version {major}.{minor}")
        if divmod(architecture, 10) > self.capability:
            refuse("CUDA_ERROR_INVALID_PTX", "SM version specified by .target is higher")
        if any(sum(x.parameter_sizes) > MOST_PARAMETER_BYTES for x in _parse(ptx).entries.values()):
            refuse("CUDA_ERROR_INVALID_PTX", "Entry function uses too much parameter space")
        return self._new("CUmodule", _parse(ptx))

    @_entry_point
    def cuModuleGetFunction(self, module, name):
        require(isinstance(name, bytes), "a name is bytes")
        if name.decode() not in self._get("CUmodule", module).entries:
            raise _Refusal("CUDA_ERROR_NOT_FOUND")
        function = SimpleNamespace(module=module, entry=name.decode(), shared=DEFAULT_SHARED_BYTES)
        return self._new("CUfunction", function)

    @_entry_point
    def cuFuncSetAttribute(self, function, attribute, value) -> None:
        kinds = real.CUfunction_attribute
        require(attribute is kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "not modelled")
        require(0 <= value <= MOST_SHARED_BYTES, f"{value} bytes of shared memory")
        self._get("CUfunction", function).shared = value

    @_entry_point
    def cuModuleUnload(self, module) -> None:
        self._destroy("CUmodule", module)

    # Graphs

    def _kernel(self, node):
        """Copies the parameters now, as the driver does."""
        require(isinstance(node, real.CUDA_KERNEL_NODE_PARAMS), "no kernel parameters")
        function = self._get("CUfunction", node.func)
        sizes = self._get("CUmodule", function.module).entries[function.entry].parameter_sizes
        grid = node.gridDimX, node.gridDimY, node.gridDimZ
        block = node.blockDimX, node.blockDimY, node.blockDimZ
        require(min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16, f"grid {grid}")
        require(0 < np.prod(block) <= 1024 and block[2] <= 64, f"block {block}")
        require(node.sharedMemBytes <= function.shared, "more shared memory than was opted into")
        require(int(node.kernelParams) and not int(node.extra), "only kernelParams is modelled")
        pointers = (ctypes.c_void_p * len(sizes)).from_address(int(node.kernelParams))
        parameters = b"".join(map(ctypes.string_at, pointers, sizes))
        launch = Launch(function.entry, grid, block, node.sharedMemBytes)
        return _Kernel(int(node.func), launch, parameters)

    def _run(self, kernel):
        module = self._get("CUmodule", self._get("CUfunction", kernel.function).module)
        words = [word for (word,) in struct.iter_unpack("Q", kernel.parameters)]
        if len(kernel.parameters) == MOST_PARAMETER_BYTES and words[-1] in self.allocations:
            table = self.allocations[words[-1]]  # which may hold further parameters
            words += table[: table.size // 8 * 8].view(np.uint64).tolist()
        # A kernel may touch only the allocations that it was pointed at.
        reached = {word: found for word in words if (found := self._allocation_at(word))}
        require(not any(word % 16 for word in reached), "an address is not aligned to 16 bytes")
        launch, seed = kernel.launch, self.seed
        self.launches.append(launch)
        self.seed += 1
        self._clock += 0.002 + 0.001 * int(np.prod(launch.grid))
        module.launch(
            launch.entry,
            grid=launch.grid,
            block=launch.block,
            shared_bytes=launch.shared_bytes,
            parameters=kernel.parameters,
            memory=sorted(set(reached.values())),
            seed=seed,
        )

    @_entry_point
    def cuGraphCreate(self, flags):
        require(flags == 0, "flags must be 0")
        return self._new("CUgraph", _Graph())

    def _add_node(self, graph, dependencies, count, content):
        nodes = self._get("CUgraph", graph).nodes
        require(isinstance(dependencies, list | tuple), "dependencies are a list")
        require(all(isinstance(x, real.CUgraphNode) for x in dependencies), "not nodes")
        require(count == len(dependencies), "the count of dependencies is wrong")
        latest = list(itertools.islice(reversed(nodes), 1))
        require([int(x) for x in dependencies] == latest, "the nodes would run concurrently")
        nodes[number := next(self._numbers)] = content
        return real.CUgraphNode(number)

    @_entry_point
    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        return self._add_node(graph, dependencies, count, self._kernel(parameters))

    @_entry_point
    def cuGraphAddEventRecordNode(self, graph, dependencies, count, event):
        self._get("CUevent", event)
        return self._add_node(graph, dependencies, count, event)

    @_entry_point
    def cuGraphInstantiate(self, graph, flags):
        require(flags == 0, "no flag is modelled")
        return self._new("CUgraphExec", _Graph(dict(self._get("CUgraph", graph).nodes), int(graph)))

    @_entry_point
    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters) -> None:
        instance = self._get("CUgraphExec", executable)
        require(int(node) in self._get("CUgraph", instance.source).nodes, "another graph's node")
        require(isinstance(instance.nodes[int(node)], _Kernel), "not a kernel node")
        instance.nodes[int(node)] = self._kernel(parameters)

    @_entry_point
    def cuGraphUpload(self, executable, stream) -> None:
        self._get("CUgraphExec", executable)
        self._get("CUstream", stream)

    @_entry_point
    def cuGraphLaunch(self, executable, stream) -> None:
        queue = self._get("CUstream", stream)
        for node in self._get("CUgraphExec", executable).nodes.values():
            if isinstance(node, _Kernel):
                queue.append(functools.partial(self._run, node))
            else:
                self._record(node, queue)

    @_entry_point
    def cuGraphExecDestroy(self, executable) -> None:
        self._destroy("CUgraphExec", executable)

    @_entry_point
    def cuGraphDestroy(self, graph) -> None:
        self._destroy("CUgraph", graph)


def _leaks(fake):
    """A failed test or another fixture may still hold a model, which is no leak."""
    if fake.live():
        gc.collect()
    if not fake.live():
        return {}
    owners = (x for x in gc.get_objects() if type(x) in (CudaModel, DeviceArray))
    held = any(hasattr(x, "_stream") and x._stream.device.api is fake for x in owners)
    return {} if held else fake.live()


@pytest.fixture
def emulated_gpu(monkeypatch):
    """The fake driver, in the real one's place."""
    from tests.helpers import emulator

    if real is None or not emulator.available():
        pytest.skip("needs cuda-bindings and the PTX emulator")
    fake = FakeDriver()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    monkeypatch.setattr(driver, "_open", functools.cache(driver._open.__wrapped__))
    yield fake
    assert not _leaks(fake)
    assert not fake.misuses
    assert not fake._stack(), "a context was left current"
    assert fake.capture_mode().name.endswith("GLOBAL"), "the capture mode was left changed"


@functools.cache
def has_real_gpu():
    try:
        return real is not None and driver.Device(real).capability >= (8, 0)
    except UnsupportedError:
        return False


@pytest.fixture
def gpu(request):
    """None on a real GPU, and otherwise `emulated_gpu`, which must be imported beside it."""
    return None if has_real_gpu() else request.getfixturevalue("emulated_gpu")
