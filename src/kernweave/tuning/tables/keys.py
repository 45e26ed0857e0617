"""The three keys under which a table files a kernel: its computation, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from kernweave.frontends.akg.description import Description, Op

ANY_SHAPE = "any_shape"


@dataclass(frozen=True)
class Keys:
    compute: str
    shape: str
    dtype: str


def _digits(numbers: Sequence[int]) -> str:
    return "".join(map(str, sorted(numbers)))


def compute_key(
    inputs: int | None, ops: Sequence[tuple[str, Sequence[int], str]], outputs: Sequence[int]
) -> str:
    """Returns a key such as "2.Mul12.2": the input count, the ops, and the outputs' numbers.

    Tensors are numbered with the inputs first, and then each op's result. Each of `ops` is a name,
    the distances back to its operands, and a suffix such as "_0_1".
    """
    fields = [] if inputs is None else [str(inputs)]
    fields += [f"{name}{_digits(distances)}{suffix}" for name, distances, suffix in ops]
    return ".".join([*fields, _digits(outputs)])


def run_key(items: Sequence[str]) -> str:
    """Joins the items with ".", and writes each repeat of an item as a "-" after it."""
    return ".".join(item + "-" * (len(list(run)) - 1) for item, run in groupby(items))


def _transposes(op: Op) -> str:
    flags = (op.attrs.get(name) for name in ("transpose_a", "transpose_b"))
    return "".join("_1" if x and x.value is not None and x.flag() else "_0" for x in flags)


def _keys(description: Description, suffixed: set[str]) -> Keys:
    """Returns a description's keys. The ops named in `suffixed` show their transposes."""
    inputs = description.inputs or ()
    numbers = {tensor.name: number for number, tensor in enumerate(inputs)}
    ops = []
    for op in description.ops:
        firsts = (group[0] for group in op.groups)
        distances = [len(numbers) - numbers[x.name] for x in firsts if x.value is None]
        ops.append((op.name, distances, _transposes(op) if op.name in suffixed else ""))
        for result in op.results:
            numbers[result.name] = len(numbers)
    outputs = [numbers[tensor.name] for tensor in description.outputs]
    ports = (*inputs, *description.outputs)
    return Keys(
        compute_key(None if description.inputs is None else len(inputs), ops, outputs),
        run_key(["_".join(map(str, tensor.shape)) for tensor in ports]),
        run_key([tensor.dtype for tensor in ports]),
    )


def description_keys(description: Description) -> Keys:
    """Returns the keys under which AKG looks up a kernel description."""
    return _keys(description, {op.name for op in description.ops if "MatMul" in op.name})


def early_keys(description: Description) -> Keys:
    """Returns the keys as AKG spelt them until March 2024, with no suffix on `BatchMatMul`."""
    return _keys(description, {"MatMul"})
