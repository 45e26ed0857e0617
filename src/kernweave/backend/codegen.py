"""Compiles loop-IR functions with LLVM. Each gets its own object, so equal ones compile once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple, Self

import llvmlite
import llvmlite.binding as llvm

from kernweave.backend.llvm_calls import Effort, machine_for
from kernweave.backend.llvm_text import SELF, module_text
from kernweave.backend.ptx_text import kernel_text
from kernweave.loopir.function import Function
from kernweave.loopir.grid import GridFunction
from kernweave.machine.llvm_lock import uses_llvm
from kernweave.machine.target import Target
from kernweave.runtime.notes import read_code, write_code
from kernweave.runtime.threads import thread_count
from kernweave.support.workers import Workers

EXPORTED = "kw_"  # a function with this prefix keeps its name
# These functions only work out sizes and call kernels. A long one belongs to a large model, whose
# calls take far longer than it does.
_BOOKKEEPING = ("segment", "lay_out", "kw_run", "kw_sizes")
_MOST_OPTIMISED_VALUES = 1000
_MOST_THREADS = 8  # Python cannot print kernels faster than so many threads compile them


def _effort_for(function: Function) -> Effort:
    if isinstance(function, GridFunction):
        return Effort.FULL
    if function.name in _BOOKKEEPING:
        is_long = function.value_count > _MOST_OPTIMISED_VALUES
        return Effort.NONE if is_long else Effort.LIGHT
    if function.name == "tile":  # Register tiles are written as they should run.
        return Effort.LIGHT
    return Effort.SHORT if function.delegates else Effort.FULL


@lru_cache(maxsize=1024)
def _object_code(text: str, target: Target, effort: Effort) -> bytes:
    """Compiles a module to an object file or, for a GPU, to PTX, which the driver compiles."""
    with machine_for(target, effort) as machine:
        return machine.compile(text, effort, as_assembly=target.is_gpu)


def _llvm_text(function: Function, target: Target, symbol_of: Callable[[Function], str]) -> str:
    """Prints a function as an LLVM module. Every function that is compiled passes through here."""
    if isinstance(function, GridFunction):
        return kernel_text(function, target)
    return module_text(function, target, symbol_of, _effort_for(function) == Effort.SHORT)


class Module(NamedTuple):
    """One function as LLVM text. Unless it is exported, its symbol has a hash of that text."""

    symbol: str
    text: str
    effort: Effort
    callees: list[Module]


class Compiler:
    """Prints functions, and compiles them on other threads while its caller goes on.

    The end of a `with` block drops the work that has not begun. With `uses_cache`, it shares object
    code with all other compiles through the cache folder.
    """

    def __init__(self, uses_cache: bool = False) -> None:
        self._uses_cache = uses_cache
        self._missed: dict[str, Future[bytes]] = {}  # what the cache lacked, by its subject there
        self._printed: dict[tuple[Function, Target], Module] = {}
        self._objects: dict[tuple[str, Target], Future[bytes]] = {}
        self._threads = Workers(min(thread_count(None), _MOST_THREADS), "kernweave-llvm")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        missed, self._missed = self._missed, {}
        if error is None:
            write_code({name: x.result() for name, x in missed.items() if not x.cancelled()})

    def _started(self, module: Module, target: Target) -> Future[bytes]:
        subject = f"{llvmlite.__version__} {target} {module.effort} {module.text}"
        if self._uses_cache and (code := read_code(subject)):
            (future := Future[bytes]()).set_result(code)
            return future
        future = self._threads.submit(_object_code, module.text, target, module.effort)
        if self._uses_cache:
            self._missed[subject] = future
        return future

    def printed(self, function: Function, target: Target) -> Module:
        if (module := self._printed.get((function, target))) is None:
            callees: dict[Function, Module] = {}

            def symbol_of(callee: Function) -> str:
                if callee not in callees:
                    callees[callee] = self.printed(callee, target)
                return callees[callee].symbol

            text, symbol = _llvm_text(function, target, symbol_of), function.name
            if not symbol.startswith(EXPORTED):
                symbol += "_" + hashlib.sha256(text.encode()).hexdigest()[:24]
            text = text.replace(SELF, f"@{symbol}")
            module = Module(symbol, text, _effort_for(function), list(callees.values()))
            self._printed[function, target] = module
        return module

    def object_of(self, module: Module, target: Target) -> Future[bytes]:
        """Starts to compile a module and its callees, unless that has been done."""
        if (key := (module.text, target)) not in self._objects:
            self._objects[key] = self._started(module, target)
            for callee in module.callees:
                self.object_of(callee, target)
        return self._objects[key]

    def start(self, function: Function, target: Target) -> None:
        """Starts on a function whose object will be asked for later."""
        self.object_of(self.printed(function, target), target)


class Modules:
    """The modules of some functions and of all that they call. Equal functions share one."""

    def __init__(self, target: Target, compiler: Compiler | None = None) -> None:
        self._target, self._compiler = target, compiler or Compiler()
        self.by_symbol: dict[str, Module] = {}  # callees first

    @property
    def texts(self) -> dict[str, str]:
        return {symbol: module.text for symbol, module in self.by_symbol.items()}

    def _include(self, module: Module) -> str:
        if module.symbol not in self.by_symbol:
            for callee in module.callees:
                self._include(callee)
            self.by_symbol[module.symbol] = module
        return module.symbol

    def add(self, function: Function) -> str:
        """Prints a function and its callees, unless that has been done. Returns its symbol."""
        return self._include(self._compiler.printed(function, self._target))

    def reached_from(self, symbol: str) -> Iterator[str]:
        """Yields a symbol and then all that it calls, directly or not. Symbols may repeat."""
        yield symbol
        for callee in self.by_symbol[symbol].callees:
            yield from self.reached_from(callee.symbol)

    def compile(self, report: Callable[[int, int], None] | None = None) -> list[bytes]:
        started = [self._compiler.object_of(x, self._target) for x in self.by_symbol.values()]
        objects = []
        for future in started:
            objects.append(future.result())
            if report:
                report(len(objects), len(started))
        return objects

    def assembly(self, symbol: str) -> str:
        module = self.by_symbol[symbol]
        with machine_for(self._target, module.effort) as machine:
            return machine.compile(module.text, module.effort, as_assembly=True).decode()


def _modules(roots: list[Function], target: Target, compiler: Compiler | None = None) -> Modules:
    modules = Modules(target, compiler)
    for root in roots:
        modules.add(root)
    return modules


def compile_functions(roots: list[Function], target: Target) -> list[bytes]:
    with Compiler() as compiler:
        return _modules(roots, target, compiler).compile()


@uses_llvm
def joined_object(
    parts: Sequence[tuple[list[Function], Target]],
    exports: Mapping[Function, str],
    local_prefix: str,
    report: Callable[[int, int], None],
) -> bytes:
    """Links functions for targets of one architecture into one object file.

    Only the `exports` are global, under the names given there. Each function is optimised alone, as
    it is for a load into this process, and so a kernel gets the same code.
    """
    modules = {
        symbol: (module, target)
        for roots, target in parts
        for symbol, module in _modules(roots, target).by_symbol.items()
    }
    context = llvm.create_context()
    whole = llvm.parse_assembly("", context)
    with machine_for(parts[0][1]) as machine:
        whole.triple, whole.data_layout = machine.triple, machine.data_layout
    for done, (module, target) in enumerate(modules.values()):
        report(done, len(modules))
        with machine_for(target) as machine:
            machine.optimise(parsed := llvm.parse_assembly(module.text, context), module.effort)
        whole.link_in(parsed)
    public = {function.name: name for function, name in exports.items()}
    defined = {symbol: whole.get_function(symbol) for symbol in modules}
    for symbol, function in defined.items():
        function.name = f"{local_prefix}.{symbol}"  # no C name has a dot, so none is now taken
        if symbol not in public:
            function.linkage = "internal"
    for symbol, name in public.items():
        defined[symbol].name = name
    with machine_for(parts[0][1]) as machine:
        code: bytes = machine.llvm.emit_object(whole)
    report(len(modules), len(modules))
    return code


def assembly(roots: list[Function], target: Target) -> str:
    """Returns the assembly of these functions and their callees, for a person to read."""
    modules = _modules(roots, target)
    return "\n".join(map(modules.assembly, modules.by_symbol))
