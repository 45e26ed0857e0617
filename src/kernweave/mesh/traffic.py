"""Counts what each exchange moves, element by element, and adds the copies that go with it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernweave.mesh.grid import all_points
from kernweave.mesh.job import kernel
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import NOTHING, Buffer, Phase, Tensor


class Traffic(NamedTuple):
    """The bytes, for each core, that filling one buffer takes."""

    received: np.ndarray
    sent: np.ndarray  # what goes to several cores is sent once
    copied: np.ndarray  # what the core needs and has already
    supplied: np.ndarray  # what any core needs of this one, itself included


def elements_of(buffer: Buffer) -> np.ndarray:
    """Returns the number of the tensor's element at each point of the buffer's space."""
    extents = buffer.access.extents
    return np.broadcast_to(buffer.access.elements(all_points(extents)), extents)


def _traffic(home: Buffer, buffer: Buffer) -> Traffic:
    """Counts the bytes that move when `buffer` is filled from its tensor's `home`."""
    tensor, grid, extents = buffer.access.tensor, buffer.grid, buffer.access.extents
    if tensor.is_constant:
        # A core holds very little of an evenly spread constant, so count all of it as received.
        return Traffic(buffer.sizes, home.sizes, 0 * home.sizes, home.sizes)
    owners = np.full(tensor.size + 1, grid.count, np.int32)  # the last entry stands for padding
    owners[elements_of(home)] = home.grid.core_at(all_points(home.access.extents))
    # Cores that differ only along axes which the access ignores need the same block.
    counts = [n if extent != 1 else 1 for n, extent in zip(grid.cores.shape, extents, strict=True)]
    block_numbers = np.arange(np.prod(counts), dtype=np.int32).reshape(counts)
    wanted_by = np.full(grid.count + 1, NOTHING, np.int32)
    wanted_by[grid.cores] = np.where(grid.is_busy[grid.cores], block_numbers, NOTHING)
    blocks = (x * (n > 1) for x, n in zip(grid.blocks_at(all_points(extents)), counts, strict=True))
    block, elements = block_numbers[tuple(blocks)], elements_of(buffer)
    sources = owners[elements]
    at_hand = wanted_by[sources] == block

    def by_core(cores: np.ndarray) -> np.ndarray:
        return np.bincount(cores, minlength=grid.count + 1)[:-1] * int(tensor.dtype.itemsize)

    def once_each(picked: np.ndarray) -> np.ndarray:
        marked = np.zeros(len(owners), bool)
        marked[picked] = True
        return by_core(owners[marked])

    padding = np.append(np.bincount(block[sources == grid.count], minlength=block_numbers.size), 0)
    readers = np.bincount(wanted_by[wanted_by != NOTHING], minlength=block_numbers.size)
    copied = by_core(sources[at_hand])
    received = buffer.sizes - padding[wanted_by[:-1]] * tensor.dtype.itemsize - copied
    sent = once_each(elements[~at_hand | (readers > 1)[block]])
    return Traffic(received, sent, copied, once_each(elements) if buffer.is_panels else sent)


def account(
    phases: Sequence[Phase],
    homes: Mapping[Tensor, Buffer],
    likeness: Mapping[Buffer, Hashable],
    mesh: Mesh,
) -> None:
    """Fills in each phase's exchange, and adds the kernels that copy, pad and rearrange data.

    Buffers of equal `likeness` are laid out alike, so equal layers are counted once.
    """
    known: dict[Hashable, Traffic] = {}
    producers = {buffer: phase for phase in phases for buffer in phase.results}
    for phase in phases:
        phase.received, phase.sent = np.zeros((2, mesh.cores), np.int64)
        moves = []
        for buffer in (x for x in phase.fetched if not x.is_resident):
            tensor = buffer.access.tensor
            key = likeness.get(home := homes[tensor], home), likeness[buffer]
            traffic = known[key] = known.get(key) or _traffic(home, buffer)
            phase.received += traffic.received
            phase.sent += traffic.sent
            padding = buffer.room - traffic.received - traffic.copied
            moves.append(kernel("copy_u64", mesh.copy_cycles(traffic.copied)))
            moves.append(kernel("fill_zero_u64", mesh.copy_cycles(padding)))
            if buffer.is_panels and not tensor.is_constant:
                # Rearrange before sending, while each element is still on only one core.
                name = f"rearrange_row_major_to_amp_f{8 * tensor.dtype.itemsize}"
                rearranging = kernel(name, mesh.copy_cycles(traffic.supplied))
                (producers[home].kernels if home in producers else moves).append(rearranging)
        phase.kernels[:0] = [run for run in moves if run.cycles.any()]
        phase.exchange_cycles = int(
            mesh.exchange_cycles(max(phase.received.max(), phase.sent.max()))
        )
