"""The threads on which `run_async` makes its calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from kernweave.runtime.threads import thread_count


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """Returns the threads of this process. A forked child lacks its parent's."""
    return ThreadPoolExecutor(max(thread_count(None), 2), "kernweave run_async")


def run_in_background(
    run: Callable[[], list[Any]], report: Callable[[list[Any], str], object]
) -> None:
    """Has another thread call `report` with the results and "", or with none and a message."""

    def work() -> None:
        try:
            results, message = run(), ""
        except Exception as error:
            results, message = [], str(error) or repr(error)
        try:
            report(results, message)
        except Exception:  # Nobody waits for this thread, so the error would be lost.
            sys.excepthook(*sys.exc_info())

    _executor(os.getpid()).submit(work)
