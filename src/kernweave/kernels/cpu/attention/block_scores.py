"""The scores by which sparse attention's indexer ranks the runs of positions in a KV cache.

Each run has one pooled key, which is read where the cache holds it. A token's score for it is the
sum, over the indexer's heads, of max(query . key, 0). A unit of work scores a few tokens against a
stretch of the pooled keys.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.attention.cached_rows import (
    Ahead,
    Listed,
    Pages,
    Run,
    repeat_last,
    start_of,
)
from kernweave.kernels.cpu.attention.key_scores import KeyScores, Stretch
from kernweave.kernels.cpu.attention.schedule import cached_schedule
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.row_products import first_lanes
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value

_PASSES = 8  # of the scorer, for which a unit loads its queries once


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e, (q, self.k, *where) = Emitter(group, context), group.anchor.inputs
        (self.tokens, self.keys), self.ratio = group.domain, group.anchor.attrs["ratio"]
        self.heads, self.features = estimate(q.shape[1]), estimate(q.shape[2])
        self.plan = cached_schedule(context.knobs, self.heads, self.features, shares_keys=True)
        self.pages = Pages(self.e, self.k, where, group.anchor.attrs["longest"])
        self.scorer = KeyScores(self.e, q, self.k, self.heads, self.plan, keeps_order=False)

    def generate(self) -> Kernel:
        e, indices, plan = self.e, self.e.indices, self.plan
        extents = (ceil_div(self.keys, _PASSES * plan.keys), ceil_div(self.tokens, plan.tokens))
        work = self.tokens * self.keys * self.heads * self.features
        tasks = task_count(e.context.knobs, product(extents), 2 * work)
        flush_denormals(e)
        with indices.share(product(extents), e.task, tasks) as unit:
            stretch, batch = unravel(unit, extents)
            first = indices.value(batch * plan.tokens)
            with self.pages.runs(first, plan.tokens, plan.tokens) as run:
                self._score_run(run, indices.value(stretch * _PASSES * plan.keys))
        return e.finish("block_scores", tasks, 2 * work)

    def _score_run(self, run: Run, first: Value) -> None:
        """Scores a unit's keys, from `first` on. Each pass prefetches the next one's."""
        e, f, most = self.e, self.e.f, self.plan.keys
        listed = (_PASSES + 2) * most
        offsets, whole = e.scratch(8 * (listed + most)), (run.position + run.count) / self.ratio
        with f.when(first < whole):
            count = f.min(whole - first, listed)
            self.pages.list_offsets(run.sequence, first, first + count, offsets, self.ratio)
            repeat_last(offsets, count, f.min(count + 2 * most, listed))
            self.scorer.take_queries(run.token, run.count, 0, 1.0)
        end = f.min(first + _PASSES * most, e.indices.value(self.keys))
        with f.loop(first, end, most) as start:
            with f.when(start < whole):
                keys = Listed(start_of(e, self.k, 0), offsets).skipping(start - first)
                count = f.min(whole - start, most)
                stretch = Stretch(count, run.count * self.heads, seen=count)
                self.scorer.compute(keys, stretch, Ahead.of(keys.skipping(most), count))
            with f.loop(0, run.count) as token:
                self._sum_heads(run, token, start)

    def _sum_heads(self, run: Run, token: Value, start: Value) -> None:
        """Adds up one token's positive products, and runs the epilogue on the sums."""
        f, indices, lanes = self.e.f, self.e.indices, self.e.indices.lanes
        whole = (run.position + token + 1) / self.ratio

        def finish(key: Dim, vector: Value, _: int) -> None:
            total = f.variable(0.0, F32.of(lanes))
            with f.loop(token * self.heads, (token + 1) * self.heads) as row:
                score = f.load(self.scorer.at(row, vector * lanes - start), F32.of(lanes))
                total.set(total.get() + f.max(score, 0.0))
            scores = f.select(first_lanes(whole - vector * lanes, lanes), total.get(), -math.inf)
            self.e.epilogue((indices.bind(run.token + token, self.tokens), key), scores)

        indices.sweep(self.keys, finish, start / lanes, (start + self.plan.keys) / lanes)


def generate_block_scores(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
