"""Lists the assembly of a program's kernels. A function that several share is listed once."""

from __future__ import annotations

import re

from kernweave.backend.codegen import Modules
from kernweave.backend.emit import Progress
from kernweave.plan.program import Planned
from kernweave.reports.explain.report import Listing

# Directives that only the assembler, the linker and the unwinder have a use for.
_BOOKKEEPING = re.compile(
    r"^(\t\.(cfi_|file|globl|p2align|prefalign|section|size|text|type|att_syntax)|\.Lfunc_end).*\n",
    re.MULTILINE,
)


def list_code(plan: Planned, progress: Progress) -> tuple[list[Listing], list[list[int]]]:
    """Returns the listings, and for each step the numbers of its function and those it calls."""
    modules = Modules(plan.target)
    roots = [modules.add(step.kernel.function) for step in plan.steps]
    listings = []
    for symbol in modules.texts:
        listings.append(Listing(symbol, _BOOKKEEPING.sub("", modules.assembly(symbol))))
        progress("Listing code", len(listings), len(modules.texts))
    places = {symbol: place for place, symbol in enumerate(modules.texts)}
    reached = (dict.fromkeys(modules.reached_from(root)) for root in roots)
    return listings, [[places[symbol] for symbol in symbols] for symbols in reached]
