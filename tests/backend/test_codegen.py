"""Compiling on threads, and the work on loops that the printer does in place of LLVM."""

import ctypes
import threading

import pytest

from kernweave.backend import codegen, llvm_calls
from kernweave.loopir.function import I64, Function
from kernweave.machine.target import resolve_target
from kernweave.runtime.native import Code

TARGET = resolve_target("cpu")


def guarded_sum(divisor_of):
    """Builds `sum(1000 // divisor + i for i in range(count) if given)`."""
    f = Function("kw_sum", [I64, I64], I64)
    f.delegates = True
    (count, given), total = f.parameters, f.variable(0)
    with f.loop(0, count) as i, f.when(given.ne(0)):
        total.set(total.get() + (1000 / divisor_of(f, given) + i))
    f.give(total.get())
    return f


@pytest.mark.parametrize(
    ("divisor_of", "is_hoisted"),
    [
        (lambda f, x: f.max(x, 1), True),
        (lambda f, x: x, False),
        (lambda f, x: f.min(x, 7), False),
        (lambda f, x: f.max(x, 0), False),
    ],
)
def test_a_division_leaves_its_loop_only_if_it_cannot_trap(divisor_of, is_hoisted):
    modules = codegen.Modules(TARGET)
    text = modules.by_symbol[modules.add(guarded_sum(divisor_of))].text
    assert (text.index("sdiv") < text.index("phi")) == is_hoisted
    code = Code(modules.compile(), ["kw_sum"])
    run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(code["kw_sum"])
    assert [run(3, 7), run(3, 0), run(0, 7), run(-1, 7)] == [3 * 142 + 3, 0, 0, 0]


def test_threads_that_compile_at_once_get_the_code_of_one_alone():
    modules, found = codegen.Modules(TARGET), []
    text = modules.by_symbol[modules.add(guarded_sum(lambda f, x: x))].text

    def work():
        for _ in range(5):
            with llvm_calls.machine_for(TARGET) as machine:
                found.append(machine.compile(text, llvm_calls.Effort.FULL, as_assembly=False))

    work()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(found) == 25 and len(set(found)) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("define nonsense", "expected type"),
        ("define i64 @f() {\n%a = add i64 %a, 1\nret i64 %a\n}", "own value"),
    ],
)
def test_llvms_complaints_become_errors(text, message):
    with llvm_calls.machine_for(TARGET) as machine, pytest.raises(RuntimeError, match=message):
        machine.compile(text, llvm_calls.Effort.FULL, as_assembly=False)
