"""Generated code that refuses a processor without the target's features."""

from __future__ import annotations

from typing import NamedTuple

from kernweave.export.c.messages import append, write
from kernweave.export.c.records import Status
from kernweave.loopir.function import BIT, I32, I64, POINTER, U32, Function, Value
from kernweave.machine.target import OPTIONAL_FEATURES, Target

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6  # what the system must save on a switch of threads, as bits of XCR0
_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Flag(NamedTuple):
    """Where CPUID reports a feature. `state` has the bits of XCR0 that the feature needs too."""

    leaf: int
    register: int
    bit: int
    state: int = 0
    subleaf: int = 0


_OSXSAVE = _Flag(1, _ECX, 27)
_CPUID_FLAGS = {
    "sse2": _Flag(1, _EDX, 26),
    "sse3": _Flag(1, _ECX, 0),
    "ssse3": _Flag(1, _ECX, 9),
    "sse4.1": _Flag(1, _ECX, 19),
    "sse4.2": _Flag(1, _ECX, 20),
    "popcnt": _Flag(1, _ECX, 23),
    "avx": _Flag(1, _ECX, 28, _YMM),
    "fma": _Flag(1, _ECX, 12, _YMM),
    "f16c": _Flag(1, _ECX, 29, _YMM),
    "bmi": _Flag(7, _EBX, 3),
    "bmi2": _Flag(7, _EBX, 8),
    "avx2": _Flag(7, _EBX, 5, _YMM),
    "avxvnni": _Flag(7, _EAX, 4, _YMM, subleaf=1),
    "avx512f": _Flag(7, _EBX, 16, _ZMM),
    "avx512dq": _Flag(7, _EBX, 17, _ZMM),
    "avx512cd": _Flag(7, _EBX, 28, _ZMM),
    "avx512bw": _Flag(7, _EBX, 30, _ZMM),
    "avx512vl": _Flag(7, _EBX, 31, _ZMM),
    "avx512vnni": _Flag(7, _ECX, 11, _ZMM),
    "avx512bf16": _Flag(7, _EAX, 5, _ZMM, subleaf=1),
}
_HWCAP_BITS = {
    "neon": (_AT_HWCAP, 1),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


def _x86_features(f: Function, names: tuple[str, ...]) -> list[Value]:
    def cpuid(*question: int) -> Value:
        return f.cached(question, lambda: f.emit("cpuid", U32, detail=question))

    def is_set(flag: _Flag) -> Value:
        # Past its last leaf, a processor may answer for another one.
        answer = cpuid(flag.leaf, flag.subleaf, flag.register)
        return (cpuid(0, 0, _EAX) >= flag.leaf) & (answer & 1 << flag.bit).ne(0)

    saved = f.variable(0, U32)
    with f.when(is_set(_OSXSAVE)):
        saved.set(f.emit("saved_registers", U32))
    flags = (_CPUID_FLAGS[name] for name in names)
    return [is_set(flag) & (saved.get() & flag.state).eq(flag.state) for flag in flags]


def _arm_features(f: Function, names: tuple[str, ...]) -> list[Value]:
    def word(entry: int) -> Value:
        return f.cached(entry, lambda: f.call("getauxval", entry, returns=I64))

    return [(word(entry) & 1 << bit).ne(0) for entry, bit in (_HWCAP_BITS[x] for x in names)]


def check_processor(target: Target) -> Function:
    """Builds `check_processor(error)`, which returns a status.

    It has to be compiled for the architecture's baseline, since it runs on any processor.
    """
    f = Function("check_processor", [POINTER], I32)
    (error,) = f.parameters
    features = _x86_features if target.architecture == "x86_64" else _arm_features
    lacking = f.variable(0, BIT)
    needed = tuple(name for name in target.features if name not in OPTIONAL_FEATURES)
    for name, is_present in zip(needed, features(f, needed), strict=True):
        with f.when(~is_present):
            with f.when(error.ne(0)):
                with f.when(lacking.get()):
                    append(error, f", {name}")
                with f.otherwise():
                    write(error, f"built for {target.name}, but this machine lacks {name}")
            lacking.set(1)
    with f.when(lacking.get()):
        f.give(Status.BAD_PROCESSOR)
    f.give(Status.OK)
    return f
