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
from kernweave.ir.graph import FLOAT32, FLOAT64, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.support.errors import check

WORD_LEAVES = 32
VALUE_LANES = 4  # The rows of a walk's `values` are padded to a multiple of this.
VALUE_DTYPES = {INT32: FLOAT32, INT64: FLOAT64}  # by the dtype of the keys
COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def _check(keys: Node, *tables: Node) -> None:
    check(keys.rank == 2 and keys.dtype in VALUE_DTYPES, f"{keys} cannot be the keys of a forest")
    check(all(x.static for x in tables), "the tables of a forest must be constants")


def _walk_rule(
    keys: Node, nodes: Node, roots: Node, *values: Node, kind: str, column_bits: int, width: int
) -> Typed:
    """Follows each tree from its root. `roots` is [groups, trees], and numbers rows of `nodes`.

    A row of `nodes` is a threshold and a link. The link's low `column_bits` name a column, and the
    others give the distance to the left child, which the right child follows. A leaf's link is 0,
    and column 0 has to hold the lowest integer, so that a walk stays at a leaf. In place of a
    threshold a leaf has the bits of its value or, if there are `values`, the number of their row.
    """
    _check(keys, nodes, roots, *values)
    return VALUE_DTYPES[keys.dtype], (roots.shape[0], width, keys.shape[0])


def _walk(
    out: Sizes,
    keys: Array,
    nodes: Array,
    roots: Array,
    *values: Array,
    kind: str,
    column_bits: int,
    width: int,
) -> Array:
    rows, result = np.arange(len(keys)), np.empty(out, VALUE_DTYPES[keys.dtype])
    for group, own in enumerate(roots):
        at = np.repeat(own[:, None].astype(np.int64), len(keys), axis=1)
        while (links := nodes[at, 1]).any():
            at += (links >> column_bits) + (keys[rows, links % (1 << column_bits)] > nodes[at, 0])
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
    Op("sweep_trees", Kind.STRUCTURED, _sweep_rule, _sweep, is_discontinuous=True),
]
