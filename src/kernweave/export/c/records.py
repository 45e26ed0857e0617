"""The records and codes that the object shares with C. `header.h.in` declares the same ones."""

from enum import IntEnum

MAX_RANK = 16
MESSAGE_BYTES = 1024


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_PROCESSOR = 2
    BAD_WEIGHTS = 3
    BAD_INPUT = 4
    BAD_SIZES = 5
    BAD_BUFFER = 6
    BAD_INDEX = 7
    NO_MEMORY = 8


class Tensor(IntEnum):
    """The 64-bit words of a `kernweave_tensor`."""

    DATA = 0
    BYTES = 1
    DTYPE = 2
    RANK = 3
    SHAPE = 4


TENSOR_WORDS = Tensor.SHAPE + MAX_RANK

# The keys are NumPy's names, and the numbers are those of ONNX's TensorProto.
DTYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
}
