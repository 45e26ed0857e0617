"""The heap of a running routine, as generated code: memory for sizes that come from data.

Blocks are cut from the caller's workspace while it lasts, and then come from the caller's
allocator. The heap reports the most that it has needed, so that the caller can bring a workspace
that suffices next time. A block counts its references. When the last goes, the block waits on a
list for the next request of its size class, so a loop reuses the same few blocks at every turn.
"""

from __future__ import annotations

from enum import IntEnum
from functools import cache

from kernweave.contract import abi
from kernweave.contract.abi import Call, Outcome, RoutineCall
from kernweave.loopir.function import F64, I32, I64, POINTER, U8, Function, Value
from kernweave.support.limits import LARGEST_STEP

_HEADER = 64  # bytes before a block's data, and the alignment of both
# The allocator is asked for no more alignment than `malloc` has. With more, glibc may not reuse a
# freed block for a request of the same size, and a loop's memory would grow with its turns.
_ALLOCATOR_ALIGNMENT = 16
_SMALLEST = 256
# A class is the exponent and the first two mantissa bits of a size as a float64. There are
# therefore four classes from each power of two to the next.
_CLASS_SHIFT, _FIRST_CLASS = 50, (1023 + 7) * 4
_CLASSES = 4 * LARGEST_STEP.bit_length()
# A growing state leaves an idle block in every class that it passes through. The heap therefore
# never reports a need of more than twice the bytes in use, plus this many.
_MOST_SLACK = 1 << 20


class _Heap(IntEnum):
    CALL = 0
    TOP = 1  # the workspace is unused from here to its end
    END = 2
    OUTSIDE = 3  # the bytes of the blocks that came from the allocator
    LIVE = 4  # the bytes of the blocks that are in use
    IDLE = 5  # the first idle block of each class


class _Block(IntEnum):
    REFERENCES = 0
    BYTES = 1  # with the header
    CLASS = 2  # -1 for a block from the allocator
    NEXT = 3  # among the idle blocks of its class, or among the allocator's blocks
    LINK = 4  # for an allocator's block, the address of the word that points at it
    ALLOCATION = 5  # for such a block, the address that the allocator returned


def outcome_of(call: Value) -> Value:
    return call.word(RoutineCall.OUTCOME).to(POINTER)


def _give_back(call: Value, block: Value) -> None:
    allocation = block.word(_Block.ALLOCATION).to(POINTER)
    call.function.call(call.word(RoutineCall.FREE).to(POINTER), allocation)


def _from_allocator(heap: Value, call: Value, size: Value) -> Value:
    """Asks the allocator for a block, and lists it. Without one, the function returns null."""
    f, link = heap.function, outcome_of(call).at(Outcome.BLOCKS, I64)
    allocator = call.word(RoutineCall.ALLOCATE).to(POINTER)
    allocation = f.call(allocator, _ALLOCATOR_ALIGNMENT, size + _HEADER, returns=POINTER)
    with f.when(allocation.eq(0)):
        f.give(0)
    block: Value = ((allocation.to(I64) + _HEADER - 1) & -_HEADER).to(POINTER)
    block.set_word(_Block.ALLOCATION, allocation)
    following = link.word(0).to(POINTER)
    with f.when(following.ne(0)):
        following.set_word(_Block.LINK, block.at(_Block.NEXT, I64))
    block.set_word(_Block.NEXT, following)
    block.set_word(_Block.LINK, link)
    block.set_word(_Block.CLASS, -1)
    link.set_word(0, block)
    heap.set_word(_Heap.OUTSIDE, heap.word(_Heap.OUTSIDE) + size)
    return block


