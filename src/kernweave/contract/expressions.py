"""Integer expressions over run-time sizes and loop indices.

An expression is a polynomial whose atoms are symbols, floor divisions, minima and maxima. It is
kept in one canonical form, so `==` means "the same expression", and a constant is a plain `int`.
There is no remainder atom: `x % d` is `x - d * (x // d)`, which lets the pieces of a split index
cancel by ordinary arithmetic when a reshape is folded into an address.

An expression is a graph, whose atoms are shared. Work on it must not grow with the length that it
would have if it were written out, so all walks over long atoms go through `formula_graph`.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

from kernweave.contract.formula_graph import remembered
from kernweave.support.limits import MOST_SIZE_FACTORS, check_limit

# A proof tries both operands of each minimum and maximum, so its cost doubles with every one.
_MOST_SPLITS = 6
_LONGEST_KEY = 1 << 12  # characters; a digest stands for the rest
_DEEPEST_SHORT = 16  # calls within one another that are still walked by recursion
_LONGEST_TEXT = 1 << 10  # characters of a formula that is printed in full
_LARGEST_JOINED = 1 << 40  # divisor of two divisions that become one, which must not overflow


class Atom:
    """A factor of a term. Two atoms are equal if their `key` texts are."""

    key: str
    operands: tuple[Dim, ...] = ()
    symbols: frozenset[Symbol]
    degree = 1  # the most symbols that its value can be a product of
    depth = 0  # how many calls deep its deepest symbol lies
    nesting = 0  # the same for its deepest index
    _expr: Expr | None = None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        if self._expr is None:
            self._expr = Expr((((self,), 1),))
        return self._expr


class Symbol(Atom):
    """A named integer: a size (0 or more), an index (below `extent`), or any `signed` value."""

    def __init__(self, name: str, extent: Dim | None = None, signed: bool = False) -> None:
        self.name, self.extent, self.signed = name, extent, signed
        suffix = "~" * signed if extent is None else f"<{_key(extent)}>"
        self.key = _shortened_key(f"{name!r}{suffix}")
        self.symbols = frozenset([self])

    def __str__(self) -> str:
        return self.name


class Call(Atom):
    """`//`, `min` or `max` of two expressions that could not be simplified.

    A call is *long* if it is deep or its key had to be shortened, and then so is every call that
    uses it. The others are small enough to walk by recursion.
    """

    def __init__(self, function: str, left: Dim, right: Dim) -> None:
        self.function, self.operands = function, (left, right)
        self.key = _shortened_key(f"{function}({_key(left)},{_key(right)})")
        self.depth = 1 + max((atom.depth for atom in _atoms(left) | _atoms(right)), default=0)
        self.is_long = len(self.key) > _LONGEST_KEY or self.depth > _DEEPEST_SHORT
        self.inner = tuple(dict.fromkeys((*long_calls(left), *long_calls(right))))
        self.facts: dict[Hashable, Any] = {}
        self.symbols = symbols_of(left) | symbols_of(right)
        self.degree = max(degree(left), 0 if function == "//" else degree(right))
        check_limit(self.degree, MOST_SIZE_FACTORS, "a size's formula has {} factors")
        if _has_index(self):
            self.nesting = 1 + nesting(self.operands)

    def __str__(self) -> str:
        return _call_text(self)


Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


class Expr:
    """A polynomial that is not a constant. Its terms are sorted, highest degree first."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        sets = [atom.symbols for atoms, _ in terms for atom in atoms]
        self.symbols: frozenset[Symbol] = sets[0].union(*sets[1:]) if sets[1:] else sets[0]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        return self if isinstance(other, int) and not other else _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if isinstance(other, int) and other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        text = ""
        for atoms, factor in self.terms:
            parts = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
            text += (" - " if factor < 0 else " + ") + "*".join([*parts, *map(str, atoms)])
        text = text[3:] if text[1] == "+" else "-" + text[3:]
        return text if as_atom(self) else _shortened_text(text, self.symbols)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _key(value: Dim) -> str:
    return "+".join(f"{c}" + "".join("*" + a.key for a in atoms) for atoms, c in terms_of(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _shortened_key(key: str) -> str:
    """Keeps the start of a long key, which decides the order of atoms."""
    return key if len(key) <= _LONGEST_KEY else key[:_LONGEST_KEY] + _digest(key)


def _shortened_text(text: str, symbols: Iterable[Symbol]) -> str:
    """Writes a formula that is too long to read as a function of its symbols."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"formula_{_digest(text)[:8]}({', '.join(sorted(map(str, symbols)))})"


@remembered
def _call_text(call: Call) -> str:
    left, right = call.operands
    if call.function == "//":
        return _shortened_text(f"({_bracketed(left)}//{_bracketed(right)})", call.symbols)
    return _shortened_text(f"{call.function}({left}, {right})", call.symbols)


def _bracketed(value: Dim) -> str:
    return str(value) if isinstance(value, int) or as_atom(value) else f"({value})"


def collected(terms: Iterable[Term]) -> Dim:
    """Adds up like terms, and returns the sum in canonical form."""
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    kept = sorted((t for t in total.items() if t[1]), key=lambda t: (-len(t[0]), t[0]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return Expr(tuple(kept))


# Equal layers repeat the same few sums and products of sizes.
@lru_cache(maxsize=1 << 14)
def _add(left: Expr, right: Dim) -> Dim:
    return collected((*left.terms, *terms_of(right)))


@lru_cache(maxsize=1 << 14)
def _multiply(left: Expr, right: Dim) -> Dim:
    if isinstance(right, Expr):  # squaring a size again and again doubles its degree
        factors = (
            len(left.terms) * len(right.terms) * (len(left.terms[0][0]) + len(right.terms[0][0]))
        )
        check_limit(factors, MOST_SIZE_FACTORS, "a size's formula has {} factors")
    pairs = itertools.product(left.terms, terms_of(right))
    return collected((tuple(sorted(a + b)), x * y) for (a, x), (b, y) in pairs)


@lru_cache(maxsize=1 << 12)
def _sum(expressions: tuple[Expr, ...], number: int) -> Dim:
    return collected([*(term for x in expressions for term in x.terms), ((), number)])


def terms_of(value: Dim) -> tuple[Term, ...]:
    return value.terms if isinstance(value, Expr) else (((), int(value)),)


def symbols_of(value: Dim) -> frozenset[Symbol]:
    return value.symbols if isinstance(value, Expr) else frozenset()


def as_atom(value: Dim) -> Atom | None:
    """Returns the atom that `value` consists of, or None if it is anything more."""
    (atoms, factor), *rest = terms_of(value)
    return atoms[0] if not rest and factor == 1 and len(atoms) == 1 else None


def long_calls(value: Dim) -> list[Call]:
    """Returns the long calls among the expression's own atoms."""
    return [a for atoms, _ in terms_of(value) for a in atoms if isinstance(a, Call) and a.is_long]


def nesting(values: Iterable[Dim]) -> int:
    """Returns how deeply divisions of indices are nested."""
    return max((atom.nesting for value in values for atom in _atoms(value)), default=0)


def degree(value: Dim) -> int:
    """Returns the most symbols that a term can be a product of, counting those within calls."""
    return max(sum(atom.degree for atom in atoms) for atoms, _ in terms_of(value))


def product(values: Iterable[Dim]) -> Dim:
    return math.prod(values)


def total(values: Iterable[Dim]) -> Dim:
    number, expressions = 0, []
    for value in values:
        if isinstance(value, Expr):
            expressions.append(value)
        else:
            number += int(value)
    if len(expressions) < 2:
        return expressions[0] + number if expressions else number
    return _sum(tuple(expressions), number)


def ceil_div(numerator: Dim, denominator: Dim) -> Dim:
    return floor_div(numerator + denominator - 1, denominator)


def _has_index(atom: Atom) -> bool:
    return any(symbol.extent is not None for symbol in atom.symbols)


def _bound(value: Dim, upper: bool) -> Dim | None:
    """Returns a bound of `value` over all values of its indices, in terms of sizes alone."""
    if all(symbol.extent is None for symbol in symbols_of(value)):
        return value
    result: Dim = 0
    for atoms, factor in terms_of(value):
        term: Dim = factor
        if any(map(_has_index, atoms)) and len(atoms) > 1 and not all(map(_is_natural, atoms)):
            return None
        for atom in atoms:
            limit = _atom_bound(atom, upper == (factor > 0))
            if limit is None:
                return None
            term = term * limit
        result = result + term
    return result


def _atom_bound(atom: Atom, upper: bool) -> Dim | None:
    if not _has_index(atom):
        return atom.expr
    if isinstance(atom, Symbol):
        assert atom.extent is not None
        return atom.extent - 1 if upper else 0
    assert isinstance(atom, Call)
    if atom.function == "//" and any(map(_has_index, _atoms(atom.operands[1]))):
        return None  # a quotient does not rise with its divisor
    left, right = (_bound(operand, upper) for operand in atom.operands)
    return None if left is None or right is None else FUNCTIONS[atom.function](left, right)


def _is_natural(atom: Atom) -> bool:
    """Whether the atom is provably 0 or more."""
    if isinstance(atom, Symbol):
        return not atom.signed
    assert isinstance(atom, Call)
    return _is_natural_call(atom)


@remembered
def _is_natural_call(call: Call) -> bool:
    if call.function == "//":
        return is_nonnegative(call.operands[0])
    return (any if call.function == "max" else all)(map(is_nonnegative, call.operands))


def is_nonnegative(value: Dim) -> bool:
    """Whether `value >= 0` can be proved for all values of the symbols."""
    return value >= 0 if isinstance(value, int) else _proves_nonnegative(value, _MOST_SPLITS)


@lru_cache(maxsize=1 << 14)
def _proves_nonnegative(value: Dim, splits: int) -> bool:
    """Tries the proof, splitting at most `splits` minima and maxima into cases."""
    lowest = _bound(value, upper=False)
    if lowest is None:
        return False
    if all(c >= 0 and all(map(_is_natural, atoms)) for atoms, c in terms_of(lowest)):
        return True
    for atoms, factor in terms_of(lowest):
        atom = atoms[0] if len(atoms) == 1 else None
        if splits and isinstance(atom, Call) and atom.function != "//":
            cases = (lowest + factor * (operand - atom.expr) for operand in atom.operands)
            either_suffices = (atom.function == "max") == (factor > 0)
            proofs = (_proves_nonnegative(case, splits - 1) for case in cases)
            return any(proofs) if either_suffices else all(proofs)
    return False


def _extreme(function: str, left: Dim, right: Dim) -> Dim:
    """Returns the "min" or "max" of two expressions of which neither is always the greater."""
    for bound, other in ((left, right), (right, left)):
        # Two constant bounds become one: max(max(n - 2, 0) - 2, 0) is max(n - 4, 0).
        (atoms, _), *_ = terms_of(other)
        inner = atoms[0] if isinstance(bound, int) and atoms else None
        if isinstance(inner, Call) and inner.function == function:
            shift = other - inner.expr
            for limit, rest in (inner.operands, inner.operands[::-1]):
                if isinstance(shift, int) and isinstance(limit, int):
                    join = FUNCTIONS[function]
                    return join(rest + shift, join(limit + shift, bound))
    return Call(function, *sorted((left, right), key=_key)).expr


def minimum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(right - left):
        return left
    if is_nonnegative(left - right):
        return right
    return _extreme("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(right - left):
        return right
    if is_nonnegative(left - right):
        return left
    return _extreme("max", left, right)


def clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(value, low), high)


def at_least(left: Dim, right: Dim) -> Dim:
    """Returns an expression that is 1 where `left >= right`, and otherwise 0."""
    return clamp(left - right + 1, 0, 1)


def _divide(numerator: Dim, denominator: Dim) -> tuple[Dim, Dim]:
    """Divides polynomials. Returns the quotient, and a remainder with no term left to divide."""
    lead_atoms, lead = terms_of(denominator)[0]
    quotient: Dim = 0
    while True:
        for atoms, factor in terms_of(numerator):
            remaining = list(atoms)
            for atom in lead_atoms:
                if atom in remaining:
                    remaining.remove(atom)
            whole = factor % lead == 0 or (not atoms and isinstance(denominator, int))
            if len(remaining) + len(lead_atoms) == len(atoms) and whole and factor // lead:
                step = collected([(tuple(remaining), factor // lead)])
                quotient, numerator = quotient + step, numerator - step * denominator
                break
        else:
            return quotient, numerator


def _atoms(value: Dim) -> set[Atom]:
    return {atom for atoms, _ in terms_of(value) for atom in atoms}


@lru_cache(maxsize=1 << 14)
def floor_div(numerator: Dim, denominator: Dim) -> Dim:
    """Returns `numerator // denominator`, simplified. A denominator of 0 divides like 1.

    The denominator must not be negative.
    """
    if denominator in (0, 1):
        return numerator
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator // denominator
    assert isinstance(denominator, Expr) or denominator > 0
    quotient, rest = _divide(numerator, denominator)
    if rest in (0, -1):
        return quotient + rest
    if is_nonnegative(rest) and is_nonnegative(denominator - 1 - rest):
        return quotient
    # A division of a division becomes one: (a // b + c) // d is (a + c*b) // (b*d).
    for atoms, factor in terms_of(rest):
        inner = atoms[0] if len(atoms) == 1 and factor == 1 else None
        if isinstance(inner, Call) and inner.function == "//":
            top, bottom = inner.operands
            if is_nonnegative(bottom - 1) or _has_index(inner):
                others, joined = rest - inner.expr, bottom * denominator
                if isinstance(others, int) and terms_of(joined)[0][1] <= _LARGEST_JOINED:
                    return quotient + (top + others * bottom) // joined
    if isinstance(denominator, int):
        # Dividing in two steps often drops the low part: (16*j + lane) // 64 is j // 4.
        factors = {math.gcd(factor, denominator) for atoms, factor in terms_of(rest) if atoms}
        for common in sorted(factors - {1}, reverse=True):
            reduced = floor_div(rest, common)
            if _atoms(reduced) <= _atoms(rest):
                return quotient + floor_div(reduced, denominator // common)
    return quotient + Call("//", rest, denominator).expr


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {"//": floor_div, "min": minimum, "max": maximum}
