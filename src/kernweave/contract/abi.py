"""The contract between generated code and the runtime. Any change is a new format version.

Every record is an array of 64-bit words, and each enumeration below numbers one record's words.
"""

from enum import IntEnum

# int64 kw_workspace(frame): the bytes that a call with these sizes needs.
WORKSPACE = "kw_workspace"
# int64 kw_run(call): 0, or 1 plus the number of the step in which an index check failed.
RUN = "kw_run"

MAX_THREADS = 1024

# The steps whose work depends on their inputs' values and can be quadratic, so that the manifest's
# costs do not bound their time. Stored artifacts show this only by the step's name, which therefore
# has to stay. "suppress" is non-maximum suppression.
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


class Frame(IntEnum):
    """What all kernels of one call share: the record of a failed index check, and the sizes."""

    CHECK = 0  # counts from 1 within the failed step
    INDEX = 1
    THREADS = 2  # the values of the signature's symbols follow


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
