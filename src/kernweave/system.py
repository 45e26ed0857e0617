"""All that is asked of Linux in particular. Each answer has a portable one to fall back on."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

PROC, CPUS, CGROUPS = Path("/proc"), Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup")


def physical_cores() -> int:
    """Those in the affinity mask. Two threads of one core share its multipliers, and count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len({(CPUS / f"cpu{n}/topology/thread_siblings").read_text() for n in allowed})
    except OSError:
        return len(allowed)


def cpu_quotas() -> list[int]:
    """Whole CPUs allowed by this process's control group and those above it."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path((PROC / "self/cgroup").read_text().split("0::/")[1].splitlines()[0])
    files = [[CGROUPS / group / "cpu.max"] for group in (own, *own.parents)]
    files.append([CGROUPS / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")])
    quotas = []
    for paths in files:
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for path in paths for word in path.read_text().split())
            quotas += [max(quota // period, 1)] * (quota > 0)
    return quotas


def processor_facts() -> str:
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


def memory_file() -> BinaryIO:
    """A nameless file that needs no folder to write in, where the system has such files."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("kernweave"), "w+b")
    return tempfile.TemporaryFile()


def _status_bytes(field: str) -> int:
    try:
        return int((PROC / "self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10
    except (OSError, IndexError):
        import resource  # which only Unix has

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak << 10


def peak_bytes() -> int:
    """Linux's `ru_maxrss` starts from the parent's peak, so it is only the fallback."""
    return _status_bytes("VmHWM")


def resident_bytes() -> int:
    """Where the system tells only the peak, that."""
    return _status_bytes("VmRSS")
