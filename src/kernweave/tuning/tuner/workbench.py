"""Builds, checks and times variants of a model that differ only in their choices and schedules.

Each variant is the whole model, so a kernel is timed between its real neighbours, with the caches
as they leave them.
"""

from __future__ import annotations

import copy
import mmap
import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernweave.backend.emit import compile_program, write_programs
from kernweave.contract.container import Artifact
from kernweave.contract.items import tensors_in
from kernweave.contract.layouts import flattened
from kernweave.contract.symbolic import evaluate
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import Graph
from kernweave.kernels.knobs import Schedule
from kernweave.machine.target import Target
from kernweave.passes.precision.request import FULL, Precision
from kernweave.plan.program import Planned, Planner, Program, Step, StoredWeight
from kernweave.plan.segments import Segments
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached
from kernweave.support.difference import agree, tolerance_after
from kernweave.support.errors import UnsupportedError
from kernweave.tuning.tables.gpu_hints import entry_for
from kernweave.tuning.tables.layers import Choices, Layer
from kernweave.tuning.tables.schedules import main_group

WHOLE = ""  # the key, in place of a kernel's digest, for the time of the whole call
_SAMPLE_SECONDS = 0.02  # a shorter call is repeated for this long
Arrays = dict[str, np.ndarray]
Feeds = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    model: RuntimeModel
    program: Planned
    weights: list[np.ndarray]  # held for as long as the code points at them

    @property
    def steps(self) -> dict[str, Step]:
        """The first step of each digest."""
        return {step.generated.digest: step for step in reversed(self.program.steps)}


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _positive(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_positive, value))
    return np.asarray(abs(value)) if value is not None and value.dtype.kind == "f" else value


