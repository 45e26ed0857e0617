"""A GGUF file's tensors as the checkpoint had them, before llama.cpp's converter changed them.

Quantised tensors are only cut up, joined and reordered, so their blocks stay as they are stored.
"""

from __future__ import annotations

import math
import re

import numpy as np

from kernweave.frontends.gguf.container import StoredTensor
from kernweave.frontends.gguf.model import GgufModel
from kernweave.frontends.gguf.names import FUSED, Names
from kernweave.frontends.gguf.tensor_types import FLOATS, QUANTISED
from kernweave.ir.builder import Builder
from kernweave.ir.formats.blocks import block_weights
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import ModelError, UnsupportedError

Shape = tuple[int, ...]

_PARTS = re.compile(r"(blk\.\d+\.|)(.*?)(\.weight|\.bias|)")
_ONE_FOR_EACH_HEAD = ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
_OUTSIDE_LAYERS = re.compile(r"(token_embd|output|output_norm|output_hc_(norm|down|up))\.weight")


def _split(name: str) -> tuple[str, str, str]:
    """Returns the layer, the kind and the ending of a stored tensor's name."""
    found = _PARTS.fullmatch(name)
    return (found[1], found[2], found[3]) if found else ("", name, "")


def _rows_axis(name: str, shape: Shape) -> int:
    return max(len(shape) - (1 if name.endswith(".bias") else 2), 0)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _constant(b: Builder, tensor: StoredTensor) -> Node:
    if (dtype := FLOATS.get(tensor.type_name)) is not None:

        def read(rows: slice = slice(None)) -> np.ndarray:
            return tensor.read(rows).view(dtype)

        node = b.weight(lambda: read().reshape(tensor.shape), dtype, tensor.shape, read_rows=read)
        return b.cast(node, FLOAT32)
    kind = QUANTISED[tensor.type_name]
    return block_weights(b, kind.format, tensor.shape, lambda x: kind.unpack(tensor.read(x)))


