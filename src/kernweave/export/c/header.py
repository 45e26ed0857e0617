"""Fills in the template of an exported model's header."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from string import Template

from kernweave.contract.signature import Port
from kernweave.export.c.records import DTYPE_CODES, MAX_RANK, MESSAGE_BYTES, Status
from kernweave.plan.program import Planned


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
    return template.substitute(
        {status.name: status.value for status in Status},
        prefix=prefix,
        target=program.target.name,
        inputs=_listed(signature.inputs),
        outputs=_listed(signature.outputs),
        input_count=len(signature.inputs),
        output_count=len(signature.outputs),
        max_rank=MAX_RANK,
        message_bytes=MESSAGE_BYTES,
        dtypes=",\n".join(f"    KERNWEAVE_{x.upper()} = {code}" for x, code in DTYPE_CODES.items()),
    )