@cache
def _allocate() -> Function:
    """Builds `allocate(heap, bytes)`, which returns a block with one reference, or null."""
    f = Function("allocate", [POINTER, I64], POINTER)
    heap, wanted = f.parameters
    with f.when((wanted < 0) | (wanted > LARGEST_STEP)):
        f.give(0)
    leading = (f.max(wanted + _HEADER, _SMALLEST) - 1).to(F64).bits_as(I64) >> _CLASS_SHIFT
    size, number = ((leading + 1) << _CLASS_SHIFT).bits_as(F64).to(I64), leading - _FIRST_CLASS
    heap.set_word(_Heap.LIVE, live := heap.word(_Heap.LIVE) + size)
    call = heap.word(_Heap.CALL).to(POINTER)
    found = f.variable(heap.word(number + _Heap.IDLE).to(POINTER))
    with f.when(found.get().ne(0)):
        heap.set_word(number + _Heap.IDLE, found.get().word(_Block.NEXT))
    with f.otherwise():
        top = heap.word(_Heap.TOP)
        with f.when(size <= heap.word(_Heap.END) - top):
            found.set(top.to(POINTER))
            found.get().set_word(_Block.CLASS, number)
            heap.set_word(_Heap.TOP, top + size)
        with f.otherwise():
            found.set(_from_allocator(heap, call, size))
        found.get().set_word(_Block.BYTES, size)
    used = heap.word(_Heap.TOP) - call.word(Call.WORKSPACE) + heap.word(_Heap.OUTSIDE)
    needed, outcome = f.min(used, 2 * live + _MOST_SLACK), outcome_of(call)
    outcome.set_word(Outcome.PEAK, f.max(outcome.word(Outcome.PEAK), needed))
    found.get().set_word(_Block.REFERENCES, 1)
    f.give(found.get())
    return f


@cache
def _release() -> Function:
    """Builds `release(heap, block)`, which drops a reference. It ignores null."""
    f = Function("release", [POINTER, POINTER])
    heap, block = f.parameters
    with f.when(block.eq(0)):
        f.effect("return")
    block.set_word(_Block.REFERENCES, references := block.word(_Block.REFERENCES) - 1)
    with f.when(references > 0):
        f.effect("return")
    number, size = block.word(_Block.CLASS), block.word(_Block.BYTES)
    heap.set_word(_Heap.LIVE, heap.word(_Heap.LIVE) - size)
    with f.when(number < 0):
        following, link = (block.word(x).to(POINTER) for x in (_Block.NEXT, _Block.LINK))
        link.set_word(0, following)
        with f.when(following.ne(0)):
            following.set_word(_Block.LINK, link)
        heap.set_word(_Heap.OUTSIDE, heap.word(_Heap.OUTSIDE) - size)
        _give_back(heap.word(_Heap.CALL).to(POINTER), block)
        f.effect("return")
    with f.when((block.to(I64) + size).eq(heap.word(_Heap.TOP))):  # so that any class can have it
        heap.set_word(_Heap.TOP, block)
    with f.otherwise():
        block.set_word(_Block.NEXT, heap.word(number + _Heap.IDLE))
        heap.set_word(number + _Heap.IDLE, block)
    return f


@cache
def finish_function() -> Function:
    """Builds the entry point that gives a call's remaining blocks back to the allocator."""
    f = Function(abi.FINISH, [POINTER])
    (call,) = f.parameters
    outcome = outcome_of(call)
    with f.forever():
        block = outcome.word(Outcome.BLOCKS).to(POINTER)
        f.leave_if(block.eq(0))
        outcome.set_word(Outcome.BLOCKS, block.word(_Block.NEXT))
        _give_back(call, block)
    return f


def new_heap(call: Value) -> Value:
    """Returns an empty heap over the call's workspace."""
    f, words = call.function, _Heap.IDLE + _CLASSES
    heap, start = f.local(I64, words), call.word(Call.WORKSPACE)
    f.call("memset", heap, f.value(0, I32), 8 * words, returns=POINTER)
    heap.set_word(_Heap.CALL, call)
    heap.set_word(_Heap.TOP, start)
    heap.set_word(_Heap.END, start + call.word(RoutineCall.WORKSPACE_BYTES))
    for word in (Outcome.BLOCKS, Outcome.PEAK):
        outcome_of(call).set_word(word, 0)
    return heap


def allocate(heap: Value, size: Value | int) -> Value:
    block: Value = heap.function.call(_allocate(), heap, size)
    return block


def data_of(block: Value) -> Value:
    return block.at(_HEADER, U8)


def retain(block: Value) -> None:
    with block.function.when(block.ne(0)):
        block.set_word(_Block.REFERENCES, block.word(_Block.REFERENCES) + 1)


def release(heap: Value, block: Value) -> None:
    heap.function.call(_release(), heap, block)
