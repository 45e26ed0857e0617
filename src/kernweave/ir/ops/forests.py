"""Forests of decision trees, in the two forms that `lowerings/forests/` lays out.

Both ops take integer `keys` of shape [rows, columns], and each branch sends a row to the right if
one of its keys is above a threshold. The trees come in groups of equal size. The result has the
shape [groups, width, rows], and combines the `width` values of the leaves that a row reaches in a
group, in the order of the trees. `kind` is "sum", "min" or "max".

The other operands are constant tables, which the kernels trust: every number in them has to lie in
range, and no path may lead in a circle.
"""

from __future__ import annotations

import numpy as np

from kernweave.ir.dtypes import INT32
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check

WORD_LEAVES = 32
VALUE_LANES = 4  # The rows of a walk's `values` are padded to a multiple of this.
COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def value_dtype(key_dtype: DType) -> DType:
    return np.dtype(f"f{key_dtype.itemsize}")


def _check(keys: Node, *tables: Node) -> None:
    check(
        keys.rank == 2 and keys.dtype.itemsize in (4, 8), f"{keys} cannot be the keys of a forest"
    )
    check(all(x.static for x in tables), "the tables of a forest must be constants")


def _walk_rule(keys: Node, nodes: Node, roots: Node, *values: Node, kind: str, width: int) -> Typed:
    """Follows each tree from its root. `roots` is [groups, trees], and numbers rows of `nodes`.

    A row of `nodes` is a threshold and a link. The link's low half names a column, and its signed
    high half is the distance to the left child, which the right child follows. A leaf's link is 0,
    and so are the keys of column 0, so that a walk stays at a leaf. In place of a threshold a leaf
    has the bits of its value or, if there are `values`, the number of their row.
    """
    _check(keys, nodes, roots, *values)
    check(keys.dtype == nodes.dtype and keys.dtype.kind == "u", "a walk takes unsigned keys")
    return value_dtype(keys.dtype), (roots.shape[0], width, keys.shape[0])


def _walk(
    out: Sizes, keys: Array, nodes: Array, roots: Array, *values: Array, kind: str, width: int
) -> Array:
    rows, result = np.arange(len(keys)), np.empty(out, value_dtype(keys.dtype))
    for group, own in enumerate(roots):
        at = np.repeat(own[:, None].astype(np.int64), len(keys), axis=1)
        while (links := nodes[at, 1].view(f"i{keys.itemsize}")).any():
            distances, columns = np.divmod(links, 1 << 4 * keys.itemsize)
            at += distances + (keys[rows, columns] > nodes[at, 0])
        leaves = nodes[at, :1]
        found = values[0][leaves[..., 0], :width] if values else leaves.view(result.dtype)
        result[group] = COMBINE[kind].accumulate(found)[-1].T
    return result


def _sweep_rule(
    keys: Node, tests: Node, words: Node, trees: Node, values: Node, *, kind: str
) -> Typed:
    """Tests every branch of each tree, and takes the leftmost leaf that no test rules out.

    The leaves are the bits of words. `trees` is [groups, trees, 2], with each tree's first word and
    the word after its last. Word n has the rows of `tests` from `words[n]` up to `words[n + 1]`. A
    test is a column, a threshold, and the bits that remain if the key is above that. `values` has a
    row for each bit.
    """
    _check(keys, tests, words, trees, values)
    check(keys.dtype == INT32, "a sweep takes keys of 32 bits")
    return FLOAT32, (trees.shape[0], values.shape[1], keys.shape[0])


def _sweep(
    out: Sizes, keys: Array, tests: Array, words: Array, trees: Array, values: Array, *, kind: str
) -> Array:
    def surviving_bits(word: int) -> Array:
        column, threshold, kept = tests[words[word] : words[word + 1]].T
        bits = np.bitwise_and.reduce(np.where(keys[:, column] > threshold, kept, -1), axis=1)
        return np.asarray(bits[:, None] >> np.arange(WORD_LEAVES) & 1)

    def reached(first: int, end: int) -> Array:
        bits = np.hstack([surviving_bits(word) for word in range(first, end)])
        return np.asarray(values[WORD_LEAVES * first + bits.argmax(1)].T)

    return np.array([COMBINE[kind].accumulate([reached(*x) for x in own])[-1] for own in trees])


OPS = [
    Op(
        "walk_trees", Kind.STRUCTURED, _walk_rule, _walk, dense_operands=(0,), is_discontinuous=True
    ),
    Op("sweep_trees", Kind.STRUCTURED, _sweep_rule, _sweep, reads_once=True, is_discontinuous=True),
]
