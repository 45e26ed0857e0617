"""What a model takes and returns, and the conditions that its sizes must meet."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from kernweave.contract import formula_json, symbolic
from kernweave.contract.abi import Input, Outcome
from kernweave.contract.strings import STRING, string_array
from kernweave.contract.symbolic import Dim, Shape
from kernweave.support.errors import InputError, SizeError, memory_to

# Input values used as sizes are clamped to this, so that "to the end" bounds cannot overflow.
LARGEST_SIZE = 1 << 48
_LONGEST_SHOWN = 80  # characters; a longer condition would only bury the reason and the sizes
_CACHE_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class TensorSpec:
    """Describes one input or output of a model.

    Attributes:
        name: The name under which a call takes or returns the array.
        dtype: The array's NumPy dtype.
        shape: The size of each axis. A fixed size is an integer. An open size is a string, which
            is its name or a formula over the inputs' open sizes.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Port:
    """One input or output, with its sizes as expressions."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape

    @cached_property
    def spec(self) -> TensorSpec:
        shape = tuple(size if isinstance(size, int) else str(size) for size in self.shape)
        return TensorSpec(self.name, self.dtype, shape)


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes, `left == right` or `left >= right`, which each call has to meet."""

    left: Dim
    relation: str
    right: Dim
    reason: str

    @cached_property
    def gap(self) -> Dim:
        return self.left - self.right

    @property
    def opening(self) -> str:
        """The start of the message for a call that breaks the rule. The real sizes follow."""
        needs = f"needs {self.left} {self.relation} {self.right}, but "
        return f"{self.reason}: {needs if len(needs) <= _LONGEST_SHOWN else ''}"


