"""Builds and loads the C interpreter."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from .instructions import BODIES

HERE = Path(__file__).parent
FLAGS = [
    "-O2",
    "-shared",
    "-fPIC",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]
FLAGS += ["-Werror=implicit-function-declaration"]
_NUMBERS = "registers constant_count range_count shared_bytes local_bytes param_bytes const_bytes"


class Launch(ctypes.Structure):
    """Mirrors the structure of this name in state.h."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("code", "constants", "ranges", "params", "consts")),
        *((name, ctypes.c_uint64) for name in _NUMBERS.split()),
        *((name, ctypes.c_uint64) for name in ("seed", "step_limit", "detect_races")),
        *((name, ctypes.c_uint64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint64 * 3) for name in ("fault_block", "fault_thread")),
        ("fault_at", ctypes.c_int64),
        ("other_at", ctypes.c_int64),
        ("message", ctypes.c_char * 256),
    ]


def available():
    """Whether there is a C compiler to build the interpreter with."""
    return shutil.which("cc") is not None


@functools.cache
def interpreter():
    """The function that runs a Launch, and returns nonzero after a fault."""
    cases = "".join(f"case {index}: {{ {body} }} break;\n" for body, index in BODIES.items())
    sources = [path.read_text() for path in sorted(HERE.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((cases, sources, FLAGS, platform.machine())).encode()).hexdigest()
    folder = Path(tempfile.gettempdir()) / f"kernweave-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{digest[:24]}.so"
    with FileLock(folder / "lock"):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=folder) as build:
                Path(build, "cases.inc").write_text(cases)
                output = Path(build, "machine.so")
                command = ["cc", *FLAGS, "-I", build, HERE / "machine.c", "-o", output, "-lm"]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"cc could not build the emulator:\n{done.stderr[:4000]}")
                output.replace(library)
    function = ctypes.CDLL(str(library)).launch
    function.argtypes = [ctypes.POINTER(Launch)]
    return function
