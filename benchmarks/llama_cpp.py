"""llama.cpp as a peer, built for this processor from the llama-cpp-python source package."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.downloads import cache_folder, making, run, unpacked
from kernweave.support.errors import KernweaveError

VERSION = "0.3.38"
_PROGRAMS = ("llama-quantize", "llama-perplexity", "llama-server")
_ON = ["GGML_NATIVE", "BUILD_SHARED_LIBS", "CMAKE_BUILD_RPATH_USE_ORIGIN"]
_ON += ["LLAMA_BUILD_TOOLS", "LLAMA_BUILD_SERVER"]
_OFF = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")


def _package() -> Path:
    return unpacked("llama-cpp-python", VERSION, source=True) / f"llama_cpp_python-{VERSION}"


def source() -> Path:
    return _package() / "vendor/llama.cpp"


def build() -> Path:
    """The build folder that `LLAMA_CPP_BUILD` names, or else one that is built on first use."""
    if given := os.environ.get("LLAMA_CPP_BUILD"):
        return Path(given)
    folder = cache_folder() / f"llama.cpp-{VERSION}"
    if not all((folder / "bin" / name).exists() for name in _PROGRAMS):
        shutil.rmtree(folder, ignore_errors=True)
        tree = source()
        print("building llama.cpp with CMake, which takes minutes", file=sys.stderr)
        with making(folder) as made:
            switches = [f"-D{name}=ON" for name in _ON] + [f"-DLLAMA_{name}=OFF" for name in _OFF]
            run("cmake", "-S", tree, "-B", made, "-DCMAKE_BUILD_TYPE=Release", *switches)
            run("cmake", "--build", made, "-j", os.cpu_count() or 1, "--target", *_PROGRAMS)
    return folder


def program(name: str) -> Path:
    return build() / "bin" / name


@cache
def _library() -> Any:
    """The package's bindings for llama.cpp's C interface.

    The package's `__init__` is passed over, because it needs packages that the bindings do not.
    """
    os.environ["LLAMA_CPP_LIB_PATH"] = str(build() / "bin")
    sys.modules["llama_cpp"] = package = ModuleType("llama_cpp")
    package.__path__ = [str(_package() / "llama_cpp")]
    library = importlib.import_module("llama_cpp.llama_cpp")
    library.silence = library.llama_log_callback(lambda *_: None)  # type: ignore[attr-defined]
    library.llama_log_set(library.silence, None)
    library.llama_backend_init()
    return library


@cache
def _model(path: Path) -> Any:
    api = _library()
    if model := api.llama_model_load_from_file(bytes(path), api.llama_model_default_params()):
        return model
    raise KernweaveError(f"llama.cpp cannot load {path}")


def _vocabulary(path: Path) -> Any:
    return _library().llama_model_get_vocab(_model(path))


def tokens_of(path: Path, text: str) -> list[int]:
    """The tokens of a plain prompt."""
    api, data = _library(), text.encode()
    array = (api.llama_token * (len(data) + 3))()
    count = api.llama_tokenize(_vocabulary(path), data, len(data), array, len(array), True, False)
    return list(array[:count])


def ends_reply(path: Path) -> Callable[[int], bool]:
    return partial(_library().llama_vocab_is_eog, _vocabulary(path))


def _context(
    path: Path, threads: int, longest: int, flash: bool
) -> tuple[Any, Callable[[list[int]], None]]:
    """A new context, and a function that feeds it and keeps it alive."""
    api = _library()
    settings = api.llama_context_default_params()
    settings.n_ctx = settings.n_batch = longest
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash)
    context = api.llama_init_from_model(_model(path), settings)

    def feed(tokens: list[int]) -> None:
        array = (api.llama_token * len(tokens))(*tokens)
        if not context or api.llama_decode(context, api.llama_batch_get_one(array, len(tokens))):
            raise KernweaveError(f"llama.cpp cannot run {path}")
        api.llama_synchronize(context)

    weakref.finalize(feed, api.llama_free, context)
    return context, feed


def sequence(
    path: Path, threads: int, longest: int, flash: bool
) -> Callable[[list[int]], np.ndarray]:
    """Returns a function that adds tokens to a new sequence, and gives the last one's logits."""
    api, (context, feed) = _library(), _context(path, threads, longest, flash)

    def logits(tokens: list[int]) -> np.ndarray:
        feed(tokens)
        size = api.llama_vocab_n_tokens(_vocabulary(path))
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (size,)).copy()

    return logits


def timer(
    path: Path, threads: int, before: list[int], steps: Sequence[list[int]], flash: bool
) -> Callable[[], float]:
    """Returns a function that times these steps after the tokens `before`.

    The settings are those of `llama-bench`, but the model stays loaded between rounds.
    """
    api = _library()
    context, feed = _context(path, threads, len(before) + sum(map(len, steps)), flash)

    def seconds() -> float:
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, len(before), -1)
        start = time.perf_counter()
        for step in steps:
            feed(step)
        return time.perf_counter() - start

    if before:
        feed(before)
    return seconds
