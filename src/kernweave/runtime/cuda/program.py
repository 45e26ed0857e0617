"""An artifact's kernels and weights on the GPU, and its launches at given sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kernweave.contract.arena import level_offsets
from kernweave.contract.container import Artifact
from kernweave.contract.formula_json import from_json
from kernweave.contract.signature import Port
from kernweave.contract.symbolic import Dim, evaluate
from kernweave.machine.target import capability_of
from kernweave.runtime.cuda.driver import Device, DriverError
from kernweave.runtime.cuda.memory import Buffer, Stream
from kernweave.support.errors import ArtifactError, InputError

_PORT, _WEIGHTS, _ARENA = range(3)  # the regions of a launch's places
ARENA = -1  # among a call's addresses, the arena's follows the ports'
STATUS_BYTES = 16
# Kernels index in 32 bits, and need some room to step past the end.
MOST_ELEMENTS = 2**31 - 2**24
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LOG_BYTES = 1 << 14


class Launch(NamedTuple):
    """One kernel's launch at given sizes."""

    step: int
    function: Any
    grid: list[int]
    block: list[int]
    shared_bytes: int
    words: list[int]  # the kernel's parameters
    # Pairs of a word, which holds only an offset, and which of a call's addresses is added to it.
    relative: list[tuple[int, int]]
    table_start: int | None  # the first of the words that go in a table, if there are too many

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


class _Step(NamedTuple):
    """One step of the manifest, whose sizes are still formulas."""

    source: str
    function: Any
    grid: list[Dim]
    block: list[int]
    shared_bytes: int
    scalars: list[Dim]
    places: list[list[int]]
    elements: list[Dim]
    table_start: int | None


def _check_capability(device: Device, artifact: Artifact) -> None:
    target = artifact.manifest["target"]
    needed = max(map(capability_of, target["features"]))
    if device.capability < needed:
        present = "sm_{}{}".format(*device.capability)
        raise ArtifactError(
            f"{artifact.label}: built for {target['name']}, but this machine's {device.name} is "
            f"only {present}; it needs a newer GPU, or compiling again for an older one"
        )


def _source(step: dict[str, Any], ports: tuple[Port, ...]) -> str:
    """Returns the name of a step for errors. A copy that the compiler added comes from no node."""
    if step["sources"]:
        return str(step["sources"][0])
    names = [ports[where].name for region, where in step["launch"]["places"] if region == _PORT]
    return f"{step['name']} for {', '.join(map(repr, names))}" if names else str(step["name"])


def _read_step(
    step: dict[str, Any], ports: tuple[Port, ...], functions: Mapping[tuple[int, str], Any]
) -> _Step:
    launch = step["launch"]
    grid, scalars, elements = (
        [from_json(size) for size in launch[key]] for key in ("grid", "scalars", "elements")
    )
    return _Step(
        _source(step, ports),
        functions[launch["module"], launch["entry"]],
        grid,
        launch["block"],
        launch["shared_bytes"],
        scalars,
        launch["places"],
        elements,
        launch.get("table_start"),
    )


def _checked_grid(step: _Step, symbols: Mapping[str, int]) -> list[int]:
    """Returns the step's grid at these sizes, unless they are more than a GPU can handle."""
    most = max((evaluate(size, symbols.__getitem__) for size in step.elements), default=0)
    if most > MOST_ELEMENTS:
        raise InputError(
            f"{step.source}: at the sizes {symbols} it spans {most} elements, "
            f"but a GPU kernel can index at most {MOST_ELEMENTS}"
        )
    grid = [evaluate(size, symbols.__getitem__) for size in step.grid]
    if 0 not in grid and any(size > limit for size, limit in zip(grid, _LARGEST_GRID, strict=True)):
        raise InputError(
            f"{step.source}: at the sizes {symbols} it needs a grid of {grid} blocks, "
            f"but a GPU allows at most {list(_LARGEST_GRID)}"
        )
    return grid


class Program:
    """Loads every module and uploads the weights. The device must be current."""

    def __init__(
        self, stream: Stream, artifact: Artifact, ports: tuple[Port, ...], weights: np.ndarray
    ) -> None:
        self._device = device = stream.device
        _check_capability(device, artifact)
        manifest = artifact.manifest
        modules = [self._module(ptx, artifact.label) for ptx in artifact.own_objects]
        functions = self._functions(modules, [step["launch"] for step in manifest["steps"]])
        self._steps = [_read_step(step, ports, functions) for step in manifest["steps"]]
        self._levels = [
            [(below, from_json(size)) for below, size in level]
            for level in manifest["arena"]["levels"]
        ]
        self._top: int = manifest["arena"]["top"]
        self.has_checks = any(step["checks"] for step in manifest["steps"])
        try:
            self.status = Buffer(device, STATUS_BYTES)
            self._weights = Buffer(device, weights.nbytes)
        except DriverError as error:
            if not error.is_out_of_memory:
                raise
            raise ArtifactError(
                f"{artifact.label}: its weights take {weights.nbytes} bytes, "
                f"which is more than is free on the {device.name}"
            ) from None
        with stream.finishing():
            stream.clear(self.status)
            stream.upload(self._weights.address, weights.ctypes.data, weights.nbytes)

    def _module(self, ptx: bytes, label: str) -> Any:
        device, log = self._device, bytearray(_LOG_BYTES)
        kinds = device.api.CUjit_option
        options = [kinds.CU_JIT_ERROR_LOG_BUFFER, kinds.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            module = device.call("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, len(log)])
        except DriverError as error:
            log_text = log.partition(b"\0")[0].decode(errors="replace").strip()
            detail = " ".join([str(error), *log_text.split()])
            is_too_new = error.code == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
            if is_too_new or "Unsupported .version" in log_text:  # Old drivers only log it.
                raise device.too_old(f"the PTX of {label}: {detail}") from None
            raise ArtifactError(f"{label}: cannot load its code here: {detail}") from None
        return device.own(self, "cuModuleUnload", module)

    def _functions(self, modules: list[Any], launches: list[Any]) -> dict[tuple[int, str], Any]:
        """Looks up each kernel by its module and entry, and allows it its shared memory."""
        shared: dict[tuple[int, str], int] = {}
        for launch in launches:
            key = launch["module"], launch["entry"]
            shared[key] = max(shared.get(key, 0), launch["shared_bytes"])
        device, functions = self._device, {}
        limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for (module, entry), size in shared.items():
            function = device.call("cuModuleGetFunction", modules[module], entry.encode())
            if size:  # the default limit is 48 KiB less the static part, which only the JIT knows
                device.call("cuFuncSetAttribute", function, limit, size)
            functions[module, entry] = function
        return functions

    def arena_bytes(self, symbols: Mapping[str, int]) -> int:
        return level_offsets(self._levels, symbols)[self._top]

    def launches(self, symbols: Mapping[str, int]) -> list[Launch]:
        """Returns a launch for each step that has work at these sizes."""
        size_of, heights, launches = symbols.__getitem__, level_offsets(self._levels, symbols), []
        for number, step in enumerate(self._steps):
            if 0 in (grid := _checked_grid(step, symbols)):
                continue
            words = [self.status.address, number, *(evaluate(x, size_of) for x in step.scalars)]
            relative = []
            for region, where in step.places:
                if region == _WEIGHTS:
                    words.append(self._weights.address + where)
                else:
                    relative.append((len(words), where if region == _PORT else ARENA))
                    words.append(0 if region == _PORT else heights[where])
            sizes = grid, step.block, step.shared_bytes
            launches.append(
                Launch(number, step.function, *sizes, words, relative, step.table_start)
            )
        return launches
