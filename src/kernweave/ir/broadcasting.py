"""How a graph treats open sizes that broadcast against each other."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Broadcasting:
    """One conversion's choice and finding, which all its builders share."""

    stretches: bool = False  # whether an open size of 1 may grow, rather than having to match
    assumed_equal: bool = False  # whether a size that could grow was required to match
