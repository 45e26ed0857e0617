"""The interface of a compiled model, as its users see it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from kernweave.contract.signature import TensorSpec


@runtime_checkable
class Model(Protocol):
    """A compiled model, which `kernweave.compile` and `kernweave.load` return.

    Any number of threads may call one model at once. A model can be pickled, and a forked process
    may use its parent's CPU models. Its code, weights and memory are freed with its last reference.
    """

    @property
    def inputs(self) -> list[TensorSpec]:
        """The name, dtype and shape of each input, in the model's order."""

    @property
    def outputs(self) -> list[TensorSpec]:
        """The name, dtype and shape of each output, in the model's order."""

    @property
    def updated(self) -> list[str]:
        """The names of the inputs that a call overwrites, such as a KV cache."""

    @property
    def threads(self) -> int:
        """The number of threads that share one call on the CPU."""

    @property
    def target(self) -> str:
        """The name of the processor that the code was compiled for, such as `"x86-64-v3"`."""

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run the model once.

        Args:
            feeds: An array for each input, by name, with the input's dtype. Open sizes may differ
                from call to call. A model on a GPU also takes tensors that are on that GPU.

        Returns:
            A new array for each output, by name and in the model's order. The inputs that
            `updated` names have been changed in place.

        Raises:
            KernweaveError: An input is missing, unknown or of the wrong dtype or shape, an index
                is out of range, or there is not enough memory for these sizes.
        """

    def __call__(self, /, **feeds: Any) -> dict[str, np.ndarray]:
        """Run the model once, as `run` does, with the inputs as keyword arguments."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an artifact, which `kernweave.load` opens without the compiler.

        Args:
            path: The file to write. An existing file is replaced only once the new one is whole.

        Raises:
            KernweaveError: The file cannot be written, or the model is one that has to be
                compiled as it is called.
        """
