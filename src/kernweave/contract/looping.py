"""Defines what a loop computes. The interpreter and the runtime both use this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from kernweave.support.errors import InputError, memory_to


def run_loop(
    body: Callable[[list[np.ndarray]], Sequence[np.ndarray]],
    operands: Sequence[np.ndarray],
    carried: int,
    empties: Sequence[np.ndarray],
    source: str,
    joined: Collection[int] = (),
) -> list[np.ndarray]:
    """Runs a loop, and returns the last carried values followed by the stacked results.

    The operands are the maximum number of turns, the first condition, the carried values and the
    values that stay fixed. The body takes the same list, with the turn's number in place of the
    maximum. It returns the next condition, the next carried values and the results to stack.
    `empties` stand for the stacks if no turn is taken. The stacks whose numbers are in `joined`
    take a vector of any length from each turn, and lay the vectors end to end.
    """
    most_turns, *state = operands[: 2 + carried]
    stacks: list[list[np.ndarray]] = [[] for _ in empties]
    with memory_to(f"stack the results of {source}"):
        try:
            for turn in range(most_turns.item()):
                if not state[0].item():
                    break
                results = body([np.array(turn, np.int64), *state, *operands[2 + carried :]])
                state = list(results[: 1 + carried])
                values = zip(stacks, results[1 + carried :], strict=True)
                for number, (stack, value) in enumerate(values):
                    if stack and value.shape != stack[0].shape and number not in joined:
                        shapes = f"{list(stack[0].shape)} and {list(value.shape)}"
                        raise InputError(f"{source}: cannot stack results of the shapes {shapes}")
                    stack.append(value)
            stacked = (
                (np.concatenate if number in joined else np.stack)(stack) if stack else empty
                for number, (stack, empty) in enumerate(zip(stacks, empties, strict=True))
            )
            return [*state[1:], *stacked]
        finally:  # An error needs memory for its message, and must not keep the results alive.
            for stack in stacks:
                stack.clear()
