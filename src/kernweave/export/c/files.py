"""The three files of an export: what can be exported, their names, and writing them."""

from __future__ import annotations

import re
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernweave.backend.codegen import joined_object
from kernweave.backend.emit import with_weights_in
from kernweave.contract.edges import refuse_edges
from kernweave.export.c.calls import Caller
from kernweave.export.c.header import header_text
from kernweave.export.c.interface import public_functions
from kernweave.export.c.records import DTYPE_CODES, MAX_RANK
from kernweave.export.c.weights import write_weights
from kernweave.machine.target import Target, baseline_target, host_architecture
from kernweave.plan.program import Planned
from kernweave.plan.sharing import WeightStore
from kernweave.support.errors import KernweaveError, UnsupportedError
from kernweave.support.output_files import atomic_write

if TYPE_CHECKING:
    from kernweave.backend.emit import Progress
    from kernweave.driver.pipeline import Compilation

# With "_open" after them, these would replace functions of the C library.
_TAKEN_PREFIXES = ("fts", "fts64", "iconv", "mq", "pidfd", "sem", "shm")


class Files(NamedTuple):
    """The paths of an export's three files."""

    object: Path
    header: Path
    weights: Path

    @staticmethod
    def named(output: Path) -> Files:
        """Names the files after `output`, which is the object file with or without its suffix."""
        stem = output.name.removesuffix(".o")
        if stem in ("", "..") or output.is_dir():
            raise KernweaveError(
                f"cannot write {output}: name the object, as in {output / 'model.o'}"
            )
        return Files(*(output.with_name(stem + suffix) for suffix in (".o", ".h", ".weights")))


def chosen_prefix(requested: str | None, files: Files) -> str:
    """Returns the checked prefix of the C names, which defaults to the object file's name."""
    prefix = re.sub("[^A-Za-z0-9]+", "_", files.object.stem) if requested is None else requested
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", prefix):
        problem = "it must be a letter followed by letters, digits and underscores"
    elif prefix in _TAKEN_PREFIXES:
        problem = f"the C library has a {prefix}_open"
    else:
        return prefix
    raise KernweaveError(f"{prefix!r} cannot begin names in C: {problem}; give another --prefix")


def check_target(target: Target) -> None:
    if target.is_gpu:
        raise UnsupportedError(f"an export to C runs on a CPU, not on {target.name}")
    # The test of an x86 processor is assembly, which LLVM parses only for the host's architecture.
    if sys.platform != "linux" or target.architecture not in ("aarch64", host_architecture()):
        raise UnsupportedError(f"an export to C for {target.name} has to be made on x86-64 Linux")


def plan_export(compilation: Compilation, label: str) -> Planned:
    """Plans the model, or raises `UnsupportedError` if the C interface cannot express it."""
    try:
        imported = compilation.convert()
        refuse_edges(imported.graph.edges)
        signature = imported.graph.signature
        for port in (*signature.inputs, *signature.outputs):
            if len(port.shape) > MAX_RANK:
                raise UnsupportedError(f"{port.name!r} has more than {MAX_RANK} axes")
            if port.dtype.name not in DTYPE_CODES:
                raise UnsupportedError(f"{port.name!r} is {port.dtype}, which the header lacks")
    except UnsupportedError as error:
        raise error.within(f"cannot export {label} to C") from None
    (plan,) = compilation.plan_builds(imported)
    return plan


def write_export(plan: Planned, files: Files, prefix: str, progress: Progress) -> None:
    """Writes the three files. None of them takes its name before all have been made."""
    store, baseline = WeightStore(), baseline_target(plan.target.architecture)
    builds = [with_weights_in(store, x)[0] for x in (plan, plan.general) if x]
    callers = [Caller(build, f"_{number}") for number, build in enumerate(builds)]
    with ExitStack() as stack:
        file = stack.enter_context(atomic_write(files.weights))
        weights = write_weights(file, store, partial(progress, "Packing weights"))
        public = public_functions(plan, callers, weights, prefix)
        kernels = [function for caller in callers for function in caller.kernels]
        parts = [(kernels, plan.target), (list(public), baseline)]
        code = joined_object(parts, public, prefix, partial(progress, "Compiling kernels"))
        for path, data in (
            (files.object, code),
            (files.header, header_text(plan, prefix).encode()),
        ):
            file.flush()  # a full disk shows now, while the error would name the right file
            file = stack.enter_context(atomic_write(path))
            file.write(data)
