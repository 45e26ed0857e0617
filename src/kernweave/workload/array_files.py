"""Reading and writing .npy and .npz files. Nothing here unpickles."""

from __future__ import annotations

import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import numpy as np

from kernweave.contract.items import sequence_of
from kernweave.support.errors import InputError
from kernweave.support.input_files import check_unpacked_size, open_input

# What NumPy's header parser and the zip reader raise for a damaged file.
_DAMAGE = (
    EOFError,
    MemoryError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


_ESCAPED = "%escaped%"
_UNSAFE = re.compile(rf"\0|(^|[/\\])\.\.[/\\]|^{_ESCAPED}")


def _member_name(name: str) -> str:
    """Returns an array's name within a .npz file.

    A zip cuts a name at a NUL, and a careless unpacker follows `..`, so such names are escaped.
    """
    return f"{_ESCAPED}{quote(name, safe='')}.npy" if _UNSAFE.search(name) else f"{name}.npy"


def _array_name(member: str) -> str:
    name = member.removesuffix(".npy")
    return unquote(name.removeprefix(_ESCAPED)) if name.startswith(_ESCAPED) else name


def _read_npy(file: IO[bytes]) -> np.ndarray:
    with np.errstate(all="ignore"):  # a size past 64 bits warns before it is refused
        array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
    return array


def _read_npz(file: IO[bytes], label: str) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        check_unpacked_size(archive, os.fstat(file.fileno()).st_size, label, InputError)
        for member in archive.namelist():
            # macOS adds a resource fork for each file that it zips.
            if member.endswith(".npy") and not member.startswith("__MACOSX/"):
                with archive.open(member) as content:
                    arrays[_array_name(member)] = _read_npy(content)
    return arrays


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Reads a .npy file's array or a .npz file's named arrays. The file's suffix is ignored."""
    try:
        with open_input(path, InputError) as file:
            start = file.read(6)
            file.seek(0)
            if start == np.lib.format.MAGIC_PREFIX:
                return _read_npy(file)
            if start.startswith(b"PK") and (arrays := _read_npz(file, str(path))):
                return arrays
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, which are never loaded; "
                "save numeric arrays with numpy.save or numpy.savez"
            ) from None
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    raise InputError(f"{path} is not a .npy or .npz file of arrays; write one with numpy.save")


def _read_argument(argument: str, inputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Reads the file of one FILE or NAME=FILE argument, and returns its arrays by input name."""

    def is_input(name: str) -> bool:
        return name in inputs or sequence_of(name) in inputs

    name, separator, location = argument.partition("=")
    if not separator or (not is_input(name) and os.path.exists(argument)):
        name, location = "", argument
    path = Path(location).expanduser()  # a shell leaves the ~ in NAME=~/file alone
    content = read_arrays(path)
    if isinstance(content, np.ndarray):
        name = name or (inputs[0] if len(inputs) == 1 else path.stem)
        if not is_input(name):
            raise InputError(
                f"{argument}: {name!r} is not an input; write NAME={location} "
                f"with one of {list(inputs)}"
            )
        return {name: content}
    # One array for one input needs no matching name: numpy.savez may have called it arr_0.
    if len(content) == 1 and (name or len(inputs) == 1):
        ((stored, array),) = content.items()
        return {name or (stored if is_input(stored) else inputs[0]): array}
    if name and name not in content:
        raise InputError(f"{path} has no array {name!r}; it holds {list(content)}")
    return {name: content[name]} if name else content


def read_inputs(arguments: Sequence[str], inputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the arrays that arguments of the form FILE or NAME=FILE give to the named inputs."""
    feeds: dict[str, np.ndarray] = {}
    for argument in arguments:
        for name, array in _read_argument(argument, inputs).items():
            if name in feeds:
                raise InputError(f"{argument}: input {name!r} is given twice")
            feeds[name] = array
    return feeds


def read_input_sets(arguments: Sequence[str], inputs: Sequence[str]) -> list[dict[str, np.ndarray]]:
    """Reads what `read_inputs` does, but an input that is given again starts another set."""
    sets: list[dict[str, np.ndarray]] = []
    for argument in arguments:
        arrays = _read_argument(argument, inputs)
        if not sets or sets[-1].keys() & arrays.keys():
            sets.append({})
        sets[-1] |= arrays
    return sets


def write_arrays(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a .npz file. Unlike numpy.savez, this takes any name, "file" included."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_member_name(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
