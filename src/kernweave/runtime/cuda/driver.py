"""The process's GPU, and the one place where the driver is called and its answers are checked."""

from __future__ import annotations

import importlib
import os
import warnings
import weakref
from functools import cache
from typing import Any

from kernweave.errors import KernweaveError, UnsupportedError

ORDINAL = 0  # CUDA_VISIBLE_DEVICES chooses which GPU this is
_OLDEST_DRIVER = 12000  # the layout of a kernel node's parameters dates from CUDA 12.0
_NO_DRIVER = "the CUDA target needs an NVIDIA GPU and its driver, but no driver is installed"
_FORKED = (
    "CUDA cannot be used in a process forked from one that had started it; "
    "use multiprocessing's 'spawn' start method"
)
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

    def __str__(self) -> str:
        return f"the NVIDIA driver's {self.function} failed with {self.code}"


class Device:
    """Inside `with device:` its primary context, which PyTorch also uses, is the current one."""

    def __init__(self, api: Any) -> None:
        self.api, self._process = api, os.getpid()
        try:
            (result,) = api.cuInit(0)
        except (RuntimeError, OSError):  # the bindings look for libcuda at their first call
            raise UnsupportedError(_NO_DRIVER) from None
        if result != 0:
            other = f"the NVIDIA driver did not start: {result.name}; check nvidia-smi"
            raise UnsupportedError(_START_FAILURES.get(result.name, other))
        version = self.call("cuDriverGetVersion")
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
        self._context = self.call("cuDevicePrimaryCtxRetain", handle)  # until the process ends

    def call(self, function: str, *arguments: Any) -> Any:
        """What a driver function returns after its status, if that is success."""
        try:
            answer = getattr(self.api, function)(*arguments)
        except RuntimeError as error:
            if "not found" not in str(error):  # how the bindings report a newer function
                raise
            raise self.too_old(f"{function} in this release of cuda-bindings") from None
        if answer[0] != 0:
            raise DriverError(function, answer[0].name)
        return answer[-1]

    def too_old(self, purpose: str) -> UnsupportedError:
        return UnsupportedError(
            f"upgrade the NVIDIA driver: it supports CUDA {self.cuda_version}, "
            f"which is too old for {purpose}"
        )

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError(_FORKED)

    def __enter__(self) -> None:
        self.check_process()
        self.call("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        self.call("cuCtxPopCurrent")

    def own(self, owner: object, destroy: str, handle: Any, needs: object = None) -> Any:
        """Gives `handle` to the function `destroy` when `owner` goes. `needs` outlives it."""
        self.at_end(owner, [(destroy, handle)], needs)
        return handle

    def at_end(self, owner: object, calls: list[tuple[Any, ...]], needs: object = None) -> None:
        """Makes the calls that the list holds when `owner` goes. An exit frees all by itself."""
        weakref.finalize(owner, self._release, calls, needs).atexit = False

    def _release(self, calls: list[tuple[Any, ...]], needs: object) -> None:
        if os.getpid() != self._process:  # they are the parent's
            return
        try:
            with self:
                for call in calls:
                    self.call(*call)
        except DriverError as error:  # a finaliser has no caller to raise it to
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
    """The process's GPU, or an UnsupportedError that says what is missing."""
    found = _open()
    found.check_process()
    return found
