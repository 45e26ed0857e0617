"""Chooses the grids of all jobs together.

A job's first exchange depends on where its producer has left the operand. So each job is linked to
the producer of its largest operand, and dynamic programming over that forest finds the cheapest
choices overall. Memory enters as a price on resident bytes and a cap on working bytes, and the
search tries many of each.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernweave.mesh.grid import COLUMNS, DEPTH, Grid, all_points
from kernweave.mesh.job import Choice, Job, Options
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import NOTHING, Access

_PRICES = [0.0, *np.geomspace(1 / 64, 64, 25).tolist(), 1e9]  # in cycles per byte
_SAMPLED_BLOCKS, _SAMPLED_POINTS = 6, 6
_STARTS, _FILLING_ROUNDS = 4, 16


@dataclass(frozen=True)
class Candidate:
    """A choice for every job, with the estimated totals."""

    rows: tuple[int, ...]  # the chosen row of each job's options
    cycles: float
    resident_bytes: float
    work_bytes: float

    @property
    def least_bytes(self) -> float:
        """The least memory that a core needs. The real placement may take more."""
        return self.resident_bytes + self.work_bytes


def _shortlist(options: Options, mesh: Mesh) -> Options:
    """Keeps the best options at each price of memory, and those that could avoid an exchange.

    Each score below comes with the number of options to keep by it.
    """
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
    """Samples the corners of some of a grid's blocks, and random points within them.

    Each column of the result is one sample: a core, and then four coordinates.
    """
    blocks = np.argwhere(grid.is_busy[grid.cores])
    blocks = blocks[[-1, *rng.integers(0, len(blocks), _SAMPLED_BLOCKS - 1)]].repeat(
        _SAMPLED_POINTS, 0
    )
    shares = rng.random((len(blocks), 4))
    shares[::_SAMPLED_POINTS], shares[1::_SAMPLED_POINTS] = 0, 1 - 1e-9
    samples = [grid.cores[tuple(blocks.T)]]
    for axis, extent in enumerate(access.extents):
        start, end = (np.minimum(grid.edges[axis][blocks[:, axis] + n], extent) for n in (0, 1))
        samples.append((start + shares[:, axis] * (end - start)).astype(int) * (extent != 1))
    return np.array(samples)


def _in_place(
    stored: Access, writing: Sequence[Grid], read: Access, reading: Sequence[Grid]
) -> np.ndarray:
    """Estimates, for each pair of grids, whether the reader's cores already hold what they need.

    The producer writes `stored` on one of the grids `writing`, and the reader needs `read` on one
    of the grids `reading`. Only a sample of the points is tested.
    """
    rng = np.random.default_rng(0)
    cores, *points = np.concatenate([_sampled(grid, read, rng) for grid in reading], 1)
    elements = np.broadcast_to(read.elements(points), cores.shape)
    places = np.zeros(stored.tensor.size, np.int64)
    written = np.broadcast_to(stored.elements(all_points(stored.extents)), stored.extents)
    places[written.ravel()] = np.arange(written.size)
    origins = np.unravel_index(places[elements], stored.extents)
    found = [(grid.core_at(origins) == cores) | (elements == NOTHING) for grid in writing]
    return np.asarray(np.reshape(found, (len(writing), len(reading), -1)).all(2))


class _Shortlist(NamedTuple):
    """A job's best options, with the grids on which each reads and writes."""

    options: Options
    reading: list[Grid]
    writing: list[Grid]


class _Link(NamedTuple):
    """A job's tie to the job that produces its largest operand."""

    producer: int | None
    cycles: np.ndarray  # of the first exchange, by the producer's option and then by the job's

    def given(self, rows: Sequence[int]) -> np.ndarray:
        """Returns the cycles for each of the job's options, once the producer has chosen."""
        return np.asarray(self.cycles[0 if self.producer is None else rows[self.producer]])


