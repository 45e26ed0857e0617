"""A description's JSON as plain records.

It shares no code with Kernweave's reader, so that a mistake there cannot hide here as well.
Descriptions are taken to be valid.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

NZ = "FRACTAL_NZ"
ASSIGNMENTS = ("Assign", "InplaceAssign")
PRODUCTS = ("MatMul", "BatchMatMul", "Conv2D")

# The attrs that version 2 passes as constants: how many operands the op has without them, where
# they start, and their names.
_CONSTANT_ATTRS = {
    "BroadcastTo": (1, 1, ["shape"]),
    "Cast": (1, 1, ["dst_type"]),
    "Gather": (2, 2, ["axis"]),
    "OneHot": (3, 1, ["depth"]),
    "ReduceMax": (1, 1, ["axis"]),
    "ReduceSum": (1, 1, ["axis"]),
    "Reshape": (1, 1, ["shape"]),
    "StridedSlice": (1, 1, ["begin", "end", "strides"]),
    "Tile": (1, 1, ["multiples"]),
    "Transpose": (1, 1, ["perm"]),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: str = "DefaultFormat"
    value: Any = None  # of a constant

    @staticmethod
    def of(entry: Mapping[str, Any]) -> Tensor:
        return Tensor(
            entry.get("tensor_name", ""),
            tuple(entry["shape"]),
            np.dtype(entry["data_type"]),
            entry.get("format", "DefaultFormat"),
            entry.get("value"),
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Op:
    name: str
    operands: list[Tensor]
    result: Tensor
    attrs: dict[str, Any]

    @staticmethod
    def of(entry: Mapping[str, Any]) -> Op:
        operands = [Tensor.of(x) for group in entry["input_desc"] for x in group]
        attrs = {attr["name"]: attr["value"] for attr in entry.get("attr") or []}
        count, start, names = _CONSTANT_ATTRS.get(entry["name"], (len(operands), 0, []))
        if len(operands) > count:
            attrs |= {name: operands.pop(start).value for name in names}
        return Op(entry["name"], operands, Tensor.of(entry["output_desc"][0]), attrs)

    def integers(self, name: str) -> tuple[int, ...]:
        """An attr that is a list, or a single number standing for a list of one."""
        value = self.attrs[name]
        return tuple(map(int, value if isinstance(value, list) else [value]))


@dataclass(frozen=True)
class Kernel:
    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: list[Op]

    @staticmethod
    def of(description: Mapping[str, Any]) -> Kernel:
        return Kernel(
            [Tensor.of(x) for group in description["input_desc"] or [] for x in group],
            [Tensor.of(x) for x in description["output_desc"]],
            [Op.of(x) for x in description["op_desc"]],
        )

    @staticmethod
    def read(path: Path) -> Kernel:
        return Kernel.of(json.loads(path.read_bytes()))

    def tensors(self) -> Iterator[Tensor]:
        yield from self.inputs
        yield from (op.result for op in self.ops)

    def views(self, name: str) -> list[str]:
        """A tensor's name, then those of the tensors that it is a reshape of, nearest first."""
        for op in self.ops:
            if op.result.name == name and op.name in ("Reshape", "EquivFormat"):
                return [name, *self.views(op.operands[0].name)]
        return [name]

    @property
    def assigned(self) -> list[Tensor]:
        """The inputs that the kernel updates in place."""
        names = {self.views(op.operands[0].name)[-1] for op in self.ops if op.name in ASSIGNMENTS}
        return [tensor for tensor in self.inputs if tensor.name in names]

    @property
    def real_outputs(self) -> list[Tensor]:
        """The outputs that are not placeholders."""
        fake = {op.result.name for op in self.ops if op.attrs.get("fake_output")}
        return [tensor for tensor in self.outputs if tensor.name not in fake]


def description_files(folder: Path) -> list[Path]:
    files = (x for x in folder.glob("*") if x.suffix in (".info", ".json"))
    return sorted(x for x in files if x.name != "keys.json")
