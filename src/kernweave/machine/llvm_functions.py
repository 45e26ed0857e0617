"""Calls the C functions of llvmlite's library without its Python bindings.

Importing those takes several times as long as loading the library, and they make all calls take
turns. The functions may change with each minor release, which is why `pyproject.toml` names one.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import utils

# Only these release the GIL, because a thread waits up to 5 ms each time that it needs it back.
_LONG_CALLS = ("RunNewModulePassManager", "TargetMachineEmitToMemory", "LLJIT_Link")


class Pointer(ctypes.c_void_p):
    """A result that ctypes does not turn into an `int`, which it would pass on in 32 bits."""


@cache
def _library() -> ctypes.CDLL:
    folder = os.path.join(os.path.dirname(utils.__file__), "binding")
    return ctypes.CDLL(os.path.join(folder, utils.get_library_name()))


@cache
def _function(name: str, returns: Any) -> Callable[..., Any]:
    kind = ctypes.CFUNCTYPE if name in _LONG_CALLS else ctypes.PYFUNCTYPE
    function: Any = kind(returns)((f"LLVMPY_{name}", _library()))
    function.argtypes = None
    return function  # type: ignore[no-any-return]


def call(name: str, *arguments: Any, returns: Any = None) -> Any:
    return _function(name, returns)(*arguments)


def with_text(name: str, *arguments: Any, returns: Any = None) -> tuple[Any, str]:
    """Calls a function whose last parameter receives text. Returns its result and the text."""
    received = ctypes.c_char_p()
    result = call(name, *arguments, ctypes.byref(received), returns=returns)
    text = received.value or b""
    call("DisposeString", received)
    return result, text.decode(errors="replace")


def checked(name: str, *arguments: Any, returns: Any = Pointer) -> Any:
    """Calls a function whose last parameter receives the message of an error."""
    result, message = with_text(name, *arguments, returns=returns)
    if message:
        raise RuntimeError(f"LLVM: {message}")
    return result
