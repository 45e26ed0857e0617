"""Tells from a file's identity and change time that it still has the same bytes.

Nobody can set a change time, and a write, a truncation or a rename moves it. That proves nothing in
these cases, so a file then has no version, and has to be hashed:

- The file system does not keep the times itself, as on a network, or ignores writes through a
  mapping, as tmpfs does.
- The times are coarse. Images that are built reproducibly even give different files the same ones.
- The file has changed so recently that a further write could get the same time.
- A process has the file open for writing. A mapping moves the times only at the first write to a
  clean page, and `write` moves them before it copies the data.

Only a file's owner can ask whether it has writers. Otherwise its pages are written back, which
makes them clean, and it must be older than any `write` is likely to take.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys
import time
from contextlib import suppress
from functools import cache

_OVERLAY = 0x794C7630
_TRUSTED = {0xEF53: "ext4", 0x58465342: "xfs", 0x9123683E: "btrfs", 0xF2F52010: "f2fs"}
COARSE_NS = 10**6  # A time that is a multiple of this counts as coarse.
# How old a change must be if the file is known to have no writer, and if that is unknown. The clock
# that gives files their times ticks every 10 ms or sooner.
_SETTLED_NS, _SURELY_SETTLED_NS = 50 * 10**6, 10 * 10**9
_FIEMAP, _FIEMAP_SYNC = 0xC020660B, 1
_SIGURG = 23  # A process ignores it by default.


@cache
def boot_id() -> str:
    """Names this run of the system, or is empty. After a crash, times and bytes may disagree."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def _file_system(descriptor: int) -> int:
    facts = (ctypes.c_long * 32)()  # a `struct statfs`, which starts with the type
    return 0 if ctypes.CDLL(None).fstatfs(descriptor, facts) else int(facts[0]) & 0xFFFFFFFF


def _has_writer(descriptor: int) -> bool | None:
    """Returns None if the system does not tell. It refuses a read lease if there is a writer."""
    import fcntl

    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGURG)  # for a writer that comes meanwhile
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    finally:
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _write_back(descriptor: int) -> None:
    """Cleans the file's pages. Unlike `fsync`, this fails on an overlay whose layer is a tmpfs."""
    import fcntl

    fcntl.ioctl(descriptor, _FIEMAP, struct.pack("QQIIII", 0, 1, _FIEMAP_SYNC, 0, 0, 0))


def version_of(descriptor: int) -> str | None:
    """Returns text that the file has only while its bytes are those that can be read from now on.

    Returns None if there is any doubt. The file must be open for reading alone.
    """
    if sys.platform != "linux" or not boot_id():
        return None
    try:
        now, status = time.time_ns(), os.fstat(descriptor)
        age, kind = now - status.st_ctime_ns, _file_system(descriptor)
        if kind not in (*_TRUSTED, _OVERLAY) or not status.st_ctime_ns % COARSE_NS:
            return None
        has_writer = _has_writer(descriptor)
        if has_writer or age < (_SURELY_SETTLED_NS if has_writer is None else _SETTLED_NS):
            return None
        if has_writer is None or kind == _OVERLAY:  # An overlay does not count mappings as writers.
            _write_back(descriptor)
    except OSError:
        return None
    times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return f"{status.st_dev} {status.st_ino} {status.st_size} {times} {boot_id()}"
