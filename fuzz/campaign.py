"""Gives files to one reader, counts the outcomes and keeps what it mishandles."""

from __future__ import annotations

import faulthandler
import hashlib
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from fuzz.compiling import CHILD_SECONDS, Models, NativeFault
from fuzz.mutators import Files
from fuzz.readers import Reader, written
from kernweave.support.errors import KernweaveError

SECONDS = 10  # of processor time, for one file


class Hang(BaseException):
    """Not an Exception, so that no reader takes it for the file's fault."""


def _interrupt(*_: Any) -> NoReturn:
    raise Hang(f"more than {SECONDS} s")


def digest_of(files: Files) -> str:
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def _kind_of(fault: BaseException, digest: str) -> str:
    """Faults of one type from one line are taken to be one finding."""
    frames = [x for x in traceback.extract_tb(fault.__traceback__) if "kernweave" in x.filename]
    if isinstance(fault, NativeFault) or not frames:
        return f"{type(fault).__name__}-{digest}"
    return f"{type(fault).__name__}-{Path(frames[-1].filename).stem}-{frames[-1].lineno}"


class Campaign:
    """The file being read lies in `folder`/current, where it outlasts a crash of the process."""

    def __init__(self, reader: Reader, folder: Path, native_share: float) -> None:
        self._reader, self.folder, self._models = reader, folder, Models(native_share)
        self._counts = Counter[str]()
        (folder / "current").mkdir(parents=True, exist_ok=True)
        signal.signal(signal.SIGPROF, _interrupt)

    @property
    def runs(self) -> int:
        return self._counts.total()

    @property
    def findings(self) -> int:
        return self._counts["findings"]

    def summary(self) -> str:
        counts = self._counts + self._models.counts
        names = "accepted", "refused", "findings", "native"
        return f"{self.runs} files: " + ", ".join(f"{counts[name]} {name}" for name in names)

    def _keep(self, files: Files, fault: BaseException) -> None:
        folder = self.folder / _kind_of(fault, digest_of(files))
        if not folder.exists():
            folder.mkdir()
            print(f"finding: {written(files, folder)}", file=sys.stderr)
            traceback.print_exception(fault, limit=-6, chain=False)

    def read(self, files: Files) -> None:
        path = written(files, self.folder / "current")
        # Native code takes no Python signal, so a hang there ends the process.
        faulthandler.dump_traceback_later(6 * SECONDS + CHILD_SECONDS, exit=True)
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, SECONDS)
                self._reader.read(path, self._models)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            self._counts["accepted"] += 1
        except KernweaveError:
            self._counts["refused"] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as fault:  # a panic in a Rust library is no Exception
            self._counts["findings"] += 1
            self._keep(files, fault)
        faulthandler.cancel_dump_traceback_later()
