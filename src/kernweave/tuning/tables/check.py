"""Finds a table's dead entries, which no kernel can use, and its suspicious ones.

An entry is suspicious if it probably does not do what its author meant.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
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

_Found = Iterator[tuple[str, Field, str]]  # each finding's severity, place and problem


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
    """Reports the fields that are not among those `read`, and suggests a `known` name."""
    members = level.members()
    for name in (name for name in members if name not in read):
        hint = "; attrs belong in metadata.attrs" if name in ATTRS else _suggestion(name, known)
        yield SUSPICIOUS, members[name], f"{name!r} is ignored here{hint}"


def _check_metadata(level: Field) -> _Found:
    metadata = level.get("metadata", {})
    yield from _stray_fields(metadata, ("attrs", "best_cycles"), ["attrs"])
    for name, attr in attrs_of(level).items():
        if fault := tiling_fault(name, attr.value):
            yield DEAD, attr, fault
        elif name not in ATTRS:
            yield SUSPICIOUS, attr, f"{name!r} is not a known attr{_suggestion(name, ATTRS)}"
        elif name in SWITCHES and not isinstance(attr.value, int):
            yield SUSPICIOUS, attr, f"expected true, false or a number, found {attr.value!r}"


def _check_leaf(leaf: Field) -> _Found:
    fields = (*TILING_FIELDS, "metadata", FIELD)
    yield from _stray_fields(leaf, fields, fields)
    yield from _check_metadata(leaf)
    attrs = attrs_of(leaf)
    for name in TILING_FIELDS:
        field = leaf.get(name)
        if fault := tiling_fault(name, field.value):
            yield DEAD, field, fault
        elif field.value and name in attrs and attrs[name].value not in (None, "", field.value):
            yield SUSPICIOUS, field, f"it is never used: metadata.attrs.{name} comes first"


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
    """Checks that a shape key or dtype key has an item for each input and output."""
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


def _is_measured(leaves: Iterable[Field]) -> bool:
    """Whether the tuner has seen a kernel with these leaves' keys, which then cannot be dead."""
    return any(leaf.get(FIELD).value for leaf in leaves)


def _check_compute_key(
    key: str, entry: Field, is_measured: bool
) -> Generator[tuple[str, Field, str], None, Computation | None]:
    """Yields the key's problems, and returns its computation if the key can be decoded."""
    if is_native(key):
        if not is_measured:
            problem = "only Kernweave's own ops are in lower case, but none is measured"
            yield SUSPICIOUS, entry, problem
        return None
    try:
        if not is_measured:
            yield from ((DEAD, entry, fault) for fault in _op_faults(key))
        computation = decode_compute(key)
    except TableError as error:
        yield DEAD, entry, f"the key cannot be decoded: {error}"
        return None
    except TooManyReadings:
        yield SUSPICIOUS, entry, "the key is too long to check"
        return None
    if not computation.live:
        yield SUSPICIOUS, entry, "every reading of the key leaves a tensor unused"
    return computation


def _check_shape(key: str, shape: Field, compute: str, computation: Computation | None) -> _Found:
    leaves = entries(shape)
    if not _is_measured(leaves.values()):
        yield from ((DEAD, shape, fault) for fault in _shape_faults(key, compute, computation))
    yield from _stray_fields(shape, leaves)
    for dtype_key, leaf in leaves.items():
        if not _is_measured([leaf]):
            yield from ((DEAD, leaf, fault) for fault in _dtype_faults(dtype_key, key, computation))
        yield from _check_leaf(leaf)


def _check_entry(key: str, entry: Field) -> _Found:
    shapes = entries(entry)
    leaves = [leaf for shape in shapes.values() for leaf in entries(shape).values()]
    computation = yield from _check_compute_key(key, entry, _is_measured(leaves))
    if not attrs_of(entry) and not any(leaf.value for leaf in leaves):
        yield SUSPICIOUS, entry, "the entry sets nothing"
    yield from _stray_fields(entry, {"metadata", *shapes}, ["metadata"])
    yield from _check_metadata(entry)
    for shape_key, shape in shapes.items():
        yield from _check_shape(shape_key, shape, key, computation)


def check_table(table: Table) -> list[Finding]:
    """Returns everything that is dead or suspicious in the table, entry by entry."""
    computes = entries(table.root)
    findings = [
        Finding(severity, None, None, place.place, problem)
        for severity, place, problem in _stray_fields(table.root, computes)
    ]
    for number, (key, entry) in enumerate(computes.items(), 1):
        findings += [
            Finding(severity, number, key, place.place, problem)
            for severity, place, problem in _check_entry(key, entry)
        ]
    return findings
