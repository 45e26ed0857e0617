"""Batch inference and text generation over a Ray Data set."""

from __future__ import annotations

import inspect
import io
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import unpickle
from kernweave.runtime.model import Model
from kernweave.support.errors import InputError, KernweaveError, UnsupportedError, whole_number

try:
    import pyarrow
    import ray
    import ray.data
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run `pip install 'kernweave[ray]'`") from None

if TYPE_CHECKING:  # A worker that runs an artifact does not import the compiler.
    from kernweave.generation.decoder import Decoder

__all__ = ["generate", "map_batches"]

# These options of `Dataset.map_batches` describe the function that it maps, which is the model.
_FUNCTION_OPTIONS = ("fn", "fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")
_POOL_OPTIONS = ("concurrency", "compute")  # given both, Ray ignores the first
_GENERATED = {
    "generated_text": pyarrow.string(),
    "generated_tokens": pyarrow.list_(pyarrow.int64()),
    "stop_reason": pyarrow.string(),
}


def _sent(value: Any) -> list[Any]:
    """Puts a model or a decoder in Ray's store, from where each machine fetches it once.

    The artifacts travel beside the pickle, since Ray passes arrays without a copy. The list keeps
    Ray from replacing the reference by its value.
    """
    artifacts = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, RuntimeModel):
                return None
            artifacts.append(part.whole_artifact.content())
            return len(artifacts) - 1

    Pickler(rest := io.BytesIO()).dump(value)
    return [ray.put((rest.getvalue(), artifacts))]


def _received(sent: list[Any], threads: int) -> Any:
    """Returns what was sent, on this worker's threads. A machine's workers map the same weights."""
    rest, artifacts = ray.get(sent[0])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Model:
            return unpickle(artifacts[number], threads)

    return Unpickler(io.BytesIO(rest)).load()


class _Predictor:
    """Runs the model on batches. Ray makes one in each worker, and again if a worker dies."""

    def __init__(self, sent: list[Any], threads: int) -> None:
        self._model: Model = _received(sent, threads)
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


def _check_columns(present: list[str], needed: list[str]) -> None:
    if absent := [name for name in needed if name not in present]:
        raise InputError(f"{absent[0]!r} is not among the columns {present}")
    if taken := [name for name in _GENERATED if name in present]:
        raise InputError(f"the column {taken[0]!r} would be overwritten; rename or drop it first")


class _Generator:
    """Generates a reply for each row of a batch. `columns` has the prompts, then any seeds."""

    def __init__(
        self, sent: list[Any], threads: int, columns: list[str], options: dict[str, Any]
    ) -> None:
        self._decoder: Decoder = _received(sent, threads)
        self._columns, self._options = columns, options

    def __call__(self, batch: Any) -> Any:
        _check_columns(batch.column_names, self._columns)
        prompts, *seeds = (batch[name].to_pylist() for name in self._columns)
        options = self._options | ({"seed": seeds[0]} if seeds else {})
        try:
            replies = self._decoder.generate_many(prompts, **options)
        except KernweaveError as error:
            # A place in a batch means nothing to the user, and Ray does not number the rows.
            for number in range(len(prompts)):
                if error.is_within(place := f"prompt {number}"):
                    (row,) = batch.slice(number, 1).to_pylist()
                    shown = ", ".join(f"{name}={reprlib.repr(x)}" for name, x in row.items())
                    error.args = (f"the row with {shown}{str(error).removeprefix(place)}",)
            raise
        rows = [(x.text, x.tokens, x.report["stop_reason"]) for x in replies]
        for number, (name, kind) in enumerate(_GENERATED.items()):
            batch = batch.append_column(name, pyarrow.array([x[number] for x in rows], kind))
        return batch