class Search:
    """Finds the fastest choices for a list of jobs, within a limit on each core's memory."""

    def __init__(self, jobs: Sequence[Job], mesh: Mesh) -> None:
        self._jobs, self._mesh = jobs, mesh
        # Equal jobs share their entries in these two caches.
        self._shortlists: dict[Hashable, _Shortlist] = {}
        self._link_cycles: dict[Hashable, np.ndarray] = {}
        self._options = [self._shortlisted(job).options for job in jobs]
        self._producers = {x.tensor: (n, x) for n, job in enumerate(jobs) for x in job.stored}
        self._links = [self._link(job) for job in jobs]
        self._readers: list[list[int]] = [[] for _ in jobs]
        for number, link in enumerate(self._links):
            if link.producer is not None:
                self._readers[link.producer].append(number)

    def _shortlisted(self, job: Job) -> _Shortlist:
        if job.signature not in self._shortlists:
            options = _shortlist(job.options(), self._mesh)
            grids = [job.grids(options.choice(row)) for row in range(len(options.cycles))]
            reading, writing = map(list, zip(*grids, strict=True))
            self._shortlists[job.signature] = _Shortlist(options, reading, writing)
        return self._shortlists[job.signature]

    def _link(self, job: Job) -> _Link:
        produced = [x.tensor for x in job.operands if x.tensor in self._producers]
        if not produced:
            fetched = self._shortlisted(job).options.fetched
            return _Link(None, self._mesh.exchange_cycles(fetched.sum(1))[None])
        tensor = max(produced, key=lambda tensor: tensor.size * tensor.dtype.itemsize)
        number, stored = self._producers[tensor]
        producer = self._jobs[number]
        uses = [n for n, x in enumerate(job.operands) if x.tensor is tensor]
        key = producer.signature, list(producer.stored).index(stored), job.signature, *uses
        if key not in self._link_cycles:
            self._link_cycles[key] = self._first_exchange(producer, stored, job, uses)
        return _Link(number, self._link_cycles[key])

    def _first_exchange(
        self, producer: Job, stored: Access, job: Job, uses: list[int]
    ) -> np.ndarray:
        """Returns a link's cycles. `uses` are the job's operands that read the stored tensor."""
        mesh, writing = self._mesh, self._shortlisted(producer).writing
        options, reading, _ = self._shortlisted(job)
        stays = np.all([_in_place(stored, writing, job.reads[n], reading) for n in uses], 0)
        linked_bytes, all_bytes = options.fetched[:, uses].sum(1), options.fetched.sum(1)
        sent = np.array([grid.sizes(stored.extents).max() for grid in writing])
        sent_bytes = sent[:, None] * stored.tensor.dtype.itemsize
        moved = mesh.exchange_cycles(np.maximum(all_bytes, sent_bytes))
        copied = mesh.exchange_cycles(all_bytes - linked_bytes) + mesh.copy_cycles(linked_bytes)
        return np.asarray(np.where(stays, copied, moved))

    def _best(self, price: float, cap: float) -> list[int]:
        """Returns the cheapest rows, at a price for resident bytes and a cap on working bytes."""
        costs = [
            x.cycles + price * x.resident_bytes + 1e9 * np.maximum(x.work_bytes - cap, 0)
            for x in self._options
        ]
        # Backwards, each option takes on the least cost of all the jobs that follow from it.
        for job, link in reversed(list(enumerate(self._links))):
            if link.producer is not None:
                costs[link.producer] = costs[link.producer] + (link.cycles + costs[job]).min(1)
        rows: list[int] = []
        for cost, link in zip(costs, self._links, strict=True):
            rows.append(int((link.given(rows) + cost).argmin()))
        return rows

    def _candidate(self, rows: Sequence[int]) -> Candidate:
        cycles = resident = work = 0.0
        for options, row, link in zip(self._options, rows, self._links, strict=True):
            cycles += options.cycles[row] + link.given(rows)[row]
            resident += options.resident_bytes[row]
            work = max(work, options.work_bytes[row])
        return Candidate(tuple(rows), cycles, resident, work)

    def _gains(self, rows: Sequence[int], job: int) -> np.ndarray:
        """Returns the cycles that each of one job's options would save if no other job changed."""
        cycles = self._options[job].cycles + self._links[job].given(rows)
        for reader in self._readers[job]:
            cycles = cycles + self._links[reader].cycles[:, rows[reader]]
        return np.asarray(cycles[rows[job]] - cycles)

    def _filled(self, start: Candidate, limit: float) -> Candidate:
        """Spends the memory that `start` leaves over, on what saves the most cycles per byte.

        Memory is left over because one price makes all equal layers choose alike. Here they change
        one at a time.
        """
        rows, resident, work = list(start.rows), start.resident_bytes, start.work_bytes

        def best_change(job: int) -> tuple[float, int]:
            options, gains = self._options[job], self._gains(rows, job)
            extra = options.resident_bytes - options.resident_bytes[rows[job]]
            extra = extra + np.maximum(options.work_bytes - work, 0)
            worth = gains / np.maximum(extra, 1) * (resident + work + extra <= limit)
            return float(worth.max()), int(worth.argmax())

        for _ in range(_FILLING_ROUNDS):
            worths = np.array([best_change(job)[0] for job in range(len(rows))])
            if (enough := worths.max() * 0.8) <= 0:
                break
            for job in np.flatnonzero(worths >= enough).tolist():
                (worth, row), options = best_change(job), self._options[job]
                if worth >= enough:
                    resident += options.resident_bytes[row] - options.resident_bytes[rows[job]]
                    rows[job], work = row, max(work, options.work_bytes[row])
        return self._candidate(rows)

    @cached_property
    def _priced(self) -> list[Candidate]:
        """The best candidates at every price and cap, fastest first."""
        caps = [*(self._mesh.core_bytes * 0.7**n for n in range(10)), 0]
        found = {tuple(self._best(price, cap)) for cap in caps for price in _PRICES}
        return sorted(map(self._candidate, sorted(found)), key=lambda x: x.cycles)

    def fastest_within(self, limit: float) -> Candidate:
        """Returns the fastest candidate that seems to fit `limit`, or else the smallest."""
        if (fastest := self._candidate(self._best(0, limit))).least_bytes <= limit:
            return fastest
        fitting = [x for x in self._priced if x.least_bytes <= limit][:_STARTS]
        if not fitting:
            return min(self._priced, key=lambda x: x.least_bytes)
        return min((self._filled(x, limit) for x in fitting), key=lambda x: x.cycles)

    def choices(self, candidate: Candidate) -> list[Choice]:
        return [x.choice(row) for x, row in zip(self._options, candidate.rows, strict=True)]
