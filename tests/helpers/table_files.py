"""Small kernel descriptions and tables, and the way to AKG's own."""

import json

import pytest

from benchmarks import SHARED
from kernweave.frontends.akg.description import read_description
from kernweave.frontends.sources import Source
from kernweave.tuning.tables.measurement import Measurement, Trial
from kernweave.tuning.tables.table import Table


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"AKG's own files are not part of a clone: ../shared/{name} is absent")
    return SHARED / name


def sample_path(name):
    return shared(f"samples/akg_repository_{name}.json")


def tensor(name, shape=(4, 8), dtype="float32", **more):
    return {"tensor_name": name, "shape": list(shape), "data_type": dtype, **more}


def op(name, operands, results, **attrs):
    """An operand is a name, a tensor, or a list of names that form a group."""
    groups = [x if isinstance(x, list) else [x] for x in operands]
    return {
        "name": name,
        "input_desc": [[tensor(x) if isinstance(x, str) else x for x in g] for g in groups] or None,
        "output_desc": [tensor(result) for result in results.split()],
        "attr": [{"name": name, "value": value} for name, value in attrs.items()] or None,
    }


def kernel(inputs, ops, outputs, process="aicore"):
    def ports(listed):
        return [tensor(x) if isinstance(x, str) else x for x in listed]

    return {
        "op": "fused",
        "process": process,
        "input_desc": None if inputs is None else [[port] for port in ports(inputs)],
        "op_desc": ops,
        "output_desc": ports(outputs),
    }


def product(process="aicore"):
    """Its keys are 2.Mul12.2, 4_8-- and float32--."""
    return kernel("ab", [op("Mul", "ab", "c")], "c", process)


def described(content):
    return read_description(Source("k.json", json.dumps(content).encode()))


def table_of(content, label="t.json"):
    return Table.from_json(json.dumps(content).encode(), label)


def product_table(leaf, **entry):
    return {"2.Mul12.2": {**entry, "4_8--": {"float32--": leaf}}}


def with_attrs(**attrs):
    return {"metadata": {"attrs": attrs}}


def measured(tile=None, tried=(), **changes):
    """A measurement that `tile` wins, with (tile, speedup) for each trial."""
    fields = {
        "kernel": "0123abcd",
        "kind": "loops",
        "cpu": "Test CPU 9",
        "target": "x86-64-v3",
        "threads": 2,
        "sizes": {},
        "schedule": {"tile": tile} if tile else {},
        "speedup": 1.25 if tile else 1.0,
        "trials": tuple(Trial({"tile": size}, speedup) for size, speedup in tried),
    }
    return Measurement(**fields | changes)
