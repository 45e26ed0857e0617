"""The contract between generated code and the runtime. Any change is a new format version.

Every record is an array of 64-bit words, and each enumeration below numbers one record's words.
"""

from enum import IntEnum

# Each entry point returns a status: 0, one of the two below, or a fault's (see `faults.py`).
STOPPED = 1  # by `STOP` in the frame
OVER_BUDGET = 2

# int64 kw_sizes(inputs, frame, outcome): checks the `Input` records and puts their symbols into the
# frame, whose THREADS must be set. If `inputs` is null, the symbols are there already. It fills in
# the `Outcome` as far as the inputs decide it, and gives -1 for each size that comes from data.
SIZES = "kw_sizes"
# int64 kw_run(call): runs the model. One of a single segment takes a `Call`, whose frame has passed
# `kw_sizes`. One of several segments takes a `RoutineCall`, and calls `kw_sizes` itself.
RUN = "kw_run"
# void kw_finish(call): frees the blocks that a `RoutineCall` has left, whatever its status was.
FINISH = "kw_finish"

MAX_THREADS = 1024
LEAST_WORKSPACE = 1 << 16  # bytes that a caller lends to a routine before it knows the need

# Work is a count of bytes and operations. No segment counts for more than this.
MOST_WORK = 1 << 40
NO_BUDGET = 1 << 62  # as a `RoutineCall.BUDGET`, it sets no limit
# The steps whose work depends on their inputs' values and can be quadratic, so that their sizes do
# not bound their time. Format 1 shows this only by the step's name, which therefore has to stay.
# "suppress" is non-maximum suppression.
UNBOUNDED_STEPS = frozenset({"suppress"})


class Call(IntEnum):
    """The argument of `kw_run`: the addresses of all that one call uses."""

    LAUNCH = 0
    POOL = 1
    WEIGHTS = 2
    WORKSPACE = 3
    TRACE = 4  # 0 for none
    FRAME = 5
    PORTS = 6  # the address of each input, then of each output


class RoutineCall(IntEnum):
    """The argument of `kw_run` for a model of several segments. It begins as a `Call` does."""

    WORKSPACE_BYTES = 6  # any number will do, but what does not fit comes from the allocator
    ALLOCATE = 7  # a function like C's aligned_alloc
    FREE = 8  # a function like C's free
    BUDGET = 9  # the work after which the call returns OVER_BUDGET
    SEED = 10  # for random numbers that the model leaves unseeded
    LOG = 11  # 0 for none
    OUTCOME = 12
    OFFERS = 13  # an `Offer` for each output, and then an `Input` for each input


class Offer(IntEnum):
    """Memory into which a routine may write one output, if the output fits."""

    DATA = 0
    ROOM = 1  # in bytes


class Input(IntEnum):
    """One input. Its record has as many sizes as the model declares, whatever its real rank."""

    DATA = 0
    RANK = 1
    SHAPE = 2


class Outcome(IntEnum):
    """What a call needs and gives."""

    BLOCKS = 0  # not 0 while a routine holds memory from the allocator
    PEAK = 1  # the bytes of workspace that the call needs
    WORK = 2
    # For each output, its address and then its sizes. Only a routine sets the address. It may point
    # at an offer, at an input, or at memory that lasts until `kw_finish` or the next call.
    OUTPUTS = 3


class Log(IntEnum):
    """A buffer in which a profiled routine records each run of a segment."""

    COUNT = 0
    CAPACITY = 1
    STEPS = 2  # that have run
    ENTRIES = 3  # each is the segment's number, and then the frame's symbols


class Frame(IntEnum):
    """What all kernels of one call share: the record of a failed index check, and the sizes."""

    CHECK = 0  # counts from 1 within the failed step
    INDEX = 1
    THREADS = 2
    SYMBOLS = 3  # a word for each symbol, and then some for the values that a fault shows


# The runtime writes this to a frame's CHECK to end a call. The running step may be left unfinished.
STOP = -1


class Job(IntEnum):
    """The argument of `kw_launch`: one kernel to be run over its tasks."""

    KERNEL = 0
    FRAME = 1
    ARGUMENTS = 2
    SCRATCH = 3
    SCRATCH_STRIDE = 4
    TASKS = 5
    TRACE = 6
    STEP = 7


class Trace(IntEnum):
    """A buffer in which a profiled call records a span of time for each task."""

    COUNT = 0
    CAPACITY = 1
    SPANS = 2  # each is step, worker, task, start and end, in monotonic nanoseconds


SPAN_WORDS = 5
