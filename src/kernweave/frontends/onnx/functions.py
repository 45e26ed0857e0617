"""Function bodies: the standard's definitions of operators in terms of other operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from kernweave.frontends.onnx.attributes import refuse_attributes
from kernweave.frontends.onnx.wiring import with_inner_nodes
from kernweave.ir.graph import Node
from kernweave.support.errors import ModelError


class Body(NamedTuple):
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]  # "" where the caller wants none
    opsets: dict[str, int]


def _definition(node: onnx.NodeProto, opsets: Mapping[str, int]) -> tuple[Any, int, bool] | None:
    """Returns the schema, the version of its body, and whether the body depends on the node."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    opset = max(0, min(opsets.get(domain, 1), 2**31 - 1))  # the registry takes 32 bits
    # A name that is not UTF-8 arrives as bytes.
    if {type(node.op_type), type(domain)} != {str} or not onnx.defs.has(
        node.op_type, opset, domain
    ):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain)
    versions = [(x, False) for x in schema.function_opset_versions]
    versions += [(x, True) for x in schema.context_dependent_function_opset_versions]
    # A body states the opsets that it is written in, so a later one will do too.
    return (
        (schema, *min(versions, key=lambda x: (x[0] > opset, abs(x[0] - opset))))
        if versions
        else None
    )


def has_function_body(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    return _definition(node, opsets) is not None


def _type_of(x: Node | None) -> bytes:
    if x is None:
        return b""
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return bytes(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString())


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replaces a node's references to the caller's attributes with their values."""
    for attribute in list(node.attribute):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            node.attribute.remove(attribute)


def function_body(
    node: onnx.NodeProto, opsets: Mapping[str, int], operands: Sequence[Node | None]
) -> Body | None:
    """Returns the nodes that stand for this node, or None if the standard gives none."""
    if (found := _definition(node, opsets)) is None:
        return None
    schema, version, depends_on_node = found
    refuse_attributes([x.name for x in node.attribute if x.name not in schema.attributes])
    try:
        if depends_on_node:
            context = node.SerializeToString(), list(map(_type_of, operands))
            data = schema.get_context_dependent_function_with_opset_version(version, *context)
        else:
            data = schema.get_function_with_opset_version(version)
    except (
        RuntimeError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise ModelError(f"it breaks its schema ({error})") from None
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        return None
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    given |= {x.name: x for x in node.attribute}
    absent = {
        name for n, name in enumerate(function.input) if n >= len(operands) or not operands[n]
    }
    for inner in (x for outer in function.node for x in with_inner_nodes(outer)):
        _bind_attributes(inner, given)
        inner.input[:] = ["" if name in absent else name for name in inner.input]
    outputs = [wanted and name for wanted, name in zip(node.output, function.output, strict=False)]
    versions = {x.domain: x.version for x in function.opset_import}
    return Body(list(function.node), list(function.input), outputs, versions)
