"""The process's GPU, and the one place where the driver is called and its answers are checked."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from kernweave.support.errors import KernweaveError, UnsupportedError

ORDINAL = 0  # CUDA_VISIBLE_DEVICES chooses which GPU this is
_OLDEST_DRIVER = 12000  # the layout of a kernel node's parameters dates from CUDA 12.0
# cuda-bindings 13 knows only the form of cuEventElapsedTime that came with this driver.
_NEWER_EVENT_TIMES = 12080
_NO_DRIVER = "the CUDA target needs an NVIDIA GPU and its driver, but no driver is installed"
_FORKED = (
    "CUDA cannot be used in a process forked from one that had started it; "
    "use multiprocessing's 'spawn' start method"
)
_SWAP_CAPTURE_MODE = "cuThreadExchangeStreamCaptureMode"
_START_FAILURES = {
    "CUDA_ERROR_STUB_LIBRARY": _NO_DRIVER,
    "CUDA_ERROR_NO_DEVICE": (
        "the CUDA target needs an NVIDIA GPU, but the driver finds none; "
        "check nvidia-smi and CUDA_VISIBLE_DEVICES"
    ),
    # What cuInit answers in a child if another library, such as PyTorch, had started CUDA.
    "CUDA_ERROR_NOT_INITIALIZED": f"the NVIDIA driver did not start. Note that {_FORKED}",
}


class DriverError(KernweaveError):
    """A call to the GPU's driver failed. `code` is the name of its CUresult."""

    def __init__(self, function: str, code: str) -> None:
        super().__init__(function, code)
        self.function, self.code = function, code

    @property
    def is_out_of_memory(self) -> bool:
        return self.code == "CUDA_ERROR_OUT_OF_MEMORY"

    @property
    def is_from_capture(self) -> bool:
        return self.code.startswith("CUDA_ERROR_STREAM_CAPTURE_")

    def __str__(self) -> str:
        cause = ", because another library is capturing a CUDA graph" * self.is_from_capture
        return f"the NVIDIA driver's {self.function} failed with {self.code}{cause}"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.capture_modes: list[Any] = []  # the mode to restore at the end of each open block


