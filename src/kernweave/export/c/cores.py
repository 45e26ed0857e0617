"""Generated code for the default number of threads, by the rule of `runtime/threads.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from kernweave.contract.abi import MAX_THREADS
from kernweave.export.c import linux
from kernweave.export.c.messages import Part, write
from kernweave.export.c.records import MESSAGE_BYTES
from kernweave.loopir.function import I32, I64, POINTER, U8, Function, Value
from kernweave.machine import system

_MOST_CPUS = 8192  # that Linux can be built for
_TEXT_BYTES = 4096


@cache
def _read_text() -> Function:
    """Builds `read_text(path, text)`, which reads the start of a file as a C string.

    The string is empty if the file cannot be read.
    """
    f = Function("read_text", [POINTER, POINTER])
    path, text = f.parameters
    file, count = linux.open_file(path), f.variable(0)
    with f.when(file.ne(0)):
        count.set(linux.read_file(file, text, _TEXT_BYTES - 1))
        linux.close_file(file)
    f.store(text.at(count.get(), U8), f.value(0, U8))
    return f


def _contents(f: Function, *path: Part) -> Value:
    """Reads the start of the file whose path these parts make, into a new buffer."""
    text = f.local(U8, _TEXT_BYTES)
    f.call(_read_text(), write(f.local(U8, MESSAGE_BYTES), *path), text)
    return text


def _leading_number(text: Value) -> tuple[Value, Value]:
    """Returns the number that a text starts with, or else 0, and the rest of the text."""
    f = text.function
    rest = f.local(POINTER)
    return f.call("strtol", text, rest, f.value(10, I32), returns=I64), f.load(rest, POINTER)


def _physical_cores(f: Function) -> Value:
    """Counts the physical cores in the affinity mask. A core's first thread identifies it."""
    allowed, counted = f.local(I64, _MOST_CPUS // 64), f.local(U8, _MOST_CPUS)
    cores = f.variable(0)
    f.call("memset", counted, f.value(0, I32), _MOST_CPUS, returns=POINTER)
    failed = f.call("sched_getaffinity", f.value(0, I32), _MOST_CPUS // 8, allowed, returns=I32)
    with f.loop(0, f.select(failed.eq(0), _MOST_CPUS, 0)) as cpu:
        with f.when(((allowed.word(cpu / 64) >> cpu % 64) & 1).ne(0)):
            text = _contents(f, f"{system.CPUS}/cpu", cpu, "/topology/thread_siblings_list")
            first, rest = _leading_number(text)
            mark = counted.at(f.select(rest.eq(text), cpu, first) & _MOST_CPUS - 1, U8)
            cores.set(cores.get() + f.load(mark, U8).eq(0).to(I64))
            f.store(mark, f.value(1, U8))
    return f.max(cores.get(), 1)


@contextmanager
def _own_lines(f: Function, name: str) -> Iterator[Value]:
    """Loops over the lines of a file in /proc/self. Yields a cursor for `_field` to read from."""
    file = linux.open_file(f.text(f"{system.PROC}/self/{name}"))
    buffer, room, cursor = f.variable(0, POINTER), f.variable(0), f.variable(0, POINTER)
    with f.when(file.ne(0)):
        with f.forever():
            f.leave_if(f.call("getline", buffer.address, room.address, file, returns=I64) < 0)
            cursor.set(buffer.get())
            cursor.set(_field(cursor.address, "\n"))
            yield cursor.address
        f.call("free", buffer.get())
        linux.close_file(file)


def _field(cursor: Value, separator: str) -> Value:
    """Takes the text up to the next separator. The text is empty once the line is used up."""
    f = cursor.function
    field = f.call("strsep", cursor, f.text(separator), returns=POINTER)
    return f.select(field.eq(0), f.text(""), field)


def _equals(text: Value, wanted: str) -> Value:
    same: Value = text.function.call("strcmp", text, text.function.text(wanted), returns=I32).eq(0)
    return same


def _lists_cpu(names: Value) -> Value:
    """Returns whether `cpu` is among these comma-separated names."""
    f = names.function
    listed = write(f.local(U8, MESSAGE_BYTES), ",", names, ",")
    found: Value = f.call("strstr", listed, f.text(",cpu,"), returns=POINTER).ne(0)
    return found


@cache
def _unescaped() -> Function:
    """Builds `unescaped(text)`, which decodes each backslash and three octal digits in place."""
    f = Function("unescaped", [POINTER], POINTER)
    (text,) = f.parameters
    rest = f.variable(text)
    with f.forever():
        mark = f.call("strchr", rest.get(), f.value(ord("\\"), I32), returns=POINTER)
        f.leave_if(mark.eq(0))
        length = f.call("strlen", mark, returns=I64)
        f.leave_if(length < 4)
        high, middle, low = (f.load(mark.at(n, U8), U8) & 7 for n in (1, 2, 3))
        f.store(mark, high * 64 + middle * 8 + low)
        rest.set(mark.at(1, U8))
        f.call("memmove", rest.get(), mark.at(4, U8), length - 3, returns=POINTER)
    f.give(text)
    return f


@cache
def _below() -> Function:
    """Builds `below(path, folder)`, which returns what the path adds to the folder.

    That is either empty or starts with a slash. It is null if the folder does not hold the path.
    """
    f = Function("below", [POINTER, POINTER], POINTER)
    path, folder = f.parameters
    length = f.select(_equals(folder, "/"), 0, f.call("strlen", folder, returns=I64))
    with f.when(f.call("strncmp", path, folder, length, returns=I32).eq(0)):
        following = f.load(path.at(length, U8), U8)
        with f.when(following.eq(0) | following.eq(ord("/"))):
            f.give(path.at(length, U8))
    f.give(0)
    return f


def _least_quota(kind: str) -> Function:
    """Builds `least_quota(group, top, folder)` for one version of cgroups.

    It returns the whole CPUs that a group and those above it allow. `top` is the group that is
    mounted at `folder`.
    """
    f = Function("least_quota", [POINTER, POINTER, POINTER], I64)
    own_group, top, folder = f.parameters
    count, below = f.variable(MAX_THREADS), f.call(_below(), own_group, top)
    group = write(f.local(U8, MESSAGE_BYTES), f.select(below.eq(0), f.text(""), below))
    with f.forever():
        texts = [_contents(f, folder, group, f"/{name}") for name in system.QUOTA_FILES[kind]]
        quota, rest = _leading_number(write(f.local(U8, MESSAGE_BYTES), *texts))
        period, _ = _leading_number(rest)
        with f.when((quota > 0) & (period > 0)):
            count.set(f.min(count.get(), f.max(quota / period, 1)))
        end = f.call("strrchr", group, f.value(ord("/"), I32), returns=POINTER)
        f.leave_if(end.eq(0))
        f.store(end, f.value(0, U8))
    f.give(count.get())
    return f


def _own_cpu_groups(f: Function) -> dict[str, Value]:
    """Returns the path of this process's CPU group, for each version of cgroups."""
    groups = {kind: write(f.local(U8, MESSAGE_BYTES), "/") for kind in system.QUOTA_FILES}
    with _own_lines(f, "cgroup") as line:
        _, controllers, group = (_field(line, end) for end in (":", ":", ""))
        with f.when(_equals(controllers, "")):
            write(groups[system.CGROUP_V2], group)
        with f.when(_lists_cpu(controllers)):
            write(groups[system.CGROUP_V1], group)
    return groups


def default_threads() -> Function:
    """Builds a function that counts the physical cores, limited by every cgroup's CPU quota."""
    f = Function("default_threads", [], I64)
    count, groups = f.variable(f.min(_physical_cores(f), MAX_THREADS)), _own_cpu_groups(f)
    least_quota = {kind: _least_quota(kind) for kind in groups}
    usual_mounts = f.variable(0)

    def limit_by(kind: str, top: Value, folder: Value) -> None:
        count.set(f.min(count.get(), f.call(least_quota[kind], groups[kind], top, folder)))

    with _own_lines(f, "mountinfo") as line:
        top, folder = (f.call(_unescaped(), x) for x in [_field(line, " ") for _ in range(5)][3:])
        with f.forever():  # past the optional fields
            f.leave_if(_equals(_field(line, " "), "-") | f.load(line, POINTER).eq(0))
        listed, _, options = (_field(line, " ") for _ in range(3))
        for kind in groups:
            matches = _equals(listed, kind)
            with f.when(matches & _lists_cpu(options) if kind == system.CGROUP_V1 else matches):
                limit_by(kind, top, folder)
                is_usual = f.call(_below(), folder, f.text(str(system.CGROUPS))).ne(0)
                usual_mounts.set(usual_mounts.get() + is_usual.to(I64))
    with f.when(usual_mounts.get().eq(0)):
        for name, kind in system.USUAL_CGROUP_MOUNTS.items():
            limit_by(kind, f.text("/"), f.text(str(system.CGROUPS / name)))
    f.give(count.get())
    return f
