"""Inserts a `copy` wherever a CPU kernel needs an operand laid out in a certain way.

Fusion then tries to make each copy the store of whichever kernel produces its value.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.contract.symbolic import estimate, product
from kernweave.ir.builder import Builder, rewrite, unbroadcast
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.indexing import MAX_NESTING, base_of, element_steps, view_nesting
from kernweave.ir.op import Kind
from kernweave.ir.ops.products import HALF_FLOATS, ends_within_a_word
from kernweave.ir.registry import op_of

# Below this many channels, one tap of a window is too short a run for the product loop.
FEW_CHANNELS = 16
# From this many queries on, keys are read so often that gathering them first pays.
_MANY_QUERIES = 384
# A product of up to so many columns may be transposed, and rows of such a length fill vectors.
_FEW_COLUMNS, _LONG_ROW = 16, 32
# LLVM's time grows with the square of the tensors that one kernel joins.
_MOST_JOINED = 64
_MOST_JOINED_OF_OPEN_SIZE = 16  # Each one's place is then a longer formula than the last one's.


def _addressable(node: Node) -> bool:
    """Tells whether the node lies in memory. Sizes, ranges and single numbers do not."""
    base = base_of(node)
    return op_of(base).kind is not Kind.GENERATED and not (base.static and base.size == 1)


def _with_dense_rows(b: Builder, x: Node) -> Node:
    dense = x.shape[-1] == 1 or element_steps(x)[-1] == 1
    return x if dense and _addressable(x) else copy_of(b, x)


def _with_padding_stored(b: Builder, node: Node, x: Node, w: Node) -> Node | None:
    """Rewrites a padded convolution of few channels to read an image that includes its padding.

    A whole row of the window is then one run in memory, which is long enough for the product loop.
    """
    window, channels = node.attrs["window"], x.shape[-1]
    is_padded = any(pad != 0 for pad in window.before + window.after)
    has_few_channels = isinstance(channels, int) and channels < FEW_CHANNELS
    if not (node.attrs["groups"] == 1 and is_padded and has_few_channels):
        return None
    padded = b.emit("copy", b.emit("pad", x, b.constant(0, x.dtype), **window.margins))
    attrs = node.attrs | {"window": window.unpadded()}
    return b.emit("conv", padded, w, **attrs)


def _is_better_transposed(left: Node, right: Node) -> bool:
    """Tells whether a matmul of few columns should become one of few rows.

    That reads the large operand where it lies, whichever of its axes is dense.
    """
    if not left.dtype == right.dtype == FLOAT32 or right.op == "widen" or left.rank != right.rank:
        return False
    (rows, depth), columns = map(estimate, left.shape[-2:]), right.shape[-1]
    down, across = element_steps(left)[-2:]
    is_repeated = left.static and base_of(left).size != left.size
    if not isinstance(columns, int) or 4 * columns > rows or None in (down, across) or is_repeated:
        return False
    if across == 1:
        return columns == 1 and depth >= _LONG_ROW
    return down == 1 and columns <= _FEW_COLUMNS


def _as_stored(left: Node, right: Node) -> Node:
    """Returns the 16-bit floats behind a matmul's right operand, which its packing can widen."""
    if right.op != "cast" or right.static or not left.dtype == right.dtype == FLOAT32:
        return right
    (source,) = right.inputs
    return source if source.dtype in HALF_FLOATS and element_steps(source)[-1] == 1 else right


def _transposed_product(b: Builder, left: Node, right: Node) -> Node:
    rows = _with_dense_rows(b, b.swap_last(right))
    return b.swap_last(b.emit("matmul", rows, b.swap_last(left)))


def copy_of(b: Builder, x: Node) -> Node:
    """Returns a copy, which reports count as part of the work of whatever made the value."""
    with b.attributed_to(x.origins):
        return b.emit("copy", x)


