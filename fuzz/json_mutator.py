"""Changes to a tree of JSON values that leave it JSON."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from fuzz.values import other_float, other_integer, other_text

_STRANGERS: list[Any] = [None, True, False, 0, -1, 1.5, 10**400, "", "x", [], {}, [[]], [0], [None]]


def _slots(root: Any) -> Iterator[tuple[Any, Any]]:
    """Each container, with each of its keys."""
    pending = [root]
    while pending:
        holder = pending.pop()
        if isinstance(holder, dict | list):
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                yield holder, key
                pending.append(holder[key])


def _other_leaf(rng: Random, old: Any, words: Sequence[str]) -> Any:
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return other_integer(rng, old)
    if isinstance(old, str):
        return other_text(rng, old, words)
    return other_float(rng) if isinstance(old, float) else copy.deepcopy(rng.choice(_STRANGERS))


def mutate_tree(rng: Random, root: Any, words: Sequence[str] = ()) -> None:
    if not (slots := list(_slots(root))):
        return
    numbers = [(x, name) for x, name in slots if type(x[name]) in (int, float)]
    holder, key = rng.choice(rng.choice([slots, numbers or slots]))
    old, kind = holder[key], rng.randrange(16)
    alike = [x[name] for x, name in slots if name == key]
    if kind == 0:
        del holder[key]
    elif kind == 1:
        holder[key] = copy.deepcopy(rng.choice(_STRANGERS))
    elif kind == 2 and isinstance(holder, list):
        holder[key:key] = [copy.deepcopy(old) for _ in range(rng.choice([1, 1, 2, 40]))]
    elif kind == 2:
        holder[other_text(rng, key, [x for _, x in slots if isinstance(x, str)])] = holder.pop(key)
    elif kind == 3 or isinstance(old, dict | list):
        holder[key] = copy.deepcopy(rng.choice(alike))
    else:
        own = [x for x in alike if isinstance(x, str)]
        holder[key] = new = _other_leaf(rng, old, rng.choice([own, own, words or own]))
        if kind > 8:  # files repeat sizes and names, and a change to one alone is soon refused
            for other, name in slots:
                if type(other[name]) is type(old) and other[name] == old:
                    other[name] = copy.deepcopy(new)


def mutate_json(rng: Random, data: bytes, words: Sequence[str] = ()) -> bytes:
    root = json.loads(data)
    mutate_tree(rng, root, words)
    return json.dumps(root).encode()
