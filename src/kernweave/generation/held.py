"""The records of what is held of a sequence, and of its share of a step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernweave.generation.blocks import Block, Table


class Mark(NamedTuple):
    """What a sequence held at an earlier length, to which it can therefore go back."""

    tables: tuple[Table, ...]
    checkpoints: Mapping[int, Block]


class Held(NamedTuple):
    """What is held of one sequence. A step makes a new record, so a failed step changes nothing.

    A record shares its memory with those that it came from. Once one of them has been extended, any
    that is longer is out of date, unless it is a `fork`.
    """

    length: int
    numbers: list[int]  # begins with the tokens
    tables: tuple[Table, ...]  # one for each of the engine's `pools`
    # A recurrent state cannot be trimmed, so copies of it are kept, by the sequence's length.
    checkpoints: Mapping[int, Block]
    switches: int  # how many of the engine's `switches` the sequence was computed as having passed
    marks: Mapping[int, Mark]  # by length; only layers with a window or a recurrent state need any

    @property
    def tokens(self) -> list[int]:
        return self.numbers[: self.length]

    def blocks(self) -> set[Block]:
        """Returns all the blocks that the record keeps alive."""
        blocks: set[Block] = set()
        for tables, checkpoints in [(self.tables, self.checkpoints), *self.marks.values()]:
            blocks.update(checkpoints.values(), *[filter(None, table.blocks) for table in tables])
        return blocks

    def fork(self) -> Held:
        """Returns an independent sequence with the same tokens. The two share their blocks."""
        for block in self.blocks():
            block.is_shared = True
        return self._replace(numbers=self.tokens)


class Piece(NamedTuple):
    """One sequence's share of a step. The caller has to check the tokens."""

    held: Held
    tokens: list[int]  # one or more
    wanted: Sequence[int]  # the places among `tokens` whose results are wanted, in rising order
    undo: int = 0  # how many tokens before these the sequence should still be able to go back over
    # The lengths at which the sequence is to have marks. It keeps those that it has, and makes
    # those that the piece covers. With None, it keeps all and makes none.
    marks: Collection[int] | None = None
    is_final: bool = False  # None of the tokens will be taken back, as guesses may be.
