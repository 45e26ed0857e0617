"""The precision that a user asks for, and the format that it gives each layer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from kernweave.support.errors import UnsupportedError

if TYPE_CHECKING:  # A hit in the cache needs this module for its key, and none of the compiler.
    from kernweave.contract.signature import TensorSpec
    from kernweave.ir.graph import Node

BITS = {"f32": 32, "f16": 16, "bf16": 16, "int16": 16, "bfp16": 9, "fp8": 8, "int8": 8, "int4": 4}
MIXED = "mixed"  # the name of a precision that has a format for each layer

CALIBRATED = ("int8", "int4")  # the formats whose rounding can learn from samples


@dataclass(frozen=True)
class Samples:
    """Real inputs that guide the rounding. The digest stands for them in the cache key."""

    digest: str
    # It takes the model's inputs, and returns the feeds of each call.
    split: Callable[[Sequence[TensorSpec]], Sequence[Mapping[str, Any]]] = field(
        repr=False, compare=False
    )


@runtime_checkable
class Choice(Protocol):
    """What a compile needs from the result of a search under an error budget."""

    @property
    def layers(self) -> Mapping[str, str]: ...

    @property
    def target(self) -> str: ...


def names_of(node: Node) -> list[str]:
    """Returns the names under which a choice knows a layer. A merged layer has several."""
    return [origin.name for origin in node.origins] or [""]


def _names_a_file(name: Any) -> bool:
    if isinstance(name, str) and name not in BITS:
        return name.lower().endswith(".json") or os.path.exists(name)
    return isinstance(name, os.PathLike)


@dataclass(frozen=True)
class Precision:
    """One format or a format for each layer, and the patterns of the layers to leave alone."""

    name: str = "f32"
    keep_float: tuple[str, ...] = ()
    layers: tuple[tuple[str, str], ...] = ()  # each layer's name and format, if `name` is MIXED
    samples: Samples | None = None
    # These two serve only messages, so they stay out of the `repr` and thus of the cache key.
    label: str = field(default="the choice", repr=False, compare=False)
    checked_on: str | None = field(default=None, repr=False, compare=False)  # a target's name

    @staticmethod
    def of(name: Any, keep_float: Any = None) -> Precision:
        """Takes a user's arguments. `name` is a format, a choice, or the path of a stored one."""
        if isinstance(name, Choice):
            asked = replace(Precision.by_layer(name.layers), checked_on=name.target)
        elif _names_a_file(name):
            from kernweave.passes.precision.choice_file import layer_formats, open_choice

            root = open_choice(name)
            asked = Precision.by_layer(layer_formats(root, BITS))
            asked = replace(asked, label=root.label, checked_on=root["target"].text())
        else:
            asked = Precision(_known_format("f32" if name is None else name))
        patterns = patterns_of(keep_float)
        if patterns and asked == FULL:
            raise UnsupportedError("layers can be kept in float only with a narrower precision")
        return replace(asked, keep_float=patterns)

    @staticmethod
    def by_layer(formats: Mapping[str, str]) -> Precision:
        layers = sorted((layer, _known_format(name)) for layer, name in formats.items())
        return Precision(MIXED, layers=tuple(layers))

    def check_takes_samples(self) -> None:
        if self.name not in CALIBRATED:
            raise UnsupportedError(
                f"samples serve an error budget (max_error) or the precisions "
                f"{' and '.join(CALIBRATED)}, but the precision is {self.name}"
            )

    @cached_property
    def _formats(self) -> dict[str, str]:
        return dict(self.layers)

    def patterns_for(self, node: Node) -> list[str]:
        """Returns the patterns that match the name or the label of one of the node's origins."""
        names = [text for x in node.origins for text in (x.name, x.label)]
        return [p for p in self.keep_float if any(x == p or fnmatchcase(x, p) for x in names)]

    def format_for(self, node: Node) -> str:
        """Returns the format that one layer is to have. A merged one gets its parts' widest."""
        if self.patterns_for(node):
            return "f32"
        if self.name != MIXED:
            return self.name
        formats = [self._formats[x] for x in names_of(node) if x in self._formats]
        return max(formats, key=BITS.__getitem__, default="f32")


def _known_format(name: Any) -> str:
    if name not in list(BITS):
        raise UnsupportedError(
            f"precision {name!r} is not one of {', '.join(BITS)}, or a stored choice"
        )
    return str(name)


def patterns_of(keep_float: Any) -> tuple[str, ...]:
    """Checks a user's `keep_float` argument, and returns its patterns."""
    patterns = [keep_float] if isinstance(keep_float, str) else keep_float or ()
    if not isinstance(patterns, Sequence) or not all(isinstance(x, str) for x in patterns):
        raise UnsupportedError(f"keep_float is a list of node names, not {keep_float!r}")
    return tuple(patterns)


FULL = Precision()
