"""The NCHWc operators, which ONNX Runtime saves at its highest level of optimisation on x86.

Their images have the shape [batch, channels, height, width], but lie in memory as [batch, blocks,
height, width, block]. Each converter restates that order as views. Those cancel between two such
operators, so the compiled model is the plain one with its channels padded.
"""

from __future__ import annotations

from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.frontends.onnx.block_size import DOMAIN, block_size
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.frontends.onnx.steps import fused_convolution, step
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import FLOAT32, Node, ancestors
from kernweave.ir.registry import is_elementwise
from kernweave.lowerings.windows import channels_first, channels_last
from kernweave.support.errors import check


def _blocks(s: Site, x: Node, axis: int) -> Dim:
    check(x.rank == 4, f"{x} must have four axes")
    channels, block = x.shape[axis], block_size(s)
    s.b.require(channels % block, "==", 0, f"{x} must have whole blocks of {block} channels")
    return channels // block


def _blocked(s: Site, x: Node) -> Node:
    b = s.b
    split = b.reshape(x, (x.shape[0], _blocks(s, x, 1), block_size(s), *x.shape[2:]))
    return b.reshape(b.transpose(split, [0, 1, 3, 4, 2]), x.shape)


def _plain(s: Site, x: Node) -> Node:
    """Undoes `_blocked`, and does so ahead of any operators that the order leaves unchanged."""
    b, block = s.b, block_size(s)

    def ignores_order(node: Node) -> bool:
        joins_blocks = node.op == "concat" and node.attrs["axis"] == 1
        joins_blocks = joins_blocks and all(y.shape[1] % block == 0 for y in node.inputs)
        return joins_blocks or is_elementwise(node)

    new: dict[Node, Node] = {}
    for node in ancestors([x], lambda node: not ignores_order(node)):
        if ignores_order(node):
            new[node] = b.emit(node.op, *(new[y] for y in node.inputs), **node.attrs)
        else:
            split = b.reshape(node, (node.shape[0], _blocks(s, node, 1), *node.shape[2:], block))
            new[node] = b.reshape(b.transpose(split, [0, 1, 4, 2, 3]), node.shape)
    return new[x]


def _reorder_input(s: Site) -> Node:
    x = channels_first(s.b, s[0]) if s.attr("channels_last", 0) else s[0]
    return _blocked(s, pad_axis(s.b, x, 1, block_size(s)))


def _reorder_output(s: Site) -> Node:
    b, x, channels = s.b, _plain(s, s[0]), s.attr("channels")
    check(channels > 0, "the number of channels must be positive")
    b.require(x.shape[1], ">=", channels, f"{x} has fewer than {channels} channels")
    x = b.narrow(x, 1, 0, channels)
    return channels_last(b, x) if s.attr("channels_last", 0) else x


def _conv(s: Site) -> Node:
    b, w, block = s.b, s[1], block_size(s)
    blocks, depth = _blocks(s, w, 0), w.shape[1]
    has_few_channels = isinstance(depth, int) and depth < block
    inner = 1 if has_few_channels else block
    outer = depth if has_few_channels else _blocks(s, w, 1)
    filters = b.transpose(
        b.reshape(w, (blocks, outer, *w.shape[2:], inner, block)), [0, 5, 1, 4, 2, 3]
    )
    # A first layer with less than a block of channels reads a plain image.
    x = s[0] if has_few_channels and s.attr("group", 1) == 1 else _plain(s, s[0])
    addend = _plain(s, s[3]) if s.optional(3) else None
    return _blocked(s, fused_convolution(s, x, b.reshape(filters, w.shape), addend))


def _pool(op: str, s: Site) -> Node:
    return _blocked(s, step(s, op, _plain(s, s[0])))


def _upsample(s: Site) -> Node:
    how = {"mode": s.attr("mode", "nearest"), "nearest_mode": "floor"}
    how["coordinate_transformation_mode"] = s.attr("coordinate_transformation_mode", "asymmetric")
    scales = s.b.constant(s.attr("scales"), FLOAT32)
    return _blocked(s, step(s, "Resize", _plain(s, s[0]), None, scales, attributes=how))


_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_CONVERTERS: dict[str, Converter] = {
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Conv": _conv,
    "Upsample": _upsample,
    **{op: partial(_pool, op) for op in _POOLS},
}
CONVERTERS = {f"{DOMAIN}.{name}": convert for name, convert in _CONVERTERS.items()}
