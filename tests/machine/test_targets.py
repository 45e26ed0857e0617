"""A target's name is a base and any of its extensions."""

import pytest

from kernweave.machine import system
from kernweave.machine import target as targets
from kernweave.machine.target import (
    TARGETS,
    is_slow_here,
    missing_features,
    resolve_target,
    target_names,
)
from kernweave.support.errors import UnsupportedError

AMX = "x86-64-v4+vnni+bf16+amx"


@pytest.mark.parametrize(
    ("given", "name", "added"),
    [
        ("x86-64-v3+vnni", "x86-64-v3+vnni", "avxvnni"),
        ("x86-64-v4+bf16", "x86-64-v4+bf16", "avx512bf16"),
        ("x86-64-v4+bf16+vnni", "x86-64-v4+vnni+bf16", "avx512vnni avx512bf16"),
        ("x86-64-v4+vnni+amx", AMX, "avx512vnni avx512bf16 amx-bf16 amx-int8"),
        ("aarch64+bf16", "aarch64+bf16", "bf16"),
        ("aarch64+bf16+i8mm", "aarch64+dotprod+i8mm+bf16", "dotprod i8mm bf16"),
    ],
)
def test_extensions_combine_in_any_order(given, name, added):
    target, base = resolve_target(given), resolve_target(given.split("+")[0])
    assert (target.name, target.features) == (name, (*base.features, *added.split()))
    assert resolve_target(name) == target


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x86-64-v3+amx", r"x86-64-v3 takes \+vnni, not \+amx"),
        ("x86-64+vnni", "x86-64 takes no extensions"),
        ("aarch64+", r"takes \+dotprod, \+i8mm, \+bf16"),
        ("cpu+amx", "unknown target 'cpu\\+amx'; choose from"),
    ],
)
def test_a_wrong_extension_is_refused(name, message):
    with pytest.raises(UnsupportedError, match=message):
        resolve_target(name)


def test_a_list_of_targets_has_each_once_and_the_widest_first():
    given = "aarch64,x86-64-v4+amx,aarch64+i8mm,x86-64-v3+vnni,x86-64-v4,x86-64-v4+vnni+amx"
    wanted = [AMX, "x86-64-v4", "x86-64-v3+vnni", "aarch64+dotprod+i8mm", "aarch64"]
    assert target_names(given) == wanted
    assert target_names(",".join(reversed(TARGETS))) == list(TARGETS)


@pytest.mark.parametrize(
    ("machine", "chosen"), [(AMX, "x86-64-v4+vnni"), ("aarch64+i8mm+bf16", "aarch64+dotprod")]
)
def test_the_default_leaves_out_what_no_hardware_has_run(monkeypatch, machine, chosen):
    target = resolve_target(machine)
    monkeypatch.setattr(targets, "host_architecture", lambda: target.architecture)
    monkeypatch.setattr(targets, "host_features", lambda: target.features)
    monkeypatch.setattr(targets, "_is_intel", lambda: True)
    assert resolve_target("cpu").name == chosen
    assert not is_slow_here(target.features)


def test_code_for_amx_loads_without_it_but_is_not_preferred(monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets, "host_features", lambda: TARGETS["x86-64-v4+vnni"].features)
    target = resolve_target(AMX)
    assert missing_features("x86_64", target.features) == ["avx512bf16"]
    assert is_slow_here(target.features)


def test_arm_features_are_read_from_linux(monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "aarch64")
    monkeypatch.setattr(system, "processor_facts", lambda: "Features : fp asimddp svebf16 i8mm")
    assert targets.host_features.__wrapped__() == {"neon", "dotprod", "i8mm"}
