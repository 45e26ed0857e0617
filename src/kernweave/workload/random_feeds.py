"""Random inputs of the sizes that the user asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from kernweave.contract.signature import TensorSpec
from kernweave.support.difference import is_inexact
from kernweave.support.errors import InputError, SizeError

# A key is an input's name, or a symbol's name with a shape of one size.
Shapes: TypeAlias = Mapping[str, tuple[int | str, ...]]
Ranges: TypeAlias = Mapping[str, tuple[float, float]]


def _symbol_sizes(inputs: Sequence[TensorSpec], shapes: Shapes) -> dict[str, int]:
    """Checks the shapes against the inputs, and returns the size that they give each symbol."""
    declared = {spec.name: spec.shape for spec in inputs}
    symbols = {size for spec in inputs for size in spec.shape if isinstance(size, str)}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in declared and name not in symbols:
            raise SizeError(
                f"--shape names {name!r}, but the inputs are {list(declared)} "
                f"and the open sizes are {sorted(symbols)}"
            )
        wanted = declared.get(name, (name,))
        pairs = list(zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or any(isinstance(w, int) and w != n for w, n in pairs):
            raise SizeError(f"{name!r} must have shape {list(wanted)}, not {list(shape)}")
        for symbol, size in pairs:
            if isinstance(size, str):
                raise InputError(f"--shape {name}: running needs a number in place of {size!r}")
            if isinstance(symbol, str) and sizes.setdefault(symbol, size) != size:
                kind = SizeError if 1 in (sizes[symbol], size) else InputError  # A 1 may broadcast.
                raise kind(f"{symbol!r} is given as both {sizes[symbol]} and {size}")
    return sizes


def _draw(
    rng: np.random.Generator,
    spec: TensorSpec,
    shape: list[int],
    bounds: tuple[float, float] | None,
) -> np.ndarray:
    """Returns a random array for an input, with values within the inclusive `bounds`."""
    if spec.dtype.kind == "O":  # Strings spell whole numbers.
        return _draw(rng, replace(spec, dtype=np.dtype(np.int64)), shape, bounds).astype(str)
    if spec.dtype.kind == "c":
        part = replace(spec, dtype=np.dtype(np.float32))
        real, imag = (_draw(rng, part, shape, bounds) for _ in range(2))
        return np.asarray(real + 1j * imag, spec.dtype)
    if bounds is None:
        # A mask of ones hides nothing from a comparison, and lets no engine skip work.
        if "mask" in spec.name.lower():
            return np.ones(shape, spec.dtype)
        if is_inexact(spec.dtype):
            return rng.standard_normal(shape, np.float32).astype(spec.dtype, copy=False)
        bounds = 0, 1  # valid as a flag, a token type, or an index into any table
    low, high = bounds
    if is_inexact(spec.dtype):
        return rng.uniform(low, high, shape).astype(spec.dtype)
    if low != int(low) or high != int(high):
        raise ValueError(f"{spec.dtype} needs a range of whole numbers")
    drawn = spec.dtype if spec.dtype.isbuiltin == 1 else np.dtype(np.int8)
    return np.asarray(rng.integers(int(low), int(high), shape, drawn, endpoint=True), spec.dtype)


def complete_feeds(
    inputs: Sequence[TensorSpec],
    given: Mapping[str, np.ndarray],
    shapes: Shapes,
    ranges: Ranges,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Returns the given arrays, and random ones for the other inputs.

    If any array is given, another input is random only if `shapes` or `ranges` names it. Otherwise
    a forgotten file would silently be replaced by noise.
    """
    names = [spec.name for spec in inputs]
    for name in [*given, *ranges]:
        if name not in names:
            raise InputError(f"unknown input {name!r}; the model takes {names}")
    for name, array in given.items():
        if name in ranges or shapes.get(name, array.shape) != array.shape:
            raise InputError(
                f"input {name!r} comes from a file, with shape {list(array.shape)}; "
                "leave out its --shape and --range"
            )
    missing = [name for name in names if name not in {**given, **shapes, **ranges}]
    if given and missing:
        raise InputError(
            f"no --input holds {missing}; add files, or ask for random values with --shape"
        )
    sizes = _symbol_sizes(inputs, {**shapes, **{name: x.shape for name, x in given.items()}})
    feeds = {}
    for number, spec in enumerate(inputs):
        if spec.name in given:
            feeds[spec.name] = given[spec.name]
            continue
        shape = [size if isinstance(size, int) else sizes.get(size, -1) for size in spec.shape]
        if -1 in shape:
            example = "x".join(str(size).replace("-1", "1") for size in shape)
            raise InputError(
                f"input {spec.name!r} has the open shape {list(spec.shape)}; "
                f"give its sizes, as in --shape {spec.name}={example}"
            )
        try:
            rng = np.random.default_rng([seed, number])
            feeds[spec.name] = _draw(rng, spec, shape, ranges.get(spec.name))
        except (MemoryError, OverflowError, ValueError) as error:
            raise InputError(f"cannot make input {spec.name!r} of shape {shape}: {error}") from None
    return feeds