@dataclass(frozen=True)
class ValueSymbol:
    """A symbol that stands for one element of an integer input."""

    name: str
    input: str
    position: int


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, with the checks that a call's arrays must pass."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Requirement, ...]
    value_symbols: tuple[ValueSymbol, ...]
    updated: tuple[str, ...] = ()  # inputs that a call overwrites
    placeholders: tuple[str, ...] = ()  # outputs that no code writes
    updates_alone: bool = False  # whether no other input may overlap an updated one

    @cached_property
    def symbols(self) -> list[str]:
        """Every symbol, in the order that native code receives them."""
        sizes = (str(d) for port in self.inputs for d in port.shape if not isinstance(d, int))
        return [*dict.fromkeys(sizes), *(symbol.name for symbol in self.value_symbols)]

    @cached_property
    def origins(self) -> dict[str, str]:
        """Says where each symbol gets its value."""
        origins: dict[str, str] = {}
        for port in self.inputs:
            for axis, size in enumerate(port.shape):
                if not isinstance(size, int):
                    origins.setdefault(str(size), f"axis {axis} of input {port.name!r}")
        return origins | {x.name: f"a value of input {x.input!r}" for x in self.value_symbols}

    def fixes(self, size: Dim) -> bool:
        """Tells whether a size follows from the inputs, without running any of the model."""
        return all(symbol.name in self.origins for symbol in symbolic.symbols_of(size))

    def before_running(self) -> Signature:
        """Returns the signature with only those requirements that the inputs alone decide."""
        return replace(self, requirements=tuple(x for x in self.requirements if self.fixes(x.gap)))

    @cached_property
    def input_bounds(self) -> list[int]:
        """The word at which each `abi.Input` record starts, and then where the last one ends."""
        return list(accumulate((Input.SHAPE + len(x.shape) for x in self.inputs), initial=0))

    @cached_property
    def output_bounds(self) -> list[int]:
        """The word of the `abi.Outcome` at which each output starts, and then the outcome's end."""
        lengths = (1 + len(port.shape) for port in self.outputs)
        return list(accumulate(lengths, initial=int(Outcome.OUTPUTS)))

    @cached_property
    def valued_inputs(self) -> list[int]:
        """The positions of the inputs whose values are used as sizes."""
        names = {symbol.input for symbol in self.value_symbols}
        return [number for number, port in enumerate(self.inputs) if port.name in names]

    def sizes_key(self, arrays: list[np.ndarray]) -> tuple[Any, ...]:
        """Returns a key that is equal for any two calls in which the symbols are the same."""
        values = [arrays[number].tobytes() for number in self.valued_inputs]
        return (*[array.shape for array in arrays], *values)

    def check_names(self, feeds: Mapping[str, Any]) -> None:
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a mapping of name to array, not {type(feeds)}")
        names = [port.name for port in self.inputs]
        problems = [f"missing input {name!r}" for name in names if name not in feeds]
        problems += [f"unknown input {name!r}" for name in feeds if name not in names]
        if problems:
            raise InputError(f"{', '.join(problems)}; the model takes {names}")

    def arrays(self, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        """Checks the feeds' names and dtypes, and returns them in the inputs' order.

        Each array is dense and aligned, and none overlaps an updated input.
        """
        self.check_names(feeds)
        arrays = {port.name: checked_array(port, feeds[port.name]) for port in self.inputs}
        for name in self.updated:
            self._separate_updated(name, feeds, arrays)
        return list(arrays.values())

    def _separate_updated(
        self, name: str, feeds: Mapping[str, Any], arrays: dict[str, np.ndarray]
    ) -> None:
        """Checks that an input can be updated in place, and copies the `arrays` that overlap it."""
        given = feeds[name]
        if not isinstance(given, np.ndarray) or not given.flags.writeable:
            raise InputError(f"input {name!r} is updated in place: pass a writable NumPy array")
        axes = zip(given.shape, given.strides, strict=True)
        if given.size and any(n > 1 and not step for n, step in axes):
            raise InputError(f"input {name!r} is updated in place, but repeats its elements")
        for other in arrays:
            if other in self.updated and other < name and np.shares_memory(given, feeds[other]):
                raise shared_updates(other, name)
            is_barred = self.updates_alone and other not in self.updated
            if is_barred and np.shares_memory(given, feeds[other]):
                raise read_while_updated(other, name)
            if other not in self.updated and np.may_share_memory(arrays[name], arrays[other]):
                with memory_to(f"copy input {other!r}, which overlaps {name!r}"):
                    arrays[other] = arrays[other].copy()

    def bind(
        self, arrays: list[np.ndarray], known: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Checks every size, and returns the value of each symbol.

        `known` has the values of symbols that inputs outside this signature have already set.
        """
        sizes = dict(known or {})
        origin = dict.fromkeys(sizes, "a size of another input")
        for port, array in zip(self.inputs, arrays, strict=True):
            fixed = zip(port.shape, array.shape, strict=False)
            if array.ndim != len(port.shape) or any(
                isinstance(want, int) and want != got for want, got in fixed
            ):
                raise SizeError(
                    f"input {port.name!r} must have shape {list(port.shape)}, "
                    f"but has {list(array.shape)}"
                )
            for axis, (want, got) in enumerate(zip(port.spec.shape, array.shape, strict=True)):
                if isinstance(want, str):
                    place = f"axis {axis} of input {port.name!r}"
                    origin.setdefault(want, place)
                    if sizes.setdefault(want, got) != got:
                        raise SizeError(
                            f"{place} is {got} but {origin[want]} is {sizes[want]}; "
                            f"both are {want!r} and must agree"
                        )
        by_name = {port.name: array for port, array in zip(self.inputs, arrays, strict=True)}
        for symbol in self.value_symbols:
            value = int(by_name[symbol.input].flat[symbol.position])
            sizes[symbol.name] = max(-LARGEST_SIZE, min(value, LARGEST_SIZE))
            origin[symbol.name] = f"a value of input {symbol.input!r}"
        check_requirements(self.requirements, sizes, origin)
        return sizes

    def to_json(self) -> dict[str, Any]:
        def ports(items: tuple[Port, ...]) -> list[Any]:
            return [
                [p.name, p.dtype.name, [formula_json.to_json(d) for d in p.shape]] for p in items
            ]

        return {
            "inputs": ports(self.inputs),
            "outputs": ports(self.outputs),
            "requirements": [
                [formula_json.to_json(r.left), r.relation, formula_json.to_json(r.right), r.reason]
                for r in self.requirements
            ],
            "value_symbols": [[s.name, s.input, s.position] for s in self.value_symbols],
            "updated": self.updated,
            "placeholders": self.placeholders,
            "updates_alone": self.updates_alone,
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Signature:
        def ports(items: list[Any]) -> tuple[Port, ...]:
            return tuple(
                Port(name, dtype_named(dtype), tuple(map(formula_json.from_json, shape)))
                for name, dtype, shape in items
            )

        return Signature(
            ports(data["inputs"]),
            ports(data["outputs"]),
            tuple(
                Requirement(
                    formula_json.from_json(left), relation, formula_json.from_json(right), reason
                )
                for left, relation, right, reason in data["requirements"]
            ),
            tuple(ValueSymbol(*item) for item in data["value_symbols"]),
            tuple(data["updated"]),
            tuple(data["placeholders"]),
            data.get("updates_alone", False),
        )


def shared_updates(first: str, second: str) -> InputError:
    return InputError(
        f"inputs {first!r} and {second!r} share memory, but both are updated in place"
    )


def read_while_updated(read: str, updated: str) -> InputError:
    return InputError(
        f"input {read!r} shares memory with {updated!r}, which is updated in place; "
        "this model was traced for separate inputs, so pass a copy"
    )


def check_requirements(
    rules: Iterable[Requirement], sizes: Mapping[str, int], origin: Mapping[str, str]
) -> None:
    """Raises a `SizeError` for a broken rule. `origin` says where each size came from."""
    for rule in rules:
        gap = symbolic.evaluate(rule.gap, sizes.__getitem__)
        if gap < 0 or (gap > 0 and rule.relation == "=="):
            used = sorted(map(str, symbolic.symbols_of(rule.gap)))
            given = ", ".join(
                f"{name} = {sizes[name]} ({origin.get(name, 'known at run time')})" for name in used
            )
            raise SizeError(rule.opening + given)


def dtype_named(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        importlib.import_module("ml_dtypes")  # teaches NumPy the narrow types
    return np.dtype(name)


def cache_dtype_named(dtype: Any, floats_only: bool = False) -> np.dtype[Any]:
    """Returns the dtype of a KV cache, given as a name or as a NumPy type."""
    name = getattr(dtype, "name", getattr(dtype, "__name__", dtype))
    names = _CACHE_DTYPES if floats_only else (*_CACHE_DTYPES, "int8")
    if not isinstance(name, str) or name not in names:
        raise InputError(f"a cache's dtype is one of {', '.join(names)}, not {dtype!r}")
    return dtype_named(name)


class Unaligned(np.ndarray):
    """A dense array that a CPU reads where it lies, although its elements are not aligned.

    It suits weights that are mapped from a checkpoint, which are too large to copy for each call.
    """


def checked_array(port: Port, value: Any) -> np.ndarray:
    """Returns the value as a dense, aligned array of the port's dtype, or refuses it."""
    if type(value) is Unaligned and value.dtype == port.dtype and value.flags.c_contiguous:
        return value
    if type(value) is np.ndarray and value.dtype == port.dtype and value.flags.carray:
        return value
    try:
        return _converted(port, value)
    except MemoryError:
        raise InputError(f"not enough memory for a dense copy of input {port.name!r}") from None


def _converted(port: Port, value: Any) -> np.ndarray:
    if port.dtype == STRING:
        return string_array(port.name, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {port.name!r} is not an array: {error}") from None
    # Python numbers have no width of their own, so they take the input's where they fit it.
    if isinstance(value, (list, tuple, int, float)) and not isinstance(value, np.generic):
        fits = array.size == 0 or (array.dtype.kind in "if" and port.dtype.kind in "fc")
        if array.dtype.kind == "i" and port.dtype.kind in "iu":
            fits = bool((array.astype(port.dtype) == array).all())
        if fits:
            return array.astype(port.dtype, order="C")
    if (
        array.dtype.kind == "V"
        and array.dtype == f"V{port.dtype.itemsize}"
        and port.dtype.isbuiltin != 1
    ):
        array = array.view(port.dtype)  # how a .npy file holds a type that NumPy lacks
    if array.dtype != port.dtype and port.dtype == np.float32 and array.dtype.name == "bfloat16":
        array = array.astype(port.dtype)  # exact: it is a float32's upper half
    if array.dtype != port.dtype and array.dtype.newbyteorder("=") != port.dtype:
        raise InputError(
            f"input {port.name!r} must be {port.dtype}, but is {array.dtype}; "
            f"convert it with .astype({port.dtype.name!r})"
        )
    return np.require(array, port.dtype, ["C", "A", "E"])
