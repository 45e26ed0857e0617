"""From an artifact to the model that runs it on this machine."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np

from kernweave.contract.container import Artifact, well_formed
from kernweave.machine.target import missing_features
from kernweave.runtime.copies import open_artifact
from kernweave.runtime.model import Model
from kernweave.runtime.segmented import SegmentedModel
from kernweave.runtime.store import cached
from kernweave.support.errors import ArtifactError, memory_to


def _build_for_this_machine(artifact: Artifact) -> Artifact:
    """The first that can run here. No code is linked before that is known."""
    builds, lacks = artifact.manifest.get("builds", [artifact.manifest]), []
    for build in map(artifact.part, builds):
        target = build.manifest["target"]
        missing = missing_features(target["architecture"], target["features"])
        if build.is_for_gpu or not missing:
            return build
        lacks.append(f"for {target['name']}, but this machine lacks {', '.join(missing)}")
    raise ArtifactError(
        f"{artifact.label}: built {'; and '.join(lacks)}; compile the model again here"
    )


def _one_segment(artifact: Artifact, threads: int | None) -> Model:
    if not artifact.is_for_gpu:
        return Model(artifact, threads)
    from kernweave.runtime.cuda.model import CudaModel  # use of the CPU imports none of it

    return CudaModel(artifact, threads)


def model_of(artifact: Artifact, threads: int | None = None) -> Model:
    with well_formed(artifact.label):
        build = _build_for_this_machine(artifact)
        if "script" not in build.manifest:
            return _one_segment(build, threads)
        segments = [_one_segment(build.part(x), threads) for x in build.manifest["segments"]]
        return SegmentedModel(build, threads, segments)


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
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"an artifact is loaded from a path, not from {type(path).__name__}")
    return model_of(open_artifact(Path(path)), threads)


@memory_to("load the model", ArtifactError)
def unpickle(content: np.ndarray, threads: int | None) -> Model:
    """Stored pickles name this function, so it can neither move nor change its arguments.

    The artifact goes through the cache, so that the workers of one machine share its pages.
    """
    key = hashlib.sha256(content.data).hexdigest()
    return model_of(cached(key, lambda file: file.write(content.data)), threads)
