"""GPTQ. A matrix is stored as [depth, columns], with its codes packed along the depth."""

from __future__ import annotations

import numpy as np

from kernweave.frontends.decoder.options import check_off, one_of
from kernweave.frontends.decoder.quantised.groups import (
    WORDS,
    Groups,
    read_bits,
    read_group,
    the_one_that_fits,
    unpacked,
    words_for,
)
from kernweave.frontends.decoder.storage import Shape, Stored
from kernweave.frontends.decoder.tensors import ReadRows, Tensors
from kernweave.frontends.safetensors_file import FLOATS
from kernweave.ir.graph import DType
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field


class ByColumns:
    """A method whose modules have `qweight`, `qzeros` and `scales`, with columns last."""

    def covers(self, tensors: Tensors, name: str) -> bool:
        return name.endswith(".weight") and f"{name.removesuffix('weight')}qweight" in tensors

    @staticmethod
    def scales(tensors: Tensors, name: str, groups: int, columns: int) -> tuple[DType, ReadRows]:
        read = tensors.scales(name, (groups, columns))
        return tensors[name].dtype, lambda rows: read(slice(0, groups)).T[rows]


class Gptq(ByColumns):
    def __init__(self, config: Field) -> None:
        check_off(config, "is_marlin_format", "adapter", "rotation")
        one_of(config.get("pack_dtype", "int32"), ["int32"])
        named = [x for x in map(config.get, ("checkpoint_format", "format")) if x.value is not None]
        formats = [one_of(x, ["gptq", "gptq_v2"]) for x in named] or ["gptq"]
        self._zeros_less_one = formats[0] == "gptq"
        self._is_symmetric = config.get("sym", True).flag()
        self._may_reorder = config.get("desc_act", False).flag()
        bits, size = config["bits"], config.get("group_size", 128)
        # `dynamic` gives other settings to the modules that match its patterns.
        others = [x for x in config.get("dynamic", {}).members().values() if x.value]
        for scheme in others:
            check_off(scheme, "adapter")
        self._schemes = [
            (
                read_bits(scheme.get("bits", bits.value), (2, 3, 4, 8)),
                read_group(scheme.get("group_size", size.value)),
            )
            for scheme in (config, *others)
        ]

    def _groups(self, tensors: Tensors, module: str, depth: int) -> Groups:
        schemes = [Groups.of(bits, size, depth) for bits, size in self._schemes]
        sizes = tensors[f"{module}.qweight"].shape[:1] + tensors[f"{module}.scales"].shape[:1]
        fitting = {x for x in schemes if sizes == (words_for(depth, x.bits), x.in_row)}
        return the_one_that_fits(tensors, f"{module}.qweight", fitting, schemes[0])

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        module, columns, depth = name.removesuffix(".weight"), shape[0], shape[-1]
        if len(shape) != 2:
            tensors.fail(f"{module}.qweight", "is no matrix", UnsupportedError)
        groups = self._groups(tensors, module, depth)
        bits, count = groups.bits, groups.in_row
        words = tensors.take(f"{module}.qweight", (words_for(depth, bits), columns), WORDS)
        zero_words = tensors.take(f"{module}.qzeros", (count, words_for(columns, bits)), WORDS)
        if self._may_reorder and count > 1:
            tensors[f"{module}.g_idx"]  # which has to exist then
        bias = f"{module}.bias"  # Older files give every module one, of zeros if it has none.
        if bias in tensors and tensors[bias].type_name in FLOATS and not tensors[bias].read().any():
            tensors.unused.discard(bias)

        def codes(rows: slice) -> np.ndarray:
            return unpacked(words.read_columns(rows).T, bits, depth)

        def zeros(rows: slice) -> np.ndarray:
            stored = unpacked(zero_words.read(), bits, columns).T[rows]
            return np.asarray((stored + self._zeros_less_one) & (1 << bits) - 1)

        is_centred = self._is_symmetric and (zeros(slice(None)) == 1 << bits - 1).all()
        scales = self.scales(tensors, f"{module}.scales", count, columns)
        order = groups.order(tensors, f"{module}.g_idx")
        return groups.stored(
            tensors, f"{module}.qweight", codes, scales, None if is_centred else zeros, order
        )
