"""The classical operators by name. Some need their scope, so all are listed as structures."""

from __future__ import annotations

from kernweave.frontends.onnx.classical import (
    encoders,
    features,
    linear,
    maps,
    ngrams,
    support_vectors,
    trees,
)
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.frontends.onnx.values import Value
from kernweave.ir.graph import Node


def _structure(converter: Converter) -> Structure:
    def convert(scope: Scope, s: Site, operands: list[Value]) -> list[Node]:
        return [found] if isinstance(found := converter(s), Node) else list(found)

    return convert


STRUCTURES: dict[str, Structure] = {
    name: _structure(converter)
    for family in (encoders, features, linear, ngrams, trees)
    for name, converter in family.CONVERTERS.items()
}
STRUCTURES |= maps.STRUCTURES | support_vectors.STRUCTURES
