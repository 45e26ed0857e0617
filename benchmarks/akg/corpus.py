"""Which of a folder's kernels are large enough to time."""

from __future__ import annotations

from pathlib import Path

from benchmarks import SHARED
from benchmarks.akg.kernel import Kernel, description_files
from kernweave.support.errors import KernweaveError

CORPUS = SHARED / "corpus" / "akg"
LEAST_ELEMENTS = 100_000


def _is_large(path: Path) -> bool:
    try:
        return max(x.size for x in Kernel.read(path).tensors()) >= LEAST_ELEMENTS
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise KernweaveError(f"{path} is not a kernel description: {error!r}") from None


def large_kernels(corpus: Path, only: list[str] | None) -> list[Path]:
    named = [x for x in description_files(corpus) if any(part in x.name for part in only or [""])]
    if chosen := list(filter(_is_large, named)):
        return chosen
    matching = f" with {' or '.join(map(repr, only))} in its name" if only else ""
    raise KernweaveError(f"{corpus} has no kernel of {LEAST_ELEMENTS:,} elements or more{matching}")
