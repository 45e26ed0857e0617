"""Batch inference over a Ray Data set."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import unpickle
from kernweave.runtime.model import Model
from kernweave.support.errors import InputError, UnsupportedError, whole_number

try:
    import ray
    import ray.data
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run `pip install 'kernweave[ray]'`") from None

__all__ = ["map_batches"]

# These options of `Dataset.map_batches` describe the function that it maps, which is the model.
_FUNCTION_OPTIONS = ("fn", "fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")
_POOL_OPTIONS = ("concurrency", "compute")  # given both, Ray ignores the first


class _Predictor:
    """Runs the model on batches. Ray makes one in each worker, and again if a worker dies."""

    def __init__(self, stored: list[Any], threads: int) -> None:
        self._model = unpickle(ray.get(stored[0]), threads)
        self._names = [spec.name for spec in self._model.inputs]
        self._takes_one_row = any(spec.shape[0] == 1 for spec in self._model.inputs)

    def _run(self, feeds: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
        outputs = self._model.run(feeds)
        for name, array in outputs.items():
            if not isinstance(array, np.ndarray) or array.shape[:1] != (rows,):
                raise InputError(f"output {name!r} does not have one row for each of {rows} given")
        return outputs

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        if absent := [name for name in self._names if name not in batch]:
            raise InputError(f"input {absent[0]!r} is not among the columns {list(batch)}")
        columns = {name: batch[name] for name in self._names}
        count = len(batch[self._names[0]])
        if not self._takes_one_row and all(x.dtype != object for x in columns.values()):
            return batch | self._run(columns, count)
        # Padding would change results, so only rows of equal shapes go together.
        groups = defaultdict(list)
        for row in range(count):
            shapes = tuple(np.shape(column[row]) for column in columns.values())
            groups[row if self._takes_one_row else shapes].append(row)
        results: dict[str, list[Any]] = {x.name: [None] * count for x in self._model.outputs}
        for rows in groups.values():
            feeds = {name: np.stack([x[row] for row in rows]) for name, x in columns.items()}
            for name, array in self._run(feeds, len(rows)).items():
                for row, value in zip(rows, array, strict=True):
                    results[name][row] = value
        return batch | results


def _check_options(workers: int | None, options: Mapping[str, Any]) -> None:
    """Refuses options that Ray would ignore, or fail on only when the data set is read."""
    for name in _FUNCTION_OPTIONS:
        if name in options:
            raise InputError(f"{name}= cannot be given, because the model is the function to map")
    if options.get("batch_format", "numpy") not in ("numpy", "default"):
        raise InputError("batch_format= can only be 'numpy', because the model takes arrays")
    sizes = {"workers": workers} | {name: options.get(name) for name in _POOL_OPTIONS}
    if len(given := [f"{name}=" for name, size in sizes.items() if size is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each set the number of workers; give only one")
    # Ray gives its workers the options that it has no parameter for, and `max_calls` too.
    parameters = inspect.signature(ray.data.Dataset.map_batches).parameters.keys() - {"max_calls"}
    for name, value in options.items():
        if name not in parameters:
            try:
                ray.remote(**{name: value})(type("Worker", (), {}))  # checks, and starts nothing
            except (TypeError, ValueError) as error:
                raise InputError(f"Ray's workers do not take {name}={value!r}: {error}") from None


def map_batches(
    dataset: Any,
    model: Model,
    *,
    workers: int | None = None,
    threads: int = 1,
    batch_size: int = 32,
    **options: Any,
) -> Any:
    """Run a model over the rows of a Ray Data set.

    Args:
        dataset: A `ray.data.Dataset` with a column named after each of the model's inputs.
        model: A model from `kernweave.compile` or `kernweave.load`. The first axis of each of its
            inputs counts rows, and has to be open or 1. It must not update its inputs.
        workers: The number of worker processes, each of which loads the model once. By default
            Ray adds workers as it sees fit.
        threads: The threads of each worker, which reserves as many CPUs.
        batch_size: The number of rows that a worker takes at a time.
        **options: Passed to `Dataset.map_batches`. Its `concurrency` or `compute` can be given
            in place of `workers`.

    Returns:
        The data set, with a further column for each of the model's outputs. As usual in Ray,
        nothing runs until it is read.

    Raises:
        KernweaveError: The model does not suit a data set, or an option cannot be honoured.
    """
    model = RuntimeModel.of(model)
    if model.updated or not model.inputs:
        raise UnsupportedError("a data set needs a model that has inputs, and updates none")
    for spec in model.inputs:
        if not spec.shape or (isinstance(spec.shape[0], int) and spec.shape[0] != 1):
            raise UnsupportedError(
                f"input {spec.name!r} has the shape {list(spec.shape)}; its first axis has to "
                "count rows, and be open or 1"
            )
    _check_options(workers, options)
    size = None if workers is None else whole_number("workers", workers, 1)
    if all(options.get(name) is None for name in _POOL_OPTIONS):
        options["compute"] = ray.data.ActorPoolStrategy(size=size)
    threads = whole_number("threads", threads, 1)
    batch_size = whole_number("batch_size", batch_size, 1)
    # Sent once to each machine. The list keeps Ray from replacing the reference by its value.
    stored = [ray.put(model.whole_artifact.content())]
    defaults = {"batch_format": "numpy", "num_cpus": threads}
    return dataset.map_batches(
        _Predictor,
        fn_constructor_args=(stored, threads),
        batch_size=batch_size,
        **defaults | options,
    )
