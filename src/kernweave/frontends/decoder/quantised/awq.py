"""AWQ's "gemm" form. A matrix is stored as [depth, columns], with eight columns to a word."""

from __future__ import annotations

from functools import partial

import numpy as np

from kernweave.frontends.decoder.options import one_of, refuse
from kernweave.frontends.decoder.quantised.gptq import ByColumns
from kernweave.frontends.decoder.quantised.groups import (
    WORDS,
    Groups,
    read_bits,
    read_group,
    unpacked,
)
from kernweave.frontends.decoder.storage import Shape, Stored
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.frontends.safetensors_file import StoredTensor
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field


def _columns(tensor: StoredTensor, columns: slice) -> np.ndarray:
    """Returns the codes of some columns, a row each. A word has its even columns first."""
    words = tensor.read_columns(slice(columns.start // 8, -(-columns.stop // 8)))
    codes = unpacked(words, 4, 8 * words.shape[1]).reshape(*words.shape, 2, 4)
    in_order = codes.transpose(1, 3, 2, 0).reshape(-1, len(words))
    return in_order[columns.start % 8 :][: columns.stop - columns.start]


class Awq(ByColumns):
    def __init__(self, config: Field) -> None:
        for option in map(config.get, ("version", "format", "checkpoint_format")):
            if option.value is not None and option.text().lower() != "gemm":
                refuse(option, ["gemm"])
        if (backend := config.get("backend")).value == "llm-awq":
            refuse(backend)
        one_of(config.get("pack_dtype", "int32"), ["int32"])
        read_bits(config.get("bits", config.get("w_bit", 4).value), [4])
        self._size = read_group(config.get("group_size", config.get("q_group_size", 128).value))

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        module, columns, depth = name.removesuffix(".weight"), shape[0], shape[-1]
        if len(shape) != 2:
            tensors.fail(f"{module}.qweight", "is no matrix", UnsupportedError)
        groups, words = Groups.of(4, self._size, depth), -(-columns // 8)
        codes, zeros = (
            partial(_columns, tensors.take(f"{module}.{part}", (rows, words), WORDS))
            for part, rows in (("qweight", depth), ("qzeros", groups.in_row))
        )
        scales = self.scales(tensors, f"{module}.scales", groups.in_row, columns)
        return groups.stored(tensors, f"{module}.qweight", codes, scales, zeros)
