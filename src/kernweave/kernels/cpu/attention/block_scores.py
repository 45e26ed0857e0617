"""The sparse-attention indexer's scores, taken from the pooled keys where the cache holds them."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, ceil_div, estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.attention.key_scores import KeyScores
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import cached_schedule, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value

_RUN = 8  # blocks of keys for which the queries are taken once


def generate_block_scores(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (q, k) = Emitter(group, context), group.anchor.inputs
    f, indices, lanes = e.f, e.indices, e.indices.lanes
    (tokens, blocks), heads, features = group.domain, estimate(q.shape[1]), estimate(q.shape[2])
    plan = cached_schedule(e.target, context.knobs, heads, features, shares_keys=True)
    scorer = KeyScores(e, q, k, heads, plan.tokens, plan.keys)
    extents = (ceil_div(blocks, _RUN * plan.keys), ceil_div(tokens, plan.tokens))
    units, work = extents[0] * extents[1], tokens * blocks * heads * features
    tasks = task_count(context.knobs, units, 2 * work)
    flush_denormals(e)
    with indices.share(units, e.task, tasks) as unit:
        run, batch = unravel(unit, extents)
        first, end = indices.value(batch * plan.tokens), indices.value(blocks)
        count = f.min(indices.value(tokens) - first, plan.tokens)
        scorer.take_queries(first, count, 0, 1.0)
        begin = indices.value(run * _RUN * plan.keys)
        with f.loop(begin, f.min(begin + _RUN * plan.keys, end), plan.keys) as start:

            def key(number: Value) -> Value:
                return e.address(k, (indices.bind(f.min(start + number, end - 1), blocks), 0))

            length = f.min(end - start, plan.keys)
            scorer.compute(key, length, count * heads, [lambda number: key(number + plan.keys)])
            with f.loop(0, count) as token:

                def finish(block: Dim, vector: Value, _: int) -> None:
                    total = f.variable(0.0, F32.of(lanes))
                    with f.loop(token * heads, (token + 1) * heads) as row:
                        product = f.load(scorer.at(row, vector * lanes - start), F32.of(lanes))
                        total.set(total.get() + f.max(product, 0.0))
                    e.epilogue((indices.bind(first + token, tokens), block), total.get())

                indices.sweep(blocks, finish, start / lanes, (start + plan.keys) / lanes)
    return e.finish("block_scores", tasks, 2 * work)
