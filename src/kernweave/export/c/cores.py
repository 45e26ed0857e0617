"""Generated code for the default number of threads, by the rule of `runtime/threads.py`."""

from __future__ import annotations

from functools import cache

from kernweave import system
from kernweave.artifact.abi import MAX_THREADS
from kernweave.export.c import linux
from kernweave.export.c.messages import Part, write
from kernweave.export.c.records import MESSAGE_BYTES
from kernweave.kernels.loop import I32, I64, POINTER, U8, Function, Value

_MOST_CPUS = 8192  # that Linux can be built for
_TEXT_BYTES = 4096


@cache
def _read_text() -> Function:
    """The start of a file as a C string, which is empty if the file cannot be read."""
    f = Function("read_text", [POINTER, POINTER])
    path, text = f.parameters
    file, count = linux.open_file(path), f.variable(0)
    with f.when(file.ne(0)):
        count.set(linux.read_file(file, text, _TEXT_BYTES - 1))
        linux.close_file(file)
    f.store(text.at(count.get(), U8), f.value(0, U8))
    return f


def _contents(f: Function, *path: Part) -> Value:
    text = f.local(U8, _TEXT_BYTES)
    f.call(_read_text(), write(f.local(U8, MESSAGE_BYTES), *path), text)
    return text


def _leading_number(text: Value) -> tuple[Value, Value]:
    """The number, or 0 where there is none, and the rest of the text."""
    f = text.function
    rest = f.local(POINTER)
    return f.call("strtol", text, rest, f.value(10, I32), returns=I64), f.load(rest, POINTER)


def _physical_cores(f: Function) -> Value:
    """Those in the affinity mask. A core is known by the first of its threads."""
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


def default_threads() -> Function:
    f = Function("default_threads", [], I64)
    count, root = f.variable(f.min(_physical_cores(f), MAX_THREADS)), str(system.CGROUPS)

    def limit_to(quota: Value, period: Value) -> None:
        with f.when((quota > 0) & (period > 0)):
            count.set(f.min(count.get(), f.max(quota / period, 1)))

    def limit_by_group(group: Part) -> None:
        quota, rest = _leading_number(_contents(f, root, group, "/cpu.max"))
        limit_to(quota, _leading_number(rest)[0])

    old_files = (_contents(f, f"{root}/cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    limit_to(*(_leading_number(text)[0] for text in old_files))
    limit_by_group("")
    groups = _contents(f, f"{system.PROC}/self/cgroup")
    line = f.call("strstr", groups, f.text("0::/"), returns=POINTER)
    with f.when(line.ne(0)):
        group = line.at(len("0::"), U8)
        end = f.variable(group.at(f.call("strcspn", group, f.text("\n"), returns=I64), U8))
        with f.forever():  # up through the groups above this one
            f.store(end.get(), f.value(0, U8))
            f.leave_if(end.get().eq(group))
            limit_by_group(group)
            end.set(f.call("strrchr", group, f.value(ord("/"), I32), returns=POINTER))
    f.give(count.get())
    return f
