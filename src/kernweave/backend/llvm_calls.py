"""Optimises and compiles LLVM modules, on any number of threads at once.

LLVM is safe on several threads if each has its own context and target machine, but llvmlite makes
all calls take turns. So this module calls llvmlite's C functions itself.
"""

from __future__ import annotations

import ctypes
import enum
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_size_t
from typing import Any

import llvmlite.binding as llvm

from kernweave.backend.llvm_text import feature_list
from kernweave.machine.llvm_functions import Pointer, call, checked
from kernweave.machine.llvm_lock import beside_others, uses_llvm
from kernweave.machine.target import Target, host_architecture

_PTX_VERSION = "ptx78"  # the first with sm_90; drivers have read it since CUDA 11.8


class Effort(enum.Enum):
    """How much work LLVM puts into a function. A value lists the passes, in llvmlite's names."""

    NONE = ()  # and machine code is made in the quickest way
    LIGHT = ("SROA", "SimplifyCFG")
    SHORT = ("SROA", "SCCP", "InstCombine", "SimplifyCFG")
    FULL = None  # LLVM's own -O2, which takes five times as long as the short list


def _owned(stack: ExitStack, pointer: Pointer, dispose: str) -> Pointer:
    stack.callback(call, dispose, pointer)
    return pointer


def parse(text: str, context: Any) -> Pointer:
    module: Pointer = checked("ParseAssembly", context, text.encode())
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
        call("SetTarget", module, self.triple.encode())
        call("SetDataLayout", module, self.data_layout.encode())
        checked("VerifyModule", module, returns=ctypes.c_bool)
        if effort == Effort.NONE:
            return
        with ExitStack() as stack:
            options = call("CreatePipelineTuningOptions", returns=Pointer)
            _owned(stack, options, "DisposePipelineTuningOptions")
            # Vectors and unrolling are the generators' decisions.
            for name in ("LoopVectorization", "SLPVectorization", "LoopUnrolling"):
                call(f"PTOSet{name}", options, 0)
            call("PTOSetLoopInterleaving", options, 0)
            builder = call("CreatePassBuilder", self.llvm, options, returns=Pointer)
            _owned(stack, builder, "DisposePassBuilder")
            if effort.value is None:
                manager = call("buildPerModuleDefaultPipeline", builder, 2, returns=Pointer)
            else:
                manager = call("CreateNewModulePassManager", returns=Pointer)
            _owned(stack, manager, "DisposeNewModulePassManger")  # so llvmlite spells it
            for name in effort.value or ():
                call(f"module_Add{name}Pass", manager)
            call("RunNewModulePassManager", manager, module, builder)

    def compile(self, text: str, effort: Effort, as_assembly: bool) -> bytes:
        with beside_others(), ExitStack() as stack:
            context = _owned(stack, call("ContextCreate", returns=Pointer), "ContextDispose")
            module = _owned(stack, parse(text, context), "DisposeModule")
            self.optimise(module, effort)
            code = checked("TargetMachineEmitToMemory", self.llvm, module, c_int(not as_assembly))
            _owned(stack, code, "DisposeMemoryBuffer")
            start = call("GetBufferStart", code, returns=Pointer)
            return ctypes.string_at(start, call("GetBufferSize", code, returns=c_size_t))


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
