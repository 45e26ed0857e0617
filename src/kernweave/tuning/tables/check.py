"""Entries that no kernel can use, and entries that probably do not do what was meant."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernweave.support.errors import TableError
from kernweave.support.json_fields import Field
from kernweave.tuning.tables.decode import (
    Computation,
    decode_compute,
    decode_shapes,
    expand_runs,
    is_native,
    op_fields,
)
from kernweave.tuning.tables.keys import ANY_SHAPE, run_key
from kernweave.tuning.tables.lookup import tiling_fault
from kernweave.tuning.tables.measurement import FIELD
from kernweave.tuning.tables.table import TILING_FIELDS, Table, attrs_of, entries
from kernweave.tuning.tables.vocabulary import ATTRS, DTYPES, OPERANDS, SWITCHES, nearest
from kernweave.tuning.tables.wiring import TooManyReadings

DEAD, SUSPICIOUS = "dead", "suspicious"

_Found = Iterator[tuple[str, Field, str]]


@dataclass(frozen=True)
class Finding:
    severity: str
    entry: int | None  # counted from 1; None outside every entry
    compute: str | None
    place: str
    problem: str


def _suggestion(name: str, known: Iterable[str]) -> str:
    meant = nearest(name, known)
    return f"; did you mean {meant!r}?" if meant else ""


def _stray_fields(level: Field, read: Iterable[str], known: Iterable[str] = ()) -> _Found:
    members = level.members()
    for name in (name for name in members if name not in read):
        hint = "; attrs belong in metadata.attrs" if name in ATTRS else _suggestion(name, known)
        yield SUSPICIOUS, members[name], f"{name!r} is ignored here{hint}"


def _metadata(level: Field) -> _Found:
    metadata = level.get("metadata", {})
    yield from _stray_fields(metadata, ("attrs", "best_cycles"), ["attrs"])
    for name, attr in attrs_of(level).items():
        if fault := tiling_fault(name, attr.value):
            yield DEAD, attr, fault
        elif name not in ATTRS:
            yield SUSPICIOUS, attr, f"{name!r} is not a known attr{_suggestion(name, ATTRS)}"
        elif name in SWITCHES and not isinstance(attr.value, int):
            yield SUSPICIOUS, attr, f"expected true, false or a number, found {attr.value!r}"


def _leaf(leaf: Field) -> _Found:
    fields = (*TILING_FIELDS, "metadata", FIELD)
    yield from _stray_fields(leaf, fields, fields)
    yield from _metadata(leaf)
    attrs = attrs_of(leaf)
    for name in TILING_FIELDS:
        own = leaf.get(name)
        if fault := tiling_fault(name, own.value):
            yield DEAD, own, fault
        elif own.value and name in attrs and attrs[name].value not in (None, "", own.value):
            yield SUSPICIOUS, own, f"it is never used: metadata.attrs.{name} comes first"


def _op_faults(key: str) -> Iterator[str]:
    for name, suffix in dict.fromkeys((name, suffix) for name, _, suffix in op_fields(key)[1]):
        if name not in OPERANDS:
            yield f"{name!r} is not a known op{_suggestion(name, OPERANDS)}"
        elif name == "MatMul" and not suffix:
            yield "'MatMul' lacks its transposes, such as _0_1"
        elif suffix and "MatMul" not in name:
            yield f"{name!r} has no transposes, so cannot end in {suffix}"


def _run_faults(key: str) -> Iterator[str]:
    if (proper := run_key(expand_runs(key))) != key:
        yield f"repeats are written with '-', so this key would be {proper!r}"


def _shape_faults(key: str, compute: str, computation: Computation | None) -> Iterator[str]:
    if key == ANY_SHAPE:
        if "BatchMatMul" not in compute:
            yield f"{ANY_SHAPE} is no wildcard: only kernels with BatchMatMul look for it"
        return
    try:
        decode_shapes(key)
    except TableError as error:
        yield f"{error}{_suggestion(key, [ANY_SHAPE])}"
        return
    if "?" in key and not is_native(compute):
        yield "an AKG kernel has no open sizes"
    yield from _run_faults(key)
    yield from _count_faults(key, "shapes", computation)


def _count_faults(key: str, items: str, computation: Computation | None) -> Iterator[str]:
    if computation:
        counts = sorted(computation.inputs + count for count in computation.output_counts)
        if (count := len(expand_runs(key))) not in counts:
            wanted = " or ".join(map(str, counts))
            yield f"the compute key has {wanted} inputs and outputs, but the {items} number {count}"


def _dtype_faults(key: str, shape: str, computation: Computation | None) -> Iterator[str]:
    dtypes = expand_runs(key)
    for dtype in dict.fromkeys(dtypes):
        if dtype not in DTYPES:
            yield f"{dtype!r} is not a dtype{_suggestion(dtype, DTYPES)}"
    yield from _run_faults(key)
    if shape == ANY_SHAPE:
        yield from _count_faults(key, "dtypes", computation)
    elif len(dtypes) != (shapes := len(expand_runs(shape))):
        yield f"the shapes number {shapes}, but the dtypes {len(dtypes)}"


def _entry(key: str, entry: Field) -> _Found:
    shapes = entries(entry)
    leaves = [leaf for shape in shapes.values() for leaf in entries(shape).values()]
    # The tuner has seen a kernel with these keys, so they are not dead whatever they say.
    measured = any(leaf.get(FIELD).value for leaf in leaves)
    computation = None
    if is_native(key) and not measured:
        yield SUSPICIOUS, entry, "only Kernweave's own ops are in lower case, but none is measured"
    elif not is_native(key):
        try:
            if not measured:
                yield from ((DEAD, entry, fault) for fault in _op_faults(key))
            computation = decode_compute(key)
        except TableError as error:
            yield DEAD, entry, f"the key cannot be decoded: {error}"
        except TooManyReadings:
            yield SUSPICIOUS, entry, "the key is too long to check"
    if computation and not computation.live:
        yield SUSPICIOUS, entry, "every reading of the key leaves a tensor unused"
    if not attrs_of(entry) and not any(leaf.value for leaf in leaves):
        yield SUSPICIOUS, entry, "the entry sets nothing"
    yield from _stray_fields(entry, {"metadata", *shapes}, ["metadata"])
    yield from _metadata(entry)
    for shape_key, shape in shapes.items():
        dtypes = entries(shape)
        if not any(leaf.get(FIELD).value for leaf in dtypes.values()):
            yield from ((DEAD, shape, x) for x in _shape_faults(shape_key, key, computation))
        yield from _stray_fields(shape, dtypes)
        for dtype_key, leaf in dtypes.items():
            if not leaf.get(FIELD).value:
                faults = _dtype_faults(dtype_key, shape_key, computation)
                yield from ((DEAD, leaf, fault) for fault in faults)
            yield from _leaf(leaf)


def check_table(table: Table) -> list[Finding]:
    computes = entries(table.root)
    findings = [
        Finding(severity, None, None, place.place, problem)
        for severity, place, problem in _stray_fields(table.root, computes)
    ]
    for number, (key, entry) in enumerate(computes.items(), 1):
        findings += [
            Finding(severity, number, key, place.place, problem)
            for severity, place, problem in _entry(key, entry)
        ]
    return findings
