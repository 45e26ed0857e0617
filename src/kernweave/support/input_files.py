"""Opens the files that a user gives. Every reader starts here, whatever its format."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from kernweave.support.errors import KernweaveError
from kernweave.support.limits import GROWTH, LARGEST_TEXT_BYTES, MOST_UNPACKED_BYTES, check_limit

if TYPE_CHECKING:
    from zipfile import ZipFile

_START = 512  # bytes that tell what a file is
_HTML = (b"<!doctype", b"<html", b"<head", b"<body", b"<!--")


@contextmanager
def _errors_naming(label: str, error: type[KernweaveError]) -> Iterator[None]:
    """Reports a failure as an `error` that names the file."""
    try:
        yield
    except OSError as fault:
        raise error(f"{label}: {fault.strerror or fault}") from None
    except ValueError as fault:  # a NUL in the path
        raise error(f"{label!r}: {fault}") from None
    except KernweaveError as fault:
        raise error(f"{label}: {fault}") from None


def check_not_stand_in(content: bytes, label: str, error: type[KernweaveError]) -> None:
    """Refuses, by name, what a failed clone or download leaves in a file's place."""
    start = content[:_START].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not content:
        raise error(f"{label}: the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise error(f"{label}: this is a Git LFS pointer; fetch the file with `git lfs pull`")
    if start.startswith(_HTML):
        raise error(f"{label}: this is an HTML page; download the raw file")


def open_input(
    path: str | os.PathLike[str], error: type[KernweaveError], label: str = ""
) -> BinaryIO:
    """Opens a regular file. A pipe or a device is refused, since it might block or never end."""
    label = label or os.fsdecode(path)
    with _errors_naming(label, error):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise error("this is a pipe, a socket or a device, not a file")
        with open(path, "rb") as file:
            start = file.read(_START)
    check_not_stand_in(start, label, error)
    with _errors_naming(label, error):
        return open(path, "rb")


def check_input(path: str | os.PathLike[str], error: type[KernweaveError]) -> None:
    """Makes the checks of `open_input`, for a file that a library will open by itself."""
    open_input(path, error).close()


def check_size(size: int, most: int, label: str, error: type[KernweaveError]) -> None:
    with _errors_naming(label, error):
        check_limit(size, most, "the file has {} bytes")


def read_input(
    path: str | os.PathLike[str],
    error: type[KernweaveError],
    most: int = LARGEST_TEXT_BYTES,
    label: str = "",
) -> bytes:
    label = label or os.fsdecode(path)
    with open_input(path, error, label) as file:
        check_size(os.fstat(file.fileno()).st_size, most, label, error)
        with _errors_naming(label, error):
            return file.read()


def check_unpacked_size(
    archive: ZipFile, packed: int, label: str, error: type[KernweaveError]
) -> None:
    """Refuses a zip archive that would unpack to far more than its `packed` size.

    Only stored and deflated members are allowed, because only their readers stop at the size that
    the member declares.
    """
    from zipfile import ZIP_DEFLATED, ZIP_STORED

    for member in archive.infolist():
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise error(
                f"{label}: {member.filename!r} is compressed by a method other than deflate"
            )
    unpacked = sum(member.file_size for member in archive.infolist())
    most = max(MOST_UNPACKED_BYTES, GROWTH * packed)
    with _errors_naming(label, error):
        check_limit(unpacked, most, "the archive unpacks to {} bytes")