def _check_options(workers: int | None, batch_format: str, options: Mapping[str, Any]) -> None:
    """Refuses options that Ray would ignore, or fail on only when the data set is read."""
    for name in _FUNCTION_OPTIONS:
        if name in options:
            raise InputError(f"{name}= cannot be given, because the model is the function to map")
    if options.get("batch_format", "default") not in (batch_format, "default"):
        raise InputError(f"batch_format= can only be {batch_format!r}, which the workers read")
    if "batch_size" in options:
        raise InputError("batch_size= is an argument of its own")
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


def _mapped(
    dataset: Any,
    worker: type[_Predictor | _Generator],
    model: Any,
    *arguments: Any,
    workers: int | None,
    threads: int,
    batch_size: int,
    batch_format: str,
    options: Mapping[str, Any],
) -> Any:
    """Maps a pool of workers over the data set. Each gets the model, then the `arguments`."""
    _check_options(workers, batch_format, options)
    size = None if workers is None else whole_number("workers", workers, 1)
    threads = whole_number("threads", threads, 1)
    chosen = {"num_cpus": threads, **options, "batch_format": batch_format}
    if all(options.get(name) is None for name in _POOL_OPTIONS):
        chosen["compute"] = ray.data.ActorPoolStrategy(size=size)
    return dataset.map_batches(
        worker,
        batch_size=whole_number("batch_size", batch_size, 1),
        fn_constructor_args=(_sent(model), threads, *arguments),
        **chosen,
    )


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
    return _mapped(
        dataset,
        _Predictor,
        model,
        workers=workers,
        threads=threads,
        batch_size=batch_size,
        batch_format="numpy",
        options=options,
    )


def _check_generation(decoder: Decoder, options: Mapping[str, Any]) -> None:
    """Checks the decoder and the options of `generate_many`, without running the model."""
    from kernweave.generation.decoder import Decoder
    from kernweave.generation.sampling import Sampler, Sampling

    if not isinstance(decoder, Decoder):
        raise InputError(f"decoder must be a kernweave.Decoder, not {type(decoder).__name__}")
    decoder.generate_many([], **options)
    sampling = {x.name: options[x.name] for x in fields(Sampling) if x.name in options}
    Sampler(Sampling(**sampling), [], decoder._engine.config.vocabulary, None)
    known = {*sampling, *inspect.signature(Decoder.generate_many).parameters}
    if variables := {name: value for name, value in options.items() if name not in known}:
        decoder.encode("?", chat=True, **variables)


def generate(
    dataset: Any,
    decoder: Decoder,
    *,
    column: str = "prompt",
    workers: int | None = None,
    threads: int = 1,
    batch_size: int = 32,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Generate a reply for each row of a Ray Data set.

    Each reply is the one that `Decoder.generate` gives with the same options, however the rows fall
    into batches.

    Args:
        dataset: A `ray.data.Dataset`.
        decoder: The language model. Each worker loads it once, without compiling.
        column: The column of prompts, which are texts, lists of chat messages or token numbers.
        workers: As for `map_batches`.
        threads: As for `map_batches`.
        batch_size: The number of rows that a worker takes at a time.
        ray_options: Passed to `Dataset.map_batches`, as the further options of `map_batches` are.
        **options: The options of `Decoder.generate`, such as `max_tokens`, `temperature` or
            `enable_thinking`. `seed` may also name a column, which has a seed for each row.

    Returns:
        The data set, with the further columns `generated_text`, `generated_tokens` and
        `stop_reason`. As usual in Ray, nothing runs until it is read.

    Raises:
        KernweaveError: An option is invalid, or a column is missing or would be overwritten. A bad
            prompt is found when the data set is read, and the error shows its row.
    """
    columns = [column, options.pop("seed")] if isinstance(options.get("seed"), str) else [column]
    _check_generation(decoder, options)
    if present := dataset.columns(fetch_if_missing=False):
        _check_columns(present, columns)
    return _mapped(
        dataset,
        _Generator,
        decoder,
        columns,
        options,
        workers=workers,
        threads=threads,
        batch_size=batch_size,
        batch_format="pyarrow",
        options=ray_options or {},
    )
