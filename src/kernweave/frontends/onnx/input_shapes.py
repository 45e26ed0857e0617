"""The symbols for a model's dynamic input sizes.

Files often give one name to axes that are free to differ. So each dynamic axis starts with its own
symbol, and axes are merged only once the operators have been seen to tie them together.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import onnx

from kernweave.contract.signature import Requirement, TensorSpec
from kernweave.contract.symbolic import Dim, Shape, Symbol, as_atom, substitute, symbols_of
from kernweave.frontends.onnx.reader import dtype_of
from kernweave.ir.graph import INT64, DType
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.limits import check_shape


def held_type(info: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    """Returns the declared type of a tensor, or of the tensors in a sequence or an optional."""
    type = info.type
    for wrapper in ("optional_type", "sequence_type"):
        type = getattr(type, wrapper).elem_type if type.HasField(wrapper) else type
    if not type.HasField("tensor_type"):
        raise UnsupportedError("a type that is not made of tensors")
    return type.tensor_type


def carried_dtype(code: int) -> DType:
    """Returns the dtype that the graph holds an element type in. Strings are codes."""
    return INT64 if code == onnx.TensorProto.STRING else dtype_of(code)


def declared_spec(info: onnx.ValueInfoProto) -> TensorSpec:
    tensor = held_type(info)
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param or "?")
        for d in tensor.shape.dim
    )
    return TensorSpec(info.name, carried_dtype(tensor.elem_type), tuple(sizes))


def map_dtypes(info: onnx.ValueInfoProto) -> list[DType]:
    """Returns the dtypes that hold a map's keys and its values."""
    kind = info.type.map_type
    if not kind.value_type.HasField("tensor_type"):
        raise UnsupportedError("a map of anything but numbers or strings")
    return [carried_dtype(kind.key_type), carried_dtype(kind.value_type.tensor_type.elem_type)]


def symbol_name(wanted: str) -> str:
    """Brackets and a leading "$" are kept for the symbols that the compiler makes."""
    return wanted.replace("[", "(").replace("]", ")").lstrip("$")


