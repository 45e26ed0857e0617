"""Optimises and compiles LLVM modules, on any number of threads at once.

LLVM is safe on several threads if each has its own context and target machine, but llvmlite makes
all calls take turns. So this module calls llvmlite's C functions itself. Only the long calls
release the GIL, because a thread waits up to 5 ms each time that it needs the GIL back.
"""

from __future__ import annotations

import ctypes
import enum
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from kernweave.backend.llvm_text import feature_list
from kernweave.machine.llvm_lock import beside_others, uses_llvm
from kernweave.machine.target import Target, host_architecture

_PTX_VERSION = "ptx78"  # the first with sm_90; drivers have read it since CUDA 11.8
_LONG_CALLS = ("RunNewModulePassManager", "TargetMachineEmitToMemory")


class Effort(enum.Enum):
    """How much work LLVM puts into a function. A value lists the passes, in llvmlite's names."""

    NONE = ()  # and machine code is made in the quickest way
    LIGHT = ("SROA", "SimplifyCFG")
    SHORT = ("SROA", "SCCP", "InstCombine", "SimplifyCFG")
    FULL = None  # LLVM's own -O2, which takes five times as long as the short list


@cache
def _function(name: str, returns: Any) -> Callable[..., Any]:
    kind = ctypes.CFUNCTYPE if name in _LONG_CALLS else ctypes.PYFUNCTYPE
    function: Any = kind(returns)((f"LLVMPY_{name}", llvm.ffi.lib))
    function.argtypes = None
    return function  # type: ignore[no-any-return]


class _Pointer(c_void_p):
    """A result that ctypes does not turn into an `int`, which it would pass on in 32 bits."""


def _call(name: str, *arguments: Any, returns: Any = None) -> Any:
    return _function(name, returns)(*arguments)


def _checked(name: str, *arguments: Any, returns: Any = _Pointer) -> Any:
    """Calls a function whose last parameter receives the message of an error."""
    message = c_char_p()
    result = _call(name, *arguments, ctypes.byref(message), returns=returns)
    text = message.value
    _call("DisposeString", message)
    if text:
        raise RuntimeError(f"LLVM: {text.decode(errors='replace')}")
    return result


def _owned(stack: ExitStack, pointer: _Pointer, dispose: str) -> _Pointer:
    stack.callback(_call, dispose, pointer)
    return pointer


def parse(text: str, context: Any) -> _Pointer:
    module: _Pointer = _checked("ParseAssembly", context, text.encode())
    return module


class Machine:
    """A target machine, which only one thread may use at a time."""

    @uses_llvm
    def __init__(self, target: Target, is_quick: bool) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        if target.is_gpu:
            self.llvm = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
                cpu=target.tuning, features=f"+{_PTX_VERSION}", opt=3
            )
        else:
            triple = f"{target.architecture}-unknown-linux-gnu"
            if target.architecture == host_architecture():
                triple = llvm.get_process_triple()
            self.llvm = llvm.Target.from_triple(triple).create_target_machine(
                cpu="x86-64" if target.architecture == "x86_64" else "generic",
                features=feature_list(target),
                opt=0 if is_quick else 2,
                reloc="pic",
                codemodel="small",
            )
        self.triple, self.data_layout = self.llvm.triple, str(self.llvm.target_data)

    def optimise(self, module: Any, effort: Effort) -> None:
        _call("SetTarget", module, self.triple.encode())
        _call("SetDataLayout", module, self.data_layout.encode())
        _checked("VerifyModule", module, returns=ctypes.c_bool)
        if effort == Effort.NONE:
            return
        with ExitStack() as stack:
            options = _call("CreatePipelineTuningOptions", returns=_Pointer)
            _owned(stack, options, "DisposePipelineTuningOptions")
            # Vectors and unrolling are the generators' decisions.
            for name in ("LoopVectorization", "SLPVectorization", "LoopUnrolling"):
                _call(f"PTOSet{name}", options, 0)
            _call("PTOSetLoopInterleaving", options, 0)
            builder = _call("CreatePassBuilder", self.llvm, options, returns=_Pointer)
            _owned(stack, builder, "DisposePassBuilder")
            if effort.value is None:
                manager = _call("buildPerModuleDefaultPipeline", builder, 2, returns=_Pointer)
            else:
                manager = _call("CreateNewModulePassManager", returns=_Pointer)
            _owned(stack, manager, "DisposeNewModulePassManger")  # so llvmlite spells it
            for name in effort.value or ():
                _call(f"module_Add{name}Pass", manager)
            _call("RunNewModulePassManager", manager, module, builder)

    def compile(self, text: str, effort: Effort, as_assembly: bool) -> bytes:
        with beside_others(), ExitStack() as stack:
            context = _owned(stack, _call("ContextCreate", returns=_Pointer), "ContextDispose")
            module = _owned(stack, parse(text, context), "DisposeModule")
            self.optimise(module, effort)
            code = _checked("TargetMachineEmitToMemory", self.llvm, module, c_int(not as_assembly))
            _owned(stack, code, "DisposeMemoryBuffer")
            start = _call("GetBufferStart", code, returns=_Pointer)
            return ctypes.string_at(start, _call("GetBufferSize", code, returns=c_size_t))


_idle: dict[tuple[Target, bool], deque[Machine]] = defaultdict(deque)


@contextmanager
def machine_for(target: Target, effort: Effort = Effort.FULL) -> Iterator[Machine]:
    """Lends a machine that no other thread is using."""
    is_quick = effort == Effort.NONE
    idle = _idle[target, is_quick]
    try:
        machine = idle.pop()
    except IndexError:
        machine = Machine(target, is_quick)
    try:
        yield machine
    finally:
        idle.append(machine)
