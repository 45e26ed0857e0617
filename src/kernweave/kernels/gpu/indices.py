"""Indices in 32 bits, which is what a GPU computes in. The host works out all plain sizes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.contract.symbolic import Atom, Dim, Shape, symbols_of, terms_of, unravel
from kernweave.loopir.function import I32, I64, Operand, Value
from kernweave.loopir.grid import GridFunction
from kernweave.loopir.indices import Indices


def _is_size(index: Dim) -> bool:
    """Returns whether an index depends only on the model's sizes, and on no loop or thread."""
    return all(symbol.extent is None for symbol in symbols_of(index))


class GridIndices(Indices):
    """The indices of a GPU kernel. Each size that they need becomes a parameter of the kernel."""

    f: GridFunction
    word = I32

    def __init__(self, f: GridFunction, status: Value, lanes: int) -> None:
        super().__init__(f, status, (), lanes)
        self.scalars: dict[Dim, Value] = {}  # the parameter that passes each size

    def _parameter(self, size: Dim) -> Value:
        return self.scalars.setdefault(size, Value(self.f, I64))

    def _atom(self, atom: Atom) -> Value:
        return self._parameter(atom.expr).to(I32) if _is_size(atom.expr) else super()._atom(atom)

    def short(self, index: Dim) -> Value:
        """Computes an index as a 32-bit value."""
        return self._in_words(index)

    def value(self, index: Dim) -> Value:
        """Computes an index as a 64-bit value, for use in an address.

        Its constant term is added last, so that it can become part of an instruction's address.
        """
        index = self._expanded(index)
        if _is_size(index):
            return self.f.value(index, I64) if isinstance(index, int) else self._parameter(index)
        atoms, last = terms_of(index)[-1]
        constant = 0 if atoms else last
        return self.short(index - constant).to(I64) + constant

    def within(self, index: Dim, extent: Dim) -> Dim:
        """Returns the same index, with a bound that its expression does not show."""
        return index if isinstance(index, int) else self.bind(self.short(index), extent)

    def split(self, number: Dim, extents: Shape) -> Shape:
        """Unravels a number into an index for each extent."""
        return tuple(map(self.within, unravel(number, extents), extents))

    def lanes_from(self, number: Dim, extent: Dim) -> Dim:
        """Returns the index of vector `number` along an axis that holds only whole vectors."""
        return number if self.lanes == 1 else self.vector_from(self.lanes * number, extent)

    @contextmanager
    def stride(self, first: Operand, extent: Dim, step: Operand = 1) -> Iterator[Dim]:
        """Opens a loop from `first` to below `extent`, and yields its index."""
        with self.f.stride(first, self.short(extent), step) as place:
            yield self.bind(place, extent)

    @contextmanager
    def repeat(self, extent: Dim) -> Iterator[Dim]:
        """Opens a loop over a whole axis, or no loop if the axis has one element."""
        if extent == 1:
            yield 0
            return
        with self.stride(0, extent) as index:
            yield index
