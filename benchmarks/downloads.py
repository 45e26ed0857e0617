"""Packages that the benchmarks fetch with pip and unpack, but do not install."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from kernweave.support.errors import KernweaveError


def cache_folder() -> Path:
    return platformdirs.user_cache_path("kernweave-benchmarks", ensure_exists=True)


def run(*command: str | int | Path) -> str:
    """Runs a program and returns its output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, errors="replace")
    except OSError as error:
        raise KernweaveError(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode:
        raise KernweaveError(f"{' '.join(words)} failed: {done.stderr.strip()[-500:]}")
    return done.stdout


@contextmanager
def making(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` on success, so that the cache holds no partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder, path.name)
        Path(folder, path.name).rename(path)


def unpacked(name: str, version: str, *, source: bool = False) -> Path:
    """The cached folder that holds a package's wheel, or its source package."""
    folder = cache_folder() / "packages" / f"{name}-{version}"
    if not folder.exists():
        print(f"fetching {name} {version}", file=sys.stderr)
        with making(folder) as made:
            kind = "--no-binary" if source else "--only-binary"
            pip = [sys.executable, "-m", "pip", "download", "--no-deps"]
            run(*pip, kind, name, "--dest", made.parent, f"{name}=={version}")
            (archive,) = made.parent.iterdir()
            if source:
                shutil.unpack_archive(archive, made, filter="data")
            else:
                shutil.unpack_archive(archive, made, "zip")
    return folder
