"""What the differential test's two comparisons share."""

from typing import NamedTuple

import kernweave

BOTH, NO_ORACLE = "agrees with both", "no oracle runs it"
FAILED, EXPLAINED = "FAILED", "explained"


class Verdict(NamedTuple):
    seed: int
    outcome: str
    detail: str = ""
    features: tuple = ()  # what happened in the calls that were compared


def compiled_ahead(model, threads):
    """The compiled model, as a function of the feeds."""
    compiled = kernweave.compile(model, threads=threads)
    assert not compiled.compiles_at_calls, "it compiles at a call"
    return compiled.run
