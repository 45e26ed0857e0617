"""Choosing all the jobs' grids together.

A job's first exchange depends on where its producer has left the operand. Each job is tied to the
producer of its largest one, and dynamic programming over that forest finds the cheapest whole.
Memory enters as a price on resident bytes and a cap on working bytes, which are both varied.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernweave.mesh.grid import COLUMNS, DEPTH, Grid, all_points
from kernweave.mesh.job import Choice, Job, Options
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import NOTHING, Access

_PRICES = [0.0, *np.geomspace(1 / 64, 64, 25).tolist(), 1e9]  # cycles for a byte
_SAMPLED_BLOCKS, _SAMPLED_POINTS = 6, 6
_STARTS, _FILLING_ROUNDS = 4, 16


@dataclass(frozen=True)
class Candidate:
    rows: tuple[int, ...]  # among each job's options
    cycles: float
    resident_bytes: float
    work_bytes: float

    @property
    def least_bytes(self) -> float:
        """That a core needs. The placement may take more."""
        return self.resident_bytes + self.work_bytes


def _shortlist(options: Options, mesh: Mesh) -> Options:
    """The best at each price of memory, and the best of those that could spare an exchange."""
    total = options.cycles + mesh.exchange_cycles(options.fetched.sum(1))
    sweep = _PRICES[::2]
    scores = [(total + price * options.resident_bytes, 3) for price in sweep]
    scores += [
        (total + price * (options.resident_bytes + options.work_bytes), 1) for price in sweep
    ]
    scores += [
        (total + price * (options.work_bytes + 1e9 * options.is_resident), 2) for price in sweep
    ]
    for price in (0, 1e3):
        memory = price * options.resident_bytes
        scores.append((total + memory + 1e18 * (options.parts[:, DEPTH] > 1), 16))
        scores.append((options.cycles + memory + 1e18 * (options.parts[:, COLUMNS] > 1), 16))
    return options[np.unique(np.concatenate([x.argsort(kind="stable")[:n] for x, n in scores]))]


def _sampled(grid: Grid, access: Access, rng: np.random.Generator) -> np.ndarray:
    """Rows of a core and four coordinates: the corners of some blocks, and points within them."""
    blocks = np.argwhere(grid.is_busy[grid.cores])
    blocks = blocks[[-1, *rng.integers(0, len(blocks), _SAMPLED_BLOCKS - 1)]].repeat(
        _SAMPLED_POINTS, 0
    )
    shares = rng.random((len(blocks), 4))
    shares[::_SAMPLED_POINTS], shares[1::_SAMPLED_POINTS] = 0, 1 - 1e-9
    columns = [grid.cores[tuple(blocks.T)]]
    for axis, extent in enumerate(access.extents):
        start, end = (np.minimum(grid.edges[axis][blocks[:, axis] + n], extent) for n in (0, 1))
        columns.append((start + shares[:, axis] * (end - start)).astype(int) * (extent != 1))
    return np.array(columns)


def _in_place(
    stored: Access, leaves: Sequence[Grid], read: Access, reads: Sequence[Grid]
) -> np.ndarray:
    """For each pair of grids, whether the reader's cores seem to hold all that they need."""
    rng = np.random.default_rng(0)
    cores, *points = np.concatenate([_sampled(grid, read, rng) for grid in reads], 1)
    elements = np.broadcast_to(read.elements(points), cores.shape)
    places = np.zeros(stored.tensor.size, np.int64)
    written = np.broadcast_to(stored.elements(all_points(stored.extents)), stored.extents)
    places[written.ravel()] = np.arange(written.size)
    origins = np.unravel_index(places[elements], stored.extents)
    found = [(grid.core_at(origins) == cores) | (elements == NOTHING) for grid in leaves]
    return np.asarray(np.reshape(found, (len(leaves), len(reads), -1)).all(2))


