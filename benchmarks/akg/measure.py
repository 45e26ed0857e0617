"""Every figure of one kernel."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import platformdirs

import kernweave
from benchmarks.akg.inputs import make_inputs
from benchmarks.akg.kernel import PRODUCTS, Kernel
from benchmarks.akg.limits import Peaks, moved_bytes, multiply_adds, operations
from benchmarks.akg.reference import evaluate
from benchmarks.akg.torch_source import works_on_pairs
from kernweave.support.difference import relative_error
from kernweave.support.errors import KernweaveError
from kernweave.timing.race import Entrant, Estimate, Processes, race

OURS, NUMPY, NATIVE, PLAIN = "kernweave", "numpy", "torch_native", "torch_plain"
NUMPY_ROUNDS = 2  # one of its calls can take seconds
_PIECE = 1 << 18
_SMALL_PRODUCT = 10**8  # multiply-adds


@dataclass(frozen=True)
class Figures:
    name: str
    has_product: bool
    moved_bytes: int
    operations: int
    torch_form: str  # how PyTorch's faster version departs from the declared types
    torch_version: str
    seconds: dict[str, Estimate]  # of "kernweave", "torch" and "numpy"
    over_torch: Estimate
    over_numpy: Estimate
    round_seconds: dict[str, list[float]]
    errors: dict[str, float]  # relative L2, against the reference

    @property
    def bytes_per_second(self) -> float:
        return self.moved_bytes / self.seconds[OURS].median

    def share_of_limit(self, peaks: Peaks) -> tuple[str, float]:
        """Returns the limit that applies, and Kernweave's speed as a share of it."""
        name, seconds = peaks.limit(self.moved_bytes, self.operations)
        return name, seconds / self.seconds[OURS].median


def _torch_forms(kernel: Kernel) -> dict[str, str]:
    """The versions worth racing, with what each changes. PyTorch is credited with the faster."""
    halves = [x for x in kernel.ops if x.name in PRODUCTS and x.operands[0].dtype == np.float16]
    forms = {NATIVE: ""}
    if works_on_pairs(kernel):
        forms[PLAIN] = "complex as pairs"
    elif halves:
        forms[PLAIN] = "float32 product"
        features = llvm.get_host_cpu_features()
        has_halves = any(features.get(name) for name in ("avx512fp16", "amx-fp16", "fullfp16"))
        # Emulated, a large float16 product is from 2 to 30 times slower: up to a minute a call.
        if not has_halves and max(map(multiply_adds, halves)) > _SMALL_PRODUCT:
            del forms[NATIVE]
    if any(x.dtype == np.uint32 for x in kernel.tensors()):
        return {name: f"{form}, uint32 as int32".lstrip(", ") for name, form in forms.items()}
    return forms


def _environment(threads: int) -> dict[str, str]:
    root, cache = Path(__file__).parents[2], platformdirs.user_cache_dir("kernweave-benchmarks")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": str(threads),
        "TORCHINDUCTOR_CACHE_DIR": str(Path(cache, "inductor")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # no compiler workers to outlive the process
        # NumPy asks for huge pages for large arrays, so PyTorch should have them too.
        "THP_MEM_ALLOC_ENABLE": "1",
        # glibc keeps what is freed, as the allocators recommended for PyTorch do. Otherwise an
        # engine is timed on its page faults, whose number depends on the kernels before.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    }


def output_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst relative error of any piece, which is stricter than the whole's, and quicker."""
    if expected.dtype.kind in "cu" and found.nbytes == expected.nbytes:
        found = found.ravel().view(expected.dtype).reshape(expected.shape)  # from pairs or int32
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(found, expected) else math.inf
    count = expected.size // _PIECE + 1
    got, want = (np.array_split(x.ravel().view(x.real.dtype), count) for x in (found, expected))
    pairs = zip(got, want, strict=True)
    return max((relative_error(a, b) for a, b in pairs if a.tobytes() != b.tobytes()), default=0.0)


def tolerance(kernel: Kernel) -> float:
    """AKG's own for float16: inductor keeps intermediates in float32, unrounded."""
    return 5e-3 if any(x.dtype == np.float16 for x in kernel.tensors()) else 1e-4


def measure(
    path: Path,
    threads: int,
    rounds: int,
    processes: Processes,
    progress: Callable[[str, int, int], None],
) -> Figures:
    kernel = Kernel.read(path)
    feeds, forms, environment = make_inputs(kernel), _torch_forms(kernel), _environment(threads)
    assigned = [x.name for x in kernel.assigned]
    with tempfile.TemporaryDirectory(prefix="kernweave-") as folder:
        ours = Entrant(OURS, Path(folder, "kernel.kw"), threads, {}, assigned, environment)
        progress("compiling", 0, 1)
        kernweave.compile(path, threads=threads).save(ours.model)
        entrants = {OURS: ours} | {
            name: replace(ours, engine=f"benchmarks.akg.engines:{name}", model=path)
            for name in (*forms, NUMPY)
        }
        blas = {**environment, "OPENBLAS_NUM_THREADS": str(threads)}
        entrants[NUMPY] = replace(entrants[NUMPY], environment=blas, most_rounds=NUMPY_ROUNDS)
        results = race(entrants, feeds, rounds, progress, processes)

    progress("checking", 0, 1)
    outputs, updated = evaluate(kernel, feeds)
    errors = {}
    for name, result in results.items():
        produced = kernel.outputs if name == OURS else kernel.real_outputs
        expected = [*(outputs[x.name] for x in produced), *updated.values()]
        errors[name] = max(starmap(output_error, zip(result.outputs, expected, strict=True)))
        if not errors[name] <= tolerance(kernel):
            raise KernweaveError(f"{name} differs from the reference by {errors[name]:.1e}")

    best = min(forms, key=lambda name: results[OURS].speed_over(results[name]).median)
    shown = {OURS: results[OURS], "torch": results[best], NUMPY: results[NUMPY]}
    return Figures(
        name=path.stem,
        has_product=any(op.name in PRODUCTS for op in kernel.ops),
        moved_bytes=moved_bytes(kernel),
        operations=operations(kernel),
        torch_form=forms[best],
        torch_version=results[best].version,
        seconds={name: result.seconds for name, result in shown.items()},
        over_torch=results[OURS].speed_over(results[best]),
        over_numpy=results[OURS].speed_over(results[NUMPY]),
        round_seconds={name: result.rounds for name, result in results.items()},
        errors=errors,
    )