class Workbench:
    """Holds one model and its inputs. `default` is the variant with the default schedules."""

    def __init__(
        self, graph: Graph, feeds: Feeds, target: Target, threads: int, precision: Precision = FULL
    ) -> None:
        if target.is_gpu and is_segmented(graph):
            raise UnsupportedError(
                "a model with control flow or sizes from data can be tuned only for a CPU"
            )
        self._source, self._threads = (graph, target, precision), threads
        asked = self._optimise({})
        self.layers = [] if target.is_gpu else asked  # those that the passes make choices about
        # A GPU may hold a left operand in 16 bits, and a new order of sums rounds it differently.
        anchors = (group.anchor for group in self._groups)
        self._tolerance = tolerance_after(x.inputs[0].dtype for x in anchors if x and target.is_gpu)
        self._feeds, self._updated = feeds, list(graph.updates)
        self._packed = weakref.WeakValueDictionary[StoredWeight, np.ndarray]()
        self._origin = mmap.mmap(-1, mmap.PAGESIZE)  # the base address of the weights' offsets
        self.default = self.build({})
        self._expected = self._results(self.default)
        if not self._finite(self._expected):
            # NaN results would pass any check, so use inputs that roots and logarithms can take.
            self._feeds = {name: _positive(value) for name, value in feeds.items()}
            self._expected = self._results(self.default)
        signature = self.default.program.signature
        self.sizes = signature.bind(
            signature.arrays(flattened(self._fresh_feeds(), graph.input_layout))
        )
        start = time.perf_counter()
        self.default.model.run(self._fresh_feeds())
        self._short = time.perf_counter() - start < _SAMPLE_SECONDS

    def _optimise(self, chosen: Mapping[str, Schedule]) -> list[Layer]:
        """Runs the passes with these choices for the layers of these digests."""
        choices = Choices(lambda _, digest: chosen.get(digest, {}))
        self._segments, target = Segments(*self._source, choices), self._source[1]
        symbols = self._segments.symbols
        self._planners = [Planner(x, target, symbols) for x in self._segments.optimised()]
        self._groups = [group for planner in self._planners for group in planner.groups]
        return list(choices.layers.values())

    def with_choices(self, chosen: Mapping[str, Schedule]) -> Workbench:
        """Returns a workbench whose default has these choices. It expects the same results."""
        other = copy.copy(self)
        other._optimise(chosen)
        other.default = other.build({})
        return other

    def _accounts(self, step: Step) -> list[str]:
        """Returns the digests to which a step's time is charged."""
        layers = (x.digest for x in self.layers if not x.sources.keys().isdisjoint(step.sources))
        return [WHOLE, step.generated.digest, *layers]

    @staticmethod
    def _finite(results: Arrays) -> bool:
        return all(np.isfinite(array).all() for array in results.values())

    def _weight(self, weight: StoredWeight) -> np.ndarray:
        """Returns a packed weight. Variants share it unless they pack it differently."""
        array = self._packed.get(weight)
        if array is None:
            pages = mmap.mmap(-1, max(weight.size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            array = self._packed[weight] = np.frombuffer(pages, np.uint8)
            array[: weight.size] = weight.array().reshape(-1).view(np.uint8)
        return array

    def plan(self, schedules: Mapping[str, Schedule]) -> Planned:
        """Plans the model with these schedules for the kernels of these digests."""
        programs = [x.plan(lambda _, digest: schedules.get(digest, {})) for x in self._planners]
        return self._segments.joined(programs)

    def build(self, schedules: Mapping[str, Schedule]) -> Variant:
        """Plans the model, and compiles it in memory."""
        plan = self.plan(schedules)
        if plan.target.is_gpu:  # each variant uploads weights of its own
            return Variant(
                model_of(uncached(partial(write_programs, [plan])), self._threads), plan, []
            )
        origin, held = _address(np.frombuffer(self._origin, np.uint8)), list[np.ndarray]()

        def with_shared_weights(program: Program) -> Program:
            weights = {offset: self._weight(weight) for weight, offset in program.weights.items()}
            held.extend(weights.values())
            return program.with_weights_at({n: _address(x) - origin for n, x in weights.items()})

        placed = self._segments.joined(list(map(with_shared_weights, plan.segments)))
        manifest, objects = compile_program(placed)
        manifest["is_random"] = False  # Every call then has one seed, so results can be compared.
        artifact = Artifact("a candidate", manifest, objects, self._origin, 0)
        return Variant(model_of(artifact, self._threads), plan, held)

    def gpu_entry(self, digest: str, schedule: Schedule, only_main: bool) -> dict[str, Any] | None:
        """Returns a GPU kernel's schedule as the fields of an AKG leaf.

        Returns None on a CPU and, with `only_main`, for any kernel but the main one.
        """
        if not self.default.program.target.is_gpu:
            return None
        steps = self.plan({digest: schedule}).steps
        step = next(
            x for x in steps if (x.generated.digest, x.kernel.kind) == (digest, x.generated.kind)
        )
        launch = step.kernel.launch
        if launch is None or (only_main and step.group is not main_group(self._groups)):
            return None
        grid = [evaluate(size, self.sizes.__getitem__) for size in launch.grid]
        return entry_for(step.generated.knobs, grid, launch.block)

    def _fresh_feeds(self) -> Feeds:
        return self._feeds | {name: self._feeds[name].copy() for name in self._updated}

    def _results(self, variant: Variant) -> Arrays:
        feeds = self._fresh_feeds()
        return tensors_in(variant.model.run(feeds)) | {name: feeds[name] for name in self._updated}

    def is_right(self, variant: Variant) -> bool:
        """Whether the variant's results agree with the default's."""
        for array in self._expected.values():
            # Overwrite freed memory: it often holds the right answer, which hides a missing store.
            np.full_like(array, 1)
        found = self._results(variant)
        return found.keys() == self._expected.keys() and all(
            agree(found[name], array, self._tolerance, 4) for name, array in self._expected.items()
        )

    def sample(self, variant: Variant) -> dict[str, float]:
        """Returns the median seconds for each kernel's or layer's digest, and for `WHOLE`.

        A loop's turns are summed, and kernels that do not run are left out.
        """
        feeds, calls = self._fresh_feeds(), defaultdict[str, list[float]](list)
        accounts = list(map(self._accounts, variant.program.steps))
        deadline = time.perf_counter() + _SAMPLE_SECONDS
        while not calls or time.perf_counter() < deadline:
            if self._short:
                variant.model.run(feeds)  # wakes the workers and refills the caches
            spent: dict[str, float] = defaultdict(float, {WHOLE: 0.0})
            for record in variant.model.profile(feeds):
                for digest in accounts[record.number]:
                    spent[digest] += (record.end - record.start) / 1e9
            for digest, seconds in spent.items():
                calls[digest].append(seconds)
        return {digest: max(statistics.median(times), 1e-9) for digest, times in calls.items()}

    def race(self, old: Variant, new: Variant, rounds: int) -> dict[str, list[float]]:
        """Returns, by digest, the speed-up of `new` over `old` in each round.

        The two take turns at going first.
        """
        ratios = defaultdict(list)
        for number in range(rounds):
            first, second = map(self.sample, (new, old) if number % 2 else (old, new))
            for digest in filter(second.__contains__, first):
                ratio = first[digest] / second[digest]
                ratios[digest].append(1 / ratio if number % 2 else ratio)
        return ratios
