"""Keeps the tuner's searches in a table, which other tuners may be writing to as well."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kernweave.runtime.targets import processor_for
from kernweave.tuning.tables.measurement import Measurement
from kernweave.tuning.tables.table import TILING_FIELDS, Table, editing
from kernweave.tuning.tuner.search import Search
from kernweave.tuning.tuner.workbench import Workbench


@dataclass(frozen=True)
class Records:
    bench: Workbench
    path: Path
    is_description: bool = False  # whether the model is one of AKG's kernel descriptions

    def _measurement(self, search: Search) -> Measurement:
        model = self.bench.default.model
        where = (processor_for(model.target), model.target, model.threads, self.bench.sizes)
        found = (search.winner, round(search.speedup, 4), tuple(search.trials))
        return Measurement(search.digest, search.kind, *where, *found)

    def _stored(self, table: Table, search: Search) -> Measurement | None:
        identity = self._measurement(search).identity
        return next((x for x in table.measurements(search.keys) if x.identity == identity), None)

    def resume(self, searches: Iterable[Search]) -> None:
        """Gives each search the trials and the winner that the table has for it."""
        table = Table.read(self.path) if self.path.exists() else Table.empty(str(self.path))
        for search in searches:
            if earlier := self._stored(table, search):
                search.trials = list(earlier.trials)
                search.winner, search.speedup = earlier.schedule, earlier.speedup

    def save(self, searches: Iterable[Search], decided: Collection[str] | None = None) -> None:
        """Writes every trial to the table, and the winners of the digests in `decided`.

        Any other search keeps its stored winner, which may be another tuner's.
        """
        with editing(self.path) as table:
            for search in (x for x in searches if x.trials):
                new, old = self._measurement(search), self._stored(table, search)
                if search.digest not in (decided or ()):
                    standing = (old.schedule, old.speedup) if old else ({}, 1.0)
                    new = replace(new, schedule=standing[0], speedup=standing[1])
                table.record(search.keys, new)
                if decided is not None:
                    self._write_launch(table, search, new.schedule, search.digest in decided)

    def _write_launch(
        self, table: Table, search: Search, schedule: dict[str, int], is_decided: bool
    ) -> None:
        """Writes a GPU kernel's schedule into AKG's own fields too.

        Fields that are set already are replaced only if this run has decided about the kernel.
        """
        leaf = table.leaf(search.keys)
        if not is_decided and any(leaf.get(name).value for name in ("metadata", *TILING_FIELDS)):
            return
        if entry := self.bench.gpu_entry(search.digest, schedule, self.is_description):
            table.set_entry(search.keys, entry)
