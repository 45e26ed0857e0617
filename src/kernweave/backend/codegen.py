"""Compiles loop-IR functions with LLVM. Each gets its own object, so equal ones compile once."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache

import llvmlite.binding as llvm

from kernweave.backend.llvm_text import SELF, feature_list, module_text
from kernweave.backend.ptx_text import kernel_text
from kernweave.loopir.function import Function
from kernweave.loopir.grid import GridFunction
from kernweave.machine.llvm_lock import uses_llvm
from kernweave.machine.target import Target, host_architecture

EXPORTED = "kw_"  # a function with this prefix keeps its name
# These functions skip most of the optimiser. Register tiles come in dozens and are written as they
# should run, and the others only work out sizes and call kernels.
_LIGHTLY_OPTIMISED = re.compile(r"^define \w+ @(tile_|segment_|lay_out_|kw_run|kw_sizes)", re.M)
_PTX_VERSION = "ptx78"  # the first with sm_90; drivers have read it since CUDA 11.8


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if target.is_gpu:
        nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        return nvptx.create_target_machine(cpu=target.tuning, features=f"+{_PTX_VERSION}", opt=3)
    native = target.architecture == host_architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if target.architecture == "x86_64" else "generic",
        features=feature_list(target),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _optimised(text: str, target: Target, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    machine = _machine(target)
    module = llvm.parse_assembly(text, context or llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Vectors and unrolling are the generators' decisions.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    if _LIGHTLY_OPTIMISED.search(text):
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    else:
        manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite never frees a pass manager, since another base class hides the method that would.
    llvm.NewPassManager._dispose(manager)
    manager.detach()
    return module


@lru_cache(maxsize=1024)
@uses_llvm
def _object_code(text: str, target: Target) -> bytes:
    """Compiles a module to an object file or, for a GPU, to PTX, which the driver compiles."""
    machine, module = _machine(target), _optimised(text, target)
    code: bytes = (
        machine.emit_assembly(module).encode() if target.is_gpu else machine.emit_object(module)
    )
    return code


def _llvm_text(function: Function, target: Target, symbol_of: Callable[[Function], str]) -> str:
    """Prints a function as an LLVM module. Every function that is compiled passes through here."""
    if isinstance(function, GridFunction):
        return kernel_text(function, target)
    return module_text(function, target, symbol_of)


class Modules:
    """The LLVM text of some functions and of all that they call, with one module for each.

    A function that is not exported is named after a hash of its text, so equal ones share a name.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._symbols: dict[Function, str] = {}
        self._callees: dict[str, list[str]] = {}
        self.texts: dict[str, str] = {}  # by symbol, callees first

    def add(self, function: Function) -> str:
        """Prints a function and its callees, unless that has been done. Returns its symbol."""
        if function not in self._symbols:
            callees: list[str] = []

            def symbol_of(callee: Function) -> str:
                callees.append(self.add(callee))
                return callees[-1]

            text = _llvm_text(function, self._target, symbol_of)
            symbol = function.name
            if not symbol.startswith(EXPORTED):
                symbol += "_" + hashlib.sha256(text.encode()).hexdigest()[:24]
            self._symbols[function], self._callees[symbol] = symbol, list(dict.fromkeys(callees))
            self.texts[symbol] = text.replace(SELF, f"@{symbol}")
        return self._symbols[function]

    def reached_from(self, symbol: str) -> Iterator[str]:
        """Yields a symbol and then all that it calls, directly or not. Symbols may repeat."""
        yield symbol
        for callee in self._callees[symbol]:
            yield from self.reached_from(callee)

    def compile(self, report: Callable[[int, int], None] | None = None) -> list[bytes]:
        objects = []
        for text in self.texts.values():
            objects.append(_object_code(text, self._target))
            if report:
                report(len(objects), len(self.texts))
        return objects

    @uses_llvm
    def assembly(self, symbol: str) -> str:
        text: str = _machine(self._target).emit_assembly(
            _optimised(self.texts[symbol], self._target)
        )
        return text


def _modules(roots: list[Function], target: Target) -> Modules:
    modules = Modules(target)
    for root in roots:
        modules.add(root)
    return modules


def compile_functions(
    roots: list[Function], target: Target, report: Callable[[int, int], None] | None = None
) -> list[bytes]:
    return _modules(roots, target).compile(report)


@uses_llvm
def joined_object(
    parts: Sequence[tuple[list[Function], Target]],
    exports: Mapping[Function, str],
    local_prefix: str,
    report: Callable[[int, int], None],
) -> bytes:
    """Links functions for targets of one architecture into one object file.

    Only the `exports` are global, under the names given there. Each function is optimised alone, as
    it is for a load into this process, and so gets the same code.
    """
    texts = {
        symbol: (text, target)
        for roots, target in parts
        for symbol, text in _modules(roots, target).texts.items()
    }
    context, machine = llvm.create_context(), _machine(parts[0][1])
    whole = llvm.parse_assembly("", context)
    whole.triple, whole.data_layout = machine.triple, str(machine.target_data)
    for done, (text, target) in enumerate(texts.values()):
        report(done, len(texts))
        whole.link_in(_optimised(text, target, context))
    public = {function.name: name for function, name in exports.items()}
    defined = {symbol: whole.get_function(symbol) for symbol in texts}
    for symbol, function in defined.items():
        function.name = f"{local_prefix}.{symbol}"  # no C name has a dot, so none is now taken
        if symbol not in public:
            function.linkage = "internal"
    for symbol, name in public.items():
        defined[symbol].name = name
    code: bytes = machine.emit_object(whole)
    report(len(texts), len(texts))
    return code


def assembly(roots: list[Function], target: Target) -> str:
    """Returns the assembly of these functions and their callees, for a person to read."""
    modules = _modules(roots, target)
    return "\n".join(map(modules.assembly, modules.texts))
