"""The arrays that a call returns when its inputs were on the GPU."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from kernweave.runtime.cuda import dlpack
from kernweave.runtime.cuda.driver import ORDINAL
from kernweave.runtime.cuda.memory import Buffer, Lease, Stream


class DeviceArray:
    """A finished result in GPU memory, which DLPack consumers such as PyTorch take uncopied."""

    __slots__ = ("_dense", "_dtype", "_lease", "_shape", "_stream")

    def __init__(
        self,
        lease: Lease,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        stream: Stream,
        dense: bool = True,  # a placeholder repeats one zero instead
    ) -> None:
        self._lease, self._shape, self._dtype = lease, shape, dtype
        self._stream, self._dense = stream, dense

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __repr__(self) -> str:
        return f"<kernweave array {self._dtype}{list(self._shape)} on cuda:{ORDINAL}>"

    def _view(self) -> dlpack.Borrowed:
        address, name = self._lease.buffer.address, dlpack.name_of(self._dtype)
        return dlpack.Borrowed(address, self._shape, name, self._dense, self._dense, self._lease)

    def _settled(self) -> dlpack.Borrowed:
        """Waits for any consumer's writes to the tensor, and then returns it."""
        if self._lease.buffer.exported:
            with self._stream.device:
                self._stream.device.wait_for_all()
        return self._view()

    def numpy(self) -> np.ndarray:
        """Returns a copy in host memory."""
        if not self._dense:
            return np.zeros(self._shape, self._dtype)
        return self._stream.fetch(self._settled().address, self._shape, self._dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach NumPy without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, ORDINAL

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Exports the array. The call that made it has ended, so `stream` need not wait for it."""
        here = self.__dlpack_device__()
        wanted = here if dl_device is None else tuple(dl_device)
        if wanted == (dlpack.CPU, 0) and copy is not False:
            host = self.numpy()
            view = dlpack.Borrowed(host.ctypes.data, host.shape, host.dtype.name, True, True, host)
            return dlpack.export(view, (dlpack.CPU, 0), max_version)
        if wanted != here:
            raise BufferError(
                f"an array on cuda:{ORDINAL} can only stay there or be copied to the CPU"
            )
        self._stream.device.check_process()
        shared = self._copy() if copy else self
        capsule = dlpack.export(shared._view(), here, max_version)
        shared._lease.buffer.mark_exported(True)
        return capsule

    def _copy(self) -> DeviceArray:
        stream, size = self._stream, math.prod(self._shape) * self._dtype.itemsize
        with stream.finishing():
            buffer = Buffer(stream.device, size)
            if self._dense:
                stream.copy(buffer.address, self._settled().address, size)
            else:
                stream.clear(buffer)
        return DeviceArray(Lease(buffer, deque(maxlen=0)), self._shape, self._dtype, stream)
