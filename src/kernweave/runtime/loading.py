"""Turns an artifact, or a pickle of one, into the model that runs it on this machine.

Each kind of model but the usual one is imported only when an artifact needs it.
"""

from __future__ import annotations

import copyreg
import hashlib
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact, well_formed
from kernweave.machine.target import (
    Platform,
    host_architecture,
    is_slow_here,
    missing_features,
    platform_of,
)
from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.cpu import CpuModel
from kernweave.runtime.model import Model
from kernweave.runtime.store import cached
from kernweave.support.errors import ArtifactError, memory_to


def _build_for_this_machine(artifact: Artifact) -> Artifact:
    """Returns the fastest build that can run here. No code is linked before that is known."""
    builds, lacks = artifact.manifest.get("builds", [artifact.manifest]), []
    builds = sorted(builds, key=lambda build: is_slow_here(build["target"]["features"]))
    for build in map(artifact.part, builds):
        target = build.manifest["target"]
        missing = missing_features(target["architecture"], target["features"])
        here = platform_of(host_architecture())
        # Format 1 did not record its platform, which was always Linux.
        platform = Platform(target.get("system", "linux"), target.get("object_format", "elf"))
        if platform != here:
            missing = [*missing, f"the system {platform.system} with {platform.object_format} code"]
        if build.is_for_gpu or not missing:
            return build
        lacks.append(f"for {target['name']}, but this machine lacks {', '.join(missing)}")
    raise ArtifactError(
        f"{artifact.label}: built {'; and '.join(lacks)}; compile the model again here"
    )


def _single_call_model(artifact: Artifact, threads: int | None) -> ArtifactModel:
    if artifact.is_for_gpu:
        from kernweave.runtime.cuda.model import CudaModel

        return CudaModel(artifact, threads)
    if "faults" not in artifact.manifest:
        from kernweave.runtime.format_1 import FirstFormatModel

        return FirstFormatModel(artifact, threads)
    return CpuModel(artifact, threads)


def _model_of_tensors(build: Artifact, threads: int | None) -> ArtifactModel:
    if "segment_starts" in build.manifest:
        from kernweave.runtime.routine import RoutineModel

        return RoutineModel(build, threads)
    if "script" not in build.manifest:
        return _single_call_model(build, threads)
    from kernweave.runtime.segmented import SegmentedModel

    segments = [_single_call_model(build.part(x), threads) for x in build.manifest["segments"]]
    return SegmentedModel(build, threads, segments)


def _model_of_build(build: Artifact, threads: int | None) -> ArtifactModel:
    with well_formed(build.label):
        model = _model_of_tensors(build, threads)
        if "edges" in build.manifest:
            from kernweave.runtime.edged import EdgedModel

            model = EdgedModel(build, threads, model)
    copyreg.pickle(type(model), _reduce)  # Its module cannot name `unpickle`, as this imports it.
    return model


def model_of(artifact: Artifact, threads: int | None = None) -> ArtifactModel:
    with well_formed(artifact.label):
        build = _build_for_this_machine(artifact)
        model = _model_of_build(build, threads)
        if general := build.manifest.get("general"):  # Most models never need it to be linked.
            model.general = cache(partial(_model_of_build, build.part(general), threads))
        if "state" in build.manifest:
            from kernweave.runtime.stateful import StatefulModel

            copyreg.pickle(StatefulModel, _reduce_with_state)
            model = StatefulModel(model)
        return model


@memory_to("load the model", ArtifactError)
def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Load a compiled model from an artifact, without compiling anything.

    An artifact is executable code: trust it as you would a shared library. The file is copied into
    the cache, so it may be replaced or deleted afterwards.

    Args:
        path: A file that `Model.save` or `kernweave compile` wrote.
        threads: How many threads share a call. The default is the number of physical cores that
            this process may use.

    Returns:
        The model, ready to be called.

    Raises:
        KernweaveError: The file is unreadable, damaged or of a newer format version, or its code
            needs a processor feature that this machine lacks.
    """
    from kernweave.runtime.copies import open_artifact

    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"an artifact is loaded from a path, not from {type(path).__name__}")
    return model_of(open_artifact(Path(path)), threads)


@memory_to("load the model", ArtifactError)
def unpickle(content: np.ndarray, threads: int | None) -> Model:
    """Loads a model from the bytes of its artifact.

    Stored pickles name this function, so it can neither move nor change its arguments. The
    artifact goes through the cache, so that the workers of one machine share its pages.
    """
    key = hashlib.sha256(content.data).hexdigest()
    return model_of(cached(key, lambda file: file.write(content.data)), threads)


def _reduce(model: ArtifactModel) -> tuple[Any, ...]:
    """A model's pickle holds its artifact, as an array because that can travel without a copy."""
    return unpickle, (model.whole_artifact.content(), model.requested_threads)


def _reduce_with_state(model: Any) -> tuple[Any, ...]:
    return *_reduce(model), {"state": model.state}