class GgufWeights:
    """The decoder frontend's `Weights`, for a GGUF file."""

    def __init__(self, b: Builder, model: GgufModel) -> None:
        self._b, self._model, self.label = b, model, model.label
        self._tensors, self._config = model.tensors, model.config.value
        self._names = Names(model.name, self._config["num_hidden_layers"])
        self._nodes: dict[str, Node] = {}
        self._rows_taken: dict[str, dict[str, int]] = {}  # of each fused tensor, by each part
        blocks = self._config["num_hidden_layers"] + self._config.get("mtp_num_hidden_layers", 0)
        layers = {f"blk.{number}." for number in range(blocks)}
        for name in sorted(self._tensors.keys() - {self._config.get("ngram_table")}):
            if _split(name)[0] not in layers and not _OUTSIDE_LAYERS.fullmatch(name):
                raise UnsupportedError(f"{self.label}: its metadata gives no use for {name!r}")
        self.unused = {name.replace("blk.", "layers.", 1) for name in self._tensors}

    def _use(self, stored: str) -> None:
        self.unused.discard(stored.replace("blk.", "layers.", 1))

    def _fused_with(self, stored: str) -> str | None:
        """Returns the file's tensor of which this one is a part."""
        layer, kind, ending = _split(stored)
        wholes = (layer + whole + ending for whole, parts in FUSED.items() if kind in parts)
        return next((name for name in wholes if name in self._tensors), None)

    def _parts_of(self, stored: str) -> list[str]:
        """Returns the file's tensors that are this one's parts."""
        layer, kind, ending = _split(stored)
        parts = [layer + part + ending for part in FUSED.get(kind, ())]
        return parts if all(name in self._tensors for name in parts) else []

    def __contains__(self, name: str) -> bool:
        if (stored := self._names.stored(name)) is None:
            return False
        return stored in self._tensors or bool(self._fused_with(stored) or self._parts_of(stored))

    def _wrong_shape(self, stored: str, wanted: str) -> ModelError:
        found = list(self._tensors[stored].shape)
        return ModelError(
            f"{self.label}: {stored!r} has the shape {found}, but its metadata calls for {wanted}"
        )

    def _whole(self, stored: str, shape: Shape) -> Node:
        """Returns a tensor of the file. The converter drops axes of size 1."""
        tensor = self._tensors[stored]
        if [x for x in tensor.shape if x != 1] != [x for x in shape if x != 1]:
            raise self._wrong_shape(stored, str(list(shape)))
        if stored not in self._nodes:
            self._nodes[stored] = _constant(self._b, tensor)
        return self._b.reshape(self._nodes[stored], shape)

    def _stored_rows(self, stored: str, shape: Shape, axis: int) -> int:
        """Returns the rows that a tensor has if its other sizes are those of `shape`."""
        return math.prod(self._tensors[stored].shape) // math.prod(_resized(shape, axis, 1))

    def _part(self, stored: str, fused: str, shape: Shape) -> Node:
        axis, kind, (_, fused_kind, _) = _rows_axis(stored, shape), _split(stored)[1], _split(fused)
        rows, total = shape[axis], self._stored_rows(fused, shape, axis)
        parts, taken = FUSED[fused_kind], self._rows_taken.setdefault(fused, {})
        taken[kind] = rows
        # All parts but the first are equally long.
        start = 0 if kind == parts[0] else total - rows * (len(parts) - parts.index(kind))
        is_last = len(taken) == len(parts)
        if not 0 <= start <= total - rows or (is_last and sum(taken.values()) != total):
            raise self._wrong_shape(
                fused, " and ".join(f"{n} rows of {x}" for x, n in taken.items())
            )
        if is_last:
            self._use(fused)
        whole = self._whole(fused, _resized(shape, axis, total))
        if fused_kind == "ssm_ba":
            if total != 2 * rows:
                raise self._wrong_shape(fused, f"{2 * rows} rows")
            groups = self._config["linear_num_key_heads"]
            whole = self._swapped(whole, 0, (1, groups, 2, rows // groups))
        return self._b.narrow(whole, axis, start, rows)

    def _joined(self, stored: str, parts: list[str], shape: Shape) -> Node:
        axis, kind, config = _rows_axis(stored, shape), _split(stored)[1], self._config
        later = {  # the rows of each part but the first
            "attn_qkv": config["num_key_value_heads"] * config["head_dim"],
            "indexer.qk_proj": config.get("indexer_head_dim"),
        }.get(kind, shape[axis] // len(parts))
        sizes = [shape[axis] - later * (len(parts) - 1), *[later] * (len(parts) - 1)]
        shapes = (_resized(shape, axis, size) for size in sizes)
        return self._b.concat([*map(self._tensor, parts, shapes)], axis)

    def _tensor(self, stored: str, shape: Shape) -> Node:
        if stored in self._tensors:
            self._use(stored)
            return self._whole(stored, shape)
        if fused := self._fused_with(stored):
            return self._part(stored, fused, shape)
        if parts := self._parts_of(stored):
            return self._joined(stored, parts, shape)
        raise ModelError(f"{self.label}: its metadata calls for {stored!r}, which it lacks")

    def _swapped(self, x: Node, axis: int, sizes: tuple[int, int, int, int]) -> Node:
        """Takes an axis as one of four `sizes`, and reorders it by swapping the middle two."""
        b = self._b
        if axis == x.rank - 1 and axis:  # Blocks run along this axis, so it takes a gather.
            order = np.arange(math.prod(sizes)).reshape(sizes).swapaxes(1, 2).ravel()
            return b.emit("gather", x, b.constant(order), axis=axis)
        spread = b.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
        order = np.arange(spread.rank)
        order[[axis + 1, axis + 2]] = axis + 2, axis + 1
        return b.reshape(b.transpose(spread, order.tolist()), x.shape)

    def _with_grouped_heads(self, kind: str, x: Node, shape: Shape) -> Node:
        """Puts the value heads that share a key head of a DeltaNet next to each other."""
        b, config = self._b, self._config
        groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        width = 1 if kind in _ONE_FOR_EACH_HEAD else config["linear_value_head_dim"]
        if groups in (1, heads) or kind == "ssm_norm":
            return x
        axis, sizes = int(kind == "ssm_out"), (1, heads // groups, groups, width)
        before = shape[axis] - heads * width  # the queries and the keys
        values = self._swapped(b.narrow(x, axis, before, heads * width), axis, sizes)
        return b.concat([b.narrow(x, axis, 0, before), values], axis) if before else values

    def _gpt_oss_experts(self, stored: str, shape: Shape) -> Node:
        """Returns gpt-oss's experts, which are [depth, columns] with the gates at even columns."""
        b, is_matrix = self._b, len(shape) == 3
        shape = (shape[0], shape[2], shape[1]) if is_matrix else shape
        x = self._tensor(stored, shape)
        if "gate_up" in stored:
            x = self._swapped(x, 1, (1, 2, shape[1] // 2, 1))
        return b.swap_last(x) if is_matrix else x

    def __call__(self, name: str, shape: Shape) -> Node:
        b, architecture = self._b, self._model.architecture
        if (stored := self._names.stored(name)) is None:
            raise ModelError(f"{self.label}: its metadata calls for {name!r}, which it lacks")
        kind = _split(stored)[1]
        if self._model.name == "gpt-oss" and kind in ("ffn_gate_up_exps", "ffn_down_exps"):
            return self._gpt_oss_experts(stored, shape)
        x = self._tensor(stored, shape)
        if architecture.pairs_neighbours and kind in ("attn_q", "attn_k"):
            width = self._config["head_dim"]
            x = self._swapped(x, 0, (shape[0] // width, width // 2, 2, 1))
        if architecture.tiles_value_heads and ".linear_attn." in name:
            x = self._with_grouped_heads(kind, x, shape)
        if architecture.norms_plus_one and "norm" in kind and kind != "ssm_norm":
            x = b.apply("sub", x, 1)
        return b.apply("log", b.apply("neg", x)) if kind == "ssm_a" else x
