"""Chooses a target by what this machine has: its processor, or its GPU."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from kernweave.machine.target import (
    GPUS,
    Target,
    capability_of,
    host_processor,
    is_slow_here,
    missing_features,
    resolve_target,
    target_names,
)
from kernweave.support.errors import UnsupportedError

if TYPE_CHECKING:
    from kernweave.runtime.cuda.driver import Device


def gpu_here() -> Device:
    from kernweave.runtime.cuda.driver import device  # only a GPU's users pay for its import

    return device()


def processor_for(target: str) -> str:
    """Names the processor on which this machine would run a target's code.

    Tuning tables file their measurements under this name.
    """
    if target in GPUS:
        with suppress(UnsupportedError):
            return gpu_here().name
    return host_processor()


def chosen_target(name: str) -> Target:
    """Resolves a target's name, taking this machine's GPU into account.

    Plain "cuda" is the newest GPU target that this GPU runs or, without a GPU, the oldest.
    """
    if name == "cuda":
        with suppress(UnsupportedError):
            capability = gpu_here().capability
            runnable = (x for x in reversed(GPUS) if capability_of(GPUS[x].tuning) <= capability)
            name = next(runnable, name)
    return resolve_target(name)


def runnable_target(name: str) -> Target:
    """Returns the fastest of the named targets that this machine runs, or raises an error."""
    targets = sorted(map(chosen_target, target_names(name)), key=lambda x: is_slow_here(x.features))
    runnable = (x for x in targets if not missing_features(x.architecture, x.features))
    target = next(runnable, targets[-1])
    if target.is_gpu:
        gpu_here()  # Whether the GPU is new enough is checked when the code is loaded.
        return target
    if missing := missing_features(target.architecture, target.features):
        raise UnsupportedError(
            f"this machine lacks {', '.join(missing)} and cannot run {name} code; "
            "`kernweave compile --target` writes an artifact for another machine"
        )
    return target
