"""The compressed-tensors formats: integers in words or in bytes, and eight-bit floats."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kernweave.frontends.decoder.options import check_off, one_of, refuse
from kernweave.frontends.decoder.quantised import fp8
from kernweave.frontends.decoder.quantised.groups import (
    WORDS,
    Groups,
    read_bits,
    the_one_that_fits,
    unpacked,
    words_for,
)
from kernweave.frontends.decoder.storage import Shape, Stored
from kernweave.frontends.decoder.tensors import ReadRows, Tensors
from kernweave.frontends.safetensors_file import FLOAT8S, FLOATS
from kernweave.ir.dtypes import UINT8
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field

_FORMATS = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]


class _Scheme(NamedTuple):
    kind: str  # "int" or "float"
    bits: int
    tile: fp8.Tile
    is_symmetric: bool
    may_reorder: bool


def _tile(weights: Field, kind: str) -> fp8.Tile:
    size = weights.get("group_size")
    usual = "tensor" if size.value is None else "channel" if size.value == -1 else "group"
    strategies = ["tensor", "channel", "group", *["block"] * (kind == "float")]
    match one_of(weights.get("strategy", usual), strategies):
        case "group":
            return 1, weights["group_size"].integer(1)
        case "block":
            return fp8.read_tile(weights["block_structure"])
        case "channel":
            return fp8.ROW
    return fp8.WHOLE


def _scheme(group: Field, format: Field) -> _Scheme:
    one_of(format if group.get("format").value is None else group["format"], _FORMATS)
    check_off(group, "output_activations")
    if (inputs := group.get("input_activations")).value:
        read_bits(inputs.get("num_bits", 8), [8, 16])
    weights = group["weights"]
    check_off(weights, "dynamic", "sub_block_structure", "scale_block_structure")
    kind = one_of(weights.get("type", "int"), ["int", "float"])
    bits = read_bits(weights.get("num_bits", 8), (2, 3, 4, 5, 6, 8) if kind == "int" else [8])
    is_symmetric = weights.get("symmetric", True).flag()
    if kind == "float" and not is_symmetric:
        refuse(weights["symmetric"])
    may_reorder = weights.get("actorder").value in (True, "group", "dynamic")
    return _Scheme(kind, bits, _tile(weights, kind), is_symmetric, may_reorder)


def _unsigned(tensors: Tensors, name: str, bits: int, signed: np.ndarray) -> np.ndarray:
    codes = signed.view(UINT8) + np.uint8(1 << bits - 1)
    if int(codes.max()) >> bits:
        tensors.fail(name, f"is damaged: it has a number that does not fit in {bits} bits")
    return np.asarray(codes)


def _zeros(tensors: Tensors, name: str, shape: Shape, groups: Groups) -> ReadRows:
    """Takes zero points, which may be bytes, or packed into words down the rows."""
    (*outer, rows, _), bits, count = shape, groups.bits, groups.in_row
    if tensors[name].type_name in WORDS:
        words = tensors.take(name, (*outer, words_for(rows, bits), count), WORDS)

        def read(wanted: slice) -> np.ndarray:
            by_group = words.read().swapaxes(-1, -2).reshape(-1, words.shape[-2])
            zeros = unpacked(by_group, bits, rows).reshape(-1, count, rows)
            return zeros.swapaxes(1, 2).reshape(-1, count)[wanted]

        return read
    is_one = math.prod(tensors[name].shape) == 1 == count
    tensor = tensors.take(name, tensors[name].shape if is_one else (*outer, rows, count), ["I8"])
    if is_one:
        zero = _unsigned(tensors, name, bits, tensor.read().reshape(1, 1))
        return lambda wanted: np.repeat(zero, wanted.stop - wanted.start, 0)
    return lambda wanted: _unsigned(tensors, name, bits, tensor.read_rows(wanted))


class CompressedTensors:
    def __init__(self, config: Field) -> None:
        check_off(config, "kv_cache_scheme", "transform_config", "moe_sparsity_config")
        sparsity = config.get("sparsity_config", {})
        if sparsity.get("format", "dense").value != "dense":  # A dense file stores its zeros.
            refuse(sparsity["format"], ["dense"])
        groups = config["config_groups"].members().values()
        self._schemes = [_scheme(group, config.get("format")) for group in groups]

    def covers(self, tensors: Tensors, name: str) -> bool:
        if f"{name}_packed" in tensors or f"{name}_scale" in tensors:
            return True
        return name in tensors and tensors[name].type_name not in FLOATS

    def _of_kind(self, tensors: Tensors, name: str, kind: str) -> list[_Scheme]:
        schemes = [x for x in self._schemes if x.kind == kind]
        return schemes or tensors.fail(name, f"is quantised, but no scheme has the type {kind!r}")

    def _groups(self, tensors: Tensors, name: str, holder: str, depth: int) -> Groups:
        schemes = [
            Groups.of(x.bits, x.tile[1], depth) for x in self._of_kind(tensors, holder, "int")
        ]
        scales = (1, *tensors[f"{name}_scale"].shape)
        fitting = {x for x in schemes if x.in_row == (scales[-1] if scales[2:] else 1)}
        if holder != name:
            words = tensors[holder].shape[-1:]
            fitting = {x for x in fitting if words == (words_for(depth, x.bits),)}
        elif fitting:  # Bytes do not show their bits, and the widest scheme holds them all.
            fitting = {x._replace(bits=max(fitting).bits) for x in fitting}
        return the_one_that_fits(tensors, holder, fitting, schemes[0])

    def _codes(self, tensors: Tensors, name: str, shape: Shape, bits: int) -> ReadRows:
        if f"{name}_packed" not in tensors:
            signed = tensors.take(name, shape, ["I8"])
            return lambda rows: _unsigned(tensors, name, bits, signed.read_rows(rows))
        *outer, depth = shape
        words = tensors.take(f"{name}_packed", (*outer, words_for(depth, bits)), WORDS)
        if 32 % bits and depth % 32:  # Older files leave bits of each word spare, in as many words.
            problem = f"has rows of {bits}-bit codes that do not fill their words"
            tensors.fail(f"{name}_packed", problem, UnsupportedError)
        if f"{name}_shape" in tensors:
            said = tensors.take(f"{name}_shape", (len(shape),), ["I32", "I64"]).read().tolist()
            if said != list(shape):
                tensors.fail(f"{name}_shape", f"is {said}, but the config calls for {list(shape)}")
        return lambda rows: unpacked(words.read_rows(rows), bits, depth)

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        holder = f"{name}_packed" if f"{name}_packed" in tensors else name
        scales, zero_points = f"{name}_scale", f"{name}_zero_point"
        if holder == name and tensors[name].type_name in FLOAT8S:
            tiles = [x.tile for x in self._of_kind(tensors, name, "float")]
            return fp8.scaled_floats(tensors, name, scales, shape, tiles)
        groups = self._groups(tensors, name, holder, shape[-1])
        alike = [
            x
            for x in self._of_kind(tensors, holder, "int")
            if Groups.of(x.bits, x.tile[1], shape[-1]).size == groups.size
            and (x.bits == groups.bits or holder == name)
        ]
        codes = self._codes(tensors, name, shape, groups.bits)
        read_scales = fp8.tile_scales(tensors, scales, shape, [x.tile for x in alike])[1]
        has_zeros = zero_points in tensors or not any(x.is_symmetric for x in alike)
        zeros = _zeros(tensors, zero_points, shape, groups) if has_zeros else None
        if all(x.may_reorder for x in alike):
            tensors[f"{name}_g_idx"]  # which has to exist then
        order = groups.order(tensors, f"{name}_g_idx")
        fp8.skip_activation_scales(tensors, name)
        scaled = tensors[scales].dtype, read_scales
        return groups.stored(tensors, holder, codes, scaled, zeros, order)
