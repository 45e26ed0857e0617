"""Pads a product's operands, so that a micro-kernel can read its narrow numbers in whole words."""

from __future__ import annotations

from kernweave.contract.symbolic import Dim, product
from kernweave.ir.builder import Builder
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import Node


def summed_run(node: Node) -> Dim:
    """Returns how many neighbours of the left operand meet in one sum: a row, or a tap's group."""
    groups: int = node.attrs.get("groups", 1)
    return node.inputs[0].shape[-1] // groups


def in_whole_words(b: Builder, node: Node, x: Node, multiple: int, is_left: bool) -> Node:
    """Pads each run of the depth of `x`, an operand for the product `node`, with zeros."""
    if node.op != "conv":
        return pad_axis(b, x, -1 if is_left else -2, multiple)
    groups, taps = node.attrs["groups"], product(node.attrs["window"].sizes)
    if is_left:
        runs = b.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
        runs = pad_axis(b, runs, -1, multiple)
        return b.reshape(runs, (*x.shape[:-1], groups * runs.shape[-1]))
    runs = pad_axis(b, b.reshape(x, (taps, x.shape[0] // taps, x.shape[1])), 1, multiple)
    return b.reshape(runs, (taps * runs.shape[1], x.shape[1]))
