"""Rearranges elements among vectors, so that strided elements move to and from memory as runs."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.loopir.function import BIT, Function, Type, Value

LONGEST_SHUFFLED_STEP = 4  # Elements that lie further apart are loaded one by one.
_BLOCK_BITS = 128  # Shuffles are cheapest within the blocks of this size.


def first_lanes(f: Function, count: int, lanes: int) -> Value | None:
    """Returns the mask of the first `count` lanes, or None if those are all."""
    active = tuple(lane < count for lane in range(lanes))
    return None if count >= lanes else Value(f, BIT.of(lanes), active)


def picked(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """Picks a vector's lanes from several vectors, which are numbered as if laid end to end."""
    f, lanes, result = vectors[0].function, len(picks), vectors[0]
    # Where the picks lie in different lanes, blends bring them together and one shuffle sorts them.
    blends = len({pick % lanes for pick in picks}) == len(set(picks))
    sources = {pick % lanes: pick for pick in picks} if blends else dict(enumerate(picks))
    order = [sources.get(lane, 0) for lane in range(lanes)]
    result = f.shuffle(result, result, [pick % lanes for pick in order])
    for number, vector in enumerate(vectors[1:], 1):
        merged = [lanes + x % lanes if x // lanes == number else n for n, x in enumerate(order)]
        result = f.shuffle(result, vector, merged)
    return f.shuffle(result, result, [pick % lanes for pick in picks]) if blends else result


def load_spread(address: Value, type: Type, steps: Sequence[int]) -> Value:
    """Loads the elements at these steps from an address. Any further lanes repeat one of them.

    It reads all that lies between the lowest and the highest, and nothing beyond.
    """
    f, lanes, low, end = address.function, type.lanes, min(steps), max(steps) + 1
    runs = [
        f.load(address.at(start, type.of(1)), type, first_lanes(f, end - start, lanes))
        for start in range(low, end, lanes)
    ]
    return picked(runs, [step - low for step in steps] + [0] * (lanes - len(steps)))


def _interleaved(f: Function, rows: list[Value], item: int) -> list[Value]:
    """Transposes squares of items, which are `item` lanes each, by interleaving halves in turn."""
    lanes, half = rows[0].type.lanes, len(rows) // 2
    side = len(rows) * item  # of one square, in lanes
    picks = [
        [
            n - n % side + (start + n % side // item // 2) * item + n % item + n // item % 2 * lanes
            for n in range(lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(len(rows).bit_length() - 1):
        rows = [f.shuffle(rows[i], rows[i + half], pick) for i in range(half) for pick in picks]
    return rows


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors: first its blocks as wholes, and then within each block."""
    block = min(_BLOCK_BITS // rows[0].type.bits, len(rows))
    moved = [_interleaved(f, rows[row::block], block) for row in range(block)]
    return [row for band in zip(*moved, strict=True) for row in _interleaved(f, list(band), 1)]
