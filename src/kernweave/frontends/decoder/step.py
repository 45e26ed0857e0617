"""What all the layers of a step's graph share: its sizes, weights, state and common parts."""

from __future__ import annotations

from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.sequences import TOKENS, Sequences
from kernweave.frontends.decoder.weights import Weights
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.normalisation import rms_norm
from kernweave.lowerings.rotary import rotary_embedding


class Step:
    """The graph of one step while it is built. Its methods add the parts that layers share."""

    def __init__(
        self, b: Builder, config: DecoderConfig, weights: Weights, cache_dtype: DType
    ) -> None:
        self.b, self.config, self._weights = b, config, weights
        self.sequences = Sequences(b, cache_dtype)

    def weight(self, module: str, *shape: int, name: str = "weight") -> Node:
        """Returns a module's weight. The nodes that are made next are attributed to that module."""
        self.b.origins = (Origin.part(module),)
        return self._weights(f"{module}.{name}", shape)

    def linear(self, module: str, x: Node, columns: int) -> Node:
        b, depth = self.b, x.shape[-1]
        assert isinstance(depth, int)
        result = b.emit("matmul", x, b.swap_last(self.weight(module, columns, depth)))
        if module.rpartition(".")[2] not in self.config.biased:
            return result
        return b.apply("add", result, self.weight(module, columns, name="bias"))

    def heads(self, module: str, x: Node, count: int, width: int) -> Node:
        """Returns a linear projection as [tokens, count, width]."""
        return self.b.reshape(self.linear(module, x, count * width), (TOKENS, count, width))

    def norm(self, module: str, x: Node, groups: int = 1) -> Node:
        """Applies a module's RMSNorm over the last axis.

        The QSA models store their gains less 1.
        """
        b, width = self.b, x.shape[-1]
        assert isinstance(width, int)
        gain = b.reshape(self.weight(module, groups * width), (groups, width))
        if self.config.streams:
            gain = b.apply("add", gain, 1)
        return rms_norm(b, x, gain, [x.rank - 1], self.config.epsilon)[0]

    def rotated(self, x: Node, positions: Node | None = None) -> Node:
        """Applies the rotary embedding to [rows, heads, width], by default as the tokens lie."""
        b = self.b
        with b.attributed_to((Origin.part("rotary_emb"),)):
            positions = self.sequences.positions if positions is None else positions
            positions = b.cast(b.reshape(positions, (x.shape[0], 1, 1)), FLOAT32)
            angles = b.apply("mul", positions, b.constant(self.config.frequencies))
            cosines, sines = (b.emit("copy", b.apply(op, angles)) for op in ("cos", "sin"))
        size = 2 * len(self.config.frequencies)
        return rotary_embedding(b, x, cosines, sines, size, whole_pairs=True)
