"""Fills in the template of an exported model's header."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from string import Template

from kernweave.contract.signature import Port
from kernweave.export.c.records import DTYPE_CODES, MAX_RANK, MESSAGE_BYTES, Status
from kernweave.plan.program import Planned, Program

_STRUCTURES = """
//
// A sequence S is two tensors: S.data has its items' elements end to end, and S.shapes has a row
// for each item with its shape, filled up with -1. An optional input X is absent if X.present is 0.
// An output Y of several possible forms has tensors for each, and Y.which numbers the real one."""


def _escaped(text: str) -> str:
    """Escapes as in a C string, so that nothing can end a line, continue one or form a trigraph."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"?\\' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )


def _listed(ports: Sequence[Port]) -> str:
    lines = (
        f'//   "{_escaped(port.name)}": {port.dtype.name} {_escaped(str(list(port.shape)))}'
        for port in ports
    )
    return "\n".join(lines) or "//   none"


def header_text(program: Planned, prefix: str) -> str:
    template = Template(files("kernweave.export.c").joinpath("header.h.in").read_text("ascii"))
    signature = program.signature
    is_plain = isinstance(program, Program) or not (
        program.split.layout or program.split.input_layout
    )
    return template.substitute(
        {status.name: status.value for status in Status},
        prefix=prefix,
        target=program.target.name,
        inputs=_listed(signature.inputs),
        outputs=_listed(signature.outputs),
        structures="" if is_plain else _STRUCTURES,
        input_count=len(signature.inputs),
        output_count=len(signature.outputs),
        max_rank=MAX_RANK,
        message_bytes=MESSAGE_BYTES,
        dtypes=",\n".join(f"    KERNWEAVE_{x.upper()} = {code}" for x, code in DTYPE_CODES.items()),
    )
