"""DLPack's structures, against NumPy's and PyTorch's own, on host memory."""

import ctypes
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from kernweave.runtime.cuda import dlpack

TYPES = [
    *("bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "complex64"),
    *("complex128", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]
HOST = (dlpack.CPU, 0)


class Producer:
    """Host tensors take no stream."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, *, stream, max_version):
        return self.tensor.__dlpack__(max_version=max_version)


class OldProducer(Producer):
    def __dlpack__(self, *, stream):
        return self.tensor.__dlpack__()


class Capsule:
    def __init__(self, capsule):
        self.__dlpack__ = lambda **options: capsule


def exported(array, max_version, dense=True, writable=True):
    view = dlpack.Borrowed(array.ctypes.data, array.shape, array.dtype.name, dense, writable, array)
    return dlpack.export(view, HOST, max_version)


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_pytorch_tensors_of_every_type_are_read(producer):
    for name in TYPES:
        tensor = torch.empty(4, 3, dtype=getattr(torch, name))[1:]
        found = dlpack.borrow(producer(tensor), 1)
        assert found[:5] == (tensor.data_ptr(), (3, 3), name, True, True)


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0)])
def test_pytorch_reads_arrays_of_every_type(max_version):
    for name in TYPES:
        array = np.ones((2, 3), getattr(ml_dtypes, name, name))
        capsule = exported(array, max_version)
        assert ("dltensor_versioned" in repr(capsule)) == (max_version == (1, 0))
        tensor = torch.from_dlpack(capsule)
        assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), array.ctypes.data)
        assert (tensor.shape, tensor.stride()) == ((2, 3), (3, 1))


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_strides_decide_what_is_dense(library):
    whole = np.zeros((4, 6), np.float32)
    views = [whole, whole.T, whole[:, :3], whole[::2], whole[::4], whole[:0, ::2], whole[0, 0, ...]]
    for view in [*views, whole[:, None], whole[:, :1]]:
        found = dlpack.borrow(Producer(library(view)), 1)
        assert (found.shape, found.dense) == (view.shape, view.flags.c_contiguous)


def test_null_strides_an_offset_and_lanes_are_read():
    array = np.zeros((4, 6), np.float32).T
    capsule = array.__dlpack__()
    # A DLTensor's words: data, device, rank and type, shape, strides, byte_offset.
    words = (ctypes.c_uint64 * 6).from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
    words[2] += 3 << 48
    words[4:] = 0, 32
    found = dlpack.borrow(Capsule(capsule), 1)
    assert (found.address, found.dense) == (array.ctypes.data + 32, True)
    assert found.dtype == "DLPack type 2 with 4 x 32 bits"


def test_the_flags_travel():
    array = np.zeros(3)
    assert np.from_dlpack(Capsule(exported(array, (1, 0)))).flags.writeable
    assert not np.from_dlpack(Capsule(exported(array, (1, 0), writable=False))).flags.writeable
    assert not dlpack.borrow(Capsule(array.__dlpack__(max_version=(1, 0), copy=True)), 1).writable
    array.flags.writeable = False
    assert not dlpack.borrow(Producer(array), 1).writable


def test_a_repeated_element_has_no_strides():
    array = np.arange(6.0).reshape(2, 3)
    assert torch.from_dlpack(exported(array, None, dense=False, writable=False)).stride() == (0, 0)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize(
    "hold", [torch.from_dlpack, lambda x: dlpack.borrow(Capsule(x), 1), lambda unused: unused]
)
def test_memory_lasts_exactly_as_long_as_its_holder(hold, max_version):
    array = np.zeros(3)
    alive, holder = weakref.ref(array), hold(exported(array, max_version))
    del array
    assert alive() is not None
    del holder
    assert alive() is None


def test_what_cannot_be_exchanged_is_refused():
    with pytest.raises(BufferError, match="no type for int4"):
        exported(np.zeros(3, ml_dtypes.int4), None)
    used = np.zeros(3).__dlpack__()
    torch.from_dlpack(used)
    with pytest.raises(BufferError, match="used_dltensor"):
        dlpack.borrow(Capsule(used), 1)
    future = np.zeros(3).__dlpack__(max_version=(1, 0))
    ctypes.c_uint32.from_address(dlpack._capsule_pointer(future, b"dltensor_versioned")).value = 2
    with pytest.raises(BufferError, match=r"DLPack 2\."):
        dlpack.borrow(Capsule(future), 1)
