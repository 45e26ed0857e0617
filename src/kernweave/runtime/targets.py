"""Chooses a target by what this machine has: its processor, or its GPU."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from kernweave.machine.target import (
    GPUS,
    Target,
    host_processor,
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
    """What this machine would run a target's code on. Tables file measurements under it."""
    if target in GPUS:
        with suppress(UnsupportedError):
            return gpu_here().name
    return host_processor()


def chosen_target(name: str) -> Target:
    """Plain "cuda" is the newest that this machine's GPU runs or, with none, the oldest."""
    if name == "cuda":
        with suppress(UnsupportedError):
            own = gpu_here().capability
            name = max((x for x in GPUS if divmod(int(x[-2:]), 10) <= own), default=name)
    return resolve_target(name)


def runnable_target(name: str) -> Target:
    """Of several, the widest that this machine runs."""
    targets = list(map(chosen_target, target_names(name)))
    runnable = (x for x in targets if not missing_features(x.architecture, x.features))
    target = next(runnable, targets[-1])
    if target.is_gpu:
        gpu_here()  # whether it is new enough shows when the code is loaded
        return target
    if missing := missing_features(target.architecture, target.features):
        raise UnsupportedError(
            f"this machine lacks {', '.join(missing)} and cannot run {name} code; "
            "`kernweave compile --target` writes an artifact for another machine"
        )
    return target