def _attention(b: Builder, node: Node, q: Node, *others: Node) -> Node:
    def strided(x: Node) -> Node:
        steps = element_steps(x)[-2:]
        usable = all(isinstance(step, int) for step in steps) and _addressable(x)
        scattered = steps[0] != x.shape[-1] and estimate(q.shape[-2]) >= _MANY_QUERIES
        return x if usable and not scattered else copy_of(b, x)

    def along_queries(x: Node) -> Node:
        if element_steps(x)[-1] in (0, 1):
            return x
        return b.broadcast(b.emit("copy", unbroadcast(x)), x.shape)

    def in_words(x: Node) -> Node:
        """Narrow numbers are read a word at a time, so rows must be dense and whole words apart."""
        down, across = element_steps(x)[-2:]
        fits = across == 1 and isinstance(down, int) and down % 2 == 0
        return x if fits and _addressable(x) else copy_of(b, x)

    keys, values, *extras = others
    keys, values = strided(keys), strided(values)
    if q.dtype != FLOAT32:
        q, keys, values = in_words(q), in_words(keys), _with_dense_rows(b, values)
    operands = (q, keys, values, *map(along_queries, extras))
    return b.emit("attention", *operands, **node.attrs)


def _joined_in_stages(b: Builder, parts: list[Node], axis: int) -> Node:
    while len(parts) > _MOST_JOINED:
        runs = (parts[n : n + _MOST_JOINED] for n in range(0, len(parts), _MOST_JOINED))
        parts = [b.emit("copy", b.emit("concat", *run, axis=axis)) for run in runs]
    return b.emit("concat", *parts, axis=axis)


def _has_many_parts(concat: Node) -> bool:
    is_open = not isinstance(concat.shape[concat.attrs["axis"]], int)
    return len(concat.inputs) > (_MOST_JOINED_OF_OPEN_SIZE if is_open else _MOST_JOINED)


def _joined_from_memory(b: Builder, concat: Node, parts: list[Node]) -> Node:
    axis, matrices = concat.attrs["axis"], []
    for part in parts:
        shape = product(part.shape[:axis]), product(part.shape[axis:])
        x = b.reshape(part, shape) if view_nesting(part) < MAX_NESTING else None
        if x is None or element_steps(x)[0] is None or _with_dense_rows(b, x) is not x:
            x = b.reshape(copy_of(b, part), shape)
        matrices.append(x)
    return b.reshape(b.emit("join", *matrices), concat.shape)


def within_code_limits(b: Builder, node: Node, inputs: list[Node]) -> Node | None:
    """Inserts copies that keep one kernel's code small, or returns None if none is needed.

    They split a wide concat, and end a chain of views whose addresses would grow too long.
    """
    if node.static:
        return None
    if node.op == "concat" and len(inputs) > _MOST_JOINED:
        return _joined_in_stages(b, inputs, node.attrs["axis"])
    if node.op == "reshape" and view_nesting(inputs[0]) >= MAX_NESTING:
        return b.reshape(b.emit("copy", inputs[0]), node.shape)
    return None


def place_operands(graph: Graph) -> Graph:
    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        inputs = [new[x] for x in node.inputs]
        if node.static:
            return None
        if node.op == "conv" and (padded := _with_padding_stored(b, node, *inputs)):
            return padded
        if node.op == "matmul" and _is_better_transposed(*inputs):
            return _transposed_product(b, *inputs)
        if node.op == "matmul":
            inputs[1] = _as_stored(*inputs)
        base = base_of(inputs[0]) if ends_within_a_word(node) else None
        if base and (base.static or base.op == "input"):
            inputs[0] = copy_of(b, inputs[0])  # Only the arena leaves room after a tensor.
        if dense := op_of(node).dense_operands:
            inputs = [_with_dense_rows(b, x) if n in dense else x for n, x in enumerate(inputs)]
            return b.emit(node.op, *inputs, **node.attrs)
        if node.op == "attention":
            return _attention(b, node, *inputs)
        if node.op == "concat" and _has_many_parts(node):
            return _joined_from_memory(b, node, inputs)
        return within_code_limits(b, node, inputs)

    return with_stored_results(rewrite(graph, rule))


def with_stored_results(graph: Graph) -> Graph:
    """Makes each output an array of its own, even one that repeats an input or another output."""
    b = Builder()
    outputs = {
        name: x if name in graph.placeholders else b.emit("copy", x, output=name)
        for name, x in graph.outputs.items()
    }
    updates = {
        name: x if op_of(x).writes_in_place else b.emit("copy", x, output=("new", name))
        for name, x in graph.updates.items()
    }
    return replace(graph, outputs=outputs, updates=updates)
