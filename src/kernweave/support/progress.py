"""The progress bar on standard error, for the commands and for compiles that Python starts."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeAlias

from kernweave.support.printable import printable

Progress: TypeAlias = Callable[[str, int, int], None]  # stage, done, total

_QUIET_SECONDS = 1.0  # A compile that is quicker than this shows nothing.


def _on_terminal() -> bool:
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


class _Bar:
    """Draws only when it is told of progress: a refresh thread would disturb what is timed."""

    def __init__(self, is_due: bool) -> None:
        self.owner = os.getpid(), threading.get_ident()
        self._is_due, self._is_closed, self._lock = is_due, False, threading.RLock()
        self._latest = "Reading the model", 0, 1
        self._drawn: Any = None

    def report(self, stage: str, done: int, total: int) -> None:
        self._latest = stage, done, total
        if self._is_due:
            self.show()

    def show(self) -> None:
        if os.getpid() != self.owner[0]:  # A forked child leaves the terminal to its parent.
            return
        with self._lock, suppress(OSError):
            if self._is_closed:
                return
            self._is_due = True
            if self._drawn is None:
                self._start()
            (stage, done, total), (task,) = self._latest, self._drawn.task_ids
            fields = {"description": printable(stage), "completed": done, "total": total}
            self._drawn.update(task, **fields, visible=True, refresh=True)

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        self._drawn = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._drawn.add_task("", visible=False)
        self._drawn.start()

    def close(self) -> None:
        if os.getpid() == self.owner[0]:
            with self._lock, suppress(OSError):
                self._is_closed = True
                if self._drawn is not None:
                    self._drawn.stop()


_open_bar: dict[int, _Bar] = {}  # by process, since a terminal has room for one


@contextmanager
def progress_bar(quiet_seconds: float = 0) -> Iterator[Progress]:
    """Yields a function that takes (stage, done, total), and draws a bar if on a terminal.

    A use within another shares its bar. While one thread has the bar, the others have none.
    """
    new = _Bar(is_due=not quiet_seconds)
    bar = _open_bar.setdefault(os.getpid(), new) if _on_terminal() else None
    if bar is not new:
        yield bar.report if bar and bar.owner == new.owner else lambda stage, done, total: None
        return
    timer = threading.Timer(quiet_seconds, new.show)  # A stage may report nothing for seconds.
    try:
        if quiet_seconds:
            with suppress(RuntimeError):  # The system cannot start a thread.
                timer.start()
        yield new.report
    finally:
        timer.cancel()
        _open_bar.pop(new.owner[0])
        new.close()


def compile_progress() -> AbstractContextManager[Progress]:
    """Returns a `progress_bar` that appears once a compile has taken a second."""
    return progress_bar(_QUIET_SECONDS)