class Device:
    """The GPU. Inside `with device:`, its primary context is current. PyTorch uses that too.

    Within the block, the thread also ignores the streams that other threads are capturing. By
    default, an allocation or a wait would fail and spoil their captures.
    """

    def __init__(self, api: Any) -> None:
        self.api, self._process, self._thread = api, os.getpid(), _ThreadState()
        self._postponed: deque[tuple[list[tuple[Any, ...]], object]] = deque()
        try:
            (result,) = api.cuInit(0)
        except (RuntimeError, OSError):  # the bindings look for libcuda at their first call
            raise UnsupportedError(_NO_DRIVER) from None
        if result != 0:
            other = f"the NVIDIA driver did not start: {result.name}; check nvidia-smi"
            raise UnsupportedError(_START_FAILURES.get(result.name, other))
        self._version = version = self.call("cuDriverGetVersion")
        self.cuda_version = f"{version // 1000}.{version % 1000 // 10}"
        if version < _OLDEST_DRIVER:
            raise self.too_old("Kernweave, which needs 12.0")
        handle = self.call("cuDeviceGet", ORDINAL)
        name = self.call("cuDeviceGetName", 256, handle)
        self.name: str = name.partition(b"\0")[0].decode(errors="replace")
        kinds = api.CUdevice_attribute
        major, minor = (
            self.call("cuDeviceGetAttribute", kind, handle)
            for kind in (
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: tuple[int, int] = (major, minor)
        modes = api.CUstreamCaptureMode
        self._own_captures_only = modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._no_captures = modes.CU_STREAM_CAPTURE_MODE_RELAXED
        self._context = self.call("cuDevicePrimaryCtxRetain", handle)  # until the process ends

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a driver function and checks its status. Returns the last value that it gives."""
        try:
            answer = getattr(self.api, function)(*arguments)
        except RuntimeError as error:
            if "not found" not in str(error):  # how the bindings report a newer function
                raise
            raise self.too_old(f"{function} in this release of cuda-bindings") from None
        if answer[0] != 0:
            raise DriverError(function, answer[0].name)
        return answer[-1]

    @cached_property
    def _older_event_time(self) -> Callable[..., int]:
        name, pointer = "cuEventElapsedTime", ctypes.c_void_p
        result, address, _ = self.api.cuGetProcAddress(name.encode(), _OLDEST_DRIVER, 0)
        if result != 0 or not address:
            raise self.too_old(name)
        return ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer)(address)

    def milliseconds_between(self, start: Any, end: Any) -> float:
        """Returns the time from one finished event to another."""
        if self._version >= _NEWER_EVENT_TIMES:
            return float(self.call("cuEventElapsedTime", start, end))
        time = ctypes.c_float()
        if result := self._older_event_time(ctypes.byref(time), int(start), int(end)):
            raise DriverError("cuEventElapsedTime", self.api.CUresult(result).name)
        return time.value

    def too_old(self, purpose: str) -> UnsupportedError:
        return UnsupportedError(
            f"upgrade the NVIDIA driver: it supports CUDA {self.cuda_version}, "
            f"which is too old for {purpose}"
        )

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError(_FORKED)

    def __enter__(self) -> None:
        # This thread's own capture must still fail, since it would record none of the model's work.
        self._enter(self._own_captures_only)

    def _enter(self, capture_mode: Any) -> None:
        self.check_process()
        self.call("cuCtxPushCurrent", self._context)
        try:
            self._thread.capture_modes.append(self.call(_SWAP_CAPTURE_MODE, capture_mode))
        except BaseException:
            self.call("cuCtxPopCurrent")
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.call(_SWAP_CAPTURE_MODE, self._thread.capture_modes.pop())
        finally:
            self.call("cuCtxPopCurrent")

    def wait_for_all(self) -> None:
        """Waits for every library's work. The driver refuses that while a stream is captured."""
        self.call("cuCtxSynchronize")
        with suppress(IndexError):  # another thread has taken the rest
            for _ in range(len(self._postponed)):
                self._release(*self._postponed.popleft())

    def own(self, owner: object, destroy: str, handle: Any, needs: object = None) -> Any:
        """Returns `handle`, and arranges to pass it to `destroy` when `owner` is freed.

        `needs` is kept alive until then.
        """
        self.at_end(owner, [(destroy, handle)], needs)
        return handle

    def at_end(self, owner: object, calls: list[tuple[Any, ...]], needs: object = None) -> None:
        """Makes the driver calls that the list holds at the time when `owner` is freed.

        No call is made at the process's exit, which frees everything by itself.
        """
        weakref.finalize(owner, self._release, calls, needs).atexit = False

    def _release(self, calls: list[tuple[Any, ...]], needs: object) -> None:
        if os.getpid() != self._process:  # The resources belong to the parent process.
            return
        try:
            self._enter(self._no_captures)  # the collector may run in the middle of any capture
            try:
                for call in calls:
                    self.call(*call)
            finally:
                self.__exit__()
        except DriverError as error:  # a finaliser has no caller to raise it to
            if error.is_from_capture:  # Only the wait before the frees can fail in this way.
                self._postponed.append((calls, needs))
            warnings.warn(f"while freeing GPU resources, {error}", RuntimeWarning, stacklevel=1)


@cache
def _open() -> Device:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UnsupportedError(
            "the CUDA target needs the package cuda-bindings: pip install 'kernweave[cuda]'"
        ) from None
    return Device(api)


def device() -> Device:
    """Returns the process's GPU, or raises an `UnsupportedError` that says what is missing."""
    found = _open()
    found.check_process()
    return found
