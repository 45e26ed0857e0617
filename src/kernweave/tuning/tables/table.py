"""Reads and writes tuning tables."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kernweave.support.errors import ArtifactError, TableError
from kernweave.support.input_files import read_input
from kernweave.support.json_fields import Field, parse_json
from kernweave.support.output_files import atomic_write
from kernweave.tuning.tables.keys import ANY_SHAPE, Keys
from kernweave.tuning.tables.measurement import (
    Measurement,
    read_measurement,
    read_measurements,
    store_measurement,
)

TILING_FIELDS = ("dim", "bind_block", "bind_thread")
_LOCK_SECONDS = 60
# The form of a key at each level. Such a name must hold an object; any other may hold a note.
_KEY_FORMS = (
    re.compile(r".*\.[0-9]+"),
    re.compile(rf"[0-9_.?-]*|{ANY_SHAPE}"),
    re.compile(r"(bool|(b?float|u?int|complex)[0-9]+)([.-].*)?"),
)


def entries(level: Field) -> dict[str, Field]:
    """Returns the entries one level below the root, a compute entry or a shape entry."""
    form = _KEY_FORMS[len(level.path)]
    return {
        name: member
        for name, member in level.members().items()
        if name != "metadata" and (isinstance(member.value, dict) or form.fullmatch(name))
    }


def attrs_of(level: Field) -> dict[str, Field]:
    return level.get("metadata", {}).get("attrs", {}).members()


def _validate(root: Field) -> None:
    names = root.members().keys() - {"metadata"}
    if names and not any(map(_KEY_FORMS[0].fullmatch, names)):
        root.fail("no name here is a compute key, so this is not a tuning table")
    for compute in entries(root).values():
        attrs_of(compute)
        for shape in entries(compute).values():
            for leaf in entries(shape).values():
                attrs_of(leaf)
                for name in TILING_FIELDS:
                    leaf.get(name, "").text()
                read_measurements(leaf)


class Table:
    """A tuning table.

    It keeps the file's own JSON, so that the order and any unknown fields survive a rewrite.
    """

    def __init__(self, content: dict[str, Any], label: str) -> None:
        self.content = content
        self.label = label

    @classmethod
    def empty(cls, label: str) -> Table:
        return cls({}, label)

    @classmethod
    def from_json(cls, data: bytes, label: str) -> Table:
        root = parse_json(data, label, TableError)
        _validate(root)
        return cls(root.value, label)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Table:
        return cls.from_json(read_input(path, TableError), os.fsdecode(path))

    def to_bytes(self) -> bytes:
        return f"{json.dumps(self.content, indent=4)}\n".encode()

    @property
    def root(self) -> Field:
        return Field(self.content, self.label, TableError)

    def leaf(self, keys: Keys) -> Field:
        """Returns the leaf under these keys, or an empty object if there is none."""
        return self.root.get(keys.compute, {}).get(keys.shape, {}).get(keys.dtype, {})

    def measurements(self, keys: Keys) -> list[Measurement]:
        return read_measurements(self.leaf(keys))

    def record(self, keys: Keys, measurement: Measurement) -> None:
        stored = measurement.stored()
        # Read it back first, so that an invalid measurement never reaches a shared file.
        read_measurement(Field(stored, f"{self.label}: a new measurement", TableError))
        store_measurement(self._made_leaf(keys), stored)

    def _made_leaf(self, keys: Keys) -> dict[str, Any]:
        level = self.content
        for key in (keys.compute, keys.shape, keys.dtype):
            level = level.setdefault(key, {})
        return level

    def set_entry(self, keys: Keys, entry: Mapping[str, Any]) -> None:
        """Writes AKG's own fields into a leaf.

        A leaf's attrs hide those of its compute entry, so a leaf without attrs gets a copy of
        those.
        """
        earlier = attrs_of(self.leaf(keys)) or attrs_of(self.root.get(keys.compute, {}))
        kept = {name: x.value for name, x in earlier.items() if name not in TILING_FIELDS}
        leaf = self._made_leaf(keys)
        leaf["metadata"] = (leaf.get("metadata") or {}) | {"attrs": kept | entry["attrs"]}
        leaf |= {name: entry[name] for name in TILING_FIELDS}


def _mode(path: Path) -> int | None:
    """Returns the file's permissions, or None if it is absent. Raises if it cannot be replaced."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise OSError(0, "it is not a regular file")
    if not os.access(path, os.W_OK):
        raise OSError(0, "it is read-only")
    return stat.S_IMODE(mode)


@contextmanager
def editing(path: Path) -> Iterator[Table]:
    """Yields the table in a file, and writes it back unless the block raises.

    A lock makes other editors wait meanwhile.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        try:
            real = Path(os.path.realpath(path))
            if not real.parent.is_dir():
                raise OSError(0, f"there is no folder {real.parent}")
            # The table's own inode changes with each write, so the lock is a file beside it.
            lock = real.parent / f".{real.name}.lock"
            held.enter_context(FileLock(lock, _LOCK_SECONDS, mode=_mode(real) or 0o644))
            mode = _mode(real)
        except Timeout:
            raise TableError(f"{path}: another process has held it for {_LOCK_SECONDS} s") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise TableError(f"{path}: cannot write it: {reason}") from None
        table = Table.empty(str(path)) if mode is None else Table.read(path)
        yield table
        try:
            with atomic_write(real) as file:
                file.write(table.to_bytes())
        except ArtifactError as error:
            raise TableError(str(error)) from None
