"""Finds what two sequences have in common, and chooses the places that a sequence marks.

A layer with a recurrent state or a sliding window cannot go back to just any place. So a sequence
keeps what such layers held at a few *marks*, where a later prompt is likely to part from it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

_CLOSEST = 16  # tokens between two marks
_LAST_TURNS = 8  # whose ends are considered
_TAIL = 256  # tokens; within a turn, marks lie this far from the end, and twice as far, and so on


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns the length of the common prefix of two lists, or of two strings of bytes."""
    low, high = 0, min(len(one), len(other))
    if one[:high] == other[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle)
    return low


def turn_ends(prompt: Sequence[int], stop_tokens: Collection[int]) -> list[int]:
    """Returns the lengths at which a turn ends. The last token is left out, as it must be read."""
    return [length for length, token in enumerate(prompt[:-1], 1) if token in stop_tokens]


def chosen_marks(
    length: int, ends: Sequence[int], reused: int, given: Iterable[int], most: int
) -> list[int]:
    """Chooses up to `most` marks for a prompt, of which `reused` tokens are not read again.

    `ends` are its turns' ends, and `given` are further candidates, such as the marks that it has.
    The end of the last turn comes first: a template often writes the following reply in another
    way once that is history. Next comes the first mark, which is usually after the system message.
    """
    tails = (length - (_TAIL << n) for n in range(length.bit_length()))
    new = {*ends[:1], *ends[-_LAST_TURNS:], *tails, reused, length - 1}
    marks: list[int] = []
    for place in sorted({*given, *(x for x in new if x >= max(reused, 1))}):
        if not marks or place >= marks[-1] + _CLOSEST:
            marks.append(place)
    first_choice = max((x for x in marks if ends and x <= ends[-1]), default=0)
    if first_choice < length - _TAIL:
        first_choice = max(marks, default=0)

    def worth(before: int, mark: int) -> tuple[bool, bool, float]:
        """A mark saves the tokens since the one before it, and later marks are needed oftener."""
        return mark == first_choice, not before, (mark - before) / math.sqrt(length - mark + _TAIL)

    while len(marks) > most:
        marks.remove(min(pairwise([0, *marks]), key=lambda pair: worth(*pair))[1])
    return marks
