"""The scores by which sparse attention's indexer ranks the blocks of a KV cache.

Each block of the cache has one pooled key, which is read where the cache holds it. A token's score
for a block is the sum, over the indexer's heads, of max(query . key, 0). A unit of work scores a
few tokens against a stretch of the pooled keys.
"""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.attention.key_scores import KeyScores
from kernweave.kernels.cpu.attention.schedule import cached_schedule
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value

_PASSES = 8  # of the scorer, for which a unit loads its queries once


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.e, (q, self.k) = Emitter(group, context), group.anchor.inputs
        self.tokens, self.keys = group.domain
        self.heads, self.features = estimate(q.shape[1]), estimate(q.shape[2])
        self.plan = cached_schedule(
            context.target, context.knobs, self.heads, self.features, shares_keys=True
        )
        self.scorer = KeyScores(self.e, q, self.k, self.heads, self.plan.tokens, self.plan.keys)

    def generate(self) -> Kernel:
        e, f, indices, plan = self.e, self.e.f, self.e.indices, self.plan
        unit_keys = _PASSES * plan.keys
        extents = (ceil_div(self.keys, unit_keys), ceil_div(self.tokens, plan.tokens))
        work = self.tokens * self.keys * self.heads * self.features
        tasks = task_count(e.context.knobs, product(extents), 2 * work)
        flush_denormals(e)
        with indices.share(product(extents), e.task, tasks) as unit:
            stretch, batch = unravel(unit, extents)
            first_token, end = indices.value(batch * plan.tokens), indices.value(self.keys)
            tokens = f.min(indices.value(self.tokens) - first_token, plan.tokens)
            self.scorer.take_queries(first_token, tokens, 0, 1.0)
            first_key = indices.value(stretch * unit_keys)
            with f.loop(first_key, f.min(first_key + unit_keys, end), plan.keys) as start:
                self._score_keys(start, end, tokens)
                with f.loop(0, tokens) as token:
                    self._sum_heads(first_token, token, start)
        return e.finish("block_scores", tasks, 2 * work)

    def _score_keys(self, start: Value, end: Value, tokens: Value) -> None:
        """Multiplies the queries by the keys from `start` on, and prefetches the keys after."""
        e, f, most = self.e, self.e.f, self.plan.keys

        def key(number: Value) -> Value:
            return e.address(self.k, (e.indices.bind(f.min(start + number, end - 1), self.keys), 0))

        count = f.min(end - start, most)
        self.scorer.compute(key, count, tokens * self.heads, [lambda number: key(number + most)])

    def _sum_heads(self, first_token: Value, token: Value, start: Value) -> None:
        """Adds up one token's positive products, and runs the epilogue on the sums."""
        f, indices, lanes = self.e.f, self.e.indices, self.e.indices.lanes

        def finish(key: Dim, vector: Value, _: int) -> None:
            total = f.variable(0.0, F32.of(lanes))
            with f.loop(token * self.heads, (token + 1) * self.heads) as row:
                score = f.load(self.scorer.at(row, vector * lanes - start), F32.of(lanes))
                total.set(total.get() + f.max(score, 0.0))
            self.e.epilogue((indices.bind(first_token + token, self.tokens), key), total.get())

        indices.sweep(self.keys, finish, start / lanes, (start + self.plan.keys) / lanes)


def generate_block_scores(group: Group, context: Context) -> Kernel:
    return _Generator(group, context).generate()
