"""Reads the options of a config.json, and refuses those that are not supported."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field
from kernweave.support.limits import LARGEST_CONFIG_SIZE, MOST_LAYERS

# The types of layer, and the names that older configs give them.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
INDEXED = "indexed_attention"
_OLDER_NAMES = {"attention": FULL, "qwen_sparse_attention": INDEXED}


def refuse(option: Field, supported: Collection[str] = ()) -> NoReturn:
    choices = f"; Kernweave takes {', '.join(supported)}" if supported else ""
    what = repr(option.value) if isinstance(option.value, str) else "this option"
    option.fail(f"{what} is not supported{choices}", UnsupportedError)


def one_of(option: Field, supported: Collection[str]) -> str:
    return option.text() if option.text() in supported else refuse(option, supported)


def check_off(config: Field, *names: str) -> None:
    for option in map(config.get, names):
        if option.value:
            refuse(option)


def positive(option: Field) -> float:
    return option.number() if 0 < option.number() < 1e30 else option.expect("a positive number")


class Options:
    """The text model's options, with its family's defaults filled in.

    `root` is the whole config, and `own` the part of it that describes the text model.
    """

    def __init__(self, root: Field, own: Field, defaults: Mapping[str, Any]) -> None:
        self.root, self.own, self._defaults = root, own, defaults

    def is_null(self, name: str) -> bool:
        return name in self.own.members() and self.own.value[name] is None

    def get(self, name: str, derived: Any = None) -> Field:
        """Returns an option, whose value is None if it is absent and has no default.

        `derived` is a default that follows from other options. As in transformers, an absent option
        prefers the family's default, and a null prefers the derived one.
        """
        if derived is not None and self.is_null(name):
            return self.own.get(name, derived)
        return self.own.get(name, self._defaults.get(name, derived))

    def field(self, name: str, derived: Any = None) -> Field:
        """Returns an option that has to be given, unless it has a default."""
        option = self.get(name, derived)
        return self.own[name] if option.value is None else option

    def is_set(self, name: str) -> bool:
        """Whether an option that a null turns off is on."""
        return self.get(name).value is not None and not self.is_null(name)

    def size(self, name: str, derived: int | None = None, multiple_of: int = 1) -> int:
        option = self.field(name, derived)
        largest = MOST_LAYERS if name == "num_hidden_layers" else LARGEST_CONFIG_SIZE
        if option.integer(1) > largest:
            option.fail(f"{option.value} is too large", UnsupportedError)
        if option.integer() % multiple_of:
            option.expect(f"a multiple of {multiple_of}")
        return option.integer()

    def number(self, name: str, derived: float | None = None) -> float:
        return positive(self.field(name, derived))

    def flag(self, name: str) -> bool:
        option = self.get(name)
        return option.value is not None and option.flag()

    def spelling(self, *names: str) -> str:
        """Returns the first of an option's names that the config uses, or else the last."""
        return next((name for name in names if self.own.get(name).value is not None), names[-1])

    def must_be_off(self, *names: str) -> None:
        for level in (self.root, self.own):
            check_off(level, *names)

    def for_each_layer(self, name: str) -> list[Field]:
        listed, count = self.own[name].elements(), self.size("num_hidden_layers")
        if len(listed) != count:
            self.own[name].fail(f"it lists {len(listed)} layers, but num_hidden_layers is {count}")
        return listed

    def layer_types(self, *supported: str, usual: Callable[[int], str] | None = None) -> list[str]:
        """Returns each layer's type. If none are listed, `usual` gives the type by its number."""
        if not self.is_set("layer_types"):
            numbers = range(self.size("num_hidden_layers"))
            return [usual(number) if usual else supported[0] for number in numbers]
        return [
            older
            if (older := _OLDER_NAMES.get(x.text(), "")) in supported
            else one_of(x, supported)
            for x in self.for_each_layer("layer_types")
        ]

    def interleaved_types(self, last: str, others: str, period: str) -> list[str]:
        """Returns each layer's type. If none are listed, `last` ends each period of layers."""
        return self.layer_types(
            last, others, usual=lambda number: others if (number + 1) % self.size(period) else last
        )
