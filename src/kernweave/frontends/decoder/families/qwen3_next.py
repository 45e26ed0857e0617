"""Qwen3-Next: Qwen3.5 with experts, except that its DeltaNet's projections are interleaved."""

from __future__ import annotations

from itertools import accumulate

from kernweave.frontends.decoder.config import Block
from kernweave.frontends.decoder.delta_net import DeltaNet
from kernweave.frontends.decoder.families.qwen3 import has_experts
from kernweave.frontends.decoder.families.qwen3_5 import Qwen35Moe, read_shared_expert
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import Options
from kernweave.frontends.decoder.step import Step, width_of
from kernweave.ir.graph import Node


class _InterleavedDeltaNet(DeltaNet):
    def _parts(self, step: Step, module: str, depth: int, sizes: list[int]) -> list[Node]:
        """Splits a matrix that has, for each key head in turn, so many rows of each part."""
        b, heads = step.b, self.key_heads
        rows = b.reshape(step.weight(module, heads * sum(sizes), depth), (heads, sum(sizes), depth))
        return [
            b.reshape(b.narrow(rows, 1, end - size, size), (heads * size, depth))
            for end, size in zip(accumulate(sizes), sizes, strict=True)
        ]

    def projections(self, step: Step, module: str, x: Node) -> list[Node]:
        depth, group = width_of(x), self.value_heads // self.key_heads
        sizes = [self.key_width] * 2 + [group * self.value_width] * 2
        *qkv, z = self._parts(step, f"{module}.in_proj_qkvz", depth, sizes)
        wide = [step.product(x, matrix) for matrix in (step.b.concat(qkv, 0), z)]
        narrow = self._parts(step, f"{module}.in_proj_ba", depth, [group] * 2)
        return [*wide, *(step.product(x, matrix) for matrix in narrow)]


class Qwen3Next(Qwen35Moe):
    defaults = Qwen35Moe.defaults | {
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }

    def read_delta_net(self, options: Options) -> DeltaNet:
        return _InterleavedDeltaNet.read(options)

    def read_feed_forward(self, options: Options, number: int) -> Block:
        if has_experts(options, number):
            return read_shared_expert(options, options.flag("norm_topk_prob"))
        return MLP.read(options)
