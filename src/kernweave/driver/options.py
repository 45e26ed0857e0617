"""The options that decide a compile, and how each of them enters the cache key."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kernweave.machine.target import Target, resolve_target, target_names
from kernweave.passes.precision.request import FULL, Precision
from kernweave.runtime.targets import chosen_target, processor_for
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import ModelError, TableError
from kernweave.support.pinned_file import content_digest

if TYPE_CHECKING:
    from kernweave.tuning.tables.table import Table

Shapes = Mapping[str, Any] | None
KEYED_BY = "keyed_by"


def _threads_in_key(options: CompileOptions) -> object:
    """Compiled code runs on any number of threads. The count only picks among a table's entries."""
    return thread_count(options.threads) if options.table else None


def _target_in_key(options: CompileOptions) -> object:
    """What "cpu" and "cuda" mean depends on the machine, so the key has the resolved targets."""
    targets = options.targets()
    if options.table is None:
        return targets
    # The entries that a table offers depend on the processor, and on whether a target was named.
    return targets, options.target, processor_for(targets[0].name)


def _table_in_key(options: CompileOptions) -> object:
    return content_digest([options.table.to_bytes()]) if options.table else None


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """Everything that decides a compile, apart from the model. `kernweave.compile` explains each.

    Every field is part of the cache key, by the `repr` of its value. A field's metadata may name a
    function under `KEYED_BY`, whose result then stands for the value. A field that does not affect
    the code has to say so with a function that returns None.
    """

    shapes: Shapes = None
    threads: int | None = field(default=None, metadata={KEYED_BY: _threads_in_key})
    target: str = field(default="cpu", metadata={KEYED_BY: _target_in_key})
    precision: Precision = FULL
    table: Table | None = field(default=None, metadata={KEYED_BY: _table_in_key})

    def __post_init__(self) -> None:
        if self.threads is not None:
            thread_count(self.threads)
        for name in target_names(self.target):
            if name != "cpu":
                resolve_target(name)
        if self.shapes is not None:
            if not isinstance(self.shapes, Mapping):
                raise ModelError(f"shapes maps input names to shapes; it cannot be {self.shapes!r}")
            # A model that is compiled at its calls must not see the caller's later changes.
            copied = {name: copy(shape) for name, shape in self.shapes.items()}
            object.__setattr__(self, "shapes", copied)

    def targets(self) -> list[Target]:
        """Returns the targets that `target` stands for on this machine, widest first."""
        return [chosen_target(name) for name in target_names(self.target)]


DEFAULTS = CompileOptions()


def read_table(table: Any) -> Table | None:
    """Reads the tuning table that a user's `table` argument names, if it names one."""
    if table is None:
        return None
    from kernweave.tuning.tables.table import Table

    if isinstance(table, Table):
        return table
    if not isinstance(table, str | os.PathLike):
        raise TableError(f"a table is given by its path, not as {type(table).__name__}")
    return Table.read(table)
