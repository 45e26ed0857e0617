"""Everything that Kernweave asks of Linux in particular. Each question has a portable fallback."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

PROC, CPUS, CGROUPS = Path("/proc"), Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup")
CGROUP_V1, CGROUP_V2 = "cgroup", "cgroup2"  # the types of their file systems
# Together, a group's files hold its quota and then its period.
QUOTA_FILES = {CGROUP_V1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], CGROUP_V2: ["cpu.max"]}
_MEMORY_FILES = {CGROUP_V1: ["memory.limit_in_bytes"], CGROUP_V2: ["memory.max"]}
_ASSUMED_MEMORY = 8 << 30  # where the system does not tell
# The folders in CGROUPS that are read when the list of mounts is hidden or names none there.
USUAL_CGROUP_MOUNTS = {"": CGROUP_V2, "cpu": CGROUP_V1, "cpu,cpuacct": CGROUP_V1}


def physical_cores() -> int:
    """Counts the cores in this process's affinity mask.

    Two hardware threads of one core share its multipliers, so they count once.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len({(CPUS / f"cpu{n}/topology/thread_siblings").read_text() for n in allowed})
    except OSError:
        return len(allowed)


def _proc_self_lines(name: str) -> list[str]:
    try:
        return [os.fsdecode(line) for line in (PROC / "self" / name).read_bytes().split(b"\n")]
    except OSError:
        return []


def _own_groups(controller: str) -> dict[str, str]:
    """Returns this process's control group for one controller, in each cgroup version."""
    groups = dict.fromkeys([CGROUP_V1, CGROUP_V2], "/")
    for line in _proc_self_lines("cgroup"):
        match line.split(":", 2):
            case [_, "", group]:
                groups[CGROUP_V2] = group
            case [_, controllers, group] if controller in controllers.split(","):
                groups[CGROUP_V1] = group
    return groups


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _mounts(controller: str) -> list[tuple[str, str, Path]]:
    """Lists the mounts that can hold a limit: each one's type, top group and folder."""
    mounts = []
    for line in _proc_self_lines("mountinfo"):
        match line.split(" "):
            case [_, _, _, top, folder, *_, "-", kind, _, options]:
                if kind == CGROUP_V2 or (kind == CGROUP_V1 and controller in options.split(",")):
                    mounts.append((kind, _unescaped(top), Path(_unescaped(folder))))
    if not any(folder.is_relative_to(CGROUPS) for _, _, folder in mounts):
        mounts += [(kind, "/", CGROUPS / name) for name, kind in USUAL_CGROUP_MOUNTS.items()]
    return mounts


def _limits(controller: str, files: dict[str, list[str]]) -> list[list[int]]:
    """Returns the numbers in these files, for this process's control group and those above it."""
    groups, limits = _own_groups(controller), []
    for kind, top, folder in _mounts(controller):
        # A container's mount starts at the container's group, which the process's path repeats.
        path = Path(groups[kind])
        below = path.relative_to(top) if path.is_relative_to(top) else Path()
        for group in (below, *below.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                texts = [(folder / group / name).read_text() for name in files[kind]]
                limits.append([int(word) for word in " ".join(texts).split()])
    return limits


def cpu_quotas() -> list[int]:
    """Returns the quotas, in whole CPUs, of this process's control group and those above it."""
    limits = [x for x in _limits("cpu", QUOTA_FILES) if len(x) == 2]
    return [max(quota // period, 1) for quota, period in limits if quota > 0]


def memory_bytes() -> int:
    """Returns the size of the machine's memory, or the lower limit of a control group."""
    physical = _ASSUMED_MEMORY
    with suppress(AttributeError, ValueError):
        physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min([physical, *(x for limit in _limits("memory", _MEMORY_FILES) for x in limit)])


def processor_facts() -> str:
    """Returns the text of /proc/cpuinfo, or an empty string."""
    try:
        return (PROC / "cpuinfo").read_text()
    except OSError:
        return ""


def l2_bytes() -> int | None:
    try:
        return int((CPUS / "cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None


def advise_huge_pages(pages: mmap.mmap, start: int, size: int) -> None:
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)


def mapped(file: BinaryIO, size: int, is_private: bool = False) -> memoryview:
    """Maps a file for reading. Unlike `mmap.mmap`, it uses up none of the process's descriptors.

    A private mapping may be passed to `patch`.
    """
    c, word, number = ctypes.CDLL(None, use_errno=True), ctypes.c_ssize_t, ctypes.c_int
    c.mmap.argtypes, c.mmap.restype = [word, word, number, number, number, word], word
    sharing = mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED
    address = c.mmap(0, size, mmap.PROT_READ, sharing, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, c.munmap, word(address), word(size)).atexit = False
    return memoryview(pages).toreadonly()


def patch(address: int, data: bytes) -> None:
    """Writes into a private mapping. Only the pages written count as the process's own memory."""
    c, start = ctypes.CDLL(None, use_errno=True), address - address % mmap.PAGESIZE
    pages = map(ctypes.c_size_t, (start, address + len(data) - start))
    if c.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ctypes.memmove(address, data, len(data))


def memory_file() -> BinaryIO:
    """Opens a nameless file. Where the system allows it, the file needs no writable folder."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("kernweave"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()


def _status_bytes(field: str) -> int:
    try:
        return int((PROC / "self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10
    except (OSError, IndexError):
        import resource  # which only Unix has

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak << 10


def peak_bytes() -> int:
    """Returns the most memory that this process has had resident.

    Linux's `ru_maxrss` starts from the parent's peak, so it is only the fallback.
    """
    return _status_bytes("VmHWM")


def resident_bytes() -> int:
    """Returns the memory that is resident now, or its peak if the system tells only that."""
    return _status_bytes("VmRSS")