class Search:
    def __init__(self, jobs: Sequence[Job], mesh: Mesh) -> None:
        self._jobs, self._mesh = jobs, mesh
        self._known: dict[Hashable, tuple[Options, list[Grid], list[Grid]]] = {}
        self._known_edges: dict[Hashable, np.ndarray] = {}
        self._options = [self._shortlisted(job)[0] for job in jobs]
        self._makers = {x.tensor: (n, x) for n, job in enumerate(jobs) for x in job.stored}
        self._links = [self._link(job) for job in jobs]
        self._readers: list[list[int]] = [[] for _ in jobs]
        for number, (maker, _) in enumerate(self._links):
            if maker is not None:
                self._readers[maker].append(number)

    def _shortlisted(self, job: Job) -> tuple[Options, list[Grid], list[Grid]]:
        if job.signature not in self._known:
            options = _shortlist(job.options(), self._mesh)
            grids = [job.grids(options.choice(row)) for row in range(len(options.cycles))]
            self._known[job.signature] = options, [x for x, _ in grids], [x for _, x in grids]
        return self._known[job.signature]

    def _link(self, job: Job) -> tuple[int | None, np.ndarray]:
        """The producer, and the first exchange's cycles for each of its options and the job's."""
        mesh, (options, reading, _) = self._mesh, self._shortlisted(job)
        made = [x.tensor for x in job.operands if x.tensor in self._makers]
        if not made:
            return None, mesh.exchange_cycles(options.fetched.sum(1))[None]
        tensor = max(made, key=lambda tensor: tensor.size * tensor.dtype.itemsize)
        number, stored = self._makers[tensor]
        maker, own = (
            self._jobs[number],
            [n for n, x in enumerate(job.operands) if x.tensor is tensor],
        )
        key = maker.signature, list(maker.stored).index(stored), job.signature, *own
        if key not in self._known_edges:
            leaving = self._shortlisted(maker)[2]
            stays = np.all([_in_place(stored, leaving, job.reads[n], reading) for n in own], 0)
            main, everything = options.fetched[:, own].sum(1), options.fetched.sum(1)
            sent = np.array([grid.sizes(stored.extents).max() for grid in leaving])
            moved = mesh.exchange_cycles(
                np.maximum(everything, sent[:, None] * tensor.dtype.itemsize)
            )
            copied = mesh.exchange_cycles(everything - main) + mesh.copy_cycles(main)
            self._known_edges[key] = np.where(stays, copied, moved)
        return number, self._known_edges[key]

    def _best(self, price: float, cap: float) -> list[int]:
        costs = [
            x.cycles + price * x.resident_bytes + 1e9 * np.maximum(x.work_bytes - cap, 0)
            for x in self._options
        ]
        for own, (maker, edge) in reversed(list(enumerate(self._links))):
            if maker is not None:
                costs[maker] = costs[maker] + (edge + costs[own]).min(1)
        rows: list[int] = []
        for cost, (maker, edge) in zip(costs, self._links, strict=True):
            rows.append(int((edge[0 if maker is None else rows[maker]] + cost).argmin()))
        return rows

    def _candidate(self, rows: Sequence[int]) -> Candidate:
        cycles = resident = work = 0.0
        for options, row, (maker, edge) in zip(self._options, rows, self._links, strict=True):
            cycles += options.cycles[row] + edge[0 if maker is None else rows[maker], row]
            resident += options.resident_bytes[row]
            work = max(work, options.work_bytes[row])
        return Candidate(tuple(rows), cycles, resident, work)

    def _gains(self, rows: Sequence[int], job: int) -> np.ndarray:
        """The cycles that each of one job's options would save, if no other job changed."""
        maker, edge = self._links[job]
        cycles = self._options[job].cycles + edge[0 if maker is None else rows[maker]]
        for reader in self._readers[job]:
            cycles = cycles + self._links[reader][1][:, rows[reader]]
        return np.asarray(cycles[rows[job]] - cycles)

    def _filled(self, start: Candidate, limit: float) -> Candidate:
        """A price treats equal layers alike, and so leaves memory over. This spends it job by
        job, on whatever saves the most cycles for a byte."""
        rows, resident, work = list(start.rows), start.resident_bytes, start.work_bytes

        def move(job: int) -> tuple[float, int]:
            options, gains = self._options[job], self._gains(rows, job)
            extra = options.resident_bytes - options.resident_bytes[rows[job]]
            extra = extra + np.maximum(options.work_bytes - work, 0)
            worth = gains / np.maximum(extra, 1) * (resident + work + extra <= limit)
            return float(worth.max()), int(worth.argmax())

        for _ in range(_FILLING_ROUNDS):
            worths = np.array([move(job)[0] for job in range(len(rows))])
            if (enough := worths.max() * 0.8) <= 0:
                break
            for job in np.flatnonzero(worths >= enough).tolist():
                (worth, row), options = move(job), self._options[job]
                if worth >= enough:
                    resident += options.resident_bytes[row] - options.resident_bytes[rows[job]]
                    rows[job], work = row, max(work, options.work_bytes[row])
        return self._candidate(rows)

    @cached_property
    def _priced(self) -> list[Candidate]:
        caps = [*(self._mesh.core_bytes * 0.7**n for n in range(10)), 0]
        found = {tuple(self._best(price, cap)) for cap in caps for price in _PRICES}
        return sorted(map(self._candidate, sorted(found)), key=lambda x: x.cycles)

    def fastest_within(self, limit: float) -> Candidate:
        """If none seems to fit in so many bytes a core, the smallest."""
        if (fastest := self._candidate(self._best(0, limit))).least_bytes <= limit:
            return fastest
        fitting = [x for x in self._priced if x.least_bytes <= limit][:_STARTS]
        if not fitting:
            return min(self._priced, key=lambda x: x.least_bytes)
        return min((self._filled(x, limit) for x in fitting), key=lambda x: x.cycles)

    def choices(self, candidate: Candidate) -> list[Choice]:
        return [x.choice(row) for x, row in zip(self._options, candidate.rows, strict=True)]
