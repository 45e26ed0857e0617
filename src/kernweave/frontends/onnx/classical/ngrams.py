"""TfIdfVectorizer, which counts n-grams.

The n-grams form a trie, in which each level numbers the prefixes of one length. Every position of
the text goes down that trie, with one lookup for each level.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.lookup import looked_up, picked
from kernweave.lowerings.scatters import scatter_elements
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import MOST_FOLDED_ELEMENTS, MOST_WRITTEN_OUT, check_limit


class _Level(NamedTuple):
    keys: Array  # each joins the number of a shorter prefix with that of the next word
    columns: Array  # of the n-gram that ends with each prefix, or -1; one more -1 is for no prefix


def _levels(s: Site, words: Array, radix: int, shortest: int, longest: int) -> list[_Level]:
    """Builds the trie, given the number of each word of the pool."""
    starts, columns = fields.integers(s, "ngram_counts"), fields.integers(s, "ngram_indexes")
    lengths, sizes = np.arange(1, starts.size + 1), np.diff(starts, append=words.size)
    fits = (
        starts.size > 0 and starts.min() >= 0 and sizes.min() >= 0 and not (sizes % lengths).any()
    )
    check(bool(fits), "ngram_counts does not divide the pool into n-grams")
    lengths = np.repeat(lengths, sizes // lengths)  # now of each n-gram
    check(
        columns.size >= lengths.size and columns.min(initial=0) >= 0, "each n-gram needs an index"
    )
    places, prefixes = starts[0] + np.cumsum(lengths) - lengths, np.zeros_like(lengths)
    levels = []
    for length in range(1, min(longest, lengths.max(initial=1)) + 1):
        going = np.flatnonzero(lengths >= length)
        joined = prefixes[going] * radix + words[places[going] + length - 1]
        keys, prefixes[going] = np.unique(joined, return_inverse=True)
        level, ending = _Level(keys, np.full(keys.size + 1, -1)), np.flatnonzero(lengths == length)
        if length >= shortest:
            level.columns[prefixes[ending]] = columns[ending]
        levels.append(level)
    return levels


def _found_columns(words: Term, radix: int, levels: list[_Level], skips: int) -> Iterator[Node]:
    """Yields, for each length and each distance, the column of the n-gram at each position."""
    b, length = words.b, words.node.shape[1]

    def descend(joined: Term, level: _Level) -> Term:
        count = level.keys.size
        return Term(b, looked_up(joined, level.keys, np.arange(count), count))

    first = descend(words, levels[0])
    yield picked(levels[0].columns, first).node
    for distance in range(1, skips + 2):
        prefix = first
        for depth, level in enumerate(levels[1:], 1):
            margins = {"before": (0, 0), "after": (0, depth * distance)}
            padded = b.emit("pad", words.node, b.constant(radix - 1, INT64), **margins)
            prefix = descend(prefix * radix + b.narrow(padded, 1, depth * distance, length), level)
            yield picked(level.columns, prefix).node


def _column_weights(indexes: Array, weights: Array, width: int) -> Array:
    """Returns the weight of each column, given that of each n-gram."""
    fields.check_lengths(ngram_indexes=indexes, weights=weights)
    found = np.zeros(width, np.float32)
    found[indexes] = weights
    if not np.array_equal(found[indexes], weights, equal_nan=True):
        raise UnsupportedError("n-grams that share a column but not its weight")
    return found


def _tf_idf(s: Site) -> Node:
    b, mode, strings = s.b, s.attr("mode", ""), fields.strings(s, "pool_strings")
    x = fields.need_strings(s, 0, strings.size > 0)
    check(x.rank <= 2 and x.dtype.kind == "i", f"it takes a vector or a matrix of tokens, not {x}")
    check(mode in ("TF", "IDF", "TFIDF"), f"{mode!r} is not a mode")
    shortest, longest, skips = map(s.attr, ("min_gram_length", "max_gram_length", "max_skip_count"))
    check(0 < shortest <= longest and skips >= 0, "its lengths or its skip count are out of range")
    check_limit(longest * (skips + 1), MOST_WRITTEN_OUT, "it looks for {} kinds of n-gram")
    known, pool = np.unique(
        fields.one_of(fields.integers(s, "pool_int64s"), strings), return_inverse=True
    )
    levels = _levels(s, pool, known.size + 1, shortest, longest)
    tokens = Term(b, x if x.rank == 2 else b.reshape(x, (1, x.size)))
    words = Term(b, looked_up(tokens, known, np.arange(known.size), known.size))
    columns = Term(b, b.concat(list(_found_columns(words, known.size + 1, levels, skips)), 1))

    indexes = fields.integers(s, "ngram_indexes")
    check_limit(width := int(indexes.max(initial=0)) + 1, MOST_FOLDED_ELEMENTS, "it has {} columns")
    zeros = b.broadcast(b.constant(0, FLOAT32), (tokens.node.shape[0], width))
    hits = columns.apply("max", 0).node, (columns >= 0).to(FLOAT32).node
    counts, weights = (
        Term(b, scatter_elements(b, zeros, *hits, 1, "sum")),
        fields.floats(s, "weights"),
    )
    if mode == "IDF":
        counts = counts.apply("min", 1)
    if mode != "TF" and weights.size:
        counts *= b.constant(_column_weights(indexes, weights, width))
    return counts.node if x.rank == 2 else b.reshape(counts.node, (width,))


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _tf_idf}
