"""Every figure of one row: each engine is checked, and those that are right are raced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cuda.cases import Case, kernel_case, network_case
from benchmarks.cuda.engines import (
    COMPILE_MODES,
    EAGER,
    OURS,
    Engine,
    configure_torch,
    open_kernweave,
    open_torch,
)
from benchmarks.cuda.networks import NETWORKS
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.model import Model
from kernweave.support.errors import KernweaveError
from kernweave.timing.engine_process import median_seconds
from kernweave.timing.race import ROUND_SECONDS, Estimate

_PROFILED_CALLS = 9


@dataclass(frozen=True)
class Settings:
    dtype: str
    rounds: int
    exporter: str
    kernels: bool
    device: str  # PyTorch's


@dataclass
class EngineFigures:
    kind: str
    form: str = ""
    error: float | None = None  # relative L2
    round_seconds: list[float] = field(default_factory=list)  # each round's median call

    @property
    def label(self) -> str:
        return f"{self.kind} ({self.form})" if self.form else self.kind

    @property
    def seconds(self) -> Estimate:
        return Estimate.of(self.round_seconds)


@dataclass(frozen=True)
class KernelFigures:
    kind: str
    sources: tuple[str, ...]
    blocks: int
    flops: int
    bytes: int
    seconds: float


@dataclass
class Figures:
    name: str
    is_network: bool
    engines: list[EngineFigures] = field(default_factory=list)
    kernels: list[KernelFigures] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def fastest(self, *kinds: str) -> EngineFigures | None:
        timed = (x for x in self.engines if x.kind in kinds and x.round_seconds)
        return min(timed, key=lambda x: x.seconds.median, default=None)

    def speed_over(self, *kinds: str) -> Estimate | None:
        """Round by round, over the fastest of them. If one is missing, that is not known."""
        ours, peer = self.fastest(OURS), self.fastest(*kinds)
        if (
            not ours
            or not peer
            or any(not x.round_seconds for x in self.engines if x.kind in kinds)
        ):
            return None
        pairs = zip(ours.round_seconds, peer.round_seconds, strict=True)
        return Estimate.of([theirs / own for own, theirs in pairs])


def reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, KernweaveError) else f"{type(error).__name__}: {text}"


def _round_seconds(engine: Engine, synchronise: Callable[[], None]) -> float:
    def finished_call() -> None:
        engine.call()
        synchronise()

    for duration in (ROUND_SECONDS / 4, ROUND_SECONDS):  # the first refills the caches
        engine.restore()  # or repeated updates could drift into NaN
        synchronise()
        seconds = median_seconds(finished_call, duration)
    return seconds


def _kernel_figures(model: Model, feeds: Mapping[str, Any]) -> list[KernelFigures]:
    figures = []
    for records in zip(
        *(RuntimeModel.of(model).profile(feeds) for _ in range(_PROFILED_CALLS)), strict=True
    ):
        step, seconds = records[0], median(x.end - x.start for x in records) / 1e9
        figures.append(
            KernelFigures(step.name, step.sources, step.tasks, step.flops, step.bytes, seconds)
        )
    return figures


def _race(case: Case, row: Figures, settings: Settings) -> None:
    import torch

    device = settings.device
    openers = [(EngineFigures(OURS), partial(open_kernweave, case, device))] + [
        (EngineFigures(kind, name), partial(open_torch, case, form, kind, device))
        for name, form in case.forms.items()
        for kind in (EAGER, *COMPILE_MODES)
    ]
    right: list[tuple[EngineFigures, Engine]] = []
    for figures, opener in openers:
        row.engines.append(figures)
        try:
            engine = opener()
            with torch.inference_mode():
                pairs = zip(engine.results(case), case.expected, strict=True)
            figures.error = max(case.error(*pair) for pair in pairs)
        except Exception as error:  # the engines' errors share no base class
            row.failures.append(f"{figures.label} cannot run it: {reason(error)}")
            continue
        if figures.error <= case.tolerance:
            right.append((figures, engine))
        else:
            excess = f"{figures.error:.1e}, where {case.tolerance:.0e} is allowed"
            row.failures.append(f"{figures.label} differs from the reference by {excess}")

    synchronise = torch.get_device_module(device).synchronize
    with torch.inference_mode():
        for _ in range(settings.rounds):
            for figures, engine in right:
                figures.round_seconds.append(_round_seconds(engine, synchronise))
            right = right[1:] + right[:1]  # no engine is always first
        for _, engine in right:
            if settings.kernels and engine.model:
                row.kernels = _kernel_figures(engine.model, engine.feeds)


def measure(name: str, description: Path | None, settings: Settings) -> Figures:
    """An AKG kernel if there is a description, and otherwise the network of that name."""
    row = Figures(name, is_network=description is None)
    try:
        configure_torch()
        if description:
            case = kernel_case(description, settings.device)
        else:
            case = network_case(NETWORKS[name], settings.dtype, settings.exporter, settings.device)
        _race(case, row, settings)
    except Exception as error:
        row.failures.append(reason(error))
        for figures in row.engines:  # they may have run different numbers of rounds
            figures.round_seconds.clear()
    return row
