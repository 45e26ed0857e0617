"""Reads the keys of a GGUF file that describe its model, and refuses those that nobody reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernweave.frontends.gguf.container import StoredTensor
from kernweave.frontends.gguf.tensor_types import FLOATS
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.json_fields import Field
from kernweave.support.limits import LARGEST_CONFIG_SIZE, MOST_LAYERS

# These say nothing about the logits of text.
_IDLE = (
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "use_parallel_residual",  # Early files of Qwen have it by mistake.
    "n_deepstack_layers",
    "deepstack_mapping",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "ple.image_token_id",
)
# These change nothing while they have one of the values given.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
_ROTATED_WEIGHTS = "prism."  # Such a file's layers need their inputs rotated too.


class Metadata:
    """A file's keys, by their names after that of the architecture, and its tensors."""

    def __init__(self, keys: Field, architecture: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._keys, self._prefix, self.tensors = keys, f"{architecture}.", tensors
        self._unread = {x for x in keys.value if x.startswith((self._prefix, _ROTATED_WEIGHTS))}
        self.read_tensors: set[str] = set()
        self.blocks = self.size("block_count")
        if self.blocks > MOST_LAYERS:
            self.field("block_count").fail(f"{self.blocks} is too large", UnsupportedError)
        # The last blocks may be those of a multi-token head.
        self.layers = self.blocks - self.field("nextn_predict_layers", 0).integer(0)
        if self.layers < 1:
            self.field("nextn_predict_layers").expect(f"less than the {self.blocks} blocks")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._keys.value

    def field(self, key: str, default: Any = None) -> Field:
        """Returns a key's value. Without a default, the file has to have it."""
        self._unread.discard(name := self._prefix + key)
        if default is None and key not in self:
            raise ModelError(f"{self._keys.label}: its metadata lacks {name!r}")
        return self._keys.get(name, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a size. A file may list one for each layer, but they have to be the same."""
        given = self.field(key, default)
        listed = given.value if isinstance(given.value, list) else []
        if any(size != listed[0] for size in listed[1:]):
            given.fail("layers of different sizes are not supported", UnsupportedError)
        first = Field(listed[0], given.label, given.error, given.path) if listed else given
        if first.integer(1) > LARGEST_CONFIG_SIZE:
            given.fail(f"{first.value} is too large", UnsupportedError)
        return first.integer()

    def number(self, key: str, default: float | None = None) -> float:
        given = self.field(key, default)
        return given.number() if 0 <= given.number() < 1e30 else given.expect("0 or more")

    def for_each_layer(self, key: str) -> list[Field]:
        given = self.field(key)
        if not isinstance(given.value, list) or len(given.value) not in (self.layers, self.blocks):
            given.expect(f"a value for each of the {self.layers} layers")
        return given.elements()[: self.layers]

    def pattern(self, key: str, period: int) -> list[bool]:
        """Returns a flag for each layer. A period stands for flags of which each last is false."""
        if isinstance(self.field(key, period).value, list):
            return [x.flag() for x in self.for_each_layer(key)]
        period = self.size(key, period)
        return [(layer + 1) % period != 0 for layer in range(self.layers)]

    def vector(self, name: str, length: int) -> list[float]:
        """Returns a small tensor that belongs in a config."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.shape != (length,) or tensor.type_name not in FLOATS:
            raise ModelError(f"{self._keys.label}: it needs a tensor {name!r} of {length} floats")
        self.read_tensors.add(name)
        return list(tensor.read().view(FLOATS[tensor.type_name])[0].astype(np.float64).tolist())

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            key, given = name.removeprefix(self._prefix), self._keys[name]
            if key not in _IDLE and given.value not in _NEUTRAL.get(key, ()):
                given.fail(
                    "this key is not supported, and it may change what the model computes",
                    UnsupportedError,
                )
