"""Attention for queries that are too few to fill the lanes, such as one token's in a decoder.

It is the running softmax of `fused`, for one query at a time. The keys lie along the lanes of the
scores, and the features along those of the sums. What is carried from block to block is float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from kernweave.contract.symbolic import Dim, Shape, estimate
from kernweave.ir.ops.attention import apply_steps
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.row_products import dot_products, first_lanes, sum_of_rows
from kernweave.kernels.emitter import Emitter
from kernweave.loopir.function import F32, F64, I64, Value
from kernweave.loopir.math import softmax_shift

_KEYS = 512  # in one block
_STRIP = 4  # vectors of features that are summed together


class FewQueries:
    """Attends over float32 keys and values that have dense rows, which are `pitches` apart.

    The queries are multiplied by `factor`, and `exp` turns a score below the peak into a weight.
    """

    def __init__(
        self, e: Emitter, pitches: tuple[int, int], factor: float, exp: Callable[[Value], Value]
    ) -> None:
        assert e.group.anchor is not None
        self._e, self._node, self._factor, self._exp = e, e.group.anchor, factor, exp
        self._f, self._indices, self._lanes = e.f, e.indices, e.indices.lanes
        self._q, self._k, self._v, *self._extras = self._node.inputs
        self._key_pitch, self._value_pitch = (e.f.value(pitch, I64) for pitch in pitches)
        self._keys, self._vector = self._k.shape[-2], F32.of(self._lanes)
        self._depth, self._features = estimate(self._q.shape[-1]), estimate(self._v.shape[-1])
        self._query, self._scores = e.scratch(4 * (self._depth + self._lanes)), e.scratch(4 * _KEYS)
        self._sums = e.scratch(8 * (self._features + self._lanes))

    def attend(self, head: Shape, query: Dim) -> None:
        e, f, indices, lanes, vector = self._e, self._f, self._indices, self._lanes, self._vector

        def load(feature: Dim, number: Value, _: int) -> None:
            numbers = f.value(e.read(self._q, (*head, query, feature)), vector)
            f.store(self._query.at(number * lanes), numbers * self._factor)

        indices.sweep(self._depth, load)
        with f.loop(0, self._features, lanes) as first:
            f.store(self._sums.at(first, F64), f.value(0.0, F64.of(lanes)))
        peak, total = f.variable(-math.inf, vector), f.variable(0.0, F64.of(lanes))
        with f.loop(0, keys := indices.value(self._keys), _KEYS) as start:
            count, old_peak = f.min(keys - start, _KEYS), peak.get()
            peak.set(f.max(old_peak, self._score(head, query, start, count)))
            shift, added = softmax_shift(peak.get()), f.variable(0.0, vector)
            with f.loop(0, count, lanes) as first:
                weights = self._exp(f.load(self._scores.at(first), vector) - shift)
                f.store(self._scores.at(first), weights)
                added.set(added.get() + weights)
            fade = self._exp(old_peak - shift).to(F64)
            total.set(total.get() * fade + f.across(added.get(), Value.__add__).to(F64))
            self._add_values(head, start, count, fade)
        is_valid = total.get() > 0.0 if self._node.attrs["zero_nan"] else keys > 0
        inverse = 1.0 / total.get()

        def finish(feature: Dim, number: Value, _: int) -> None:
            sums = f.load(self._sums.at(number * lanes, F64), F64.of(lanes))
            e.epilogue((*head, query, feature), f.select(is_valid, (sums * inverse).to(F32), 0.0))

        indices.sweep(self._features, finish)

    def _score(self, head: Shape, query: Dim, start: Value, count: Value) -> Value:
        """Stores a block's scores, padded with minus infinity, and returns the highest."""
        e, f, indices, lanes = self._e, self._f, self._indices, self._lanes
        highest = f.variable(-math.inf, self._vector)
        with f.loop(0, count, lanes) as first:
            keys = e.address(self._k, (*head, indices.bind(start + first, self._keys), 0))
            scores = dot_products(e, self._query, self._depth, keys, self._key_pitch, count - first)
            with indices.vector((start + first) / lanes, self._keys) as key:
                extras = [e.read(extra, (*head, key, query)) for extra in self._extras]
                scores = apply_steps(
                    self._node.attrs["steps"],
                    scores,
                    extras,
                    lambda op, *x: elementwise.apply(op, e.target, *x),
                )
            scores = f.select(first_lanes(count - first, lanes), scores, -math.inf)
            f.store(self._scores.at(first), scores)
            highest.set(f.max(highest.get(), scores))  # It ignores a NaN, which shows in the total.
        return f.across(highest.get(), f.max)

    def _add_values(self, head: Shape, start: Value, count: Value, fade: Value) -> None:
        e, f, lanes, features = self._e, self._f, self._lanes, self._features
        values = e.address(self._v, (*head, self._indices.bind(start, self._keys), 0))

        def add_strip(first: Value, width: int) -> None:
            masks: list[Value | None] = [None] * (width // lanes)
            masks += [self._indices.last_lanes(width)] * (width % lanes > 0)
            corner, pitch = values.at(first), self._value_pitch
            strip = sum_of_rows(e, [self._scores], count, corner, pitch, masks)
            for number, added in enumerate(strip):
                place = self._sums.at(first + number * lanes, F64)
                f.store(place, f.load(place, F64.of(lanes)) * fade + added.to(F64))

        rest = features % (_STRIP * lanes)
        if features > rest:
            with f.loop(0, features - rest, _STRIP * lanes) as first:
                add_strip(first, _STRIP * lanes)
        if rest:
            add_strip(f.value(features - rest, I64), rest)
