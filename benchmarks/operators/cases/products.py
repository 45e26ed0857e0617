"""Matrix products, attention and recurrences."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.operators.net import Case, Net

Shape = tuple[int, ...]
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def _rows(n: Net, shape: Shape, dtype: DTypeLike) -> str:
    return n.input(*shape, dtype=dtype, free=range(len(shape) - 1))


def _by_weights(left: Shape, right: Shape, dtype: DTypeLike = np.float32) -> Case:
    return lambda n: n.op("MatMul", _rows(n, left, dtype), n.weights(*right, dtype=dtype))


def _by_input(left: Shape, right: Shape, dtype: DTypeLike = np.float32) -> Case:
    free = [
        axis for axis in range(len(right)) if axis != max(len(right) - 2, 0) and right[axis] > 1
    ]
    return lambda n: n.op("MatMul", _rows(n, left, dtype), n.input(*right, dtype=dtype, free=free))


def _gemm(left: Shape, right: Shape, **attributes: Any) -> Case:
    return lambda n: n.op("Gemm", n.input(*left), n.input(*right), **attributes)


def _integers(left: Shape, right: Shape) -> Case:
    return lambda n: n.op(
        "MatMulInteger", _rows(n, left, np.uint8), n.weights(*right, dtype=np.int8)
    )


def _einsum(equation: str, *shapes: Shape, free: Shape = ()) -> Case:
    return lambda n: n.op("Einsum", *(n.input(*x, free=free) for x in shapes), equation=equation)


def _recurrent(op: str, sequence: Shape, hidden: int, ways: int = 1, **attributes: Any) -> Case:
    """`sequence` holds the steps, the batch and the features."""
    gates, direction = _GATES[op] * hidden, "forward" if ways == 1 else "bidirectional"

    def build(n: Net) -> str:
        x, biases = n.input(*sequence, free=(1,)), n.weights(ways, 2 * gates)
        weights = n.weights(ways, gates, sequence[-1]), n.weights(ways, gates, hidden)
        return n.op(op, x, *weights, biases, hidden_size=hidden, direction=direction, **attributes)

    return build


def _attention(batch: int, queries: int, keys: int, size: int) -> Case:
    def build(n: Net) -> str:
        q, k, v = (n.input(batch, count, size, free=(1,)) for count in (queries, keys, keys))
        scores = n.op("MatMul", q, n.op("Transpose", k, perm=[0, 2, 1]))
        return n.op("MatMul", n.op("Softmax", scores), v)

    return build


def _grouped_attention(n: Net) -> list[str]:
    """One new token meets a past of 1,023."""
    heads, kv_heads, size, past = 32, 8, 64, 1023
    token = [n.input(1, 1, count * size, free=()) for count in (heads, kv_heads, kv_heads)]
    cache = [n.input(1, kv_heads, past, size, free=(2,)) for _ in range(2)]
    lengths = n.feed(np.array([past], np.int32)), n.feed(np.int32(past + 1))
    counts = {"num_heads": heads, "kv_num_heads": kv_heads}
    operands = *token, *cache, *lengths
    return n.ops(3, "GroupQueryAttention", *operands, domain="com.microsoft", **counts)


CASES: dict[str, Case] = {
    "matmul_gemv": _by_weights((1, 2048), (2048, 2048)),
    "matmul_gemv_input": _by_input((1, 2048), (2048, 2048)),
    "matmul_matvec": _by_input((20000, 384), (384, 1)),
    "matmul_skinny": _by_weights((100000, 3), (3, 3)),
    "matmul_deep": _by_input((8, 100000), (100000, 8)),
    "matmul_batch4x4": _by_input((20000, 4, 4), (20000, 4, 4)),
    "matmul_batched": _by_input((96, 49, 32), (96, 32, 49)),
    "matmul_f64": _by_weights((256, 512), (512, 512), np.float64),
    "matmul_f64_input": _by_input((256, 512), (512, 512), np.float64),
    "matmul_f64_gemv": _by_weights((1, 1024), (1024, 1024), np.float64),
    "matmul_f16": _by_weights((128, 512), (512, 512), np.float16),
    "matmul_f16_gemv_input": _by_input((1, 2048), (2048, 2048), np.float16),
    "matmul_i32": _by_weights((128, 256), (256, 256), np.int32),
    "matmul_i64": _by_input((128, 256), (256, 256), np.int64),
    "matmul_u8": _integers((128, 768), (768, 768)),
    "matmul_u8_gemv": _integers((1, 2048), (2048, 2048)),
    "matmul_3_rows_input": _by_input((3, 2048), (2048, 2048)),
    "matmul_8_rows_input": _by_input((8, 2048), (2048, 2048)),
    "matmul_32_rows_input": _by_input((32, 2048), (2048, 2048)),
    "matmul_square_input": _by_input((512, 512), (512, 512)),
    "matmul_gemv_tall": _by_input((1, 20000), (20000, 64)),
    "matmul_4_columns": _by_weights((20000, 256), (256, 4)),
    "matmul_10_columns": _by_weights((10000, 128), (128, 10)),
    "matmul_outer": _by_input((1024, 1), (1, 1024)),
    "matmul_dot": _by_input((1000000,), (1000000,)),
    "matmul_batch_matvec": _by_input((64, 256, 64), (64, 64, 1)),
    "matmul_batch_gemv": _by_input((64, 1, 256), (64, 256, 64)),
    "matmul_batch16x16": _by_input((2000, 16, 16), (2000, 16, 16)),
    "matmul_shallow": _by_weights((12544, 16), (16, 96)),
    "matmul_weights_first": lambda n: n.op("MatMul", n.weights(1024, 1024), n.input(1024, 1)),
    "gemm_gemv_transposed": _gemm((1, 2048), (2048, 2048), transB=1),
    "gemm_8_rows_transposed": _gemm((8, 2048), (2048, 2048), transB=1),
    "gemm_gram": _gemm((4096, 128), (4096, 128), transA=1),
    "gemm_matvec_transposed": _gemm((2048, 2048), (2048, 1), transA=1),
    "gemm_both_transposed": _gemm((512, 256), (384, 512), transA=1, transB=1),
    "einsum_attn": _einsum("bqhd,bkhd->bhqk", (2, 128, 8, 64), (2, 128, 8, 64), free=(1,)),
    "einsum_three": _einsum("bi,oij,bj->bo", (128, 64), (32, 64, 64), (128, 64)),
    "einsum_outer": _einsum("bi,bj->bij", (64, 128), (64, 128)),
    "einsum_row_dots": _einsum("bi,bi->b", (4096, 256), (4096, 256)),
    "einsum_masks": _einsum("bqc,bchw->bqhw", (1, 100, 256), (1, 256, 64, 64)),
    "einsum_mix_nodes": _einsum("nctv,nvw->nctw", (4, 64, 100, 25), (4, 25, 25)),
    "attention_windows": _attention(batch=192, queries=49, keys=49, size=32),
    "attention_tiny": _attention(batch=2000, queries=8, keys=8, size=16),
    "attention_4_queries": _attention(batch=12, queries=4, keys=2000, size=64),
    "attention_few_keys": _attention(batch=8, queries=4096, keys=7, size=40),
    "gqa_one_token": _grouped_attention,
    "lstm": _recurrent("LSTM", (100, 1, 256), 256),
    "lstm_bi_batch": _recurrent("LSTM", (50, 16, 128), 128, ways=2),
    "lstm_small_long": _recurrent("LSTM", (2000, 1, 16), 32),
    "lstm_one_step": _recurrent("LSTM", (1, 1, 128), 128),
    "lstm_large_batch": _recurrent("LSTM", (10, 128, 256), 256),
    "lstm_odd": _recurrent("LSTM", (200, 3, 50), 75),
    "gru_batch": _recurrent("GRU", (50, 8, 128), 128),
    "rnn": _recurrent("RNN", (200, 1, 128), 128),
    "gru": _recurrent("GRU", (100, 1, 256), 256, linear_before_reset=1),
}
