"""Parses a kernel description into records, and checks its form and wiring but not its meaning."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.frontends.sources import Source
from kernweave.support.json_fields import Field


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    format: str
    value: Field | None  # of a constant
    place: Field  # its JSON object, which errors point to


@dataclass(frozen=True)
class Op:
    name: str
    groups: tuple[tuple[Tensor, ...], ...]  # the operands, nested as the file lists them
    results: tuple[Tensor, ...]
    attrs: dict[str, Field]
    place: Field

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in group]


@dataclass(frozen=True)
class Description:
    label: str
    name: str
    process: str
    inputs: tuple[Tensor, ...] | None  # tuning keys tell a null list from an empty one
    outputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]


def _tensor(place: Field) -> Tensor:
    value = place.get("value")
    constant = value.value is not None
    return Tensor(
        name=(place.get("tensor_name", "") if constant else place["tensor_name"]).text(),
        shape=place["shape"].shape(),
        dtype=place["data_type"].text(),
        format=place.get("format", "DefaultFormat").text(),
        value=value if constant else None,
        place=place,
    )


def _tensors(place: Field) -> tuple[Tensor, ...]:
    if not place.elements():
        place.expect("at least one tensor")
    return tuple(map(_tensor, place.elements()))


def _op(place: Field) -> Op:
    attrs: dict[str, Field] = {}
    listed = place.get("attr", [])
    for attr in () if listed.value == {} else listed.elements():  # AKG writes none as {} or []
        name, value = attr["name"].text(), attr.get("value")
        if attrs.setdefault(name, value).value != value.value:
            attr.fail(f"the attr {name!r} already has another value")
    groups = tuple(map(_tensors, place.get("input_desc", []).elements()))
    return Op(place["name"].text(), groups, _tensors(place["output_desc"]), attrs, place)


def _check_wiring(description: Description) -> None:
    defined: dict[str, Tensor] = {}

    def define(tensor: Tensor) -> None:
        if defined.setdefault(tensor.name, tensor) is not tensor:
            earlier = defined[tensor.name].place.place
            tensor.place.fail(f"{tensor.name!r} is already defined at {earlier}")

    def use(tensor: Tensor) -> None:
        if tensor.name not in defined:
            tensor.place.fail(f"no input or earlier op defines {tensor.name!r}")

    for tensor in description.inputs or ():
        define(tensor)
    for op in description.ops:
        for tensor in op.operands:
            if tensor.value is None:
                use(tensor)
        for tensor in op.results:
            define(tensor)
    for tensor in description.outputs:
        use(tensor)


def read_description(source: Source) -> Description:
    root = source.json
    if "op_desc" not in root.members():
        root.fail("'op_desc' is missing, so this is not an AKG kernel description")
    listed = root.get("input_desc")
    groups = () if listed.value is None else map(_tensors, listed.elements())
    description = Description(
        label=source.label,
        name=root.get("op", "").text(),
        process=root.get("process", "").text(),
        inputs=None if listed.value is None else tuple(x for group in groups for x in group),
        outputs=_tensors(root["output_desc"]),
        ops=tuple(map(_op, root["op_desc"].elements())),
    )
    _check_wiring(description)
    return description
