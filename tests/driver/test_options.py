"""The options of a compile: when they are checked, and how they decide the cache key."""

from dataclasses import dataclass, field, fields, replace

import pytest

from kernweave import KernweaveError
from kernweave.driver.cache import options_key
from kernweave.driver.options import DEFAULTS, KEYED_BY, CompileOptions
from kernweave.passes.precision.request import Precision
from kernweave.tuning.tables.table import Table

TUNED = CompileOptions(threads=1, target="x86-64-v3", table=Table.empty("a.json"))
OTHER_VALUES = {
    "shapes": [{"n": 2}, {"n": 3}],
    "threads": [2, 3],
    "target": ["aarch64", "x86-64-v3,aarch64"],
    "precision": [Precision("int8"), Precision("int8", ("head",))],
    "table": [None, Table({"metadata": {}}, "a.json")],
}


@pytest.mark.parametrize("name", [x.name for x in fields(CompileOptions)])
def test_every_option_changes_the_key(name):
    variants = [TUNED, *(replace(TUNED, **{name: value}) for value in OTHER_VALUES[name])]
    assert len(set(map(options_key, variants))) == len(variants)


def test_a_new_option_is_in_the_key_unless_it_is_marked():
    @dataclass(frozen=True, kw_only=True)
    class Extended(CompileOptions):
        unroll: int = 1
        verbose: bool = field(default=False, metadata={KEYED_BY: lambda options: None})

    assert options_key(Extended(unroll=2)) != options_key(Extended())
    assert options_key(Extended(verbose=True)) == options_key(Extended())


def test_threads_count_only_with_a_table():
    assert options_key(CompileOptions(threads=3)) == options_key(DEFAULTS)


def test_a_table_counts_by_its_content():
    assert options_key(replace(TUNED, table=Table.empty("b.json"))) == options_key(TUNED)


def test_shapes_are_copied():
    shapes = {"x": [1, 2]}
    options = CompileOptions(shapes=shapes)
    shapes["x"][0] = shapes["n"] = 5
    assert options.shapes == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"threads": 0}, "threads must be from 1"),
        ({"target": "z80"}, "unknown target 'z80'"),
        ({"shapes": [1, 2]}, "shapes maps input names"),
    ],
)
def test_a_bad_option_is_refused_at_once(given, message):
    with pytest.raises(KernweaveError, match=message):
        CompileOptions(**given)
