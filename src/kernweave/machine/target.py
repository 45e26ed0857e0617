"""The processors that Kernweave compiles for, and what this machine's own can run."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernweave.machine import system
from kernweave.machine.llvm_functions import with_text
from kernweave.machine.llvm_lock import uses_llvm
from kernweave.support.errors import UnsupportedError

if TYPE_CHECKING:
    from kernweave.machine.micro_kernels import MatrixKernel, MicroKernel

MESH_PRESETS = ("ipu21",)


@dataclass(frozen=True)
class Target:
    """What a kernel generator may know about a processor."""

    name: str
    architecture: str
    tuning: str  # the LLVM processor whose instruction timings guide scheduling
    features: tuple[str, ...]
    lanes: int  # float32 values in one vector register
    registers: int
    l2_bytes: int = 512 << 10
    multiprocessors: int = 0  # of a GPU
    # Whether other graphs will read the same packed weights, whatever the sizes of their inputs.
    shares_weights: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.architecture == "nvptx64"

    @property
    def scales_exponents(self) -> bool:
        """Whether `x - floor(x)` and `y * 2**floor(x)` are one instruction each."""
        return "avx512dq" in self.features

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        """The micro-kernels whose instructions it has. The passes pick operand types from these."""
        from kernweave.machine.micro_kernels import MICRO_KERNELS  # ml_dtypes is slow to import.

        return [kernel for kernel in MICRO_KERNELS if kernel.runs_with(self.features)]

    def micro_kernel(self, left: np.dtype[Any], has_headroom: bool = False) -> MicroKernel:
        """Returns the fastest micro-kernel for a left operand of this type."""
        from kernweave.machine.micro_kernels import WIDE_KERNELS

        kernels = (*self.micro_kernels, *WIDE_KERNELS)
        usable = (x for x in kernels if has_headroom or not x.needs_headroom)
        return next(kernel for kernel in usable if kernel.left == left)

    @property
    def matrix_kernels(self) -> list[MatrixKernel]:
        """The micro-kernels of its matrix engine, if it has one."""
        from kernweave.machine.micro_kernels import MATRIX_KERNELS

        return [kernel for kernel in MATRIX_KERNELS if kernel.runs_with(self.features)]

    def matrix_kernel(self, left: np.dtype[Any]) -> MatrixKernel | None:
        return next((kernel for kernel in self.matrix_kernels if kernel.left == left), None)

    def speed(self, left: np.dtype[Any], rows: int, depth: int, columns: int) -> float:
        """Estimates a product's speed, as a multiple of that of float32 vectors."""
        kernel, engine = self.micro_kernel(left), self.matrix_kernel(left)
        if engine and rows >= engine.fewest_rows() and engine.suits(depth // kernel.dot, columns):
            return engine.speed
        return kernel.dot if kernel.is_fused else 0.75 * kernel.dot

    def multiplies(self, dtype: np.dtype[Any]) -> bool:
        return any(kernel.left == dtype for kernel in self.micro_kernels)

    @property
    def byte_kernel(self) -> MicroKernel | None:
        """The fastest micro-kernel that multiplies bytes, if there is any."""
        return next((kernel for kernel in self.micro_kernels if kernel.dot == 4), None)

    def needed_for(self, operands: Collection[np.dtype[Any]]) -> Target:
        """Returns the target without the extensions that no product of these left operands uses.

        Its code is the same, and runs on more machines.
        """
        kernels = (*self.micro_kernels, *self.matrix_kernels)
        used = {x for kernel in kernels if kernel.left in operands for x in kernel.features}
        needed = (x for x in self.features if x in used or x not in _ADDED_FEATURES)
        return replace(self, features=tuple(needed))

    @property
    def converts_float16(self) -> bool:
        return self.architecture != "x86_64" or "f16c" in self.features


_V1 = ("sse2",)
_V2 = (*_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd")
# Code with these features asks the system for them as it runs, and uses vectors if it is refused.
OPTIONAL_FEATURES = ("amx-bf16", "amx-int8")

# Widest first within an architecture.
BASES = {
    target.name: target
    for target in (
        Target("x86-64-v4", "x86_64", "skylake-avx512", _V4, 16, 32, 1 << 20),
        Target("x86-64-v3", "x86_64", "haswell", _V3, 8, 16),
        Target("x86-64-v2", "x86_64", "nehalem", _V2, 4, 16, 256 << 10),
        Target("x86-64", "x86_64", "generic", _V1, 4, 16, 256 << 10),
        Target("aarch64", "aarch64", "generic", ("neon",), 4, 32),
    )
}


class Extension(NamedTuple):
    """What a "+" part of a target's name adds to its base. Only micro-kernels use the features."""

    features: tuple[str, ...]
    tuning: str = ""  # replaces that of the base, and of the extensions before it
    includes: tuple[str, ...] = ()  # the extensions whose vectors a matrix engine falls back on


# The extensions of each base, in the order in which a name lists them.
EXTENSIONS = {
    "x86-64-v4": {
        "vnni": Extension(("avx512vnni",), "cascadelake"),
        "bf16": Extension(("avx512bf16",), "cascadelake"),
        "amx": Extension(OPTIONAL_FEATURES, "sapphirerapids", includes=("vnni", "bf16")),
    },
    "x86-64-v3": {"vnni": Extension(("avxvnni",), "alderlake")},
    "aarch64": {
        "dotprod": Extension(("dotprod",)),
        "i8mm": Extension(("i8mm",), includes=("dotprod",)),
        "bf16": Extension(("bf16",)),
    },
}
_ADDED_FEATURES = {
    feature for known in EXTENSIONS.values() for x in known.values() for feature in x.features
}


def _extended(name: str) -> Target:
    """Returns the target for a base and its extensions, which may come in any order."""
    base, *wanted = name.split("+")
    target, known = BASES[base], EXTENSIONS.get(base, {})
    if unknown := [x for x in wanted if x not in known]:
        choices = ", ".join(f"+{x}" for x in known) or "no extensions"
        raise UnsupportedError(
            f"unknown target {name!r}: {base} takes {choices}, not +{unknown[0]}"
        )
    wanted += [included for x in wanted for included in known[x].includes]
    for part, extension in known.items():
        if part in wanted:
            target = replace(
                target,
                name=f"{target.name}+{part}",
                tuning=extension.tuning or target.tuning,
                features=target.features + extension.features,
            )
    return target


# The targets that "cpu" chooses from, fastest first. The matrix engines and Arm's bfloat16 have not
# run on hardware, so they are used only where a name asks for them.
TARGETS = {
    name: _extended(name)
    for name in (
        *("x86-64-v4+vnni+bf16", "x86-64-v4+vnni", "x86-64-v4", "x86-64-v3+vnni", "x86-64-v3"),
        *("x86-64-v2", "x86-64", "aarch64+dotprod", "aarch64"),
    )
}
# Oldest first. PTX for one also runs on any later GPU; the sizes are those of a typical chip.
GPUS = {
    f"cuda:{chip}": Target(f"cuda:{chip}", "nvptx64", chip, (chip,), 4, 255, multiprocessors=count)
    for chip, count in {"sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_90": 132}.items()
}


def baseline_target(architecture: str) -> Target:
    """Returns the target whose code runs on every processor of an architecture."""
    return [target for target in BASES.values() if target.architecture == architecture][-1]


def capability_of(chip: str) -> tuple[int, int]:
    """Returns the compute capability that a name such as "sm_86" stands for."""
    return divmod(int(chip.removeprefix("sm_")), 10)


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


class Platform(NamedTuple):
    """What object code needs of a machine, beside its processor."""

    system: str
    object_format: str


def platform_of(architecture: str) -> Platform:
    """Returns the platform that code is compiled for: this one or, across architectures, Linux."""
    system = sys.platform if architecture == host_architecture() else "linux"
    return Platform(system, {"darwin": "mach-o", "win32": "coff"}.get(system, "elf"))


@cache
@uses_llvm
def host_features() -> frozenset[str]:
    if host_architecture() == "aarch64":
        flags = system.processor_facts().split()
        named = {"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
        # NEON is part of the architecture.
        return frozenset(["neon", *(feature for flag, feature in named.items() if flag in flags)])
    _, listed = with_text("GetHostCPUFeatures")
    return frozenset(x[1:] for x in listed.split(",") if x.startswith("+"))


@cache
@uses_llvm
def host_processor() -> str:
    """Returns the maker's name for this processor, followed by LLVM's.

    A virtual machine may leave the maker's name vague.
    """
    named = re.search(r"^model name\s*:(.*)", system.processor_facts(), re.MULTILINE)
    name = " ".join(named[1].split()) if named else host_architecture()
    return f"{name} ({with_text('GetHostCPUName')[1]})"


def missing_features(architecture: str, features: tuple[str, ...] | list[str]) -> list[str]:
    """Returns what this machine lacks to run code that was built for the given processor."""
    if architecture != host_architecture():
        return [f"the {architecture} architecture"]
    return [x for x in features if x not in host_features() and x not in OPTIONAL_FEATURES]


@cache
def _is_intel() -> bool:
    return "GenuineIntel" in system.processor_facts()


def is_slow_here(features: Collection[str]) -> bool:
    """Tells whether this machine runs code with these features more slowly than code without.

    Intel's processors multiply bfloat16 vectors at about half the rate of float32 ones. Code for
    AMX leaves those vectors little to do, but its blocks suit them badly where AMX is missing.
    """
    if optional := [x for x in features if x in OPTIONAL_FEATURES]:
        return any(x not in host_features() for x in optional)
    return "avx512bf16" in features and _is_intel()


def schedule_family(name: str) -> str:
    """Returns the name of the target whose measured schedules also suit the named one.

    The bfloat16 extension only adds kernels, and changes none that the target has without it.
    """
    return name.removesuffix("+bf16")


def _base_of(name: str) -> str:
    """Returns what precedes a name's extensions. A list of names or a path is left as it is."""
    return re.sub(r"(\+\w*)+$", "", name)


def names_mesh(name: str) -> bool:
    """Whether the target is a mesh (a tile machine): a preset, or the path of a description."""
    is_file = name.lower().endswith(".toml") or os.path.isfile(name)
    is_processor = name in ("cpu", "cuda") or _base_of(name) in BASES
    return name in MESH_PRESETS or (is_file and not is_processor)


def target_names(given: str) -> list[str]:
    """Splits a list of CPU targets such as "x86-64-v3,aarch64", and puts the widest first."""
    if not isinstance(given, str):
        raise UnsupportedError(f'a target is text, such as "x86-64-v3,aarch64", not {given!r}')
    if "," not in given:
        return [given]
    found = [resolve_target(name.strip()) for name in given.split(",")]
    if gpus := [target.name for target in found if target.is_gpu]:
        raise UnsupportedError(f"only CPUs can share an artifact, and {gpus[0]} is none")
    found.sort(key=lambda x: (list(BASES).index(_base_of(x.name)), -len(x.features), x.name))
    return list(dict.fromkeys(target.name for target in found))


def resolve_target(name: str) -> Target:
    """Returns the target that `name` stands for. "cpu" is the fastest that this machine runs."""
    if name in GPUS:
        return GPUS[name]
    if _base_of(name) in BASES:
        return _extended(name)
    if name == "cuda":
        return next(iter(GPUS.values()))
    if names_mesh(name):
        raise UnsupportedError(
            f"{name} is a tile machine, for which no code is made; "
            "the commands plan, verify, census and explain take it"
        )
    if "," in name:
        raise UnsupportedError(f"only compiling and running take several targets, as in {name}")
    if name != "cpu":
        raise UnsupportedError(
            f"unknown target {name!r}; choose from {['cpu', *TARGETS, 'cuda', *GPUS]}, "
            "with +amx on x86-64-v4 or +i8mm and +bf16 on aarch64 for a matrix engine, "
            f"or to plan for many tiles, {', '.join(MESH_PRESETS)} or a TOML file"
        )
    for target in TARGETS.values():
        is_runnable = not missing_features(target.architecture, target.features)
        if is_runnable and not is_slow_here(target.features):
            return replace(target, l2_bytes=max(system.l2_bytes() or target.l2_bytes, 128 << 10))
    raise UnsupportedError(f"no target for this {platform.machine()} processor")