class InputShapes:
    """The type and shape of each input, refined as conversion shows which axes are equal."""

    def __init__(
        self, graph: onnx.GraphProto, overrides: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        if not isinstance(overrides, Mapping):
            raise ModelError(f"shapes must be a mapping of name to shape, not {overrides!r}")
        self.refused: list[tuple[str, str]] = []
        self.structured: list[str] = []  # sequences and optionals that no call has shown
        self.maps: list[onnx.ValueInfoProto] = []
        self.unranked: list[str] = []  # tensors whose rank neither the file nor a call has given
        self._inputs: dict[str, tuple[DType, Shape]] = {}
        self.axis_names: dict[Symbol, str] = {}  # in order of appearance
        self._overrides = overrides
        self._unused = set(overrides)
        stored = {tensor.name for tensor in graph.initializer}
        for info in graph.input:
            if info.name in given and not isinstance(given[info.name], int):
                self._unused -= {info.name, *(x.dim_param for x in info.type.tensor_type.shape.dim)}
            elif info.name not in stored:
                try:
                    self._add(info, given.get(info.name))
                except UnsupportedError as error:
                    self.refused.append((f"an input with {error}", info.name))
                except ModelError as error:
                    raise ModelError(f"input {info.name!r}: {error}") from None
        if self._unused and not self.refused:
            raise ModelError(
                f"shapes names {sorted(self._unused)}, but the inputs are {list(self._inputs)} "
                f"and the open sizes are {sorted(set(self.axis_names.values()))}"
            )

    def _add(self, info: onnx.ValueInfoProto, rank: int | None) -> None:
        """Notes an input. `rank` is what a call has shown of one that declares none."""
        if info.type.HasField("map_type"):
            map_dtypes(info)
            self.maps.append(info)
            return
        has_rank = held_type(info).HasField("shape")
        if not info.type.HasField("tensor_type"):
            if held_type(info).elem_type == onnx.TensorProto.STRING:
                raise UnsupportedError("strings in a sequence or an optional")
            check_shape(declared_spec(info).shape)
            self.structured.append(info.name)
            if not has_rank and info.type.optional_type.elem_type.HasField("tensor_type"):
                self.unranked.append(info.name)
        elif has_rank or rank is not None or info.name in self._overrides:
            self._inputs[info.name] = self._describe(info, rank or 0)
        else:
            declared_spec(info)
            self.unranked.append(info.name)

    def _describe(self, info: onnx.ValueInfoProto, rank: int) -> tuple[DType, Shape]:
        tensor = info.type.tensor_type
        dims: list[Any] = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in tensor.shape.dim
        ]
        if info.name in self._overrides:
            self._unused.discard(info.name)
            dims = _overridden(
                dims if tensor.HasField("shape") else None, self._overrides[info.name]
            )
        elif not tensor.HasField("shape"):
            dims = [None] * rank
        shape = tuple(self._size(d, f"{info.name}_{axis}") for axis, d in enumerate(dims))
        check_shape(shape)
        return carried_dtype(tensor.elem_type), shape

    def _size(self, declared: int | str | None, fallback: str) -> Dim:
        if isinstance(declared, int):
            return declared
        if declared and isinstance(self._overrides.get(declared), Integral):
            self._unused.discard(declared)
            return int(_overridden([None], [self._overrides[declared]])[0])
        name = symbol_name(declared or fallback)
        symbol, copies = Symbol(name), 1
        while symbol in self.axis_names:
            copies += 1
            symbol = Symbol(f"{name}_{copies}")
        self.axis_names[symbol] = name
        return symbol.expr

    def declared(self) -> Iterator[tuple[str, DType, Shape]]:
        return ((name, dtype, shape) for name, (dtype, shape) in self._inputs.items())

    def _replace(self, symbol: Symbol, size: Dim) -> None:
        del self.axis_names[symbol]
        for name, (dtype, shape) in self._inputs.items():
            self._inputs[name] = dtype, tuple(substitute(d, {symbol: size}) for d in shape)

    def _merge_namesakes(self, symbols: list[Symbol]) -> bool:
        """Merges those of the symbols that the file gives one name. Returns whether any merged."""
        first: dict[str, Symbol] = {}
        merged = False
        for symbol in [s for s in self.axis_names if s in symbols]:
            keeper = first.setdefault(self.axis_names[symbol], symbol)
            if keeper != symbol:
                self._replace(symbol, keeper.expr)
                merged = True
        return merged

    def trust_names(self) -> bool:
        """Merges all axes that share a name. Returns whether any merged."""
        return self._merge_namesakes(list(self.axis_names))

    def learn(self, requirements: Iterable[Requirement]) -> bool:
        """Merges the axes that the model requires to be equal. Returns whether any merged."""
        changed = False
        for rule in requirements:
            used = list(symbols_of(rule.left - rule.right))
            if rule.relation != "==" or not all(s in self.axis_names for s in used):
                continue
            plain = [s for s in self.axis_names if s in map(as_atom, (rule.left, rule.right))]
            other = rule.right if plain and plain[-1].expr == rule.left else rule.left
            if len(plain) == 2 or (plain and isinstance(other, int)):
                self._replace(plain[-1], other)
                changed = True
            else:
                changed |= self._merge_namesakes(used)
        return changed


def _overridden(declared: list[Any] | None, given: Any) -> list[Any]:
    """Applies the user's sizes: a number fixes an axis, a name makes it dynamic, None keeps it."""
    valid = isinstance(given, list | tuple) and all(
        size is None or isinstance(size, str) or (isinstance(size, Integral) and int(size) >= 0)
        for size in given
    )
    if not valid:
        raise ModelError(f"{given!r} is not a shape; give sizes, names or None, as in (1, 'n')")
    sizes = [int(size) if isinstance(size, Integral) else size for size in given]
    if declared is None:
        return sizes
    pairs = list(zip(declared, sizes, strict=False))
    if len(declared) != len(sizes) or any(
        isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs
    ):
        raise ModelError(f"the shape {sizes} does not fit the declared {declared}")
    return [old if new is None else new for old, new in pairs]
