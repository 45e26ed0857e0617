"""Random weights in each format of quantised checkpoint, with the floats that they stand for.

Each function returns a module's tensors by their last names, and a float32 [rows, depth].
"""

import ml_dtypes
import numpy as np


def words(codes, bits):
    """Packs each row as one long little-endian number."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = [sum(int(code) << bits * n for n, code in enumerate(row)) for row in codes]
    return np.array([np.frombuffer(x.to_bytes(size, "little"), "<i4") for x in numbers])


def _integers(rng, shape, bits, group, symmetric, reordered, dtype=np.float16):
    (rows, depth), top = shape, 1 << bits
    groups = np.arange(depth) // (group if group > 0 else depth)
    groups = rng.permutation(groups) if reordered else groups
    grid = rows, groups.max() + 1
    codes, scales = rng.integers(0, top, shape), rng.uniform(0.2 / top, 0.6 / top, grid)
    zeros = np.full(grid, top // 2) if symmetric else rng.integers(0, top, grid)
    scales = scales.astype(dtype)
    floats = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    return codes, scales, zeros, groups.astype("i4"), floats.astype("f4")


def gptq(rng, shape, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    codes, scales, zeros, groups, floats = _integers(rng, shape, bits, group_size, sym, desc_act)
    zeros = (zeros - (checkpoint_format == "gptq")) % (1 << bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups, "bias": np.zeros(shape[0], "f2")}, floats


def awq(rng, shape, group_size=32):
    codes, scales, zeros, _, floats = _integers(rng, shape, 4, group_size, False, False)
    order = (np.arange(0, shape[0], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    packed = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return packed | {"scales": scales.T}, floats


def compressed_integers(
    rng, shape, packed=True, num_bits=4, group_size=-1, symmetric=True, actorder=None
):
    codes, scales, zeros, groups, floats = _integers(
        rng, shape, num_bits, group_size, symmetric, actorder == "group", ml_dtypes.bfloat16
    )
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if actorder == "group" else {})
    if packed:
        tensors |= {"weight_packed": words(codes, num_bits), "weight_shape": np.array(shape)}
        zeros = words(zeros.T, num_bits).T
    else:
        codes, zeros = ((x - (1 << num_bits - 1)).astype("i1") for x in (codes, zeros))
        tensors |= {"weight": codes, "input_scale": np.ones(1, "f4")}
    return tensors | ({} if symmetric else {"weight_zero_point": zeros}), floats


def fp8(rng, shape, tile=(128, 128), scale_name="weight_scale_inv"):
    height, width = (n or size for n, size in zip(tile, shape, strict=True))
    codes = rng.normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(1e-3, 4e-3, (-(-shape[0] // height), -(-shape[1] // width))).astype("f4")
    spread = np.kron(scales, np.ones((height, width), "f4"))[: shape[0], : shape[1]]
    stored = scales.reshape(()) if tile == (None, None) else scales
    return {"weight": codes, scale_name: stored}, codes.astype("f4") * spread


def mxfp4(rng, shape):
    """Returns blocks, scales and floats for a shape of [experts, depth, columns]."""
    experts, depth, columns = shape
    codes = rng.integers(0, 16, (experts, columns, depth // 32, 32), np.uint8)
    scales = rng.integers(121, 124, codes.shape[:-1], np.uint8)
    floats = codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * 2 ** (scales[..., None] - 127.0)
    floats = floats.reshape(experts, columns, depth).swapaxes(1, 2).astype("f4")
    return codes[..., ::2] | codes[..., 1::2] << 4, scales, floats
