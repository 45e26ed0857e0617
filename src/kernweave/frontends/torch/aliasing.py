"""Detects arguments that share memory, which Dynamo does not check from call to call.

A graph is always traced as if each argument had memory of its own. It reads every argument before
it updates any, so it is wrong for a call in which an updated argument overlaps another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernweave.frontends.torch.boundary import owner_of
from kernweave.frontends.torch.tensors import borrowed, extent_of, is_readable
from kernweave.support.errors import UnsupportedError

_MOST_WORK: Any = 10_000  # candidates that NumPy tries before two tensors are taken to overlap


def _has_memory(value: Any) -> bool:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_strided and not hasattr(value, "__tensor_flatten__")


def separated(module: Any, examples: Sequence[Any]) -> list[Any]:
    """Returns the graph's example arguments, with a fake tensor for each that shares a storage."""
    storages = [id(x.untyped_storage()) if _has_memory(x) else None for x in examples]
    sharers, result = Counter(storages), list(examples)
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if storages[position] is not None and sharers[storages[position]] > 1:
            like = node.meta["example_value"]  # whose sizes may be symbols
            shape, strides, offset = like.shape, like.stride(), like.storage_offset()
            size = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            with torch._guards.TracingContext.get().fake_mode:
                memory = torch.empty(
                    size if like.numel() else 0, dtype=like.dtype, device=like.device
                )
                fake = memory.as_strided(shape, strides, offset).detach()
            torch._C._set_conj(fake, like.is_conj())
            torch._C._set_neg(fake, like.is_neg())
            result[position] = fake.requires_grad_(like.requires_grad)
    return result


def _may_repeat_elements(tensor: Any) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def share_memory(first: Any, second: Any) -> bool:
    """Returns whether two tensors may have an element in common.

    Two columns of one matrix interleave in memory, but have none in common.
    """
    if not (is_readable(first) and is_readable(second)):
        return True
    try:
        return np.shares_memory(borrowed(first), borrowed(second), max_work=_MOST_WORK)
    except (np.exceptions.TooHardError, UnsupportedError):
        return True


def _updates_overlap(arguments: Sequence[Any], updated: set[int]) -> bool:
    """Returns whether an updated argument shares memory with another argument, or with itself.

    Addresses are compared, because two storages may be views of the same memory.
    """
    tensors = {n: x for n, x in enumerate(arguments) if _has_memory(x) and x.numel()}
    if any(_may_repeat_elements(tensors[n]) for n in updated & tensors.keys()):
        return True
    reaching: list[tuple[int, int]] = []  # the ends and positions of tensors that start earlier
    for start, n in sorted((x.const_data_ptr(), n) for n, x in tensors.items()):
        reaching = [(end, m) for end, m in reaching if end > start]
        for _, m in reaching:
            if (n in updated or m in updated) and share_memory(tensors[n], tensors[m]):
                return True
        reaching.append((start + extent_of(tensors[n]), n))
    return False


class Assumptions:
    """What an ATen graph takes for granted about where its arguments lie."""

    def __init__(self, module: Any, updated: set[int]) -> None:
        self._updated = updated
        placeholders = module.graph.find_nodes(op="placeholder")
        views = module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.as_strided.default
        )
        # An offset that `as_strided` is given counts from the start of the storage.
        owners = {owner_of(x) for x in views if x.args[3:] and x.args[3] is not None}
        self._offsets = {
            n: offset
            for n, node in enumerate(placeholders)
            if node in owners and isinstance(offset := node.meta["val"].storage_offset(), int)
        }

    def broken_by(self, arguments: Sequence[Any]) -> str | None:
        """Returns why the graph would be wrong for these arguments, or None if it is right."""
        if self._updated and _updates_overlap(arguments, self._updated):
            return "It updates an argument whose memory is shared"
        if any(arguments[n].storage_offset() != offset for n, offset in self._offsets.items()):
            return "It calls as_strided on an argument that has moved within its storage"
        return None
