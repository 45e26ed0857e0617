"""Limits on what a file may ask for, well above what real models do. docs/limits.md lists them."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.support.errors import KernweaveError, ModelError

MOST_AXES = 32
MOST_ELEMENTS = 1 << 48  # of a tensor, so that its offsets in bytes stay far below 2**63
LARGEST_STEP = 1 << 56  # a kernel's bytes or operations; past this, its size arithmetic could wrap
MOST_TAPS = 1 << 16  # of a convolution's or a pool's window
MOST_PARTS = 1 << 16  # tensors or sizes that one node makes out of a number
MOST_SIZE_FACTORS = 1 << 16  # in one product of sizes, when it is multiplied out
LARGEST_EXPONENT = 64  # in a size of a PyTorch program

# What is computed or unpacked may reach its limit, or GROWTH times what it is made from.
GROWTH = 64
MOST_FOLDED_ELEMENTS = 1 << 30
MOST_LEAF_VALUES = 1 << 26  # of a forest, once each leaf has a value for every target
MOST_UNPACKED_BYTES = 1 << 30
MOST_INNER_GRAPHS = 1 << 14  # conversions of the graphs of branches and loops, each turn counted

MOST_INLINED_NODES = 1 << 22
MOST_WRITTEN_OUT = 1 << 12  # turns, taps or phases of one node that each become code
DEEPEST_GRAPHS = 48  # graphs and function bodies within one another
DEEPEST_TREE = 1 << 15  # branches from the root of a decision tree to a leaf
DEEPEST_VALUES = 64  # lists and objects within one another

LARGEST_ONNX_BYTES = (1 << 31) - 1  # protobuf's own limit; larger weights are external data
LARGEST_TEXT_BYTES = 1 << 28
LARGEST_MACHINE_BYTES = 1 << 14  # TOML's parser takes quadratic time over a long dotted key
MOST_GGUF_ENTRIES = 1 << 16  # keys or tensors of one GGUF file
MOST_GGUF_ITEMS = 1 << 22  # of all its arrays, such as its tokens and merges
MOST_TEMPLATE_STEPS = 1 << 22
MOST_TEMPLATE_TEXT = 1 << 17  # characters that it writes, besides GROWTH times those it is given
LARGEST_TEMPLATE_VALUE = 1 << 24  # characters or items of one value that it works on
MOST_TEMPLATE_BITS = 1 << 12  # of a whole number that it computes

LARGEST_CONFIG_SIZE = 1 << 24
MOST_LAYERS = 1 << 10
MOST_CORES = 1 << 16

MOST_TRACE_ROWS = 1 << 18  # that a cache trace holds or reserves
WIDEST_TRACE_KEY = 1 << 9
MOST_REPLAYED_ROWS = 1 << 23  # over all actions of a file, since each hashes its whole cache

# The server's limits, which docs/serving.md lists.
BODY_BYTES, BODY_BYTES_PER_TOKEN = 1 << 20, 32  # A body may have both, for each token of context.
LARGEST_BODY_BYTES = 1 << 25
MOST_ARRIVING_BYTES = 1 << 27  # of all the bodies that are being received
REQUEST_SECONDS = 30  # to send a request's head, and again for its body
UNREAD_SECONDS = 60  # for a client to take what has been written to it
MOST_CONNECTIONS = 512
MOST_CHOICES = 32  # replies to one request
MOST_STOPS, LONGEST_STOP = 64, 256  # stop strings, and the characters of each
MOST_TOP_LOGPROBS = 20
MOST_UNSENT_LOGPROBS = 1 << 20  # of one request

MOST_TOOLS = 1 << 9  # of one request
LARGEST_SCHEMA, LARGEST_GRAMMAR = 1 << 18, 1 << 22  # characters of one schema, and of all
MOST_SCHEMAS = 1 << 10  # different ones among all the tools' parameters
MOST_PROPERTIES, MOST_PROPERTIES_IN_ALL = 1 << 9, 1 << 12  # of one object, and of a schema
MOST_PATTERNS, MOST_KEY_PATTERNS = 1 << 6, 1 << 5  # of a schema's strings, and of its keys
DEEPEST_REFERENCES = 1 << 9  # the levels that a chain of references in a schema could lead down


def check_limit(
    count: int, limit: int, what: str, error: type[KernweaveError] = ModelError
) -> None:
    """Raises an error if `count` is over the limit.

    `what` is a phrase with `{}` for the count. It is a format string, so it must hold no text from
    a file.
    """
    if count > limit:
        shown = f"{count:,}" if count < 1 << 100 else f"over 2**{count.bit_length() - 1}"
        raise error(f"{what.format(shown)}, and the limit is {limit:,}")


def check_shape(shape: Sequence[object]) -> None:
    """Refuses a shape with a negative size, too many axes or too many elements.

    Open and empty axes count as 1, because the strides of the others are still computed.
    """
    check_limit(len(shape), MOST_AXES, "a tensor has {} axes")
    elements = 1
    for size in shape:
        if isinstance(size, int) and size:
            if size < 0:
                raise ModelError(f"the shape {list(shape)} has a negative size")
            elements *= size
    if elements > MOST_ELEMENTS:
        check_limit(elements, MOST_ELEMENTS, "a tensor is too large: its axes span {} elements")
