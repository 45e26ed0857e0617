"""A loaded PTX module, and the checks that a driver makes on a launch."""

import math

import numpy as np

from .decoder import BASE, Decoder, lay_out
from .native import Launch, interpreter
from .parser import Unsupported, parse

# Compute capability 9.0
MOST_GRID, MOST_BLOCK, MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
MOST_SHARED, MOST_STATIC_SHARED = 227 * 1024, 48 * 1024


class Fault(Exception):
    """A launch did something that is illegal or undefined on a GPU."""


def _allocate(variables):
    """Memory that holds the variables' initial values, and their offsets in it."""
    offsets, size = lay_out(variables)
    padded = np.zeros(size + BASE, np.uint8)
    memory = padded[-padded.ctypes.data % BASE :][:size]
    for item in variables:
        memory[offsets[item.name] :][: len(item.data)] = np.frombuffer(item.data, np.uint8)
    return memory, offsets


class Module:
    """Parsed PTX. Device memory is this process's memory."""

    step_limit = 2**33  # instructions in one block, all its threads together
    detect_races = True  # when off, a race on shared memory only makes results depend on the seed

    def __init__(self, text):
        variables, entries = parse(text)
        if stray := [item.name for item in variables if item.space in ("local", "param")]:
            raise Unsupported(f"{stray[0]} is declared outside a kernel")
        tables = [item for item in variables if item.space == "global"]
        self._globals, offsets = _allocate(tables)
        addresses = {name: self._globals.ctypes.data + offset for name, offset in offsets.items()}
        self._ranges = [(addresses[item.name], item.size) for item in tables]
        self._consts, offsets = _allocate([item for item in variables if item.space == "const"])
        addresses |= {name: BASE + offset for name, offset in offsets.items()}
        self._text = text
        self.entries = {entry.name: entry for entry in entries}
        self._programs = {e.name: Decoder(e, variables, addresses).decode() for e in entries}

    def launch(self, entry, grid, block, shared_bytes=0, parameters=b"", memory=(), seed=0):
        """Runs a kernel to its end.

        `parameters` holds the arguments, each at its natural alignment, and `memory` the
        (address, size) of each valid global range. Seed 0 runs blocks, warps and lanes in order and
        seed 1 in reverse; other seeds shuffle them. A warp runs as far ahead of the others as it
        may, except that odd seeds from 3 make warps take turns at warp-wide instructions.
        """
        name = getattr(entry, "name", entry)
        program = self._programs[name]
        grid, block, parameters = tuple(grid), tuple(block), bytes(parameters)
        if problem := self._refusal(name, grid, block, shared_bytes, parameters):
            raise Fault(f"cannot launch {name}: {problem}")
        spans = sorted((start, start + size, 0) for start, size in [*memory, *self._ranges] if size)
        ranges = np.array([(0, 0, 0), *spans], np.uint64)
        ranges[:, 1] = np.maximum.accumulate(ranges[:, 1])  # a range may lie within another
        arguments = np.frombuffer(parameters, np.uint8).copy()
        launch = Launch(
            code=program.code.ctypes.data,
            constants=program.constants.ctypes.data,
            ranges=ranges.ctypes.data,
            params=arguments.ctypes.data,
            consts=self._consts.ctypes.data,
            registers=program.registers,
            constant_count=len(program.constants),
            range_count=len(ranges),
            shared_bytes=program.sizes["shared"] + shared_bytes,
            local_bytes=program.sizes["local"],
            param_bytes=program.sizes["param"],
            const_bytes=len(self._consts),
            seed=seed,
            step_limit=self.step_limit,
            detect_races=self.detect_races,
            grid=grid,
            block=block,
        )
        if interpreter()(launch):
            places = [
                self._quote(program, at) for at in (launch.fault_at, launch.other_at) if at >= 0
            ]
            raise Fault(
                f"{name}, block {tuple(launch.fault_block)}, thread {tuple(launch.fault_thread)}: "
                f"{launch.message.decode()}\n  at " + "\n  the other at ".join(places)
            )

    def _quote(self, program, at):
        line = program.lines[at]
        return f"PTX line {line}: " + " ".join(self._text.split("\n")[line - 1].split())

    def _refusal(self, name, grid, block, shared_bytes, parameters):
        entry, sizes = self.entries[name], self._programs[name].sizes
        for what, given, most in (("grid", grid, MOST_GRID), ("block", block, MOST_BLOCK)):
            if len(given) != 3 or not all(1 <= n <= m for n, m in zip(given, most, strict=True)):
                return f"{what} {given} is not between (1, 1, 1) and {most}"
        if math.prod(block) > (most := min(entry.most_threads or MOST_THREADS, MOST_THREADS)):
            return f"block {block} has more than {most} threads"
        if entry.required_block not in (None, block):
            return f"block {block} is not the required {entry.required_block}"
        if sizes["shared"] > MOST_STATIC_SHARED:
            return f"{sizes['shared']} bytes of static shared memory exceed {MOST_STATIC_SHARED}"
        if not 0 <= shared_bytes <= (most := MOST_SHARED - sizes["shared"]):
            return f"{shared_bytes} bytes of dynamic shared memory are not between 0 and {most}"
        if not 0 <= len(parameters) - sizes["param"] < 8:  # a structure may end in padding
            return f"its parameters take {sizes['param']} bytes, not {len(parameters)}"
        return None
