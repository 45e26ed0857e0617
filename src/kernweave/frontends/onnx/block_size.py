"""Finds how many channels the blocks of a file with NCHWc operators have, which it does not record.

ONNX Runtime uses 16 on a processor with AVX-512, and 8 on any other x86. Most files show which. One
that does not is taken to be from this machine, as ONNX Runtime takes every file to be.
"""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import onnx

from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.wiring import inner_graphs
from kernweave.ir.interpreter import static_value
from kernweave.ir.op import Array
from kernweave.machine.target import host_architecture, host_features
from kernweave.support.errors import UnsupportedError

DOMAIN = "com.microsoft.nchwc"
_SMALL, _LARGE = 8, 16
_found: WeakKeyDictionary[OnnxFile, int] = WeakKeyDictionary()


def _host_block() -> int:
    if host_architecture() != "x86_64":
        raise UnsupportedError("blocks of channels that were laid out for another processor")
    return _LARGE if "avx512f" in host_features() else _SMALL


def _is_padding(weights: Array, block: int) -> bool:
    """Tells whether, with this block, the zeros are exactly the last few filters and channels."""
    count, depth = weights.shape[:2]
    inner = 1 if depth < block else block
    is_set = (weights != 0).reshape(count // block, depth // inner, -1, inner, block)
    is_set = is_set.transpose(0, 4, 1, 3, 2).reshape(count, depth, -1)
    filters, channels = is_set[:, 0, 0].sum(), is_set[0, :, 0].sum()
    is_solid = is_set[:filters, :channels].all() and not is_set[filters:].any()
    is_little = max(count - filters, depth - channels) < block
    return bool(is_solid and is_little and not is_set[:, channels:].any())


def _shown_by_conv(s: Site, w: onnx.TensorProto, is_blocked: bool) -> int:
    """Returns 0 if either block could be. `is_blocked` is about the image that the node reads."""
    count, depth = w.dims[:2]
    if count % _LARGE or (is_blocked and depth > 1 and depth % _LARGE):
        return _SMALL
    if _SMALL <= depth < _LARGE:  # Only a layer with less than a block reads a plain image.
        return _LARGE
    if depth > _LARGE and depth % _LARGE:
        return 0  # The node is malformed, and its converter will say so.
    weights = static_value(s.file.constant(s.b, w))
    if weights.flat[-1]:
        return 0
    fitting = [block for block in (_SMALL, _LARGE) if _is_padding(weights, block)]
    return fitting[0] if len(fitting) == 1 else 0


def _shown(s: Site, graph: onnx.GraphProto) -> Iterator[int]:
    """Yields what the graph's nodes show the block to be, and 0 for those that show nothing."""
    stored, blocked = {x.name: x for x in graph.initializer}, set[str]()
    for node in graph.node:
        is_blocked = not blocked.isdisjoint(node.input[:1])
        second = stored.get(node.input[1]) if len(node.input) > 1 else None
        if node.domain == DOMAIN:
            blocked.update(node.output if node.op_type != "ReorderOutput" else ())
            if node.op_type == "Conv" and second and len(second.dims) == 4 and min(second.dims) > 0:
                yield _shown_by_conv(s, second, is_blocked)
        elif is_blocked:
            blocked.update(node.output)
            # An image that is broadcast first gets an axis for the channels of a block.
            if node.op_type == "Reshape" and second and list(second.dims) == [5]:
                yield int(static_value(s.file.constant(s.b, second))[-1])
        for inner in inner_graphs(node):
            yield from _shown(s, inner)


def block_size(s: Site) -> int:
    if s.file not in _found:
        shown = (x for x in _shown(s, s.file.proto.graph) if x in (_SMALL, _LARGE))
        _found[s.file] = next(shown, 0) or _host_block()
    return _found[s.file]
