"""The sizes that result when open sizes broadcast against each other.

A model is converted in one of two ways. The first requires such sizes to be equal, which is true of
nearly every call and gives the best kernels. The second lets a size of 1 stretch to any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from kernweave.contract.symbolic import (
    Dim,
    Symbol,
    as_atom,
    is_nonnegative,
    maximum,
    minimum,
    substitute,
    symbols_of,
    terms_of,
)

# A size that is provably above 1 from one of these values of its symbol on is tried below it.
_TRIED_BELOW = (2, 8, 128)


@functools.lru_cache(maxsize=1 << 10)
def may_stretch(size: Dim, other: Dim) -> bool:
    """Returns False if it can be proved that an open `size` is 1 only when `other` is 1 too."""
    if isinstance(size, int) or other in (size, 1) or is_nonnegative(size - 2):
        return False
    common = math.gcd(*(factor for atoms, factor in terms_of(size) if atoms))
    if sum(factor for atoms, factor in terms_of(size - 1) if not atoms) % common:
        return False
    symbol, *others = symbols_of(size)
    for end in () if others or symbol.signed else _TRIED_BELOW:
        if is_nonnegative(substitute(size, {symbol: symbol.expr + end}) - 2):
            ones = (n for n in range(end) if substitute(size, {symbol: n}) == 1)
            return any(substitute(other, {symbol: n}) != 1 for n in ones)
    return True


def _is_plain(size: Dim) -> bool:
    return isinstance(size, int) or isinstance(as_atom(size), Symbol)


@dataclass
class Broadcasting:
    """One conversion's choice and findings, which all its builders and attempts share."""

    stretches: bool = False  # whether an open size of 1 may grow, rather than having to match
    assumed_equal: bool = False  # whether a size that could grow was required to match
    copies_zero: bool = False  # whether a Reshape's computed 0 may stand for its input's size
    # Joint sizes that every call needs to equal a simpler size. A later attempt takes that one.
    settled: dict[Dim, Dim] = field(default_factory=dict)
    _members: dict[Dim, frozenset[Dim]] = field(default_factory=dict)  # of each joint size

    def _members_of(self, size: Dim) -> frozenset[Dim]:
        return self._members.get(size) or frozenset([size])

    def joint(self, sizes: Collection[Dim]) -> Dim:
        """Returns the size that these broadcast to, provided that they do.

        The formula is over the sizes that were first joined, so it does not grow when a joint size
        meets one of its own members again, as it does in every layer of a network.
        """
        sizes = [size for size in sizes if size != 1] or [1]
        for size in sizes:
            if not any(may_stretch(size, other) for other in sizes):
                return size
        members = frozenset[Dim]().union(*map(self._members_of, sizes))
        ordered = sorted(members, key=str)
        most, least = functools.reduce(maximum, ordered), functools.reduce(minimum, ordered)
        size = minimum(most, most * least)  # the largest, unless one is 0
        if size not in members:
            self._members[size] = members
        return self.settled.get(size, size)

    def shown(self, size: Dim) -> str:
        """Returns a size as a message shows it, which for a joint size is not its long formula."""
        names = sorted(map(str, self._members_of(size)))
        return f"joint({', '.join(names)})" if names[1:] else names[0]

    def is_about_joint_size(self, left: Dim, right: Dim) -> bool:
        """Tells whether an equation may hold because one of its symbols is 1."""
        if not self._members or (_is_plain(left) and _is_plain(right)):
            return False
        used = symbols_of(left - right)
        return any(symbols_of(size) <= used for size in self._members)

    def settle(self, left: Dim, right: Dim) -> None:
        """Notes that two sizes are equal in every call."""
        for size, simpler in ((left, right), (right, left)):
            if self._members_of(simpler) < self._members_of(size):
                self.settled.setdefault(size, simpler)
