"""Finds what two sequences have in common, and chooses the places that a sequence marks.

A layer with a recurrent state or a sliding window cannot go back to just any place. So a sequence
keeps what such layers held at a few *marks*, where a later prompt is likely to part from it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

CLOSEST = 16  # tokens between two marks
LONGEST_OPENING = 64  # the tokens with which a chat template opens a reply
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


def question_end(prompt: Sequence[int], ends: Sequence[int]) -> int:
    """Returns the first of the turns' ends after which a reply opens as the next one will, or 0.

    Templates such as Qwen3.5's show reasoning only in the replies since the user's last question,
    and open only those with `<think>`. So this is the end of that question. However many tool calls
    follow it, the prompt with the user's next question will part from this one there.
    """
    if not ends or len(prompt) - ends[-1] > LONGEST_OPENING:
        return 0
    # In the history, the last token may have merged with the reply.
    opening = prompt[ends[-1] : -1]
    return next(end for end in ends if prompt[end : end + len(opening)] == opening)


def chosen_marks(
    length: int,
    ends: Sequence[int],
    reused: int,
    given: Iterable[int],
    most: int,
    question: int = 0,
) -> list[int]:
    """Chooses up to `most` marks for a prompt, of which `reused` tokens are not read again.

    `ends` are its turns' ends, and `given` are further candidates, such as the marks that it has.
    These come first, in this order:

    1. The end of the last turn, since a template may write the next reply in another way once that
       is history. If the prompt goes on far past that, its last candidate is taken instead.
    2. The end of the first turn, which is usually the system message.
    3. `question`, which is from `question_end`.
    4. The end of the turn before the last, for when the user edits the last message.
    """
    tails = (length - (_TAIL << n) for n in range(length.bit_length()))
    new = {*ends[:1], *ends[-_LAST_TURNS:], question, *tails, reused, length - 1}
    marks: list[int] = []
    for place in sorted({*given, *(x for x in new if x >= max(reused, 1))}):
        if not marks or place >= marks[-1] + CLOSEST:
            marks.append(place)

    def mark_for(place: int) -> int:
        return max((x for x in marks if x <= place), default=0)

    last = mark_for(max(ends, default=0))
    favourites = (
        last if last >= length - _TAIL else mark_for(length),
        mark_for(min(ends, default=0)) or min(marks, default=0),
        mark_for(question),
        mark_for(max(ends[:-1], default=0)),
    )

    def worth(before: int, mark: int) -> list[float]:
        """A mark saves the tokens since the one before it, and later marks are needed oftener."""
        saving = (mark - before) / math.sqrt(length - mark + _TAIL)
        return [*(mark == x for x in favourites), saving]

    while len(marks) > most:
        marks.remove(min(pairwise([0, *marks]), key=lambda pair: worth(*pair))[1])
    return marks
